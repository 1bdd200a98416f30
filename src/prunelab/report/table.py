"""A table of plain text, which the terminal, the screen and the reports each draw in their own way."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_detail: bool = False  # left to the report, to keep the terminal's summary short
    has_prose: bool = False  # whose line ends a page keeps
    pictures: Sequence[str] = ()  # for a page: one before each row, a JPEG in base 64
