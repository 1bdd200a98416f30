"""`run`, `export` and the job commands, which build specs and start a run for each."""

import asyncio
import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from prunelab import engine
from prunelab.cli import launched, options
from prunelab.cli.options import AsJson, Detach, RunName, RunsDir, Verbose, flags_for, with_flags
from prunelab.cli.output import say
from prunelab.cli.watching import announce_fetching, show_queued, watch, watch_series
from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.folder import MAX_NAME, Run, all_runs, checked_name, find_run, runs_dir
from prunelab.runs.launchers import current_launch
from prunelab.specs.jobs import KINDS, TABLE_KEYS, ShrinkSpec, Spec
from prunelab.specs.load import read_runs, specs_of
from prunelab.specs.settings import Job
from prunelab.specs.shrinking import candidate_spec

JOB_HELP = {
    "shrink": "Make a model meet a budget of size, speed or quality, and export it.",
    "finetune": "Fit a pretrained image model to your classes.",
    "study": "Test whether any way of choosing what to remove beats magnitude (the selection plateau).",
    "prune": "Prune a model, measure it, and export it.",
    "probe": "Tell what a compressed language model has lost, on general prompts or on your own data.",
}


def register(app: typer.Typer) -> None:
    shared = [option for option in inspect.signature(_launch).parameters.values() if option.kind == option.KEYWORD_ONLY]
    app.command("run")(with_flags(run, flags_for(Job, [key for key in Job.model_fields if key != "model"]) + shared))
    for kind, table in KINDS.items():
        flags = flags_for(table, [key for key in table.model_fields if key not in TABLE_KEYS])
        command = with_flags(partial(_launch, [{"kind": kind}]), flags)
        app.command(kind, help=JOB_HELP[kind], no_args_is_help=True)(command)
    app.command(rich_help_panel="Runs")(export)


def run(source: options.SpecSource, **flags: Any) -> None:
    """Run a preset or a TOML spec."""
    _launch(read_runs(source), **flags)


def _launch(
    bases: Sequence[Json],
    *,
    settings: options.Settings = None,
    name: options.NewName = "",
    detach: Detach = False,
    dry_run: options.DryRun = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    root: RunsDir = None,
    **flags: Any,
) -> None:
    """Start the runs that `bases` describe, as changed by the flags. The keyword parameters are every job's options."""
    specs = [spec for base in bases for spec in specs_of(base, options.given(flags), settings or [])]
    root = runs_dir(root)
    checked_name(name)
    if dry_run:
        from prunelab.cli.dry_run import show_dry_runs  # No other command loads the readers of data.

        return show_dry_runs(specs, root, as_json=as_json)
    if len(specs) == 1:
        return _start(specs[0], root, name, detach=detach, as_json=as_json, verbose=verbose)
    if launch := current_launch():
        raise InputError(
            f"This spec holds {len(specs)} runs, and {launch.launcher} works on one. Start each by itself."
        )
    # All are queued at once, so that they go on if the terminal closes.
    runs = [_resumed_or_started(spec, root) for spec in specs]
    for number, queued in enumerate(runs if name else [], 1):
        queued.rename(f"{name[: MAX_NAME - 4]}-{number}")
    if detach:
        return show_queued(runs, as_json=as_json)
    watch_series(runs, as_json=as_json, verbose=verbose)


def _start(spec: Spec, root: Path, name: str = "", *, detach: bool, as_json: bool, verbose: bool) -> None:
    if launch := current_launch():
        launched.start(launch, spec, root, name, detach=detach, as_json=as_json, verbose=verbose)
    announce_fetching(spec)
    started = asyncio.run(engine.start(spec, runs_dir=root))
    if name:
        started.rename(name)
    if detach:
        return show_queued([started], as_json=as_json)
    say(f"Run {started.id}", "dim")
    watch(started, as_json=as_json, verbose=verbose)


def _resumed_or_started(spec: Spec, root: Path) -> Run:
    """Resume an unfinished run of this spec, or start a new one, which reuses the cells of a finished one."""
    announce_fetching(spec)
    for earlier in all_runs(root):
        with suppress(InputError):  # Another run's damaged spec is no concern of this one.
            if earlier.spec != spec:
                continue
            if earlier.status not in ("done", "failed"):
                asyncio.run(engine.resume(earlier))
                return earlier
            break
    return asyncio.run(engine.start(spec, runs_dir=root))


def export(
    name: RunName,
    out: Annotated[str, typer.Option(help="File or folder to export to, in the run's format.")],
    point: Annotated[int | None, typer.Option(help="Its row in the shrink's table; by default the chosen one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model in --out.")] = False,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    root: RunsDir = None,
) -> None:
    """Export another candidate that a shrink tried, with no new search."""
    root = runs_dir(root)
    shrink = find_run(name, root)
    if not isinstance(shrink.spec, ShrinkSpec):
        raise InputError(f"Run {shrink.id} is a {shrink.spec.kind}, and only a shrink has candidates to export.")
    result = shrink.typed_result()
    assert isinstance(result, ShrinkResult)
    number = result.chosen if point is None else point
    if not 1 <= number <= len(result.frontier):
        raise InputError(f"There is no candidate {number}. Run {shrink.id} has candidates 1 to {len(result.frontier)}.")
    spec = candidate_spec(shrink.spec, shrink.provenance, result.frontier[number - 1].steps, out, overwrite=overwrite)
    _start(spec, root, detach=detach, as_json=as_json, verbose=verbose)
