"""Step `channels`: remove the inner channels of MLPs and residual blocks, and repair what read them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from prunelab.calibration.streams import require_replay
from prunelab.errors import InputError
from prunelab.exports.widths import stock_shape
from prunelab.features.fusion import kept_count
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.structures import STRUCTURES
from prunelab.results.prune import StepResult
from prunelab.specs.steps import ChannelsSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.structured import expert_channels
from prunelab.steps.structured.pruner import ChannelPruner
from prunelab.steps.structured.reconstruct import rounded_widths
from prunelab.steps.structured.refit import blocks_of, repaired_tensors
from prunelab.structure.cuts import Cut, Group, apply_cuts, shift_target
from prunelab.structure.experts import MoELayer, routed_channels

GROUPED_ROW_BYTES = 16  # of which torch's product over all experts wants a multiple
NEEDS_LOSS = ("gradient", "taylor", "fisher")


class ChosenChannels(ChannelsSpec):
    """Method auto once its search has chosen: the channels themselves, or widths to reconstruct."""

    counts: list[int] = Field(exclude=True)
    kept: list[list[int]] | None = Field(exclude=True)


class ChannelsStep(Step[ChannelsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, groups, mixtures, notes = self.spec, model.groups, self._mixtures(model), []
        if not mixtures:
            model.require_channels()
        if spec.method in NEEDS_LOSS:
            model.require_token_head(f"--method {spec.method}")
            if model.output != "tokens" and self.inputs.calibration().labels is None:
                raise InputError(
                    f"--method {spec.method} needs labelled classes. Use reconstruct, which needs no labels."
                )
        if spec.reconstructs or spec.refits:
            for blocks in filter(None, (blocks_of(groups), list(model.blocks.values()) * bool(mixtures))):
                require_replay(model, blocks, "Use a method such as taylor, with --repair mean or none.")
        if spec.chosen_repair == "mean":
            if not any(map(shift_target, groups)):
                raise InputError(
                    "--repair mean would change nothing, since this model's MLPs have no bias to hold the mean. "
                    "Use --repair least-squares or none."
                )
            if mixtures or not all(map(shift_target, groups)):
                notes.append("Some MLPs have no bias to hold the mean. --repair least-squares would repair those too.")
        if left := routed_channels(model.module) - sum(each.count * each.width for each in mixtures):
            share = left / STRUCTURES["channels"].count(model)[0]
            remedy = " Method reconstruct cuts them." * bool(model.moe_layers)
            notes.append(f"The routed experts are left whole. They hold {share:.0%} of the channels.{remedy}")
        tensors = model.tensor_names([module for group in (*groups, *mixtures) for module in group.modules])
        if spec.chosen_repair != "none":
            tensors |= repaired_tensors(model, groups)
        return Scope(tensors, notes, self._is_stock(model))

    def _mixtures(self, model: Model) -> list[MoELayer]:
        return model.moe_layers if self.spec.method in expert_channels.METHODS else []

    def _even_widths(self, groups: Sequence[Group], multiple: int = 1) -> list[int]:
        full, multiple = [group.width for group in groups], math.lcm(self.spec.round_to, multiple)
        return rounded_widths([kept_count(each, self.spec.sparsity or 0) for each in full], full, multiple)

    def _expert_widths(self, model: Model) -> list[int]:
        itemsize = min(model.dtype.itemsize, self.inputs.precision.itemsize)
        return self._even_widths(self._mixtures(model), GROUPED_ROW_BYTES // itemsize)

    def _is_stock(self, model: Model) -> bool:
        if self.spec.widths == "uneven" or self.spec.sparsity is None:
            return self.spec.sparsity == 0
        widths = self._even_widths(model.groups) + self._expert_widths(model)
        widths += [group.width for group in model.resizable[len(widths) :]]
        return stock_shape(model, needed=widths).widths == widths

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        spec = self.spec
        if not isinstance(model, LanguageModel) or not spec.reads_data:
            return {}
        if spec.reconstructs or spec.refits:
            return self.repair_memory(model, model.resizable, 1 - (spec.sparsity or 0))
        return self.language_memory(model, "taylor", 0)

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, before = self.spec, STRUCTURES["channels"].count(model)[0]
        groups = [group for group in model.groups if group.width]
        if groups and (cuts := self._cuts(model)):
            apply_cuts(groups, cuts)
        if widths := self._expert_widths(model):
            expert_channels.cut_expert_channels(model, self.inputs, spec.method, widths, refits=spec.refits)
        sparsity = 1 - STRUCTURES["channels"].count(model)[0] / before
        summary = f"{sparsity:.1%} of the inner channels were removed, by {spec.method}."
        return self.result(summary, sparsity=sparsity, repair=spec.chosen_repair)

    def _cuts(self, model: Model) -> list[Cut]:
        spec, inputs, repair = self.spec, self.inputs, self.spec.chosen_repair
        if not all(group.is_plain for group in model.groups):  # a run that stopped before these were found has fewer
            inputs = replace(inputs, checkpoints=inputs.checkpoints.within("depthwise"))
        pruner = ChannelPruner(model, inputs, spec.least_width, spec.round_to, in_place=spec.refits)
        if not isinstance(spec, ChosenChannels):
            return pruner.pruned(spec.method, spec.sparsity or 0.0, repair, uneven=spec.widths == "uneven")
        if spec.kept is None:
            return pruner.reconstructed(spec.counts, repair, inputs.checkpoints)
        return pruner.repaired([np.array(each) for each in spec.kept], repair, checkpoints=inputs.checkpoints)
