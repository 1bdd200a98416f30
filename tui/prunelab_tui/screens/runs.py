"""The Runs tab: every run in the runs folder, and what can be done with one."""

import asyncio
import re
from pathlib import Path

from rich.cells import cell_len
from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding

from prunelab.report.outline import Outline
from prunelab.report.runs import RunLine, run_lines
from prunelab.report.terminal import error_text, plain, rich_outline
from prunelab.report.text import printable
from prunelab.runs.folder import Run, checked_name
from prunelab.runs.storage import remove_run
from prunelab.specs.load import to_command
from prunelab_tui.dialogs import Ask, Confirm, Page, guarded, with_dialogs
from prunelab_tui.lists import List, Search, Sortable
from prunelab_tui.widgets.lines import Lines

REFRESH_SECONDS = 2
LOG_BYTES = 50_000
ONE_LINE_FROM = 150
SIGNS = {"done": "✓", "failed": "✗", "running": "▶", "queued": "…", "stopped": "■", "interrupted": "!"}
# Each column has its maximum width. On a narrow screen the last three make a second line.
COLUMNS = {"name": 24, "status": 13, "job": 8, "model": 26, "method": 18, "budget": 20, "result": 200}
FIRST_LINE = 4


class RunsTab(Sortable[RunLine]):
    BINDINGS = [
        Binding("R", "rename", "Name", tooltip="Name the run"),
        Binding("u", "app.chosen_run('resume')", "Resume"),
        Binding("f", "app.chosen_run('load')", "Load", tooltip="Load its settings into the bench"),
        Binding("d", "compare", "Compare", tooltip="Mark run A, then compare it with run B"),
        Binding("s", "app.chosen_run('stop')", "Stop"),
        Binding("g", "log", "Log"),
        Binding("x", "remove", "Remove", show=False),
    ]
    ORDERS = ("age", *COLUMNS)
    help = "Enter opens the run. A ! before a result means that it comes with a warning."

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root
        self.lines: list[RunLine] = []
        self.marked: Run | None = None

    def compose(self) -> ComposeResult:
        yield Search()
        yield Lines(id="run-head")
        yield List()
        yield Lines(id="run-detail")

    def on_mount(self) -> None:
        self.set_interval(REFRESH_SECONDS, self.show)

    def on_resize(self) -> None:
        self.relist()

    @guarded
    async def show(self, _: object = None) -> None:
        if self.display and (lines := await asyncio.to_thread(run_lines, self.root)) != self.lines:
            self.lines = lines
            self.relist()

    def relist(self) -> None:
        chosen = self.chosen
        matches = [line for line in self.lines if self.holds_words(" ".join([line.run.id, *_cells(line).values()]))]
        order = self.sort_rows(matches, lambda line, column: _natural_key(_cells(line)[column]))
        table = [{name: name for name in COLUMNS}, *map(_cells, self.listed)]
        head, *rows = _aligned(table, in_two_lines=self.app.size.width < ONE_LINE_FROM)
        count = plain(f"{len(matches)} of {len(self.lines)} runs, {order}", "dim")
        head.stylize("bold")
        self.query_one("#run-head", Lines).show(Group(count, head))
        index = next((n for n, line in enumerate(self.listed) if chosen and line.run == chosen.run), 0)
        self.query_one(List).set_options(rows).highlighted = index if rows else None
        self.on_option_list_option_highlighted()

    def on_option_list_option_highlighted(self) -> None:
        detail = self.query_one("#run-detail", Lines)
        if (line := self.chosen) is None:
            return detail.show(plain("No run matches." if self.lines else f"No runs in {self.root} yet. r starts one."))
        try:
            detail.show(error_text(line.error) if line.error else plain(to_command(line.run.spec)))
        except ValueError as problem:  # It was removed or damaged since the list was read.
            detail.show(plain(problem))

    def on_option_list_option_selected(self) -> None:
        self.app.call_later(self.app.run_action, "chosen_run('attach')")

    @with_dialogs
    async def action_rename(self) -> None:
        if line := self.chosen:
            dialog = Ask("name", f"A name to find run {line.run.id} by.", line.name, check=checked_name)
            if (name := await self.app.push_screen_wait(dialog)) is not None:
                line.run.rename(name)
                await self.show()

    @guarded
    async def action_compare(self) -> None:
        if not self.chosen:
            return
        first, second = self.marked, self.chosen.run
        if first is None or first == second:
            self.marked = second
            return self.notify("That is run A. Move to run B and press d again.")
        self.marked = None
        self.app.push_screen(Page("Compare", rich_outline(await asyncio.to_thread(_comparison, first, second))))

    @guarded
    async def action_log(self) -> None:
        if line := self.chosen:
            path = line.run.log_path
            tail = path.read_bytes()[-LOG_BYTES:].decode(errors="replace") if path.exists() else ""
            self.app.push_screen(Page(f"Log of {line.run.id}", plain(tail or "Nothing is logged yet."), from_end=True))

    @with_dialogs
    async def action_remove(self) -> None:
        if (line := self.chosen) is None:
            return
        if await self.app.push_screen_wait(Confirm(f"Remove run {line.run.id} for good?")):
            await asyncio.to_thread(remove_run, line.run)
            await self.show()


def _cells(line: RunLine) -> dict[str, str]:
    cells = vars(line) | {"name": line.name or line.run.id, "status": f"{SIGNS[line.status]} {line.status}"}
    return {name: " ".join(printable(cells[name]).split()) for name in COLUMNS}


def _natural_key(text: str) -> list[tuple[float, str]]:
    """Return a key that sorts numbers by their value, so that 9% comes before 10%."""
    parts = re.split(r"(\d+(?:\.\d+)?)", text.casefold())
    return [(float(part), "") if index % 2 else (0, part) for index, part in enumerate(parts)]


def _aligned(table: list[dict[str, str]], *, in_two_lines: bool) -> list[Text]:
    widths = {name: min(limit, max(cell_len(row[name]) for row in table)) for name, limit in COLUMNS.items()}

    def joined(row: dict[str, str]) -> str:
        cells = []
        for name, width in widths.items():
            cell = Text(row[name])
            cell.truncate(width, overflow="ellipsis", pad=True)
            cells.append(cell.plain)
        if not in_two_lines:
            return "  ".join(cells).rstrip()
        second = " · ".join(filter(None, map(str.rstrip, cells[FIRST_LINE:])))
        return f"{'  '.join(cells[:FIRST_LINE])}\n  {second}"

    return [Text(joined(row), no_wrap=True, overflow="ellipsis") for row in table]


def _comparison(first: Run, second: Run) -> Outline:
    from prunelab.report.compare import compare_runs, comparison_outline

    return comparison_outline(compare_runs(first, second))
