"""What a result says, in the order that it is read. The terminal, the bench and the page each draw it their own way."""

import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prunelab.specs.choices import FEATURES, WEIGHT_METHODS

SYMBOLS = "●◆▲■✚▼★○◇△□x◎▽"
CURVE_FORMATS = {"open": "generation", "choice": "choice"}  # the answer formats that a probe's curves show
# Series that are drawn together. Each takes the marker at its own index.
SERIES_FAMILIES = (
    ("plateau", *FEATURES),
    tuple(f"{method} {name}" for method in WEIGHT_METHODS for name in CURVE_FORMATS.values()),
    ("", "chosen"),
    ("", "this one"),
)


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    help: str = ""
    has_prose: bool = False  # If so, a page keeps the line ends in its cells.
    pictures: Sequence[str] = ()  # A page shows one before each row. Each is a JPEG in base 64.


@dataclass(frozen=True)
class Curve:
    """Several series on one pair of axes, which `y` and `x` name."""

    y: str
    series: Mapping[str, Mapping[Any, float]]  # by name, each series' y at each x
    x: str = "% removed"
    unmarked: Container[str] = ()  # These series are lines without markers.

    @property
    def title(self) -> str:
        return f"{self.y}, by {self.x}"


@dataclass(frozen=True)
class Outline:
    headline: str  # what was gained and lost
    table: Table
    brief: str = ""  # for a list of runs
    warnings: Sequence[str] = ()  # These stand even before the headline.
    sentences: Sequence[str] = ()
    sweep: Curve | None = None
    details: Sequence[Table] = ()  # behind --verbose or a fold
    notes: Sequence[str] = ()

    @property
    def opening(self) -> list[str]:
        """The sentences that come before the table."""
        return [*(f"Warning: {warning}" for warning in self.warnings), self.headline, *self.sentences]

    @property
    def prose(self) -> str:
        """The opening and the notes as one text, whose terms the first table explains."""
        return " ".join([*self.opening, *self.notes])


def prose_table(title: str, sentences: Sequence[str]) -> Table:
    return Table(title, [""], [[sentence] for sentence in sentences])


def marker_indices(names: Iterable[str]) -> dict[str, int]:
    """Return each series' marker. It follows from the name, so that it is the same on every tab and page."""
    fixed = {name: family.index(name) for family in SERIES_FAMILIES for name in family}
    indices: dict[str, int] = {}
    for name in sorted(set(names), key=lambda name: (name not in fixed, name)):
        index = fixed.get(name, zlib.crc32(name.encode(errors="replace")))
        while index % len(SYMBOLS) in indices.values() and len(indices) < len(SYMBOLS):
            index += 1
        indices[name] = index % len(SYMBOLS)
    return indices
