"""Steps `channels`, `heads` and `blocks` when they list what to `keep`. Neighbours are cut and repaired in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from prunelab.calibration.streams import require_replay
from prunelab.errors import InputError
from prunelab.exports.heads import expresses_head_size, head_edits
from prunelab.exports.widths import stock_shape
from prunelab.models.base import Model
from prunelab.models.depth import Depth
from prunelab.results.prune import StepResult
from prunelab.specs.step_bases import PlannedSpec
from prunelab.specs.steps import BlocksSpec, ChannelsSpec, HeadsSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.structured.cutting import Cutting
from prunelab.steps.structured.head_channels import narrowable
from prunelab.steps.structured.heads import first_heads, nested_shapes
from prunelab.steps.structured.refit import repaired_tensors
from prunelab.steps.structured.statistics import LayerStatistics, survey_bytes
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.head_sizes import Projections
from prunelab.structure.heads import HeadGroup
from prunelab.structure.layers import is_depthwise


def channel_groups(model: Model) -> list[ChannelGroup]:
    return [group for group in model.sublayers if isinstance(group, ChannelGroup)]


def head_groups(model: Model) -> list[HeadGroup]:
    return [group for group in model.sublayers if isinstance(group, HeadGroup)]


def fewest_channels(group: ChannelGroup) -> int:
    """A depthwise convolution of one channel could not be told from a plain one."""
    return 2 if any(map(is_depthwise, group.between)) else 1


def head_counts(group: HeadGroup) -> list[int]:
    return [keys * each for keys, each in nested_shapes(group)]


def loads_as_stock(model: Model, spec: PlannedSpec) -> bool:
    if isinstance(spec, ChannelsSpec):
        planned = {group.consumer: count for group, count in zip(channel_groups(model), spec.keep, strict=True)}
        widths = [planned.get(group.consumer, group.width) for group in model.resizable]
        return len(set(widths)) <= len({group.width for group in model.resizable}) and (
            stock_shape(model, needed=widths).widths == widths
        )
    if isinstance(spec, BlocksSpec):
        return True
    if len(spec.keep) < len(model.heads) or len(set(spec.keep)) > 1:
        return False
    if isinstance(spec, HeadsSpec) and spec.unit == "channels":
        return expresses_head_size(model, spec.keep[0])
    kept = [first_heads(each, nested_shapes(each)[head_counts(each).index(spec.keep[0])]) for each in model.heads]
    return head_edits(model, kept) is not None


class PlannedStep(Step[PlannedSpec]):
    """The first of the neighbours does the work of all."""

    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec = self.spec
        model.require_own_weights(spec.name)
        require_replay(model, list(model.blocks.values()))
        if isinstance(spec, BlocksSpec):
            if not set(spec.keep) <= set(range(len(model.blocks))) or not Depth(model).without(_removed(model, spec)):
                raise InputError(f"{type(model.module).__name__} cannot be built from the blocks {spec.keep}.")
            return Scope(model.block_tensor_names())
        allowed = _allowed(model, spec)
        if len(allowed) != len(spec.keep):
            raise InputError(
                f"In step {spec.name}, `keep` needs a count for each of the model's {len(allowed)} layers, "
                f"but it lists {len(spec.keep)}."
            )
        for number, (count, counts) in enumerate(zip(spec.keep, allowed, strict=True)):
            if count not in counts:
                raise InputError(
                    f"In step {spec.name}, `keep` asks for {count} of the {max(counts)} {_units(spec)} of layer "
                    f"{number}, and that layer cannot be cut to this number."
                )
        groups = channel_groups(model) if isinstance(spec, ChannelsSpec) else head_groups(model)
        tensors = model.tensor_names([module for group in groups for module in group.modules])
        return Scope(tensors | repaired_tensors(model, model.sublayers), is_stock=loads_as_stock(model, spec))

    @property
    def _leads(self) -> bool:
        return self.spec is self.inputs.together[0]

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        sizes = self.repair_memory(model, model.sublayers) if self._leads else {}
        return sizes | {"disk": sizes.get("disk", 0) + survey_bytes(model) * self._leads}

    def prepare(self, dense: Model) -> None:
        spec = self.spec
        self._names = [name for number, name in enumerate(dense.blocks) if number not in spec.keep]
        self._total = len(dense.blocks) if isinstance(spec, BlocksSpec) else sum(map(max, _allowed(dense, spec)))
        if self._leads:
            LayerStatistics(self.inputs.shared).complete(dense, self.inputs)

    @torch.no_grad()
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec = self.spec
        if self._leads:
            cutting = Cutting(
                model, LayerStatistics(self.inputs.shared), self.inputs, *_plan(model, self.inputs.together)
            )
            cutting.alone() if spec.quick else cutting.in_order()
        if isinstance(spec, BlocksSpec):
            summary = f"{len(self._names)} of the {self._total} blocks were removed."
            return self.result(summary, sparsity=len(self._names) / self._total, removed=self._names)
        share = 1 - sum(spec.keep) / self._total
        what = "inner channels" if isinstance(spec, ChannelsSpec) else "attention heads"
        return self.result(
            f"{share:.1%} of the {'channels inside ' * _narrows(spec)}{what} were removed.",
            sparsity=share,
            repair="least-squares",
        )


def _narrows(spec: Any) -> bool:
    return isinstance(spec, HeadsSpec) and spec.unit == "channels"


def _units(spec: PlannedSpec) -> str:
    return "channels in each head" if _narrows(spec) else spec.name


def _allowed(model: Model, spec: PlannedSpec) -> list[Sequence[int]]:
    if isinstance(spec, ChannelsSpec):
        return [range(min(fewest_channels(group), group.width), group.width + 1) for group in channel_groups(model)]
    if _narrows(spec):
        return [range(1, each.size + 1) for each in narrowable(model)]
    return list(map(head_counts, head_groups(model)))


def _removed(model: Model, spec: PlannedSpec) -> set[nn.Module]:
    return {block for number, block in enumerate(model.blocks.values()) if number not in spec.keep}


def _plan(
    model: Model, specs: Sequence[PlannedSpec]
) -> tuple[dict[nn.Module, int], list[tuple[Projections, int]], set[nn.Module]]:
    counts, sizes, removed = dict[nn.Module, int](), list[tuple[Projections, int]](), set[nn.Module]()
    for spec in specs:
        if isinstance(spec, BlocksSpec):
            removed = _removed(model, spec)
        elif _narrows(spec):
            sizes = list(zip(narrowable(model), spec.keep, strict=True))
        else:
            groups = channel_groups(model) if isinstance(spec, ChannelsSpec) else head_groups(model)
            counts |= {group.consumer: count for group, count in zip(groups, spec.keep, strict=True)}
    return counts, sizes, removed
