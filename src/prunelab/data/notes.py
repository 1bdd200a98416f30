"""Notes on what a reader skipped or guessed: one sentence for each kind, however many rows it concerns."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from prunelab.errors import InputError

NAMED_ROWS = 3
NAMED_COLUMNS = 12


class UnusableRowError(Exception):
    """A row that is well formed, but holds nothing that can be asked."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


class BrokenRowError(UnusableRowError):
    """A row that cannot be read. Many of them mean that the whole file is misunderstood."""


class Notes:
    """The notes on one source. Errors give its path, `source`. Notes reach reports, so they give only its `name`."""

    def __init__(self, source: str, name: str = "") -> None:
        self.source, self.name = source, name or Path(source).name
        self._rows: dict[str, list[str]] = {}
        self._included: list[str] = []
        self._unusable: list[str] = []
        self._broken: list[str] = []

    def add(self, sentence: str, row: str | None = None) -> None:
        rows = self._rows.setdefault(sentence, [])
        if row and rows[-1:] != [row]:
            rows.append(row)

    def include(self, inner: "Notes") -> None:
        """Take over the notes on a file inside this folder, under that file's name."""
        self._included += inner.sentences()

    def unused(self, columns: Iterable[str], used: Container[str] = ()) -> None:
        if others := [column for column in columns if column not in used]:
            self.add(f"columns that are not used: {shown(others)}")

    def set_aside(self, row: str, error: UnusableRowError) -> None:
        self.add(f"set aside, since {error.cause}", row)
        (self._broken if isinstance(error, BrokenRowError) else self._unusable).append(f"{row}: {error}")

    @contextmanager
    def reading(self, row: str) -> Iterator[None]:
        """Set the row aside, with a note, if the body finds it unusable."""
        try:
            yield
        except UnusableRowError as error:
            self.set_aside(row, error)

    @property
    def unusable_rows(self) -> int:
        return len(self._unusable) + len(self._broken)

    def refuse_if_too_few(self, read: int, if_empty: str = "") -> None:
        """Refuse the source if half of its rows are broken, or none is usable. `if_empty` refuses one with no rows."""
        if self._broken and len(self._broken) >= read:
            raise InputError(f"{self.source}, {self._broken[0]}")
        if self._unusable and not read:
            raise InputError(f"{self.source}, {self._unusable[0]}")
        if if_empty and not read:
            raise InputError(f"{self.source} {if_empty}")

    def refusal(self, message: str) -> InputError:
        """Return an error that ends with the notes, which often hold its cause."""
        return InputError(" ".join([message, *self.sentences()]))

    def sentences(self) -> list[str]:
        sentences = list(self._included)
        for text, rows in self._rows.items():
            noun = "rows" if len(rows) > 1 else "row"
            count = f" ({len(rows):,} {noun}: {listed(rows, NAMED_ROWS, '; ')})" if rows else ""
            sentences.append(f"{self.name}: {text}{count}.")
        return sentences


def listed(names: Sequence[str], limit: int, separator: str = ", ") -> str:
    # The names are escaped, since half of a surrogate pair cannot be printed.
    first = separator.join(name[:60] for name in names[:limit]).encode(errors="backslashreplace").decode()
    return f"{first} and {len(names) - limit:,} more" if len(names) > limit else first


def shown(columns: Sequence[str]) -> str:
    """List the names of columns or splits for a message."""
    return listed([column or "(no name)" for column in columns], NAMED_COLUMNS)
