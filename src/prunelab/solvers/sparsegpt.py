"""SparseGPT (Frantar and Alistarh, 2023), for all the layers that read one input at once."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from prunelab.hardware.kernels import matmul
from prunelab.solvers.masks import Pattern, lowest_of_group, lowest_overall, share_of
from prunelab.solvers.sweep import BLOCK, Factor, columns_in_turn

STRIDE = 8  # columns that are brought up to date by one matrix product


def sparsegpt(weights: Sequence[Tensor], factor: Factor, sparsity: float, pattern: Pattern) -> list[Tensor]:
    """Return the pruned and updated weights, in float32. Each has exactly floor(size × sparsity) zeros."""
    heights, u = [len(weight) for weight in weights], factor.upper
    w = torch.cat([weight.T for weight in weights], dim=1).float().contiguous()
    dead = factor.dead.nonzero()[:, 0]
    dead_weights = w[dead]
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
        sweep = _captured_sweep(*block.shape, pattern, w.device) if w.is_cuda else _sweep
        errors = sweep(block, mask, u_block, pattern)
        w[end:] -= matmul(u[start:end, end:].T, errors)
    # Weights of dead inputs go first. Those that the quota spares are put back, so the count stays exact.
    w[dead] = dead_weights
    return [part.T for part in w.masked_fill_(removed, 0).split(heights, 1)]


def _sweep(w: Tensor, mask: Tensor, u: Tensor, pattern: Pattern) -> Tensor:
    """Prune one block from left to right, in place, and spread each column's error over the later ones."""
    errors, scale = torch.empty_like(w), 1 / u.diagonal()[:, None]
    stride = pattern[1] if pattern else STRIDE
    for number, column, error in columns_in_turn(w, u, errors, stride):
        if number % stride == 0:
            part = slice(number, number + stride)
            if pattern:
                mask[part] = lowest_of_group((w[part] * scale[part]).abs_(), pattern[1] - pattern[0])
            shares = (mask[part] * scale[part]).unbind()
        torch.mul(column, shares[number % stride], out=error)
    return errors


@lru_cache(maxsize=16)
def _captured_sweep(columns: int, rows: int, pattern: Pattern, device: torch.device) -> Callable[..., Tensor]:
    """Capture `_sweep` as a CUDA graph, since launching its many tiny kernels takes longer than running them."""
    static_w, static_u = torch.zeros(columns, rows, device=device), torch.eye(columns, device=device)
    static_mask = torch.zeros_like(static_w, dtype=torch.bool)
    # Left to itself, torch captures on one stream of the process, which belongs to the first card that it used.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device):
        with torch.cuda.stream(stream):
            _sweep(static_w, static_mask, static_u, pattern)  # cuBLAS cannot start up during a capture.
        with torch.cuda.graph(graph, stream=stream):
            errors = _sweep(static_w, static_mask, static_u, pattern)

    def replay(w: Tensor, mask: Tensor, u: Tensor, pattern: Pattern) -> Tensor:
        for static, given in ((static_w, w), (static_mask, mask), (static_u, u)):
            static.copy_(given)
        graph.replay()
        w.copy_(static_w)
        mask.copy_(static_mask)
        return errors

    return replay
