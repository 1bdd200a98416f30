"""Refitting a layer in closed form, on the inputs or weights that it keeps, with a ridge against overfitting."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from prunelab.hardware.devices import converted, upload
from prunelab.hardware.disk_tensors import loaded
from prunelab.hardware.kernels import matmul
from prunelab.ranks import ALONE, Ranks, Tensors
from prunelab.solvers.masks import Pattern, wanda_mask

# These are shares of the inputs' median variance, since a few huge activations dominate the mean.
RIDGES = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
TRIED_OUTPUTS = 64  # that a ridge is judged on
RIDGE = 1e-4  # the minimum, as a share of the mean variance
ROUNDING = 1e-6  # of the squared mean: where the inputs hardly vary, centring leaves errors of this size
CONJUGATE_GRADIENT_STEPS = 12
PART_VALUES = 1 << 25  # of the validation rows
PART_ROWS = 512  # of a square matrix, so that no step makes a second copy of it
MAX_INPUTS_FOR_FLOAT64 = 6000  # A wider layer's ridge is chosen in float32, which takes half the memory.


class ValidationRows(NamedTuple):
    """Whole examples that validate a ridge. The moments include them: xᵀx is their part of the Gram matrix."""

    x: Tensor
    y: Tensor  # all of the outputs, or only the `tried_outputs`
    roots: Tensor | float = 1.0  # of the rows' weights, by which x and y are scaled


def tried_outputs(count: int) -> slice:
    return slice(None, None, math.ceil(count / TRIED_OUTPUTS))


def best_ridge(
    gram: Tensor,
    cross: Tensor,
    rows: ValidationRows,
    fit: Callable[[Tensor, Tensor, Tensor], Tensor],
    ranks: Ranks = ALONE,
) -> Tensor:
    """Return the ridge under which a fit without the validation rows predicts them best.

    `fit(gram, cross, ridge)` gives a weight of (inputs, `tried_outputs`); the ridge is on that Gram's diagonal already.
    """
    y, variances = rows.y[:, tried_outputs(rows.y.shape[1])], gram.diagonal()
    ridges = variances.sort().values[len(variances) // 2] * upload(RIDGES, variances.device).to(variances.dtype)

    def in_parts(among: Ranks = ALONE) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows may wait on the host or on disk, and come to the device a part at a time."""
        size = max(1, min(PART_VALUES // len(gram), math.ceil(len(y) / among.count)))
        parts = list(zip(rows.x.split(size), y.split(size), strict=True))
        return ((loaded(x, y.device), wanted) for x, wanted in parts[among.index :: among.count])

    start = torch.clone if ranks.is_first else torch.zeros_like
    gram, cross = start(gram), start(cross[:, tried_outputs(cross.shape[1])])
    for x, wanted in in_parts(ranks):
        gram -= matmul(x.T, x)  # The rows' products are taken out in the precision in which they were added.
        cross -= x.T @ wanted
    gram, cross = ranks.summed(gram), ranks.summed(cross)
    variances = gram.diagonal().clone()

    def tried_with(ridge: Tensor) -> Tensors:
        gram.diagonal().copy_(variances + ridge)
        weight = fit(gram, cross, ridge).to(y.dtype)
        return {"error": torch.stack([(x @ weight - wanted).square().sum() for x, wanted in in_parts()]).sum()}

    errors = [trial["error"].to(y.device) for trial in ranks.divided(ridges.unbind(), tried_with)]
    # A fit that fails counts as the worst. No value comes to the host, so the device is not waited for.
    return ridges.gather(0, torch.stack(errors).nan_to_num(torch.inf).argmin(0, keepdim=True))[0]


@dataclass(frozen=True)
class Regression:
    """The moments of a layer's inputs x and target outputs y. They are centred if a constant can be added to y.

    `gram` and `cross` may wait on the host or on disk. The work is done where the means are.
    """

    gram: Tensor  # E[x xᵀ]
    cross: Tensor  # E[x yᵀ]
    x_mean: Tensor
    y_mean: Tensor
    weight: Tensor  # the layer's original one; a convolution has several inputs for each channel
    validation_rows: ValidationRows | None = None

    @property
    def kernel_size(self) -> int:
        """The number of inputs for each channel: a convolution's kernel size, or else 1."""
        return self.weight[0, 0].numel()

    def regularised(self, inputs: Tensor | None = None, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """Return the Gram and cross moments of these inputs, with a ridge that pulls towards the original weight."""
        count = len(self.x_mean if inputs is None else inputs)
        gram, cross = (self.x_mean.new_empty(count, size, dtype=dtype) for size in (count, len(self.y_mean)))
        self.write_regularised(gram, cross, inputs)
        return gram, cross

    def write_regularised(self, gram: Tensor, cross: Tensor, inputs: Tensor | None = None) -> None:
        """Write what `regularised` returns into these tensors."""
        ridge = RIDGE * converted(self.gram.diagonal().mean(), self.x_mean).clamp(min=1e-30)
        ridge = ridge.maximum(ROUNDING * self.x_mean.square().mean())
        inputs = torch.arange(len(gram), device=gram.device) if inputs is None else inputs
        parts = (tensor.split(PART_ROWS) for tensor in (inputs, gram, cross))
        for rows, gram_part, cross_part in zip(*parts, strict=True):
            gram_part.copy_(self._rows(self.gram, rows).index_select(1, inputs))
            cross_part.copy_(self._rows(self.cross, rows) + ridge * self.original_rows(rows))
        gram.diagonal().add_(ridge)

    def original_rows(self, inputs: Tensor) -> Tensor:
        """Return the original weight of these inputs, as (inputs, outputs)."""
        weight = self.weight.flatten(1)
        return converted(weight.index_select(1, inputs.to(weight.device)).T, self.x_mean)

    def _rows(self, matrix: Tensor, rows: Tensor) -> Tensor:
        # Unlike indexing, a lookup reads only these rows of a matrix that is on disk.
        return converted(functional.embedding(rows.to(matrix.device), matrix), self.x_mean)


def solve_in_place(gram: Tensor, cross: Tensor) -> Tensor:
    """Return gram⁻¹ cross, and leave the symmetric `gram` overwritten by its factors. Its ridge rules out a failure."""
    factors = gram.T  # LAPACK works on columns, so this layout needs no copy.
    pivots, failed = gram.new_empty(len(gram), dtype=torch.int32), gram.new_empty((), dtype=torch.int32)
    torch.linalg.lu_factor_ex(factors, out=(factors, pivots, failed))
    return torch.linalg.lu_solve(factors, pivots, cross)


def _validated_ridge(regression: Regression, inputs: Tensor, validation: ValidationRows) -> Tensor:
    gram, cross = regression.regularised(inputs, torch.float32 if len(inputs) > MAX_INPUTS_FOR_FLOAT64 else None)
    tried = tried_outputs(cross.shape[1])
    cross, original = cross[:, tried].clone(), converted(regression.weight.flatten(1)[tried].T, gram)[inputs]
    rows = ValidationRows(validation.x[:, inputs], validation.y)
    return best_ridge(gram, cross, rows, lambda a, b, ridge: _solved(a, b + ridge * original))


def fit_channels(regression: Regression, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight over the `kept` channels, and the constant to add to the output."""
    kernel_size, validation = regression.kernel_size, regression.validation_rows
    inputs = upload((kept[:, None] * kernel_size + torch.arange(kernel_size)).flatten(), regression.x_mean.device)
    ridge = None if validation is None else _validated_ridge(regression, inputs, validation)
    gram, cross = regression.regularised(inputs)
    if ridge is not None:
        gram.diagonal().add_(ridge)
        cross += regression.original_rows(inputs).mul_(ridge)
    weight = solve_in_place(gram, cross).T
    del gram, cross
    shift = regression.y_mean - weight @ regression.x_mean[inputs]
    return weight.float().reshape(len(weight), len(kept), *regression.weight.shape[2:]), shift.float()


def _solved(gram: Tensor, cross: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(gram)
    half = torch.linalg.solve_triangular(factor, cross, upper=False)
    return torch.linalg.solve_triangular(factor.T, half, upper=True).masked_fill_(failed != 0, torch.nan)


def damp(hessian: Tensor, damping: float = RIDGE) -> Tensor:
    """Add this share of its mean to the diagonal, in place."""
    hessian.diagonal().add_(max(damping, RIDGE) * hessian.diagonal().mean().clamp(min=1e-30))
    return hessian


def fit_change(gram: Tensor, residual: Tensor, validation: ValidationRows | None, ranks: Ranks = ALONE) -> Tensor:
    """Return what to add to a weight, as (outputs, inputs). `residual` is Xᵀ times the output's."""
    variances = gram.diagonal().clone()  # They are put back, which spares a copy of the whole matrix.
    damp(gram)
    if validation is not None:
        gram.diagonal().add_(best_ridge(gram, residual, validation, lambda a, b, _: _solved(a, b), ranks))
    del validation
    factors, pivots, _ = torch.linalg.lu_factor_ex(gram)
    gram.diagonal().copy_(variances)
    parts = ranks.divided(
        residual.tensor_split(ranks.count, 1), lambda part: {"change": torch.linalg.lu_solve(factors, pivots, part).T}
    )
    return torch.cat([part["change"].to(gram.device) for part in parts])


def sparse_ridge(
    weight: Tensor, hessian: Tensor, residual: Tensor, validation: ValidationRows, sparsity: float, pattern: Pattern
) -> Tensor:
    """Choose the ridge for a sparse refit, on a few outputs under Wanda's mask. `residual` is as for `fit_change`."""
    original = weight[tried_outputs(len(weight))]
    start = original.masked_fill(wanda_mask(original, hessian.diagonal().sqrt(), sparsity, pattern), 0)

    def change(gram: Tensor, cross: Tensor, _: Tensor) -> Tensor:
        return (nearest_on_mask(start, original, gram, residual=cross.T) - original).T

    return best_ridge(hessian, residual, validation, change)


def nearest_on_mask(
    start: Tensor, ideal: Tensor, hessian: Tensor, steps: int = CONJUGATE_GRADIENT_STEPS, residual: Tensor | None = None
) -> Tensor:
    """Minimise (W − ideal) H (W − ideal)ᵀ over the non-zeros of `start`, by conjugate gradients for each row.

    With a `residual`, the ideal is moved by that times H⁻¹.
    """
    kept, weight = start != 0, start.clone()
    residual = matmul(ideal - weight, hessian).add_(0 if residual is None else residual) * kept
    direction = residual / hessian.diagonal()
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(steps):
        curvature = matmul(direction, hessian) * kept
        step = size / (direction * curvature).sum(1, keepdim=True).clamp(min=1e-30)
        weight += step * direction
        residual -= step * curvature
        preconditioned = residual / hessian.diagonal()
        size, previous_size = (residual * preconditioned).sum(1, keepdim=True), size
        direction = preconditioned + size / previous_size.clamp(min=1e-30) * direction
    return weight
