"""Images from the hub, parquet files or folders. Only the images that are used are decoded."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from prunelab.data.hub import kept_tables
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.specs.catalogue import DIGITS_DATA

MAX_PIXELS = 100_000_000
SAMPLED_BYTES = 2 << 30  # of a split's parquet shards; enough for some 15,000 ImageNet images
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "category")
ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif")
HELD_OUT_SHARE = 0.2
Sampling = Literal["whole", "classes", "shards"]


@dataclass(frozen=True)
class Split:
    """`table` is a `datasets.Dataset` whose `image` column is undecoded; `rows` are this split's part of it."""

    table: Any
    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Any) -> "Split":
        return Split(self.table, self.rows[places], self.labels[places])

    def followed_by(self, other: "Split") -> "Split":
        import datasets

        table, offset = self.table, 0
        if len(other) and other.table is not table:
            table, offset = (
                datasets.concatenate_datasets([each.table.select_columns("image") for each in (self, other)]),
                len(table),
            )
        rows, labels = np.concatenate([self.rows, other.rows + offset]), np.concatenate([self.labels, other.labels])
        return Split(table, rows, labels)

    def images(self) -> list[Image.Image]:
        rows = self.rows.tolist()
        return [open_image(cell, row) for cell, row in zip(self.table[rows]["image"], rows, strict=True)]


@dataclass(frozen=True)
class ImageData:
    name: str
    classes: list[str]  # none if the images are unlabelled, and then every label is 0
    train: Split
    test: Split
    fingerprint: str


def open_image(cell: dict[str, Any] | None, row: int) -> Image.Image:
    name = (cell or {}).get("path") or f"the image in row {row}"
    try:
        if cell is None:
            raise OSError("it is empty")
        with Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise OSError(f"it is over the limit of {MAX_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # convert() would clip 16-bit grey to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {name}: {error}. Remove or replace it.") from error


def load_images(name: str, *, whole: bool = False, pinned: str | None = None, unlabelled: bool = False) -> ImageData:
    """Unless `whole`, a very large set of parquet shards is cut to a seeded sample of them.

    `pinned` is the fingerprint that a run began with. The first release sampled with no regard to classes.
    With `unlabelled`, images that have fewer than two classes are read as having none, instead of being refused.
    """
    path = Path(name)
    if name == DIGITS_DATA:
        return _assemble(name, {"all": _digits()}, "digits")
    if path.is_dir() and (folders := _folders(path, unlabelled)):
        listing = {
            split: [(file, label) for label, files in found.items() for file in files] for split, found in folders
        }
        sizes = [
            (os.path.relpath(file, path), Path(file).stat().st_size) for each in listing.values() for file, _ in each
        ]
        tables = {split: _table([{"path": file, "bytes": None} for file, _ in each], [label for _, label in each])
                  for split, each in listing.items()}  # fmt: skip
        return _assemble(name, tables, digest(sizes), unlabelled)
    if path.is_file() and path.suffix.casefold() != ".parquet":
        raise InputError(f"{name} is not image data. Give a parquet file, a folder of class folders, or a hub id.")
    data = _stored(name, "whole" if whole else "classes", unlabelled)
    if pinned in (None, data.fingerprint) or whole:
        return data
    return _stored(name, "shards", unlabelled)


def _stored(name: str, sampling: Sampling, unlabelled: bool) -> ImageData:
    tables = kept_tables(name, ["images", sampling, SAMPLED_BYTES], partial(_stored_tables, name, sampling, unlabelled))
    tables = {split: _with_usual_columns(name, table, unlabelled) for split, table in tables.items()}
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


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def _subfolders(path: Path) -> list[Path]:
    return sorted(each for each in path.iterdir() if each.is_dir() and not is_hidden(each.name))


def _folders(path: Path, unlabelled: bool) -> list[tuple[str, dict[str, list[str]]]]:
    """The image files of each class of each split, or nothing for a folder of parquet files."""
    splits = {
        each.name.casefold(): each for each in _subfolders(path) if each.name.casefold() in TRAIN_NAMES + TEST_NAMES
    }
    found = []
    for split, folder in (splits or {"all": path}).items():
        classes = {each.name: files for each in _subfolders(folder) if (files := _image_files(each))}
        if classes:
            found.append((split, classes))
    if not found and any(path.rglob("*.parquet")):
        return []
    if unlabelled and len({label.casefold() for _, classes in found for label in classes}) < 2:
        found = [
            (split, {"": files}) for split, each in (splits or {"all": path}).items() if (files := _image_files(each))
        ]
        if not found:
            raise InputError(f"{path} holds no images and no parquet files.")
    if not found:
        raise InputError(f"{path} holds no parquet files and no class folders. Lay it out as {path.name}/CLASS/*.jpg.")
    return found


