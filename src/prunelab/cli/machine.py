"""The commands that describe what is here: presets, and a model."""

import os
from typing import Annotated, Any

import typer

from prunelab.cli.options import AsJson, flags_for, given, with_flags
from prunelab.cli.output import show_json, show_tables
from prunelab.report.outline import Table
from prunelab.report.text import bytes_, parameter_count
from prunelab.specs import load
from prunelab.specs.jobs import PruneSpec

INSPECT_KEYS = ("pattern", "include", "skip", "window", "calibration_samples", "revision", "trust_remote_code")


def register(app: typer.Typer) -> None:
    for command in (presets, with_flags(inspect, flags_for(PruneSpec, INSPECT_KEYS))):
        app.command(rich_help_panel="Look around")(command)


def presets(as_json: AsJson = False) -> None:
    """List the presets, shipped and your own."""
    found = [
        {"name": name, "summary": load.preset_summary(path), "path": str(path)} for name, path in load.presets().items()
    ]
    if as_json:
        show_json(found)
    else:
        table = Table("Presets", ["name", "what it runs"], [[each["name"], each["summary"]] for each in found])
        show_tables([table], ["Run one with `prunelab run NAME`; add --dry-run to see its spec."])


def inspect(name: Annotated[str, typer.Argument(metavar="MODEL")], *, as_json: AsJson = False, **flags: Any) -> None:
    """Show what would be pruned, what not, and the memory needed, without loading weights."""
    # Any method will do: the spec is only here to check the flags.
    spec = load.load_spec(
        {"kind": "prune", "model": name, "method": "magnitude"},
        **given(flags),
        sparsity=None if flags["pattern"] not in (None, "unstructured") else 0.5,
    )
    assert isinstance(spec, PruneSpec)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from prunelab.jobs.inspection import inspect_model

    facts = inspect_model(spec)
    if as_json:
        return show_json(facts.model_dump())
    tables = [
        Table("Pruned", [facts.structure], [[line] for line in facts.pruned]),
        Table("Left dense", ["layers"], [[line] for line in facts.left_dense]),
        Table(f"Memory in {facts.dtype}, estimated", ["for", ""], [[k, bytes_(v)] for k, v in facts.memory.items()]),
    ]
    total, prunable = parameter_count(facts.parameters), parameter_count(facts.prunable_parameters)
    sizes = f"{total} parameters, {prunable} of them prunable"
    sentences = [f"{facts.architecture}: {facts.blocks} blocks, {sizes}."]
    if facts.window:
        sentences.append(
            f"Each device row is a peak on a GPU, for {spec.calibration_samples} windows of {facts.window:,} tokens. "
            "What does not fit stays on the host."
        )
    show_tables(tables, sentences)
