"""`report`: a finished run as HTML, Markdown, CSV, JSON, or its figures as PNG or PDF."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from prunelab.errors import InputError, unknown_name
from prunelab.files import staged, user_path
from prunelab.report.jobs.dispatch import outline_of
from prunelab.report.jobs.harm import harm_tables, read_harm
from prunelab.report.jobs.items import questions_in, read_rows, recovered_by, torn_note, worst_prompts
from prunelab.report.jobs.probe import OUTCOME_NAMES
from prunelab.report.outline import Table
from prunelab.report.pages import html_page, markdown_page
from prunelab.report.redaction import Redaction, shared_provenance
from prunelab.report.spreadsheet import flat_pairs, spreadsheet
from prunelab.report.text import NOTHING
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ItemRow, PromptRow
from prunelab.runs.folder import Run
from prunelab.specs.load import to_command

FORMATS = ("html", "md", "csv", "json", "png", "pdf")
MAX_QUESTIONS = 300  # on a page; the CSV has them all
WORST_PROMPTS = 10  # of each model
PROMPT_CHARACTERS = 600


def write_report(run: Run, out: Path | None = None, form: str | None = None, *, overwrite: bool = False) -> list[Path]:
    """The format follows `out`'s ending unless given. By default the files go into the run's folder."""
    out = out and user_path(out)
    is_folder = out is None or out.is_dir()
    form = (form or (out and not is_folder and out.suffix[1:]) or "html").casefold().replace("markdown", "md")
    if form not in FORMATS:
        raise InputError(unknown_name("format", form, FORMATS))
    target = (out or run.path) / f"report.{form}" if out is None or is_folder else out
    if form in ("png", "pdf") and target.suffix[1:].casefold() not in FORMATS:
        target = target.with_name(f"{target.name}.{form}")
    contents = _contents(run, run.typed_result(), form)
    if not contents:
        raise InputError("A fine-tuning run has no figures. Choose html, md, csv or json.")
    first = next(iter(contents))
    files = {
        target if name == first else target.with_stem(f"{target.stem}-{name}"): data for name, data in contents.items()
    }
    write_files(files, overwrite=overwrite or not out)
    return list(files)


def write_files(files: dict[Path, bytes], *, overwrite: bool) -> None:
    if not overwrite and (taken := [path for path in files if path.exists()]):
        raise InputError(f"{taken[0]} already exists. Choose another name, or add --overwrite.")
    for path, data in files.items():
        try:
            with staged(path) as draft:
                draft.write_bytes(data)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from error


def _contents(run: Run, result: JobResult, form: str) -> dict[str, bytes]:
    redacted = Redaction.of(run)
    spec, result, provenance = redacted((run.spec, result, shared_provenance(run)))
    if form in ("png", "pdf"):
        return _drawn(result, form)
    if form == "json":
        document = {key: value for key, value in run.document().items() if key != "path"}
        return {"report": json.dumps(redacted(document) | {"provenance": provenance}, indent=1).encode()}
    items = redacted(read_rows(run))
    if form == "csv":
        return {"report": spreadsheet(spec.model, result, items)}
    outline = outline_of(result)
    details = [
        *harm_tables(redacted(read_harm(run))),
        *_failed_questions(questions_in(items)),
        *_worst_prompts(worst_prompts(items)),
        *outline.details,
        Table("Provenance", ["", ""], [list(map(str, each)) for each in flat_pairs({"run": run.id} | provenance)]),
    ]
    outline = replace(outline, details=details, notes=[*outline.notes, *torn_note(run, items)])
    title = f"prunelab {spec.kind}: {run.name or Path(spec.model).name}"
    if form == "md":
        return {"report": markdown_page(title, outline, to_command(spec)).encode()}
    figures = dict(sorted(_drawn(result, "png").items(), key=lambda pair: pair[0] != "sweep"))
    return {"report": html_page(title, outline, figures, to_command(spec)).encode()}


def _drawn(result: JobResult, form: str) -> dict[str, bytes]:
    from prunelab.report.figures import drawn, figures_of

    return {name: drawn(figure, form) for name, figure in figures_of(result).items()}


def _failed_questions(items: list[ItemRow]) -> list[Table]:
    failed = sorted(
        (item for item in items if item.dense.open.right and not item.pruned.open.right), key=lambda item: item.outcome
    )
    rows = [
        [
            item.title,
            item.question,
            item.answers[0],
            item.pruned.open.text,
            ", ".join(filter(None, [OUTCOME_NAMES[item.outcome], item.fate])),
            ", ".join(recovered_by(item)),
        ]
        for item in failed[:MAX_QUESTIONS]
    ]
    title = f"Answers that it no longer says ({len(rows)} of {len(failed)})"
    return [Table(title, ["", "question", "right answer", "it says", "outcome", "recovered by"], rows)] if rows else []


def _worst_prompts(rows: list[PromptRow]) -> Iterator[Table]:
    for label in sorted({row.label for row in rows}):
        own = [
            row for row in rows if row.label == label and (row.departs is not None or (row.along and row.along.mean_kl))
        ]
        cells = [
            [
                (prompt := row.messages[-1]["content"])[:PROMPT_CHARACTERS] + "…" * (len(prompt) > PROMPT_CHARACTERS),
                row.dense.text,
                row.pruned.text,
                f"{row.along.mean_kl:.3g}" if row.along else NOTHING,
            ]
            for row in own[:WORST_PROMPTS]
        ]
        if cells:
            title = f"{label}: the {len(cells)} prompts where it strays most"
            yield Table(title, ["prompt", "the original replies", "it now replies", "KL"], cells, has_prose=True)
