"""SparseGPT (Frantar and Alistarh, 2023), for all the layers that read one input at once.

Weights are held transposed, so that each of the paper's columns is contiguous.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from prunelab.errors import RunError
from prunelab.models.kernels import matmul
from prunelab.solvers.masks import Pattern, lowest_of_group, lowest_overall, share_of

BLOCK = 128
STRIDE = 8  # columns that are brought up to date by one matrix product
MAX_DAMPING = 10.0
SMALL_TRIANGLE = 256


@dataclass(frozen=True)
class Factor:
    upper: Tensor  # U, with UᵀU = H⁻¹
    dead: Tensor  # inputs that were always zero
    damping: float  # what it took


def factorise(hessian: Tensor, damping: float, name: str) -> Factor:
    """Tries ten times the damping until H is positive definite."""
    dead = hessian.diagonal() == 0
    diagonal = hessian.diagonal().masked_fill(dead, 1)
    # With its axes reversed, one Cholesky step gives H = RRᵀ for an upper R, and then U = R⁻¹.
    flipped = hessian.flip(0, 1)
    while damping <= MAX_DAMPING:
        flipped.diagonal().copy_((diagonal + damping * diagonal.mean()).flip(0))
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed and (upper := _inverse_of_upper(lower.flip(0, 1))).sum().isfinite():
            return Factor(upper, dead, damping)
        damping = max(10 * damping, 1e-4)
    raise RunError(f"The Hessian of {name} cannot be factored at any damping. Try --dtype float32.")


def _inverse_of_upper(upper: Tensor) -> Tensor:
    """By halves, which turns most of the work into matrix products."""
    size, half = len(upper), len(upper) // 2
    if size <= SMALL_TRIANGLE:
        return torch.linalg.solve_triangular(upper, torch.eye(size, dtype=upper.dtype, device=upper.device), upper=True)
    inverse = upper.new_zeros(size, size)
    inverse[:half, :half] = first = _inverse_of_upper(upper[:half, :half])
    inverse[half:, half:] = second = _inverse_of_upper(upper[half:, half:])
    inverse[:half, half:] = -matmul(matmul(first, upper[:half, half:]), second)
    return inverse


def sparsegpt(weights: Sequence[Tensor], factor: Factor, sparsity: float, pattern: Pattern) -> list[Tensor]:
    """The pruned and updated weights, in float32. Each has exactly floor(size × sparsity) zeros."""
    heights, u = [len(weight) for weight in weights], factor.upper
    w = torch.cat([weight.T for weight in weights], dim=1).float().contiguous()
    dead = factor.dead.nonzero()[:, 0]
    unseen = w[dead]
    w.index_fill_(0, dead, 0)
    removed = torch.zeros_like(w, dtype=torch.bool)
    width = max(1, BLOCK // pattern[1]) * pattern[1] if pattern else BLOCK
    for start in range(0, len(w), width):
        end = min(start + width, len(w))
        block, mask, u_block = w[start:end], removed[start:end], u[start:end, start:end]
        if not pattern:
            saliency = (block / u_block.diagonal()[:, None]).square_()
            for scores, part, rows in zip(saliency.split(heights, 1), mask.split(heights, 1), heights, strict=True):
                part.copy_(lowest_overall(scores, share_of(rows * end, sparsity) - share_of(rows * start, sparsity)))
        errors = (_captured_sweep(*block.shape, pattern, w.device) if w.is_cuda else _sweep)(
            block, mask, u_block, pattern
        )
        w[end:] -= matmul(u[start:end, end:].T, errors)
    # Weights of dead inputs go first. Those that the quota spares are put back, so the count stays exact.
    w[dead] = unseen
    return [part.T for part in w.masked_fill_(removed, 0).split(heights, 1)]


def _sweep(w: Tensor, mask: Tensor, u: Tensor, pattern: Pattern) -> Tensor:
    """Left to right through one block, in place: each column's error is spread over the later ones."""
    errors, scale = torch.empty_like(w), 1 / u.diagonal()[:, None]
    stride = pattern[1] if pattern else STRIDE
    for start in range(0, len(w), stride):
        part = slice(start, start + stride)
        columns, local = w[part], u[part, part]
        if start:
            columns.addmm_(u[:start, part].T, errors[:start], alpha=-1)
        if pattern:
            mask[part] = lowest_of_group((columns * scale[part]).abs_(), pattern[1] - pattern[0])
        # Row i of U is zero before i, so this update leaves the finished columns alone and zeroes what is removed.
        for column, error, share, row in zip(columns, errors[part], mask[part] * scale[part], local, strict=True):
            columns.addr_(row, torch.mul(column, share, out=error), alpha=-1)
    return errors


@lru_cache(maxsize=16)
def _captured_sweep(columns: int, rows: int, pattern: Pattern, device: torch.device) -> Callable[..., Tensor]:
    """`_sweep` as one CUDA graph, since launching its hundreds of tiny kernels takes longer than running them."""
    own_w, own_u = torch.zeros(columns, rows, device=device), torch.eye(columns, device=device)
    own_mask = torch.zeros_like(own_w, dtype=torch.bool)
    # Left to itself, torch captures on one stream of the process, which belongs to the first card that it used.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device):
        with torch.cuda.stream(stream):
            _sweep(own_w, own_mask, own_u, pattern)  # cuBLAS cannot start up during a capture
        with torch.cuda.graph(graph, stream=stream):
            errors = _sweep(own_w, own_mask, own_u, pattern)

    def replay(w: Tensor, mask: Tensor, u: Tensor, pattern: Pattern) -> Tensor:
        for own, given in ((own_w, w), (own_mask, mask), (own_u, u)):
            own.copy_(given)
        graph.replay()
        w.copy_(own_w)
        mask.copy_(own_mask)
        return errors

    return replay
