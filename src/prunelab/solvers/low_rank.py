"""The few directions of each attention head that matter. Matrices are stacked by head, in float64."""

import torch
from torch import Tensor

FLOOR = 1e-4  # of the mean eigenvalue, so that directions which the calibration hardly fills are not blown up
SWEEPS = 2


def _roots(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The square root and its inverse. Where the inputs hardly vary, rounding leaves eigenvalues below zero."""
    values, vectors = torch.linalg.eigh(moments)
    roots = (values.clamp(min=0) + FLOOR * values.abs().mean(-1, keepdim=True) + 1e-30).sqrt()[..., None, :]
    return vectors * roots @ vectors.mT, vectors / roots @ vectors.mT


def score_bases(queries: Tensor, keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A and B, of `size` columns, for which (qA)·(kB) is nearest to q·k, given the second moments of q and of k."""
    (query_root, query_inverse), (key_root, key_inverse) = _roots(queries), _roots(keys)
    left, values, right = torch.linalg.svd(query_root @ key_root)
    scale = values[..., None, :size].sqrt()
    return query_inverse @ left[..., :size] * scale, key_inverse @ right.mT[..., :size] * scale


def _directions(gram: Tensor, cross: Tensor) -> tuple[Tensor, Tensor]:
    """Reduced-rank regression: directions of x, the best first, and how much of y each explains."""
    whitened = (inverse := _roots(gram)[1]) @ cross
    gains, vectors = torch.linalg.eigh(whitened @ whitened.T)
    return inverse @ vectors.flip(-1), gains.flip(-1)


def _beside(gram: Tensor, cross: Tensor, bases: list[Tensor], head: int, size: int) -> tuple[Tensor, Tensor]:
    """The moments of a head's channels, less what the other heads' `bases` explain."""
    own = slice(head * size, (head + 1) * size)
    others = torch.block_diag(*(each[:, :0] if place == head else each for place, each in enumerate(bases)))
    shared = others.T @ gram[:, own]
    fit = torch.linalg.solve(others.T @ gram @ others, shared).T
    return gram[own, own] - fit @ shared, cross[own] - fit @ others.T @ cross


def value_bases(gram: Tensor, cross: Tensor, heads: int, size: int) -> Tensor:
    """For each head, `size` orthonormal directions from which, with the others', y is best predicted.

    `gram` is E[x xᵀ] of all heads' channels, with a ridge, and `cross` is E[x yᵀ]. The heads take turns.
    """
    full = len(gram) // heads
    bases = [torch.eye(full, dtype=gram.dtype, device=gram.device)] * heads
    for head in [*range(heads)] * SWEEPS:
        bases[head] = torch.linalg.qr(_directions(*_beside(gram, cross, bases, head, full))[0][:, :size]).Q
    stacked = torch.stack(bases)
    return torch.where(stacked.sum(1, keepdim=True) < 0, -stacked, stacked)  # the same signs on any device


def value_gains(gram: Tensor, cross: Tensor, heads: int) -> Tensor:
    """What one more direction in every head explains of y, from the first to the last."""
    full = len(gram) // heads
    whole = [torch.eye(full, dtype=gram.dtype, device=gram.device)] * heads
    return torch.stack([_directions(*_beside(gram, cross, whole, head, full))[1] for head in range(heads)]).sum(0)
