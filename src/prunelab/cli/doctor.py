"""`doctor`: what this machine offers, and with --check, whether every job works on it."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from prunelab.cli.options import AsJson, RunsDir, root_of
from prunelab.cli.output import say, show_json, show_tables
from prunelab.cli.watching import FAILED
from prunelab.errors import InputError
from prunelab.report.outline import Table
from prunelab.report.text import bytes_, printable
from prunelab.results.doctor import CheckResult, Machine


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Look around")(doctor)


def doctor(
    context: typer.Context,
    check: Annotated[bool, typer.Option("--check", help="Try every job on small models, against the CPU.")] = False,
    device: Annotated[str | None, typer.Option(metavar="X", help="The device to check, such as cuda:1.")] = None,
    as_json: AsJson = False,
    runs_dir: RunsDir = None,
) -> None:
    """Report devices, versions, caches, free disk, and whether logout would kill a detached run."""
    if device and not check:
        raise InputError("--device chooses what --check tries. Add --check.")
    os.environ.setdefault("TQDM_DISABLE", "1")
    from prunelab.jobs.doctor import examine

    machine = examine(root_of(context, runs_dir))
    if check:
        machine = _checked(machine, device or "auto", as_json=as_json)
    if as_json:
        show_json(machine.model_dump())
    elif check:
        print(f"\nFor a bug report, paste this:\n\n{printable(machine.bug_report)}")
    else:
        _show(machine)
    if not all(each.passed for each in machine.checks or []):
        raise typer.Exit(FAILED)


def _show(machine: Machine) -> None:
    versions = [[name, each or "absent"] for name, each in machine.versions.items()]
    folders = [[name, each.path, bytes_(each.free_bytes)] for name, each in machine.folders.items()]
    tables = [
        Table("Devices", ["device", "memory"], [[name, bytes_(size)] for name, size in machine.devices.items()]),
        Table("Versions", ["package", "version"], versions),
        Table("Folders", ["", "path", "free"], folders),
    ]
    sentences = [
        f"Runs use {machine.default_device} by default. `prunelab doctor --check` tries each job there.",
        f"Slurm is {'present' if machine.slurm else 'absent'}. The hub is {'off' if machine.hub_offline else 'on'}.",
        f"Detached runs {'do not survive' if machine.logout_kills_work else 'survive'} logout.",
    ]
    show_tables(tables, sentences + [f"Warning: {each}" for each in machine.warnings])


def _checked(machine: Machine, name: str, *, as_json: bool) -> Machine:
    from prunelab.jobs.doctor import checked_device
    from prunelab.selfcheck import CHECKS, Models, run_check

    def tell(line: str) -> None:
        print(printable(line), file=sys.stderr if as_json else sys.stdout, flush=True)

    for warning in machine.warnings:
        say(f"Warning: {warning}")
    device = checked_device(name)
    tell(
        f"Each job runs on {device} and on the CPU."
        if device
        else "No GPU is in use, so each job runs on the CPU alone."
    )
    with tempfile.TemporaryDirectory(prefix="prunelab-check-") as folder:
        models, checks = Models(Path(folder)), list[CheckResult]()
        for check in CHECKS:
            checks.append(run_check(check, models, name if device else None))
            tell(_line(checks[-1]))
    failed = [each for each in checks if not each.passed]
    report = [
        f"prunelab doctor --check on {device or 'the CPU'}: {len(checks) - len(failed)} of {len(checks)} passed",
        ", ".join(f"{package} {version}" for package, version in machine.versions.items() if version),
        ", ".join(f"{each} {bytes_(size)}" for each, size in machine.devices.items()),
        *machine.warnings,
        *map(_line, failed),
    ]
    return machine.model_copy(update={"checks": checks, "bug_report": "\n".join(report)})


def _line(check: CheckResult) -> str:
    detail = check.error or ""
    if check.difference is not None:
        detail = f"{check.difference:.2%} from the CPU's result; {100 * check.allowed:g}% is allowed"
    return f"{'ok' if check.passed else 'FAILED':7}{check.name:43}{detail}".rstrip()
