"""Images from the hub, parquet files or folders. All are hashed, but only those that are used are decoded."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from prunelab.data.contents import content_fingerprint, image_hashes, is_by_name_and_size
from prunelab.data.folders import files_under, relative_names
from prunelab.data.images.image_folders import ENDINGS, NO_SPLIT, ImageListing, folder_listing, images_among
from prunelab.data.images.image_tables import listing_inside, table_listing
from prunelab.data.images.pixels import OPEN_SCALE, Cell, has_open_scale, open_image
from prunelab.data.images.stored import Sampling, stored_splits
from prunelab.data.notes import NAMED_COLUMNS, Notes, listed
from prunelab.data.overlap import copies_notes
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES
from prunelab.data.strata import with_rare_classes_first
from prunelab.data.tables.fields import RECORD_ENDINGS
from prunelab.data.tables.records import ending_of
from prunelab.data.tables.separated import refuse_other_workbooks
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.specs.catalogue import DIGITS_DATA
from prunelab.specs.jobs import IMAGE_ROLES

SAMPLED_BYTES = 2 << 30  # of a split's parquet shards; enough for some 15,000 ImageNet images
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    """`table` is a `datasets.Dataset` whose `image` column is undecoded; `rows` are this split's part of it."""

    table: Any
    rows: np.ndarray
    labels: np.ndarray
    contents: np.ndarray  # a hash of each image's bytes

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Any) -> "Split":
        return Split(self.table, self.rows[places], self.labels[places], self.contents[places])

    def followed_by(self, other: "Split") -> "Split":
        import datasets

        table, offset = self.table, 0
        if len(other) and other.table is not table:
            table, offset = (
                datasets.concatenate_datasets([each.table.select_columns("image") for each in (self, other)]),
                len(table),
            )
        rows, labels = np.concatenate([self.rows, other.rows + offset]), np.concatenate([self.labels, other.labels])
        return Split(table, rows, labels, np.concatenate([self.contents, other.contents]))

    def without(self, contents: np.ndarray) -> "Split":
        return self.take(~np.isin(self.contents, contents))

    def distinct(self) -> "Split":
        return self.take(np.sort(np.unique(self.contents, return_index=True)[1]))

    def cells(self) -> list[Cell]:
        return self.table[self.rows.tolist()]["image"]

    def images(self) -> list[Image.Image]:
        return list(map(open_image, self.cells(), self.rows.tolist()))


@dataclass(frozen=True)
class ImageData:
    name: str
    classes: list[str]  # none if the images are unlabelled, and then every label is 0
    train: Split
    test: Split
    fingerprint: str
    notes: list[str] = field(default_factory=list)
    labels_found_in: str | None = None  # where the labels were found, if the user may not have meant them as labels
    # The fingerprint and the order of the training images in release 0.2, to which its records of fine-tuning refer.
    earlier_training: dict[str, np.ndarray] = field(default_factory=dict)

    def without_classes(self) -> "ImageData":
        train, test = (replace(each, labels=np.zeros_like(each.labels)) for each in (self.train, self.test))
        return replace(self, classes=[], train=train, test=test)


def load_images(
    name: str,
    encoding: str = "utf-8",
    columns: Mapping[str, str] = {},
    *,
    whole: bool = False,
    pinned: str | None = None,
    unlabelled: bool = False,
) -> ImageData:
    """Unless `whole`, a very large set of parquet shards is cut to a seeded sample of them.

    With `unlabelled`, images that have fewer than two classes are read as having none, instead of being refused.
    `pinned` is the fingerprint that a run began with. A run from release 0.2 goes on with the splits that it had.
    """
    if name == DIGITS_DATA:
        return _assemble(name, {NO_SPLIT: _digits()}, "digits")
    if is_by_name_and_size(pinned):
        return _read(name, encoding, columns, whole, pinned, unlabelled)
    return _without_copies(_read(name, encoding, columns, whole, None, unlabelled))


def _read(
    name: str, encoding: str, columns: Mapping[str, str], whole: bool, pinned: str | None, unlabelled: bool
) -> ImageData:
    """Return the images with any copies among them, under a fingerprint of their names and sizes.

    The first release sampled with no regard to classes, and looked for no table in a folder. Its runs are known by
    their `pinned` fingerprint.
    """
    path = Path(name)
    notes = Notes(name, path.name)
    if path.is_file() and ending_of(path) != ".parquet":
        refuse_other_workbooks(path)
        if ending_of(path) not in RECORD_ENDINGS:
            raise InputError(f"{name} is not image data. Give class folders, a table of files, parquet or a hub id.")
        return _listed(name, path.parent, table_listing(path, encoding, columns, notes), notes, unlabelled)
    if path.is_dir() and (data := _in_folder(name, encoding, columns, notes, pinned, unlabelled)):
        return data
    data = _stored(name, "whole" if whole else "classes", unlabelled)
    if pinned in (None, data.fingerprint) or whole:
        return data
    return _stored(name, "shards", unlabelled)


