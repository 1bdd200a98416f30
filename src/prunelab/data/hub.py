"""Load data sets from the hub, cache them for a machine with no internet, and say what to do on a failure."""

import warnings
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import huggingface_hub

from prunelab.data.contents import data_cache, file_hashes
from prunelab.data.folders import files_under
from prunelab.data.notes import Notes
from prunelab.data.tables.records import plain
from prunelab.errors import FETCH_FIRST, InputError, NotFetchedError
from prunelab.files import did_you_mean, digest, json_object_in, write_json

TIMEOUT_SECONDS = 10


class NotCachedError(InputError):
    """A hub source would have to be downloaded."""


def arrow_cache(name: str) -> str | None:
    """Return where `datasets` may cache a local file or folder, or None for a hub set.

    Its own cache knows a file only by its path and modification time, so it would give old rows for new ones.
    """
    if not (path := Path(name)).exists():
        return None
    files = files_under(path, Notes(name)) if path.is_dir() else [path]
    return str(data_cache() / f"tables-{digest(file_hashes(files).tolist())}")


def load_splits(name: str, config: str | None = None, *, streaming: bool = False) -> dict[str, Any]:
    """Return each split of a hub set, or of a folder that `datasets` can read."""
    import datasets

    cache = None if streaming else arrow_cache(name)
    splits = datasets.load_dataset(name, config, cache_dir=cache, streaming=streaming)
    return {str(split): table for split, table in splits.items()}


def preferred_split(splits: dict[str, Any], preferred: Iterable[str]) -> str:
    """Return the first of the `preferred` splits that the set has, or else its first."""
    return next(split for split in (*preferred, *splits) if split in splits)


@contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    """Turn a failure to load a data set into an error that says what to do."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets` raises a dozen unrelated kinds
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if Path(name).exists() or "No space left" in cause:
            raise InputError(f"Cannot read the data in {name}: {cause}") from error
        if huggingface_hub.is_offline_mode():
            raise NotFetchedError(
                f"HF_HUB_OFFLINE is set, and what this run needs of {name} is not cached.{did_you_mean(name)} "
                f"{FETCH_FIRST}."
            ) from error
        if "gated" in str(error):
            raise InputError(f"The data set {name} is gated. Accept its terms, then run `hf auth login`.") from error
        raise NotFetchedError(
            f"{name} is no file or folder.{did_you_mean(name)} The hub did not give it either ({cause.rstrip('.')}). "
            f"Check the name, or give a local file. No internet here? {FETCH_FIRST}."
        ) from error


class HubCache:
    """What was read from a hub set with some `settings`. It is valid until the hub is seen to have another commit."""

    def __init__(self, name: str, settings: Any, *, asks_hub: bool = True) -> None:
        self.name = name
        self.path = data_cache() / f"{Path(name).name}-{digest(name, settings)}.json"
        self.commit: str | None = None
        if asks_hub:  # This comes before the data is read, so that old data is never cached under a new commit.
            with suppress(Exception):  # Whatever keeps the hub away is reported when the data is asked for.
                self.commit = huggingface_hub.dataset_info(name, timeout=TIMEOUT_SECONDS, expand=["sha"]).sha

    def read(self) -> Any:
        """Return the cached value, or None if the data must be read again."""
        entry = json_object_in(self.path)
        return entry.get("value") if self.commit in (None, entry.get("commit")) else None

    def write(self, value: Any) -> None:
        try:
            write_json(self.path, {"commit": self.commit, "value": value})
        except (OSError, TypeError) as error:  # The run has its data all the same.
            warnings.warn(f"{self.name} is not kept for offline runs: {error}. Set PRUNELAB_CACHE.", stacklevel=1)


def cached_splits(
    name: str, settings: Any, load: Callable[[], dict[str, Any]], download: bool = True
) -> dict[str, Any]:
    """Return the splits that `load` gives, cached. Offline, `datasets` finds no sample, and may mix up configs."""
    with explaining_failure(name):
        if download and Path(name).exists():
            return load()
        cache = HubCache(name, settings, asks_hub=download)
        if files := cache.read():
            from datasets import Dataset, concatenate_datasets

            with suppress(OSError, ValueError, TypeError):  # The cache of `datasets` may have been cleared.
                return {split: concatenate_datasets(list(map(Dataset.from_file, files[split]))) for split in files}
        if not download:
            raise NotCachedError(f"{name} is no file, and is not cached.")
        tables = load()
    cache.write({split: [file["filename"] for file in table.cache_files] for split, table in tables.items()})
    return tables


def streamed_rows(name: str, config: str | None, preferred: list[str], columns: Container[str]) -> Generator:
    """Yield the rows of a split, first from the cache and then from the hub. Closing the generator caches them.

    Only the `columns` with these plain names are read. The cache serves any seed or tokenizer that needs no more rows.
    """
    cache = HubCache(name, ["text", config, preferred])
    rows = cache.read() or []  # A None marks the end of the split.
    cached = len(rows)
    yield from (row for row in rows if row is not None)
    if None in rows:
        return
    try:
        with explaining_failure(name):
            splits = load_splits(name, config, streaming=True)
            for row in islice(splits[preferred_split(splits, preferred)], cached, None):
                rows.append({key: value for key, value in row.items() if plain(key) in columns})
                yield rows[-1]
        rows.append(None)
    finally:
        if len(rows) > cached:
            cache.write(rows)


def declared_classes(table: Any) -> dict[str, list[str]]:
    """Return the class names of each column that holds a class, or a list of classes."""
    kinds = {column: getattr(kind, "feature", kind) for column, kind in table.features.items()}
    return {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")}
