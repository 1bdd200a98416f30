"""What a command prints and exits with. Results go to stdout, and progress and errors to stderr."""

import json
import sys
from collections.abc import Container, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType

from prunelab.report.outline import Outline, Table
from prunelab.report.terminal import plain, rich_outline, rich_table
from prunelab.report.text import printable

FAILED, BAD_INPUT, GATE_MISSED, INTERRUPTED = 1, 2, 3, 130
PIPED_WIDTH = 120


def _show(renderable: RenderableType) -> None:
    Console(width=None if sys.stdout.isatty() else PIPED_WIDTH).print(renderable)


def show_tables(tables: Sequence[Table], sentences: Sequence[str] = ()) -> None:
    _show(Group(*map(rich_table, tables), *map(plain, sentences)))


def show_outline(outline: Outline, *, verbose: bool = False, stderr_notes: Container[str] = ()) -> None:
    is_one_screen = sys.stdout.isatty() and sys.stderr.isatty()  # Then the notes need no repeating.
    _show(rich_outline(outline, verbose=verbose, seen_notes=stderr_notes if is_one_screen else ()))


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def show_line(text: object, *, as_json: bool = False) -> None:
    """Print a line of the result. With --json it goes to stderr, so that stdout holds only the document."""
    print(printable(text), file=sys.stderr if as_json else sys.stdout, flush=True)


def confirm(sentence: str, document: Any, *, as_json: bool) -> None:
    """Say what a command did, in a sentence or as JSON."""
    if as_json:
        show_json(document)
    else:
        say(sentence)


def say(text: str, style: str = "") -> None:
    Console(stderr=True).print(plain(text, style), soft_wrap=True)