def _without_copies(data: ImageData) -> ImageData:
    """Keep each image once, and fingerprint what is left by its content.

    The model may have been trained on a training split, so the test loses its copies of those images. Where prunelab
    drew the test itself, an image stays on the side of its first copy.
    """
    train, test, trained_on = data.train.distinct(), data.test.distinct(), 0
    if data.train.table is data.test.table:
        everything = data.test.followed_by(data.train)
        firsts = everything.take(np.argsort(everything.rows)).distinct().rows
        train, test = (each.take(np.isin(each.rows, firsts)) for each in (data.train, data.test))
        if len(firsts) < 2:
            raise InputError(f"All images of {data.name} are copies of one. Give images that differ.")
        everything, count = test.followed_by(train), min(max(1, len(test)), len(firsts) - 1)
        everything = everything.take(with_rare_classes_first(everything.labels, count))
        train, test = everything.take(slice(count, None)), everything.take(slice(count))
    else:
        trained_on = len(test) - len(unseen := test.without(train.contents))
        test = unseen
    repeats = len(data.train) + len(data.test) - len(train) - len(test) - trained_on
    return replace(
        data,
        train=train,
        test=test,
        fingerprint=content_fingerprint(
            data.classes, [(each.contents.tolist(), each.labels.tolist()) for each in (train, test)]
        ),
        notes=data.notes + copies_notes("images", repeats, trained_on, len(test)),
        earlier_training={data.fingerprint: data.train.contents},
    )


def _in_folder(
    name: str, encoding: str, columns: Mapping[str, str], notes: Notes, pinned: str | None, unlabelled: bool
) -> ImageData | None:
    """By its class folders, or else by a table in it, or else without classes. None for a folder of parquet files."""
    folder, chosen = Path(name), {role: column for role, column in columns.items() if role in IMAGE_ROLES}
    files = files_under(folder, notes)
    on_classes, on_tables = notes.copy(), notes.copy()
    by_class = folder_listing(images_among(files, folder, on_classes), folder, on_classes, with_classes=True)
    if not by_class.splits and any(each.suffix == ".parquet" for each in files):
        return None
    if chosen or not by_class.has_classes:
        if by_table := listing_inside(folder, files, encoding, chosen, on_tables):
            data = _listed(name, folder, by_table, on_tables, unlabelled)
            if pinned in (None, data.fingerprint):
                return data
        elif chosen:
            raise _refusal(f"--columns is given, but no table in {folder} is read. Give the table itself.", on_tables)
        else:
            notes = on_tables
    if by_class.has_classes:
        return _listed(name, folder, by_class, on_classes, unlabelled)
    if not (images := images_among(files, folder, notes)):
        raise _refusal(f"{folder} holds no parquet files and no images that can be read ({', '.join(ENDINGS)}).", notes)
    listing = folder_listing(images, folder, notes, with_classes=False)
    if not unlabelled:
        remedy = f"Lay it out as {folder.name}/CLASS/*.jpg, or give a table of labels."
        raise _refusal(f"{folder} has fewer than two class folders. {remedy}", notes)
    return _listed(name, folder, listing, notes, unlabelled)


def _refusal(message: str, notes: Notes) -> InputError:
    """With the notes, which often hold the cause."""
    return InputError(" ".join([message, *notes.sentences()]))


def _listed(name: str, root: Path, listing: ImageListing, notes: Notes, unlabelled: bool) -> ImageData:
    if unscaled := list(filter(has_open_scale, listing.files)):
        notes.add(f"{OPEN_SCALE}: {relative_names(unscaled, root)}")
    labels = {split: [label for _, label in own] for split, own in listing.splits.items()}
    tables = {
        split: _table([{"path": str(file), "bytes": None} for file, _ in own], labels[split])
        for split, own in listing.splits.items()
    }
    contents: list[Any] = [(os.path.relpath(file, root), file.stat().st_size) for file in listing.files]
    if listing.is_from_table:  # otherwise the paths say them
        contents.append(labels)
    try:
        data = _assemble(name, tables, digest(contents), unlabelled)
    except InputError as error:
        raise _refusal(str(error), notes) from None
    return replace(data, notes=notes.sentences() + data.notes, labels_found_in=listing.found_in)


