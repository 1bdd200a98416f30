"""Following a run from the terminal, and ending with its result and exit code."""

import asyncio
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from prunelab import engine
from prunelab.cli.output import say, show_json, show_outline
from prunelab.report.jobs.dispatch import outline_of
from prunelab.report.text import printable
from prunelab.results.events import Event
from prunelab.results.jobs import JobResult
from prunelab.results.probe import ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.events import EventReader
from prunelab.runs.folder import Run
from prunelab.runs.state import RunState, time_left
from prunelab.specs.jobs import Spec

FAILED, BAD_INPUT, GATE_MISSED, INTERRUPTED = 1, 2, 3, 130
LINE_SECONDS = 10


class Bars:
    """On a terminal: the whole run, and the stage in hand."""

    def __init__(self) -> None:
        text = [TextColumn(form, markup=False) for form in ("{task.description}", "{task.fields[count]}")]
        self.progress = Progress(text[0], BarColumn(), text[1], console=Console(stderr=True), transient=True)
        self.cells, self.stage = (self.progress.add_task("", total=None, count="") for _ in range(2))
        self.progress.start()

    def update(self, event: Event, state: RunState) -> None:
        count = f"{state.finished_cells}/{state.planned}  {time_left(state.seconds_left)}"
        done, total = state.finished_cells, state.planned
        self.progress.update(
            self.cells, description="In all", completed=done, total=total, count=count, visible=total > 1
        )
        count = f"{state.done}/{state.total}  {time_left(state.stage_seconds_left)}" if state.total else ""
        stage = printable(state.stage or state.status.capitalize())
        self.progress.update(self.stage, description=stage, completed=state.done, total=state.total or 1, count=count)

    def close(self) -> None:
        self.progress.stop()


class ProgressLines:
    """Elsewhere: a line for each new stage, and one now and then within it."""

    def __init__(self) -> None:
        self.stage, self.printed = "", 0.0

    def update(self, event: Event, state: RunState) -> None:
        is_due = state.stage != self.stage or time.monotonic() - self.printed > LINE_SECONDS
        if event["event"] == "progress" and is_due:
            self.stage, self.printed = state.stage, time.monotonic()
            cells = f"[{state.finished_cells}/{state.planned}] " if state.planned > 1 else ""
            steps = f" {state.done}/{state.total}" if state.total else ""
            say(f"{cells}{state.stage}{steps}  {time_left(state.seconds_left)}".rstrip())

    def close(self) -> None:
        pass


async def _stop_all(runs: Sequence[Run]) -> None:
    for run in reversed(runs):  # or the worker would begin the next
        await engine.stop(run)


async def _watch(run: Run, *, stops: bool, also_stops: Sequence[Run]) -> bool:
    """Whether the user interrupted. If `stops`, the first signal stops the run and the second only leaves."""
    state, loop, this = RunState(), asyncio.get_running_loop(), asyncio.current_task()
    assert this is not None
    stopping: list[asyncio.Task[None]] = []

    def interrupt() -> None:
        if stopping or not stops:
            this.cancel()
        else:
            say("Stopping after the batch in hand. Ctrl-C again leaves at once.")
            stopping.append(asyncio.create_task(_stop_all([run, *also_stops])))

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, interrupt)
    view = Bars() if sys.stderr.isatty() else ProgressLines()
    try:
        async for event in engine.follow(run):
            known_notes = len(state.notes)
            state.apply(event)
            view.update(event, state)
            for note in state.notes[known_notes:]:
                say(f"Note: {note}")
    except asyncio.CancelledError:
        return True
    finally:
        view.close()
    return False


def follow(run: Run, *, stops: bool = True, also_stops: Sequence[Run] = ()) -> bool:
    """Show its progress until it ends. Returns whether the user left before that."""
    return asyncio.run(_watch(run, stops=stops, also_stops=also_stops))


def watch(run: Run, *, as_json: bool, verbose: bool = False, stops: bool = True) -> NoReturn:
    left = follow(run, stops=stops)
    document = run.document()
    if as_json:
        show_json(document)
    if document["status"] != "done":
        tell_unfinished(run, left=left)
    elif as_json:
        if missed := missed_limit(run.typed_result()):
            say(missed)
    else:
        outline = outline_of(result := run.typed_result())
        show_outline(outline, verbose=verbose, told=_notes_in(run))
        say(
            f"`prunelab report {run.id}` writes a page"
            + ("." if verbose else ", and `attach` with --verbose shows all."),
            "dim",
        )
        if isinstance(result, ShrinkResult) and (len(result.frontier) > 1 or not result.out):
            say(f"`prunelab export {run.id} --point N --out PATH` saves row N.", "dim")
    raise typer.Exit(exit_code(run, document["status"]))


def _notes_in(run: Run) -> set[str]:
    return {event["text"] for event in EventReader(run.path / "events").read() if event["event"] == "note"}


def missed_limit(result: JobResult) -> str | None:
    """Return why the result's budget or gate is not met, or None if it is met or there is none."""
    if isinstance(result, ProbeResult) and result.gate and result.gate.failures:
        return f"Gate {result.gate.verdict or 'missed'}: " + ". ".join(result.gate.failures)
    if isinstance(result, ShrinkResult | PruneResult) and result.verdict not in (None, "met"):
        return f"Budget {result.verdict}: {result.reason}"
    return None


def exit_code(run: Run, status: str) -> int:
    if status == "done":
        return GATE_MISSED if missed_limit(run.typed_result()) else 0
    if status == "failed":
        return BAD_INPUT if (run.attempt.failure or {}).get("bad_input") else FAILED
    return INTERRUPTED


def tell_unfinished(run: Run, *, left: bool) -> None:
    if (status := (document := run.document())["status"]) == "failed":
        say(f"Error: {document['error']}", "red")
    else:
        why = ": its worker has died" * (status == "interrupted")
        say(f"Run {run.id} is {status}{why}. Go on with `prunelab {'attach' if left else 'resume'} {run.id}`.")


def announce_fetching(spec: Spec) -> None:
    if spec.slurm:
        say("Fetching what the run needs, before it goes to Slurm.", "dim")


def leave(run: Run, *, as_json: bool) -> None:
    for note in run.attempt.slurm_notes:
        say(f"Note: {note}")
    if as_json:
        show_json(run.summary())
    else:
        print(run.id)
        say(f"Follow it with `prunelab attach {run.id}`.")
