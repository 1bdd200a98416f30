"""The structured pruner. Given how many units each layer keeps, it selects them and refits the model in one pass.

`ChannelPruner` makes trial cuts with it, and leaves the model as it was.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.calibration.moments import MomentKind, gather_moments
from prunelab.calibration.replay import CalibrationPass, Stream
from prunelab.calibration.sensitivity import Layers, Sensitivity, measure_sensitivity, ranking_part
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.features import Selection, global_widths, kept_count
from prunelab.hardware.devices import AdaptiveBatch
from prunelab.models.base import Model
from prunelab.models.depth import BlockRemover
from prunelab.models.placement import whole_model_on
from prunelab.progress import SILENT
from prunelab.solvers.least_squares import Regression
from prunelab.steps.base import StepInputs
from prunelab.steps.structured import refit, scorers
from prunelab.steps.structured.head_channels import Directions, as_channels, directions_of, narrow, score_moments
from prunelab.steps.structured.selection import HeadShape, backward_elimination, best_channels, shape_of, subset_of
from prunelab.structure.cuts import Cut, Group, apply_cuts
from prunelab.structure.head_sizes import Projections
from prunelab.structure.heads import HeadGroup

T = TypeVar("T")
MEMORY_REMEDY = "Use less calibration data or a smaller model, or --dtype bfloat16."


@dataclass(frozen=True)
class CutPlan:
    """An allocation: how much of each layer stays. The plans of neighbouring steps are joined with `|`."""

    channels: dict[Group, int] = field(default_factory=dict)
    heads: dict[HeadGroup, HeadShape] = field(default_factory=dict)
    head_sizes: dict[Projections, int] = field(default_factory=dict)
    removed: Set[nn.Module] = frozenset()  # whole blocks, or the consumers of whole sublayers
    chosen: dict[Group, Cut] = field(default_factory=dict)  # where the step's method has selected the units itself

    def __or__(self, other: "CutPlan") -> "CutPlan":
        return CutPlan(**{name: part | getattr(other, name) for name, part in vars(self).items()})

    def kept_count(self, group: Group) -> int:
        """Return how many channels or heads the group keeps."""
        if isinstance(group, HeadGroup) and group in self.heads:
            return self.heads[group].heads
        return self.channels.get(group, group.width)

    @property
    def to_narrow(self) -> dict[nn.Module, Projections]:
        """The attentions whose heads are still larger than planned, by their consumer."""
        larger = [attention for attention, size in self.head_sizes.items() if attention.size > size]
        return {attention.group.consumer: attention for attention in larger}

    def refitted(self, groups: Sequence[Group]) -> list[Group]:
        """Return these groups as the refit sees them, less those in removed blocks."""
        resized = {attention.group for attention in self.head_sizes}
        staying = [group for group in groups if group.block not in self.removed]
        return [as_channels(group) if group in resized else group for group in staying]

    def finish(self, model: Model) -> None:
        """Remove the blocks, and have the model find its heads again if their size has changed."""
        if blocks := self.removed & set(model.blocks.values()):
            BlockRemover(model).remove(blocks)
        if self.head_sizes:
            model.forget_structure()


@dataclass
class Pruner:
    model: Model
    inputs: StepInputs
    groups: Sequence[Group]  # that are refitted, in the order that the model computes them
    blocks: Sequence[nn.Module] = ()  # that the calibration passes through; by default the model's
    weighs_tokens: bool = True  # whether the refit weighs tokens by the sensitivity, unless the units are `chosen`
    candidates: Layers = field(default_factory=dict)  # blocks whose sensitivity is measured too
    _sensitivities: dict[int, Sensitivity] = field(default_factory=dict, init=False)  # by batch size

    @cached_property
    def batch(self) -> AdaptiveBatch:
        inputs = self.inputs
        size = inputs.calibration().gradient_batch_size
        return AdaptiveBatch(size, inputs.progress.note, MEMORY_REMEDY, is_fixed=inputs.ranks.count > 1)

    @property
    def data(self) -> CalibrationPass:
        return self.inputs.calibration_pass(self.model, self.batch.size, self.blocks)

    @property
    def sensitivity(self) -> Sensitivity:
        """The output's sensitivity to each group. It is measured once, unless the batch size has to change."""
        if (size := self.batch.size) not in self._sensitivities:
            consumers = {group.consumer: group.consumer for group in self.groups}
            self._sensitivities = {size: measure_sensitivity(self.data, {**consumers, **self.candidates})}
        return self._sensitivities[size]

    def rank(self, groups: Sequence[Group], ranker: Callable[[Any, Regression, Tensor], T], stage: str) -> list[T]:
        """Return `ranker(group, regression, metric)` for each group, on the uncut model and part of the data."""

        def run(batch_size: int) -> list[T]:
            sensitivity = self.sensitivity
            self.inputs.progress.stage(stage)
            data = ranking_part(self.data, sensitivity)
            with closing(refit.original_regressions(data, groups, sensitivity.token_weights)) as regressions:
                # No variable holds a regression, which would keep one block's moments beside the next one's.
                return [ranker(group, next(regressions), sensitivity.metric(group.consumer)) for group in groups]

        return self.batch.run(run)

    def cut(self, plan: CutPlan, *, refits: bool) -> None:
        """Cut the model in place. Without `refits`, the plan must have `chosen` all of its units."""
        cuts_units = plan.channels or plan.heads or plan.head_sizes
        groups = self.groups if cuts_units else self._from_first_removal(plan.removed)
        if refits and groups:
            # If memory runs out halfway through the pass, the whole recipe starts again.
            self.batch.run(lambda _: self._prepared(plan, groups, self.inputs.checkpoints)).run()
        else:
            cuts = plan.chosen | {group: refit.NOTHING for group in groups if group.consumer in plan.removed}
            apply_cuts(list(cuts), list(cuts.values()))
        plan.finish(self.model)

    def trial_cuts(self, plan: CutPlan, checkpoints: Checkpoints) -> list[Cut]:
        """Return each group's refitted cut, and leave the model as it was."""
        return self.batch.run(lambda _: self._prepared(plan, self.groups, checkpoints).run(is_trial=True))

    def _from_first_removal(self, removed: Set[nn.Module]) -> list[Group]:
        """Return the groups from the block before the first removal on. Earlier ones have nothing to make up for."""
        blocks = list(self.model.blocks.values())
        removals = [index for index, block in enumerate(blocks) if not removed.isdisjoint(block.modules())]
        affected = blocks[max(0, removals[0] - 1) :] if removals else []
        return [group for block in affected for group in refit.groups_in(block, self.groups)]

    def _prepared(self, plan: CutPlan, groups: Sequence[Group], checkpoints: Checkpoints) -> refit.BlockRefit:
        data = self.data
        weights = None
        if self.weighs_tokens and not plan.chosen and not _is_saved(plan, data.blocks, checkpoints):
            weights = self.sensitivity.token_weights

        def select(group: Group, regression: Regression) -> Tensor:
            if group in plan.chosen:
                return plan.chosen[group].kept
            if plan.kept_count(group) == group.width:
                return torch.arange(group.width)
            metric = self.sensitivity.metric(group.consumer)
            if isinstance(group, HeadGroup):
                return backward_elimination(subset_of(regression, metric), shape_of(group), plan.heads[group])[0]
            return best_channels(regression, metric, plan.channels[group])

        def narrow_heads(group: Group, stream: Stream) -> None:
            if attention := plan.to_narrow.get(group.consumer):
                size = plan.head_sizes[attention]
                choose = partial(self._best_directions, data, stream, attention, size)
                narrow(attention, size, checkpoints.remembered_tensors(_directions_name(plan, attention), choose))

        return refit.BlockRefit(data, plan.refitted(groups), select, weights, checkpoints, plan.removed, narrow_heads)

    def _best_directions(self, data: CalibrationPass, stream: Stream, attention: Projections, size: int) -> Directions:
        group, weights = attention.group, self.sensitivity.token_weights
        layers = [refit.consumer_of(group)]
        batches = len(ranking_part(data, self.sensitivity).batches)
        with score_moments(stream, attention, weights) as scores:
            (moments,), _ = gather_moments(stream, layers, MomentKind.REGRESSION, weights=weights, batches=batches)
        regression = refit.regression_of(group, moments, stream)
        return directions_of(regression, self.sensitivity.metric(group.consumer), scores, size)


