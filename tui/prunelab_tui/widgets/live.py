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
from prunelab.report.outline import sparsity_curve
from prunelab.report.terminal import ACCENT, bar, error_text, plain, rich_grid, rich_notes, rich_opening
from prunelab.report.terms import explained
from prunelab.report.text import plural
from prunelab.results.shrink import Point, ShrinkResult, in_order
from prunelab.runs.state import time_left
from prunelab.specs.jobs import ShrinkSpec
from prunelab_tui.lists import Scroll
from prunelab_tui.watched import Watched
from prunelab_tui.widgets import live_figures
from prunelab_tui.widgets.lines import Chart, Lines

WELCOME = """Nothing is running.

  r   run what the bench is set to
  p   load a preset; the demos need no data of yours
  ?   all the keys

Then move the slider or change a setting, and press r again:
the new result joins the earlier ones."""
STATUS_HELP = {
    "stopped": "It can go on from here: u resumes it.",
    "interrupted": "Its worker died. u resumes it.",
    "queued": "Its worker is starting, or the device is busy.",
}
SWEEP_HELP = "Each marker is one pruned model. Move the slider and press r to add another."
FRONTIER_HELP = "Each marker is a candidate that the search tried. ← and → go from one to the next, and x exports it."
# The figures change with nearly every event, and a key must wait for each repaint. Only a run's first ones are urgent.
FIRST_SECONDS, FIGURES_SECONDS = 3, 1.5


def status_line(watched: Watched, waiting: int) -> Text:
    state, queue = watched.state, f", {waiting} queued" if waiting else ""
    line = plain(f"{watched.spec.kind} {state.status}{queue}  ", "bold")
    if state.status == "running":
        within = state.done / state.total if state.total else 0
        share = (state.finished_cells + within % 1) / state.planned if state.planned > 2 else within
        steps = f" {state.done}/{state.total}" if state.total else "…"
        left = "" if state.seconds_left is None else f"{time_left(state.seconds_left)}  "
        line += Text(bar(share), ACCENT) + plain(f"  {left}{state.stage or 'Starting'}{steps}")
    else:
        line += plain(STATUS_HELP.get(state.status, ""))
    return Text.assemble(line, no_wrap=True, overflow="ellipsis")


class LivePanel(Vertical, can_focus=True):
    BORDER_TITLE = "4 Live"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "walk(-1)", "The next larger candidate", show=False),
        Binding("right", "walk(1)", "The next smaller candidate", show=False),
        Binding("x", "export_candidate", "Export this one"),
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
    def _shrink_result(self) -> ShrinkResult | None:
        cells = self._watched.state.cells.values() if self._watched else ()
        return next((cell for cell in cells if isinstance(cell, ShrinkResult)), None)

    @property
    def candidates(self) -> list[Point]:
        if result := self._shrink_result:
            return result.frontier
        if not self._watched:
            return []
        cells, spec = self._watched.state.cells.values(), self._watched.spec
        # A finished candidate replaces its quick estimate.
        latest = {repr(cell.steps): cell for cell in cells if isinstance(cell, Point)}
        return in_order(latest.values(), by_bytes=isinstance(spec, ShrinkSpec) and spec.counts_bytes)

    @property
    def candidate(self) -> Point | None:
        """The candidate that the user walked to, or else the chosen one, or the smallest so far."""
        if not (candidates := self.candidates):
            return None
        if walked := [row for row in candidates if self._walked_to and row.steps == self._walked_to.steps]:
            return walked[0]
        return self._shrink_result.chosen_candidate if self._shrink_result else candidates[-1]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("walk", "export_candidate") or self.candidate is not None

    def action_walk(self, by: int) -> None:
        if self._watched and (candidate := self.candidate):
            candidates = self.candidates
            self._walked_to = candidates[min(len(candidates) - 1, max(0, candidates.index(candidate) + by))]
            self._show_frontier(self._watched)

    def action_export_candidate(self) -> None:
        self.post_message(self.ExportAsked())

    def follow(self, watched: Watched) -> None:
        if watched is not self._watched:
            self._walked_to, self._watched, self._followed_at = None, watched, time.monotonic()
            self.border_title = plain(f"4 Live: {Path(watched.spec.model).name}")
            self.border_subtitle = plain(watched.run.name or watched.run.id)

    def show(self, watched: Watched, history: Sequence[Watched], waiting: int) -> bool:
        """Draw the run's progress, and return whether its figures are up to date too."""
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
        measure = "Perplexity" if getattr(watched.spec, "perplexity", None) else "Accuracy in %"
        sweep.draw(sparsity_curve(measure, points), SWEEP_HELP)
        # A study's own table would lack the results of the runs before it.
        table = live_figures.escapes_so_far(points, history)
        table = table or (watched.outline.table if watched.outline else live_figures.answers_so_far(watched.state))
        self._show_figures(watched, table, [plain(table.title, "bold"), rich_grid(table)] if table else [])
        self.help = " ".join([watched.next_words, *(row.help for row in explained([table] if table else []))]).strip()

    def _show_frontier(self, watched: Watched) -> None:
        assert isinstance(watched.spec, ShrinkSpec)
        candidates, marked = self.candidates, self.candidate
        curve = frontier_curve(candidates, marked, by_bytes=watched.spec.counts_bytes, name="this one")
        self.query_one("#sweep-chart", Chart).draw(curve, FRONTIER_HELP)
        self._show_figures(watched, (candidates, marked), live_figures.described(candidates, marked) if marked else [])
        self.help = f"{watched.next_words} {FRONTIER_HELP if marked else ''}".strip()

    def _show_figures(self, watched: Watched, source: object, parts: list[RenderableType]) -> None:
        """Show the parts with the run's headline and notes, unless these and the parts' `source` are unchanged."""
        state, outline = watched.state, watched.outline
        if (shown := (watched.run, source, state.status, outline, len(state.notes))) == self._figures:
            return
        self._figures = shown
        if outline:
            parts = [rich_opening(outline), *parts]
            if outline.notes:
                parts.append(plain(f"The Results tab (v) has {plural(len(outline.notes), 'note')}.", "italic"))
        else:
            parts = [*([error_text(state.error)] if state.error else []), *parts, rich_notes(state.notes)]
        self.query_one("#figures", Lines).show(Group(*parts))
