"""The Runs tab: every run in the runs folder, and what can be done with one."""

import asyncio
from pathlib import Path
from typing import ClassVar

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import DataTable, Label

from prunelab.files import Json
from prunelab.report.terminal import plain, rich_page
from prunelab.runs.folder import Run, list_runs, remove_run
from prunelab.specs.load import to_command
from prunelab_tui.dialogs import Confirm, Page
from prunelab_tui.guard import guarded

REFRESH_SECONDS = 2
LOG_BYTES = 50_000
SIGNS = {"done": "✓", "failed": "✗", "running": "▶", "queued": "…", "stopped": "■", "interrupted": "!"}


class RunsTab(Vertical):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "ask('attach')", "Attach", priority=True),
        Binding("s", "ask('stop')", "Stop"),
        Binding("u", "ask('resume')", "Resume"),
        Binding("f", "ask('load')", "Load", tooltip="Load its settings into the bench"),
        Binding("d", "compare", "Compare", tooltip="Mark run A, then compare it with run B"),
        Binding("g", "log", "Log"),
        Binding("x", "remove", "Remove", show=False),
    ]

    class Asked(Message):
        def __init__(self, verb: str, run: Run) -> None:
            super().__init__()
            self.verb, self.run = verb, run

    def __init__(self, root: Path) -> None:
        super().__init__(id="runs")
        self.root, self.summaries = root, list[Json]()
        self.marked: Run | None = None

    def compose(self) -> ComposeResult:
        yield DataTable(cursor_type="row")
        yield Label(id="run-detail", classes="panel")

    def on_mount(self) -> None:
        self.query_one(DataTable).add_columns("run", "status", "job", "model")
        self.set_interval(REFRESH_SECONDS, self.show)

    @property
    def chosen(self) -> Run | None:
        row = self.query_one(DataTable).cursor_row
        return Run(Path(self.summaries[row]["path"])) if row < len(self.summaries) else None

    @guarded
    async def show(self, _: object = None) -> None:
        if not self.display:
            return
        summaries, table = await asyncio.to_thread(list_runs, self.root), self.query_one(DataTable)
        if summaries != self.summaries:
            chosen, self.summaries = self.chosen, summaries
            rows = [
                (
                    each["run"],
                    f"{SIGNS[each['status']]} {each['status']}",
                    each["kind"] or "?",
                    Path(each["model"] or "?").name,
                )
                for each in summaries
            ]
            table.clear().add_rows([map(plain, row) for row in rows])
            table.move_cursor(row=next((n for n, row in enumerate(rows) if chosen and row[0] == chosen.id), 0))
        self.on_data_table_row_highlighted()

    def on_data_table_row_highlighted(self) -> None:
        detail, run = self.query_one("#run-detail", Label), self.chosen
        if run is None:
            return detail.update(plain(f"No runs in {self.root} yet. Press r to start one."))
        error = self.summaries[self.query_one(DataTable).cursor_row].get("error")
        try:
            detail.update(plain(f"✗ {error}", "bold #d75f5f") if error else plain(to_command(run.spec)))
        except ValueError as problem:  # it was removed or damaged since the list was read
            detail.update(plain(problem))

    def action_ask(self, verb: str) -> None:
        if self.chosen:
            self.post_message(self.Asked(verb, self.chosen))

    @guarded
    async def action_compare(self) -> None:
        if self.marked in (None, self.chosen):
            self.marked = self.chosen
            return self.notify("That is run A. Move to run B and press d again.")
        first, second, self.marked = self.marked, self.chosen, None
        if first and second:
            self.app.push_screen(Page("Compare", await asyncio.to_thread(_comparison, first, second)))

    @guarded
    async def action_log(self) -> None:
        if run := self.chosen:
            tail = run.log_path.read_bytes()[-LOG_BYTES:].decode(errors="replace") if run.log_path.exists() else ""
            self.app.push_screen(Page(f"Log of {run.id}", plain(tail or "No worker has written yet."), from_end=True))

    def action_remove(self) -> None:
        if run := self.chosen:
            self.app.push_screen(
                Confirm(f"Remove run {run.id} for good?"), lambda yes: self._remove(run) if yes else None
            )

    @guarded
    async def _remove(self, run: Run) -> None:
        await asyncio.to_thread(remove_run, run)
        await self.show()


def _comparison(first: Run, second: Run) -> RenderableType:
    from prunelab.report.compare import compare_runs, comparison_table  # SciPy is slow to import

    comparison = compare_runs(first, second)
    return rich_page([comparison_table(comparison)], [f"Warning: {each}" for each in comparison.warnings])
