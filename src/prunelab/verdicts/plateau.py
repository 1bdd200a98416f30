"""What a study's cells say at each sparsity: escapes, margins over Noise, κ(S), and the rulings on Li and Li."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import median_low

import numpy as np

from prunelab.features import has_shape
from prunelab.labels import removed
from prunelab.results.base import in_points, unpack
from prunelab.results.study import (
    NOT_TESTED,
    ClassRow,
    FeatureCell,
    Mechanism,
    ScorerCell,
    SparsityRow,
    StudyCell,
    StudyVerdict,
    claims_sentence,
    curve_name,
)
from prunelab.specs.choices import NOISE, PAPER_GRID, predicted_kappa
from prunelab.specs.jobs import StudySpec
from prunelab.specs.studies import units_of
from prunelab.stats import crossed_effect, holm, rate
from prunelab.verdicts.limits import CONTRADICTED, SUPPORTED, Ruling, claims_of, outcome_of

ORDERS = ("first_order", "second_order", "higher_orders")
NO_USABLE_PLATEAU: Ruling = (NOT_TESTED, "needs a plateau above chance and below the original")
ONE_SEED: Ruling = (NOT_TESTED, "needs at least 2 seeds")


class Evidence:
    """A study's cells, by class or scorer and sparsity."""

    def __init__(self, cells: Sequence[StudyCell], spec: StudySpec, widths: Sequence[int], per_example: int) -> None:
        self.spec, self.per_example = spec, per_example
        self.units = median_low(widths)
        self.too_few_units = [name for name in spec.features if not has_shape(name, self.units)]
        self._cells: dict[tuple[str, float | None, str], list[StudyCell]] = defaultdict(list)
        for cell in cells:
            key = (curve_name(cell), getattr(cell, "sparsity", None), getattr(cell, "optimizer", "dbo"))
            self._cells[key].append(cell)
        self.plateau = {
            cell.sparsity: cell for cell in cells if isinstance(cell, ScorerCell) and cell.role == "plateau"
        }
        self.grid = list(self.plateau)
        self.on_paper_grid = set(self.grid) <= set(PAPER_GRID)

    def searches(self, feature: str, sparsity: float) -> list[FeatureCell]:
        """Return a feature class's searches, one for each seed."""
        return [cell for cell in self._cells[feature, sparsity, "dbo"] if isinstance(cell, FeatureCell)]

    def correct(self, name: str, sparsity: float | None = None, optimizer: str = "dbo") -> np.ndarray:
        """Return accuracies as (seeds, examples). A window's tokens go together, so their mean is one example."""
        rows = np.array([unpack(cell.detail.correct) for cell in self._cells[name, sparsity, optimizer]], float)
        return rows.reshape(len(rows), -1, self.per_example).mean(-1)


def study_verdict(
    cells: Sequence[StudyCell],
    chance: float,
    spec: StudySpec,
    mechanism: Mechanism | None,
    widths: Sequence[int],
    per_example: int,
) -> StudyVerdict:
    evidence = Evidence(cells, spec, widths, per_example)
    classes = [row for sparsity in evidence.grid for row in _class_rows(evidence, sparsity)]
    sparsities = [_sparsity_row(evidence, sparsity, classes, chance) for sparsity in evidence.grid]
    usable = [row for row in sparsities if row.informative]
    # These are Li and Li's seven claims. docs/reference/study.md states the rules.
    rulings = {
        f"Monotone scorers keep the same {units_of(spec.structure)} (Lemma 1)": _lemma(evidence),
        "Escape needs a complexity κ(S) that rises with S": _spectrum(evidence, usable),
        "PureMag4 is below the gradient baseline": _below(evidence, usable, "PureMag4", "gradient"),
        "More indicators can hurt: A5_Log6 is below A5": _below(evidence, usable, "A5_Log6", "A5"),
        "A bump at the keep boundary gains less than A5": _below(evidence, usable, "Bump", "A5"),
        "Seeds agree in the κ=0 zone and scatter in the κ=1 zone": _agreement(evidence, usable, classes),
        "Higher Taylor orders take over as S rises": _orders(evidence, usable, mechanism),
    }
    claims = claims_of(rulings)
    summary = [*(_sentence(row, classes) for row in sparsities), claims_sentence(claims)]
    if names := " and ".join(evidence.too_few_units):
        layer = f"A layer of {evidence.units} {units_of(spec.structure)}"
        summary.insert(0, f"{layer} is too small for the shape of {names} to exist, so κ is judged without {names}.")
    return StudyVerdict(summary=summary, sparsities=sparsities, classes=classes, claims=claims)