def _image_files(folder: Path) -> list[str]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name)]
        files += [f"{parent}/{name}" for name in names if name.casefold().endswith(ENDINGS) and not is_hidden(name)]
    return sorted(files)


def _stored_tables(name: str, sampling: Sampling, unlabelled: bool) -> dict[str, Any]:
    import datasets

    from prunelab.data.shards import sampled_split, stored_features

    if Path(name).is_file():
        return {"all": datasets.Dataset.from_parquet(name)}
    builder = datasets.load_dataset_builder(name)
    shards = {str(split).casefold(): files for split, files in (builder.config.data_files or {}).items()}
    shards = {split: files for split, files in shards.items() if split in TRAIN_NAMES + TEST_NAMES}
    if sampling == "whole" or builder.name != "parquet" or all(len(files) == 1 for files in shards.values()):
        return {str(split).casefold(): table for split, table in datasets.load_dataset(name).items()}
    features = builder.info.features or stored_features(next(iter(shards.values()))[0])
    label = _columns(name, features, unlabelled)[1] if sampling == "classes" else None
    return {split: sampled_split(files, features, label, SAMPLED_BYTES) for split, files in shards.items()}


def _columns(name: str, features: Any, unlabelled: bool) -> tuple[str, str | None]:
    """Those of the images and of their labels."""
    import datasets

    images = [key for key, kind in features.items() if isinstance(kind, datasets.Image)]
    images += [key for key, kind in features.items() if isinstance(kind, dict) and "bytes" in kind]
    labels = [key for usual in LABEL_COLUMNS for key in features if key.casefold() == usual]
    labels += [key for key, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    if not images or not (labels or unlabelled):
        needed = "an image column" if unlabelled else "an image column and a label column"
        raise InputError(f"{name} needs {needed}, but has {', '.join(features)}.")
    return images[0], next(iter(labels), None)


def _with_usual_columns(name: str, table: Any, unlabelled: bool) -> Any:
    import datasets

    image, label = _columns(name, table.features, unlabelled)
    names = {image: "image"} | ({label: "label"} if label else {})
    table = table.select_columns(list(names)).rename_columns(names)
    return table.cast_column("image", datasets.Image(decode=False))


def _content(table: Any) -> str:
    """All labels and a spread of the images."""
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
    train = next((split for split in TRAIN_NAMES if split in labelled), None)
    test = next((split for split in TEST_NAMES if split in labelled), None)
    used = [split for split in (train, test) if split] or list(labelled)[:1]
    spellings = {each.casefold(): each for split in reversed(used) for each in set(labelled[split]) if each}
    declared = getattr(tables[used[0]].features["label"], "names", None) if used else None
    classes = declared or sorted(spellings.values(), key=lambda each: (int(each) if each.isdecimal() else -1, each))
    if len(spellings) < 2 and unlabelled:
        return _without_classes(name, tables, fingerprint)
    if len(spellings) < 2:
        raise InputError(f"{name} has fewer than two classes with labelled images.")
    # As spelt first, since ImageNet declares both a Cardigan and a cardigan.
    number = {spelt(each): index for spelt in (str.casefold, str) for index, each in enumerate(classes)}
    splits = []
    for split in used:
        rows = np.flatnonzero([each is not None for each in labelled[split]])
        labels = np.array([number.get(each, number[each.casefold()]) for each in labelled[split] if each is not None])
        splits.append(_shuffled(Split(tables[split], rows, labels)))
    if len(splits) == 1:
        splits = _divide(splits[0], len(classes))
    return ImageData(name, list(classes), splits[0], splits[1], fingerprint)


def _without_classes(name: str, tables: dict[str, Any], fingerprint: str) -> ImageData:
    filled = {split: table for split, table in tables.items() if len(table)}
    named = [next((filled[each] for each in names if each in filled), None) for names in (TRAIN_NAMES, TEST_NAMES)]
    used = [table for table in named if table is not None] or list(filled.values())[:1]
    if sum(map(len, used)) < 2:
        raise InputError(f"{name} has fewer than two images.")
    splits = [_shuffled(Split(table, np.arange(len(table)), np.zeros(len(table), int))) for table in used]
    train, test = splits if len(splits) == 2 else _divide(splits[0], 1)
    return ImageData(name, [], train, test, fingerprint)


def _shuffled(split: Split) -> Split:
    """One fixed shuffle, so that the first n rows are always a fair sample, and always the same one."""
    return split.take(np.random.default_rng(0).permutation(len(split)))


def _divide(everything: Split, classes: int) -> list[Split]:
    from sklearn.model_selection import train_test_split

    can_balance = np.unique_counts(everything.labels).counts.min() >= 2 and len(everything) * HELD_OUT_SHARE >= classes
    strata = everything.labels if can_balance else None
    parts = train_test_split(np.arange(len(everything)), test_size=HELD_OUT_SHARE, random_state=0, stratify=strata)
    return [everything.take(part) for part in parts]
