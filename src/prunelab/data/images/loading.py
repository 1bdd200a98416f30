"""Load images from the hub, parquet files or folders. All are hashed, but only those that are used are decoded."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from prunelab.data.contents import READERS, content_fingerprint, image_hashes, is_by_name_and_size
from prunelab.data.folders import files_under, readable_files, relative_names
from prunelab.data.images import listings
from prunelab.data.images.listings import ENDINGS, NO_CLASS, NO_SPLIT, ImageListing, folder_listing, is_image
from prunelab.data.images.pixels import UNKNOWN_RANGE, ImageCell, fault_of, has_unknown_range, open_image, short_name
from prunelab.data.notes import NAMED_ROWS, Notes, shown
from prunelab.data.overlap import copies_notes
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES
from prunelab.data.strata import with_rare_classes_first
from prunelab.data.tables.reader import RECORD_ENDINGS, refuse_other_workbooks
from prunelab.data.tables.records import ending_of
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.specs.choices import DIGITS_DATA
from prunelab.specs.settings import IMAGE_ROLES

SAMPLED_BYTES = 2 << 30  # This much of a split's parquet shards holds some 15,000 ImageNet images.
HELD_OUT_SHARE = 0.2
CHECKED_AT_ONCE = 256


@dataclass(frozen=True)
class ImageSplit:
    """Some images of a table, in a fixed order."""

    table: Any  # a `datasets.Dataset` whose `image` column is undecoded
    rows: np.ndarray
    labels: np.ndarray
    hashes: np.ndarray  # Each is a hash of an image's bytes.

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Any) -> "ImageSplit":
        return ImageSplit(self.table, self.rows[indices], self.labels[indices], self.hashes[indices])

    def followed_by(self, other: "ImageSplit") -> "ImageSplit":
        import datasets

        table, offset = self.table, 0
        if len(other) and other.table is not table:
            parts = [split.table.select_columns("image") for split in (self, other)]
            table, offset = datasets.concatenate_datasets(parts), len(table)
        rows = np.concatenate([self.rows, other.rows + offset])
        labels = np.concatenate([self.labels, other.labels])
        return ImageSplit(table, rows, labels, np.concatenate([self.hashes, other.hashes]))

    def without(self, hashes: np.ndarray) -> "ImageSplit":
        return self.take(~np.isin(self.hashes, hashes))

    def distinct(self) -> "ImageSplit":
        return self.take(np.sort(np.unique(self.hashes, return_index=True)[1]))

    def cells(self) -> list[ImageCell]:
        return self.table[self.rows.tolist()]["image"]

    def images(self) -> list[Image.Image]:
        return list(map(open_image, self.cells(), self.rows.tolist()))


@dataclass(frozen=True)
class ImageData:
    name: str
    classes: list[str]  # none if the images are unlabelled, and then every label is 0
    train: ImageSplit
    test: ImageSplit
    fingerprint: str
    notes: list[str] = field(default_factory=list)
    labels_found_in: str | None = None  # where the labels were found, if the user may not have meant them as labels
    # The fingerprint and the order of the training images in release 0.2, to which its records of fine-tuning refer.
    earlier_training: dict[str, np.ndarray] = field(default_factory=dict)

    def without_classes(self) -> "ImageData":
        train, test = (replace(split, labels=np.zeros_like(split.labels)) for split in (self.train, self.test))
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
    """Read a set of images. Unless `whole`, a very large set of parquet shards is cut to a seeded sample of them.

    With `unlabelled`, images that have fewer than two classes are read as having none, instead of being refused.
    `pinned` is the fingerprint that a run began with. A run from release 0.2 goes on with the splits that it had.
    """
    if name == DIGITS_DATA:
        return _assemble(name, {NO_SPLIT: _digits()}, "digits")
    if not is_by_name_and_size(pinned):  # Only such a fingerprint changes what is read.
        pinned = None
    data = _from_files(name, encoding, columns, pinned, unlabelled)
    if data is None:
        data = _from_parquet(name, "whole" if whole else "classes", unlabelled)
        if pinned not in (None, data.fingerprint) and not whole:  # The first release sampled with no regard to classes.
            data = _from_parquet(name, "shards", unlabelled)
    return _without_copies(data) if pinned is None else data


def _without_copies(data: ImageData) -> ImageData:
    """Keep each image once, and fingerprint what is left by its content.

    The model may have been trained on a training split, so the test loses its copies of those images. Where prunelab
    drew the test itself, an image stays on the side of its first copy.
    """
    train = data.train.distinct()
    test = data.test.distinct()
    trained_on = 0
    if data.train.table is data.test.table:
        everything = data.test.followed_by(data.train)
        firsts = everything.take(np.argsort(everything.rows)).distinct().rows
        train, test = (split.take(np.isin(split.rows, firsts)) for split in (data.train, data.test))
        if len(firsts) < 2:
            raise InputError(f"All images of {data.name} are copies of one. Give images that differ.")
        everything = test.followed_by(train)
        count = min(max(1, len(test)), len(firsts) - 1)
        everything = everything.take(with_rare_classes_first(everything.labels, count))
        train = everything.take(slice(count, None))
        test = everything.take(slice(count))
    else:
        unseen = test.without(train.hashes)
        trained_on, test = len(test) - len(unseen), unseen
    repeats = len(data.train) + len(data.test) - len(train) - len(test) - trained_on
    contents = [(split.hashes.tolist(), split.labels.tolist()) for split in (train, test)]
    fingerprint = content_fingerprint(data.classes, contents)
    earlier = {data.fingerprint: data.train.hashes}
    notes = data.notes + copies_notes("images", repeats, trained_on, len(test))
    return replace(data, train=train, test=test, fingerprint=fingerprint, notes=notes, earlier_training=earlier)


def _from_files(
    name: str, encoding: str, columns: Mapping[str, str], pinned: str | None, unlabelled: bool
) -> ImageData | None:
    """Read image files, with any copies among them. Return None for parquet files or a hub id.

    A folder is read by its class folders, or else by a table in it, or else without classes.
    """
    path, notes = Path(name), Notes(name)
    if path.is_file() and ending_of(path) != ".parquet":
        refuse_other_workbooks(path)
        if ending_of(path) not in RECORD_ENDINGS:
            raise InputError(f"{name} is not image data. Give class folders, a table of files, parquet or a hub id.")
        return _from_listing(
            name, path.parent, listings.table_listing(path, encoding, columns, notes), notes, unlabelled
        )
    if not path.is_dir():
        return None
    files = files_under(path, notes)
    chosen = {role: columns[role] for role in columns if role in IMAGE_ROLES}
    class_notes, table_notes = deepcopy(notes), deepcopy(notes)  # Only those of the way that is taken are shown.
    by_class = folder_listing(readable_files(files, is_image, path, class_notes), path, class_notes, with_classes=True)
    if not by_class.splits and any(file.suffix == ".parquet" for file in files):
        return None
    if chosen or not by_class.has_classes:
        if by_table := listings.listing_inside(path, files, encoding, chosen, table_notes):
            data = _from_listing(name, path, by_table, table_notes, unlabelled)
            if pinned in (None, data.fingerprint):  # The first release looked for no table in a folder.
                return data
        elif chosen:
            raise table_notes.refusal(f"--columns is given, but no table in {path} is read. Give the table itself.")
        else:
            notes = table_notes
    if by_class.has_classes:
        return _from_listing(name, path, by_class, class_notes, unlabelled)
    if not (images := readable_files(files, is_image, path, notes)):
        raise notes.refusal(f"{path} holds no parquet files and no images that can be read ({', '.join(ENDINGS)}).")
    listing = folder_listing(images, path, notes, with_classes=False)
    if not unlabelled:
        remedy = f"Lay it out as {path.name}/CLASS/*.jpg, or give a table of labels."
        raise notes.refusal(f"{path} has fewer than two class folders. {remedy}")
    return _from_listing(name, path, listing, notes, unlabelled)


def _from_listing(name: str, root: Path, listing: ImageListing, notes: Notes, unlabelled: bool) -> ImageData:
    """Return the images of a listing, under a fingerprint of their names and sizes."""
    if unscaled := list(filter(has_unknown_range, listing.files)):
        notes.add(f"{UNKNOWN_RANGE}: {relative_names(unscaled, root)}")
    labels, tables = {}, {}
    for split, images in listing.splits.items():
        labels[split] = [label for _, label in images]
        tables[split] = _table([{"path": str(file), "bytes": None} for file, _ in images], labels[split])
    contents: list[Any] = [(os.path.relpath(file, root), file.stat().st_size) for file in listing.files]
    if listing.is_from_table:  # Otherwise the paths hold the labels.
        contents.append(labels)
    try:
        data = _assemble(name, tables, digest(contents), unlabelled)
    except InputError as error:
        raise notes.refusal(str(error)) from None
    return replace(data, notes=notes.sentences() + data.notes, labels_found_in=listing.found_in)


def _from_parquet(name: str, sampling: str, unlabelled: bool) -> ImageData:
    from prunelab.data.images.stored import stored_splits  # It imports `datasets`, which takes seconds.

    tables = stored_splits(name, sampling, SAMPLED_BYTES, unlabelled)
    return _assemble(name, tables, digest([_sampled_fingerprint(table) for table in tables.values()]), unlabelled)


def _table(cells: list[dict[str, Any]], labels: list[str]) -> Any:
    import datasets

    return datasets.Dataset.from_dict({"image": cells, "label": labels})


def _digits() -> Any:
    from sklearn.datasets import load_digits

    digits, cells = load_digits(), []
    for pixels in digits.images:
        file = io.BytesIO()
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(file, "PNG")
        cells.append({"path": None, "bytes": file.getvalue()})
    return _table(cells, [str(label) for label in digits.target])


def _sampled_fingerprint(table: Any) -> str:
    """Return a digest of all labels and of a spread of the images, as release 0.2 fingerprinted a table."""
    spread = table[:: max(1, len(table) // 64)]["image"]
    return digest(_label_names(table), [cell and (cell["bytes"] or b"")[-256:].hex() for cell in spread])


def _label_names(table: Any) -> list[str | None]:
    """Return each row's class, or None for a row without one, as in the test splits of contests."""
    if "label" not in table.features:
        return [None] * len(table)
    values = table.data.column("label").to_pylist()
    names = getattr(table.features["label"], "names", None)
    name_of = names.__getitem__ if names else str
    return [None if value in (None, -1) else name_of(value) for value in values]


