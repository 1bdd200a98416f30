"""`report`: a finished run as HTML, Markdown, CSV, JSON, or its figures as PNG or PDF."""

import base64
import csv
import io
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from prunelab.errors import InputError, unknown_name
from prunelab.files import Json, staged, user_path
from prunelab.report.jobs.items import ProbeRow, csv_record, harm_tables, item_tables, read_harm, read_rows, torn_note
from prunelab.report.jobs.shrink import steps_in
from prunelab.report.outline import Outline, Table
from prunelab.report.redaction import Redaction, shared_provenance
from prunelab.report.runs import outline_of
from prunelab.report.terms import explained
from prunelab.report.text import as_markdown, printable
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.results.study import StudyResult
from prunelab.runs.folder import Run
from prunelab.specs.load import to_command

REPORT_FORMATS = {
    "html": "the report: one page with figures",
    "md": "the report as Markdown",
    "csv": "a row for each result or question",
    "json": "the result with its provenance",
    "png": "the figures",
    "pdf": "the figures, for a paper",
}


def _html_page(title: str, outline: Outline, figures: Mapping[str, bytes], command: str) -> str:
    """Return a page on which the first figure and table are in view, and all else is folded."""
    import jinja2

    source = Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, finalize=_harmless).from_string(source)
    tables = explained([outline.table], outline.prose)
    # A fold may be opened alone, so each explains its own terms, but for those of the table in view.
    folded = [fold for table in outline.details for fold in explained([outline.table, table], outline.prose)[1:]]
    images = [(name, base64.b64encode(data).decode()) for name, data in figures.items()]
    return template.render(title=title, outline=outline, tables=tables, folded=folded, images=images, command=command)


def _harmless(value: object) -> object:
    return value if hasattr(value, "__html__") else printable(value)  # A macro's output is escaped already.


def markdown_table(table: Table) -> str:
    head, *rows = ([*map(as_markdown, row)] for row in (table.columns, *table.rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *rows))


def markdown_outline(outline: Outline) -> str:
    tables = [
        "\n\n".join(filter(None, [f"## {as_markdown(table.title)}", markdown_table(table), as_markdown(table.help)]))
        for table in explained([outline.table, *outline.details], outline.prose)
    ]
    notes = [f"Note: {as_markdown(note)}" for note in outline.notes]
    return "\n\n".join([*map(as_markdown, outline.opening), *tables[:1], *notes, *tables[1:]]) + "\n"


def write_report(run: Run, out: Path | None = None, form: str | None = None, *, overwrite: bool = False) -> list[Path]:
    """Write a report, by default into the run's folder and in the format of `out`'s ending, and return its files."""
    target = user_path(out) if out else run.path
    is_folder = out is None or target.is_dir()
    ending = "" if is_folder else target.suffix[1:]
    form = (form or ending or "html").casefold().replace("markdown", "md")
    if form not in REPORT_FORMATS:
        raise InputError(unknown_name("format", form, REPORT_FORMATS))
    if is_folder:
        target /= f"report.{form}"
    elif form in ("png", "pdf") and ending.casefold() not in REPORT_FORMATS:
        target = target.with_name(f"{target.name}.{form}")
    if not (contents := _contents(run, form)):
        raise InputError("A fine-tuning run has no figures. Choose html, md, csv or json.")
    (_, first), *others = contents.items()
    files = {target: first} | {target.with_stem(f"{target.stem}-{name}"): data for name, data in others}
    write_files(files, overwrite=overwrite or not out)
    return list(files)


def write_files(files: dict[Path, bytes], *, overwrite: bool) -> None:
    if not overwrite and (taken := [path for path in files if path.exists()]):
        raise InputError(f"{taken[0]} already exists. Choose another name, or add --overwrite.")
    for path, data in files.items():
        try:
            with staged(path) as temporary:
                temporary.write_bytes(data)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from error


def _contents(run: Run, form: str) -> dict[str, bytes]:
    redacted = Redaction.of(run)
    result, spec, provenance = redacted((run.typed_result(), run.spec, shared_provenance(run)))
    if form in ("png", "pdf"):
        return _figures(result, form)
    if form == "json":
        document = {key: value for key, value in run.document().items() if key != "path"}
        return {"report": json.dumps(redacted(document) | {"provenance": provenance}, indent=1).encode()}
    items = redacted(read_rows(run))
    if form == "csv":
        return {"report": _csv(_records(spec.model, result, items))}
    outline = outline_of(result)
    facts = [[key, str(value)] for key, value in _flattened({"run": run.id} | provenance).items()]
    examples = [*harm_tables(redacted(read_harm(run))), *item_tables(items)]
    details = [*examples, *outline.details, Table("Provenance", ["", ""], facts)]
    outline = replace(outline, details=details, notes=[*outline.notes, *torn_note(run, items)])
    title = f"prunelab {spec.kind}: {run.name or Path(spec.model).name}"
    if form == "md":
        command = printable(to_command(spec)).replace("\n", "\n    ")
        page = f"# {as_markdown(title)}\n\n{markdown_outline(outline)}\n## To repeat it\n\n    {command}\n"
        return {"report": page.encode()}
    sweep_first = dict(sorted(_figures(result, "png").items(), key=lambda pair: pair[0] != "sweep"))
    return {"report": _html_page(title, outline, sweep_first, to_command(spec)).encode()}


def _figures(result: JobResult, form: str) -> dict[str, bytes]:
    from prunelab.report.figures import figures_of, rendered

    return {name: rendered(figure, form) for name, figure in figures_of(result).items()}


def _flattened(table: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _records(model: str, result: JobResult, items: list[ProbeRow]) -> list[Json]:
    match result:
        case ProbeResult():
            return list(map(csv_record, items))
        case ShrinkResult():
            return [
                {"point": number, "chosen": number == result.chosen, "steps": steps_in(candidate)}
                | _flattened(candidate.model_dump(exclude={"role", "steps", "blocks"}))
                for number, candidate in enumerate(result.frontier, 1)
            ]
        case StudyResult():
            return [cell.model_dump() for cell in (*result.cells, *result.plateau, *result.baselines, *result.controls)]
        case PruneResult():
            shared = {"method": result.method, "sparsity": result.sparsity}
            models = result.model_dump()
            return [{"model": name} | shared | _flattened(models[name]) for name in ("dense", "pruned")]
    return [{"model": model} | result.model_dump(include={"accuracy", "train_size", "test_size"})]


def _csv(records: list[Json]) -> bytes:
    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in record.items()} for record in records)
    return file.getvalue().encode("utf-8-sig")  # Without a byte-order mark, Excel misreads every other script.


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        return f"[{' '.join(map(str, value))}]"
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))  # A spreadsheet would run it.
    return printable(f"'{value}" if is_formula else value)
