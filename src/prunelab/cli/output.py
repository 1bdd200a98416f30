"""Results go to stdout; progress and errors go to stderr."""

import json
import sys
from typing import Any

from rich.console import Console, RenderableType

from prunelab.report.terminal import plain

PIPED_WIDTH = 120


def show(renderable: RenderableType) -> None:
    Console(width=None if sys.stdout.isatty() else PIPED_WIDTH).print(renderable)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def say(text: str, style: str = "") -> None:
    Console(stderr=True).print(plain(text, style), soft_wrap=True)
