"""Several runs as one: a sweep, a spec that holds `[[runs]]`, and `summary`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from prunelab import engine
from prunelab.cli.options import AsJson, RunsDir, Verbose, root_of
from prunelab.cli.output import say, show_json, show_outline
from prunelab.cli.watching import announce_fetching, exit_code, follow, missed_limit, tell_unfinished
from prunelab.errors import InputError
from prunelab.report.jobs.dispatch import outline_of
from prunelab.report.redaction import Redaction
from prunelab.report.text import printable
from prunelab.results.summary import Summary
from prunelab.runs.folder import MAX_NAME, Run, all_runs, find_run
from prunelab.specs.jobs import Spec


@dataclass(frozen=True)
class Manner:
    """How a command starts its runs and shows them."""

    root: Path
    name: str
    detach: bool
    as_json: bool
    verbose: bool


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Runs")(summary)


def summary(
    context: typer.Context,
    names: Annotated[list[str], typer.Argument(metavar="RUN...")],
    out: Annotated[Path | None, typer.Option(help="File to write: .json, .md, .png or .pdf.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    runs_dir: RunsDir = None,
) -> None:
    """Put several prunes, probes or studies into one table and one figure."""
    from prunelab.report.summary.building import summary_of, write_summary

    runs = list(dict.fromkeys(find_run(name, root_of(context, runs_dir)) for name in names))
    found = summary_of(runs)
    if out:
        write_summary(Redaction.of(*runs)(found), out, overwrite=overwrite)
    if as_json:
        show_json(found.model_dump())
    elif out:
        print(printable(out))
    else:
        _show(found, verbose=verbose)


def _show(found: Summary, *, verbose: bool) -> None:
    from prunelab.report.summary.tables import summary_outline

    show_outline(summary_outline(found), verbose=verbose)


def run_series(specs: Sequence[Spec], manner: Manner) -> None:
    """All are queued at once, so they go on if the terminal closes."""
    runs, as_json = [_queued(spec, manner.root) for spec in specs], manner.as_json
    for number, run in enumerate(runs if manner.name else [], 1):
        run.rename(f"{manner.name[: MAX_NAME - 4]}-{number}")
    if manner.detach:
        show_json([run.summary() for run in runs]) if as_json else print(*(run.id for run in runs), sep="\n")
        return say("Follow each with `prunelab attach RUN`.")
    for number, run in enumerate(runs, 1):
        say(f"Run {run.id}, {number} of {len(runs)}: {Path(run.spec.model).name}", "dim")
        left = follow(run, also_stops=runs[number:])
        if run.status != "done":
            tell_unfinished(run, left=left)
        elif missed := missed_limit(run.typed_result()):
            say(missed)
        if left:
            break
    if as_json:
        show_json([run.document() for run in runs])
    if any(run.status != "done" for run in runs):
        say("The same command goes on with the runs that are not done.")
    elif not as_json:
        _show_results(runs, verbose=manner.verbose)
    raise typer.Exit(max(exit_code(run, run.status) for run in runs))


def _queued(spec: Spec, root: Path) -> Run:
    """An unfinished run of the same spec goes on. A finished one lends its cells to a new run, if nothing changed."""
    announce_fetching(spec)
    for run in all_runs(root):
        with suppress(InputError):  # another run's damaged spec is no concern of this one
            if run.spec != spec:
                continue
            if run.status not in ("done", "failed"):
                asyncio.run(engine.resume(run))
                return run
            break
    return asyncio.run(engine.start(spec, runs_dir=root))


def _show_results(runs: Sequence[Run], *, verbose: bool) -> None:
    from prunelab.report.summary.building import summary_of

    try:
        _show(summary_of(runs), verbose=verbose)
    except InputError:  # they are not of one kind that a summary takes
        for run in runs:
            show_outline(outline_of(run.typed_result()), verbose=verbose)
    else:
        say(f"`prunelab summary {' '.join(run.id for run in runs)} --out figure.png` draws them.", "dim")
