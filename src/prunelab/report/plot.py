"""A curve as lines of text, in braille dots, for the terminal and the bench. Colour is never its only signal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from rich.text import Text

from prunelab.report.markers import SYMBOLS, places_of
from prunelab.report.outline import Curve
from prunelab.report.text import printable

COLOURS = ("#8a8a8a", "#0087d7", "#d75f00", "#00af5f", "#af5fd7", "#af8700")  # legible on dark and on light
DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # of a braille character, by column and row
BLANK_BRAILLE = 0x2800
LEAST_ROWS, LEAST_COLUMNS = 2, 8
Cell = tuple[str, str]  # a character and its style


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    dots: int

    def place(self, value: float) -> int:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(share * (self.dots - 1))


def legend(curve: Curve) -> Text:
    places = places_of(each.name for each in curve.series)
    entries = [
        Text(
            printable(f"{SYMBOLS[places[each.name]] if each.is_marked else '⠤'}{each.name}"), _colour(places[each.name])
        )
        for each in curve.series
        if each.name and each.points
    ]
    return Text("  ").join(entries)


def plot(curve: Curve, width: int, height: int) -> list[Text]:
    """`height` lines with the axes' labels, or none if there is no room."""
    xs, ys = ([pair[side] for each in curve.series for pair in each.points.items()] for side in (0, 1))
    if not xs or (rows := height - 1) < LEAST_ROWS:
        return []
    labels = _row_labels(min(ys), max(ys), rows)
    if (columns := width - (margin := max(map(len, labels.values()))) - 1) < LEAST_COLUMNS:
        return []
    across, down = Axis(min(xs), max(xs), 2 * columns), Axis(-max(ys), -min(ys), 4 * rows)
    cells = _cells(curve, across, down)
    lines = []
    for row in range(rows):
        runs = groupby((cells.get((column, row), (" ", "")) for column in range(columns)), key=lambda cell: cell[1])
        axis = f"{labels.get(row, ''):>{margin}}{'┤' if row in labels else '│'}"
        lines.append(Text.assemble((axis, "dim"), *(("".join(c for c, _ in run), style) for style, run in runs)))
    return [*lines, Text(" " * (margin + 1) + _column_labels(sorted(set(xs)), across, columns), "dim")]


def _colour(place: int) -> str:
    return COLOURS[1 + (place - 1) % (len(COLOURS) - 1)] if place else COLOURS[0]


def _row_labels(low: float, high: float, rows: int) -> dict[int, str]:
    if low == high:
        return {rows // 2: f"{low:.4g}"}
    labelled = [0, rows - 1, *[rows // 2] * (rows >= 5)]
    values = {row: high - (high - low) * row / (rows - 1) for row in labelled}
    digits = next((n for n in range(4) if high - low >= 10 ** (1 - n)), 4)
    return {row: f"{round(value, digits) + 0:.{digits}f}" for row, value in values.items()}


def _column_labels(xs: Sequence[float], across: Axis, columns: int) -> str:
    line = ""
    for x in xs:
        label = f"{x:.4g}" if abs(x) < 1e4 else f"{x:.0f}"
        start = max(0, min(across.place(x) // 2 - len(label) // 2, columns - len(label)))
        if not line or start > len(line) + (1 if len(xs) < 10 else 6):
            line = line.ljust(start) + label
    return line


def _cells(curve: Curve, across: Axis, down: Axis) -> dict[tuple[int, int], Cell]:
    """By column and row. Markers lie over all lines, and an earlier series' over a later one's."""
    places, dots, cells, markers = places_of(each.name for each in curve.series), dict[tuple[int, int], int](), {}, {}
    for series in reversed(curve.series):
        place = places[series.name]
        points = [(across.place(x), down.place(-y)) for x, y in sorted(series.points.items())]
        for x, y in _joined(points):
            key = x // 2, y // 4
            dots[key] = dots.get(key, 0) | DOTS[x % 2][y % 4]
            cells[key] = chr(BLANK_BRAILLE + dots[key]), _colour(place)
        for x, y in points if series.is_marked else ():
            markers[x // 2, y // 4] = SYMBOLS[place], _colour(place)
    return cells | markers


def _joined(points: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from points[:1]
    for (x, y), (next_x, next_y) in pairwise(points):
        steps = max(abs(next_x - x), abs(next_y - y))
        for step in range(1, steps + 1):
            yield round(x + (next_x - x) * step / steps), round(y + (next_y - y) * step / steps)
