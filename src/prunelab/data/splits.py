"""Find the splits of a file, a folder or a hub set, and choose those to use."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from prunelab.data.folders import is_hidden
from prunelab.data.hub import declared_classes
from prunelab.data.notes import NAMED_ROWS, Notes, listed, shown
from prunelab.data.tables.reader import RECORD_ENDINGS
from prunelab.data.tables.records import MAX_FILE_MIB, Record, ending_of, labelled_records, refuse_if_large, unnested
from prunelab.errors import InputError

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")
HUB_ROWS = 100_000  # No more of a split are read, since a user cannot cut a hub set down as they can a file.
SHARD = re.compile(r"-\d+-of-\d+.*")
T = TypeVar("T")


@dataclass(frozen=True)
class SplitData(Generic[T]):
    name: str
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


def folder_splits(folder: Path) -> dict[str, list[Path]]:
    """Return the files of each split, such as `dev.tsv` or the hub's `data/test-00000-of-00002.parquet`."""

    def tables(pattern: str, endings: Sequence[str]) -> dict[str, list[Path]]:
        splits: dict[str, list[Path]] = {}
        for file in sorted(folder.glob(pattern)):
            inside = file.relative_to(folder)
            is_lock = file.name.startswith("~$")  # Excel's, while the workbook is open
            if ending_of(file) in endings and file.is_file() and not is_lock and not any(map(is_hidden, inside.parts)):
                splits.setdefault(SHARD.sub("", inside.as_posix()), []).append(file)
        return splits

    beside = tables("*", RECORD_ENDINGS)
    for splits in (beside, tables("*", [".txt"]), tables("*/*", RECORD_ENDINGS)):
        if any(map(usual_name, splits)):
            break
    else:
        splits = beside or tables("*", [".txt"])
        if len(splits) != 1:
            held = listed(list(splits), NAMED_ROWS) or "no table"
            raise InputError(f"{folder} holds {held}. Give one file, or name the splits like train.csv and test.csv.")
    for split, files in splits.items():
        if len(files) > 1:
            refuse_if_large(folder / split, sum(file.stat().st_size for file in files), MAX_FILE_MIB)
    return splits


def hub_records(table: Any, notes: Notes) -> list[Record]:
    """Return the records of a hub split, or an evenly spaced sample of a large one."""
    step = max(1, math.ceil(len(table) / HUB_ROWS))
    if step > 1:  # The sample is spread out, since a split may be sorted by class.
        notes.add(f"one row in {step:,} of its {len(table):,} is read")
    # It is read as Arrow, so that a column of images or sound beside the texts is not decoded.
    rows = table.with_format("arrow")[::step].to_pylist()
    return list(map(unnested, labelled_records(rows, declared_classes(table), step)))
