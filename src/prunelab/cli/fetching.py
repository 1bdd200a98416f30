"""`fetch`: download what a spec needs, for a machine with no internet."""

import os
import sys

import typer

from prunelab.cli.options import AsJson, Settings, SpecSource
from prunelab.cli.output import say, show_json
from prunelab.report.text import printable
from prunelab.results.fetch import Fetched, FetchResult
from prunelab.specs.load import read_runs, specs_of


def register(app: typer.Typer) -> None:
    app.command()(fetch)


def fetch(source: SpecSource, settings: Settings = None, as_json: AsJson = False) -> None:
    """Download the models and data of a preset or TOML spec, so that it runs with no internet."""
    specs = [spec for base in read_runs(source) for spec in specs_of(base, {}, settings or [])]
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("TQDM_DISABLE", "1")
    from prunelab.jobs import fetch as job

    def tell(thing: Fetched) -> None:
        line = f"{thing.role}: {thing.name} ({thing.summary})"
        say(line) if as_json else print(printable(line), flush=True)

    parts = [job.fetch(spec, {}, tell) for spec in specs]
    fetched = list(dict.fromkeys(thing for part in parts for thing in part.fetched))
    result = FetchResult(fetched=fetched, notes=list(dict.fromkeys(note for part in parts for note in part.notes)))
    for note in result.notes:
        say(f"Note: {note}")
    if as_json:
        show_json(result.model_dump())
    else:
        say("The spec now runs with HF_HUB_OFFLINE=1.")
