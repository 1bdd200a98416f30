"""What the steps `channels`, `heads` and `blocks` share. Each allocates from a `sparsity`, or from its list `keep`."""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeVar

import torch
from torch import nn

from prunelab.calibration.batches import Calibration
from prunelab.calibration.replay import require_replay
from prunelab.errors import InputError
from prunelab.models.base import Model
from prunelab.results.prune import StepResult
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import BlocksSpec, ChannelsSpec, HeadsSpec
from prunelab.steps.base import Step, StepInputs, step_for
from prunelab.steps.structured.pruner import CutPlan, Pruner
from prunelab.steps.structured.selection import nested_shapes
from prunelab.steps.structured.statistics import LayerStatistics, statistics_bytes
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Group, shift_target
from prunelab.structure.heads import HeadGroup

StructuredSpec = TypeVar("StructuredSpec", ChannelsSpec, HeadsSpec, BlocksSpec)


def channel_groups(model: Model) -> list[ChannelGroup]:
    """Return the groups that a `keep` of channels counts, in its order."""
    return [group for group in model.sublayers if isinstance(group, ChannelGroup)]


def head_groups(model: Model) -> list[HeadGroup]:
    """Return the attentions that a `keep` of heads counts, in its order."""
    return [group for group in model.sublayers if isinstance(group, HeadGroup)]


def head_counts(group: HeadGroup) -> list[int]:
    return [shape.heads for shape in nested_shapes(group)]


class StructuredStep(Step[StructuredSpec]):
    """A step that only allocates, and leaves selection and refit to the `Pruner`.

    Neighbours that list what to `keep` are cut in one pass, which the first of them makes.
    """

    @abstractmethod
    def listed_plan(self, model: Model) -> CutPlan:
        """Return the allocation that `keep` lists, or refuse it."""

    @abstractmethod
    def allocate(self, pruner: Pruner) -> CutPlan:
        """Return the allocation for the step's sparsity."""

    @abstractmethod
    def summarise(self, model: Model, plan: CutPlan) -> StepResult:
        """Describe what the plan removes from a model that has not been cut yet."""

    def refitted(self, model: Model) -> Sequence[Group]:
        """Return the groups whose consumers are fitted again."""
        return model.sublayers

    def pruner(self, model: Model) -> Pruner:
        return Pruner(model, self.inputs, self.refitted(model))

    @property
    def estimated_as(self) -> str | None:
        return "reconstruct" if self.spec.reads_data else None

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        if not self.spec.reads_data or (self.spec.keep and not self._leads):
            return {}
        sizes = self.refit_memory(model, model.sublayers)
        if self.spec.keep:  # The search that writes such steps also keeps the layers' statistics.
            sizes["disk"] = sizes.get("disk", 0) + statistics_bytes(model)
        return sizes

    def refit_memory(self, model: Model, groups: Sequence[Group], kept: float = 1.0) -> dict[str, int]:
        """Estimate the memory for refitting these groups, and for saving the share `kept` of their weights."""
        disk = int(4 * kept * sum(group.weight.numel() for group in groups))
        return self.language_memory(model, disk) if self.inputs.calibration().is_token_rows else {}

    def prepare(self, original: Model) -> None:
        if self.spec.keep:  # By this step's turn, a neighbour may have made its cut.
            self._result = self.summarise(original, self.listed_plan(original))
        if self._leads and self.spec.uses_original_ranking:
            LayerStatistics(self.inputs.shared).complete(original, self.inputs)

    @torch.no_grad()
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        if not self.spec.keep:
            plan = self.allocate(pruner := self.pruner(model))
            self._result = self.summarise(model, plan)
            pruner.cut(plan, refits=self.spec.refits)
        elif self._leads:
            self._cut_with_neighbours(model)
        return self._result

    @property
    def _leads(self) -> bool:
        return bool(self.spec.keep) and self.spec is self.inputs.together[0]

    def _cut_with_neighbours(self, model: Model) -> None:
        inputs = self.inputs
        plan = reduce(operator.or_, (step_for(spec, inputs).listed_plan(model) for spec in inputs.together))
        if self.spec.uses_original_ranking:
            LayerStatistics(inputs.shared).cut(model, plan, inputs, quick=self.spec.quick)
            return
        groups = model.sublayers if len(inputs.together) > 1 else self.refitted(model)
        # A cut by the original's ranking numbers the units otherwise, so its checkpoints must not be read.
        inputs = replace(inputs, checkpoints=inputs.checkpoints.within("reselected"))
        Pruner(model, inputs, groups).cut(plan, refits=True)

    @property
    def sparsity(self) -> float:
        return self.spec.sparsity or 0

    @property
    def by_method(self) -> str:
        """The end of the summary's sentence."""
        return "" if self.spec.keep else f", by {self.spec.method}"

    def require_replay(self, model: Model, remedy: str = "", blocks: Sequence[nn.Module] = ()) -> None:
        """Refuse a model whose blocks cannot be calibrated in turn. `keep` has no other method, and so no remedy."""
        require_replay(model, blocks, "" if self.spec.keep else remedy)

    def listed_counts(self, allowed: Sequence[Sequence[int]], units: str) -> list[int]:
        """Return `keep`, if it has one of the `allowed` counts for each layer."""
        name, keep = self.spec.name, self.spec.keep
        if len(allowed) != len(keep):
            raise InputError(
                f"In step {name}, `keep` needs a count for each of the model's {len(allowed)} layers, "
                f"but it lists {len(keep)}."
            )
        for layer, (count, counts) in enumerate(zip(keep, allowed, strict=True)):
            if count not in counts:
                raise InputError(
                    f"In step {name}, `keep` asks for {count} of the {max(counts)} {units} of layer {layer}, "
                    "and that layer cannot be cut to this number."
                )
        return keep

    def changed_tensors(self, model: Model, cut: Sequence[Group], *, is_repaired: bool) -> set[str]:
        """Return the names of the tensors of the groups that are `cut`, and of those that the repair changes."""
        modules = [module for group in cut for module in group.modules]
        if is_repaired:
            groups = self.refitted(model)
            modules += [group.consumer for group in groups]
            modules += [target[0] for target in map(shift_target, groups) if target]
        return model.tensor_names(modules)


def loads_as_stock(model: Model, spec: StepSpec) -> bool:
    """Return whether the library's config is sure to express what a step of `channels` or `heads` leaves."""
    return step_for(spec, StepInputs(lambda: Calibration([]), model.device)).is_stock(model)
