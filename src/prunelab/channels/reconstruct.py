"""Method `reconstruct`: keep the channels that explain what the head reads of the dense output. It needs no labels."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.channels.repair import Calibration, Moments, dense_moments
from prunelab.channels.subset import Subset
from prunelab.models.kernels import matmul
from prunelab.models.rows import output_rows

EVEN_SHARE = 0.1  # of the weight, spread over all tokens and directions alike, since gradients are local
RANKING_ROWS = 16_000  # tokens that are enough to rank the channels


@dataclass(frozen=True)
class Sensitivity:
    """How much the logits depend on each group's output."""

    token_weights: list[list[Tensor]]  # by group and batch; their mean is 1
    metrics: list[Tensor]  # R for each group: an error e in its output costs ‖eR‖²


def sensitivity(calibration: Calibration) -> Sensitivity:
    """From the gradient of a random projection of the logits, which needs no labels."""
    groups, outputs = calibration.groups, dict[nn.Module, Tensor]()
    weights: list[list[Tensor]] = [[] for _ in groups]
    products: list[Any] = [0] * len(groups)

    def expose(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        outputs[module] = output if output.requires_grad else output.requires_grad_()
        return output.clone()

    with ExitStack() as hooks, torch.enable_grad():
        for group in groups:
            hooks.enter_context(group.consumer.register_forward_hook(expose))
        generator = torch.Generator().manual_seed(0)
        for batch in calibration.batches:
            logits = calibration.forward(batch.to(calibration.device)).float()
            # Softened, so that the likely rivals of a confident answer count too.
            likely = (logits.detach() / 4).softmax(-1)
            direction = likely.sqrt() * torch.randn(logits.shape, generator=generator).to(logits)
            direction -= likely * direction.sum(-1, keepdim=True)
            gradients = torch.autograd.grad((logits * direction).sum(), [outputs[group.consumer] for group in groups])
            with torch.no_grad():
                for index, (group, gradient) in enumerate(zip(groups, gradients, strict=True)):
                    rows = output_rows(group.consumer, gradient)
                    weights[index].append(rows.norm(dim=1))
                    products[index] += matmul(rows.T.contiguous(), rows)
            calibration.after_batch()
    means = [torch.cat(each).mean().clamp(min=1e-30) for each in weights]
    scaled = [
        [EVEN_SHARE + (1 - EVEN_SHARE) * part / mean for part in each]
        for each, mean in zip(weights, means, strict=True)
    ]
    return Sensitivity(scaled, [_root(product.cpu().double()) for product in products])


def _root(product: Tensor) -> Tensor:
    product.diagonal().add_(EVEN_SHARE * product.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(product)


def _subset(moments: Moments, metric: Tensor) -> Subset:
    gram, cross = moments.regularised()
    return Subset(torch.cat([gram, cross @ metric.to(cross)], 1), moments.taps)


def best_channels(moments: Moments, metric: Tensor, count: int) -> Tensor:
    subset = _subset(moments, metric)
    subset.grow(count)
    return subset.swapped()


def channel_gains(calibration: Calibration, sensitive: Sensitivity, depth: float = 1.0) -> list[np.ndarray]:
    """Each channel's worth when forward selection reaches it in the dense model, comparable across groups.

    Only the first `depth` of each group's channels are ranked; the rest get 0.
    """
    enough = -(-RANKING_ROWS // min(len(each[0]) for each in sensitive.token_weights))
    all_moments = dense_moments(replace(calibration, batches=calibration.batches[:enough]), sensitive.token_weights)
    scores = []
    for group, moments, metric in zip(calibration.groups, all_moments, sensitive.metrics, strict=True):
        order, gains = _subset(moments, metric).grow(min(group.width, max(1, round(depth * group.width))))
        scores.append(np.zeros(group.width))
        scores[-1][order] = np.sort(gains)[::-1]
        calibration.after_batch()
    return scores


def rounded(widths: Sequence[int], full: Sequence[int], multiple: int) -> list[int]:
    return [min(limit, multiple * max(1, round(width / multiple))) for width, limit in zip(widths, full, strict=True)]
