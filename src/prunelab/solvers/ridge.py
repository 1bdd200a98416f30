"""Choosing how strongly a refit is pulled towards the original weights. With few tokens it would overfit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.hardware.devices import upload

# These are shares of the inputs' median variance, since a few huge activations dominate the mean.
RIDGES = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
TRIED_OUTPUTS = 64  # that a ridge is judged on


@dataclass(frozen=True)
class HeldBack:
    """Whole examples that validate a ridge. The moments include them: xᵀx is their part of the Gram matrix."""

    x: Tensor
    y: Tensor


def some_outputs(count: int) -> slice:
    return slice(None, None, math.ceil(count / TRIED_OUTPUTS))


def best_ridge(gram: Tensor, cross: Tensor, rows: HeldBack, fit: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """Return the ridge under which a fit without the validation rows predicts them best.

    `fit(gram, cross, ridge)` gives a weight of (inputs, outputs); the ridge is on that Gram's diagonal already.
    """
    x, y, variances = rows.x, rows.y, gram.diagonal()
    ridges = variances.sort().values[len(variances) // 2] * upload(RIDGES, variances.device).to(variances.dtype)
    # The rows' products are taken out in the precision in which they were added.
    gram, cross = (x.T @ x).to(gram.dtype).neg_().add_(gram), cross - x.T @ y
    variances, errors = gram.diagonal().clone(), []
    for ridge in ridges:
        gram.diagonal().copy_(variances + ridge)
        errors.append((x @ fit(gram, cross, ridge).to(x.dtype) - y).square().sum())
    # A fit that fails counts as the worst. No value comes to the host, so the device is not waited for.
    return ridges.gather(0, torch.stack(errors).nan_to_num(torch.inf).argmin(0, keepdim=True))[0]
