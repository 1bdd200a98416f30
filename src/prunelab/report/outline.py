"""What a result says, in the order that it is read. The terminal, the bench and the page each draw it their own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    help: str = ""
    has_prose: bool = False  # whose line ends a page keeps
    pictures: Sequence[str] = ()  # for a page: one before each row, a JPEG in base 64


@dataclass(frozen=True)
class Series:
    name: str
    points: Mapping[float, float]
    is_marked: bool = True


@dataclass(frozen=True)
class Curve:
    """Each series has `y` over `x`."""

    y: str
    x: str
    series: Sequence[Series]

    @property
    def title(self) -> str:
        return f"{self.y}, by {self.x}"

    @property
    def is_empty(self) -> bool:
        return not any(each.points for each in self.series)


@dataclass(frozen=True)
class Outline:
    headline: str  # what was gained and lost
    table: Table
    brief: str = ""  # for a list of runs
    warnings: Sequence[str] = ()  # which stand even before the headline
    sentences: Sequence[str] = ()
    sweep: Curve | None = None
    details: Sequence[Table] = ()  # behind --verbose or a fold
    notes: Sequence[str] = ()

    @property
    def lead(self) -> str:
        """All the words that are in view beside the table."""
        return " ".join([*self.warnings, self.headline, *self.sentences, *self.notes])


def prose_table(title: str, sentences: Sequence[str]) -> Table:
    return Table(title, [""], [[each] for each in sentences])
