"""A seeded sample of a split that is stored in many parquet shards, with every class in proportion."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import fsspec
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter
from datasets.utils.file_utils import xgetsize
from pyarrow import parquet
from scipy.stats import binomtest, chisquare

from prunelab.data.hub import data_cache
from prunelab.files import digest, staged

READERS = 8
UNFAIR_BELOW = 1e-3  # the chance that shuffled shards look so sorted


@dataclass(frozen=True)
class RowGroup:
    """The least that can be read of a parquet file."""

    file: str
    number: int
    labels: list[Any]


def stored_features(file: str) -> Any:
    with _open(file) as stream:
        return datasets.Features.from_arrow_schema(parquet.read_schema(stream))


def sampled_split(files: Any, features: Any, label: str | None, size: int, cache: str | None = None) -> Any:
    """About `size` bytes of the `files`. Whole shards, unless the `label` column shows them to be sorted by class.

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
                if not _is_fair(Counter(sample), everything := Counter(_labels(groups))):
                    _write(path, _stratified(groups, everything, len(sample) / everything.total()), features)
        if path.exists():
            return datasets.Dataset.from_file(str(path))
    return datasets.load_dataset("parquet", data_files=chosen, features=features, split="train", cache_dir=cache)


def _open(file: str) -> Any:
    # Without read-ahead, which would download megabytes of images with each run of labels.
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
    """Where the rows have one value, the file's footer tells it."""
    group = shard.metadata.row_group(number)
    (facts,) = [each.statistics for each in map(group.column, range(group.num_columns)) if each.path_in_schema == name]
    if facts and facts.has_min_max and facts.min == facts.max and facts.null_count == 0:
        return [facts.min] * group.num_rows
    return shard.read_row_group(number, [name]).column(0).to_pylist()


def _labels(groups: list[RowGroup]) -> list[Any]:
    return [label for group in groups for label in group.labels]


def _is_shuffled(labels: list[Any], kind: Any) -> bool:
    """Whether they hold every declared class, and neighbours agree no more often than by chance."""
    counts = Counter(labels)
    if not isinstance(kind, datasets.ClassLabel) or len(counts.keys() - {None, -1}) < max(2, kind.num_classes):
        return False
    chance = sum((count / len(labels)) ** 2 for count in counts.values())
    agreeing = sum(a == b for a, b in pairwise(labels))
    return binomtest(agreeing, len(labels) - 1, chance, alternative="greater").pvalue >= UNFAIR_BELOW


def _is_fair(sample: Counter[Any], everything: Counter[Any]) -> bool:
    if len(everything) < 2 or len(sample) < len(everything):
        return len(everything) < 2
    expected = np.array(list(everything.values())) * sample.total() / everything.total()
    return chisquare([sample[each] for each in everything], expected).pvalue >= UNFAIR_BELOW


def _stratified(groups: list[RowGroup], everything: Counter[Any], share: float) -> list[tuple[RowGroup, list[int]]]:
    """That share of each class, from as few row groups as a seeded order of them allows."""
    wanted = {each: max(1, round(count * share)) for each, count in everything.items()}
    taken: dict[int, list[int]] = {}
    for place in np.random.default_rng(0).permutation(len(groups)).tolist():
        for row, label in enumerate(groups[place].labels):
            if wanted[label]:
                wanted[label] -= 1
                taken.setdefault(place, []).append(row)
    return [(groups[place], rows) for place, rows in sorted(taken.items())]


def _write(path: Path, parts: list[tuple[RowGroup, list[int]]], features: Any) -> None:
    def read(part: tuple[RowGroup, list[int]]) -> pa.Table:
        with _open(part[0].file) as stream:
            return parquet.ParquetFile(stream).read_row_group(part[0].number, list(features)).take(part[1])

    with staged(path) as draft, ArrowWriter(features=features, path=str(draft)) as writer:
        with ThreadPoolExecutor(READERS) as pool:
            for table in pool.map(read, parts):
                writer.write_table(table)
        writer.finalize()
