"""What a reader set aside or took one way of several: one sentence for each kind, however many rows it concerns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy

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
    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name  # errors give the path; notes reach reports, so they give the name
        self._rows: dict[str, list[str]] = {}
        self._included: list[str] = []
        self._unusable: list[str] = []
        self._broken: list[str] = []

    def add(self, sentence: str, row: str | None = None) -> None:
        rows = self._rows.setdefault(sentence, [])
        if row and rows[-1:] != [row]:
            rows.append(row)

    def copy(self) -> "Notes":
        """For a way of reading that may be given up."""
        return deepcopy(self)

    def include(self, inner: "Notes") -> None:
        """The notes on a file inside this folder, under that file's name."""
        self._included += inner.sentences()

    def unused(self, columns: Sequence[str]) -> None:
        if columns:
            self.add(f"columns that are not used: {listed([each or '(no name)' for each in columns], NAMED_COLUMNS)}")

    def set_aside(self, row: str, error: UnusableRowError) -> None:
        self.add(f"set aside, since {error.cause}", row)
        (self._broken if isinstance(error, BrokenRowError) else self._unusable).append(f"{row}: {error}")

    @contextmanager
    def reading(self, row: str) -> Iterator[None]:
        try:
            yield
        except UnusableRowError as error:
            self.set_aside(row, error)

    @property
    def unusable_rows(self) -> int:
        return len(self._unusable) + len(self._broken)

    def refuse_if_too_few(self, read: int) -> None:
        if self._broken and len(self._broken) >= read:
            raise InputError(f"{self.source}, {self._broken[0]}")
        if self._unusable and not read:
            raise InputError(f"{self.source}, {self._unusable[0]}")

    def sentences(self) -> list[str]:
        return self._included + [f"{self.name}: {text}{_counted(rows)}." for text, rows in self._rows.items()]


def listed(names: Sequence[str], limit: int, separator: str = ", ") -> str:
    # Escaped, since half of a surrogate pair cannot be printed.
    shown = separator.join(name[:60] for name in names[:limit]).encode(errors="backslashreplace").decode()
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def _counted(rows: list[str]) -> str:
    return f" ({len(rows):,} row{'s' * (len(rows) > 1)}: {listed(rows, NAMED_ROWS, '; ')})" if rows else ""
