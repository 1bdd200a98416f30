"""What `compare` returns."""

from prunelab.results.base import ClusteredDifference, Difference, Result


class ComparedFigure(Result):
    what: str
    a: int | float
    b: int | float
    paired: Difference | ClusteredDifference | None


class Comparison(Result):
    a: str
    b: str
    kind: str
    differences: list[ComparedFigure]
    settings: dict[str, tuple[str, str]] = {}  # those that differ, as they are typed
    warnings: list[str]
