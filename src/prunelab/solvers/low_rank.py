"""Low-rank approximations of attention heads. Matrices are stacked by head, in float64."""

import torch
from torch import Tensor

FLOOR = 1e-4  # of the mean eigenvalue, so that directions which the calibration hardly fills are not blown up
SWEEPS = 2


def _roots(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matrix square root and its inverse."""
    values, vectors = torch.linalg.eigh(moments)  # Where the inputs hardly vary, rounding leaves values below zero.
    roots = (values.clamp(min=0) + FLOOR * values.abs().mean(-1, keepdim=True) + 1e-30).sqrt()[..., None, :]
    return vectors * roots @ vectors.mT, vectors / roots @ vectors.mT


def score_bases(queries: Tensor, keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return A and B, of `size` columns, for which (qA)·(kB) is nearest to q·k, from q's and k's second moments."""
    (query_root, query_inverse), (key_root, key_inverse) = _roots(queries), _roots(keys)
    left, values, right = torch.linalg.svd(query_root @ key_root)
    scale = values[..., None, :size].sqrt()
    return query_inverse @ left[..., :size] * scale, key_inverse @ right.mT[..., :size] * scale


def _head_directions(gram: Tensor, cross: Tensor, bases: list[Tensor], head: int) -> tuple[Tensor, Tensor]:
    """Return a head's directions, the best first, and how much of y each explains beyond the other heads' `bases`.

    This is a reduced-rank regression on the part of the head's channels that the other heads do not predict.
    """
    size = len(gram) // len(bases)
    channels = slice(head * size, (head + 1) * size)
    others = torch.block_diag(*(basis[:, :0] if index == head else basis for index, basis in enumerate(bases)))
    shared = others.T @ gram[:, channels]
    fit = torch.linalg.solve(others.T @ gram @ others, shared).T
    _, inverse_root = _roots(gram[channels, channels] - fit @ shared)
    whitened = inverse_root @ (cross[channels] - fit @ others.T @ cross)
    gains, vectors = torch.linalg.eigh(whitened @ whitened.T)
    return inverse_root @ vectors.flip(-1), gains.flip(-1)


def _full_bases(gram: Tensor, heads: int) -> list[Tensor]:
    return [torch.eye(len(gram) // heads, dtype=gram.dtype, device=gram.device)] * heads


def value_bases(gram: Tensor, cross: Tensor, heads: int, size: int) -> Tensor:
    """Return for each head `size` orthonormal directions from which, with the other heads', y is best predicted.

    `gram` is E[x xᵀ] of all heads' channels, with a ridge, and `cross` is E[x yᵀ]. The heads take turns.
    """
    bases = _full_bases(gram, heads)
    for _ in range(SWEEPS):
        for head in range(heads):
            bases[head] = torch.linalg.qr(_head_directions(gram, cross, bases, head)[0][:, :size]).Q
    stacked = torch.stack(bases)
    return torch.where(stacked.sum(1, keepdim=True) < 0, -stacked, stacked)  # Every device then has the same signs.


def value_gains(gram: Tensor, cross: Tensor, heads: int) -> Tensor:
    """Return how much of y one more direction in every head explains, from the first direction to the last."""
    bases = _full_bases(gram, heads)
    return torch.stack([_head_directions(gram, cross, bases, head)[1] for head in range(heads)]).sum(0)
