"""`report`: a finished run as HTML, Markdown, CSV, JSON, or its figures as PNG or PDF."""

import base64
import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prunelab.errors import InputError, unknown_name
from prunelab.files import Json, staged
from prunelab.report.items import Row, flat_item, questions_in, read_rows, recovered_by, torn_note, worst_prompts
from prunelab.report.shrink import steps_in
from prunelab.report.table import Table
from prunelab.report.tables import sentences_of, tables_of
from prunelab.report.text import NOTHING, as_markdown, printable
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ItemRow, ProbeResult, PromptRow
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult
from prunelab.runs.folder import Run
from prunelab.specs.load import to_command

FORMATS = ("html", "md", "csv", "json", "png", "pdf")
MAX_QUESTIONS = 300  # on a page; the CSV has them all
WORST_PROMPTS = 10  # of each model
PROMPT_CHARACTERS = 600


def write_report(run: Run, out: Path | None = None, form: str | None = None, *, overwrite: bool = False) -> list[Path]:
    """The format follows `out`'s ending unless given. By default the files go into the run's folder."""
    is_folder = out is None or out.is_dir()
    form = (form or (out and not is_folder and out.suffix[1:]) or "html").casefold().replace("markdown", "md")
    if form not in FORMATS:
        raise InputError(unknown_name("format", form, FORMATS))
    target = (out or run.path) / f"report.{form}" if out is None or is_folder else out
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
    if form in ("png", "pdf"):
        return _drawn(result, form)
    if form == "json":
        return {"report": json.dumps(run.document() | {"provenance": run.provenance}, indent=1).encode()}
    items = read_rows(run)
    if form == "csv":
        # With a byte-order mark, or Excel misreads every other script.
        return {"report": _csv(_records(run, result, items)).encode("utf-8-sig")}
    spec, is_shrink = run.spec, isinstance(result, ShrinkResult)
    page: Json = {
        "title": f"prunelab {spec.kind}: {Path(spec.model).name}",
        "sentences": sentences_of(result),
        "notes_last": is_shrink,
        "notes": result.notes + torn_note(run, items),
        "tables": [
            *tables_of(result),
            *_failed_questions(questions_in(items)),
            *_worst_prompts(worst_prompts(items)),
            Table("Provenance", ["", ""], list(_flat({"run": run.id} | run.provenance))),
        ],
        "command": to_command(spec),
    }
    return {"report": (_html(page, _drawn(result, "png")) if form == "html" else _markdown(page)).encode()}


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
            ", ".join(filter(None, [item.outcome.replace("_", " "), item.fate])),
            ", ".join(recovered_by(item)),
        ]
        for item in failed[:MAX_QUESTIONS]
    ]
    title = f"Answers that the pruned model no longer says ({len(rows)} of {len(failed)})"
    return [Table(title, ["", "question", "gold", "it says", "outcome", "recovered by"], rows)] if rows else []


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
            yield Table(title, ["prompt", "dense replies", "pruned replies", "KL"], cells, has_prose=True)


def _flat(value: Any, name: str = "") -> Iterator[list[Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(inner, f"{name}.{key}" if name else key)
    else:
        yield [name, value]


def _html(page: Json, images: dict[str, bytes]) -> str:
    import jinja2

    source = Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, finalize=printable).from_string(source)
    return template.render(page, images={name: base64.b64encode(data).decode() for name, data in images.items()})


def markdown_table(table: Table) -> str:
    head, *rows = ([*map(as_markdown, row)] for row in (table.columns, *table.rows))
    lines = (f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *rows))
    return f"## {as_markdown(table.title)}\n\n" + "\n".join(lines)


def _markdown(page: Json) -> str:
    text = as_markdown
    notes = [f"Note: {text(note)}" for note in page["notes"]]
    parts = [f"# {text(page['title'])}", *map(text, page["sentences"]), *notes * (not page["notes_last"])]
    parts += map(markdown_table, page["tables"])
    command = "\n".join(f"    {line}" for line in printable(page["command"]).split("\n"))
    return "\n\n".join([*parts, *notes * page["notes_last"], "## To repeat it", command]) + "\n"


def _records(run: Run, result: JobResult, items: list[Row]) -> list[Json]:
    match result:
        case ProbeResult():
            return list(map(flat_item, items))
        case ShrinkResult():
            return [
                {"point": place, "chosen": place == result.chosen, "steps": steps_in(point)}
                | dict(_flat(point.model_dump(exclude={"role", "steps", "blocks"})))
                for place, point in enumerate(result.frontier, 1)
            ]
        case StudyResult():
            return [cell.model_dump() for cell in (*result.cells, *result.plateau, *result.baselines, *result.controls)]
        case PruneResult():
            head, sides = (
                {"method": result.method, "sparsity": result.sparsity},
                {"dense": result.dense, "pruned": result.pruned},
            )
            return [{"model": model} | head | dict(_flat(side.model_dump())) for model, side in sides.items()]
    return [{"model": run.spec.model} | result.model_dump(include={"accuracy", "train_size", "test_size"})]


def _csv(records: list[Json]) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return " ".join(map(str, value)).join("[]") if isinstance(value, list) else value
        # A spreadsheet would run these as a formula.
        return ("'" if value.lstrip()[:1] in tuple("=+-@") else "") + printable(value)

    writer = csv.DictWriter(file := io.StringIO(), list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in record.items()} for record in records)
    return file.getvalue()
