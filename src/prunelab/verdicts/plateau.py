"""What a study's cells say at each sparsity: escapes, margins over Noise, and the measured κ(S)."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from prunelab.features.fusion import METER_CHANNELS
from prunelab.labels import removed
from prunelab.results.base import unpack
from prunelab.results.study import Claim, ClassRow, Mechanism, SparsityRow, StudyCell, StudyVerdict, claims_sentence
from prunelab.specs.catalogue import NOISE, predicted_kappa
from prunelab.specs.jobs import StudySpec
from prunelab.specs.studies import units_of
from prunelab.stats import crossed_effect, holm, rate
from prunelab.verdicts.plateau_claims import Evidence, judge_claims


def study_verdict(
    results: Sequence[StudyCell],
    chance: float,
    spec: StudySpec,
    mechanism: Mechanism | None = None,
    widths: Sequence[int] = (METER_CHANNELS,),
    per_example: int = 1,
) -> StudyVerdict:
    evidence = Evidence(results, spec, widths, per_example)
    classes, sparsities = [], []
    for sparsity in evidence.grid:
        rows = _class_rows(evidence, sparsity)
        classes += rows
        sparsities.append(_sparsity_row(evidence, sparsity, rows, chance))
    claims = judge_claims(evidence, sparsities, classes, mechanism)
    return StudyVerdict(
        summary=_too_few_units(evidence) + _summary(sparsities, classes, claims),
        sparsities=sparsities,
        classes=classes,
        claims=claims,
    )


def _class_rows(evidence: Evidence, sparsity: float) -> list[ClassRow]:
    spec, plateau = evidence.spec, evidence.correct("plateau", sparsity)
    correct = {name: evidence.correct(name, sparsity) for name in spec.features}
    escapes = holm([crossed_effect(each - plateau) for each in correct.values()], spec.level)
    others = [name for name in correct if name != NOISE] if NOISE in correct else []
    over_noise = holm([crossed_effect(correct[name] - correct[NOISE]) for name in others], spec.level)
    rows = []
    for (name, table), escape in zip(correct.items(), escapes, strict=True):
        cells = evidence.searches(name, sparsity)
        proxy = float(np.mean([cell.proxy_accuracy for cell in cells]))
        finding = "escapes" if escape.low > 0 else "no escape" if escape.high < spec.margin else "unclear"
        controls = {
            control: crossed_effect(table - evidence.correct(name, sparsity, control)).summary(spec.level)
            for control in spec.controls
        }
        rows.append(
            ClassRow(
                feature=name,
                kappa=cells[0].kappa,
                sparsity=sparsity,
                accuracy=float(table.mean()),
                escape=escape,
                finding=finding,
                over_noise=over_noise[others.index(name)] if name in others else None,
                over_controls=controls,
                proxy_accuracy=proxy,
                proxy_gap=proxy - float(table.mean()),
                seed_agreement=seed_agreement([unpack(cell.detail.kept) for cell in cells]),
                too_few_units=name in evidence.shapeless,
            )
        )
    return rows


def seed_agreement(masks: Sequence[np.ndarray]) -> float | None:
    """The mean overlap of two seeds' selections: 1 if identical, 0 if no more than chance gives at this sparsity."""
    kept = float(np.mean(masks))
    if len(masks) < 2 or kept == 1:
        return None
    return float(np.mean([((a & b).mean() / kept - kept) / (1 - kept) for a, b in combinations(masks, 2)]))


def _accuracy(correct: np.ndarray, per_example: int) -> tuple[float, float, float]:
    """With its 95% interval."""
    if per_example == 1:
        counted = rate(int(correct.sum()), correct.size)
        return counted.rate, counted.low, counted.high
    found = crossed_effect(correct).summary(0.05)
    return found.mean, max(0.0, found.low), min(1.0, found.high)


def _sparsity_row(evidence: Evidence, sparsity: float, rows: list[ClassRow], chance: float) -> SparsityRow:
    spec, correct = evidence.spec, evidence.correct("plateau", sparsity)
    plateau, low, high = _accuracy(correct, evidence.per_example)
    room = crossed_effect(evidence.correct("dense") - correct).summary(spec.level)
    at_chance, no_room = low <= chance + spec.margin, room.low <= spec.margin
    flags = ["at chance"] * at_chance + ["no room under dense"] * no_room
    if "random" in spec.baselines:
        lead = crossed_effect(evidence.correct("random", sparsity) - correct).summary(spec.level)
        flags += ["below random"] * (lead.low > 0)
    informative = not (at_chance or no_room)
    rows = [row for row in rows if not row.too_few_units]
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
        flags=flags,
        informative=informative,
        predicted_kappa=predicted_kappa(sparsity),
        measured_kappa=min(winners, default=0) if measurable else None,
        ruled_out=sorted(kappas - possible - set(winners)),
        seed_agreement=float(np.mean(searched)) if searched else None,
    )


def _too_few_units(evidence: Evidence) -> list[str]:
    if not (names := " and ".join(evidence.shapeless)):
        return []
    layer = f"A layer of {evidence.units} {units_of(evidence.spec.structure)}"
    return [f"{layer} is too small for the shape of {names} to exist, so κ is judged without {names}."]


def _summary(sparsities: list[SparsityRow], classes: list[ClassRow], claims: list[Claim]) -> list[str]:
    sentences = []
    for row in sparsities:
        head = f"With {removed(row.sparsity)} the plateau is {row.plateau:.1%}"
        if not row.informative:
            sentences.append(f"{head}: {', '.join(row.flags)}, so it supports nothing.")
            continue
        here = [each for each in classes if each.sparsity == row.sparsity]
        escaping = [each.feature for each in here if each.finding == "escapes"]
        beyond = [each.feature for each in here if each.over_noise and each.over_noise.low > 0]
        parts = [head + (", below random selection" if row.flags else "")]
        parts.append(f"escaped by {', '.join(escaping)}" if escaping else "no class is shown to escape")
        if any(each.over_noise for each in here):
            parts.append(f"Noise is beaten by {', '.join(beyond)}" if beyond else "no class is shown to beat Noise")
        if beyond and any(each.feature == NOISE and each.escape.mean < 0 for each in here):
            parts[-1] += ", but ends below the plateau itself"
        sentences.append("; ".join(parts) + ".")
    return [*sentences, claims_sentence(claims)]
