"""Following runs from the terminal, and ending with their results and an exit code."""

import asyncio
import signal
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from prunelab import engine
from prunelab.cli.output import BAD_INPUT, FAILED, GATE_MISSED, INTERRUPTED, say, show_json, show_outline
from prunelab.errors import InputError
from prunelab.report.runs import outline_of
from prunelab.report.text import printable
from prunelab.results.events import Event
from prunelab.results.probe import ProbeResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.events import RunState, time_left
from prunelab.runs.folder import ACTIVE, Run
from prunelab.specs.jobs import Spec

LINE_SECONDS = 10


async def _events(run: Run, state: RunState) -> AsyncIterator[Event]:
    """Yield a run's events as they are applied to `state`, and print each new note."""
    async for event in engine.follow(run):
        known_notes = len(state.notes)
        state.apply(event)
        yield event
        for note in state.notes[known_notes:]:
            say(f"Note: {note}")


async def _show_bars(run: Run, state: RunState) -> None:
    """Show one bar for the whole run and one for its current stage, on a terminal."""
    name, figures = (TextColumn(form, markup=False) for form in ("{task.description}", "{task.fields[count]}"))
    with Progress(name, BarColumn(), figures, console=Console(stderr=True), transient=True) as bars:
        whole, stage = (bars.add_task("", total=None, count="") for _ in range(2))
        async for _ in _events(run, state):
            done, total = state.finished_cells, state.planned
            count = f"{done}/{total}  {time_left(state.seconds_left)}"
            bars.update(whole, description="In all", completed=done, total=total, count=count, visible=total > 1)
            count = f"{state.done}/{state.total}  {time_left(state.stage_seconds_left)}" if state.total else ""
            description = printable(state.stage or state.status.capitalize())
            bars.update(stage, description=description, completed=state.done, total=state.total or 1, count=count)


async def _show_lines(run: Run, state: RunState) -> None:
    """Print a line for each new stage, and one now and then within it, for a log."""
    stage, printed_at = "", 0.0
    async for event in _events(run, state):
        if event["event"] == "progress" and (state.stage != stage or time.monotonic() - printed_at > LINE_SECONDS):
            stage, printed_at = state.stage, time.monotonic()
            cells = f"[{state.finished_cells}/{state.planned}] " if state.planned > 1 else ""
            steps = f" {state.done}/{state.total}" if state.total else ""
            say(f"{cells}{state.stage}{steps}  {time_left(state.seconds_left)}".rstrip())


async def _stop_all(runs: Sequence[Run]) -> None:
    for run in reversed(runs):  # Otherwise the worker would begin the next.
        await engine.stop(run)


async def _follow(run: Run, to_stop: Sequence[Run]) -> RunState:
    """Show a run's progress until it ends, and return its last state, which is an active one if the user left.

    The first signal stops the runs in `to_stop` if there are any, and the next one leaves.
    """
    state = RunState()
    show = _show_bars if sys.stderr.isatty() else _show_lines
    following = asyncio.create_task(show(run, state))
    stopping: list[asyncio.Task[None]] = []

    def interrupt() -> None:
        if stopping or not to_stop:
            following.cancel()
        else:
            say("Stopping after the current batch. Ctrl-C again leaves at once.")
            stopping.append(asyncio.create_task(_stop_all(to_stop)))

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    with suppress(asyncio.CancelledError):
        await following
    return state


def watch(run: Run, *, as_json: bool, verbose: bool, stops: bool = True) -> NoReturn:
    state = asyncio.run(_follow(run, [run] if stops else []))
    document = run.document()
    if as_json:
        show_json(document)
    if as_json or document["status"] != "done":
        _report_trouble(run, document["status"], has_left=state.status in ACTIVE)
    else:
        result = run.typed_result()
        show_outline(outline_of(result), verbose=verbose, stderr_notes=state.notes)
        hint = "" if verbose else ", and `attach` with --verbose shows all"
        say(f"`prunelab report {run.id}` writes a page{hint}.", "dim")
        if isinstance(result, ShrinkResult) and (len(result.frontier) > 1 or not result.out):
            say(f"`prunelab export {run.id} --point N --out PATH` saves candidate N.", "dim")
    raise typer.Exit(exit_code(run, document["status"]))


def watch_series(runs: Sequence[Run], *, as_json: bool, verbose: bool) -> NoReturn:
    for index, run in enumerate(runs):
        say(f"Run {run.id}, {index + 1} of {len(runs)}: {Path(run.spec.model).name}", "dim")
        has_left = asyncio.run(_follow(run, runs[index:])).status in ACTIVE
        _report_trouble(run, run.status, has_left=has_left)
        if has_left:
            break
    if as_json:
        show_json([run.document() for run in runs])
    if any(run.status != "done" for run in runs):
        say("The same command goes on with the runs that are not done.")
    elif not as_json:
        _show_results(runs, verbose=verbose)
    raise typer.Exit(max(exit_code(run, run.status) for run in runs))


def _show_results(runs: Sequence[Run], *, verbose: bool) -> None:
    from prunelab.report.summary import summary_of, summary_outline

    try:
        show_outline(summary_outline(summary_of(runs)), verbose=verbose)
    except InputError:  # They are not of one kind that a summary takes.
        for run in runs:
            show_outline(outline_of(run.typed_result()), verbose=verbose)
    else:
        say(f"`prunelab summary {' '.join(run.id for run in runs)} --out figure.png` draws them.", "dim")


def _missed_limit(run: Run) -> str | None:
    """Return why a finished run's budget or gate is not met, or None if it is met or there is none."""
    result = run.typed_result()
    if isinstance(result, ProbeResult) and result.gate and result.gate.failures:
        return f"Gate {result.gate.verdict or 'missed'}: " + ". ".join(result.gate.failures)
    if isinstance(result, ShrinkResult | PruneResult) and result.verdict not in (None, "met"):
        return f"Budget {result.verdict}: {result.reason}"
    return None


def exit_code(run: Run, status: str) -> int:
    if status == "done":
        return GATE_MISSED if _missed_limit(run) else 0
    if status == "failed":
        return BAD_INPUT if run.attempt.failure.get("bad_input") else FAILED
    return INTERRUPTED


def _report_trouble(run: Run, status: str, *, has_left: bool) -> None:
    """Say why a run did not finish, or which limit it missed."""
    if status == "failed":
        say(f"Error: {run.document()['error']}", "red")
    elif status != "done":
        why = ": its worker has died" if status == "interrupted" else ""
        say(f"Run {run.id} is {status}{why}. Go on with `prunelab {'attach' if has_left else 'resume'} {run.id}`.")
    elif missed := _missed_limit(run):
        say(missed)


def announce_fetching(spec: Spec) -> None:
    if spec.slurm:
        say("Fetching what the run needs, before it goes to Slurm.", "dim")


def show_queued(runs: Sequence[Run], *, as_json: bool) -> None:
    """Name the runs that were queued with --detach."""
    for note in dict.fromkeys(note for run in runs for note in run.attempt.slurm_notes):
        say(f"Note: {note}")
    if as_json:
        return show_json([run.summary() for run in runs] if runs[1:] else runs[0].summary())
    print(*(run.id for run in runs), sep="\n")
    say("Follow each with `prunelab attach RUN`." if runs[1:] else f"Follow it with `prunelab attach {runs[0].id}`.")