def _assemble(name: str, tables: dict[str, Any], fingerprint: str, unlabelled: bool = False) -> ImageData:
    """Choose the training and the test split, number their classes, and shuffle them."""
    labels = {split: _label_names(table) for split, table in tables.items()}
    used, notes = _used_splits(name, [split for split in tables if any(labels[split])], list(tables))
    spellings = {label.casefold(): label for split in reversed(used) for label in set(labels[split]) if label}
    if len(spellings) > 1:
        declared = getattr(tables[used[0]].features["label"], "names", None)
        classes = declared or sorted(spellings.values(), key=lambda text: (int(text) if text.isdecimal() else -1, text))
    elif unlabelled:
        classes = []
        labels = {split: [NO_CLASS] * len(table) for split, table in tables.items() if len(table)}
        used, notes = _used_splits(name, list(labels), list(labels))
        if sum(len(tables[split]) for split in used) < 2:
            raise InputError(f"{name} has fewer than two images.")
    else:
        raise InputError(f"{name} has fewer than two classes with labelled images. Give a set that has more.")
    # The exact spelling comes first, since ImageNet declares both a Cardigan and a cardigan.
    number = {spelt(label): index for spelt in (str.casefold, str) for index, label in enumerate(classes or [NO_CLASS])}
    splits = []
    for split in used:
        rows = np.flatnonzero([label is not None for label in labels[split]])
        numbers = [number.get(label, number[label.casefold()]) for label in labels[split] if label is not None]
        images = ImageSplit(tables[split], rows, np.array(numbers), image_hashes(tables[split])[rows])
        # The shuffle is fixed, so that the first n rows are always a fair sample, and always the same one.
        splits.append(images.take(np.random.default_rng(0).permutation(len(images))))
    train, test = splits if len(splits) == 2 else _train_and_test(splits[0], max(1, len(classes)))
    return ImageData(name, list(classes), train, test, fingerprint, notes)


