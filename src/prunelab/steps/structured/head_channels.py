"""Smaller attention heads: the directions of each head's queries, keys and values that matter most."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.calibration.moments import RowWeights
from prunelab.calibration.replay import Stream
from prunelab.hardware.devices import converted, upload
from prunelab.models.base import Model
from prunelab.solvers.least_squares import Regression
from prunelab.solvers.low_rank import score_bases, value_bases, value_gains
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Group, install
from prunelab.structure.head_sizes import KEYS, QUERIES, Projections
from prunelab.structure.layers import forward_hooks, weight_of

Directions = dict[str, Tensor]
MULTIPLE = 8  # of a head's size, which the GPU's attention kernels want; less for heads smaller than 32


def tied_heads_notes(model: Model) -> list[str]:
    return [f"The heads of {name} depend on each other, so they are left whole." for name in model.fixed_heads]


def allowed_head_sizes(projections: Projections) -> list[int]:
    """Return the sizes that an attention's heads may have, the largest first."""
    multiple = MULTIPLE if projections.size >= 4 * MULTIPLE else max(2, projections.size // 4)
    return [projections.size, *range(multiple, projections.size, multiple)[::-1]]


def as_channels(group: Group) -> ChannelGroup:
    """Return a group of all that the output projection reads, however wide that is by then."""
    return ChannelGroup(group.name, group.consumer, group.block, ())


@contextmanager
def score_moments(stream: Stream, projections: Projections, weights: RowWeights | None) -> Iterator[list[Tensor]]:
    """Gather the second moments of each head's queries, and of its keys, over the batches that pass meanwhile."""
    moments: list[Any] = [0, 0]

    def accumulate(role: int, rows: Tensor) -> None:
        by_head = rows.float().transpose(0, 1)
        moments[role] += by_head.mT @ by_head

    def record(layer: nn.Module, args: Any, output: Tensor) -> None:
        if (queries := projections.outputs_in(layer, output, QUERIES)) is not None:
            rows = queries.flatten(0, -3)
            if weights:
                roots = upload(weights[projections.group.consumer][stream.number], rows.device).sqrt()
                rows = rows * roots[:, None, None]
            accumulate(QUERIES, rows)
        if (keys := projections.outputs_in(layer, output, KEYS)) is not None:
            keys = keys.float().flatten(1, -3)
            accumulate(KEYS, (keys - keys.mean(1, keepdim=True)).flatten(0, 1))  # Softmax ignores the mean.

    with forward_hooks(projections.layers, record):
        yield moments
    for total in moments if stream.ranks.count > 1 else ():
        stream.ranks.summed(total)


def direction_gains(group: Group, regression: Regression, metric: Tensor) -> Tensor:
    """Return what one more direction of the values in every head explains, from the first to the last."""
    gram, cross = regression.regularised()
    return value_gains(gram, cross @ metric.to(cross), group.width)


def directions_of(regression: Regression, metric: Tensor, moments: Sequence[Tensor], size: int) -> Directions:
    """Return the best `bases` for queries, keys and values, and the `weight` that best reads the new values."""
    gram, cross = regression.regularised()
    values = value_bases(gram, cross @ metric.to(cross), len(moments[0]), size)
    scales = [part.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30) for part in moments]
    queries, keys = (converted(moments[role] / scales[role], gram) for role in (QUERIES, KEYS))
    kept = torch.block_diag(*values)
    return {
        "bases": torch.stack([*score_bases(queries, keys, size), values]).float(),
        "weight": torch.linalg.solve(kept.T @ gram @ kept, kept.T @ cross).T.float(),
    }


def narrow(projections: Projections, size: int, directions: Directions) -> None:
    install(projections.mixed(functional.pad(directions["bases"], (0, projections.size - size))))
    install(projections.scaled_for(size))
    install(projections.resized(size))
    group = projections.group
    install(group.reading(directions["weight"].to(weight_of(group.consumer))))
