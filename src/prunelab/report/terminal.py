"""Tables and sentences as Rich renderables. No cell is ever read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from prunelab.report.shrink import how_to_load
from prunelab.report.table import Table
from prunelab.report.tables import sentences_of, tables_of
from prunelab.report.text import printable
from prunelab.results.jobs import JobResult
from prunelab.results.shrink import ShrinkResult


def plain(value: object, style: str = "") -> Text:
    return Text(printable(value), style=style)


def rich_table(table: Table, *, titled: bool = True) -> RenderableType:
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for column in table.columns:
        grid.add_column(plain(column), overflow="fold")
    for row in table.rows:
        grid.add_row(*map(plain, row))
    return Group(plain(table.title, "bold"), grid, Text()) if titled else grid


def rich_page(tables: Sequence[Table], sentences: Sequence[str] = (), notes: Sequence[str] = ()) -> RenderableType:
    return Group(
        *map(rich_table, tables), *(plain(f"Note: {note}", "italic") for note in notes), *map(plain, sentences)
    )


def rich_result(result: JobResult) -> RenderableType:
    tables = [table for table in tables_of(result) if not table.is_detail]
    if not isinstance(result, ShrinkResult):
        return rich_page(tables, sentences_of(result), result.notes)
    headline, *rest = sentences_of(result)
    notes = [note for note in result.notes if note not in result.warnings]
    page = rich_page(tables, [*result.summaries, *how_to_load(result)], notes)
    return Group(Text(), plain(headline, "bold"), *map(plain, rest), Text(), page)
