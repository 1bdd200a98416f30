"""`report`: a finished run as HTML, Markdown, CSV, JSON, or its figures as PNG or PDF."""

import base64
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prunelab.errors import InputError, unknown_name
from prunelab.files import Json, staged
from prunelab.report.items import flat_item, read_items, recovered_by
from prunelab.report.tables import Table, sentences_of, tables_of
from prunelab.report.text import printable
from prunelab.runs.folder import Run
from prunelab.specs.catalogue import in_language
from prunelab.specs.load import to_command

FORMATS = ("html", "md", "csv", "json", "png", "pdf")
MAX_QUESTIONS = 300  # on a page; the CSV has them all


def finished_document(run: Run) -> Json:
    document = run.document()
    if document["status"] != "done":
        raise InputError(f"Run {run.id} is {document['status']}, so it has no result yet. Attach to it or resume it.")
    return document


def write_report(run: Run, out: Path | None = None, form: str | None = None, *, overwrite: bool = False) -> list[Path]:
    """The format follows `out`'s ending unless given. By default the files go into the run's folder."""
    is_folder = out is None or out.is_dir()
    form = (form or (out and not is_folder and out.suffix[1:]) or "html").casefold().replace("markdown", "md")
    if form not in FORMATS:
        raise InputError(unknown_name("format", form, FORMATS))
    target = (out or run.path) / f"report.{form}" if out is None or is_folder else out
    contents = _contents(run, finished_document(run), form)
    if not contents:
        raise InputError("A fine-tuning run has no figures. Choose html, md, csv or json.")
    first = next(iter(contents))
    files = {
        target if name == first else target.with_stem(f"{target.stem}-{name}"): data for name, data in contents.items()
    }
    if out and not overwrite and (taken := [path for path in files if path.exists()]):
        raise InputError(f"{taken[0]} already exists. Choose another name, or add --overwrite.")
    try:
        for path, data in files.items():
            with staged(path) as draft:
                draft.write_bytes(data)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Give another --out.") from error
    return list(files)


def _contents(run: Run, document: Json, form: str) -> dict[str, bytes]:
    if form in ("png", "pdf"):
        return _drawn(document, form)
    if form == "json":
        return {"report": json.dumps(document | {"provenance": run.provenance}, indent=1).encode()}
    if form == "csv":
        # With a byte-order mark, or Excel misreads every other script.
        return {"report": _csv(_records(run, document)).encode("utf-8-sig")}
    spec = run.spec
    page: Json = {
        "title": f"prunelab {spec.kind}: {Path(spec.model).name}",
        "sentences": sentences_of(document),
        "notes": document["notes"],
        "tables": [
            *tables_of(document),
            *_failed_questions(run),
            Table("Provenance", ["", ""], list(_flat({"run": run.id} | run.provenance))),
        ],
        "command": to_command(spec),
    }
    return {"report": (_html(page, _drawn(document, "png")) if form == "html" else _markdown(page)).encode()}


def _drawn(document: Json, form: str) -> dict[str, bytes]:
    import matplotlib

    from prunelab.report.figures import figures_of

    drawn = {}
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # journals refuse the default Type 3 fonts
        for name, figure in figures_of(document).items():
            figure.savefig(file := io.BytesIO(), format=form, dpi=160)
            drawn[name] = file.getvalue()
    return drawn


def _failed_questions(run: Run) -> list[Table]:
    failed = sorted((item for item in read_items(run) if item["fate"]), key=lambda item: item["outcome"])
    rows = [
        [
            in_language(item["language"], item["label"]),
            item["question"],
            item["answers"][0],
            item["pruned"]["open"]["text"],
            f"{item['outcome'].replace('_', ' ')}, {item['fate']}",
            ", ".join(recovered_by(item)),
        ]
        for item in failed[:MAX_QUESTIONS]
    ]
    title = f"Answers that the pruned model no longer says ({len(rows)} of {len(failed)})"
    return [Table(title, ["", "question", "gold", "it says", "outcome", "recovered by"], rows)] if rows else []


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


def _markdown(page: Json) -> str:
    def text(value: object) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#!@]|:(?=//)|(?<=www)\.)", r"\\\1", printable(value).replace("\n", " "))

    parts = [
        f"# {text(page['title'])}",
        *map(text, page["sentences"]),
        *(f"Note: {text(note)}" for note in page["notes"]),
    ]
    for table in page["tables"]:
        lines = [map(text, table.columns), ["---"] * len(table.columns), *(map(text, row) for row in table.rows)]
        parts += [f"## {text(table.title)}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    command = "\n".join(f"    {line}" for line in printable(page["command"]).split("\n"))
    return "\n\n".join([*parts, "## To repeat it", command]) + "\n"


def _records(run: Run, document: Json) -> list[Json]:
    match document["kind"]:
        case "probe":
            return [flat_item(item) for item in read_items(run)]
        case "study":
            return [cell for key in ("cells", "plateau", "baselines", "controls") for cell in document[key]]
        case "prune":
            head = {key: document[key] for key in ("method", "sparsity")}
            return [{"model": model} | head | dict(_flat(document[model])) for model in ("dense", "pruned")]
    return [{key: document[key] for key in ("model", "accuracy", "train_size", "test_size")}]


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
