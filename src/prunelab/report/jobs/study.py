"""A study in words and tables."""

from collections.abc import Callable, Sequence

from prunelab.labels import removed
from prunelab.report.outline import Curve, Outline, Series, Table, prose_table
from prunelab.report.text import NOTHING, class_name, gained, number, points
from prunelab.results.study import Claim, ClassRow, Mechanism, SparsityRow, StudyResult, StudyVerdict, claims_sentence
from prunelab.specs.catalogue import FEATURES, NOISE
from prunelab.specs.studies import units_of

CLEAR = "*"


def study_outline(result: StudyResult) -> Outline:
    verdict, units = result.verdict, units_of(result.structure)
    signal = result.plateau[0].method if result.plateau else "the signal"
    best = _best_escape(verdict)
    return Outline(
        study_headline(verdict, result.dense_accuracy, signal, units),
        _escapes(verdict),
        brief=f"{best.feature} gains {100 * best.escape.mean:.1f} points" if best else "no clear gain",
        warnings=[
            f"With {removed(row.sparsity)}, {_why_useless(row)}, so nothing can be learnt there."
            for row in verdict.sparsities
            if not row.informative
        ],
        sentences=[*_beside_noise(best), *_too_few_units(verdict, units), claims_sentence(verdict.claims)],
        sweep=accuracy_curve(verdict) if len(verdict.sparsities) > 1 else None,
        details=_details(result),
    )


def _best_escape(verdict: StudyVerdict) -> ClassRow | None:
    grid = [row.sparsity for row in verdict.sparsities if row.informative]
    clear = [row for row in verdict.classes if row.finding == "escapes" and row.sparsity in grid]
    return max(clear, key=lambda row: (row.feature != NOISE, row.escape.mean), default=None)


def study_headline(verdict: StudyVerdict, dense_accuracy: float, signal: str, units: str) -> str:
    best, rows = _best_escape(verdict), verdict.sparsities
    at = next((row for row in rows if best and row.sparsity == best.sparsity), rows[-1])
    fall = (
        f"Removing {100 * at.sparsity:.3g}% of the {units} by {signal} takes accuracy from {dense_accuracy:.1%} to "
        f"{at.plateau:.1%}, the plateau"
    )
    if best is None:
        return f"{fall}, and no feature class is shown to do better."
    return f"{fall}; the feature class {best.feature} wins back {gained(best.escape)}."


def _why_useless(row: SparsityRow) -> str:
    return (
        "the model is no better than chance"
        if "at chance" in row.flags
        else "the model is not shown to have lost anything"
    )


def _beside_noise(best: ClassRow | None) -> list[str]:
    if best is None or best.over_noise is None:
        return []
    if best.over_noise.low > 0:
        return ["It also beats random features (Noise) that are searched in the same way."]
    return ["It is not shown to beat random features (Noise), so the search alone may explain that."]


def _too_few_units(verdict: StudyVerdict, units: str) -> list[str]:
    names = " and ".join(dict.fromkeys(row.feature for row in verdict.classes if row.too_few_units))
    return [f"A layer has too few {units} for the shape of {names}, which says nothing about complexity."] * bool(names)


def claims_table(claims: Sequence[Claim]) -> Table:
    rows = [[f"{each.number}. {each.claim}", each.figure, each.verdict] for each in claims]
    return Table("The paper's claims", ["Claim", "Here", "Verdict"], rows)


def accuracy_curve(verdict: StudyVerdict) -> Curve:
    points = {"plateau": {100 * row.sparsity: 100 * row.plateau for row in verdict.sparsities}}
    for row in verdict.classes:
        if row.kappa != 0:  # those lie on the plateau
            points.setdefault(row.feature, {})[100 * row.sparsity] = 100 * row.accuracy
    return Curve("Accuracy in %", "% removed", [Series(*each) for each in points.items()])


def _per_class(verdict: StudyVerdict, title: str, show: Callable[[ClassRow], str]) -> Table:
    cells: dict[str, list[str]] = {}
    for row in verdict.classes:
        cells.setdefault(class_name(row.feature, row.kappa), []).append(show(row))
    rows = [[name, *own] for name, own in cells.items() if set(own) != {NOTHING}]
    return Table(title, ["", *(removed(row.sparsity) for row in verdict.sparsities)], rows)


def _escapes(verdict: StudyVerdict) -> Table:
    title = "Accuracy that each feature class adds to the plateau, in points"
    table = _per_class(verdict, title, lambda row: f"{100 * row.escape.mean:+.1f}{CLEAR * (row.finding == 'escapes')}")
    plateau = ["plateau", *(f"{row.plateau:.1%}" for row in verdict.sparsities)]
    how = f"A feature class is a shape that a search adds to the ranking. {CLEAR} marks a clear gain."
    return Table(title, table.columns, [plateau, *table.rows], how)


def _details(result: StudyResult) -> list[Table]:
    verdict = result.verdict

    def per_sparsity(name: str, show: Callable[[SparsityRow], str]) -> list[str]:
        return [name, *map(show, verdict.sparsities)]

    columns = ["", *map(removed, result.sparsities)]
    scorers = [[name, *(number(100 * each, 1) for each in own)] for name, own in result.baseline_accuracies.items()]
    complexity = [
        per_sparsity("least κ that escapes and beats Noise", lambda row: number(row.measured_kappa, 0)),
        per_sparsity("the paper predicts", lambda row: str(row.predicted_kappa)),
        per_sparsity("overlap of the seeds' selections", lambda row: number(row.seed_agreement, 2)),
        per_sparsity("the plateau is", lambda row: ", ".join(row.flags) or NOTHING),
    ]
    controls = [
        _per_class(verdict, f"DBO over {name}, in points", lambda row, name=name: points(row.over_controls[name]))  # type: ignore[misc]
        for name in verdict.classes[0].over_controls
    ]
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
        _per_class(verdict, "Held-out less proxy accuracy, in points", lambda row: f"{-100 * row.proxy_gap + 0:+.1f}"),
        *controls,
        *_mechanism(result.mechanism),
        Table("The feature classes", ["", "κ", "made of"], classes),
        prose_table("At each sparsity", verdict.summary[:-1]),
    ]


def _mechanism(mechanism: Mechanism | None) -> list[Table]:
    if mechanism is None:
        return []
    keys = ("loss_change", "first_order", "second_order", "low_rank_second_order", "higher_orders")
    rows = [
        [f"{mask.feature}, {removed(mask.sparsity)}", *(number(getattr(mask, key)) for key in keys)]
        for mask in sorted(mechanism.masks, key=lambda mask: mask.feature != "plateau")
    ]
    title = f"Rise in loss. Hessian eigenvalues: {', '.join(f'{each:.3g}' for each in mechanism.eigenvalues)}"
    return [Table(title, ["selection", "true", "1st order", "2nd order", "of it, low rank", "the rest"], rows)]
