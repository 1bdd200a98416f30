"""The bench: its keys, its tabs, and the runs that it follows. The science stays in the engine."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import ContentSwitcher

from prunelab import engine
from prunelab.errors import InputError
from prunelab.report.terminal import plain
from prunelab.runs.folder import ACTIVE, Run, all_runs
from prunelab.specs.jobs import Spec
from prunelab.specs.load import without_unused_keys
from prunelab_tui.dialogs import Confirm, Page, guarded, notify, pick, with_dialogs
from prunelab_tui.form import Form, SavedBench, save_state, state_file
from prunelab_tui.keys import QUIET_SECONDS, KeyQueue, collect_if_quiet, read_escape_as_a_key
from prunelab_tui.lists import List
from prunelab_tui.next_steps import EXPORT, REPORT, ask_export, model_exports, save_report
from prunelab_tui.screens.bench import BenchTab
from prunelab_tui.screens.help import HelpFooter, help_page
from prunelab_tui.screens.items import ItemsTab
from prunelab_tui.screens.options import SettingsDialog
from prunelab_tui.screens.results import ResultsTab
from prunelab_tui.screens.runs import RunsTab
from prunelab_tui.screens.start import StartChoice, StartTab, load_preset, save_preset
from prunelab_tui.watched import Watched, Watching
from prunelab_tui.widgets.top_bar import TABS, TopBar

LINGER_SECONDS = 300
REDRAW_SECONDS = 0.25
KEY_SECONDS, MAX_STALE_SECONDS = 0.1, 1  # After a key its effect is drawn first, unless the figures are that old.
SAVE_SECONDS = 1  # The state is saved this often, since a closed terminal gives no time for it.
TWO_COLUMNS_FROM = 120
KEPT_RUNS = 8
RESUMABLE = ("stopped", "interrupted")


class Bench(App[None]):
    TITLE = "prunelab"
    CSS_PATH = "bench.tcss"
    BINDINGS = [
        Binding("r", "start", "Run", tooltip="Run what the bench is set to"),
        Binding("s", "stop", "Stop", tooltip="Stop the run in view"),
        Binding("u", "resume", "Resume", tooltip="Resume the run in view"),
        Binding("n", "next", "Next", tooltip="The next step after a finished run"),
        Binding("o", "settings", "Options", tooltip="All settings of this job"),
        Binding("e", "export", "Export", tooltip="Export the model or the report that is in view"),
        Binding("p", "preset", "Preset", tooltip="Load a preset or a spec file"),
        Binding("w", "save", "Save the bench as a preset", show=False),
        Binding("c", "command", "Show the equal shell command", show=False),
        Binding("1", "panel(1)", "Model panel", show=False),
        Binding("2", "panel(2)", "Feature or method panel", show=False),
        Binding("3", "panel(3)", "Sparsity or budget slider", show=False),
        Binding("4", "tab('live')", "Live figures", show=False),
        Binding("h", "tab('start')", "The first screen", show=False),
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
        self.root, self.linger = root, linger
        self.form, self.watching = Form(), Watching()
        self.animation_level = "none"
        read_escape_as_a_key()
        self.keys = KeyQueue(self, super().on_event, self._show_help)
        self.top_bar, self.footer = TopBar(), HelpFooter()
        self.bench = BenchTab(self.form)
        self.tabs = ContentSwitcher(self.bench, StartTab(id="start"), initial="start")
        self._is_stale = False
        self._drawn_at = 0.0
        self._saved: SavedBench | None = None
        self._offered: str | None = None

    def compose(self) -> ComposeResult:
        yield from (self.top_bar, self.tabs, self.footer)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            await self.keys.put(event)
        else:
            await super().on_event(event)

    async def on_mount(self) -> None:
        await self.action_tab(self._restore())
        self.set_interval(REDRAW_SECONDS, self._redraw_if_stale)
        self.set_interval(SAVE_SECONDS, lambda: asyncio.to_thread(self._save, self._state()))
        self.set_interval(QUIET_SECONDS, lambda: collect_if_quiet(self.keys.last_key))
        self._offer_to_resume()

    def on_unmount(self) -> None:
        self._save(self._state())

    def _restore(self) -> str:
        """Restore the bench as it was left, and return the tab to open."""
        try:
            saved = SavedBench.model_validate_json(state_file(self.root).read_bytes())
            self.form.restore(saved)
        except OSError:  # No state has been saved.
            return "start"
        except (ValueError, KeyError, TypeError):
            self.form.reset()
            notify(self, "The saved state of the bench cannot be read, so it starts afresh.")
            return "start"
        self._saved = saved
        self._offered = saved.offered
        if saved.theme in self.available_themes:
            self.theme = saved.theme
        self.bench.show_form()
        for name in saved.runs:
            with suppress(InputError):  # It has been removed since.
                self._watch([Run(self.root / name)])
        return saved.tab if saved.tab in TABS else "bench"

    def _state(self) -> SavedBench:
        runs = [run.id for run in self.watching.runs][-KEPT_RUNS:]
        return SavedBench(
            **self.form.saved_state(), tab=self.top_bar.tab, theme=self.theme, runs=runs, offered=self._offered
        )

    def _save(self, saved: SavedBench) -> None:
        if saved != self._saved:
            self._saved = saved
            with suppress(OSError, ValueError):  # Runs can be watched in a folder that cannot be written.
                save_state(self.root, saved)

    @with_dialogs
    async def _offer_to_resume(self) -> None:
        def stopped() -> Run | None:
            with suppress(InputError, OSError):
                return next((run for run in all_runs(self.root)[:KEPT_RUNS] if run.status in RESUMABLE), None)
            return None

        run = await asyncio.to_thread(stopped)
        if run and str(run.attempt.path) != self._offered:
            self._offered = str(run.attempt.path)
            spec = run.spec
            question = f"The {spec.kind} of {Path(spec.model).name} ({run.name or run.id}) was {run.status}. Resume it?"
            if await self.push_screen_wait(Confirm(question)):
                await self._resume(run)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for binding in Binding.make_bindings(self.BINDINGS):
            if binding.action != "command_palette":
                title, key = binding.tooltip or binding.description, self.get_key_display(binding)
                yield SystemCommand(title, f"key {key}", partial(self.run_action, binding.action))

    def on_resize(self, event: events.Resize) -> None:
        self.top_bar.is_narrow = event.size.width < TWO_COLUMNS_FROM
        self.bench.set_class(self.top_bar.is_narrow, "narrow")
        self._is_stale = True

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        status = watched.state.status if (watched := self.watching.in_view) else None
        if self.tabs.current == "start" and action in ("start", "settings", "export"):
            return False  # The settings that they act on are not in view.
        if action == "export_candidate":
            return bool(watched and watched.candidates)
        wanted = {"stop": ACTIVE, "resume": (*RESUMABLE, "failed"), "next": ("done",)}
        return action not in wanted or status in wanted[action]

    def on_form_changed(self) -> None:
        self.bench.show_form()

    def _focus(self, widget: Widget) -> None:
        self.screen_stack[0].set_focus(widget)
        self.bench.mark_focus()  # Doing it at once puts it in the same frame.

    def on_descendant_focus(self) -> None:
        self.bench.mark_focus()
        self._show_help()

    def _show_help(self) -> None:
        if self.screen_stack and self.footer.is_running:
            self.footer.call_after_refresh(self.footer.follow, self.screen_stack[0])

    @guarded
    async def _redraw_if_stale(self) -> None:
        watched = self.watching.in_view
        is_key_pending = time.monotonic() < self.keys.last_key + KEY_SECONDS < self._drawn_at + MAX_STALE_SECONDS
        if not self._is_stale or is_key_pending or not watched:
            return
        self._drawn_at = time.monotonic()
        self._is_stale = False
        self.top_bar.device = watched.state.device
        tab = self.tabs.visible_content
        if isinstance(tab, ResultsTab | ItemsTab):
            await tab.show(watched)
        elif tab is self.bench:
            self._is_stale = not self.bench.show_run(watched, self.watching)
        self._show_help()

    @guarded
    async def action_tab(self, name: str) -> None:
        self.top_bar.tab = name
        self._is_stale = True
        self.bench.set_class(name == "live", "watching")
        lazy_tabs = {"results": ResultsTab, "items": ItemsTab, "runs": partial(RunsTab, self.root)}
        if name in lazy_tabs and not self.tabs.query(f"#{name}"):  # Waiting until now speeds up the first paint.
            await self.tabs.add_content(lazy_tabs[name](), id=name)  # type: ignore[operator]
        self.tabs.current = "bench" if name == "live" else name
        tab = self.tabs.get_widget_by_id(name)
        self._focus(tab if tab.can_focus else tab.query_one(List))
        if isinstance(tab, RunsTab) and tab.lines and not self.keys.waiting:
            tab.call_after_refresh(tab.show)  # The list as it was is drawn first.
        elif isinstance(tab, ResultsTab | ItemsTab | RunsTab):
            await tab.show(self.watching.in_view)

    async def action_panel(self, number: int) -> None:
        if self.top_bar.tab != "bench":
            await self.action_tab("bench")
        self._focus(self.bench.focus_targets[number - 1])

    async def _show_form(self, panel: int = 1) -> None:
        self.bench.show_form()
        await self.action_panel(panel)

    @with_dialogs
    async def on_start_choice(self, choice: StartChoice) -> None:
        if await choice.set_up(self, self.form):
            await self._show_form(3 if self.form.kind == "shrink" else 1)

    @guarded
    async def action_start(self) -> None:
        await self._start(self.form.specs())

    async def _start(self, specs: Sequence[Spec]) -> None:
        if not (new := [spec for spec in specs if not self.watching.is_active(spec)]):
            return notify(self, "That is running already.")
        runs = []
        try:
            for spec in new:
                runs.append(await engine.start(spec, runs_dir=self.root, linger=self.linger))
        finally:
            self._watch(runs)
        # On a wide screen the focus stays where it is, ready for the next tweak.
        if self.top_bar.is_narrow or self.tabs.current != "bench":
            await self.action_tab("live")

    def _watch(self, runs: Sequence[Run]) -> None:
        for watched in self.watching.add(runs):
            self.run_worker(partial(self._follow, watched), group=watched.run.id, exclusive=True)
        self._is_stale = True

    @guarded
    async def _follow(self, watched: Watched) -> None:
        await watched.follow(partial(setattr, self, "_is_stale", True))

    def action_stop(self) -> None:
        if watched := self.watching.in_view:
            self._confirm_stop([other.run for other in watched.sweep if other.state.status in ACTIVE])

    @with_dialogs
    async def _confirm_stop(self, runs: Sequence[Run]) -> None:
        if not (active := [run for run in runs if run.status in ACTIVE]):
            return notify(self, "That run is not running.")
        what = f"run {active[0].id}" if len(active) == 1 else f"the {len(active)} runs of this sweep"
        if await self.push_screen_wait(Confirm(f"Stop {what}? It can be resumed.")):
            for run in reversed(active):  # Otherwise the worker would begin the next.
                await engine.stop(run)

    @guarded
    async def action_resume(self) -> None:
        if watched := self.watching.in_view:
            await self._resume(*(other.run for other in watched.sweep))

    async def _resume(self, *runs: Run) -> None:
        for run in runs:
            await engine.resume(run, linger=self.linger)
        self._watch(runs)
        await self.action_tab("live")

    @guarded
    async def action_chosen_run(self, verb: str) -> None:
        """Act on the run that is highlighted in the Runs tab."""
        if (line := self.tabs.query_one(RunsTab).chosen) is None:
            return
        match verb:
            case "stop":
                self._confirm_stop([line.run])
            case "load":
                self.form.load_spec(line.run.spec)
                await self._show_form()
            case "resume":
                await self._resume(line.run)
            case _:
                self._watch([line.run])
                await self.action_tab("results" if line.run.status == "done" else "live")

    @with_dialogs
    async def action_preset(self) -> None:
        if await load_preset(self, self.form):
            await self._show_form()

    @with_dialogs
    async def action_save(self) -> None:
        await save_preset(self, self.form)

    @guarded
    async def action_command(self) -> None:
        command = self.form.command()
        self.copy_to_clipboard(command)
        self.push_screen(Page("The same from a shell (copied, if the terminal allows)", plain(command)))

    @with_dialogs
    async def action_next(self) -> None:
        if not (watched := self.watching.in_view):
            return
        offers = {name: step.about for name, step in watched.next_steps.items()}
        name = await pick(self, "next", f"After this {watched.spec.kind}:", offers)
        if name == REPORT:
            await save_report(self, watched.run, "html")
        elif name == EXPORT:
            await self._export(watched, with_reports=False)
        elif name and (values := watched.next_steps[name].values):
            self.form.load_runs(without_unused_keys(values))
            await self._show_form(1 if self.form.kind == "probe" else 3)

    @with_dialogs
    async def action_export(self) -> None:
        watched = self.watching.in_view
        is_form = self.top_bar.tab == "bench" and not self.bench.live.has_focus_within
        if watched and is_form:
            with suppress(InputError):
                is_form = self.form.spec() != watched.spec
        await self._export(None if is_form else watched)

    @with_dialogs
    async def action_export_candidate(self) -> None:
        await self._export(self.watching.in_view, with_reports=False)

    async def _export(self, watched: Watched | None, *, with_reports: bool = True) -> None:
        """Offer the models of a run, or else those that the bench is set to, and the reports of the run in view."""
        if watched:
            saved = getattr(watched.result, "out", None)
            whose = f"of the run in view, which saved {saved}" if saved else "of the run in view"
            sweep = sorted(watched.sweep, key=lambda other: other is not watched)
            models = [model for other in sweep for model in model_exports(other.spec, watched.candidate, other.run)]
        else:
            whose = "as the bench is set"
            models = model_exports(self.form.specs(only_cursor=True)[0])
        in_view = self.watching.in_view
        finished = in_view.run if with_reports and in_view and in_view.result else None
        if spec := await ask_export(self, models, whose, finished):
            await self._start([spec])
            notify(self, f"Exporting to {getattr(spec, 'out', '')}")

    def action_settings(self) -> None:
        self.push_screen(SettingsDialog(self.form))

    def action_help(self) -> None:
        self.push_screen(help_page(type(self)))