def _stored(name: str, sampling: Sampling, unlabelled: bool) -> ImageData:
    tables = stored_splits(name, sampling, SAMPLED_BYTES, unlabelled)
    return _assemble(name, tables, digest([_content(table) for table in tables.values()]), unlabelled)


def _table(cells: list[dict[str, Any]], labels: Sequence[str]) -> Any:
    import datasets

    return datasets.Dataset.from_dict({"image": cells, "label": list(labels)})


def _digits() -> Any:
    from sklearn.datasets import load_digits

    digits, cells = load_digits(), []
    for pixels in digits.images:
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        cells.append({"path": None, "bytes": file.getvalue()})
    return _table(cells, [str(label) for label in digits.target])


def _content(table: Any) -> str:
    """Return a digest of all labels and of a spread of the images, as release 0.2 fingerprinted a table."""
    spread = table[:: max(1, len(table) // 64)]["image"]
    return digest(_label_names(table), [cell and (cell["bytes"] or b"")[-256:].hex() for cell in spread])


def _label_names(table: Any) -> list[str | None]:
    """None for a row without a label, as in the test splits of contests."""
    if "label" not in table.features:
        return [None] * len(table)
    values, names = table.data.column("label").to_pylist(), getattr(table.features["label"], "names", None)
    return [None if value in (None, -1) else names[value] if names else str(value) for value in values]


def _assemble(name: str, tables: dict[str, Any], fingerprint: str, unlabelled: bool = False) -> ImageData:
    labelled = {split: names for split, table in tables.items() if any(names := _label_names(table))}
    used, notes = _used_splits(name, list(labelled), list(tables))
    spellings = {each.casefold(): each for split in reversed(used) for each in set(labelled[split]) if each}
    declared = getattr(tables[used[0]].features["label"], "names", None) if used else None
    classes = declared or sorted(spellings.values(), key=lambda each: (int(each) if each.isdecimal() else -1, each))
    if len(spellings) < 2 and unlabelled:
        return _without_classes(name, tables, fingerprint)
    if len(spellings) < 2:
        raise InputError(f"{name} has fewer than two classes with labelled images. Give a set that has more.")
    # As spelt first, since ImageNet declares both a Cardigan and a cardigan.
    number = {spelt(each): index for spelt in (str.casefold, str) for index, each in enumerate(classes)}
    splits = []
    for split in used:
        rows = np.flatnonzero([each is not None for each in labelled[split]])
        labels = np.array([number.get(each, number[each.casefold()]) for each in labelled[split] if each is not None])
        splits.append(_shuffled(Split(tables[split], rows, labels, image_hashes(tables[split])[rows])))
    if len(splits) == 1:
        splits = _divide(splits[0], len(classes))
    return ImageData(name, list(classes), splits[0], splits[1], fingerprint, notes)


def _used_splits(name: str, usable: Sequence[str], present: Sequence[str]) -> tuple[list[str], list[str]]:
    """For training and then for testing, or one to divide; and a note on the others."""
    named = ([each for each in names if each in usable] for names in (TRAIN_NAMES, TEST_NAMES))
    used = [each[0] for each in named if each] or list(usable[:1])
    others = listed([each for each in present if each not in used], NAMED_COLUMNS)
    note = f"{Path(name).name}: the images come from {' and '.join(used)}, and not from {others}."
    return used, [note] if others else []


def _without_classes(name: str, tables: dict[str, Any], fingerprint: str) -> ImageData:
    filled = [split for split, table in tables.items() if len(table)]
    names, notes = _used_splits(name, filled, filled)
    used = [tables[each] for each in names]
    if sum(map(len, used)) < 2:
        raise InputError(f"{name} has fewer than two images.")
    splits = [
        _shuffled(Split(each, np.arange(len(each)), np.zeros(len(each), int), image_hashes(each))) for each in used
    ]
    train, test = splits if len(splits) == 2 else _divide(splits[0], 1)
    return ImageData(name, [], train, test, fingerprint, notes)


def _shuffled(split: Split) -> Split:
    """One fixed shuffle, so that the first n rows are always a fair sample, and always the same one."""
    return split.take(np.random.default_rng(0).permutation(len(split)))


def _divide(everything: Split, classes: int) -> list[Split]:
    from sklearn.model_selection import train_test_split

    can_balance = np.unique_counts(everything.labels).counts.min() >= 2 and len(everything) * HELD_OUT_SHARE >= classes
    strata = everything.labels if can_balance else None
    parts = train_test_split(np.arange(len(everything)), test_size=HELD_OUT_SHARE, random_state=0, stratify=strata)
    return [everything.take(part) for part in parts]
