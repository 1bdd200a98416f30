"""Method `reconstruct`: which channels, heads and blocks explain most of the original's output. It needs no labels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prunelab.calibration.activations import input_rows, stream_rows
from prunelab.calibration.block_loop import each_block
from prunelab.calibration.moments import MomentKind, Moments
from prunelab.calibration.replay import CalibrationPass
from prunelab.calibration.sensitivity import Sensitivity
from prunelab.hardware.disk_tensors import loaded
from prunelab.solvers.least_squares import PART_ROWS, RIDGE, Regression, solve_in_place
from prunelab.solvers.subset import SubsetRegression
from prunelab.steps.structured.refit import groups_in
from prunelab.structure.heads import HeadGroup
from prunelab.structure.layers import forward_hooks
from prunelab.structure.matrices import Matrix

ByBatch = dict[int, Tensor]


class HeadShape(NamedTuple):
    kv_groups: int
    queries: int  # in each key-value group

    @property
    def heads(self) -> int:
        return self.kv_groups * self.queries


def shape_of(group: HeadGroup) -> HeadShape:
    queries, kv_groups = group.heads.counts
    return HeadShape(kv_groups, queries // kv_groups)


def nested_shapes(group: HeadGroup, unit: str | None = None) -> list[HeadShape]:
    """Return the shapes that an attention takes as it loses one `unit` after another, from the smallest to its own."""
    kv_groups, queries = shape_of(group)
    if unit == "groups" or (unit is None and queries == 1):
        return [HeadShape(count, queries) for count in range(1, kv_groups + 1)]
    return [HeadShape(kv_groups, count) for count in range(1, queries + 1)]


def subset_of(regression: Regression, metric: Tensor) -> SubsetRegression:
    inputs, outputs = regression.cross.shape
    table = regression.x_mean.new_empty(inputs, inputs + outputs)
    regression.write_regularised(table[:, :inputs], table[:, inputs:])
    metric = metric.to(table)
    for rows in table[:, inputs:].split(PART_ROWS):
        rows.copy_(rows @ metric)
    return SubsetRegression(table, regression.kernel_size)


def best_channels(regression: Regression, metric: Tensor, count: int) -> Tensor:
    """Return the channels that forward selection and then swaps find."""
    subset = subset_of(regression, metric)
    subset.grow(count)
    return subset.swapped()


def backward_elimination(subset: SubsetRegression, full: HeadShape, shape: HeadShape) -> tuple[Tensor, list[Tensor]]:
    """Drop whole key-value groups, then rounds of one head from each. Return the kept heads, and each move's cost."""
    subset.sweep(torch.arange(full.heads, device=subset.table.device), adding=True)
    by_group = subset.coarser(full.queries)
    costs = [-by_group.move(1, adding=False)[1][0] for _ in range(full.kv_groups - shape.kv_groups)]
    subset.inside = by_group.inside.repeat_interleave(full.queries)
    subset.count = shape.kv_groups * full.queries
    for left in range(full.queries, shape.queries, -1):
        cost = subset.table.new_zeros(())
        for _ in range(shape.kv_groups):
            done = (subset.inside.view(full).sum(1) < left).repeat_interleave(full.queries)
            cost = cost - subset.move(1, adding=False, spared=done)[1][0]
        costs.append(cost)
    return subset.inside.cpu().nonzero()[:, 0], costs


def removal_costs(
    data: CalibrationPass, candidates: Mapping[nn.Module, nn.Module], sensitivity: Sensitivity
) -> Iterator[tuple[nn.Module, float]]:
    """Yield each block or sublayer with the part of what it adds that the layer before it cannot supply.

    `candidates` maps each to its last layer. The costs are weighted by the output's sensitivity.
    """
    groups, earlier_inputs = data.model.sublayers, ByBatch()
    inputs: dict[nn.Module, ByBatch] = defaultdict(dict)
    outputs: dict[nn.Module, ByBatch] = defaultdict(dict)

    def record(consumer: nn.Module, args: Any, output: Tensor) -> None:
        inputs[consumer][stream.batch] = stream.storage.keep(input_rows(consumer, args[0]))
        if consumer in candidates:
            outputs[consumer][stream.batch] = stream.storage.keep(output)

    for block in each_block(data):
        stream = block.stream
        consumers = [group.consumer for group in groups_in(block.module, groups)]
        entering = list(map(stream.storage.keep, stream.hidden)) if block.module in candidates else []
        with forward_hooks(consumers, record):
            stream.advance()
        if block.module in candidates:
            pairs = enumerate(zip(entering, stream.hidden, strict=True))
            added = {batch: stream.storage.keep(new - old) for batch, (old, new) in pairs if new.shape == old.shape}
            yield block.module, _fit_error(block.module, candidates[block.module], earlier_inputs, added, sensitivity)
        for consumer in consumers:
            if consumer in candidates:
                yield consumer, _fit_error(consumer, consumer, earlier_inputs, outputs.pop(consumer), sensitivity)
            earlier_inputs = inputs.pop(consumer)


def _fit_error(part: nn.Module, layer: nn.Module, inputs: ByBatch, added: ByBatch, sensitivity: Sensitivity) -> float:
    """Return the weighted squared error of the least-squares fit from `inputs` to what this `part` has `added`."""
    if not added:  # The part changes the stream's shape.
        return torch.inf
    device = sensitivity.token_weights[part][0].device
    metric = sensitivity.metric(part).float().to(device)
    moments = Moments(MomentKind.REGRESSION, [Matrix("a block", layer)])
    total = torch.zeros((), device=device)
    for batch, output in added.items():
        y = stream_rows(layer, loaded(output, device)) @ metric
        weights = sensitivity.token_weights[part][batch]
        total += weights @ y.square().sum(1)
        if batch in inputs and len(inputs[batch]) == len(y):
            moments.add(loaded(inputs[batch], device), y, weights)
    if not moments.sums:
        return float(total)
    gram, cross = moments.gram(), moments.cross()
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-30)
    return float(total) - float(solve_in_place(gram, cross).mul_(cross).sum())
