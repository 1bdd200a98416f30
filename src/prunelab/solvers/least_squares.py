"""Refitting a layer in closed form, on the inputs or on the weights that it keeps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.models.devices import converted, upload
from prunelab.solvers.polish import damp, nearest_on_mask

RIDGE = 1e-4  # as a share of the mean variance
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
    weight = torch.linalg.solve_ex(*regression.regularised(inputs)).result.T  # the ridge rules out a failure
    shift = regression.y_mean - weight @ regression.x_mean[inputs]
    return weight.float().reshape(len(weight), len(kept), *regression.dense.shape[2:]), shift.float()


def fit_sparse(
    weight: Tensor, hessian: Tensor, lacking: Tensor, damping: float, sparsify: Callable[[Tensor], Tensor]
) -> Tensor:
    """The sparse weight nearest to one that would also add what the output lacks. `lacking` is Xᵀ times that."""
    damped = damp(hessian.clone(), damping)
    ideal = weight + torch.cholesky_solve(lacking, torch.linalg.cholesky(damped)).T
    return nearest_on_mask(sparsify(ideal), ideal, damped, GRADIENT_STEPS)
