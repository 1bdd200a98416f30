"""A study in words and tables."""

from collections.abc import Callable, Sequence
from functools import partial

from prunelab.labels import removed
from prunelab.report.outline import Curve, Outline, Table, prose_table
from prunelab.report.text import MISSING, bare_percent, feature_label, number, points
from prunelab.results.base import in_points
from prunelab.results.study import Claim, ClassRow, Mechanism, SparsityRow, StudyResult, StudyVerdict, claims_sentence
from prunelab.results.summary import StudySummary
from prunelab.specs.choices import FEATURES, NOISE
from prunelab.specs.studies import units_of

ESCAPES_TITLE = "Accuracy that each feature class adds to the plateau, in points"


def study_outline(result: StudyResult) -> Outline:
    verdict = result.verdict
    best = _best_escape(verdict)
    sentences = []
    if best and best.over_noise and best.over_noise.low > 0:
        sentences.append("It also beats random features (Noise) that are searched in the same way.")
    elif best and best.over_noise:
        sentences.append("It is not shown to beat random features (Noise), so the search alone may explain that.")
    if names := " and ".join(dict.fromkeys(row.feature for row in verdict.classes if row.too_few_units)):
        units = units_of(result.structure)
        sentences.append(f"A layer has too few {units} for the shape of {names}, which says nothing about complexity.")
    return Outline(
        study_headline(result, result.plateau[0].method if result.plateau else "the signal"),
        _escapes(verdict),
        brief=f"{best.feature} gains {100 * best.escape.mean:.1f} points" if best else "no clear gain",
        warnings=[_why_uninformative(row) for row in verdict.sparsities if not row.informative],
        sentences=[*sentences, claims_sentence(verdict.claims)],
        sweep=accuracy_curve(verdict) if len(verdict.sparsities) > 1 else None,
        details=_details(result),
    )


def _best_escape(verdict: StudyVerdict) -> ClassRow | None:
    informative = verdict.informative_sparsities
    clear = [row for row in verdict.classes if row.finding == "escapes" and row.sparsity in informative]
    return max(clear, key=lambda row: (row.feature != NOISE, row.escape.mean), default=None)


def study_headline(study: StudyResult | StudySummary, signal: str) -> str:
    best, rows = _best_escape(study.verdict), study.verdict.sparsities
    shown = next((row for row in rows if best and row.sparsity == best.sparsity), rows[-1])
    fall = (
        f"Removing {100 * shown.sparsity:.3g}% of the {units_of(study.structure)} by {signal} takes accuracy from "
        f"{study.dense_accuracy:.1%} to {shown.plateau:.1%}, the plateau"
    )
    if best is None:
        return f"{fall}, and no feature class is shown to do better."
    mean, _, interval = in_points(best.escape, "").partition(" ")
    return f"{fall}; the feature class {best.feature} wins back {mean} points {interval}."


def _why_uninformative(row: SparsityRow) -> str:
    state = "no better than chance" if "at chance" in row.flags else "not shown to have lost anything"
    return f"With {removed(row.sparsity)}, the model is {state}, so nothing can be learnt there."


def claims_table(claims: Sequence[Claim]) -> Table:
    rows = [[f"{claim.number}. {claim.claim}", claim.figure, claim.verdict] for claim in claims]
    return Table("The paper's claims", ["Claim", "Here", "Verdict"], rows)


def accuracy_curve(verdict: StudyVerdict) -> Curve:
    series = {"plateau": {100 * row.sparsity: 100 * row.plateau for row in verdict.sparsities}}
    for row in verdict.classes:
        if row.kappa != 0:  # Classes of κ = 0 lie on the plateau.
            series.setdefault(row.feature, {})[100 * row.sparsity] = 100 * row.accuracy
    return Curve("Accuracy in %", series)


def _per_class(verdict: StudyVerdict, title: str, show: Callable[[ClassRow], str]) -> Table:
    cells = {feature_label(name, rows[0].kappa): list(map(show, rows)) for name, rows in verdict.by_feature.items()}
    rows = [[label, *values] for label, values in cells.items() if set(values) != {MISSING}]
    return Table(title, ["", *(removed(row.sparsity) for row in verdict.sparsities)], rows)


def _escapes(verdict: StudyVerdict) -> Table:
    def gain(row: ClassRow) -> str:
        return f"{100 * row.escape.mean:+.1f}{'*' if row.finding == 'escapes' else ''}"

    table = _per_class(verdict, ESCAPES_TITLE, gain)
    plateau = ["plateau", *(f"{row.plateau:.1%}" for row in verdict.sparsities)]
    help = "A feature class is a shape that a search adds to the ranking. * marks a clear gain."
    return Table(table.title, table.columns, [plateau, *table.rows], help)


def _details(result: StudyResult) -> list[Table]:
    def over_control(name: str, row: ClassRow) -> str:
        return points(row.over_controls[name])

    verdict = result.verdict
    columns = ["", *map(removed, result.sparsities)]
    scorers = [[name, *map(bare_percent, shares)] for name, shares in result.baseline_accuracies.items()]
    complexity = [
        ["least κ that escapes and beats Noise", *(number(row.measured_kappa, "d") for row in verdict.sparsities)],
        ["the paper predicts", *(str(row.predicted_kappa) for row in verdict.sparsities)],
        ["overlap of the seeds' selections", *(number(row.seed_agreement, ".2f") for row in verdict.sparsities)],
        ["the plateau is", *(", ".join(row.flags) or MISSING for row in verdict.sparsities)],
    ]
    controls = verdict.classes[0].over_controls
    kappas = {row.feature: row.kappa for row in verdict.classes}
    classes = [
        [name, "control" if kappa is None else str(kappa), FEATURES[name].help if name in FEATURES else "Your own"]
        for name, kappa in kappas.items()
    ]
    return [
        claims_table(verdict.claims),
        _per_class(verdict, "Escape from the plateau, in points", lambda row: points(row.escape)),
        _per_class(verdict, "Lead over Noise, in points", lambda row: points(row.over_noise)),
        Table("Accuracy of plain scorers, in %", columns, scorers),
        Table("Complexity", columns, complexity),
        _per_class(verdict, "Held-out less proxy accuracy, in points", lambda row: f"{-100 * row.proxy_gap:+z.1f}"),
        *(_per_class(verdict, f"DBO over {name}, in points", partial(over_control, name)) for name in controls),
        *([_mechanism(result.mechanism)] if result.mechanism else []),
        Table("The feature classes", ["", "κ", "made of"], classes),
        prose_table("At each sparsity", verdict.summary[:-1]),
    ]


def _mechanism(mechanism: Mechanism) -> Table:
    keys = ("loss_change", "first_order", "second_order", "low_rank_second_order", "higher_orders")
    rows = [
        [f"{mask.feature}, {removed(mask.sparsity)}", *(number(getattr(mask, key)) for key in keys)]
        for mask in sorted(mechanism.masks, key=lambda mask: mask.feature != "plateau")
    ]
    title = f"Rise in loss. Hessian eigenvalues: {', '.join(f'{value:.3g}' for value in mechanism.eigenvalues)}"
    return Table(title, ["selection", "true", "1st order", "2nd order", "of it, low rank", "the rest"], rows)
