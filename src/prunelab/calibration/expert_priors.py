"""A prior for the Hessians of an MoE layer's experts, some of which see only a few calibration tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prunelab.calibration.moments import Moments
from prunelab.structure.layers import any_index

# For each input. With fewer tokens than inputs, GPTQ would move its errors into the directions that it has not seen.
PRIOR_TOKENS = 0.5


def expert_priors(experts: Sequence[Moments]) -> dict[str, Tensor]:
    """Return what to add to the diagonal of each kind of matrix: some tokens with the variances of all the experts.

    Their correlations are left out, since those of one expert would mislead another.
    """
    by_kind: dict[str, list[Moments]] = {}
    for moments in experts:
        by_kind.setdefault(any_index(moments.layers[0].name), []).append(moments)
    priors = {}
    for kind, members in by_kind.items():
        squares, tokens = (torch.stack([each.sums[name] for each in members]).sum(0) for name in ("squares", "rows"))
        priors[kind] = squares * PRIOR_TOKENS * len(squares) / tokens
    return priors
