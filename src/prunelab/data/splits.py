"""Recognise the names of splits, and choose those to train and to test on."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from prunelab.data.notes import Notes, shown

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")
T = TypeVar("T")


@dataclass(frozen=True)
class SplitData(Generic[T]):
    train: list[T]  # empty if the source has no split of its own for training
    test: list[T]  # everything, if it has no splits
    fingerprint: str
    notes: list[str]


def usual_name(split: str) -> str | None:
    """Return the standard split name inside a longer one, such as the `dev` of `sst2_dev.tsv` or `dev_matched`."""
    words = re.split(r"[^a-z]+", split.casefold())
    return next((word for word in words if word in TRAIN_NAMES + TEST_NAMES), None)


def splits_named(splits: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return the splits that go by one of `names`, in the order of those, and `train` before `train_extra`."""
    shortest_first = sorted(splits, key=lambda split: (len(split), split))
    return [split for name in names for split in shortest_first if usual_name(split) == name]


def chosen_splits(splits: Sequence[str], has_golds: Callable[[str], bool], notes: Notes) -> tuple[str | None, str]:
    """Return the training and the test split. Contests hide their test's golds, so a split with golds is preferred."""
    held_out = splits_named(splits, TEST_NAMES)
    training = splits_named(splits, TRAIN_NAMES)
    if held_out:
        train = next(iter(training), None)
        test = next(filter(has_golds, held_out), held_out[0])
    else:
        train, test = None, (training or splits)[0]
        if training:
            notes.add(f"there is no test or validation split, so {test} is read as a set with no splits")
    if others := [split for split in splits if split not in (train, test)]:
        used = " and ".join(filter(None, (train, test)))
        notes.add(f"the examples come from {used}, and not from {shown(others)}")
    return train, test
