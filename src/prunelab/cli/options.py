"""Options that several commands share, and the flags that a spec's fields become."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from prunelab.errors import InputError
from prunelab.runs.folder import all_runs, runs_dir
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.jobs import Job, SpecTable
from prunelab.specs.load import REPEATED_KEYS, as_text, flag_of, presets

MAIN_KEYS = ("model", "data", "method", "sparsity", "quantise", *BUDGETS, "use", "out", "pruned", "features")
NEGATED_KEYS = ("racing",)  # switches that are off by default, and have a --no- form all the same


def _run_ids(incomplete: str) -> list[str]:
    names = ["last", *(name for run in all_runs(runs_dir()) for name in (run.id, run.name) if name)]
    return [name for name in names if name.startswith(incomplete)]


def _preset_names(incomplete: str) -> list[str]:
    names = [*presets(), *(str(path) for path in Path().glob("*.toml"))]
    return [name for name in names if name.startswith(incomplete)]


AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Detach = Annotated[bool, typer.Option("--detach", help="Queue the run and return at once.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the resolved spec, the size of the work, and a probe's first items.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every table, and not only the main one.")]
NewName = Annotated[str, typer.Option("--name", help="A name to find the run by.", show_default=False)]
RunsDir = Annotated[
    Path | None, typer.Option("--runs-dir", help="Folder of runs; else PRUNELAB_RUNS, else your data folder.")
]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set any key of the spec.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="An id, a unique prefix, a name, or last.", autocompletion=_run_ids)
]
SpecSource = Annotated[str, typer.Argument(metavar="PRESET|FILE.toml", autocompletion=_preset_names)]


def flags_for(table: type[SpecTable], keys: Iterable[str]) -> list[inspect.Parameter]:
    """Values pass through as text, so that a flag, a TOML key and a field on the screen get the same checks."""
    parameters = []
    for key in sorted(keys, key=lambda key: MAIN_KEYS.index(key) if key in MAIN_KEYS else len(MAIN_KEYS)):
        field, flag = table.model_fields[key], flag_of(key)
        is_switch = field.annotation is bool
        is_repeated = key in REPEATED_KEYS and "list" in str(field.annotation)
        default = "" if field.is_required() or is_switch else as_text(field.default)
        panel = "Slurm" if key.startswith("slurm") else "Machine" if key in Job.model_fields else "Settings"
        option = typer.Option(
            (f"--{flag}/--no-{flag}" if field.default or key in NEGATED_KEYS else f"--{flag}")
            if is_switch
            else f"--{flag}",
            help=f"{field.description} Default: {default}." if default else field.description,
            metavar=None if is_switch else "X",
            show_default=False,
            rich_help_panel=None if key in MAIN_KEYS else panel,
        )
        kind: Any = bool | None if is_switch else list[str] | None if is_repeated else str | None
        parameters.append(
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
        )
    return parameters


def with_flags(function: Any, flags: list[inspect.Parameter]) -> Any:
    """`function` with its `**flags` spelt out for typer."""
    own = [each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD]
    positional = [each for each in own if each.kind != each.KEYWORD_ONLY]
    function.__signature__ = inspect.Signature([*positional, *flags, *own[len(positional) :]])
    function.__annotations__ = {name: each.annotation for name, each in function.__signature__.parameters.items()}
    return function


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def root_of(context: typer.Context, option: Path | None) -> Path:
    """--runs-dir may stand before the command or after it."""
    root = context.find_root()
    before = root.params.get("runs_dir") if context is not root else None
    if option and before and runs_dir(option) != runs_dir(before):
        raise InputError("--runs-dir is given more than once. Give it once.")
    return runs_dir(option or before)
