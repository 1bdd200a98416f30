"""The commands that work on existing runs."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from prunelab.cli.options import AsJson, Detach, RunName, RunsDir, root_of
from prunelab.cli.output import say, show, show_json
from prunelab.cli.watching import leave, watch
from prunelab.errors import InputError
from prunelab.report.formats import FORMATS, write_report
from prunelab.report.tables import Table
from prunelab.report.terminal import rich_page, rich_table
from prunelab.report.text import printable
from prunelab.runs import engine
from prunelab.runs.folder import find_run, list_runs, remove_run


def register(app: typer.Typer) -> None:
    for command in (runs, attach, stop, resume, report, compare, rm):
        app.command(rich_help_panel="Runs")(command)


def runs(context: typer.Context, as_json: AsJson = False, runs_dir: RunsDir = None) -> None:
    """List the runs, newest first."""
    summaries = list_runs(root := root_of(context, runs_dir))
    if as_json:
        show_json(summaries)
    elif not summaries:
        say(f"There are no runs in {root}. Try `prunelab run plateau-demo`.")
    else:
        rows = [
            [
                each["run"],
                each["status"],
                each["kind"] or "?",
                Path(each["model"] or "?").name,
                each.get("error", "")[:90],
            ]
            for each in summaries
        ]
        show(rich_table(Table(str(root), ["run", "status", "kind", "model", ""], rows)))


def attach(context: typer.Context, name: RunName, as_json: AsJson = False, runs_dir: RunsDir = None) -> None:
    """Follow a run and show its result. Ctrl-C leaves it running."""
    run = find_run(name, root_of(context, runs_dir))
    say(f"Run {run.id}: {run.spec.kind}, {run.status}", "dim")
    watch(run, as_json=as_json, stops=False)


def stop(context: typer.Context, name: RunName, as_json: AsJson = False, runs_dir: RunsDir = None) -> None:
    """Stop a run after the batch in hand, and wait until it has."""
    run = find_run(name, root_of(context, runs_dir))
    asyncio.run(engine.stop(run))
    status = asyncio.run(engine.wait(run))["status"]
    if as_json:
        show_json(run.summary())
    else:
        say(f"Run {run.id} is {status}.")


def resume(
    context: typer.Context,
    name: RunName,
    device: Annotated[str | None, typer.Option(help="Go on with these devices instead.")] = None,
    detach: Detach = False,
    as_json: AsJson = False,
    runs_dir: RunsDir = None,
) -> None:
    """Go on with a stopped, interrupted or failed run."""
    run = find_run(name, root_of(context, runs_dir))
    asyncio.run(engine.resume(run, device=device))
    (leave if detach else watch)(run, as_json=as_json)


def report(
    context: typer.Context,
    name: RunName,
    out: Annotated[Path | None, typer.Option(help="File or folder to write; the run's folder by default.")] = None,
    form: Annotated[
        str | None, typer.Option("--format", help=f"{', '.join(FORMATS)}; by --out's ending, or html.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")] = False,
    as_json: AsJson = False,
    runs_dir: RunsDir = None,
) -> None:
    """Write a run's report: one self-contained page, or tables and figures."""
    run = find_run(name, root_of(context, runs_dir))
    files = [str(path) for path in write_report(run, out, form, overwrite=overwrite)]
    if as_json:
        show_json(run.summary() | {"files": files})
    else:
        print(printable("\n".join(files)))


def compare(context: typer.Context, a: RunName, b: RunName, as_json: AsJson = False, runs_dir: RunsDir = None) -> None:
    """Show the second run minus the first, paired and with intervals."""
    from prunelab.report.compare import compare_runs, comparison_table  # SciPy is slow to import

    root = root_of(context, runs_dir)
    comparison = compare_runs(find_run(a, root), find_run(b, root))
    if as_json:
        show_json(comparison)
    else:
        show(rich_page([comparison_table(comparison)], [f"Warning: {each}" for each in comparison["warnings"]]))


def rm(
    context: typer.Context,
    names: Annotated[list[str], typer.Argument(metavar="RUN...")],
    as_json: AsJson = False,
    runs_dir: RunsDir = None,
) -> None:
    """Remove runs that are not active. Exported models stay."""
    chosen = list(dict.fromkeys(find_run(name, root_of(context, runs_dir)) for name in names))
    for run in chosen:
        try:
            remove_run(run)
        except OSError as error:
            raise InputError(f"Cannot remove {run.path}: {error.strerror}.") from error
        say(f"Removed {run.id}.")
    if as_json:
        show_json({"removed": [run.id for run in chosen]})
