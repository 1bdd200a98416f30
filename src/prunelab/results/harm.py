"""The held-out classes and examples that a smaller model gets wrong."""

from prunelab.results.base import Result, optional


class ClassDrop(Result):
    name: str
    count: int
    dense: float
    pruned: float


class Harmed(Result):
    """A held-out example that suffered."""

    example: str
    gold: str | None = None
    dense: str
    pruned: str
    thumbnail: str | None = optional()  # a JPEG, in base 64


class Harm(Result):
    """What a smaller model broke, the worst first."""

    noun: str  # for the examples
    classes: list[ClassDrop] = []
    examples: list[Harmed]
    total: int | None  # This many suffered, of which `examples` may be only the worst. None if that is not known.
