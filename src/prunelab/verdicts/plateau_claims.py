"""Each of Li and Li's seven claims, judged on a study's cells. docs/reference/study.md states the rules."""

from collections.abc import Sequence
from itertools import combinations, pairwise
from statistics import median_low

import numpy as np

from prunelab.features.fusion import has_shape
from prunelab.results.base import in_points, unpack
from prunelab.results.study import (
    NOT_TESTED,
    Claim,
    ClassRow,
    FeatureCell,
    Mechanism,
    ScorerCell,
    SparsityRow,
    StudyCell,
    curve_name,
)
from prunelab.specs.catalogue import PAPER_GRID
from prunelab.specs.jobs import StudySpec
from prunelab.specs.studies import units_of
from prunelab.stats import crossed_effect
from prunelab.verdicts.rulings import CONTRADICTED, INCONCLUSIVE, SUPPORTED, Ruling, claims_of

ORDERS = ("first_order", "second_order", "higher_orders")
NO_USABLE_PLATEAU: Ruling = (NOT_TESTED, "needs a plateau above chance and below the original")
ONE_SEED: Ruling = (NOT_TESTED, "needs at least 2 seeds")


class Evidence:
    """A study's cells, by class or scorer and sparsity."""

    def __init__(self, cells: Sequence[StudyCell], spec: StudySpec, widths: Sequence[int], per_example: int) -> None:
        self.spec, self.per_example, self.units = spec, per_example, median_low(widths)
        self.shapeless = [name for name in spec.features if not has_shape(name, self.units)]
        self._cells: dict[tuple[str, float | None, str], list[StudyCell]] = {}
        for cell in cells:
            key = (curve_name(cell), getattr(cell, "sparsity", None), getattr(cell, "optimizer", "dbo"))
            self._cells.setdefault(key, []).append(cell)
        self.plateau = {
            cell.sparsity: cell for cell in cells if isinstance(cell, ScorerCell) and cell.role == "plateau"
        }
        self.grid = list(self.plateau)

    def cells(self, name: str, sparsity: float | None = None, optimizer: str = "dbo") -> list[StudyCell]:
        return self._cells.get((name, sparsity, optimizer), [])

    def searches(self, feature: str, sparsity: float) -> list[FeatureCell]:
        """Of a feature class, one for each seed."""
        return [cell for cell in self.cells(feature, sparsity) if isinstance(cell, FeatureCell)]

    def correct(self, name: str, sparsity: float | None = None, optimizer: str = "dbo") -> np.ndarray:
        """(seeds, examples). The tokens of a window go together, so it counts as one example, with their mean."""
        rows = np.array([unpack(cell.detail.correct) for cell in self.cells(name, sparsity, optimizer)], float)
        return rows.reshape(len(rows), -1, self.per_example).mean(-1)


def judge_claims(
    evidence: Evidence, sparsities: list[SparsityRow], classes: list[ClassRow], mechanism: Mechanism | None
) -> list[Claim]:
    usable = [row for row in sparsities if row.informative]
    rulings = {
        f"Monotone scorers keep the same {units_of(evidence.spec.structure)} (Lemma 1)": _lemma(evidence),
        "Escape needs a complexity κ(S) that rises with S": _spectrum(evidence, usable),
        "PureMag4 is below the gradient baseline": _below(evidence, usable, "PureMag4", "gradient"),
        "More indicators can hurt: A5_Log6 is below A5": _below(evidence, usable, "A5_Log6", "A5"),
        "A bump at the keep boundary gains less than A5": _below(evidence, usable, "Bump", "A5"),
        "Seeds agree in the κ=0 zone and scatter in the κ=1 zone": _agreement(evidence, usable, classes),
        "Higher Taylor orders take over as S rises": _orders(evidence, usable, mechanism),
    }
    return claims_of(rulings)


def _on_paper_grid(evidence: Evidence) -> bool:
    return set(evidence.grid) <= set(PAPER_GRID)


def _lemma(evidence: Evidence) -> Ruling:
    if evidence.spec.weights != "shared":
        return NOT_TESTED, "per-block offsets change the widths, which the lemma holds fixed"
    same = [
        cell.selection_hash == evidence.plateau[sparsity].selection_hash
        for sparsity in evidence.grid
        for name in evidence.spec.features
        for cell in evidence.searches(name, sparsity)
        if cell.kappa == 0
    ]
    if not same:
        return NOT_TESTED, "needs a κ=0 class"
    return SUPPORTED if all(same) else CONTRADICTED, f"{sum(same)} of {len(same)} κ=0 selections equal the plateau's"


