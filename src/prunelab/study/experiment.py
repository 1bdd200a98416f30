"""The measurements of a study: the plateau, plain scorers and fitted feature classes."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.features.fusion import (
    Fusion,
    Selection,
    kappa_of,
    kept_count,
    kept_masks,
    reference_indicators,
    top_of_each,
)
from prunelab.features.kappa import measure_kappa
from prunelab.files import seed_from
from prunelab.optimizers import DungBeetles, RandomSearch
from prunelab.results.base import pack
from prunelab.results.prune import Correct
from prunelab.results.study import (
    DenseCell,
    FeatureCell,
    GridCell,
    MaskDetail,
    MeasuredSelection,
    ScorerCell,
)
from prunelab.specs.studies import FusionSettings
from prunelab.study.problems.base import Problem
from prunelab.study.search import ProxySearch

GRID_POINTS = 4
GRID_ENDS = (0.9, 0.25)  # shares of the dense model's lead over chance that the plateau keeps at the grid's ends
OPTIMIZERS = {"dbo": DungBeetles, "random-search": RandomSearch}


class Experiment:
    def __init__(self, problem: Problem[Any], settings: FusionSettings) -> None:
        self.problem, self.task, self.settings, self.widths = problem, problem.task, settings, problem.widths
        self._measured: dict[str, MeasuredSelection] = {}
        self._plateau_on_proxy: dict[tuple[float, int], float] = {}

    def dense(self) -> DenseCell:
        correct = self.problem.score_dense(self.task.held_out).correct
        return DenseCell(accuracy=float(correct.mean()), detail=Correct(correct=pack(correct)))

    def _held_out(self, selection: Selection, scorer: str, candidate: Any = None) -> MeasuredSelection:
        problem = self.problem
        if (key := problem.key_of(selection, scorer)) not in self._measured:
            correct = problem.score(candidate or problem.candidate(selection, scorer), self.task.held_out).correct
            kept = kept_masks(selection, self.widths)
            self._measured[key] = MeasuredSelection(
                accuracy=float(correct.mean()),
                selection_hash=key,
                widths=[len(each) for each in selection],
                detail=MaskDetail(correct=pack(correct), kept=pack(np.concatenate(kept))),
            )
        return self._measured[key]

    def scorer(self, role: Literal["plateau", "baseline"], name: str, sparsity: float, seed: int) -> ScorerCell:
        measured = self._held_out(top_of_each(self.problem.scores(name, seed), sparsity), name)
        return ScorerCell(role=role, method=name, sparsity=sparsity, seed=seed, **dict(measured))

    def feature(
        self, feature: str, sparsity: float, seed: int, optimizer: str, label: str, checkpoints: Checkpoints
    ) -> FeatureCell:
        settings, problem = self.settings, self.problem
        signal, per_block = problem.scores(settings.signal), settings.weights == "per-block"
        least_width = max(settings.least_width, problem.fewest / max(self.widths))
        fusion = Fusion(feature, signal, sparsity, seed, per_block=per_block, least_width=least_width)
        weights, state = fusion.equal, None
        if optimizer in OPTIMIZERS:
            box = (fusion.lower, fusion.upper, settings.population, settings.iterations)
            weights, state = ProxySearch(problem, settings.signal, settings.racing).run(
                label,
                partial(OPTIMIZERS[optimizer], *box, seed_from(feature, sparsity, seed)),
                fusion.select,
                seed,
                checkpoints,
                self._plateau(sparsity, seed),
            )
        candidate = problem.candidate(selection := fusion.select(weights), settings.signal)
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
            **dict(self._held_out(selection, settings.signal, candidate)),
        )

    def _plateau(self, sparsity: float, seed: int) -> float:
        """Its accuracy on a seed's proxy set."""
        problem, signal = self.problem, self.settings.signal
        if (sparsity, seed) not in self._plateau_on_proxy:
            candidate = problem.candidate(top_of_each(problem.scores(signal), sparsity), signal, quickly=True)
            scored = problem.score(candidate, self.task.proxy(seed))
            self._plateau_on_proxy[sparsity, seed] = float(scored.correct.mean())
        return self._plateau_on_proxy[sparsity, seed]

    def keeps_enough(self, sparsity: float) -> bool:
        return kept_count(max(self.widths), sparsity) >= self.problem.fewest

    def grid(self) -> GridCell:
        self.problem.progress.stage("Finding where the plateau falls")
        proxy = self.task.proxy(0)
        # Not the task's chance, which is of the held-out examples: those must not steer the grid.
        chance = int(proxy.labels.flatten().bincount().max()) / proxy.labels.numel()
        dense = float(self.problem.score_dense(proxy).correct.mean())
        most = max(filter(lambda each: self.keeps_enough(each / 100), range(100)))
        grid = falling_range(partial(self._plateau, seed=0), dense, chance, most)
        # With few units, several sparsities keep the same number.
        by_counts = {tuple(kept_count(width, each) for width in self.widths): each for each in reversed(grid)}
        return GridCell(grid=sorted(by_counts.values()))


def falling_range(plateau: Callable[[float], float], dense: float, chance: float, most: int = 99) -> list[float]:
    """An even grid over the sparsities at which the plateau falls from near dense towards chance.

    It ends at `most` hundredths at the latest.
    """
    if dense - chance < 0.05:
        raise InputError(
            "The dense model is at chance on this data, so a study cannot show what pruning loses. "
            "Run `prunelab finetune` first."
        )
    ends = []
    for share in GRID_ENDS:
        low, high = 0, most
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if plateau(middle / 100) > chance + share * (dense - chance) else (low, middle)
        ends.append(high)
    first = max(1, min(ends[0], ends[1] - (GRID_POINTS - 1)))
    return [
        round(point) / 100
        for point in np.linspace(first, min(most, max(ends[1], first + GRID_POINTS - 1)), GRID_POINTS)
    ]
