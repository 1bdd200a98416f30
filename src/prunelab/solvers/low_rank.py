"""The few directions of each attention head that matter. Matrices are stacked by head, in float64."""

import torch
from torch import Tensor

FLOOR = 1e-4  # of the mean eigenvalue, so that directions which the calibration hardly fills are not blown up
SWEEPS = 2


def _root(moments: Tensor) -> Tensor:
    """L, where the moments are L Lᵀ."""
    mean = moments.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    eye = torch.eye(moments.shape[-1], dtype=moments.dtype, device=moments.device)
    return torch.linalg.cholesky(moments + (FLOOR * mean + 1e-30) * eye)


def score_bases(queries: Tensor, keys: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A and B, of `size` columns, for which (qA)·(kB) is nearest to q·k, given the second moments of q and of k."""
    query_root, key_root = _root(queries), _root(keys)
    left, values, right = torch.linalg.svd(query_root.mT @ key_root)
    roots = values[..., None, :size].sqrt()
    return (
        torch.linalg.solve_triangular(query_root.mT, left[..., :size] * roots, upper=True),
        torch.linalg.solve_triangular(key_root.mT, right.mT[..., :size] * roots, upper=True),
    )


def _directions(gram: Tensor, cross: Tensor) -> tuple[Tensor, Tensor]:
    """Reduced-rank regression: directions of x, the best first, and how much of y each explains."""
    root = _root(gram)
    whitened = torch.linalg.solve_triangular(root, cross, upper=False)
    gains, vectors = torch.linalg.eigh(whitened @ whitened.mT)
    return torch.linalg.solve_triangular(root.mT, vectors.flip(-1), upper=True), gains.flip(-1)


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
    return torch.stack(bases)


def value_gains(gram: Tensor, cross: Tensor, heads: int) -> Tensor:
    """What one more direction in every head explains of y, from the first to the last."""
    full = len(gram) // heads
    whole = [torch.eye(full, dtype=gram.dtype, device=gram.device)] * heads
    return torch.stack([_directions(*_beside(gram, cross, whole, head, full))[1] for head in range(heads)]).sum(0)
