"""The measurements of a study: the plateau, plain scorers, fitted feature classes, and the mechanism."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal, TypeVar

import numpy as np
import torch

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.features.fusion import Fusion, Selection, kappa_of, reference_indicators, selection_hash, top_of_each
from prunelab.features.kappa import measure_kappa
from prunelab.files import seed_from
from prunelab.models.cuts import Cut
from prunelab.models.image import ImageModel
from prunelab.results.bits import pack, unpack
from prunelab.results.prune import Correct
from prunelab.results.study import (
    DenseCell,
    Eigenvectors,
    FeatureCell,
    GridCell,
    MaskDetail,
    MeasuredSelection,
    ScorerCell,
    SpectrumCell,
    TaylorTerms,
)
from prunelab.search.optimizers import DungBeetles, RandomSearch
from prunelab.specs.jobs import FusionSettings
from prunelab.study.mechanism import GateLoss
from prunelab.study.search import ProxySearch, pruner_for
from prunelab.tasks.image import ImageTask

T = TypeVar("T")
GRID_POINTS = 4
GRID_ENDS = (0.9, 0.25)  # shares of the dense model's lead over chance that the plateau keeps at the grid's ends
MECHANISM_IMAGES = 128
OPTIMIZERS = {"dbo": DungBeetles, "random-search": RandomSearch}


class Experiment:
    def __init__(self, task: ImageTask, settings: FusionSettings, repair: str) -> None:
        self.task, self.settings, self.repair, self.progress = task, settings, repair, task.workspace.progress
        self.pruner = pruner_for(task, 0, settings.least_width)
        self.widths = [group.width for group in task.model.groups]
        self._measured: dict[str, MeasuredSelection] = {}
        self._plateau_on_proxy: dict[tuple[float, int], float] = {}

    def dense(self) -> DenseCell:
        correct = self.task.score([], self.task.held_out).correct
        return DenseCell(accuracy=float(correct.mean()), detail=Correct(correct=pack(correct)))

    def _held_out(self, selection: Selection, cuts: list[Cut] | None = None) -> MeasuredSelection:
        if (key := selection_hash(selection)) not in self._measured:
            correct = self.task.score(cuts or self.pruner.repaired(selection, self.repair), self.task.held_out).correct
            kept = [np.isin(np.arange(width), each) for width, each in zip(self.widths, selection, strict=True)]
            self._measured[key] = MeasuredSelection(
                accuracy=float(correct.mean()),
                selection_hash=key,
                widths=[len(each) for each in selection],
                detail=MaskDetail(correct=pack(correct), kept=pack(np.concatenate(kept))),
            )
        return self._measured[key]

    def scorer(self, role: Literal["plateau", "baseline"], name: str, sparsity: float, seed: int) -> ScorerCell:
        measured = self._held_out(top_of_each(self.pruner.scores(name, seed), sparsity))
        return ScorerCell(role=role, method=name, sparsity=sparsity, seed=seed, **dict(measured))

    def feature(
        self, feature: str, sparsity: float, seed: int, optimizer: str, label: str, checkpoints: Checkpoints
    ) -> FeatureCell:
        settings, task = self.settings, self.task
        signal, per_block = self.pruner.scores(settings.signal), settings.weights == "per-block"
        fusion = Fusion(feature, signal, sparsity, seed, per_block=per_block, least_width=settings.least_width)
        weights, state = fusion.equal, None
        if optimizer in OPTIMIZERS:
            box = (fusion.lower, fusion.upper, settings.population, settings.iterations)
            weights, state = ProxySearch(task, self.pruner, self.repair, settings.racing).run(
                label,
                partial(OPTIMIZERS[optimizer], *box, seed_from(feature, sparsity, seed)),
                fusion.select,
                seed,
                checkpoints,
                self._plateau(sparsity, seed),
            )
        cuts = self.pruner.repaired(selection := fusion.select(weights), self.repair)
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
            proxy_accuracy=float(task.score(cuts, task.proxy(seed)).correct.mean()),
            **dict(self._held_out(selection, cuts)),
        )

    def _plateau(self, sparsity: float, seed: int) -> float:
        """Its accuracy on a seed's proxy set."""
        if (sparsity, seed) not in self._plateau_on_proxy:
            selection = top_of_each(self.pruner.scores(self.settings.signal), sparsity)
            scored = self.task.score(self.pruner.repaired(selection, self.repair, quickly=True), self.task.proxy(seed))
            self._plateau_on_proxy[sparsity, seed] = float(scored.correct.mean())
        return self._plateau_on_proxy[sparsity, seed]

    def grid(self) -> GridCell:
        self.progress.stage("Finding where the plateau falls")
        task = self.task
        chance = float(np.bincount(task.roles.proxy(0).labels).max() / task.roles.proxy_size)
        dense = float(task.score([], task.proxy(0)).correct.mean())
        return GridCell(grid=falling_range(partial(self._plateau, seed=0), dense, chance))

    @cached_property
    def _exact_model(self) -> ImageModel:
        model = self.task.model
        return model if model.dtype == torch.float32 else model.copy().ready(model.device, torch.float32)

    def _with_gates(self, work: Callable[[GateLoss], T]) -> T:
        images = self.task.calibration_images.batches(MECHANISM_IMAGES)[0]
        return self.task.within_memory(
            lambda size: work(GateLoss(self._exact_model, images, max(1, size // 2), self.progress.check_stop))
        )

    def spectrum(self) -> SpectrumCell:
        self.progress.stage("Hessian eigenvalues")
        values, vectors = self._with_gates(GateLoss.leading_eigenpairs)
        return SpectrumCell(eigenvalues=values.tolist(), detail=Eigenvectors(vectors=vectors.tolist()))

    def terms(self, mask: MaskDetail, spectrum: SpectrumCell) -> TaylorTerms:
        self.progress.stage("Taylor terms")
        selection = [np.flatnonzero(each) for each in np.split(unpack(mask.kept), np.cumsum(self.widths)[:-1])]
        eigenpairs = np.array(spectrum.eigenvalues), np.array(spectrum.detail.vectors)
        return self._with_gates(lambda loss: loss.expansion(selection, *eigenpairs))


def falling_range(plateau: Callable[[float], float], dense: float, chance: float) -> list[float]:
    """An even grid over the sparsities at which the plateau falls from near dense towards chance."""
    if dense - chance < 0.05:
        raise InputError("The dense model is at chance on this data, so no plateau can fall. Run `prunelab finetune`.")
    ends = []
    for share in GRID_ENDS:
        low, high = 0, 99  # in hundredths
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if plateau(middle / 100) > chance + share * (dense - chance) else (low, middle)
        ends.append(high)
    first = max(1, min(ends[0], ends[1] - (GRID_POINTS - 1)))
    return [round(point) / 100 for point in np.linspace(first, max(ends[1], first + GRID_POINTS - 1), GRID_POINTS)]
