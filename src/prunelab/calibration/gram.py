"""Sums of XᵀX. It is symmetric, so only the strips on and above the diagonal are computed."""

from torch import Tensor

from prunelab.hardware.devices import converted
from prunelab.hardware.kernels import matmul

STRIPS = 4


def add_upper_gram(total: Tensor, x: Tensor) -> None:
    columns, strip = x.T.contiguous(), max(128, -(-x.shape[1] // STRIPS))
    for start in range(0, len(columns), strip):
        part = matmul(columns[start : start + strip], columns[start:].T)
        total[start : start + strip, start:].add_(converted(part, total))


def mirrored(total: Tensor) -> Tensor:
    """The whole matrix, in place."""
    return total.triu_().add_(total.triu(1).T)
