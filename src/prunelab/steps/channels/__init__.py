"""Step `channels`: remove the inner channels of MLPs and residual blocks, and repair what read them."""

import numpy as np
from pydantic import Field

from prunelab.calibration.streams import require_replay
from prunelab.models.base import Model
from prunelab.models.channels import Cut, apply_cuts, shift_target
from prunelab.models.language import LanguageModel
from prunelab.models.layers import weight_of
from prunelab.models.structures import STRUCTURES, routed_channels
from prunelab.results.prune import StepResult
from prunelab.specs.steps import ChannelsSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.channels.pruner import ChannelPruner
from prunelab.steps.channels.repair import blocks_of

NEEDS_LOSS = ("gradient", "taylor", "fisher")


class ChosenChannels(ChannelsSpec):
    """Method auto once its search has chosen: the channels themselves, or widths to reconstruct."""

    counts: list[int] = Field(exclude=True)
    kept: list[list[int]] | None = Field(exclude=True)


class Channels(Step[ChannelsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec, groups = self.spec, STRUCTURES["channels"].find(model)
        if spec.method in NEEDS_LOSS:
            model.require_token_head(f"--method {spec.method}")
        if spec.reconstructs or spec.chosen_repair == "least-squares":
            require_replay(model, blocks_of(groups), "Use a method such as taylor, with --repair mean or none.")
        notes = []
        if spec.chosen_repair == "mean" and not all(map(shift_target, groups)):
            notes.append("This model's MLPs have no bias to hold the mean, so that repair changed nothing.")
        if routed := routed_channels(model):
            share = routed / STRUCTURES["channels"].count(model)[0]
            notes.append(f"The routed experts are left whole. They hold {share:.0%} of the channels.")
        changed = [module for group in groups for module in group.modules]
        changed += [target[0] for group in groups if spec.chosen_repair != "none" and (target := shift_target(group))]
        return Scope(model.tensor_names(changed), notes)

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        spec = self.spec
        if not isinstance(model, LanguageModel) or not spec.reads_data:
            return {}
        fits = spec.reconstructs or spec.chosen_repair == "least-squares"
        kept = (1 - (spec.sparsity or 0)) * sum(weight_of(group.consumer).numel() for group in model.groups)
        return self.language_memory(model, "reconstruct" if fits else "taylor", int(4 * kept) * fits)

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        before = STRUCTURES["channels"].count(model)[0]
        apply_cuts(model.groups, self._cuts(model))
        sparsity = 1 - STRUCTURES["channels"].count(model)[0] / before
        summary = f"{sparsity:.1%} of the inner channels were removed, by {self.spec.method}."
        return self.result(summary, sparsity=sparsity, repair=self.spec.chosen_repair)

    def _cuts(self, model: Model) -> list[Cut]:
        spec, repair = self.spec, self.spec.chosen_repair
        pruner = ChannelPruner(model, self.inputs, spec.least_width, spec.round_to)
        if not isinstance(spec, ChosenChannels):
            return pruner.pruned(spec.method, spec.sparsity or 0.0, repair, uneven=spec.widths == "uneven")
        if spec.kept is None:
            return pruner.reconstructed(spec.counts, repair, self.inputs.checkpoints)
        return pruner.repaired([np.array(each) for each in spec.kept], repair, checkpoints=self.inputs.checkpoints)


STEP = Channels
