"""`summary`: several studies, probes or prunes as a few tables and one figure."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from prunelab.errors import InputError, unknown_name
from prunelab.files import user_path
from prunelab.labels import removed
from prunelab.report.formats import markdown_outline, write_files
from prunelab.report.jobs.items import questions_in, read_rows, torn_note
from prunelab.report.jobs.prune import sweep_outline
from prunelab.report.jobs.study import claims_table, study_headline
from prunelab.report.outline import Outline, Table
from prunelab.report.text import MISSING, bare_percent, loss_in_words, number, points, rate_with_total
from prunelab.results.base import EmptyRate, Rate, in_points
from prunelab.results.probe import ANSWER_FORMATS, ItemRow, ProbedModel, ProbeResult
from prunelab.results.study import ClassRow, StudyResult, claims_sentence
from prunelab.results.summary import ProbeSummary, PruneSummary, StudySummary, Summary
from prunelab.runs.folder import Run
from prunelab.specs.jobs import StudySpec
from prunelab.verdicts.illusion import judge_claims

KINDS = ("study", "probe", "prune")
ENDINGS = ("json", "md", "png", "pdf")
JSON_DIGITS = 6


def summary_of(runs: Sequence[Run]) -> Summary:
    kinds = sorted({run.spec.kind for run in runs})
    if len(kinds) > 1 or kinds[0] not in KINDS:
        raise InputError(
            f"A summary takes studies, probes or prunes, all of one kind, and these runs are: {', '.join(kinds)}."
        )
    studies = []
    probes = []
    prunes = []
    notes = []
    items = dict[str, list[ItemRow]]()
    names = Counter(Path(model).name for model in {run.spec.model for run in runs})
    for run in runs:
        spec, result = run.spec, run.typed_result()
        name = Path(spec.model).name if names[Path(spec.model).name] == 1 else spec.model
        if isinstance(result, StudyResult) and isinstance(spec, StudySpec):
            studies.append(_study_summary(name, spec, result))
        elif isinstance(result, ProbeResult):
            probes += [_probe_summary(name, result.parameters, probed) for probed in result.on_questions]
            rows = read_rows(run)
            items.setdefault(name, []).extend(questions_in(rows))
            notes += torn_note(run, rows)
            if result.on_prompts:
                notes.append(f"The prompts of run {run.id} have no answers, and are left out.")
            if result.parameters is None:
                notes.append(f"Run {run.id} does not record its model's size, so the figure and claims leave it out.")
        else:
            prunes.append(PruneSummary(**result.model_dump(), model=name))
    if len({(row.model, row.language, row.label) for row in probes}) < len(probes):
        raise InputError("Two of these runs probe the same pruned model in one language. `compare` sets them apart.")
    return Summary(studies=studies, probes=probes, prunes=prunes, claims=judge_claims(probes, items), notes=notes)


def _study_summary(name: str, spec: StudySpec, result: StudyResult) -> StudySummary:
    if mechanism := result.mechanism:
        masks = [mask for mask in mechanism.masks if mask.feature == "plateau"]
        mechanism = mechanism.model_copy(update={"masks": masks})
    return StudySummary(
        **result.model_dump(include=StudySummary.model_fields.keys() - {"baselines", "mechanism"}),
        model=name,
        signal=spec.signal,
        seeds=spec.seeds,
        baselines=result.baseline_accuracies,
        mechanism=mechanism,
    )


def _probe_summary(name: str, parameters: int | None, probed: ProbedModel) -> ProbeSummary:
    def accuracies(model: str) -> dict[str, float]:
        rates = {form: rate for form, rate in getattr(probed, model).rates.items() if form in ANSWER_FORMATS}
        rates |= getattr(probed.recovery, model, {})
        return {form: rate.rate for form, rate in rates.items() if isinstance(rate, Rate)}

    recovery = probed.recovery
    drops = {form: drop for form, drop in probed.drops.items() if form in ANSWER_FORMATS}
    return ProbeSummary(
        **probed.model_dump(include={"label", "method", "items", "delta_pr", "guessing_dissociation", "finding"}),
        model=name,
        blind=probed.blind,
        parameters=parameters,
        language=probed.data_name,
        dense=accuracies("dense"),
        pruned=accuracies("pruned"),
        drops=drops | ({"oracle": recovery.oracle_drop} if recovery and recovery.oracle_drop else {}),
        dissociation=probed.rates["choice_only"],
        first_ranks={outcome: ranks.pruned.first_rank for outcome, ranks in probed.ranks.items()},
        recovered=recovery.choice_only["oracle"] if recovery else EmptyRate(),
    )


def write_summary(summary: Summary, out: Path, *, overwrite: bool = False) -> None:
    """Write a summary in the format of `out`'s ending."""
    out = user_path(out)
    if (form := out.suffix[1:].casefold()) not in ENDINGS:
        raise InputError(unknown_name("ending", form, ENDINGS))
    if form == "json":
        rounded = json.loads(summary.model_dump_json(), parse_float=lambda text: round(float(text), JSON_DIGITS))
        data = (json.dumps(rounded, ensure_ascii=False) + "\n").encode()
    elif form == "md":
        data = markdown_outline(summary_outline(summary)).encode()
    else:
        from prunelab.report.figures import rendered, summary_figure

        data = rendered(summary_figure(summary), form)
    write_files({out: data}, overwrite=overwrite)


