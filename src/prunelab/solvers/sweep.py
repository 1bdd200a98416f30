"""The second-order column sweep that SparseGPT and GPTQ share: what a column loses, the later ones make up for.

Weights are held transposed, so that each of the papers' columns is contiguous.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.errors import RunError
from prunelab.hardware.kernels import matmul

BLOCK = 128  # columns whose errors reach all later ones in one matrix product
MAX_DAMPING = 10.0
SMALL_TRIANGLE = 256


@dataclass(frozen=True)
class Factor:
    upper: Tensor  # U, with UᵀU = H⁻¹
    dead: Tensor  # inputs that were always zero
    damping: float  # the value that it took to make H positive definite


def factorise(hessian: Tensor, damping: float, name: str) -> Factor:
    """Factor the Hessian's inverse, raising the damping tenfold until the Hessian is positive definite."""
    dead = hessian.diagonal() == 0
    diagonal = hessian.diagonal().masked_fill(dead, 1)
    # With its axes reversed, one Cholesky step gives H = RRᵀ for an upper R, and then U = R⁻¹.
    flipped = hessian.flip(0, 1)
    while damping <= MAX_DAMPING:
        flipped.diagonal().copy_((diagonal + damping * diagonal.mean()).flip(0))
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed:
            upper = _inverse_of_upper(lower.flip(0, 1))
            if upper.sum().isfinite():
                return Factor(upper, dead, damping)
        damping = max(10 * damping, 1e-4)
    raise RunError(f"The Hessian of {name} cannot be factored at any damping. Try --dtype float32.")


def _inverse_of_upper(upper: Tensor) -> Tensor:
    """Invert an upper triangle by halves, which turns most of the work into matrix products."""
    size, half = len(upper), len(upper) // 2
    if size <= SMALL_TRIANGLE:
        return torch.linalg.solve_triangular(upper, torch.eye(size, dtype=upper.dtype, device=upper.device), upper=True)
    inverse = upper.new_zeros(size, size)
    inverse[:half, :half] = first = _inverse_of_upper(upper[:half, :half])
    inverse[half:, half:] = second = _inverse_of_upper(upper[half:, half:])
    inverse[:half, half:] = -matmul(matmul(first, upper[:half, half:]), second)
    return inverse


def columns_in_turn(w: Tensor, u: Tensor, errors: Tensor, stride: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Sweep one block in place, yielding each column's index, its updated values, and its row of `errors`.

    The caller fills that with what the column loses, over U's diagonal. `stride` columns are updated at a time.
    """
    for start in range(0, len(w), stride):
        part = slice(start, start + stride)
        columns = w[part]
        if start:
            columns.addmm_(u[:start, part].T, errors[:start], alpha=-1)
        for number, (column, error, row) in enumerate(zip(columns, errors[part], u[part, part], strict=True), start):
            yield number, column, error
            # Row i of U is zero before i, so this leaves the finished columns alone and takes the loss off this one.
            columns.addr_(row, error, alpha=-1)
