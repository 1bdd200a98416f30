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


def factorise(hessian: Tensor, damping: float, name: str, order: Tensor | None = None) -> Factor:
    """Factor the inverse of the Hessian, whose inputs are first put in this `order`.

    The damping is raised tenfold until the Hessian is positive definite. At most two more matrices of its size are
    alive at a time, since for a wide layer they set the run's peak memory.
    """
    order = torch.arange(len(hessian), device=hessian.device) if order is None else order
    dead = hessian.diagonal()[order] == 0
    diagonal = hessian.diagonal()[order].masked_fill(dead, 1)
    # With its axes reversed, one Cholesky step gives H = RRᵀ for an upper R, and then U = R⁻¹.
    backwards = order.flip(0)
    while damping <= MAX_DAMPING:
        matrix = hessian[backwards[:, None], backwards]
        matrix.diagonal().copy_((diagonal + damping * diagonal.mean()).flip(0))
        matrix, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            matrix = matrix.flip(0, 1)
            matrix = matrix.contiguous()
            _invert_upper(matrix)
            if matrix.sum().isfinite():
                return Factor(matrix, dead, damping)
        del matrix
        damping = max(10 * damping, 1e-4)
    raise RunError(f"The Hessian of {name} cannot be factored at any damping. Try --dtype float32.")


def _invert_upper(upper: Tensor) -> None:
    """Invert an upper triangle in place and by halves, which turns most of the work into matrix products."""
    size, half = len(upper), len(upper) // 2
    if size <= SMALL_TRIANGLE:
        identity = torch.eye(size, dtype=upper.dtype, device=upper.device)
        upper.copy_(torch.linalg.solve_triangular(upper, identity, upper=True))
        return
    first, second = upper[:half, :half], upper[half:, half:]
    _invert_upper(first)
    _invert_upper(second)
    upper[:half, half:] = matmul(matmul(first, upper[:half, half:]), second).neg_()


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
