"""A summary in words and tables."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from prunelab.labels import in_language, removed
from prunelab.report.jobs.study import claims_table, study_headline
from prunelab.report.jobs.sweep import sweep_outline
from prunelab.report.outline import Outline, Table
from prunelab.report.text import NOTHING, counted, lost, number, points
from prunelab.results.base import in_points
from prunelab.results.study import ClassRow, claims_sentence
from prunelab.results.summary import ProbeSummary, StudySummary, Summary
from prunelab.specs.studies import units_of


def summary_outline(summary: Summary) -> Outline:
    if summary.prunes:
        outline = sweep_outline(summary.prunes)
        return replace(outline, notes=[*outline.notes, *summary.notes])
    first, *others = summary_tables(summary) or [Table("", [], [])]
    claims = summary.studies[0].verdict.claims if len(summary.studies) == 1 else summary.claims
    sentences = [claims_sentence(claims)] if claims else []
    return Outline(_headline(summary), first, sentences=sentences, details=others, notes=summary.notes)


def _headline(summary: Summary) -> str:
    studies, probes = summary.studies, summary.probes
    if len(studies) == 1:
        (study,) = studies
        return study_headline(study.verdict, study.dense_accuracy, study.signal, units_of(study.structure))
    if studies:
        plateaus, escapes, leads = (
            sum(_finding(each)[column] not in ("none", NOTHING) for each in studies) for column in (2, 3, 4)
        )
        return (
            f"{plateaus} of {len(studies)} studies have a plateau. A search escapes it in {escapes}, "
            f"and a feature class beats random features in {leads}."
        )
    if not probes:
        return "These runs hold no questions with answers."
    worst, findings = max(probes, key=lambda row: row.drops["open"].mean), Counter(row.finding for row in probes)
    return (
        f"In {findings['illusion']} of {len(probes)} results, the model still picks answers that it no longer says. "
        f"In saying, the worst has {lost(worst.drops['open'])}: {_title(worst)}."
    )


def summary_tables(summary: Summary) -> list[Table]:
    studies, probes = summary.studies, summary.probes
    tables = [_findings(studies)] if len(studies) > 1 else [claims_table(each.verdict.claims) for each in studies]
    tables += [*map(_accuracies, studies), _formats(probes), claims_table(summary.claims), _recovery(probes)]
    return [table for table in tables if table.rows]


def study_name(study: StudySummary) -> str:
    # What follows the dot in a timm name tells only how it was trained.
    return f"{study.structure} of {study.model.partition('.')[0] if '_' in study.model else study.model}"


def _percent(share: float | None) -> str:
    return number(None if share is None else 100 * share, 1)


def _findings(studies: Sequence[StudySummary]) -> Table:
    columns = [
        "Problem",
        "Units a layer",
        "Plateau, at % removed",
        "Escaped by",
        "Noise is beaten by",
        "Too few units for",
    ]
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
        ", ".join(f"{100 * each:.3g}" for each in grid) or "none",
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
    title = (
        f"{study_name(study)}: accuracy in %, and each class's escape in points. Original: {study.dense_accuracy:.1%}"
    )
    return Table(title, ["", *map(removed, study.sparsities)], rows)


def _title(row: ProbeSummary) -> str:
    return f"{row.model}, {in_language(row.language, row.label)}"


def _change(row: ProbeSummary, form: str) -> str:
    return f"{_percent(row.dense.get(form))} → {_percent(row.pruned.get(form))}"


def _formats(probes: Sequence[ProbeSummary]) -> Table:
    rows = [
        [
            _title(row),
            *(_change(row, form) for form in ("open", "choice")),
            in_points(row.delta_pr, "") if row.delta_pr else NOTHING,
            counted(row.dissociation),
            NOTHING
            if row.guessing_dissociation is None
            else f"{100 * row.guessing_dissociation:.0f} {row.blind.guessing}",
            row.finding,
        ]
        for row in probes
    ]
    columns = ["", "Says", "Picks", "Loss that picking hides", "Picked, not said", "Baseline", "Finding"]
    return Table("Right answers in %, original → pruned", columns, rows)


def _recovery(probes: Sequence[ProbeSummary]) -> Table:
    rows = [
        [
            _title(row),
            *(
                NOTHING if (rank := row.first_ranks.get(key)) is None else f"{rank:g}"
                for key in ("choice_only", "dense_missed")
            ),
            _change(row, "oracle"),
            counted(row.recovered),
            *(_percent(row.pruned.get(form)) for form in ("top_beam", "majority", "example")),
        ]
        for row in probes
        if "oracle" in row.pruned
    ]
    ranks = ["Median rank: picked, not said", "Missed by the original"]
    columns = ["", *ranks, "Oracle", "Oracle: picked, not said", "Top beam", "Majority", "One example"]
    return Table("Ranks and recovery, in %", columns, rows)
