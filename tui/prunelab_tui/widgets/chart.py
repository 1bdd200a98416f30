"""A small plot with a caption that names each series by its marker, so that colour is never the only signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.color import Color
from textual.containers import Vertical
from textual.filter import LineFilter
from textual.widgets import Label

from prunelab.report.terminal import plain
from prunelab_tui.widgets.labels import update

if TYPE_CHECKING:
    from textual_plot import PlotWidget
    from textual_plot.axis_formatter import AxisFormatter

MARKERS = "●◆▲■✚▼★○◇△□x"
COLOURS = ("#8a8a8a", "#0087d7", "#d75f00", "#00af5f", "#af5fd7", "#af8700")  # legible on dark and on light
EIGHTHS = " ▏▎▍▌▋▊▉█"


class StyleEverySegment(LineFilter):
    """textual-plot emits segments without a style, on which the NO_COLOR filter crashes."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [each if each.style else Segment(each.text, Style(), each.control) for each in segments]


@dataclass(frozen=True)
class Series:
    name: str
    points: Mapping[float, float]
    reach: Mapping[float, float] | None = None  # half of each point's interval
    marked: bool = True


class Chart(Vertical):
    def __init__(self, *, id: str) -> None:
        super().__init__(id=id)
        self.drawn: tuple[str, Sequence[Series]] | None = None
        self._plot: PlotWidget | None = None

    def compose(self) -> ComposeResult:
        yield Label(classes="title")
        yield Label(classes="legend")

    async def draw(self, title: str, series: Sequence[Series], empty: str = "") -> None:
        series = [each for each in series if each.points]
        if self.drawn == (title + empty, series):
            return
        self.drawn = (title + empty, series)
        update(self.query_one(".title", Label), plain(title, "bold"))
        legend = Text() if series else plain(empty, "dim")
        if self._plot is None and series:
            from textual_plot import PlotWidget  # it brings NumPy, which the first paint must not wait for

            self._plot = PlotWidget(allow_pan_and_zoom=False)
            self._plot.can_focus = False
            await self.mount(self._plot)
            self._plot.margin_left, self._plot.margin_top, self._plot.margin_bottom = 7, 0, 1
        if self._plot is not None:
            self._plot.display = bool(series)
            legend += self._fill(self._plot, series)
        update(self.query_one(".legend", Label), legend)

    def _fill(self, plot: "PlotWidget", series: Sequence[Series]) -> Text:
        from textual_plot import HiResMode

        plot.clear()
        legend = Text()
        for place, each in enumerate(series):
            colour, marker = COLOURS[place % len(COLOURS)], MARKERS[place % len(MARKERS)] if each.marked else "⠤"
            x = sorted(each.points)
            y = [each.points[key] for key in x]
            if len(x) > 1:
                plot.plot(x, y, line_style=colour, hires_mode=HiResMode.BRAILLE)
            for key in x if each.reach else ():
                ends = [each.points[key] + sign * (each.reach or {})[key] for sign in (-1, 1)]
                plot.plot([key, key], ends, line_style=colour, hires_mode=HiResMode.BRAILLE)
            if each.marked or len(x) == 1:
                plot.scatter(x, y, marker=marker, marker_style=colour)
            if each.name:
                legend += plain(f"{marker}{each.name} ", colour)
        if series:
            xs = [key for each in series for key in each.points]
            ys = [
                v + s * (each.reach or {}).get(k, 0) for each in series for k, v in each.points.items() for s in (-1, 1)
            ]
            plot.set_xlimits(*_with_margin(xs))
            stride = -(-len(set(xs)) // max(2, (self.size.width - 10) // 8))
            plot.set_xticks(sorted(set(xs))[::stride])  # its own ticks run together in a narrow plot
            plot.set_x_formatter(_exact_labels())
            plot.set_ylimits(*_with_margin(ys))
        return legend


def _exact_labels() -> "AxisFormatter":
    from textual_plot.axis_formatter import NumericAxisFormatter

    class Exact(NumericAxisFormatter):
        def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
            return [f"{tick:g}" for tick in ticks]  # the usual ones round by the first gap, so 0.65 would read 0.7

    return Exact()


def _with_margin(values: list[float]) -> tuple[float, float]:
    margin = 0.06 * (max(values) - min(values)) or 0.05
    return min(values) - margin, max(values) + margin


def bar(share: float, width: int) -> str:
    whole, part = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return ("█" * whole + EIGHTHS[part].strip()).ljust(width, "·")
