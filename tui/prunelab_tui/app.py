"""The bench: its keys, its tabs, and the runs that it follows. The science stays in the engine."""

import asyncio
import re
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual import events, work
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.screen import Screen
from textual.widgets import ContentSwitcher, Footer

from prunelab import engine
from prunelab.errors import InputError
from prunelab.files import staged
from prunelab.report.formats import write_report
from prunelab.report.terminal import plain
from prunelab.runs.folder import ACTIVE, Run
from prunelab.specs import load
from prunelab.specs.jobs import Spec
from prunelab.specs.shrinking import point_spec, usual_out
from prunelab_tui.dialogs import Ask, Confirm, Page
from prunelab_tui.exports import OFFERS, exporting_spec
from prunelab_tui.form import Form
from prunelab_tui.guard import guarded, tell
from prunelab_tui.screens.bench import BenchTab
from prunelab_tui.screens.help import help_page
from prunelab_tui.screens.items import ItemsTab
from prunelab_tui.screens.results import ResultsTab
from prunelab_tui.screens.runs import RunsTab
from prunelab_tui.screens.settings import Settings
from prunelab_tui.watched import Watched
from prunelab_tui.widgets.chart import StyleEverySegment
from prunelab_tui.widgets.feature_panel import FeaturePanel
from prunelab_tui.widgets.live import LivePanel
from prunelab_tui.widgets.top_bar import TopBar

LINGER_SECONDS = 300
REDRAW_SECONDS = 0.25
TYPING_SECONDS = 0.4  # after an edit, the plots give way to the next key
STALEST_SECONDS = 2
TWO_COLUMNS_FROM = 120
ENTRY = {"results": "#results", "items": "#items OptionList", "runs": "#runs DataTable"}


