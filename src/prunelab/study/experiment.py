"""The measurements of a study: the plateau, plain scorers and fitted feature classes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, SpecError
from prunelab.features import (
    Fusion,
    Selection,
    kappa_of,
    kept_count,
    kept_masks,
    measure_kappa,
    reference_indicators,
    top_of_each,
)
from prunelab.files import seed_from
from prunelab.optimizers import DungBeetles, RandomSearch
from prunelab.results.base import pack
from prunelab.results.prune import PackedCorrect
from prunelab.results.study import FeatureCell, GridCell, MaskDetail, MeasuredSelection, OriginalCell, ScorerCell
from prunelab.specs.jobs import StudySpec
from prunelab.study.problems import ChannelProblem, ExpertProblem, HeadProblem, Problem, StudyTask
from prunelab.study.rank_problems import KVCacheProblem, TokenProblem
from prunelab.study.search import search_proxy

GRID_POINTS = 4
GRID_ENDS = (0.9, 0.25)  # At the grid's ends, the plateau keeps these shares of the original's lead over chance.
OPTIMIZERS = {"dbo": DungBeetles, "random-search": RandomSearch}
# specs/studies.py names the scorers of each.
PROBLEMS: dict[str, Callable[..., Problem[Any]]] = {
    "channels": ChannelProblem,
    "heads": HeadProblem,
    "tokens": TokenProblem,
    "cache": KVCacheProblem,
    "experts": ExpertProblem,
}


class Experiment:
    def __init__(self, task: StudyTask, spec: StudySpec) -> None:
        self.task, self.spec = task, spec
        is_channels = spec.structure == "channels"
        options = {"repair": spec.repair} if is_channels else {}
        self.problem = PROBLEMS[spec.structure](task, **options)
        self.identity = [task.identity, spec.repair if is_channels else spec.structure]
        self.widths = self.problem.widths
        self._measured: dict[str, MeasuredSelection] = {}
        self._plateau_on_proxy: dict[tuple[float, int], float] = {}

    def original(self) -> OriginalCell:
        correct = self.problem.score_original(self.task.held_out).correct
        return OriginalCell(accuracy=float(correct.mean()), detail=PackedCorrect(correct=pack(correct)))

    def _held_out(self, selection: Selection, scorer: str, candidate: Any = None) -> MeasuredSelection:
        problem = self.problem
        if (key := problem.key_of(selection, scorer)) not in self._measured:
            correct = problem.score(candidate or problem.candidate(selection, scorer), self.task.held_out).correct
            kept = kept_masks(selection, self.widths)
            self._measured[key] = MeasuredSelection(
                accuracy=float(correct.mean()),
                selection_hash=key,
                widths=list(map(len, selection)),
                detail=MaskDetail(correct=pack(correct), kept=pack(np.concatenate(kept))),
            )
        return self._measured[key]

    def scorer(
        self, role: Literal["plateau", "baseline"], name: str, sparsity: float, seed: int, label: str
    ) -> ScorerCell:
        self.problem.progress.stage(label)
        measured = self._held_out(top_of_each(self.problem.scores(name, seed), sparsity), name)
        return ScorerCell(role=role, method=name, sparsity=sparsity, seed=seed, **dict(measured))

    def feature(
        self, feature: str, sparsity: float, seed: int, optimizer: str, label: str, checkpoints: Checkpoints
    ) -> FeatureCell:
        spec, problem = self.spec, self.problem
        problem.progress.stage(label)
        signal = problem.scores(spec.signal)
        per_block = spec.weights == "per-block"
        least_width = max(spec.least_width, problem.min_units / max(self.widths))
        fusion = Fusion(feature, signal, sparsity, seed, per_block=per_block, least_width=least_width)
        weights, state = fusion.equal, None
        if optimizer in OPTIMIZERS:
            budget = (spec.population, spec.iterations)
            search = OPTIMIZERS[optimizer](fusion.lower, fusion.upper, *budget, seed_from(feature, sparsity, seed))
            weights, state = search_proxy(
                problem, label, search, fusion.select, seed, checkpoints, spec, self._plateau(sparsity, seed)
            )
        selection = fusion.select(weights)
        candidate = problem.candidate(selection, spec.signal)
        if state and problem.searches_exactly:
            on_proxy = state.race.leader_accuracy
        else:
            on_proxy = float(problem.score(candidate, self.task.proxy(seed)).correct.mean())
        return FeatureCell(
            feature=feature,
            kappa=kappa_of(feature),
            sparsity=sparsity,
            seed=seed,
            optimizer=optimizer,
            measured_kappa=measure_kappa(reference_indicators(feature)),
            weights=weights.tolist(),
            curve=state.curve if state else None,
            distinct_candidates=len(state.race.known) if state else None,
            images_scored=state.race.images_scored if state else None,
            proxy_accuracy=on_proxy,
            **dict(self._held_out(selection, spec.signal, candidate)),
        )

    def _plateau(self, sparsity: float, seed: int) -> float:
        """Return the plateau's accuracy on a seed's proxy set."""
        problem, signal = self.problem, self.spec.signal
        if (sparsity, seed) not in self._plateau_on_proxy:
            candidate = problem.candidate(top_of_each(problem.scores(signal), sparsity), signal, quickly=True)
            scored = problem.score(candidate, self.task.proxy(seed))
            self._plateau_on_proxy[sparsity, seed] = float(scored.correct.mean())
        return self._plateau_on_proxy[sparsity, seed]

    def _keeps_enough(self, sparsity: float) -> bool:
        return kept_count(max(self.widths), sparsity) >= self.problem.min_units

    def check(self, grid: list[float]) -> None:
        if too_high := [sparsity for sparsity in grid if not self._keeps_enough(sparsity)]:
            min_units, width = self.problem.min_units, max(self.widths)
            remedy = f"Give {int(100 * (1 - min_units / width)) / 100:g} or less."
            problem = f"{too_high[0]:g} leaves under {min_units} of {width} {self.spec.structure}, which a token needs."
            raise SpecError({"sparsity": f"{problem} {remedy}"})

    def grid(self) -> GridCell:
        self.problem.progress.stage("Finding where the plateau falls")
        proxy = self.task.proxy(0)
        # The task's own chance is that of the held-out examples, which must not steer the grid.
        chance = int(proxy.labels.flatten().bincount().max()) / proxy.labels.numel()
        original = float(self.problem.score_original(proxy).correct.mean())
        max_percent = max(percent for percent in range(100) if self._keeps_enough(percent / 100))
        grid = falling_range(partial(self._plateau, seed=0), original, chance, max_percent)
        # With few units, several sparsities keep the same number.
        by_counts = {tuple(kept_count(width, share) for width in self.widths): share for share in reversed(grid)}
        return GridCell(grid=sorted(by_counts.values()))


def falling_range(plateau: Callable[[float], float], original: float, chance: float, max_percent: int) -> list[float]:
    """Return an even grid over the sparsities at which the plateau falls from the original's accuracy to chance."""
    if original - chance < 0.05:
        raise InputError(
            "The original model is at chance on this data, so a study cannot show what pruning loses. "
            "Run `prunelab finetune` first."
        )

    def first_percent_below(share: float) -> int:
        accuracy = chance + share * (original - chance)
        descending = range(max_percent - 1, 0, -1)
        return max_percent - bisect_left(descending, True, key=lambda percent: plateau(percent / 100) > accuracy)

    start, end = map(first_percent_below, GRID_ENDS)
    first = max(1, min(start, end - (GRID_POINTS - 1)))
    last = min(max_percent, max(end, first + GRID_POINTS - 1))
    return [round(percent) / 100 for percent in np.linspace(first, last, GRID_POINTS)]
