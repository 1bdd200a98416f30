"""`run` and the job commands, which only build a spec and hand it on."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from prunelab import engine
from prunelab.cli.dry_run import show_dry_runs
from prunelab.cli.options import (
    AsJson,
    Detach,
    DryRun,
    NewName,
    RunName,
    RunsDir,
    Settings,
    SpecSource,
    Verbose,
    flags_for,
    given,
    root_of,
    with_flags,
)
from prunelab.cli.output import say
from prunelab.cli.series import Manner, run_series
from prunelab.cli.watching import announce_fetching, leave, watch
from prunelab.errors import InputError
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.folder import checked_name, find_run
from prunelab.specs.jobs import KINDS, TABLE_KEYS, Job, ShrinkSpec, Spec
from prunelab.specs.load import read_runs, specs_of
from prunelab.specs.shrinking import point_spec

JOB_HELP = {
    "shrink": "Make a model meet a budget of size, speed or quality, and export it.",
    "finetune": "Fit a pretrained image model to your classes.",
    "study": "Test whether any way of choosing what to remove beats magnitude (the selection plateau).",
    "prune": "Prune a model, measure it, and export it.",
    "probe": "Tell what a compressed language model has lost, on your questions or prompts.",
}


def register(app: typer.Typer) -> None:
    app.command("run")(with_flags(run, flags_for(Job, [key for key in Job.model_fields if key != "model"])))
    for kind, table in KINDS.items():
        flags = flags_for(table, [key for key in table.model_fields if key not in TABLE_KEYS])
        app.command(kind, help=JOB_HELP[kind], no_args_is_help=True)(with_flags(_job_command(kind), flags))

    app.command(rich_help_panel="Runs")(export)


def export(
    context: typer.Context,
    name: RunName,
    out: Annotated[str, typer.Option(help="File or folder to export to, in the run's format.")],
    point: Annotated[int | None, typer.Option(help="Its row in the shrink's table; by default the chosen one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model in --out.")] = False,
    detach: Detach = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    runs_dir: RunsDir = None,
) -> None:
    """Export another model that a shrink tried, with no new search."""
    found = find_run(name, root := root_of(context, runs_dir))
    if not isinstance(spec := found.spec, ShrinkSpec) or not isinstance(result := found.typed_result(), ShrinkResult):
        raise InputError(f"Run {found.id} is a {spec.kind}, and only a shrink has points to export.")
    if not 1 <= (number := result.chosen if point is None else point) <= len(result.frontier):
        raise InputError(f"There is no point {number}. Run {found.id} has the points 1 to {len(result.frontier)}.")
    wanted = point_spec(spec, found.provenance, result.frontier[number - 1].steps, out, overwrite=overwrite)
    _launch([wanted], Manner(root, "", detach, as_json, verbose))


def run(
    context: typer.Context,
    source: SpecSource,
    *,
    settings: Settings = None,
    name: NewName = "",
    detach: Detach = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    runs_dir: RunsDir = None,
    **flags: Any,
) -> None:
    """Run a preset or a TOML spec."""
    specs = [spec for base in read_runs(source) for spec in specs_of(base, given(flags), settings or [])]
    _launch(specs, Manner(root_of(context, runs_dir), name, detach, as_json, verbose), dry_run=dry_run)


def _job_command(kind: str) -> Callable[..., None]:
    def command(
        context: typer.Context,
        *,
        settings: Settings = None,
        name: NewName = "",
        detach: Detach = False,
        dry_run: DryRun = False,
        as_json: AsJson = False,
        verbose: Verbose = False,
        runs_dir: RunsDir = None,
        **flags: Any,
    ) -> None:
        specs = specs_of({"kind": kind}, given(flags), settings or [])
        _launch(specs, Manner(root_of(context, runs_dir), name, detach, as_json, verbose), dry_run=dry_run)

    return command


def _launch(specs: Sequence[Spec], manner: Manner, *, dry_run: bool = False) -> None:
    checked_name(manner.name)
    if dry_run:
        return show_dry_runs(specs, as_json=manner.as_json)
    if len(specs) > 1:
        return run_series(specs, manner)
    announce_fetching(specs[0])
    started = asyncio.run(engine.start(specs[0], runs_dir=manner.root))
    if manner.name:
        started.rename(manner.name)
    if manner.detach:
        return leave(started, as_json=manner.as_json)
    say(f"Run {started.id}", "dim")
    watch(started, as_json=manner.as_json, verbose=manner.verbose)