class Bench(App[None]):
    TITLE = "prunelab"
    CSS_PATH = "bench.tcss"
    COMMAND_PALETTE_BINDING = "ctrl+p"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "start", "Run", tooltip="Run what the bench is set to"),
        Binding("s", "stop", "Stop", tooltip="Stop the run in view"),
        Binding("p", "preset", "Preset", tooltip="Load a preset or a spec file"),
        Binding("o", "settings", "Options", tooltip="All settings of this job"),
        Binding("e", "export", "Export", tooltip="Export the report or the model"),
        Binding("w", "save", "Save the bench as a preset", show=False),
        Binding("c", "command", "Show the equal shell command", show=False),
        Binding("1", "panel(1)", "Model panel", show=False),
        Binding("2", "panel(2)", "Feature or method panel", show=False),
        Binding("3", "panel(3)", "Sparsity or budget slider", show=False),
        Binding("4", "tab('live')", "Live metrics", show=False),
        Binding("b", "tab('bench')", "Bench tab", show=False),
        Binding("v", "tab('results')", "Results tab", show=False),
        Binding("i", "tab('items')", "Items tab", show=False),
        Binding("l", "tab('runs')", "Runs tab", show=False),
        Binding("t", "toggle_dark", "Switch between the light and dark themes", show=False),
        Binding("ctrl+p", "command_palette", "Command palette", show=False),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit", tooltip="Quit; runs go on"),
    ]

    def __init__(self, root: Path, linger: float = LINGER_SECONDS) -> None:
        super().__init__()
        self.root, self.linger, self.form = root, linger, Form()
        self.animation_level = "none"
        self.watched: dict[Run, Watched] = {}  # in the order that they came into view
        self.top_bar, self.bench = TopBar(), BenchTab(self.form)
        self.tabs = ContentSwitcher(self.bench, initial="bench")
        self._is_stale = False
        self._edited_at = self._drawn_at = 0.0

    def compose(self) -> ComposeResult:
        yield self.top_bar
        yield self.tabs
        yield Footer(show_command_palette=False, compact=True)

    def on_mount(self) -> None:
        self.set_interval(REDRAW_SECONDS, self._redraw_if_stale)

    def get_line_filters(self) -> list[LineFilter]:
        usual = super().get_line_filters()
        return [StyleEverySegment(), *usual] if self.no_color else list(usual)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for each in self.BINDINGS:
            if isinstance(each, Binding) and each.action != "command_palette":
                key = each.key.replace("question_mark", "?")
                yield SystemCommand(
                    each.tooltip or each.description, f"key {key}", partial(self.run_action, each.action)
                )

    def on_resize(self, event: events.Resize) -> None:
        self.top_bar.is_narrow = event.size.width < TWO_COLUMNS_FROM
        self.bench.set_class(self.top_bar.is_narrow, "narrow")
        self._is_stale = True

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # The Runs tab has keys enough of its own for an 80-column footer.
        return not (self.tabs.current == "runs" and action in ("settings", "export"))

    def on_form_changed(self) -> None:
        self._edited_at = time.monotonic()
        self.bench.show_form(edited=True)

    @property
    def in_view(self) -> Watched | None:
        """The latest run, or the one that it is waiting behind."""
        latest = next(reversed(self.watched.values()), None)
        running = [each for each in self.watched.values() if each.state.status == "running"]
        return running[-1] if latest and latest.state.status == "queued" and running else latest

    @guarded
    async def _redraw_if_stale(self) -> None:
        if not self._is_stale or not (watched := self.in_view):
            return
        now = time.monotonic()
        if now < self._edited_at + TYPING_SECONDS and now < self._drawn_at + STALEST_SECONDS:
            return
        self._is_stale, self._drawn_at, self.top_bar.device = False, now, watched.state.device
        self.top_bar.refresh()
        if isinstance(tab := self.tabs.visible_content, ResultsTab | ItemsTab):
            await tab.show(watched)
        elif tab is self.bench:
            history = [each for each in self.watched.values() if each.is_comparable(watched)]
            waiting = sum(each.state.status == "queued" and each is not watched for each in self.watched.values())
            await self.bench.query_one(LivePanel).show(watched, history, waiting)

    @guarded
    async def action_tab(self, name: str) -> None:
        self.top_bar.tab, self._is_stale = name, True
        self.top_bar.refresh()
        self.bench.set_class(name == "live", "watching")
        if name in ENTRY and not self.tabs.query(f"#{name}"):  # made when first needed, for a quick first paint
            await self.tabs.add_content(
                RunsTab(self.root) if name == "runs" else ItemsTab() if name == "items" else ResultsTab()
            )
        self.tabs.current = name if name in ENTRY else "bench"
        if isinstance(tab := self.tabs.visible_content, ResultsTab | ItemsTab | RunsTab):
            await tab.show(self.in_view)
        self.tabs.query_one(ENTRY.get(name) or ("#live" if name == "live" else "#model-fields")).focus()

    async def action_panel(self, number: int) -> None:
        await self.action_tab("bench")
        entries = [
            self.bench.query_one("#model-fields"),
            self.bench.query_one(FeaturePanel).entry,
            self.bench.slider,
        ]
        entries[number - 1].focus()

    @guarded
    async def action_start(self) -> None:
        await self._start(self.form.spec())

    async def _start(self, spec: Spec) -> None:
        run = await engine.start(spec, runs_dir=self.root, linger=self.linger)
        # On a wide screen the focus stays where it is, ready for the next tweak.
        await self._bring_into_view(run, "live" if self.top_bar.is_narrow or self.tabs.current != "bench" else None)

    async def _bring_into_view(self, run: Run, tab: str | None) -> None:
        watched = Watched(run, run.spec)
        self.watched.pop(run, None)
        self.watched[run], self._is_stale = watched, True
        self.run_worker(self._follow(watched), group=run.id, exclusive=True)
        if tab:
            await self.action_tab(tab)

    @guarded
    async def _follow(self, watched: Watched) -> None:
        async for event in engine.follow(watched.run):
            watched.state.apply(event)
            self._is_stale = True

    def action_stop(self) -> None:
        if watched := self.in_view:
            self._confirm_stop(watched.run)
        else:
            tell(self, "No run is in view. The Runs tab (l) can stop any run.")

    @work
    @guarded
    async def _confirm_stop(self, run: Run) -> None:
        if (status := run.status) not in ACTIVE:
            tell(self, f"Run {run.id} is already {status}.")
        elif await self.push_screen_wait(Confirm(f"Stop run {run.id}? It can be resumed.")):
            await engine.stop(run)

    @guarded
    async def on_runs_tab_asked(self, asked: RunsTab.Asked) -> None:
        match asked.verb:
            case "stop":
                self._confirm_stop(asked.run)
            case "load":
                await self._load(asked.run.spec)
            case "resume":
                await engine.resume(asked.run, linger=self.linger)
                await self._bring_into_view(asked.run, "live")
            case _:
                await self._bring_into_view(asked.run, "results" if asked.run.status == "done" else "live")

    async def _load(self, spec: Spec) -> None:
        self.form.load_spec(spec)
        self.bench.show_form()
        await self.action_tab("bench")

    @work
    @guarded
    async def action_preset(self) -> None:
        def offers(typed: str) -> dict[str, str]:
            files = {str(path): "file" for path in sorted(Path().glob("*.toml")) if path.name != "pyproject.toml"}
            named = load.single_runs() | files
            return named | ({typed: "file"} if typed.endswith(".toml") else {})

        if name := await self.push_screen_wait(
            Ask("preset", "A preset, or the path of a TOML spec.", "", offers, only_offers=True)
        ):
            await self._load(load.load_spec(name))

    @work
    @guarded
    async def action_save(self) -> None:
        def check(name: str) -> None:
            if not re.fullmatch(r"\w[\w.-]{0,80}", name):
                raise InputError("Use letters, digits, dots and dashes.")

        spec = self.form.spec()
        name = await self.push_screen_wait(
            Ask("save as a preset", f"It goes to {load.user_presets_dir()}.", check=check)
        )
        if name and (name not in load.presets() or await self.push_screen_wait(Confirm(f"Replace the preset {name}?"))):
            with staged(load.user_presets_dir() / f"{name}.toml") as draft:
                draft.write_text(f"# Your own {spec.kind}.\n{load.to_toml(spec, complete=False)}", encoding="utf-8")
            tell(self, f"Saved. `prunelab run {name}` runs it.")

    @guarded
    async def action_command(self) -> None:
        command = load.to_command(self.form.spec())
        self.copy_to_clipboard(command)
        self.push_screen(Page("The same from a shell (copied, if the terminal allows)", plain(command)))

    @work
    @guarded
    async def action_export(self) -> None:
        watched = self.in_view
        offers = OFFERS if watched and watched.state.status == "done" else {"model": OFFERS["model"]}
        about = f"From run {watched.run.id}." if watched else "From the bench. A report needs a finished run."
        if not (form := await self.push_screen_wait(Ask("export", about, "", lambda _: offers, only_offers=True))):
            return
        usual = "pruned-model" if form == "model" or not watched else f"prunelab-{watched.run.id}.{form}"
        if not (out := await self.push_screen_wait(Ask("export to", "A new file or folder.", usual))):
            return
        if form == "model" or not watched:
            await self._start(exporting_spec(watched.spec if watched else self.form.spec(), self.form.cursor, out))
        else:
            files = await asyncio.to_thread(write_report, watched.run, Path(out).expanduser(), form)
            tell(self, f"Wrote {', '.join(map(str, files))}")

    @work
    @guarded
    async def on_live_panel_export_asked(self, asked: LivePanel.ExportAsked) -> None:
        about = f"A new file or folder, as {asked.spec.format}. The point is finished and tested first."
        if out := await self.push_screen_wait(Ask("export this point to", about, usual_out(asked.spec))):
            await self._start(point_spec(asked.spec, asked.point.steps, out))

    def action_settings(self) -> None:
        self.push_screen(Settings(self.form))

    def action_help(self) -> None:
        self.push_screen(help_page(type(self)))
