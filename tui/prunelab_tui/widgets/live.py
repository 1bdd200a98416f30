"""Panel 4: the run in view. Its main figures come first, and the curves take the room that is left."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.message import Message

from prunelab.report.jobs.shrink import frontier_curve
from prunelab.report.outline import Table
from prunelab.report.terminal import plain, rich_grid, rich_lead
from prunelab.report.terms import explained
from prunelab.results.shrink import Point
from prunelab.runs.state import time_left
from prunelab.specs.jobs import ShrinkSpec
from prunelab_tui.guard import ERROR
from prunelab_tui.lists import Scroll
from prunelab_tui.watched import Watched
from prunelab_tui.widgets import frontier, live_figures
from prunelab_tui.widgets.chart import Chart, bar
from prunelab_tui.widgets.lines import Lines

WELCOME = """Nothing is running.

  r   run what the bench is set to
  p   load a preset; the demos need no data of yours
  ?   all the keys

Then move the slider or change a setting, and press r again:
the new result joins the earlier ones."""
AFTERWARDS = {
    "stopped": "It can go on from here: u resumes it.",
    "interrupted": "Its worker died. u resumes it.",
    "queued": "Its worker is starting, or the device is busy.",
}
FRONTIER_HELP = "Each marker is a model that the search tried. ← and → go from one to the next, and x exports it."
BAR_WIDTH = 16
# The figures change with nearly every event, and a key must wait for each repaint. Only a run's first ones are urgent.
FIRST_SECONDS, FIGURES_SECONDS = 3, 1.5


def status_line(watched: Watched, waiting: int) -> Text:
    """What the run is doing."""
    state = watched.state
    head = plain(f"{watched.spec.kind} {state.status}{f', {waiting} queued' * bool(waiting)}  ", "bold")
    if state.status == "running":
        within = state.done / state.total if state.total else 0
        share = (state.finished_cells + within % 1) / state.planned if state.planned > 2 else within
        steps = f" {state.done}/{state.total}" if state.total else "…"
        left = f"{time_left(state.seconds_left)}  " * (state.seconds_left is not None)
        line = head + Text(bar(share, BAR_WIDTH), "#0087d7") + plain(f"  {left}{state.stage or 'Starting'}{steps}")
    else:
        line = head + plain(AFTERWARDS.get(state.status, ""))
    return Text.assemble(line, no_wrap=True, overflow="ellipsis")


class LivePanel(Vertical, can_focus=True):
    BORDER_TITLE = "4 Live"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "walk(-1)", "The next larger model", show=False),
        Binding("right", "walk(1)", "The next smaller model", show=False),
        Binding("x", "export_point", "Export this one"),
    ]
    help = ""

    class ExportAsked(Message):
        pass

    def __init__(self) -> None:
        super().__init__(id="live", classes="panel")
        self._watched: Watched | None = None
        self._walked_to: Point | None = None
        self._figures: object = None
        self._followed_at = self._drawn_at = 0.0

    def compose(self) -> ComposeResult:
        yield Lines(id="progress")
        with Scroll(id="figures-panel", can_focus=False):
            yield Lines(id="figures")
        with Horizontal(id="charts"):
            yield Chart(id="step-chart")
            yield Chart(id="sweep-chart")

    def on_mount(self) -> None:
        self.query_one("#figures", Lines).show(Text(WELCOME))
        for chart in self.query(Chart):
            chart.draw(None)

    @property
    def points(self) -> list[Point]:
        return frontier.points_of(self._watched) if self._watched else []

    @property
    def point(self) -> Point | None:
        """The one that the user walked to, or else the chosen one, or the smallest so far."""
        if not self._watched or not (points := self.points):
            return None
        walked = (each for each in points if self._walked_to and each.steps == self._walked_to.steps)
        return next(walked, None) or frontier.chosen_of(self._watched) or points[-1]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("walk", "export_point") or self.point is not None

    def action_walk(self, by: int) -> None:
        if self._watched and (point := self.point):
            points = self.points
            self._walked_to = points[min(len(points) - 1, max(0, points.index(point) + by))]
            self._show_frontier(self._watched)

    def action_export_point(self) -> None:
        self.post_message(self.ExportAsked())

    def follow(self, watched: Watched) -> None:
        if watched is not self._watched:
            self._walked_to, self._watched, self._followed_at = None, watched, time.monotonic()
            self.border_title = plain(f"4 Live: {Path(watched.spec.model).name}")
            self.border_subtitle = plain(watched.run.name or watched.run.id)

    def show(self, watched: Watched, history: Sequence[Watched], waiting: int) -> bool:
        """Whether the figures are now up to date."""
        self.follow(watched)
        self.query_one("#progress", Lines).show(status_line(watched, waiting))
        now, is_running = time.monotonic(), watched.state.status == "running"
        if is_running and self._followed_at + FIRST_SECONDS < now < self._drawn_at + FIGURES_SECONDS:
            return False
        self._drawn_at = now
        self._show_all(watched, history)
        return True

    def _show_all(self, watched: Watched, history: Sequence[Watched]) -> None:
        steps, sweep = self.query_one("#step-chart", Chart), self.query_one("#sweep-chart", Chart)
        if isinstance(watched.spec, ShrinkSpec):
            steps.draw(None)
            return self._show_frontier(watched)
        points = live_figures.sweep_points(history)
        steps.draw(*live_figures.step_curve(watched.state))
        sweep.draw(live_figures.sweep_curve(watched, points), live_figures.SWEEP_HELP)
        # A study's own table would lack the points of the runs before it.
        table = live_figures.escapes_so_far(points, history) or (
            watched.outline.table if watched.outline else live_figures.answers_so_far(watched.state)
        )
        self._show_figures(watched, table, [plain(table.title, "bold"), rich_grid(table)] if table else [])
        self.help = " ".join([watched.next_words, *(each.help for each in explained([table] if table else []))]).strip()

    def _show_frontier(self, watched: Watched) -> None:
        assert isinstance(watched.spec, ShrinkSpec)
        points, point = self.points, self.point
        curve = frontier_curve(points, point, by_bytes=watched.spec.counts_bytes, name="this one")
        self.query_one("#sweep-chart", Chart).draw(curve, FRONTIER_HELP)
        self._show_figures(watched, (points, point), frontier.described(points, point) if point else [])
        self.help = f"{watched.next_words} {FRONTIER_HELP * bool(point)}".strip()

    def _show_figures(self, watched: Watched, source: Table | object, parts: list[RenderableType]) -> None:
        """`source` is what the parts were made from."""
        state, outline = watched.state, watched.outline
        if (shown := (watched.run, source, state.status, outline, len(state.notes))) == self._figures:
            return
        self._figures = shown
        lead = [rich_lead(outline), Text()] if outline else [plain(f"✗ {state.error}", ERROR)] * bool(state.error)
        notes = [] if outline else [plain(f"Note: {note}", "italic") for note in state.notes]
        if outline and outline.notes:
            notes = [
                plain(f"The Results tab (v) has {len(outline.notes)} note{'s' * (len(outline.notes) > 1)}.", "italic")
            ]
        self.query_one("#figures", Lines).show(Group(*lead, *parts, *notes))
