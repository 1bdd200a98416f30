"""`study`: do any feature classes escape the selection plateau?"""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from prunelab.channels.mechanism import GateLoss
from prunelab.errors import InputError
from prunelab.features.fusion import Fusion, Selection, kappa_of, reference_indicators, selection_hash, top_of_each
from prunelab.features.kappa import measure_kappa
from prunelab.files import Json, digest, seed_from
from prunelab.jobs.context import Cell, Context, without_detail
from prunelab.jobs.image_bench import ImageBench
from prunelab.models.devices import pick_dtype
from prunelab.models.image import ImageModel
from prunelab.models.structure import parameter_count
from prunelab.search.optimizers import DungBeetles, RandomSearch
from prunelab.specs.jobs import StudySpec
from prunelab.verdicts.bits import pack, unpack
from prunelab.verdicts.plateau import study_verdict

GRID_POINTS = 4
GRID_ENDS = (0.9, 0.25)  # shares of the dense model's lead over chance that the plateau keeps at the grid's ends
MECHANISM_IMAGES = 128
OPTIMIZERS = {"dbo": DungBeetles, "random-search": RandomSearch}


def run(context: Context, spec: StudySpec) -> Json:
    study = Study(context, spec)
    grid = spec.sparsity if isinstance(spec.sparsity, list) else context.complete([study.grid_cell()])[0]["grid"]
    results = context.complete(study.plan(grid))
    by_role = {role: [each for each in results if each["role"] == role] for role in ("plateau", "baseline", "feature")}
    searched = [each for each in by_role["feature"] if each["optimizer"] == "dbo"]
    masks = by_role["plateau"] + [each for each in searched if each["seed"] == spec.seed and each["kappa"] != 0]
    mechanism = study.mechanism(masks) if spec.mechanism else None
    context.progress("Weighing the claims")
    dense, bench = results[0], study.bench
    return {
        "dense_accuracy": dense["accuracy"],
        "chance": bench.chance,
        "test_size": len(bench.roles.held_out),
        "proxy_size": bench.roles.proxy_size,
        "parameters": parameter_count(bench.model.module),
        "widths": study.widths,
        "sparsities": grid,
        "cells": [without_detail(each) for each in searched],
        "plateau": [without_detail(each) for each in by_role["plateau"]],
        "baselines": [without_detail(each) for each in by_role["baseline"]],
        "controls": [without_detail(each) for each in by_role["feature"] if each["optimizer"] != "dbo"],
        "mechanism": mechanism,
        "verdict": study_verdict(results, bench.chance, spec, mechanism),
    }