def summary_outline(summary: Summary) -> Outline:
    if summary.prunes:
        return sweep_outline(summary.prunes)
    first, *others = summary_tables(summary) or [Table("", [], [])]
    claims = summary.studies[0].verdict.claims if len(summary.studies) == 1 else summary.claims
    sentences = [claims_sentence(claims)] if claims else []
    return Outline(_headline(summary), first, sentences=sentences, details=others, notes=summary.notes)


def _headline(summary: Summary) -> str:
    studies, probes = summary.studies, summary.probes
    if len(studies) == 1:
        return study_headline(studies[0], studies[0].signal)
    if studies:
        plateaus, escapes, leads = (
            sum(_finding(study)[column] not in ("none", MISSING) for study in studies) for column in (2, 3, 4)
        )
        return (
            f"{plateaus} of {len(studies)} studies have a plateau. A search escapes it in {escapes}, "
            f"and a feature class beats random features in {leads}."
        )
    if not probes:
        return "These runs hold no questions with answers."
    worst = max(probes, key=lambda row: row.drops["open"].mean)
    illusions = sum(row.finding == "illusion" for row in probes)
    return (
        f"In {illusions} of {len(probes)} results, multiple choice hides answers that are no longer generated. "
        f"In open generation, the worst has {loss_in_words(worst.drops['open'])}: {worst.title}."
    )


def summary_tables(summary: Summary) -> list[Table]:
    studies, probes = summary.studies, summary.probes
    tables = [_findings(studies)] if len(studies) > 1 else [claims_table(study.verdict.claims) for study in studies]
    tables += [*map(_accuracies, studies), _formats(probes), claims_table(summary.claims), _recovery(probes)]
    return [table for table in tables if table.rows]


def _findings(studies: Sequence[StudySummary]) -> Table:
    findings = ["Plateau, at % removed", "Escaped by", "Noise is beaten by", "Too few units for"]
    return Table("Each selection problem", ["Problem", "Units a layer", *findings], list(map(_finding, studies)))


def _finding(study: StudySummary) -> list[str]:
    """Return a study's row, from the sparsities where its plateau is clear of chance and of the original model."""
    verdict = study.verdict
    low = min(study.widths)
    high = max(study.widths)
    informative = verdict.informative_sparsities

    def features(holds: Callable[[ClassRow], object]) -> str:
        names = dict.fromkeys(row.feature for row in verdict.classes if row.sparsity in informative and holds(row))
        return ", ".join(names) or ("none" if informative else MISSING)

    return [
        study.title,
        str(low) if low == high else f"{low} to {high}",
        ", ".join(f"{100 * sparsity:.3g}" for sparsity in informative) or "none",
        features(lambda row: row.finding == "escapes"),
        features(lambda row: row.over_noise and row.over_noise.low > 0),
        ", ".join(dict.fromkeys(row.feature for row in verdict.classes if row.too_few_units)) or MISSING,
    ]


def _accuracies(study: StudySummary) -> Table:
    features = study.verdict.by_feature
    plateau = [row.plateau for row in study.verdict.sparsities]
    # Classes that keep the plateau's own units would be rows of zeros.
    same = [name for name, rows in features.items() if not any(row.escape.low or row.escape.high for row in rows)]
    rows = [[f"plateau: {', '.join([study.signal, *same])}", *map(bare_percent, plateau)]]
    rows += [[name, *map(bare_percent, shares)] for name, shares in study.baselines.items() if name != study.signal]
    rows += [[name, *(points(row.escape) for row in features[name])] for name in features if name not in same]
    title = f"{study.title}: accuracy in %, and each class's escape in points. Original: {study.dense_accuracy:.1%}"
    return Table(title, ["", *map(removed, study.sparsities)], rows)


def _before_and_after(probe: ProbeSummary, form: str) -> str:
    return f"{bare_percent(probe.dense.get(form))} → {bare_percent(probe.pruned.get(form))}"


def _formats(probes: Sequence[ProbeSummary]) -> Table:
    rows = [
        [
            row.title,
            *(_before_and_after(row, form) for form in ("open", "choice")),
            in_points(row.delta_pr, "") if row.delta_pr else MISSING,
            rate_with_total(row.dissociation),
            MISSING if (share := row.guessing_dissociation) is None else f"{100 * share:.0f} {row.blind.guessing}",
            row.finding,
        ]
        for row in probes
    ]
    columns = ["", "Open generation", "Multiple choice", "Hidden loss", "Multiple choice only", "Baseline", "Finding"]
    return Table("Right answers in %, original → pruned", columns, rows)


def _recovery(probes: Sequence[ProbeSummary]) -> Table:
    rows = [
        [
            row.title,
            *(number(row.first_ranks.get(outcome), "g") for outcome in ("choice_only", "dense_missed")),
            _before_and_after(row, "oracle"),
            rate_with_total(row.recovered),
            *(bare_percent(row.pruned.get(form)) for form in ("top_beam", "majority", "example")),
        ]
        for row in probes
        if "oracle" in row.pruned
    ]
    ranks = ["Median rank: multiple choice only", "Missed by the original"]
    columns = ["", *ranks, "Oracle", "Oracle: multiple choice only", "Top beam", "Majority", "One example"]
    return Table("Ranks and recovery, in %", columns, rows)
