"""Outlines, tables and curves as Rich renderables, for the terminal and the bench.

No cell is ever read as markup. Curves are drawn in braille dots, and colour is never their only signal.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from prunelab.report.outline import SYMBOLS, Curve, Outline, Table, marker_indices
from prunelab.report.terms import explained
from prunelab.report.text import printable

ACCENT, WARNING, ERROR = "#0087d7", "bold #d75f00", "bold #d75f5f"
COLOURS = ("#8a8a8a", ACCENT, "#d75f00", "#00af5f", "#af5fd7", "#af8700")  # legible on dark and on light
CURVE_WIDTH, CURVE_HEIGHT = 72, 9
MIN_ROWS, MIN_COLUMNS = 2, 8
DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # the bits of a braille character, by column and row
BLANK_BRAILLE = 0x2800
EIGHTHS = " ▏▎▍▌▋▊▉█"


def plain(value: object, style: str = "") -> Text:
    return Text(printable(value), style=style)


def error_text(problem: object) -> Text:
    return plain(f"✗ {problem}", ERROR)


def bar(share: float, width: int = 16) -> str:
    whole, part = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return ("█" * whole + EIGHTHS[part].strip()).ljust(width, "·")


def rich_grid(table: Table) -> RenderableType:
    """Return a table without its title and help."""
    has_header = any(table.columns)
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0), show_header=has_header)
    for column in table.columns:
        grid.add_column(plain(column), overflow="fold")
    for row in table.rows:
        grid.add_row(*map(plain, row))
    return grid


def rich_table(table: Table) -> RenderableType:
    help = [plain(table.help, "dim")] if table.help else []
    return Group(plain(table.title, "bold"), rich_grid(table), *help, Text())


def rich_opening(outline: Outline) -> RenderableType:
    warnings = [plain(f"Warning: {warning}", WARNING) for warning in outline.warnings]
    return Group(*warnings, plain(outline.headline, "bold"), *map(plain, outline.sentences), Text())


def rich_notes(notes: Sequence[str]) -> RenderableType:
    return Group(*(plain(f"Note: {note}", "italic") for note in notes))


def rich_outline(outline: Outline, *, verbose: bool = False, seen_notes: Container[str] = ()) -> RenderableType:
    details = outline.details if verbose else ()
    tables = list(map(rich_table, explained([outline.table, *details], outline.prose)))
    curves = [RichCurve(outline.sweep)] if outline.sweep else []
    notes = [note for note in outline.notes if note not in seen_notes]
    return Group(rich_opening(outline), *tables[:1], *curves, *tables[1:], rich_notes(notes))


@dataclass(frozen=True)
class RichCurve:
    curve: Curve

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield plain(self.curve.title, "bold")
        yield from plot(self.curve, min(CURVE_WIDTH, options.max_width), CURVE_HEIGHT)
        yield from (legend(self.curve), Text())


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    dots: int

    def dot_of(self, value: float) -> int:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(share * (self.dots - 1))


def legend(curve: Curve) -> Text:
    markers, entries = marker_indices(curve.series), []
    for name, points in curve.series.items():
        if name and points:
            symbol = "⠤" if name in curve.unmarked else SYMBOLS[markers[name]]
            entries.append(plain(symbol + name, _colour(markers[name])))
    return Text("  ").join(entries)


def plot(curve: Curve, width: int, height: int) -> list[Text]:
    """Return `height` lines with the axes' labels, or none if there is no room."""
    xs = sorted({x for points in curve.series.values() for x in points})
    ys = [y for points in curve.series.values() for y in points.values()]
    if not xs or (rows := height - 1) < MIN_ROWS:
        return []
    labels = _row_labels(min(ys), max(ys), rows)
    margin = max(map(len, labels.values()))
    if (columns := width - margin - 1) < MIN_COLUMNS:
        return []
    across = Axis(xs[0], xs[-1], 2 * columns)
    down = Axis(-max(ys), -min(ys), 4 * rows)
    cells = _cells(curve, across, down)
    lines = []
    for row in range(rows):
        line = Text()
        line.append(f"{labels.get(row, ''):>{margin}}{'┤' if row in labels else '│'}", "dim")
        characters = (cells.get((column, row), (" ", "")) for column in range(columns))
        for style, span in groupby(characters, key=lambda cell: cell[1]):
            line.append("".join(character for character, _ in span), style)
        lines.append(line)
    return [*lines, Text(" " * (margin + 1) + _column_labels(xs, across, columns), "dim")]


def _colour(marker: int) -> str:
    return COLOURS[1 + (marker - 1) % (len(COLOURS) - 1)] if marker else COLOURS[0]


def _row_labels(low: float, high: float, rows: int) -> dict[int, str]:
    if low == high:
        return {rows // 2: f"{low:.4g}"}
    labelled = [0, rows // 2, rows - 1] if rows >= 5 else [0, rows - 1]
    digits = next((n for n in range(4) if high - low >= 10 ** (1 - n)), 4)
    return {row: f"{high - (high - low) * row / (rows - 1):z.{digits}f}" for row in labelled}


def _column_labels(xs: Sequence[float], across: Axis, columns: int) -> str:
    line = ""
    for x in xs:
        label = f"{x:.4g}" if abs(x) < 1e4 else f"{x:.0f}"
        start = max(0, min(across.dot_of(x) // 2 - len(label) // 2, columns - len(label)))
        if not line or start > len(line) + (1 if len(xs) < 10 else 6):
            line = line.ljust(start) + label
    return line


def _cells(curve: Curve, across: Axis, down: Axis) -> dict[tuple[int, int], tuple[str, str]]:
    """Return each cell's character and style by column and row. Markers cover lines, and earlier series later ones."""
    dots: dict[tuple[int, int], int] = {}
    markers, lines, symbols = marker_indices(curve.series), {}, {}
    for name, values in reversed(list(curve.series.items())):
        marker = markers[name]
        points = [(across.dot_of(x), down.dot_of(-y)) for x, y in sorted(values.items())]
        for x, y in _line_through(points):
            cell = x // 2, y // 4
            dots[cell] = dots.get(cell, 0) | DOTS[x % 2][y % 4]
            lines[cell] = chr(BLANK_BRAILLE + dots[cell]), _colour(marker)
        for x, y in () if name in curve.unmarked else points:
            symbols[x // 2, y // 4] = SYMBOLS[marker], _colour(marker)
    return lines | symbols


def _line_through(points: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from points[:1]
    for (x, y), (next_x, next_y) in pairwise(points):
        steps = max(abs(next_x - x), abs(next_y - y))
        for step in range(1, steps + 1):
            yield round(x + (next_x - x) * step / steps), round(y + (next_y - y) * step / steps)
