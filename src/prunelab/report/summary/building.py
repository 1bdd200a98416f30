"""`summary`: several studies, probes or prunes as a few tables and one figure."""

import json
from collections.abc import Sequence
from pathlib import Path

from prunelab.errors import InputError, unknown_name
from prunelab.files import user_path
from prunelab.report.formats import write_files
from prunelab.report.jobs.items import questions_in, read_rows, torn_note
from prunelab.report.pages import markdown_parts
from prunelab.report.summary.tables import summary_outline
from prunelab.results.base import EmptyRate, Rate
from prunelab.results.probe import FORMATS, ItemRow, ProbedModel, ProbeResult
from prunelab.results.study import StudyResult
from prunelab.results.summary import ProbeSummary, PruneSummary, StudySummary, Summary
from prunelab.runs.folder import Run
from prunelab.specs.jobs import StudySpec
from prunelab.verdicts.illusion_claims import judge_claims

KINDS = ("study", "probe", "prune")
ENDINGS = ("json", "md", "png", "pdf")
DIGITS = 6


def summary_of(runs: Sequence[Run]) -> Summary:
    kinds = sorted({run.spec.kind for run in runs})
    if len(kinds) > 1 or kinds[0] not in KINDS:
        raise InputError(
            f"A summary takes studies, probes or prunes, all of one kind, and these runs are: {', '.join(kinds)}."
        )
    if kinds == ["prune"]:
        named = zip(runs, _names(runs), strict=True)
        return Summary(prunes=[PruneSummary(**run.typed_result().model_dump(), model=name) for run, name in named])
    studies, probes, notes, items = [], list[ProbeSummary](), [], dict[str, list[ItemRow]]()
    for run, name in zip(runs, _names(runs), strict=True):
        if isinstance(result := run.typed_result(), StudyResult):
            assert isinstance(run.spec, StudySpec)
            studies.append(_of_study(name, run.spec, result))
            continue
        assert isinstance(result, ProbeResult)
        probes += [_of_probe(name, result.parameters, each) for each in result.on_questions]
        items.setdefault(name, []).extend(questions_in(rows := read_rows(run)))
        notes += torn_note(run, rows)
        if result.on_prompts:
            notes.append(f"The prompts of run {run.id} have no answers, and are left out.")
        if result.parameters is None:
            notes.append(f"Run {run.id} does not record its model's size, so the figure and the claims leave it out.")
    if len({(row.model, row.language, row.label) for row in probes}) < len(probes):
        raise InputError("Two of these runs probe the same pruned model in one language. `compare` sets them apart.")
    return Summary(studies=studies, probes=probes, claims=judge_claims(probes, items), notes=notes)


def _names(runs: Sequence[Run]) -> list[str]:
    """Each model's own, or as it was given where two models share one."""
    given = [run.spec.model for run in runs]
    return [
        Path(each).name if sum(Path(each).name == Path(other).name for other in set(given)) == 1 else each
        for each in given
    ]


def _of_study(name: str, spec: StudySpec, result: StudyResult) -> StudySummary:
    mechanism = result.mechanism
    if mechanism:
        mechanism = mechanism.model_copy(update={"masks": [m for m in mechanism.masks if m.feature == "plateau"]})
    return StudySummary(
        **result.model_dump(include=StudySummary.model_fields.keys() - {"baselines", "mechanism"}),
        model=name,
        signal=spec.signal,
        seeds=spec.seeds,
        baselines=result.baseline_accuracies,
        mechanism=mechanism,
    )


def _of_probe(name: str, parameters: int | None, probed: ProbedModel) -> ProbeSummary:
    def accuracies(side: str) -> dict[str, float]:
        rates = {form: each for form, each in getattr(probed, side).rates.items() if form in FORMATS}
        rates |= getattr(probed.recovery, side, {})
        return {form: each.rate for form, each in rates.items() if isinstance(each, Rate)}

    recovery = probed.recovery
    drops = {form: each for form, each in probed.drops.items() if form in FORMATS}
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
        first_ranks={group: each.pruned.first_rank for group, each in probed.ranks.items()},
        recovered=recovery.choice_only["oracle"] if recovery else EmptyRate(),
    )


def write_summary(summary: Summary, out: Path, *, overwrite: bool = False) -> None:
    """In the format of `out`'s ending."""
    out = user_path(out)
    if (form := out.suffix[1:].casefold()) not in ENDINGS:
        raise InputError(unknown_name("ending", form, ENDINGS))
    if form == "json":
        rounded = json.loads(summary.model_dump_json(), parse_float=lambda text: round(float(text), DIGITS))
        data = (json.dumps(rounded, ensure_ascii=False) + "\n").encode()
    elif form == "md":
        data = ("\n\n".join(markdown_parts(summary_outline(summary))) + "\n").encode()
    else:
        from prunelab.report.figures import drawn
        from prunelab.report.summary.figures import summary_figure

        data = drawn(summary_figure(summary), form)
    write_files({out: data}, overwrite=overwrite)
