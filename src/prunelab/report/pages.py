"""An outline as a page of HTML or Markdown."""

import base64
from collections.abc import Mapping
from pathlib import Path

from prunelab.report.outline import Outline, Table
from prunelab.report.terms import explained
from prunelab.report.text import as_markdown, printable


def html_page(title: str, outline: Outline, figures: Mapping[str, bytes], command: str) -> str:
    """The first figure and table are in view, and all else is folded."""
    import jinja2

    source = Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, finalize=_harmless).from_string(source)
    # A fold may be opened alone, so each explains its own terms, but for those of the table in view.
    folded = [each for table in outline.details for each in explained([outline.table, table], outline.lead)[1:]]
    images = [(name, base64.b64encode(data).decode()) for name, data in figures.items()]
    return template.render(
        title=title,
        outline=outline,
        tables=explained([outline.table], outline.lead),
        folded=folded,
        images=images,
        command=command,
    )


def _harmless(value: object) -> object:
    return value if hasattr(value, "__html__") else printable(value)  # a macro's output is done already


def markdown_table(table: Table) -> str:
    head, *rows = ([*map(as_markdown, row)] for row in (table.columns, *table.rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *rows))


def markdown_parts(outline: Outline) -> list[str]:
    lead = [*(f"Warning: {each}" for each in outline.warnings), outline.headline, *outline.sentences]
    tables = [
        "\n\n".join(filter(None, [f"## {as_markdown(each.title)}", markdown_table(each), as_markdown(each.help)]))
        for each in explained([outline.table, *outline.details], outline.lead)
    ]
    return [
        *map(as_markdown, lead),
        *tables[:1],
        *(f"Note: {as_markdown(note)}" for note in outline.notes),
        *tables[1:],
    ]


def markdown_page(title: str, outline: Outline, command: str) -> str:
    indented = "\n".join(f"    {line}" for line in printable(command).split("\n"))
    return "\n\n".join([f"# {as_markdown(title)}", *markdown_parts(outline), "## To repeat it", indented]) + "\n"