def _class_rows(evidence: Evidence, sparsity: float) -> Iterator[ClassRow]:
    spec = evidence.spec
    plateau = evidence.correct("plateau", sparsity)
    correct = {name: evidence.correct(name, sparsity) for name in spec.features}
    escapes = holm([crossed_effect(table - plateau) for table in correct.values()], spec.level)
    others = [name for name in correct if name != NOISE] if NOISE in correct else []
    over_noise = holm([crossed_effect(correct[name] - correct[NOISE]) for name in others], spec.level)
    for (name, table), escape in zip(correct.items(), escapes, strict=True):
        cells = evidence.searches(name, sparsity)
        proxy = float(np.mean([cell.proxy_accuracy for cell in cells]))
        otherwise = "no escape" if escape.high < spec.margin else "unclear"
        controls = {
            control: crossed_effect(table - evidence.correct(name, sparsity, control)).summary(spec.level)
            for control in spec.controls
        }
        yield ClassRow(
            feature=name,
            kappa=cells[0].kappa,
            sparsity=sparsity,
            accuracy=float(table.mean()),
            escape=escape,
            finding="escapes" if escape.low > 0 else otherwise,
            over_noise=over_noise[others.index(name)] if name in others else None,
            over_controls=controls,
            proxy_accuracy=proxy,
            proxy_gap=proxy - float(table.mean()),
            seed_agreement=seed_agreement([unpack(cell.detail.kept) for cell in cells]),
            too_few_units=name in evidence.too_few_units,
        )


def seed_agreement(masks: Sequence[np.ndarray]) -> float | None:
    """Return the mean overlap of two seeds' selections: 1 if identical, and 0 if no more than chance gives."""
    kept = float(np.mean(masks))
    if len(masks) < 2 or kept == 1:
        return None
    overlaps = np.array([(a & b).mean() / kept for a, b in combinations(masks, 2)])
    return float(np.mean((overlaps - kept) / (1 - kept)))


def _accuracy(correct: np.ndarray, per_example: int) -> tuple[float, float, float]:
    """Return the accuracy and the ends of its 95% interval."""
    if per_example == 1:
        counted = rate(int(correct.sum()), correct.size)
        return counted.rate, counted.low, counted.high
    interval = crossed_effect(correct).summary(0.05)
    return interval.mean, max(0.0, interval.low), min(1.0, interval.high)


def _sparsity_row(evidence: Evidence, sparsity: float, classes: list[ClassRow], chance: float) -> SparsityRow:
    spec = evidence.spec
    correct = evidence.correct("plateau", sparsity)
    plateau, low, high = _accuracy(correct, evidence.per_example)
    room = crossed_effect(evidence.correct("dense") - correct).summary(spec.level)
    at_chance = low <= chance + spec.margin
    no_room = room.low <= spec.margin
    flags = {"at chance": at_chance, "no room under dense": no_room}
    if "random" in spec.baselines:
        lead = crossed_effect(evidence.correct("random", sparsity) - correct).summary(spec.level)
        flags["below random"] = lead.low > 0
    informative = not (at_chance or no_room)
    rows = [row for row in classes if row.sparsity == sparsity and not row.too_few_units]
    classed = [(row.kappa, row.escape, row.over_noise) for row in rows if row.kappa is not None and row.over_noise]
    winners = [kappa for kappa, escape, over_noise in classed if escape.low > 0 and over_noise.low > 0]
    possible = {kappa for kappa, escape, over_noise in classed if min(escape.high, over_noise.high) >= spec.margin}
    kappas = {kappa for kappa, _, _ in classed}
    searched = [row.seed_agreement for row in rows if row.kappa and row.seed_agreement is not None]
    measurable = informative and any(kappas)
    return SparsityRow(
        sparsity=sparsity,
        plateau=plateau,
        interval=[low, high],
        flags=[flag for flag, applies in flags.items() if applies],
        informative=informative,
        predicted_kappa=predicted_kappa(sparsity),
        measured_kappa=min(winners, default=0) if measurable else None,
        ruled_out=sorted(kappas - possible - set(winners)),
        seed_agreement=float(np.mean(searched)) if searched else None,
    )


def _sentence(row: SparsityRow, classes: list[ClassRow]) -> str:
    head = f"With {removed(row.sparsity)} the plateau is {row.plateau:.1%}"
    if not row.informative:
        return f"{head}: {', '.join(row.flags)}, so it supports nothing."
    here = [result for result in classes if result.sparsity == row.sparsity]
    escaping = [result.feature for result in here if result.finding == "escapes"]
    beyond = [result.feature for result in here if result.over_noise and result.over_noise.low > 0]
    parts = [f"{head}, below random selection" if row.flags else head]
    parts.append(f"escaped by {', '.join(escaping)}" if escaping else "no class is shown to escape")
    if any(result.over_noise for result in here):
        parts.append(f"Noise is beaten by {', '.join(beyond)}" if beyond else "no class is shown to beat Noise")
    if beyond and any(result.feature == NOISE and result.escape.mean < 0 for result in here):
        parts[-1] += ", but ends below the plateau itself"
    return "; ".join(parts) + "."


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
    if not usable or evidence.spec.seeds < 2:
        return ONE_SEED if usable else NO_USABLE_PLATEAU
    if any(row.measured_kappa is None for row in usable):
        return NOT_TESTED, "needs Noise and a class with κ of 1 or 2"
    measured = [row.measured_kappa or 0 for row in usable]
    figure = f"measured κ(S) = {_listed(measured)} at S = {_listed([row.sparsity for row in usable])}"
    if evidence.on_paper_grid:
        figure += f"; predicted {_listed([row.predicted_kappa for row in usable])}"
        refuted = any(map(_refutes_prediction, usable))
        fits = all(row.measured_kappa == row.predicted_kappa and _is_exact(row) for row in usable)
        tested_a_rise = any(row.predicted_kappa for row in usable)
        return outcome_of(supported=fits and tested_a_rise and not refuted, contradicted=refuted), figure
    in_order = measured == sorted(measured)
    falls = any(_clearly_falls(lower, higher) for lower, higher in combinations(usable, 2))
    rises = any(_clearly_falls(higher, lower) for lower, higher in combinations(usable, 2))
    return outcome_of(supported=in_order and rises, contradicted=falls), figure


