"""Load images that are stored in tables, on the hub or as parquet, and take a seeded sample of a very large set."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import fsspec
import numpy as np
from datasets.arrow_writer import ArrowWriter
from datasets.utils.file_utils import xgetsize
from pyarrow import parquet
from scipy.stats import binomtest, chisquare

from prunelab.data.contents import READERS, data_cache
from prunelab.data.hub import arrow_cache, cached_splits
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES
from prunelab.errors import InputError
from prunelab.files import digest, staged

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "category")
SIGNIFICANCE = 1e-3  # Shards count as sorted by class below this p-value.


@dataclass(frozen=True)
class RowGroup:
    """The smallest part of a parquet file that can be read alone."""

    file: str
    number: int
    labels: list[Any]


def stored_splits(name: str, sampling: str, size: int, unlabelled: bool) -> dict[str, Any]:
    """Return each split with an undecoded `image` column, and a `label` column if it has labels.

    `sampling` is "whole", or else about `size` bytes are taken: as whole "shards", or with "classes" in proportion.
    """
    splits = cached_splits(name, ["images", sampling, size], partial(_tables, name, sampling, size, unlabelled))
    for split, table in splits.items():
        image, label = _columns(name, table.features, unlabelled)
        names = {image: "image", label: "label"} if label else {image: "image"}
        renamed = table.select_columns(list(names)).rename_columns(names)
        splits[split] = renamed.cast_column("image", datasets.Image(decode=False))
    return splits


def _tables(name: str, sampling: str, size: int, unlabelled: bool) -> dict[str, Any]:
    cache = arrow_cache(name)
    if Path(name).is_file():
        return {"all": datasets.Dataset.from_parquet(name, cache_dir=cache)}
    builder = datasets.load_dataset_builder(name, cache_dir=cache)
    shards = {str(split).casefold(): files for split, files in (builder.config.data_files or {}).items()}
    shards = {split: files for split, files in shards.items() if split in TRAIN_NAMES + TEST_NAMES}
    if sampling == "whole" or builder.name != "parquet" or all(len(files) == 1 for files in shards.values()):
        return {str(split).casefold(): table for split, table in datasets.load_dataset(name, cache_dir=cache).items()}
    if not (features := builder.info.features):
        with _open(next(iter(shards.values()))[0]) as stream:
            features = datasets.Features.from_arrow_schema(parquet.read_schema(stream))
    label = _columns(name, features, unlabelled)[1] if sampling == "classes" else None
    return {split: _sampled_split(files, features, label, size, cache) for split, files in shards.items()}


def _columns(name: str, features: Any, unlabelled: bool) -> tuple[str, str | None]:
    """Return the column of the images, and that of their labels."""
    images = [key for key, kind in features.items() if isinstance(kind, datasets.Image)]
    images += [key for key, kind in features.items() if isinstance(kind, dict) and "bytes" in kind]
    labels = [key for usual in LABEL_COLUMNS for key in features if key.casefold() == usual]
    labels += [key for key, kind in features.items() if isinstance(kind, datasets.ClassLabel)]
    if not images or not (labels or unlabelled):
        needed = "an image column" if unlabelled else "an image column and a label column"
        raise InputError(f"{name} needs {needed}, but has {', '.join(features)}.")
    return images[0], next(iter(labels), None)


def _sampled_split(files: Any, features: Any, label: str | None, size: int, cache: str | None) -> Any:
    """Return about `size` bytes of the `files`: whole shards, unless the `label` column shows them to be sorted.

    `cache` is the folder for local files, whose name changes with their content.
    """
    count = max(1, size // max(1, xgetsize(files[0])))
    chosen = [files[index] for index in sorted(np.random.default_rng(0).permutation(len(files))[:count])]
    if label and len(chosen) < len(files):
        path = Path(cache or data_cache()) / f"sample-{digest(list(files), files.origin_metadata, size)}.arrow"
        if not path.exists():
            sample = _labels(_row_groups(chosen, label))
            # Reading every label of a large set takes thousands of requests.
            if not _is_shuffled(sample, features[label]):
                groups = _row_groups(files, label)
                everything = Counter(_labels(groups))
                if not _is_representative(Counter(sample), everything):
                    _write(path, _stratified(groups, everything, len(sample) / everything.total()), features)
        if path.exists():
            return datasets.Dataset.from_file(str(path))
    return datasets.load_dataset("parquet", data_files=chosen, features=features, split="train", cache_dir=cache)


def _open(file: str) -> Any:
    # Read-ahead is off, since it would download megabytes of images with each run of labels.
    system, path = fsspec.url_to_fs(file)
    return system.open(path, "rb", cache_type="none")


def _row_groups(files: list[str], label: str) -> list[RowGroup]:
    def read(file: str) -> list[RowGroup]:
        with _open(file) as stream:
            shard = parquet.ParquetFile(stream)
            numbers = range(shard.num_row_groups if label in shard.schema_arrow.names else 0)
            return [RowGroup(file, number, _column(shard, number, label)) for number in numbers]

    with ThreadPoolExecutor(READERS) as pool:
        return [group for groups in pool.map(read, files) for group in groups]


def _column(shard: parquet.ParquetFile, number: int, name: str) -> list[Any]:
    """Return a row group's values in one column. If they are all the same, the file's footer is enough."""
    group = shard.metadata.row_group(number)
    (stats,) = [part.statistics for part in map(group.column, range(group.num_columns)) if part.path_in_schema == name]
    if stats and stats.has_min_max and stats.min == stats.max and stats.null_count == 0:
        return [stats.min] * group.num_rows
    return shard.read_row_group(number, [name]).column(0).to_pylist()


def _labels(groups: list[RowGroup]) -> list[Any]:
    return [label for group in groups for label in group.labels]


def _is_shuffled(labels: list[Any], kind: Any) -> bool:
    """Return whether the labels hold every declared class, and neighbours agree no more often than by chance."""
    counts = Counter(labels)
    if not isinstance(kind, datasets.ClassLabel) or len(counts.keys() - {None, -1}) < max(2, kind.num_classes):
        return False
    chance = sum((count / len(labels)) ** 2 for count in counts.values())
    agreeing = sum(a == b for a, b in pairwise(labels))
    return binomtest(agreeing, len(labels) - 1, chance, alternative="greater").pvalue >= SIGNIFICANCE


def _is_representative(sample: Counter[Any], everything: Counter[Any]) -> bool:
    if len(everything) < 2 or len(sample) < len(everything):
        return len(everything) < 2
    expected = np.array(list(everything.values())) * sample.total() / everything.total()
    return chisquare([sample[label] for label in everything], expected).pvalue >= SIGNIFICANCE


def _stratified(groups: list[RowGroup], everything: Counter[Any], share: float) -> list[tuple[RowGroup, list[int]]]:
    """Choose the rows for that share of each class, from as few row groups as a seeded order of them allows."""
    wanted = {label: max(1, round(count * share)) for label, count in everything.items()}
    taken: dict[int, list[int]] = {}
    for index in np.random.default_rng(0).permutation(len(groups)).tolist():
        for row, label in enumerate(groups[index].labels):
            if wanted[label]:
                wanted[label] -= 1
                taken.setdefault(index, []).append(row)
    return [(groups[index], rows) for index, rows in sorted(taken.items())]


def _write(path: Path, parts: list[tuple[RowGroup, list[int]]], features: Any) -> None:
    def read(part: tuple[RowGroup, list[int]]) -> Any:
        with _open(part[0].file) as stream:
            return parquet.ParquetFile(stream).read_row_group(part[0].number, list(features)).take(part[1])

    with staged(path) as temporary, ArrowWriter(features=features, path=str(temporary)) as writer:
        with ThreadPoolExecutor(READERS) as pool:
            for table in pool.map(read, parts):
                writer.write_table(table)
        writer.finalize()
