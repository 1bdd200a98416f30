"""The best values for the weights that a mask keeps, which SparseGPT's single sweep only approaches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prunelab.hardware.kernels import matmul


def polished(
    pruned: Sequence[Tensor], dense: Sequence[Tensor], hessian: Tensor, damping: float, steps: int
) -> Sequence[Tensor]:
    """For the layers that read one input. Damps `hessian` in place."""
    damp(hessian, damping)
    nearest = nearest_on_mask(torch.cat(list(pruned)), torch.cat(list(dense)).float(), hessian, steps)
    return nearest.split([len(each) for each in pruned])


def damp(hessian: Tensor, damping: float) -> Tensor:
    hessian.diagonal().add_(max(damping, 1e-4) * hessian.diagonal().mean().clamp(min=1e-30))
    return hessian


def nearest_on_mask(
    start: Tensor, ideal: Tensor, hessian: Tensor, steps: int, residual: Tensor | None = None
) -> Tensor:
    """Minimises (W − ideal) H (W − ideal)ᵀ over the non-zeros of `start`: conjugate gradients, each row its own.

    With `lacking`, the ideal is moved by that times H⁻¹.
    """
    kept, weight = start != 0, start.clone()
    residual = matmul(ideal - weight, hessian).add_(0 if residual is None else residual) * kept
    direction = residual / hessian.diagonal()
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(steps):
        curved = matmul(direction, hessian) * kept
        step = size / (direction * curved).sum(1, keepdim=True).clamp(min=1e-30)
        weight += step * direction
        residual -= step * curved
        scaled = residual / hessian.diagonal()
        size, earlier = (residual * scaled).sum(1, keepdim=True), size
        direction = scaled + size / earlier.clamp(min=1e-30) * direction
    return weight