def _spectrum(evidence: Evidence, usable: list[SparsityRow]) -> Ruling:
    if not usable:
        return NO_USABLE_PLATEAU
    if evidence.spec.seeds < 2:
        return ONE_SEED
    if any(row.measured_kappa is None for row in usable):
        return NOT_TESTED, "needs Noise and a class with κ of 1 or 2"
    measured = [row.measured_kappa or 0 for row in usable]
    figure = f"measured κ(S) = {_listed(measured)} at S = {_listed([row.sparsity for row in usable])}"
    if _on_paper_grid(evidence):
        fits = [_fits_prediction(row) for row in usable]
        figure += f"; predicted {_listed([row.predicted_kappa for row in usable])}"
        tested_a_rise = any(row.predicted_kappa for row in usable)
        return CONTRADICTED if False in fits else SUPPORTED if all(fits) and tested_a_rise else INCONCLUSIVE, figure
    if any(_clearly_falls(*pair) for pair in combinations(usable, 2)):
        return CONTRADICTED, figure
    in_order = all(lower <= higher for lower, higher in pairwise(measured))
    rises = any(_clearly_falls(higher, lower) for lower, higher in combinations(usable, 2))
    return SUPPORTED if in_order and rises else INCONCLUSIVE, figure


def _fits_prediction(row: SparsityRow) -> bool | None:
    """None where the intervals leave it open."""
    predicted, measured = row.predicted_kappa, row.measured_kappa
    if (measured and (predicted == 0 or measured < predicted)) or (predicted and predicted in row.ruled_out):
        return False
    return True if measured == predicted and _is_exact(row) else None


def _is_exact(row: SparsityRow) -> bool:
    """Whether each κ that would change the measured one is ruled out, and not merely undetected."""
    return set(range(1, row.measured_kappa or 3)) <= set(row.ruled_out)


def _clearly_falls(first: SparsityRow, second: SparsityRow) -> bool:
    high, low = first.measured_kappa or 0, second.measured_kappa or 0
    return high > low and _is_exact(first if low else second)


def _below(evidence: Evidence, usable: list[SparsityRow], worse: str, better: str) -> Ruling:
    spec = evidence.spec
    if absent := [name for name in (worse, better) if name not in spec.features + spec.baselines]:
        return NOT_TESTED, f"needs {' and '.join(absent)}"
    if shapeless := [name for name in (worse, better) if name in evidence.shapeless]:
        return NOT_TESTED, f"{evidence.units} units are too few for the shape of {' and '.join(shapeless)}"
    if not usable or spec.seeds < 2:
        return ONE_SEED if usable else NO_USABLE_PLATEAU
    tables = [evidence.correct(worse, row.sparsity) - evidence.correct(better, row.sparsity) for row in usable]
    gap = crossed_effect(np.mean(tables, axis=0)).summary(spec.level)
    outcome = SUPPORTED if gap.high < 0 else CONTRADICTED if gap.low > -spec.margin else INCONCLUSIVE
    return outcome, f"{worse} − {better} = {in_points(gap)} points"


def _agreement(evidence: Evidence, usable: list[SparsityRow], classes: list[ClassRow]) -> Ruling:
    if not usable or evidence.spec.seeds < 2:
        return ONE_SEED if usable else NO_USABLE_PLATEAU
    zone_key = "predicted_kappa" if _on_paper_grid(evidence) else "measured_kappa"
    zones = [[row.sparsity for row in usable if getattr(row, zone_key) == kappa] for kappa in (0, 1)]
    overlap = {
        (row.feature, row.sparsity): row.seed_agreement or 0.0 for row in classes if row.kappa and not row.too_few_units
    }
    searched = sorted({name for name, _ in overlap})
    if not all(zones) or len(searched) < 2:
        return NOT_TESTED, "needs both zones on the grid, and 2 classes with κ of 1 or 2"
    zone_0, zone_1 = (
        np.array([np.mean([overlap[name, each] for each in zone]) for name in searched]) for zone in zones
    )
    gap = crossed_effect((zone_0 - zone_1)[None]).summary(evidence.spec.level)
    outcome = SUPPORTED if gap.low > 0 else CONTRADICTED if gap.high <= 0 else INCONCLUSIVE
    return outcome, f"overlap {zone_0.mean():.2f} against {zone_1.mean():.2f}; gap [{gap.low:+.2f}, {gap.high:+.2f}]"


def _orders(evidence: Evidence, usable: list[SparsityRow], mechanism: Mechanism | None) -> Ruling:
    if mechanism is None:
        return (
            NOT_TESTED,
            "needs --mechanism" if evidence.spec.structure == "channels" else "measured for channels only",
        )
    if not usable:
        return NO_USABLE_PLATEAU
    leading = []
    for row in usable:
        masks = [mask for mask in mechanism.masks if mask.sparsity == row.sparsity]
        leading.append(1 + int(np.argmax([np.mean([abs(getattr(mask, order)) for mask in masks]) for order in ORDERS])))
    figure = f"largest order {_listed(leading)} at S = {_listed([row.sparsity for row in usable])} (3: all higher)"
    if _on_paper_grid(evidence):
        return SUPPORTED if leading == [row.predicted_kappa + 1 for row in usable] else CONTRADICTED, figure
    if leading != sorted(leading):
        return CONTRADICTED, figure
    return SUPPORTED if leading[0] == 1 < leading[-1] else INCONCLUSIVE, figure


def _listed(values: Sequence[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)
