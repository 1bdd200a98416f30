"""Method `reconstruct`: keep the channels that explain what the head reads of the dense output. It needs no labels."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.calibration.moments import RowWeights
from prunelab.calibration.rows import output_rows
from prunelab.models.devices import storage_for
from prunelab.models.gradients import row_parts
from prunelab.models.kernels import matmul
from prunelab.models.layers import weight_of
from prunelab.solvers.least_squares import Regression
from prunelab.solvers.subset import Subset
from prunelab.steps.channels.repair import Pass, consumer_of, dense_regressions

EVEN_SHARE = 0.1  # of the weight, spread over all tokens and directions alike, since gradients are local
RANKING_ROWS = 16_000  # tokens that are enough to rank the channels


@dataclass(frozen=True)
class Sensitivity:
    """How much the logits depend on each group's output."""

    token_weights: RowWeights  # their mean is 1
    metrics: list[Tensor]  # R for each group: an error e in its output costs ‖eR‖²


def sensitivity(data: Pass) -> Sensitivity:
    """From the gradient of a random projection of the logits, which needs no labels."""
    groups, outputs = data.model.groups, dict[nn.Module, Tensor]()
    weights: list[list[Tensor]] = [[] for _ in groups]
    sizes = [len(weight_of(group.consumer)) for group in groups]
    storage = storage_for(sum(4 * size**2 for size in sizes), data.device)
    products = [torch.zeros(size, size, device=storage) for size in sizes]

    def expose(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        # The first time only: a block that is computed anew in the backward pass would else be kept alive.
        outputs.setdefault(module, output.requires_grad_())
        return output.clone()

    def gradients_of(batch: Tensor) -> Sequence[Tensor]:
        logits = data.model.logits(batch)
        direction, exposed = _random_direction(logits.detach(), generator), [outputs[each.consumer] for each in groups]
        return torch.autograd.grad(logits, exposed, direction, materialize_grads=True)

    with ExitStack() as hooks, torch.enable_grad():
        for group in groups:
            hooks.enter_context(group.consumer.register_forward_hook(expose))
        generator = torch.Generator(data.device).manual_seed(0)
        for batch in data.batches:
            data.before_batch()
            for index, (group, gradient) in enumerate(zip(groups, gradients_of(batch), strict=True)):
                rows = output_rows(group.consumer, gradient)
                weights[index].append(rows.norm(dim=1))
                products[index] += matmul(rows.T.contiguous(), rows).to(storage)
            outputs.clear()
    means = [torch.cat(each).mean().clamp(min=1e-30) for each in weights]
    scaled = {
        consumer_of(group): [EVEN_SHARE + (1 - EVEN_SHARE) * part / mean for part in each]
        for group, each, mean in zip(groups, weights, means, strict=True)
    }
    return Sensitivity(scaled, [_root(product.cpu().double()) for product in products])


def _random_direction(logits: Tensor, generator: torch.Generator) -> Tensor:
    rows = logits.flatten(0, -2)
    direction = torch.empty_like(rows)
    for part in row_parts(len(rows)) if logits.dim() > 2 else [slice(None)]:
        # Softened, so that the likely alternatives to a confident answer count too.
        likely = (rows[part].float() / 4).softmax(-1)
        noise = likely.sqrt() * torch.empty_like(likely).normal_(generator=generator)
        direction[part] = noise - likely * noise.sum(-1, keepdim=True)
    return direction.view_as(logits)


def _root(product: Tensor) -> Tensor:
    product.diagonal().add_(EVEN_SHARE * product.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky(product)


def _subset(regression: Regression, metric: Tensor) -> Subset:
    gram, cross = regression.regularised()
    return Subset(torch.cat([gram, cross @ metric.to(cross)], 1), regression.taps)


def best_channels(regression: Regression, metric: Tensor, count: int) -> Tensor:
    subset = _subset(regression, metric)
    subset.grow(count)
    return subset.swapped()


def channel_gains(data: Pass, sensitive: Sensitivity, depth: float = 1.0) -> list[np.ndarray]:
    """Each channel's worth when forward selection reaches it in the dense model, comparable across groups.

    Only the first `depth` of each group's channels are ranked; the rest get 0.
    """
    enough = -(-RANKING_ROWS // min(len(each[0]) for each in sensitive.token_weights.values()))
    regressions = dense_regressions(replace(data, batches=data.batches[:enough]), sensitive.token_weights)

    def ranked(regression: Regression, metric: Tensor) -> np.ndarray:
        subset = _subset(regression, metric)
        scores = np.zeros(len(subset.inside))
        order, gains = subset.grow(min(len(scores), max(1, round(depth * len(scores)))))
        scores[order.cpu()] = np.sort(gains.cpu())[::-1]
        return scores

    # Not a loop, whose variable would keep one block's moments while the next block's are gathered.
    return list(map(ranked, regressions, sensitive.metrics))


def rounded(widths: Sequence[int], full: Sequence[int], multiple: int) -> list[int]:
    return [min(limit, multiple * max(1, round(width / multiple))) for width, limit in zip(widths, full, strict=True)]
