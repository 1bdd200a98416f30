"""The splits of a file, a folder or a hub set, and which of them are used."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from prunelab.data.folders import is_hidden
from prunelab.data.hub import declared_classes, kept_tables
from prunelab.data.notes import NAMED_COLUMNS, NAMED_ROWS, Notes, listed
from prunelab.data.tables.fields import RECORD_ENDINGS, unnested
from prunelab.data.tables.records import MAX_FILE_MIB, Record, ending_of, labelled_records, refuse_if_large
from prunelab.errors import InputError

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")
HUB_ROWS = 100_000  # of a split; a user cannot cut a hub set down as they can a file
SHARD = re.compile(r"-\d+-of-\d+.*")


def usual_name(split: str) -> str | None:
    """The `dev` of `sst2_dev.tsv` or `dev_matched`."""
    words = re.split(r"[^a-z]+", split.casefold())
    return next((word for word in words if word in TRAIN_NAMES + TEST_NAMES), None)


def among(splits: Iterable[str], names: Sequence[str]) -> list[str]:
    """The splits that go by one of `names`, in the order of those, and `train` before `train_extra`."""
    shortest_first = sorted(splits, key=lambda each: (len(each), each))
    return [split for name in names for split in shortest_first if usual_name(split) == name]


def chosen_splits(splits: Sequence[str], has_golds: Callable[[str], bool], notes: Notes) -> tuple[str | None, str]:
    """Those for training and for testing. Contests hide their test split's golds, so one with golds is preferred."""
    held_out, training = among(splits, TEST_NAMES), among(splits, TRAIN_NAMES)
    if held_out:
        test = next((each for each in held_out if has_golds(each)), held_out[0])
        train = next(iter(training), None)
    else:
        train, test = None, (training or splits)[0]
        if training:
            notes.add(f"there is no test or validation split, so {test} is read as a set with no splits")
    if others := [each for each in splits if each not in (train, test)]:
        used = " and ".join(filter(None, (train, test)))
        notes.add(f"the examples come from {used}, and not from {listed(others, NAMED_COLUMNS)}")
    return train, test


def folder_splits(folder: Path) -> dict[str, list[Path]]:
    """The files of each split: `dev.tsv`, or as the hub has them, `data/test-00000-of-00002.parquet`."""

    def tables(pattern: str, endings: Sequence[str]) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for file in sorted(folder.glob(pattern)):
            inside = file.relative_to(folder)
            is_lock = file.name.startswith("~$")  # Excel's, while the workbook is open
            if ending_of(file) in endings and file.is_file() and not is_lock and not any(map(is_hidden, inside.parts)):
                found.setdefault(SHARD.sub("", inside.as_posix()), []).append(file)
        return found

    beside = tables("*", RECORD_ENDINGS)
    for found in (beside, tables("*", [".txt"]), tables("*/*", RECORD_ENDINGS)):
        if any(map(usual_name, found)):
            break
    else:
        found = beside or tables("*", [".txt"])
        if len(found) != 1:
            held = listed(list(found), NAMED_ROWS) or "no table"
            raise InputError(f"{folder} holds {held}. Give one file, or name the splits like train.csv and test.csv.")
    for split, files in found.items():
        if len(files) > 1:
            refuse_if_large(folder / split, sum(each.stat().st_size for each in files), MAX_FILE_MIB)
    return found


def hub_splits(source: str) -> dict[str, Any]:
    """`source` is `ID` or `ID:CONFIG`."""
    name, _, config = source.partition(":")

    def load() -> dict[str, Any]:
        import datasets

        return {str(split): table for split, table in datasets.load_dataset(name, config or None).items()}

    return kept_tables(name, ["examples", config], load)


def hub_records(table: Any, notes: Notes) -> list[Record]:
    step = max(1, -(-len(table) // HUB_ROWS))
    if step > 1:  # spread out, since a split may be sorted by class
        notes.add(f"one row in {step:,} of its {len(table):,} is read")
    # As Arrow, so that a column of images or sound beside the texts is not decoded.
    records = labelled_records(table.with_format("arrow")[::step].to_pylist(), declared_classes(table))
    return unnested(Record(f"row {place * step + 1}", each.pairs) for place, each in enumerate(records))
