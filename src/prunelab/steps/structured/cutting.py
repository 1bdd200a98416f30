"""Cutting channels, heads and blocks to a plan, all in one pass."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.hardware.devices import precise_device, upload
from prunelab.models.base import Model
from prunelab.solvers.least_squares import Regression
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.blocks import remove_blocks
from prunelab.steps.structured.head_channels import as_channels, directions_of, narrow
from prunelab.steps.structured.refit import BlockRefit, least_squares
from prunelab.steps.structured.statistics import LayerStatistics
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Cut, Group, apply_cuts
from prunelab.structure.head_sizes import Projections


@dataclass
class Cutting:
    model: Model
    survey: LayerStatistics
    inputs: StepInputs
    counts: Mapping[nn.Module, int]  # of the channels or heads that stay, by the layer that reads them
    sizes: list[tuple[Projections, int]]  # of the heads
    removed: Set[nn.Module]  # blocks

    def __post_init__(self) -> None:
        self._device = precise_device(self.inputs.device)
        self._narrowed = {each.group.consumer: (each, size) for each, size in self.sizes if size < each.size}
        self._groups = [
            as_channels(group) if group.consumer in self._narrowed else group
            for group in self.model.sublayers
            if group.block not in self.removed
        ]

    @torch.no_grad()
    def alone(self) -> None:
        """Each layer is fitted by itself, from the survey's moments. That reads no data."""
        for group in self._groups:
            self._cut(group)
        self._finish()

    def in_order(self) -> None:
        """Each layer is fitted so that the pruned stream lands on the dense one."""
        data = self.inputs.through(self.model)
        weights = self.survey.weights_for(data, self._groups)
        BlockRefit(
            data,
            self._groups,
            self._kept,
            weights,
            self.inputs.checkpoints,
            skipped=self.removed,
            before_group=self._start,
        ).apply()
        self._finish()

    def _start(self, group: Group) -> None:
        """So that the refit gathers moments of the kept units alone. Their weights stay the dense ones: the survey's
        fit has seen the rows that the refit holds back."""
        if group.consumer in self._narrowed:
            self._cut(group)
        elif self._loses_units(group) and not _has_gate(group):
            apply_cuts([group], [Cut(self._best(group, self.survey.of(group)))])

    def _loses_units(self, group: Group) -> bool:
        return self.counts.get(group.consumer, group.width) < group.width

    def _kept(self, group: Group, regression: Regression) -> Tensor:
        return self._best(group, self.survey.of(group)) if _has_gate(group) else torch.arange(group.width)

    def _best(self, group: Group, found: dict[str, Tensor]) -> Tensor:
        return found["order"][: self.counts.get(group.consumer, group.width)].sort().values

    def _cut(self, group: Group) -> None:
        if group.consumer in self._narrowed:
            projections, size = self._narrowed[group.consumer]
            found = self.survey.of(group)
            regression = self.survey.regression(group, found, self._device)
            products = [upload(found[name], self._device) for name in ("queries", "keys")]
            narrow(projections, size, directions_of(regression, found["metric"], products, size))
        elif self._loses_units(group):
            found = self.survey.of(group)
            regression = self.survey.regression(group, found, self._device)
            apply_cuts([group], [least_squares(regression, self._best(group, found))])

    def _finish(self) -> None:
        if self.removed:
            remove_blocks(self.model, self.removed)
        if self._narrowed:
            self.model.forget_structure()


def _has_gate(group: Group) -> bool:
    """A squeeze-excitation, which the refit must see whole."""
    return isinstance(group, ChannelGroup) and group.squeeze is not None