class Study:
    def __init__(self, context: Context, spec: StudySpec) -> None:
        self.context, self.spec = context, spec
        self.shapes = {name: digest(reference_indicators(name).tolist()) for name in spec.features}
        self.bench = ImageBench(context, spec, pick_dtype(spec.dtype, context.device), searches=True)
        self.widths = [group.width for group in self.bench.model.groups]
        self.identity = [self.bench.identity, spec.repair]
        self._measured: dict[str, Json] = {}
        self._plateau_on_proxy: dict[tuple[float, int], float] = {}

    def plan(self, grid: list[float]) -> list[Cell]:
        spec, seeds = self.spec, range(self.spec.seed, self.spec.seed + self.spec.seeds)
        cells = [Cell("dense", [self.bench.identity, "dense"], self._dense)]
        cells += [self._scorer_cell("plateau", spec.signal, sparsity, 0) for sparsity in grid]
        for optimizer in ("dbo", *spec.controls):
            cells += [
                self._feature_cell(feature, sparsity, seed, optimizer)
                for seed in seeds
                for sparsity in grid
                for feature in spec.features
            ]
        return cells + [
            self._scorer_cell("baseline", name, sparsity, seed)
            for sparsity in grid
            for name in spec.baselines
            for seed in (seeds if name == "random" else [0])
        ]

    def _dense(self, checkpoints: Path) -> Json:
        correct = self.bench.score([], self.bench.held_out).correct
        return {"role": "dense", "accuracy": float(correct.mean()), "detail": {"correct": pack(correct)}}

    def _measure(self, selection: Selection, proxy_seed: int | None = None) -> Json:
        """A selection on the held-out images, and on a seed's proxy set."""
        bench, key, cuts = self.bench, selection_hash(selection), None
        if key not in self._measured:
            cuts = bench.pruner.repaired(selection, self.spec.repair)
            correct = bench.score(cuts, bench.held_out).correct
            kept = [np.isin(np.arange(width), each) for width, each in zip(self.widths, selection, strict=True)]
            self._measured[key] = {
                "accuracy": float(correct.mean()),
                "selection_hash": key,
                "widths": [len(each) for each in selection],
                "detail": {"correct": pack(correct), "kept": pack(np.concatenate(kept))},
            }
        if proxy_seed is None:
            return self._measured[key]
        on_proxy = bench.score(cuts or bench.pruner.repaired(selection, self.spec.repair), bench.proxy(proxy_seed))
        return self._measured[key] | {"proxy_accuracy": float(on_proxy.correct.mean())}

    def _scorer_cell(self, role: str, name: str, sparsity: float, seed: int) -> Cell:
        def compute(checkpoints: Path) -> Json:
            self.context.progress(label)
            selection = top_of_each(self.bench.pruner.scores(name, seed), sparsity)
            return {"role": role, "method": name, "sparsity": sparsity, "seed": seed} | self._measure(selection)

        label = f"{'plateau' if role == 'plateau' else name}  S={sparsity:g}"
        return Cell(label, [self.identity, role, name, sparsity, seed], compute)

    def _feature_cell(self, feature: str, sparsity: float, seed: int, optimizer: str) -> Cell:
        spec, kappa = self.spec, kappa_of(feature)
        label = f"{feature}  S={sparsity:g}  seed {seed}" + ("" if optimizer == "dbo" else f"  {optimizer}")

        def compute(checkpoints: Path) -> Json:
            self.context.progress(label)
            signal, per_block = self.bench.pruner.scores(spec.signal), spec.weights == "per-block"
            fusion = Fusion(feature, signal, sparsity, seed, per_block=per_block, least_width=spec.least_width)
            weights, work = fusion.equal, Json()
            if optimizer in OPTIMIZERS:
                box = (fusion.lower, fusion.upper, spec.population, spec.iterations, seed_from(feature, sparsity, seed))
                weights, work = self.bench.search(
                    label,
                    partial(OPTIMIZERS[optimizer], *box),
                    fusion.select,
                    spec.repair,
                    seed,
                    checkpoints / "search.json",
                    racing=spec.racing,
                    reference=self._plateau_proxy(sparsity, seed),
                )
            head = {"role": "feature", "feature": feature, "kappa": kappa, "sparsity": sparsity, "seed": seed}
            found = {"measured_kappa": measure_kappa(reference_indicators(feature)), "weights": weights.tolist()}
            return head | {"optimizer": optimizer} | found | work | self._measure(fusion.select(weights), seed)

        settings = spec.model_dump(include={"signal", "weights", "least_width", "population", "iterations", "racing"})
        identity = [self.identity, settings, feature, self.shapes[feature], sparsity, seed, optimizer]
        candidates = 1 if kappa == 0 or optimizer not in OPTIMIZERS else spec.population * (spec.iterations + 1) / 3
        return Cell(label, identity, compute, effort=1 + candidates * spec.proxy_size / len(self.bench.roles.held_out))

    def _plateau_proxy(self, sparsity: float, seed: int) -> float:
        if (sparsity, seed) not in self._plateau_on_proxy:
            self._plateau_on_proxy[sparsity, seed] = self._plateau_accuracy(sparsity, seed)
        return self._plateau_on_proxy[sparsity, seed]

    def _plateau_accuracy(self, sparsity: float, proxy_seed: int) -> float:
        bench = self.bench
        cuts = bench.pruner.repaired(
            top_of_each(bench.pruner.scores(self.spec.signal), sparsity), self.spec.repair, quickly=True
        )
        return float(bench.score(cuts, bench.proxy(proxy_seed)).correct.mean())

    def grid_cell(self) -> Cell:
        def compute(checkpoints: Path) -> Json:
            self.context.progress("Finding where the plateau falls")
            dense = float(self.bench.score([], self.bench.proxy(0)).correct.mean())
            return {"role": "grid", "grid": falling_range(partial(self._plateau_accuracy, proxy_seed=0), dense, chance)}

        chance = float(np.bincount(self.bench.roles.proxy(0).labels).max() / self.bench.roles.proxy_size)
        return Cell("sparsity grid", [self.identity, "grid", self.spec.signal], compute)

    @cached_property
    def _exact_model(self) -> ImageModel:
        model = self.bench.model
        return model if model.dtype == torch.float32 else model.copy().ready(self.context.device, torch.float32)

    def _with_gates(self, work: Callable[[GateLoss], Json]) -> Json:
        images = self.bench.calibration.batches(MECHANISM_IMAGES)[0]
        return self.bench.pruner.within_memory(
            lambda size: work(GateLoss(self._exact_model, images, max(1, size // 2), self.context.check_stop))
        )

    def mechanism(self, masks: list[Json]) -> Json:
        def spectrum(loss: GateLoss) -> Json:
            self.context.progress("Hessian eigenvalues")
            values, vectors = loss.leading_eigenpairs()
            return {"role": "spectrum", "eigenvalues": values.tolist(), "detail": {"vectors": vectors.tolist()}}

        def terms(mask: Json, loss: GateLoss) -> Json:
            self.context.progress("Taylor terms")
            kept = np.split(unpack(mask["detail"]["kept"]), np.cumsum(self.widths)[:-1])
            eigenpairs = np.array(leading["eigenvalues"]), np.array(leading["detail"]["vectors"])
            return {"role": "terms"} | loss.expansion([np.flatnonzero(each) for each in kept], *eigenpairs)

        def cell(label: str, key: str, work: Callable[[GateLoss], Json]) -> Cell:
            return Cell(label, [self.bench.identity, "mechanism", key], lambda _: self._with_gates(work))

        (leading,) = self.context.complete([cell("Hessian", "spectrum", spectrum)])
        rows = self.context.complete([cell("Taylor terms", m["selection_hash"], partial(terms, m)) for m in masks])
        return {
            "eigenvalues": leading["eigenvalues"],
            "images": min(MECHANISM_IMAGES, len(self.bench.calibration)),
            "masks": [
                row | {"feature": mask.get("feature", "plateau"), "sparsity": mask["sparsity"]}
                for row, mask in zip(rows, masks, strict=True)
            ],
        }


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
