"""The commands that start no run: they show what this machine has, or fetch what a run will need."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from prunelab.cli.options import AsJson, RunsDir, Settings, SpecSource, flags_for, given, with_flags
from prunelab.cli.output import FAILED, confirm, say, show_json, show_line, show_tables
from prunelab.errors import InputError
from prunelab.report.outline import Table
from prunelab.report.text import binary_size, parameter_count, rough_duration
from prunelab.results.machine import CheckResult, Fetched, FetchResult, Footprint, Machine
from prunelab.runs.folder import runs_dir
from prunelab.specs import load
from prunelab.specs.jobs import PruneSpec

INSPECT_KEYS = (
    *("pattern", "include", "skip", "window", "calibration_samples"),
    *("device", "dtype", "stream", "revision", "trust_remote_code"),
)


def register(app: typer.Typer) -> None:
    app.command()(fetch)
    for command in (presets, with_flags(inspect, flags_for(PruneSpec, INSPECT_KEYS)), doctor):
        app.command(rich_help_panel="Look around")(command)


def fetch(source: SpecSource, settings: Settings = None, as_json: AsJson = False) -> None:
    """Download the models and data of a preset or TOML spec, so that it runs with no internet."""
    specs = [spec for base in load.read_runs(source) for spec in load.specs_of(base, {}, settings or [])]
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("TQDM_DISABLE", "1")
    from prunelab.jobs import fetch as job

    def report(resource: Fetched) -> None:
        show_line(f"{resource.role}: {resource.name} ({resource.summary})", as_json=as_json)

    parts = [job.fetch(spec, {}, report) for spec in specs]
    fetched = list(dict.fromkeys(resource for part in parts for resource in part.fetched))
    result = FetchResult(fetched=fetched, notes=list(dict.fromkeys(note for part in parts for note in part.notes)))
    for note in result.notes:
        say(f"Note: {note}")
    confirm("The spec now runs with HF_HUB_OFFLINE=1.", result.model_dump(), as_json=as_json)


def presets(as_json: AsJson = False) -> None:
    """List the presets, shipped and your own."""
    rows = [[name, load.preset_summary(path), str(path)] for name, path in load.presets().items()]
    if as_json:
        return show_json([{"name": name, "summary": summary, "path": path} for name, summary, path in rows])
    table = Table("Presets", ["name", "what it runs"], [row[:2] for row in rows])
    show_tables([table], ["Run one with `prunelab run NAME`; add --dry-run to see its spec."])


def inspect(name: Annotated[str, typer.Argument(metavar="MODEL")], *, as_json: AsJson = False, **flags: Any) -> None:
    """Show what would be pruned, what not, and the memory, disk and time needed, without loading weights."""
    # Any method will do: the spec is only here to check the flags.
    sparsity = 0.5 if flags["pattern"] in (None, "unstructured") else None
    spec = load.load_spec({"kind": "prune", "model": name, "method": "magnitude"}, **given(flags), sparsity=sparsity)
    assert isinstance(spec, PruneSpec)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from prunelab.jobs.inspection import inspect_model, with_footprints

    facts = with_footprints(inspect_model(spec), spec)
    if as_json:
        return show_json(facts.model_dump())
    tables = [
        Table("Pruned", [facts.structure], [[line] for line in facts.pruned]),
        Table("Left dense", ["layers"], [[line] for line in facts.left_dense]),
        Table(f"Memory in {facts.dtype}, estimated", ["for", ""], _sizes(facts.memory)),
    ]
    total, prunable = parameter_count(facts.parameters), parameter_count(facts.prunable_parameters)
    sentences = [f"{facts.architecture}: {facts.blocks} blocks, {total} parameters, {prunable} of them prunable."]
    if facts.window:
        sentences.append(
            f"Each device row is a peak on a GPU, for {spec.calibration_samples} windows of {facts.window:,} tokens. "
            "What does not fit stays on the host."
        )
    if facts.footprints:
        tables.append(_footprint_table(facts.footprints))
    show_tables(tables, sentences)


def _footprint_table(footprints: dict[str, Footprint]) -> Table:
    rows = []
    for flags, needs in footprints.items():
        on_card = binary_size(needs.device_bytes) if needs.device_bytes else ""
        host = binary_size(needs.host_bytes) + (", streamed" if needs.streamed else "")
        rows.append([flags, host, on_card, binary_size(needs.disk_bytes), rough_duration(needs.seconds)])
    return Table(f"What a prune takes on {needs.device}, estimated", ["with", "host", "card", "disk", "time"], rows)


def _sizes(sizes: dict[str, int]) -> list[list[str]]:
    return [[name, binary_size(size)] for name, size in sizes.items()]


def doctor(
    check: Annotated[bool, typer.Option("--check", help="Try every job on small models, against the CPU.")] = False,
    device: Annotated[str | None, typer.Option(metavar="X", help="The device to check, such as cuda:1.")] = None,
    as_json: AsJson = False,
    root: RunsDir = None,
) -> None:
    """Report devices, versions, caches, free disk, and whether logout would kill a detached run."""
    if device and not check:
        raise InputError("--device chooses what --check tries. Add --check.")
    os.environ.setdefault("TQDM_DISABLE", "1")
    from prunelab.jobs.doctor import examine

    machine = examine(runs_dir(root))
    if check:
        machine = _with_checks(machine, device or "auto", as_json=as_json)
    if as_json:
        show_json(machine.model_dump())
    elif check:
        show_line(f"\nFor a bug report, paste this:\n\n{machine.bug_report}")
    else:
        _show_machine(machine)
    if not all(result.passed for result in machine.checks or []):
        raise typer.Exit(FAILED)


def _show_machine(machine: Machine) -> None:
    versions = [[name, version or "absent"] for name, version in machine.versions.items()]
    folders = [[name, folder.path, binary_size(folder.free_bytes)] for name, folder in machine.folders.items()]
    tables = [
        Table("Devices", ["device", "memory"], _sizes(machine.devices)),
        Table("Versions", ["package", "version"], versions),
        Table("Folders", ["", "path", "free"], folders),
    ]
    sentences = [
        f"Runs use {machine.default_device} by default. `prunelab doctor --check` tries each job there.",
        f"Slurm is {'present' if machine.slurm else 'absent'}. The hub is {'off' if machine.hub_offline else 'on'}.",
        f"Detached runs {'do not survive' if machine.logout_kills_work else 'survive'} logout.",
    ]
    show_tables(tables, sentences + [f"Warning: {warning}" for warning in machine.warnings])


def _with_checks(machine: Machine, name: str, *, as_json: bool) -> Machine:
    from prunelab.jobs.doctor import checked_device
    from prunelab.selfcheck import CHECKS, Models, run_check

    for warning in machine.warnings:
        say(f"Warning: {warning}")
    if device := checked_device(name):
        show_line(f"Each job runs on {device} and on the CPU.", as_json=as_json)
    else:
        show_line("No GPU is in use, so each job runs on the CPU alone.", as_json=as_json)
    with tempfile.TemporaryDirectory(prefix="prunelab-check-") as folder:
        models, checks = Models(Path(folder)), list[CheckResult]()
        for check in CHECKS:
            checks.append(run_check(check, models, name if device else None))
            show_line(_check_line(checks[-1]), as_json=as_json)
    failed = [result for result in checks if not result.passed]
    report = [
        f"prunelab doctor --check on {device or 'the CPU'}: {len(checks) - len(failed)} of {len(checks)} passed",
        ", ".join(f"{package} {version}" for package, version in machine.versions.items() if version),
        ", ".join(map(" ".join, _sizes(machine.devices))),
        *machine.warnings,
        *map(_check_line, failed),
    ]
    return machine.model_copy(update={"checks": checks, "bug_report": "\n".join(report)})


def _check_line(check: CheckResult) -> str:
    detail = check.error or ""
    if check.difference is not None:
        detail = f"{check.difference:.2%} from the expected result; {100 * check.allowed:g}% is allowed"
    return f"{'ok' if check.passed else 'FAILED':7}{check.name:43}{detail}".rstrip()
