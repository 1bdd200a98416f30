"""Method `auto` for image models: try the κ classes and reconstruction, and keep the simplest that wins."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import sem

from prunelab.errors import RunError
from prunelab.features.fusion import Fusion, Selection, top
from prunelab.files import Json, seed_from
from prunelab.jobs.context import Cell
from prunelab.jobs.image_bench import ImageBench
from prunelab.models.channels import Cut
from prunelab.search.optimizers import DungBeetles
from prunelab.specs.catalogue import predicted_kappa
from prunelab.specs.jobs import PruneSpec

KAPPA_CLASSES = ("V1a", "V1b", "A5")
RECONSTRUCTIONS = ("reconstruct, uniform widths", "reconstruct, widths by gain", "reconstruct, searched widths")
WIDTH_REACH = 1.5  # a block's gains may be scaled by up to e to this power
WIN_BY = 1.0  # standard errors
SPARSITY_STEP = 0.02


class AdaptivePruner:
    def __init__(self, bench: ImageBench, spec: PruneSpec, repair: str) -> None:
        self.bench, self.pruner, self.spec, self.repair = bench, bench.pruner, spec, repair
        self.context = bench.context

    def choose(self) -> Json:
        """The winning trial, all the trials, and the reason in words."""
        spec, floor = self.spec, -1.0
        if spec.max_drop is None:
            sparsity, reasons = spec.target or 0.0, []
        else:
            floor = float(self.bench.score([], self.bench.proxy(spec.seed)).correct.mean()) - spec.max_drop
            sparsity = self._highest_sparsity(floor)
            reasons = [f"{sparsity:g} is the highest sparsity within {spec.max_drop:g} of dense on the proxy set."]
        # The predicted class runs first; the choice is still made from the simplest up.
        names = [*KAPPA_CLASSES, *self._reconstructions]
        order = sorted(names, key=lambda name: name != KAPPA_CLASSES[predicted_kappa(sparsity)])
        results = dict(zip(order, self.context.complete([self._trial(name, sparsity) for name in order]), strict=True))
        winner, *rivals = [results[name] for name in names if results[name]["proxy_accuracy"] >= floor]
        for rival in rivals:
            lead = np.array(rival["detail"]["probabilities"]) - winner["detail"]["probabilities"]
            if lead.mean() > WIN_BY * sem(lead) and rival["proxy_accuracy"] >= winner["proxy_accuracy"]:
                winner = rival
        others = ", ".join(
            f"{name} {results[name]['proxy_accuracy']:.3f}" for name in names if results[name] is not winner
        )
        reasons.append(
            f"Chose {winner['trial']}, at {winner['proxy_accuracy']:.3f} on the proxy set: "
            f"it is the simplest trial that no later one clearly beat ({others}). "
            f"The predicted κ was {predicted_kappa(sparsity)}."
        )
        trials = [{key: results[name][key] for key in ("trial", "proxy_accuracy", "widths")} for name in names]
        return {"winner": winner, "trials": trials, "reason": " ".join(reasons)}

    @property
    def _reconstructions(self) -> tuple[str, ...]:
        return RECONSTRUCTIONS[:1] if self.spec.widths == "uniform" else RECONSTRUCTIONS

    def cuts_of(self, trial: Json, saves: Path | None = None) -> list[Cut]:
        if trial["trial"] in RECONSTRUCTIONS:
            return self.pruner.reconstructed(trial["widths"], self.repair, saves)
        return self.pruner.repaired([np.array(kept) for kept in trial["detail"]["kept"]], self.repair, saves=saves)

    def _highest_sparsity(self, floor: float) -> float:
        low, high, name = 0, round(1 / SPARSITY_STEP), self._reconstructions[:2][-1]
        while high - low > 1:
            middle = (low + high) // 2
            (trial,) = self.context.complete([self._trial(name, round(middle * SPARSITY_STEP, 4))])
            low, high = (middle, high) if trial["proxy_accuracy"] >= floor else (low, middle)
        if low == 0:
            raise RunError(f"Even a sparsity of {SPARSITY_STEP} loses more than --max-drop. Allow a larger drop.")
        return round(low * SPARSITY_STEP, 4)

    def _trial(self, name: str, sparsity: float) -> Cell:
        def compute(checkpoints: Path) -> Json:
            self.context.progress(label)
            trial: Json = {"role": "trial", "trial": name, "sparsity": sparsity} | self._design(
                name, sparsity, label, checkpoints
            )
            outcome = self.bench.score(self.cuts_of(trial, checkpoints), self.bench.proxy(self.spec.seed))
            detail = trial.get("detail", {}) | {"probabilities": np.exp(outcome.log_likelihood).tolist()}
            return trial | {"proxy_accuracy": float(outcome.correct.mean()), "detail": detail}

        label = f"{name}  S={sparsity:g}"
        settings = self.spec.model_dump(include={"seed", "population", "iterations", "least_width", "round_to"})
        return Cell(label, [self.bench.identity, "trial", label, self.repair, settings], compute)

    def _design(self, name: str, sparsity: float, label: str, checkpoints: Path) -> Json:
        pruner, search = self.pruner, partial(self._search, label, checkpoints)
        if name in KAPPA_CLASSES:
            fusion = Fusion(name, pruner.scores("magnitude"), sparsity, self.spec.seed, widths=pruner.widths(sparsity))
            selection = fusion.select(search(fusion.lower, fusion.upper, fusion.select))
            return {
                "widths": [len(kept) for kept in selection],
                "detail": {"kept": [kept.tolist() for kept in selection]},
            }
        if name == RECONSTRUCTIONS[0]:
            return {"widths": pruner.widths(sparsity)}
        gains = pruner.gains(sparsity)

        def select(tilts: np.ndarray) -> Selection:
            widths = pruner.widths(sparsity, [each * np.exp(tilt) for each, tilt in zip(gains, tilts, strict=True)])
            return [top(*pair) for pair in zip(gains, widths, strict=True)]

        reach = np.full(len(gains), WIDTH_REACH)
        tilts = search(-reach, reach, select) if name == RECONSTRUCTIONS[2] else 0 * reach
        return {"widths": [len(kept) for kept in select(tilts)]}

    def _search(
        self,
        label: str,
        checkpoints: Path,
        lower: np.ndarray,
        upper: np.ndarray,
        select: Callable[[np.ndarray], Selection],
    ) -> np.ndarray:
        spec = self.spec
        beetles = partial(DungBeetles, lower, upper, spec.population, spec.iterations, seed_from(label, spec.seed))
        return self.bench.search(label, beetles, select, self.repair, spec.seed, checkpoints / "search.json")[0]
