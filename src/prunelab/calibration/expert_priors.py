"""A prior for the Hessians of an MoE layer's experts, some of which see only a few calibration tokens."""

from collections.abc import Sequence

from torch import Tensor

from prunelab.calibration.moments import Moments
from prunelab.structure.layers import any_index

# For each input. With fewer tokens than inputs, GPTQ would move its errors into the directions that it has not seen.
PRIOR_TOKENS = 0.5


def expert_priors(experts: Sequence[Moments]) -> dict[str, Tensor]:
    """Return, for each kind of matrix, the Hessian of some tokens that are typical of all the layer's experts."""
    by_kind: dict[str, list[Moments]] = {}
    for moments in experts:
        by_kind.setdefault(any_index(moments.layers[0].name), []).append(moments)
    priors = {}
    for kind, members in by_kind.items():
        total = members[0].gram().clone()
        for moments in members[1:]:
            total += moments.gram()
        tokens = sum(moments.sums["rows"] for moments in members)
        priors[kind] = total.mul_(PRIOR_TOKENS * len(total) / tokens)
    return priors
