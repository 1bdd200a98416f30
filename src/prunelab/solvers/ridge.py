"""How strongly a refit is pulled towards the dense weights. With few tokens it would learn them by heart."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.models.devices import upload

# Shares of the median variance of the inputs: a few huge activations own the mean.
RIDGES = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
TRIED_OUTPUTS = 64  # that a ridge is judged on


@dataclass(frozen=True)
class HeldBack:
    """Whole examples of the calibration, as rows. The moments include them: xᵀx is their part of the Gram matrix."""

    x: Tensor
    y: Tensor


def some_outputs(count: int) -> slice:
    return slice(None, None, -(-count // TRIED_OUTPUTS))


def best_ridge(gram: Tensor, cross: Tensor, held: HeldBack, fit: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """The ridge under which a fit without the held-back rows predicts them best.

    `fit(gram, cross, ridge)` gives a weight of (inputs, outputs); the ridge is on that Gram's diagonal already.
    """
    x, y, variances = held.x.to(gram.dtype), held.y.to(gram.dtype), gram.diagonal()
    ridges, errors = (
        variances.sort().values[len(variances) // 2] * upload(RIDGES, variances.device).to(variances.dtype),
        [],
    )
    gram, cross = torch.addmm(gram, x.T, x, alpha=-1), cross - x.T @ y
    variances = gram.diagonal().clone()
    for ridge in ridges:
        gram.diagonal().copy_(variances + ridge)
        errors.append((x @ fit(gram, cross, ridge) - y).square().sum())
    # A fit that fails counts as the worst. No value comes to the host, so the device is not waited for.
    return ridges.gather(0, torch.stack(errors).nan_to_num(torch.inf).argmin(0, keepdim=True))[0]
