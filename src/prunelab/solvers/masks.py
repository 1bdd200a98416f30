"""Magnitude and Wanda: which weights to zero. True in a mask means removed."""

import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

Pattern = tuple[int, int] | None  # keep N of each M


def share_of(size: int, sparsity: float) -> int:
    """Return floor(size × sparsity), where 100 × 0.29 is 29 and not 28.999..."""
    return math.floor(size * Fraction(str(sparsity)))


def cast_keeping_nonzeros(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a weight to `dtype`, with no non-zero value underflowing to zero."""
    cast = weight.to(dtype)
    return torch.where((cast == 0) & (weight != 0), 2.0**-24, cast) if dtype == torch.float16 else cast


def lowest_in_each_row(scores: Tensor, count: int) -> Tensor:
    """Return a mask of exactly `count` entries in each row. Of tied entries, it takes the first."""
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    if scores.is_cpu:  # NumPy selects with vector instructions, many times faster than torch.
        threshold = torch.from_numpy(np.partition(scores.numpy(), count - 1)[:, count - 1 : count])
    elif len(scores) > 1:
        threshold = scores.kthvalue(count, dim=1, keepdim=True).values
    else:  # A GPU's kthvalue gives one long row a single thread block.
        threshold = scores.sort().values[:, count - 1 : count]
    mask = scores <= threshold
    if scores.is_cpu and int(mask.count_nonzero()) == count * len(scores):  # On a GPU this check would block.
        return mask
    # A threshold alone takes too many when scores tie, as they do in bf16.
    tied = scores == threshold
    below = mask & ~tied
    return below | (tied & (tied.cumsum(1, dtype=torch.int32) <= count - below.sum(1, keepdim=True)))


def lowest_overall(scores: Tensor, count: int) -> Tensor:
    return lowest_in_each_row(scores.reshape(1, -1), count).view(scores.shape)


def lowest_of_group(scores: Tensor, count: int) -> Tensor:
    """Mask the lowest of the few entries along axis 0. It compares pairs, since a CUDA graph cannot replay a sort."""
    ranks = torch.zeros_like(scores, dtype=torch.int16)
    for index in range(len(scores)):
        ranks[:index] += scores[index] < scores[:index]
        ranks[index + 1 :] += scores[index] <= scores[index + 1 :]
    return ranks < count


def pattern_mask(scores: Tensor, kept: int, group: int) -> Tensor:
    members = scores.reshape(-1, group).T.contiguous()
    return lowest_of_group(members, group - kept).T.reshape(scores.shape)


def magnitude_mask(weight: Tensor, sparsity: float, pattern: Pattern) -> Tensor:
    scores = weight.abs().float()
    return pattern_mask(scores, *pattern) if pattern else lowest_overall(scores, share_of(scores.numel(), sparsity))


def wanda_scores(weight: Tensor, input_norms: Tensor) -> Tensor:
    """Return the importance |W_ij| * ||X_j|| of each weight (Sun et al., 2023)."""
    return weight.abs().float() * input_norms


def wanda_mask(weight: Tensor, input_norms: Tensor, sparsity: float, pattern: Pattern) -> Tensor:
    scores = wanda_scores(weight, input_norms)
    if pattern:
        return pattern_mask(scores, *pattern)
    return lowest_in_each_row(scores, share_of(scores.shape[1], sparsity))