def _refutes_prediction(row: SparsityRow) -> bool:
    predicted, measured = row.predicted_kappa, row.measured_kappa or 0
    if predicted == 0:
        return measured > 0
    return 0 < measured < predicted or predicted in row.ruled_out


def _is_exact(row: SparsityRow) -> bool:
    """Return whether each κ that would change the measured one is ruled out, and not merely undetected."""
    return set(range(1, row.measured_kappa or 3)) <= set(row.ruled_out)


def _clearly_falls(first: SparsityRow, second: SparsityRow) -> bool:
    high, low = first.measured_kappa or 0, second.measured_kappa or 0
    return high > low and _is_exact(first if low else second)


def _below(evidence: Evidence, usable: list[SparsityRow], worse: str, better: str) -> Ruling:
    spec = evidence.spec
    if absent := [name for name in (worse, better) if name not in spec.features + spec.baselines]:
        return NOT_TESTED, f"needs {' and '.join(absent)}"
    if too_few_units := [name for name in (worse, better) if name in evidence.too_few_units]:
        return NOT_TESTED, f"{evidence.units} units are too few for the shape of {' and '.join(too_few_units)}"
    if not usable or spec.seeds < 2:
        return ONE_SEED if usable else NO_USABLE_PLATEAU
    tables = [evidence.correct(worse, row.sparsity) - evidence.correct(better, row.sparsity) for row in usable]
    gap = crossed_effect(np.mean(tables, axis=0)).summary(spec.level)
    outcome = outcome_of(supported=gap.high < 0, contradicted=gap.low > -spec.margin)
    return outcome, f"{worse} − {better} = {in_points(gap)} points"


def _agreement(evidence: Evidence, usable: list[SparsityRow], classes: list[ClassRow]) -> Ruling:
    if not usable or evidence.spec.seeds < 2:
        return ONE_SEED if usable else NO_USABLE_PLATEAU
    zone_key = "predicted_kappa" if evidence.on_paper_grid else "measured_kappa"
    zones = [[row.sparsity for row in usable if getattr(row, zone_key) == kappa] for kappa in (0, 1)]
    overlap = {
        (row.feature, row.sparsity): row.seed_agreement or 0.0 for row in classes if row.kappa and not row.too_few_units
    }
    searched = sorted({name for name, _ in overlap})
    if not all(zones) or len(searched) < 2:
        return NOT_TESTED, "needs both zones on the grid, and 2 classes with κ of 1 or 2"
    zone_0, zone_1 = (
        np.array([np.mean([overlap[name, sparsity] for sparsity in zone]) for name in searched]) for zone in zones
    )
    gap = crossed_effect((zone_0 - zone_1)[None]).summary(evidence.spec.level)
    outcome = outcome_of(supported=gap.low > 0, contradicted=gap.high <= 0)
    return outcome, f"overlap {zone_0.mean():.2f} against {zone_1.mean():.2f}; gap [{gap.low:+.2f}, {gap.high:+.2f}]"


def _orders(evidence: Evidence, usable: list[SparsityRow], mechanism: Mechanism | None) -> Ruling:
    if mechanism is None:
        on_channels = evidence.spec.structure == "channels"
        return NOT_TESTED, "needs --mechanism" if on_channels else "measured for channels only"
    if not usable:
        return NO_USABLE_PLATEAU
    leading = []
    for row in usable:
        masks = [mask for mask in mechanism.masks if mask.sparsity == row.sparsity]
        sizes = [np.mean([abs(getattr(mask, order)) for mask in masks]) for order in ORDERS]
        leading.append(1 + int(np.argmax(sizes)))
    figure = f"largest order {_listed(leading)} at S = {_listed([row.sparsity for row in usable])} (3: all higher)"
    if evidence.on_paper_grid:
        return SUPPORTED if leading == [row.predicted_kappa + 1 for row in usable] else CONTRADICTED, figure
    in_order = leading == sorted(leading)
    return outcome_of(supported=in_order and leading[0] == 1 < leading[-1], contradicted=not in_order), figure


def _listed(values: Sequence[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)
