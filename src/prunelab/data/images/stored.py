"""The splits of images that are stored as tables: on the hub, or in parquet files."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from prunelab.data.hub import arrow_cache, kept_tables
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES
from prunelab.errors import InputError

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "category")
Sampling = Literal["whole", "classes", "shards"]


def stored_splits(name: str, sampling: Sampling, size: int, unlabelled: bool) -> dict[str, Any]:
    """Each with an undecoded `image` column, and a `label` column if it has labels. A sample takes `size` bytes."""
    tables = kept_tables(name, ["images", sampling, size], partial(_tables, name, sampling, size, unlabelled))
    return {split: _with_usual_columns(name, table, unlabelled) for split, table in tables.items()}


def _tables(name: str, sampling: Sampling, size: int, unlabelled: bool) -> dict[str, Any]:
    import datasets

    from prunelab.data.images.shards import sampled_split, stored_features

    cache = arrow_cache(name)
    if Path(name).is_file():
        return {"all": datasets.Dataset.from_parquet(name, cache_dir=cache)}
    builder = datasets.load_dataset_builder(name, cache_dir=cache)
    shards = {str(split).casefold(): files for split, files in (builder.config.data_files or {}).items()}
    shards = {split: files for split, files in shards.items() if split in TRAIN_NAMES + TEST_NAMES}
    if sampling == "whole" or builder.name != "parquet" or all(len(files) == 1 for files in shards.values()):
        return {str(split).casefold(): table for split, table in datasets.load_dataset(name, cache_dir=cache).items()}
    features = builder.info.features or stored_features(next(iter(shards.values()))[0])
    label = _columns(name, features, unlabelled)[1] if sampling == "classes" else None
    return {split: sampled_split(files, features, label, size, cache) for split, files in shards.items()}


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
