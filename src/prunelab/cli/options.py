"""Options that several commands share, and the flags that a spec's fields become."""

from collections.abc import Iterable
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from prunelab.errors import InputError
from prunelab.runs.folder import all_runs, runs_dir
from prunelab.specs.budgets import BUDGETS
from prunelab.specs.load import REPEATED_KEYS, as_text, flag_of, presets
from prunelab.specs.settings import Job
from prunelab.specs.values import SpecTable

MAIN_KEYS = ("model", "data", "method", "sparsity", "quantise", *BUDGETS, "use", "out", "pruned", "features")
OTHER_SPELLINGS = {"quantise": ["--quantize"]}
NEGATED_KEYS = ("racing",)  # switches that are off by default, and have a --no- form all the same


def _run_names() -> list[str]:
    return ["last", *(name for run in all_runs(runs_dir()) for name in (run.id, run.name) if name)]


def _spec_names() -> list[str]:
    return [*presets(), *map(str, Path().glob("*.toml"))]


def _given_root(context: typer.Context, value: Path | None) -> Path | None:
    """Return --runs-dir, which may stand before the command or after it."""
    before = context.parent.params["root"] if context.parent else None
    if value and before and runs_dir(value) != runs_dir(before):
        raise InputError("--runs-dir is given more than once. Give it once.")
    return value or before


AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Detach = Annotated[bool, typer.Option("--detach", help="Queue the run and return at once.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the resolved spec, the size of the work, and a probe's first items.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every table, and not only the main one.")]
NewName = Annotated[str, typer.Option("--name", help="A name to find the run by.", show_default=False)]
RunsDir = Annotated[
    Path | None,
    typer.Option("--runs-dir", callback=_given_root, help="Folder of runs; else PRUNELAB_RUNS, else your data folder."),
]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set any key of the spec.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="An id, a unique prefix, a name, or last.", autocompletion=_run_names)
]
SpecSource = Annotated[str, typer.Argument(metavar="PRESET|FILE.toml", autocompletion=_spec_names)]


def flags_for(table: type[SpecTable], keys: Iterable[str]) -> list[Parameter]:
    """Return a flag for each key. Values stay text, so that a flag, a TOML key and the bench get the same checks."""
    ordered = sorted(keys, key=lambda key: MAIN_KEYS.index(key) if key in MAIN_KEYS else len(MAIN_KEYS))
    return [Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=_flag(table, key)) for key in ordered]


def _flag(table: type[SpecTable], key: str) -> Any:
    field, flag = table.model_fields[key], flag_of(key)
    option = partial(typer.Option, help=field.description, show_default=False, rich_help_panel=_panel(key))
    if field.annotation is bool:
        is_negatable = field.default or key in NEGATED_KEYS
        return Annotated[bool | None, option(f"--{flag}/--no-{flag}" if is_negatable else f"--{flag}")]
    if not field.is_required() and (default := as_text(field.default)):
        option = partial(option, help=f"{field.description} Default: {default}.")
    names = [f"--{flag}", *OTHER_SPELLINGS.get(key, [])]
    is_repeated = key in REPEATED_KEYS and "list" in str(field.annotation)
    return Annotated[(list[str] if is_repeated else str) | None, option(*names, metavar="X")]


def _panel(key: str) -> str | None:
    if key in MAIN_KEYS:
        return None
    if key.startswith("slurm"):
        return "Slurm"
    return "Machine" if key in Job.model_fields else "Settings"


def with_flags(function: Any, flags: list[Parameter]) -> Any:
    """Spell out the `**flags` of `function` in its signature, where typer reads them."""
    named = [param for param in signature(function).parameters.values() if param.kind != param.VAR_KEYWORD]
    positional = [param for param in named if param.kind != param.KEYWORD_ONLY]
    function.__signature__ = Signature([*positional, *flags, *named[len(positional) :]])
    function.__annotations__ = {name: param.annotation for name, param in function.__signature__.parameters.items()}
    return function


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}
