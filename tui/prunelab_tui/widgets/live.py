"""The live metrics of the run in view."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.message import Message
from textual.widgets import Static

from prunelab.labels import in_language
from prunelab.report.table import Table
from prunelab.report.tables import tables_of
from prunelab.report.terminal import plain, rich_table
from prunelab.report.text import NOTHING, kappa
from prunelab.results.finetune import FinetuneResult
from prunelab.results.probe import FORMATS, Answered
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import Point
from prunelab.results.study import FeatureSummary
from prunelab.runs.folder import ACTIVE
from prunelab.runs.state import RunState, time_left
from prunelab.specs.jobs import ShrinkSpec
from prunelab_tui.watched import Curves, Watched, curves
from prunelab_tui.widgets import frontier
from prunelab_tui.widgets.chart import Chart, Series, bar
from prunelab_tui.widgets.labels import update

WELCOME = """Nothing is running.

  r   run what the bench is set to
  p   load a preset; the demos need no data of yours
  ?   all the keys

Then move the slider or change a feature, and press r again:
the new point joins the earlier ones."""
AFTERWARDS = {
    "done": "Done. v shows the results; r runs your next tweak.",
    "stopped": "Stopped. Resume it from the Runs tab: l, then u.",
    "interrupted": "Its worker died. Resume it from the Runs tab: l, then u.",
    "queued": "Queued: its worker is starting, or the device is busy.",
}
TITLES = {"study": "Escape from the plateau, points", "probe": "Right so far", "prune": "Result", "finetune": "Result"}


class LivePanel(Vertical, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "walk(-1)", "The next larger point", show=False),
        Binding("right", "walk(1)", "The next smaller point", show=False),
        Binding("x", "export_point", "Export point", tooltip="Export this point"),
    ]

    class ExportAsked(Message):
        def __init__(self, spec: ShrinkSpec, point: Point) -> None:
            super().__init__()
            self.spec, self.point = spec, point

    def __init__(self, *, id: str) -> None:
        super().__init__(id=id)
        self._watched: Watched | None = None
        self._walked_to: Point | None = None

    def compose(self) -> ComposeResult:
        with Vertical(id="progress-panel", classes="panel"):
            yield Static(WELCOME, id="progress", markup=False)
            with Horizontal(id="charts"):
                yield Chart(id="step-chart")
                yield Chart(id="sweep-chart")
        with VerticalScroll(id="figures-panel", classes="panel"):
            yield Static(id="figures")

    def on_mount(self) -> None:
        self.query_one("#progress-panel").border_title = "4 Live"
        self.query_one("#figures-panel").display = False
        self._figures: object = None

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

    async def action_walk(self, by: int) -> None:
        if self._watched and (point := self.point):
            points = self.points
            self._walked_to = points[min(len(points) - 1, max(0, points.index(point) + by))]
            await self._show_frontier(self._watched)

    def action_export_point(self) -> None:
        if self._watched and isinstance(spec := self._watched.spec, ShrinkSpec) and (point := self.point):
            self.post_message(self.ExportAsked(spec, point))

    async def _show_frontier(self, watched: Watched) -> None:
        assert isinstance(watched.spec, ShrinkSpec)
        points, point, panel = self.points, self.point, self.query_one("#figures-panel")
        title, series = frontier.curve(points, point, by_bytes=watched.spec.counts_bytes)
        await self.query_one("#sweep-chart", Chart).draw(title, series, "after the first point")
        if (shown := (watched.run, points, point, len(watched.state.notes), self.size.width)) == self._figures:
            return
        self._figures, parts = shown, frontier.described(points, point, self.size.width - 6) if point else []
        parts += [plain(f"Note: {note}", "italic") for note in watched.state.notes]
        panel.display, panel.border_title = bool(parts), "Frontier" + ": 4, then ← → walk and x exports" * bool(point)
        self.query_one("#figures", Static).update(Group(*parts))
        self.refresh_bindings()

    async def show(self, watched: Watched, history: Sequence[Watched], waiting: int) -> None:
        state, kind, panel = watched.state, watched.spec.kind, self.query_one("#progress-panel")
        cells = f", {state.finished_cells} of {state.planned} cells" if state.planned > 1 else ""
        queued, model = f", {waiting} queued" * bool(waiting), Path(watched.spec.model).name
        panel.border_title = plain(f"4 Live: {kind} {state.status}{cells}{queued} · {model}")
        panel.border_subtitle = plain(time_left(state.seconds_left) if state.status == "running" else watched.run.id)
        update(self.query_one("#progress", Static), _progress(state))
        self._walked_to, self._watched = self._walked_to if watched is self._watched else None, watched
        sweep = self.query_one("#sweep-chart", Chart)
        sweep.display, self.query_one("#step-chart").display = kind != "finetune", kind != "shrink"
        if kind == "shrink":
            return await self._show_frontier(watched)
        drawn = curves(history)
        measure = "perplexity" if getattr(watched.spec, "perplexity", None) else "accuracy"
        await self.query_one("#step-chart", Chart).draw(*_steps(state, kind))
        await sweep.draw(f"{measure} over sparsity", [Series(*each) for each in drawn.items()], "after the first cell")
        self._show_figures(watched, history, drawn)

    def _show_figures(self, watched: Watched, history: Sequence[Watched], drawn: Curves) -> None:
        state, kind, panel = watched.state, watched.spec.kind, self.query_one("#figures-panel")
        shown = (watched.run, len(state.cells), dict(state.tallies), len(state.notes), drawn, self.size.width)
        if shown == self._figures:
            return
        self._figures = shown
        if kind == "study":
            parts = _escape_grid(drawn, history)
        elif kind == "probe":
            parts = _bars(state, max(6, (self.size.width - 40) // 3))
        else:
            results = [cell for cell in state.cells.values() if isinstance(cell, PruneResult | FinetuneResult)]
            parts = [rich_table(tables_of(each)[0], titled=False) for each in results]
        parts += [plain(f"Note: {note}", "italic") for note in state.notes]
        panel.display, panel.border_title = bool(parts), TITLES[kind]
        self.query_one("#figures", Static).update(Group(*parts))


def _progress(state: RunState) -> Text:
    if state.status == "failed":
        return plain(f"✗ {state.error}", "bold #d75f5f")
    if state.status != "running":
        return plain(AFTERWARDS[state.status], "dim" if state.status in ACTIVE else "")
    within = state.done / state.total if state.total else 0
    share = (state.finished_cells + within % 1) / state.planned if state.planned > 2 else within
    steps = f"  {state.done}/{state.total}" if state.total else "…"
    line = Text(bar(share, 24), "#0087d7") + plain(f"  {state.stage or 'Starting the worker'}{steps}")
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _steps(state: RunState, kind: str) -> tuple[str, list[Series], str]:
    if state.losses and state.stage == "Distilling":
        return "distillation loss", [Series("", dict(enumerate(state.losses)), marked=False)], ""
    if state.blocks:
        return "relative error per block", [Series("", dict(state.blocks), marked=False)], ""  # type: ignore[arg-type]
    if state.search:
        plateau = {float(each["step"]): each["plateau"] for each in state.search if each["plateau"] is not None}
        best = {float(each["step"]): each["best"] for each in state.search}
        return (
            f"DBO on proxy: {state.search[-1]['label']}",
            [Series("plateau", plateau, marked=False), Series("best", best)],
            "",
        )
    if state.losses:
        return "training loss", [Series("", dict(enumerate(state.losses)), marked=False)], ""
    title = {"study": "DBO on the proxy", "finetune": "training loss"}.get(kind, "relative error per block")
    return title, [], "nothing yet" if state.status in ACTIVE else "none in this run"


def _escape_grid(drawn: Curves, history: Sequence[Watched]) -> list[RenderableType]:
    if not (plateau := drawn.get("plateau")):
        return []
    kappas = {
        cell.feature: cell.kappa
        for each in history
        for cell in each.state.cells.values()
        if isinstance(cell, FeatureSummary)
    }
    grid = sorted(plateau)

    def escape(accuracy: float | None, sparsity: float) -> str:
        return "…" if accuracy is None else f"{100 * (accuracy - plateau[sparsity]):+.1f}"

    rows = [["plateau, %", *(f"{100 * plateau[each]:.1f}" for each in grid)]]
    rows += [
        [f"{name} {kappa(kappas[name])}", *(escape(curve.get(each), each) for each in grid)]
        for name, curve in drawn.items()
        if name != "plateau"
    ]
    return [rich_table(Table("", ["", *(f"S={each:g}" for each in grid)], rows), titled=False)]


def _bars(state: RunState, width: int) -> list[RenderableType]:
    tallies: dict[tuple[str, str], Mapping[str, Any]] = dict(state.tallies)
    for cell in state.cells.values():  # a reused cell sent no tallies of its own
        if isinstance(cell, Answered):
            tallies |= {(cell.label, language): each for language, each in cell.tallies.items()}

    def shown(share: float | None) -> str:
        return NOTHING if share is None else f"{bar(share, width)} {share:.2f}"

    rows = [
        [in_language(language, model, " "), *(shown(each.get(name)) for name in FORMATS)]
        for (model, language), each in sorted(tallies.items(), key=lambda pair: (pair[0][1], pair[0][0] != "dense"))
    ]
    return [rich_table(Table("", ["", *FORMATS], rows), titled=False)] if rows else []
