"""Results go to stdout; progress and errors go to stderr."""

import json
import sys
from collections.abc import Container, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType

from prunelab.report.outline import Outline, Table
from prunelab.report.terminal import plain, rich_outline, rich_table

PIPED_WIDTH = 120


def show(renderable: RenderableType) -> None:
    Console(width=None if sys.stdout.isatty() else PIPED_WIDTH).print(renderable)


def show_tables(tables: Sequence[Table], sentences: Sequence[str] = ()) -> None:
    show(Group(*map(rich_table, tables), *map(plain, sentences)))


def show_outline(outline: Outline, *, verbose: bool, told: Container[str] = ()) -> None:
    """`told` are the notes that went to stderr, which need no repeating where that is the same screen."""
    is_one_screen = sys.stdout.isatty() and sys.stderr.isatty()
    show(rich_outline(outline, verbose=verbose, told=told if is_one_screen else ()))


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def say(text: str, style: str = "") -> None:
    Console(stderr=True).print(plain(text, style), soft_wrap=True)
