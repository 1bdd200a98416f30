"""Refitting a layer in closed form, on the inputs or on the weights that it keeps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.hardware.devices import converted, upload
from prunelab.solvers.polish import damp, nearest_on_mask
from prunelab.solvers.ridge import HeldBack, best_ridge, some_outputs

RIDGE = 1e-4  # the least, as a share of the mean variance
ROUNDING = 1e-6  # of the squared mean: where the inputs hardly vary, centring leaves errors of this size
GRADIENT_STEPS = 12


@dataclass(frozen=True)
class Regression:
    """A layer's inputs x and the outputs y wanted of it. Centred where a constant can be added to y."""

    gram: Tensor  # E[x xᵀ]
    cross: Tensor  # E[x yᵀ]
    x_mean: Tensor
    y_mean: Tensor
    dense: Tensor  # the layer's weight; a convolution has several inputs for each channel
    held_back: HeldBack | None = None

    @property
    def taps(self) -> int:
        return self.dense[0, 0].numel()

    def regularised(self, inputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Gram and cross moments of these inputs, with a ridge that pulls towards the dense weight, not to zero."""
        ridge, rows = RIDGE * self.gram.diagonal().mean().clamp(min=1e-30), slice(None) if inputs is None else inputs
        ridge = ridge.maximum(ROUNDING * self.x_mean.square().mean())
        gram = self.gram.clone() if inputs is None else self.gram[inputs[:, None], inputs]
        gram.diagonal().add_(ridge)
        return gram, self.cross[rows] + ridge * converted(self.dense.flatten(1).T, gram)[rows]


def fit_channels(regression: Regression, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The weight over the `kept` channels, and the constant to add to the output."""
    taps = regression.taps
    inputs = upload((kept[:, None] * taps + torch.arange(taps)).flatten(), regression.gram.device)
    gram, cross = regression.regularised(inputs)
    if (held := regression.held_back) is not None:
        dense, some = converted(regression.dense.flatten(1).T, gram)[inputs], some_outputs(cross.shape[1])
        rows = HeldBack(held.x[:, inputs], held.y[:, some])
        ridge = best_ridge(gram, cross[:, some], rows, lambda a, b, ridge: _solved(a, b + ridge * dense[:, some]))
        gram.diagonal().add_(ridge)
        cross += ridge * dense
    weight = torch.linalg.solve_ex(gram, cross).result.T  # the ridge rules out a failure
    shift = regression.y_mean - weight @ regression.x_mean[inputs]
    return weight.float().reshape(len(weight), len(kept), *regression.dense.shape[2:]), shift.float()


def _solved(gram: Tensor, cross: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(gram)
    half = torch.linalg.solve_triangular(factor, cross, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True).masked_fill_(failed != 0, torch.nan)


def fit_change(gram: Tensor, residual: Tensor, held: HeldBack | None) -> Tensor:
    """What to add to a weight, as (outputs, inputs). `lacking` is Xᵀ times what the output lacks. Changes `gram`."""
    gram.diagonal().add_(RIDGE * gram.diagonal().mean().clamp(min=1e-30))
    if held is not None:
        some = some_outputs(residual.shape[1])
        rows = HeldBack(held.x, held.y[:, some])
        gram.diagonal().add_(best_ridge(gram, residual[:, some], rows, lambda a, b, _: _solved(a, b)))
    return torch.linalg.solve_ex(gram, residual).result.T


def sparse_ridge(
    weight: Tensor, hessian: Tensor, residual: Tensor, held: HeldBack, removed: Callable[[Tensor], Tensor]
) -> Tensor:
    """The ridge for `fit_sparse`, tried on a few outputs under the mask that `removed` gives them."""
    some = some_outputs(len(weight))
    dense = weight[some]
    start = dense.masked_fill(removed(dense), 0)

    def change(gram: Tensor, cross: Tensor, _: Tensor) -> Tensor:
        return (nearest_on_mask(start, dense, gram, GRADIENT_STEPS, cross.T) - dense).T

    return best_ridge(hessian, residual[:, some], HeldBack(held.x, held.y[:, some]), change)


def fit_sparse(
    weight: Tensor, hessian: Tensor, residual: Tensor, damping: float, sparsify: Callable[[Tensor], Tensor]
) -> Tensor:
    """The sparse weight nearest to one that would also add what the output lacks. `lacking` is Xᵀ times that."""
    damped = damp(hessian.clone(), damping)
    ideal = weight + torch.cholesky_solve(residual, torch.linalg.cholesky(damped)).T
    return nearest_on_mask(sparsify(ideal), ideal, damped, GRADIENT_STEPS)
