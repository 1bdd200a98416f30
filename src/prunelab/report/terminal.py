"""Outlines and tables as Rich renderables. No cell is ever read as markup."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from prunelab.report.outline import Curve, Outline, Table
from prunelab.report.plot import legend, plot
from prunelab.report.terms import explained
from prunelab.report.text import printable

WARNING = "bold #d75f00"
CURVE_WIDTH, CURVE_HEIGHT = 72, 9


def plain(value: object, style: str = "") -> Text:
    return Text(printable(value), style=style)


def rich_grid(table: Table) -> RenderableType:
    """Without its title and help."""
    has_header = any(table.columns)
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0), show_header=has_header)
    for column in table.columns:
        grid.add_column(plain(column), overflow="fold")
    for row in table.rows:
        grid.add_row(*map(plain, row))
    return grid


def rich_table(table: Table) -> RenderableType:
    return Group(plain(table.title, "bold"), rich_grid(table), *[plain(table.help, "dim")] * bool(table.help), Text())


@dataclass(frozen=True)
class RichCurve:
    curve: Curve

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield plain(self.curve.title, "bold")
        yield from plot(self.curve, min(CURVE_WIDTH, options.max_width), CURVE_HEIGHT)
        yield from (legend(self.curve), Text())


def rich_lead(outline: Outline) -> RenderableType:
    warnings = [plain(f"Warning: {each}", WARNING) for each in outline.warnings]
    return Group(*warnings, plain(outline.headline, "bold"), *map(plain, outline.sentences))


def rich_notes(notes: Sequence[str]) -> RenderableType:
    return Group(*(plain(f"Note: {note}", "italic") for note in notes))


def rich_outline(outline: Outline, *, verbose: bool = False, told: Container[str] = ()) -> RenderableType:
    """`told` are the notes that the reader has just seen."""
    tables = list(map(rich_table, explained([outline.table, *(outline.details if verbose else ())], outline.lead)))
    curves = [RichCurve(outline.sweep)] if outline.sweep else []
    notes = [note for note in outline.notes if note not in told]
    return Group(rich_lead(outline), Text(), *tables[:1], *curves, *tables[1:], rich_notes(notes))
