"""The tables of a summary."""

from collections.abc import Callable, Sequence

from prunelab.report.table import Table
from prunelab.report.text import NOTHING, number, points
from prunelab.results.base import EmptyRate, Rate
from prunelab.results.study import Claim, ClassRow
from prunelab.results.summary import ProbeSummary, StudySummary, Summary


def summary_tables(summary: Summary) -> list[Table]:
    studies, probes = summary.studies, summary.probes
    tables = [_findings(studies)] if len(studies) > 1 else [_claims(each.verdict.claims) for each in studies]
    tables += [*map(_accuracies, studies), _claims(summary.claims), _formats(probes), _recovery(probes)]
    return [table for table in tables if table.rows]


def study_name(study: StudySummary) -> str:
    # What follows the dot in a timm name tells only how it was trained.
    return f"{study.structure} of {study.model.partition('.')[0] if '_' in study.model else study.model}"


def _percent(share: float | None) -> str:
    return number(None if share is None else 100 * share, 1)


def _claims(claims: Sequence[Claim]) -> Table:
    rows = [[f"{each.number}. {each.claim}", each.figure, each.outcome] for each in claims]
    return Table("The paper's claims", ["Claim", "Here", "Verdict"], rows)


def _findings(studies: Sequence[StudySummary]) -> Table:
    columns = ["Problem", "Units a layer", "Plateau at S", "Escaped by", "Noise is beaten by", "Too few units for"]
    return Table("Each selection problem", columns, list(map(_finding, studies)))


def _finding(study: StudySummary) -> list[str]:
    """At the sparsities where the plateau is clear of chance and of the dense model."""
    verdict, low, high = study.verdict, min(study.widths), max(study.widths)
    grid = [row.sparsity for row in verdict.sparsities if row.informative]

    def classes(holds: Callable[[ClassRow], object]) -> str:
        found = dict.fromkeys(row.feature for row in verdict.classes if row.sparsity in grid and holds(row))
        return ", ".join(found) or ("none" if grid else NOTHING)

    return [
        study_name(study),
        str(low) if low == high else f"{low} to {high}",
        ", ".join(f"{each:g}" for each in grid) or "none",
        classes(lambda row: row.finding == "escapes"),
        classes(lambda row: row.over_noise and row.over_noise.low > 0),
        ", ".join(dict.fromkeys(row.feature for row in verdict.classes if row.too_few_units)) or NOTHING,
    ]


def _accuracies(study: StudySummary) -> Table:
    verdict, by_class = study.verdict, dict[str, list[ClassRow]]()
    for row in verdict.classes:
        by_class.setdefault(row.feature, []).append(row)
    # Those that keep the plateau's own units would be rows of zeros.
    same = [name for name, rows in by_class.items() if not any(row.escape.low or row.escape.high for row in rows)]
    rows = [[f"plateau: {', '.join([study.signal, *same])}", *(_percent(row.plateau) for row in verdict.sparsities)]]
    rows += [[name, *map(_percent, each)] for name, each in study.baselines.items() if name != study.signal]
    rows += [[name, *(points(row.escape) for row in each)] for name, each in by_class.items() if name not in same]
    title = f"{study_name(study)}: accuracy in %, and each class's escape in points. Dense: {study.dense_accuracy:.1%}"
    return Table(title, ["", *(f"S={each:g}" for each in study.sparsities)], rows)


def _title(row: ProbeSummary) -> str:
    return f"{row.model}, {row.language}, {row.label}"


def _change(row: ProbeSummary, form: str) -> str:
    return f"{_percent(row.dense.get(form))} → {_percent(row.pruned.get(form))}"


def _share(rate: Rate | EmptyRate) -> str:
    if isinstance(rate, EmptyRate):
        return NOTHING
    return f"{100 * rate.rate:.0f} [{100 * rate.low:.0f}, {100 * rate.high:.0f}] of {rate.total}"


def _formats(probes: Sequence[ProbeSummary]) -> Table:
    rows = [
        [
            _title(row),
            *(_change(row, form) for form in ("open", "prompted", "choice")),
            points(row.delta_pr),
            _share(row.dissociation),
            NOTHING if row.guessing_dissociation is None else f"{100 * row.guessing_dissociation:.0f}",
            row.finding,
        ]
        for row in probes
    ]
    columns = ["", "open", "prompted", "choice", "Δ_PR", "Dissociation", "By guessing", "Finding"]
    return Table("Accuracy in %, dense → pruned", columns, rows)


def _recovery(probes: Sequence[ProbeSummary]) -> Table:
    rows = [
        [
            _title(row),
            *(
                NOTHING if (rank := row.first_ranks.get(key)) is None else f"{rank:g}"
                for key in ("choice_only", "dense_missed")
            ),
            _change(row, "oracle"),
            _share(row.recovered),
            *(_percent(row.pruned.get(form)) for form in ("top_beam", "majority", "example")),
        ]
        for row in probes
        if "oracle" in row.pruned
    ]
    ranks = ["Median first rank: choice only", "Missed when dense"]
    columns = ["", *ranks, "Oracle", "Oracle, choice only", "Top beam", "Majority", "One example"]
    return Table("Ranks and recovery, in %", columns, rows)
