"""Data sets on the hub: keeping what was drawn for a machine with no internet, and saying what to do on a failure."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub

from prunelab.data.contents import data_cache, file_hashes
from prunelab.data.folders import files_under
from prunelab.data.notes import Notes
from prunelab.errors import FETCH_FIRST, InputError, NotFetchedError
from prunelab.files import did_you_mean, digest, read_json, write_json

ASKING_SECONDS = 10


def arrow_cache(name: str) -> str | None:
    """Return where `datasets` may cache a local file or folder, or None for a hub set.

    Its own cache knows a file only by its path and modification time, so it would give old rows for new ones.
    """
    if not (path := Path(name)).exists():
        return None
    files = files_under(path, Notes(name, name)) if path.is_dir() else [path]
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
def reaching(name: str) -> Iterator[None]:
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


@dataclass(frozen=True)
class Kept:
    """A cache of what was read from a hub set. It is valid until the hub is seen to have another commit."""

    name: str
    part: Any  # JSON of the settings that decide what is read

    @property
    def path(self) -> Path:
        return data_cache() / f"{Path(self.name).name}-{digest(self.name, self.part)}.json"

    @cached_property
    def _commit(self) -> str | None:
        with suppress(Exception):  # whatever keeps the hub away is reported when the data is asked for
            return huggingface_hub.dataset_info(self.name, timeout=ASKING_SECONDS, expand=["sha"]).sha
        return None

    def read(self) -> Any:
        """Return the cached value, or None if the data must be read again."""
        commit = self._commit  # asked before the data is read, so that old data is never kept under a new commit
        with suppress(OSError, ValueError, KeyError, TypeError):
            kept = read_json(self.path)
            if commit in (None, kept["commit"]):
                return kept["value"]
        return None

    def write(self, value: Any) -> None:
        try:
            write_json(self.path, {"commit": self._commit, "value": value})
        except (OSError, TypeError) as error:  # the run has its data all the same
            warnings.warn(f"{self.name} is not kept for offline runs: {error}. Set PRUNELAB_CACHE.", stacklevel=1)


def kept_tables(name: str, part: Any, load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the splits that `load` gives, cached. Offline, `datasets` finds no sample, and may mix up configs."""
    with reaching(name):
        if Path(name).exists():
            return load()
        kept = Kept(name, part)
        if files := kept.read():
            with suppress(OSError, ValueError):  # the cache of `datasets` has been cleared
                return tables_in(files)
        tables = load()
    kept.write({split: [file["filename"] for file in table.cache_files] for split, table in tables.items()})
    return tables


def tables_in(files: dict[str, list[str]]) -> dict[str, Any]:
    """Open each split from its cached Arrow files."""
    from datasets import Dataset, concatenate_datasets

    return {split: concatenate_datasets(list(map(Dataset.from_file, paths))) for split, paths in files.items()}


def declared_classes(table: Any) -> dict[str, list[str]]:
    """Return the class names of each column that holds a class, or a list of classes."""
    kinds = {column: getattr(kind, "feature", kind) for column, kind in table.features.items()}
    return {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")}