def _directions_name(plan: CutPlan, attention: Projections) -> str:
    return f"directions-{list(plan.head_sizes).index(attention):04d}"


def _is_saved(plan: CutPlan, blocks: Sequence[nn.Module], checkpoints: Checkpoints) -> bool:
    """Return whether the whole pass will come back from its checkpoints, which spares measuring the sensitivity."""
    names = [_directions_name(plan, attention) for attention in plan.to_narrow.values()]
    names += [refit.CHECKPOINT.format(index) for index, block in enumerate(blocks) if block not in plan.removed]
    silent = replace(checkpoints, progress=SILENT)  # The pass reports any damage.
    return all(map(silent.load_tensors, reversed(names)))


def rounded_width(group: Group, count: int, multiple: int) -> int:
    return min(group.width, multiple * max(1, round(count / multiple)))


class ChannelPruner:
    """Scores, widths and trial cuts of a model's channels, for a step or a search. It leaves the model as it was."""

    def __init__(
        self, model: Model, inputs: StepInputs, least_width: float = 0, round_to: int = 1, pruner: Pruner | None = None
    ) -> None:
        self.model, self.inputs = model, inputs
        self.least_width, self.round_to = least_width, round_to
        self.groups = [group for group in model.groups if group.width]
        self.pruner = pruner or Pruner(model, inputs, self.groups, refit.blocks_of(self.groups))
        self._gains: dict[float, scorers.Scores] = {}

    def _on_whole_model(self, work: Callable[[scorers.Losses], T], passes: Callable[..., Iterator[Tensor]]) -> T:
        model, calibration, progress = self.model, self.inputs.calibration(), self.inputs.progress
        with whole_model_on(model, self.inputs.device):
            return self.pruner.batch.run(lambda size: work(partial(passes, model, calibration, size, progress)))

    def scores(self, name: str, seed: int = 0) -> scorers.Scores:
        score = partial(scorers.channel_scores, name, self.groups, seed=seed)
        passes = scorers.calibration_outputs if name == "variance" else scorers.calibration_losses
        return score(list) if name in scorers.WITHOUT_DATA else self._on_whole_model(score, passes)

    def gains(self, sparsity: float) -> scorers.Scores:
        """Return what each channel explains when forward selection reaches it, in one unit for all groups.

        Each group is ranked only as deep as its share could reach at this sparsity. The other channels get 0.
        """

        def ranker(group: Group, regression: Regression, metric: Tensor) -> np.ndarray:
            order, gains = subset_of(regression, metric).grow(max(1, round(depth * group.width)))
            scores = np.zeros(group.width)
            scores[order.cpu()] = np.sort(gains.cpu())[::-1]
            return scores

        if (depth := min(1.0, 3 * (1 - sparsity))) not in self._gains:
            self._gains[depth] = self.pruner.rank(self.groups, ranker, "Ranking the channels")
        return self._gains[depth]

    def widths(self, sparsity: float, scores: scorers.Scores | None = None) -> list[int]:
        """Return how many channels each group keeps: the same share, or its part of one Top-K over `scores`."""
        uniform = [kept_count(group.width, sparsity) for group in self.groups]
        counts = global_widths(scores, sparsity, self.least_width) if scores else uniform
        pairs = zip(self.groups, counts, strict=True)
        return [rounded_width(group, max(count, group.min_width), self.round_to) for group, count in pairs]

    @cached_property
    def _means(self) -> list[Tensor]:
        moments = self._on_whole_model(partial(scorers.activation_moments, self.groups), scorers.calibration_outputs)
        return [mean for mean, _ in moments]

    @cached_property
    def _regressions(self) -> list[Regression]:
        """The regressions without validation rows, since a search cannot afford to try each ridge on each candidate."""

        def gather(batch_size: int) -> list[Regression]:
            regressions = refit.original_regressions(self.pruner.data, self.groups)
            return [replace(regression, validation_rows=None) for regression in regressions]

        return self.pruner.batch.run(gather)

    def repaired(
        self, selection: Selection, repair: str, *, quickly: bool = False, checkpoints: Checkpoints = NOT_KEPT
    ) -> list[Cut]:
        """Return the cuts to these channels. With `quickly`, each group is fitted alone, from cached moments."""
        kept = [torch.as_tensor(channels) for channels in selection]
        if repair == "none":
            return list(map(Cut, kept))
        if repair == "mean":
            return list(map(refit.mean_repair, self.groups, self._means, kept))
        if quickly:
            return list(map(refit.least_squares, self._regressions, kept))
        return self.pruner.trial_cuts(CutPlan(chosen=dict(zip(self.groups, map(Cut, kept), strict=True))), checkpoints)

    def reconstructed(self, widths: list[int], repair: str, checkpoints: Checkpoints = NOT_KEPT) -> list[Cut]:
        """Return the cuts to these widths that method reconstruct selects."""
        cuts = self.pruner.trial_cuts(CutPlan(dict(zip(self.groups, widths, strict=True))), checkpoints)
        return cuts if repair == "least-squares" else self.repaired([cut.kept.numpy() for cut in cuts], repair)
