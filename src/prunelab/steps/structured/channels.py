"""Step `channels`: remove the inner channels of MLPs and residual blocks, and repair the layers that read them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from prunelab.errors import InputError
from prunelab.exports.safetensors.shapes import stock_shape
from prunelab.features import kept_count, top_indices
from prunelab.models.base import Model
from prunelab.models.counts import channel_count
from prunelab.results.prune import StepResult
from prunelab.specs.steps import ChannelsSpec
from prunelab.steps.base import Scope
from prunelab.steps.structured import experts
from prunelab.steps.structured.base import StructuredStep, channel_groups
from prunelab.steps.structured.pruner import ChannelPruner, CutPlan, Pruner, rounded_width
from prunelab.steps.structured.refit import blocks_of
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Group, shift_target
from prunelab.structure.experts import MoELayer, routed_channels

GROUPED_ROW_BYTES = 16  # torch's product over all experts wants rows of a multiple of this size.
NEEDS_LOSS = ("gradient", "taylor", "fisher")
# From this sparsity on, the attentions are refitted too. That takes a quarter longer, and pays only for large errors.
DEEP_CUT = 2 / 3


class ChosenChannels(ChannelsSpec):
    """Method auto once its search has chosen: the channels themselves, or widths to reconstruct."""

    counts: list[int] = Field(exclude=True)
    kept: list[list[int]] | None = Field(exclude=True)


class ChannelsStep(StructuredStep[ChannelsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, notes = self.spec, []
        groups, moe_layers = self._groups(model), self._moe_layers(model)
        remedy = "Use a method such as taylor, with --repair mean or none."
        if not moe_layers:
            model.require_channels()
        if spec.keep:
            model.require_own_weights("channels")
            self.require_replay(model)
        elif spec.reconstructs or spec.refits:
            self.require_replay(model, remedy, blocks_of(groups))
            if moe_layers:
                self.require_replay(model, remedy)
        if spec.method in NEEDS_LOSS:
            model.require_token_head(f"--method {spec.method}")
            if model.output != "tokens" and self.inputs.calibration().labels is None:
                raise InputError(
                    f"--method {spec.method} needs labelled classes. Use reconstruct, which needs no labels."
                )
        if spec.chosen_repair == "mean":
            if not any(map(shift_target, groups)):
                raise InputError(
                    "--repair mean would change nothing, since this model's MLPs have no bias to hold the mean. "
                    "Use --repair least-squares or none."
                )
            if moe_layers or not all(map(shift_target, groups)):
                notes.append("Some MLPs have no bias to hold the mean. --repair least-squares would repair those too.")
        if left := routed_channels(model.module) - sum(layer.count * layer.width for layer in moe_layers):
            note = f"The routed experts are left whole. They hold {left / channel_count(model):.0%} of the channels."
            notes.append(f"{note} Method reconstruct cuts them." if model.moe_layers and not spec.keep else note)
        is_stock = self.is_stock(model)  # This refuses a list that does not fit, before its counts are used.
        tensors = self.changed_tensors(model, [*groups, *moe_layers], is_repaired=spec.chosen_repair != "none")
        return Scope(tensors, notes, is_stock)

    def _groups(self, model: Model) -> list[ChannelGroup]:
        return channel_groups(model) if self.spec.keep else [group for group in model.groups if group.width]

    def _moe_layers(self, model: Model) -> list[MoELayer]:
        return model.moe_layers if self.spec.method in experts.CHANNEL_METHODS and not self.spec.keep else []

    def refitted(self, model: Model) -> Sequence[Group]:
        spec, groups = self.spec, self._groups(model)
        if spec.uses_original_ranking:
            return model.sublayers
        total = sum(group.width for group in groups)
        sparsity = 1 - sum(spec.keep) / total if spec.keep else self.sparsity
        if sparsity < DEEP_CUT or not (spec.reconstructs and spec.refits) or getattr(spec, "kept", None):
            return groups
        is_same_pass = channel_groups(model) == groups and blocks_of(model.sublayers) == blocks_of(groups)
        return model.sublayers if is_same_pass else groups

    def pruner(self, model: Model) -> Pruner:
        groups, checkpoints = self.refitted(model), self.inputs.checkpoints
        # A checkpoint numbers its groups, so one from a release that refitted fewer of them must not be read.
        if not all(group.is_plain for group in model.groups):
            checkpoints = checkpoints.within("depthwise")
        if groups != self._groups(model):
            checkpoints = checkpoints.within("with-attention")
        return Pruner(model, replace(self.inputs, checkpoints=checkpoints), groups, blocks_of(groups))

    @property
    def estimated_as(self) -> str | None:
        spec = self.spec
        only_scores = spec.reads_data and not (spec.keep or spec.reconstructs or spec.refits)
        return "taylor" if only_scores else super().estimated_as

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        spec = self.spec
        if spec.keep or not spec.reads_data:
            return super().memory(model, tensors)
        if spec.reconstructs or spec.refits:
            return self.refit_memory(model, model.resizable, 1 - self.sparsity)
        return self.language_memory(model, 0)

    def is_stock(self, model: Model) -> bool:
        spec = self.spec
        if spec.keep:
            counts = self.listed_plan(model).channels
        elif spec.widths == "uneven" or spec.sparsity is None:
            return spec.sparsity == 0
        else:
            counts = self._uniform_widths(self._groups(model)) | self._expert_widths(model)
        widths = [counts.get(group, group.width) for group in model.resizable]
        if spec.keep and len(set(widths)) > len({group.width for group in model.resizable}):
            return False  # This spares building the model, which a search would do for each of its candidates.
        return stock_shape(model, needed=widths).widths == widths

    def _uniform_widths(self, groups: Sequence[Group], multiple: int = 1) -> dict[Group, int]:
        multiple = math.lcm(self.spec.round_to, multiple)
        return {group: rounded_width(group, kept_count(group.width, self.sparsity), multiple) for group in groups}

    def _expert_widths(self, model: Model) -> dict[Group, int]:
        itemsize = min(model.dtype.itemsize, self.inputs.precision.itemsize)
        return self._uniform_widths(self._moe_layers(model), GROUPED_ROW_BYTES // itemsize)

    def listed_plan(self, model: Model) -> CutPlan:
        groups = self._groups(model)
        allowed = [range(min(group.min_width, group.width), group.width + 1) for group in groups]
        return CutPlan(dict(zip(groups, self.listed_counts(allowed, "channels"), strict=True)))

    def allocate(self, pruner: Pruner) -> CutPlan:
        spec, checkpoints, repair = self.spec, pruner.inputs.checkpoints, self.spec.chosen_repair
        channels = ChannelPruner(pruner.model, pruner.inputs, spec.least_width, spec.round_to, pruner)
        if not channels.groups:
            return CutPlan()
        # The choice is saved, since the checkpoints after it fit no other.
        if isinstance(spec, ChosenChannels):
            widths, kept = spec.counts, spec.kept
        elif spec.method == "reconstruct":
            kept = None
            widths = checkpoints.remembered("widths", list[int], lambda: self._widths_by_gain(channels))
        else:
            kept = checkpoints.remembered("kept", list[list[int]], lambda: self._best_scored(channels))
            widths = list(map(len, kept))
        plan = CutPlan(dict(zip(channels.groups, widths, strict=True)))
        if kept is not None:
            cuts = channels.repaired(list(map(np.array, kept)), "none" if spec.refits else repair)
        elif not spec.refits:
            cuts = channels.reconstructed(widths, repair, checkpoints)
        else:
            return plan
        return replace(plan, chosen=dict(zip(channels.groups, cuts, strict=True)))

    def _widths_by_gain(self, channels: ChannelPruner) -> list[int]:
        gains = channels.gains(self.sparsity) if self.spec.widths == "uneven" else None
        return channels.widths(self.sparsity, gains)

    def _best_scored(self, channels: ChannelPruner) -> list[list[int]]:
        self.inputs.progress.stage(f"Scoring by {self.spec.method}")
        scores = channels.scores(self.spec.method, self.inputs.seed)
        # Scores have a scale of their own in each block, so each is divided by its block's mean.
        relative = [layer / (np.mean(layer) or 1) for layer in scores] if self.spec.widths == "uneven" else None
        widths = channels.widths(self.sparsity, relative)
        return [top_indices(layer, width).tolist() for layer, width in zip(scores, widths, strict=True)]

    def summarise(self, model: Model, plan: CutPlan) -> StepResult:
        total, expert_widths = channel_count(model), self._expert_widths(model)
        removed = sum(group.width - count for group, count in plan.channels.items())
        removed += sum(layer.count * (layer.width - expert_widths[layer]) for layer in self._moe_layers(model))
        sparsity = 1 - (total - removed) / total
        summary = f"{sparsity:.1%} of the inner channels were removed{self.by_method}."
        return self.result(summary, sparsity=sparsity, repair=self.spec.chosen_repair)

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        result = super().apply(model, tensors)
        if widths := self._expert_widths(model):
            experts.cut_expert_channels(model, self.inputs, self.spec.method, widths, refits=self.spec.refits)
        return result
