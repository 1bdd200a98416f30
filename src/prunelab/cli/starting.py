"""`run` and the job commands, which only build a spec and hand it on."""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from prunelab import engine
from prunelab.cli.options import (
    AsJson,
    Detach,
    DryRun,
    RunName,
    RunsDir,
    Settings,
    SpecSource,
    flags_for,
    given,
    root_of,
    with_flags,
)
from prunelab.cli.output import say, show_json
from prunelab.cli.series import run_series
from prunelab.cli.watching import announce_fetching, leave, watch
from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.report.text import printable
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.folder import find_run
from prunelab.specs.jobs import KINDS, TABLE_KEYS, Job, ProbeSpec, PruneSpec, ShrinkSpec, Spec, StudySpec, cell_count
from prunelab.specs.load import load_spec, read_runs, to_toml, with_settings
from prunelab.specs.shrinking import point_spec

JOB_HELP = {
    "shrink": "Make a model meet a budget of size, speed or quality, and export it.",
    "finetune": "Fit a pretrained image model to your classes.",
    "study": "Test which feature classes escape the selection plateau.",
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
    point: Annotated[int | None, typer.Option(help="Its number on the frontier; by default the chosen one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model in --out.")] = False,
    detach: Detach = False,
    as_json: AsJson = False,
    runs_dir: RunsDir = None,
) -> None:
    """Export a point of a shrink's frontier, with no new search."""
    found = find_run(name, root := root_of(context, runs_dir))
    if not isinstance(spec := found.spec, ShrinkSpec) or not isinstance(result := found.typed_result(), ShrinkResult):
        raise InputError(f"Run {found.id} is a {spec.kind}, and only a shrink has points to export.")
    if not 1 <= (number := result.chosen if point is None else point) <= len(result.frontier):
        raise InputError(f"There is no point {number}. Run {found.id} has the points 1 to {len(result.frontier)}.")
    wanted = point_spec(spec, result.frontier[number - 1].steps, out, overwrite=overwrite)
    _launch(wanted, root, detach=detach, dry_run=False, as_json=as_json)


def run(
    context: typer.Context,
    source: SpecSource,
    *,
    settings: Settings = None,
    detach: Detach = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    runs_dir: RunsDir = None,
    **flags: Any,
) -> None:
    """Run a preset or a TOML spec."""
    specs = [load_spec(with_settings(values | given(flags), settings or [])) for values in read_runs(source)]
    root = root_of(context, runs_dir)
    if len(specs) == 1:
        _launch(specs[0], root, detach=detach, dry_run=dry_run, as_json=as_json)
    elif not dry_run:
        run_series(specs, root, detach=detach, as_json=as_json)
    elif as_json:
        show_json([{"spec": spec.model_dump(), "work": _work(spec)} for spec in specs])
    else:
        for number, spec in enumerate(specs, 1):
            print(f"\n# Run {number} of {len(specs)}")
            _show_dry_run(spec, as_json=False)


def _job_command(kind: str) -> Callable[..., None]:
    def command(
        context: typer.Context,
        *,
        settings: Settings = None,
        detach: Detach = False,
        dry_run: DryRun = False,
        as_json: AsJson = False,
        runs_dir: RunsDir = None,
        **flags: Any,
    ) -> None:
        spec = load_spec(with_settings({"kind": kind} | given(flags), settings or []))
        _launch(spec, root_of(context, runs_dir), detach=detach, dry_run=dry_run, as_json=as_json)

    return command


def _launch(spec: Spec, root: Path, *, detach: bool, dry_run: bool, as_json: bool) -> None:
    if dry_run:
        _show_dry_run(spec, as_json=as_json)
    else:
        announce_fetching(spec)
        started = asyncio.run(engine.start(spec, runs_dir=root))
        if detach:
            return leave(started, as_json=as_json)
        say(f"Run {started.id}", "dim")
        watch(started, as_json=as_json)


def _show_dry_run(spec: Spec, *, as_json: bool) -> None:
    from prunelab.cli.preview import as_comments, preview  # here, so that no other command loads the readers

    data = preview(spec) if isinstance(spec, ProbeSpec) else None
    if as_json:
        return show_json({"spec": spec.model_dump(), "work": _work(spec)} | (asdict(data) if data else {}))
    print(printable(to_toml(spec)))
    print("# Work: " + ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in _work(spec).items()))
    if data:
        encoding = sys.stdout.encoding or "utf-8"  # which may lack the data's script
        print(as_comments(data).encode(encoding, "backslashreplace").decode(encoding))


def _work(spec: Spec) -> Json:
    work = {"cells": cell_count(spec)}
    if isinstance(spec, StudySpec):
        candidates = work["cells"] * spec.population * (spec.iterations + 1)
        work |= {"candidates": candidates, "proxy_images_at_most": candidates * spec.proxy_size}
    elif isinstance(spec, ProbeSpec | PruneSpec) and not (spec.pruned if isinstance(spec, ProbeSpec) else spec.data):
        work["calibration_tokens_at_most"] = spec.calibration_samples * (spec.window or 2048)
    return work
