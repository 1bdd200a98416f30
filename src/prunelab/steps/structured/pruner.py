"""One method, sparsity and repair applied to the channels of a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.moments import RowWeights
from prunelab.calibration.sensitivity import Sensitivity, sensitivity
from prunelab.calibration.streams import CalibrationPass
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.features.fusion import Selection, global_widths, kept_count, top
from prunelab.hardware.devices import retry_on_oom
from prunelab.models.base import Model
from prunelab.models.placement import whole_on
from prunelab.solvers.least_squares import Regression
from prunelab.steps.base import StepInputs
from prunelab.steps.structured import reconstruct, refit, scorers
from prunelab.structure.cuts import Cut, Group

T = TypeVar("T")
MEMORY_REMEDY = "Use less calibration data or a smaller model, or --dtype bfloat16."


@dataclass
class ChannelPruner:
    model: Model
    inputs: StepInputs
    least_width: float = 0.0
    round_to: int = 1
    in_place: bool = False  # then a refit changes the model as it goes, and leaves no cuts to make

    def __post_init__(self) -> None:
        self.groups, self.progress = [group for group in self.model.groups if group.width], self.inputs.progress
        self._batch_size = 0
        self._scores: dict[tuple[str, int], scorers.Scores] = {}
        self._sensitivities: dict[int, Sensitivity] = {}
        self._gains: tuple[float, scorers.Scores] = (0.0, [])

    def _within_memory(self, work: Callable[[int], T]) -> T:
        """`work(batch size)`; a batch that proved too large stays halved."""

        def remembering(size: int) -> T:
            self._batch_size = size
            return work(size)

        size = self._batch_size or self.inputs.calibration().gradient_batch_size
        return retry_on_oom(remembering, size, self.progress.note, MEMORY_REMEDY)

    def _on_whole_model(self, work: Callable[[int], T]) -> T:
        with whole_on(self.model, self.inputs.device):
            return self._within_memory(work)

    def _losses(self, size: int) -> Iterator[Tensor]:
        return scorers.calibration_losses(self.model, self.inputs.calibration(), size, self.progress)

    def _outputs(self, size: int) -> Iterator[Tensor]:
        for batch in self.inputs.calibration().plain(size):
            self.progress.check_stop()
            yield self.model.logits(batch)

    def _pass(self, size: int) -> CalibrationPass:
        return self.inputs.through(self.model, size, refit.blocks_of(self.groups))

    def _in_order(
        self, choose: Callable[[int], tuple[refit.Choose, RowWeights | None]], checkpoints: Checkpoints
    ) -> list[Cut]:
        """`choose(batch size)` gives the choice of channels, and the tokens' weights."""

        def prepared(size: int) -> refit.BlockRefit:
            return refit.BlockRefit(self._pass(size), self.groups, *choose(size), checkpoints)

        if not self.in_place:
            return self._within_memory(lambda size: prepared(size).cuts())
        self._within_memory(prepared).apply()  # if memory runs out halfway, the whole recipe starts again
        return []

    def scores(self, name: str, seed: int = 0) -> scorers.Scores:
        def score(size: int) -> scorers.Scores:
            passes = partial(self._outputs if name == "variance" else self._losses, size)
            return scorers.channel_scores(name, self.groups, passes, seed)

        if (name, seed) not in self._scores:
            self._scores[name, seed] = score(1) if name in scorers.WITHOUT_DATA else self._on_whole_model(score)
        return self._scores[name, seed]

    @cached_property
    def _means(self) -> list[Tensor]:
        moments = self._on_whole_model(
            lambda size: scorers.activation_moments(self.groups, partial(self._outputs, size))
        )
        return [mean for mean, _ in moments]

    @cached_property
    def _dense_regressions(self) -> list[Regression]:
        """Without held-back rows: a search cannot afford to try each ridge for each candidate."""

        def gather(size: int) -> list[Regression]:
            return [replace(each, held_back=None) for each in refit.dense_regressions(self._pass(size), self.groups)]

        return self._within_memory(gather)

    def repaired(
        self, selection: Selection, how: str, *, quickly: bool = False, checkpoints: Checkpoints = NOT_KEPT
    ) -> list[Cut]:
        """With `quickly`, least squares fits each group alone, from moments that are gathered once."""
        kept = [torch.as_tensor(each) for each in selection]
        if how == "none":
            return [Cut(each) for each in kept]
        if how == "mean":
            return [refit.mean_repair(*each) for each in zip(self.groups, self._means, kept, strict=True)]
        if quickly:
            return [refit.least_squares(*each) for each in zip(self._dense_regressions, kept, strict=True)]
        by_group: dict[Group, Tensor] = dict(zip(self.groups, kept, strict=True))
        return self._in_order(lambda _: (lambda group, _: by_group[group], None), checkpoints)

    def widths(self, sparsity: float, scores: scorers.Scores | None = None) -> list[int]:
        """Uniform, or by one Top-K over `scores`."""
        full = [group.width for group in self.groups]
        exact = global_widths(scores, sparsity, self.least_width) if scores else [kept_count(n, sparsity) for n in full]
        # A depthwise convolution of one channel could not be told from a plain one.
        exact = [max(count, 1 if group.is_plain else 2) for count, group in zip(exact, self.groups, strict=True)]
        return reconstruct.rounded_widths(exact, full, self.round_to)

    def _sensitivity(self, size: int) -> Sensitivity:
        if size not in self._sensitivities:
            self.progress.stage("Measuring what the output depends on")
            self._sensitivities = {size: sensitivity(self._pass(size), [group.consumer for group in self.groups])}
        return self._sensitivities[size]

    def gains(self, sparsity: float) -> scorers.Scores:
        """Reconstruction's ranking, deep enough for any block's share at this sparsity."""

        def rank(size: int) -> scorers.Scores:
            sensitive = self._sensitivity(size)
            self.progress.stage("Ranking the channels")
            return reconstruct.channel_gains(self._pass(size), self.groups, sensitive, depth)

        if self._gains[0] != (depth := min(1.0, 3 * (1 - sparsity))):
            self._gains = (depth, self._within_memory(rank))
        return self._gains[1]

    def reconstructed(self, widths: list[int], how: str, checkpoints: Checkpoints = NOT_KEPT) -> list[Cut]:
        counts: dict[Group, int] = dict(zip(self.groups, widths, strict=True))

        def choice(size: int) -> tuple[refit.Choose, RowWeights]:
            sensitive = self._sensitivity(size)

            def choose(group: Group, regression: Regression) -> Tensor:
                return reconstruct.best_channels(regression, sensitive.metric(group.consumer), counts[group])

            return choose, sensitive.token_weights

        cuts = self._in_order(choice, checkpoints)
        return cuts if how == "least-squares" else self.repaired([cut.kept.numpy() for cut in cuts], how)

    def pruned(self, method: str, sparsity: float, how: str, *, uneven: bool) -> list[Cut]:
        """What was chosen is saved, since the checkpoints after it fit no other choice."""
        checkpoints = self.inputs.checkpoints
        if method == "reconstruct":
            widths = checkpoints.remembered(
                "widths", list[int], lambda: self.widths(sparsity, self.gains(sparsity) if uneven else None)
            )
            return self.reconstructed(widths, how, checkpoints)
        kept = checkpoints.remembered("kept", list[list[int]], partial(self._best_scored, method, sparsity, uneven))
        return self.repaired([np.array(each) for each in kept], how, checkpoints=checkpoints)

    def _best_scored(self, method: str, sparsity: float, uneven: bool) -> list[list[int]]:
        self.progress.stage(f"Scoring by {method}")
        scores = self.scores(method, self.inputs.seed)
        # Scores have a scale of their own in each block, so each is set against its block's mean.
        widths = self.widths(sparsity, [each / (np.mean(each) or 1) for each in scores] if uneven else None)
        return [top(*pair).tolist() for pair in zip(scores, widths, strict=True)]
