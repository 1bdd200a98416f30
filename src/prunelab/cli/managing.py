"""The commands that work on existing runs."""

import asyncio
import time
from pathlib import Path
from typing import Annotated

import typer

from prunelab import engine
from prunelab.cli import launched
from prunelab.cli.options import AsJson, Detach, RunName, RunsDir, Verbose
from prunelab.cli.output import FAILED, confirm, say, show_json, show_line, show_outline, show_tables
from prunelab.cli.watching import announce_fetching, show_queued, watch
from prunelab.errors import InputError
from prunelab.report.formats import REPORT_FORMATS, write_report
from prunelab.report.jobs.items import is_torn, read_rows, torn_note
from prunelab.report.outline import Table
from prunelab.report.redaction import Redaction
from prunelab.report.runs import run_lines
from prunelab.report.text import binary_size
from prunelab.runs import presence, storage
from prunelab.runs.folder import ACTIVE, Run, find_run, list_runs, runs_dir
from prunelab.runs.launchers import current_launch

PATIENCE_SECONDS = 5
RunNames = Annotated[list[str], typer.Argument(metavar="RUN...")]
NameArgument = Annotated[str, typer.Argument(metavar="NAME")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")]


def register(app: typer.Typer) -> None:
    for command in (runs, attach, stop, resume, report, compare, rename, rm, clean, summary):
        app.command(rich_help_panel="Runs")(command)


def runs(as_json: AsJson = False, root: RunsDir = None) -> None:
    """List the runs, newest first."""
    root = runs_dir(root)
    if as_json:
        return show_json(list_runs(root))
    if not (lines := run_lines(root)):
        return say(f"There are no runs in {root}. Try `prunelab run shrink-digits`.")
    columns = ["status", "job", "model", "method", "budget", "result"]
    rows = [[f"{line.run.id} {line.name}".strip(), *(getattr(line, key) for key in columns)] for line in lines]
    show_tables([Table(str(root), ["run", *columns], rows)])


def rename(name: RunName, new_name: NameArgument, as_json: AsJson = False, root: RunsDir = None) -> None:
    """Give a run a name to find it by."""
    run = find_run(name, runs_dir(root))
    run.rename(new_name)
    sentence = f"Run {run.id} is now called {run.name}." if run.name else f"Run {run.id} now has no name."
    confirm(sentence, run.summary(), as_json=as_json)


def attach(name: RunName, as_json: AsJson = False, verbose: Verbose = False, root: RunsDir = None) -> None:
    """Follow a run and show its result. Ctrl-C leaves it running."""
    run = find_run(name, runs_dir(root))
    say(f"Run {run.id}: {run.spec.kind}, {run.status}", "dim")
    watch(run, as_json=as_json, verbose=verbose, stops=False)


def stop(name: RunName, as_json: AsJson = False, root: RunsDir = None) -> None:
    """Stop a run after its current batch, and wait until it has."""
    run = find_run(name, runs_dir(root))
    asyncio.run(engine.stop(run))
    _await_stop(run)
    confirm(f"Run {run.id} is {run.status}.", run.summary(), as_json=as_json)


def _await_stop(run: Run) -> None:
    started, has_said = time.monotonic(), False
    while run.status in ACTIVE:
        if frozen := next(filter(None, map(presence.suspended_pid, run.attempt.live_workers())), None):
            say(
                f"The worker of run {run.id} is frozen, so it cannot stop. `kill -CONT {frozen}` lets it save and "
                f"stop; `kill -KILL {frozen}` ends it at its last checkpoint.",
                "red",
            )
            raise typer.Exit(FAILED)
        if not has_said and time.monotonic() - started > PATIENCE_SECONDS:
            has_said = True
            workers = "; ".join(" process ".join(path.read_text().split()[:2]) for path in run.attempt.live_workers())
            say(f"Waiting for the current batch ({workers}). If it hangs, kill that process and resume.")
        time.sleep(engine.POLL_SECONDS)


def _sound_run(name: str, root: Path | None) -> Run:
    """Find a run, and make its items.jsonl anew if that is damaged."""
    run = find_run(name, runs_dir(root))
    if is_torn(run):
        say(f"Note: items.jsonl of run {run.id} is damaged, so it is made anew from the saved answers.")
        asyncio.run(engine.resume(run))
        asyncio.run(engine.wait(run))
        for note in torn_note(run, read_rows(run)):
            say(f"Note: that failed ({run.attempt.error or 'it was stopped'}) {note}")
    return run


def resume(
    name: RunName,
    device: Annotated[str | None, typer.Option(help="Go on with these devices instead.")] = None,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    root: RunsDir = None,
) -> None:
    """Go on with a stopped, interrupted or failed run."""
    run = find_run(name, runs_dir(root))
    if run.status == "done" and engine.is_damaged(run):
        say(f"Note: the result of run {run.id} is damaged, so it is made anew from its saved parts.")
    if launch := current_launch():
        launched.resume(launch, run, device, detach=detach, as_json=as_json, verbose=verbose)
    if not device and run.status not in (*ACTIVE, "done"):
        announce_fetching(run.spec)
    asyncio.run(engine.resume(run, device=device))
    if detach:
        return show_queued([run], as_json=as_json)
    watch(run, as_json=as_json, verbose=verbose)


def report(
    name: RunName,
    out: Annotated[Path | None, typer.Option(help="File or folder to write; the run's folder by default.")] = None,
    form: Annotated[
        str | None, typer.Option("--format", help=f"{', '.join(REPORT_FORMATS)}; by --out's ending, or html.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    root: RunsDir = None,
) -> None:
    """Write a run's report: one self-contained page, or tables and figures."""
    run = _sound_run(name, root)
    files = [str(path) for path in write_report(run, out, form, overwrite=overwrite)]
    if as_json:
        show_json(run.summary() | {"files": files})
    else:
        show_line("\n".join(files))


def compare(a: RunName, b: RunName, as_json: AsJson = False, root: RunsDir = None) -> None:
    """Show how the second run differs from the first, in its settings and its results."""
    from prunelab.report.compare import compare_runs, comparison_outline

    comparison = compare_runs(_sound_run(a, root), _sound_run(b, root))
    if as_json:
        show_json(comparison.model_dump())
    else:
        show_outline(comparison_outline(comparison))


def summary(
    names: RunNames,
    out: Annotated[Path | None, typer.Option(help="File to write: .json, .md, .png or .pdf.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    root: RunsDir = None,
) -> None:
    """Put several prunes, probes or studies into one table and one figure."""
    from prunelab.report.summary import summary_of, summary_outline, write_summary

    chosen = list(dict.fromkeys(find_run(name, runs_dir(root)) for name in names))
    result = summary_of(chosen)
    if out:
        write_summary(Redaction.of(*chosen)(result), out, overwrite=overwrite)
    if as_json:
        show_json(result.model_dump())
    elif out:
        show_line(out)
    else:
        show_outline(summary_outline(result), verbose=verbose)


def rm(names: RunNames, as_json: AsJson = False, root: RunsDir = None) -> None:
    """Remove runs that are not active, and what only they use of the caches. Exported models stay."""
    chosen = list(dict.fromkeys(find_run(name, runs_dir(root)) for name in names))
    total = 0
    for run in chosen:
        try:
            freed = storage.remove_run(run)
        except OSError as error:
            raise InputError(f"Cannot remove {run.path}: {error.strerror}.") from error
        total += freed
        say(f"Removed {run.id}, which freed {binary_size(freed)}.")
    if as_json:
        show_json({"removed": [run.id for run in chosen], "bytes": total})


def clean(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be freed, and delete nothing.")] = False,
    as_json: AsJson = False,
    root: RunsDir = None,
) -> None:
    """Free cached cells, fine-tuned models and temporary files that no run needs."""
    try:
        freed = storage.clean(runs_dir(root), dry_run=dry_run)
    except OSError as error:
        raise InputError(f"Cannot remove {error.filename}: {error.strerror}.") from error
    total = sum(freed.values())
    by_key = {kind.replace(" ", "_").replace("-", "_"): size for kind, size in freed.items()}
    parts = ", ".join(f"{binary_size(size)} of {kind}" for kind, size in freed.items())
    sentence = f"{'Would free' if dry_run else 'Freed'} {binary_size(total)}: {parts}."
    confirm(sentence, {"dry_run": dry_run, "bytes": total, "freed": by_key}, as_json=as_json)
