"""An outline as a page of HTML or Markdown."""

import base64
from collections.abc import Mapping
from pathlib import Path

from prunelab.report.outline import Outline, Table
from prunelab.report.terms import explained
from prunelab.report.text import as_markdown, printable


def html_page(title: str, outline: Outline, figures: Mapping[str, bytes], command: str) -> str:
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


def markdown_page(title: str, outline: Outline, command: str) -> str:
    indented = "\n".join(f"    {line}" for line in printable(command).split("\n"))
    return f"# {as_markdown(title)}\n\n{markdown_outline(outline)}\n## To repeat it\n\n{indented}\n"