def _used_splits(name: str, usable: Sequence[str], present: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the training and the test split, or one split to divide, and a note on the others."""
    named = ([split for split in names if split in usable] for names in (TRAIN_NAMES, TEST_NAMES))
    used = [splits[0] for splits in named if splits] or list(usable[:1])
    others = shown([split for split in present if split not in used])
    note = f"{Path(name).name}: the images come from {' and '.join(used)}, and not from {others}."
    return used, [note] if others else []


def _train_and_test(everything: ImageSplit, classes: int) -> list[ImageSplit]:
    from sklearn.model_selection import train_test_split

    can_balance = np.unique_counts(everything.labels).counts.min() >= 2 and len(everything) * HELD_OUT_SHARE >= classes
    strata = everything.labels if can_balance else None
    parts = train_test_split(np.arange(len(everything)), test_size=HELD_OUT_SHARE, random_state=0, stratify=strata)
    return [everything.take(part) for part in parts]


class ImageScreener:
    """A check that decodes each image at most once, and only as many as a run uses. It tells `note` of failures."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._is_readable: dict[int, bool] = {}  # by content

    def screened(self, split: ImageSplit, count: int) -> ImageSplit:
        """Return the split without as many faulty images as it takes for its first `count` to be readable."""
        kept, faults, start = np.ones(len(split), bool), list[str](), 0
        while start < len(split) and (needed := count - int(kept[:start].sum())) > 0:
            part = split.take(slice(start, start + min(needed, CHECKED_AT_ONCE)))
            faults += self._check(part.take([key not in self._is_readable for key in part.hashes.tolist()]))
            kept[start : start + len(part)] = [self._is_readable[key] for key in part.hashes.tolist()]
            start += len(part)
        if faults:
            more = f"; and {len(faults) - NAMED_ROWS:,} more" if len(faults) > NAMED_ROWS else ""
            self._note(f"Images that cannot be read are set aside: {'; '.join(faults[:NAMED_ROWS])}{more}.")
        return split.take(kept)

    def first(self, split: ImageSplit, count: int) -> ImageSplit:
        return self.screened(split, count).take(slice(count))

    def _check(self, split: ImageSplit) -> list[str]:
        cells = split.cells()
        with ThreadPoolExecutor(READERS) as pool:
            faults = list(pool.map(fault_of, cells))
        self._is_readable |= zip(split.hashes.tolist(), (fault is None for fault in faults), strict=True)
        named = zip(cells, split.rows.tolist(), faults, strict=True)
        return [f"{short_name(cell, row)} ({fault})" for cell, row, fault in named if fault]
