"""Divide texts or recordings into held-out, development and calibration examples that share no content."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from prunelab.data.overlap import copies_notes, distinct
from prunelab.data.strata import rarest_labels, with_rare_classes_first, with_rare_classes_last
from prunelab.errors import InputError


class Divisible(Protocol):
    @property
    def content(self) -> Hashable: ...

    @property
    def labels(self) -> Sequence[str]: ...


T = TypeVar("T")
E = TypeVar("E", bound=Divisible)


@dataclass(frozen=True)
class Divided(Generic[T]):
    held_out: list[T]
    spare: list[T]  # to calibrate on, in a fixed random order
    development: list[T]
    notes: list[str]


def shuffled(examples: Sequence[T]) -> list[T]:
    """Return the examples in one fixed random order, whatever the run's seed."""
    return [examples[place] for place in np.random.default_rng(0).permutation(len(examples))]


def divided(
    train: Sequence[E], test: Sequence[E], test_size: int, *, spares_some: bool, development: int = 0
) -> Divided[E]:
    """Give each distinct example one role.

    The model may have been trained on `train`, so its copies leave the test. Without a training split, at most half
    of the examples are held out if some must be spare. Up to half of the spare ones are for `development`, or all of
    them if none is needed to calibrate on.
    """
    total = len(train) + len(test)
    train, test = (distinct(shuffled(split), lambda each: each.content) for split in (train, test))
    trained_on = {each.content for each in train}
    unseen = [each for each in test if each.content not in trained_on]
    notes = copies_notes("examples", total - len(train) - len(test), len(test) - len(unseen), len(unseen))
    count = min(test_size, -(-len(unseen) // 2) if (spares_some or development) and not train else len(unseen))
    unseen = [unseen[place] for place in with_rare_classes_first(_strata(unseen), count)]
    spare = train or unseen[count:]
    developing = min(development, len(spare) // (1 + spares_some))
    if development and not developing:
        raise InputError(
            "The data has too few distinct examples to both guide the search and test its result. Give more examples."
        )
    spare = [spare[place] for place in with_rare_classes_last(_strata(spare), developing)]
    start = len(spare) - developing
    return Divided(unseen[:count], spare[:start], spare[start:], notes)


def _strata(examples: Sequence[Divisible]) -> np.ndarray:
    return rarest_labels([each.labels for each in examples])
