"""The models, files and data sets that a spec names, and whether they are there."""

import os
from pathlib import Path
from typing import Any

from prunelab.errors import SpecError, unknown_name
from prunelab.files import did_you_mean, encodings_by_name, is_named_by
from prunelab.formats import served_endings
from prunelab.specs import catalogue
from prunelab.specs.jobs import Spec

MODEL_KEYS = ("model", "pruned")
DATA_KEYS = ("data", "calibration", "calibration_questions", "perplexity")
SOURCE_KEYS = (*MODEL_KEYS, *DATA_KEYS)
DATA_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".md", ".xlsx", ".gz")
BINARY_ENDINGS = (".parquet", ".xlsx", ".xlsm")
OWN_NAMES = (
    catalogue.BUILT_IN,
    catalogue.OWN_ANSWERS,
    catalogue.DIGITS_DATA,
    catalogue.DIGITS_MODEL,
    *catalogue.TEXT_SETS,
)


def names_in(value: Any) -> list[str]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, str)]


def data_paths(spec: Spec) -> list[Path]:
    """The user's own files and folders of data, each once."""
    paths = (Path(name) for key, name in _named(spec) if key in DATA_KEYS)
    return list(dict.fromkeys(path for path in paths if path.is_absolute()))


def check_sources(spec: Spec) -> None:
    if missing := {key: _why_missing(name) for key, name in _named(spec) if _is_missing_path(name)}:
        raise SpecError(missing)
    paths = data_paths(spec)
    for name in filter(None, encodings_by_name(spec.encoding)):
        if not any(path.is_dir() or is_named_by(path, name) for path in paths):
            raise SpecError({"encoding": unknown_name("file", name, [path.name for path in paths])})


def refuse_shared_encoding(spec: Spec) -> None:
    """Most encodings can decode any bytes, so a UTF-8 file among the others would be garbled with no error."""
    named = encodings_by_name(spec.encoding)
    if (shared := named.pop("", "utf-8")) == "utf-8":
        return
    texts = [path for path in data_paths(spec) if path.suffix.casefold() not in BINARY_ENDINGS]
    names = [path.name for path in texts if not any(is_named_by(path, each) for each in named)]
    if len(names) > 1:
        every_file = ",".join(f"{name}={shared}" for name in dict.fromkeys(names))
        problem = f"{shared} would apply to {' and '.join(names)}, and garble one that is in another encoding."
        raise SpecError({"encoding": f"{problem} Name each file that it is for, as in {every_file}."})


def _named(spec: Spec) -> list[tuple[str, str]]:
    """Each with its key, also those of the steps."""
    tables = (dict(spec), *getattr(spec, "steps", []))
    return [(key, name) for table in tables for key in SOURCE_KEYS for name in names_in(table.get(key))]


def _is_missing_path(name: str) -> bool:
    is_path = (
        name.startswith(("/", ".", "~"))
        or name.casefold().endswith((*DATA_ENDINGS, *served_endings(), "/"))
        or name.count("/") > 1
        or os.path.islink(name)  # noqa: PTH114
    )
    return is_path and name not in OWN_NAMES and not catalogue.is_url(name) and not os.path.exists(name)  # noqa: PTH110


def _why_missing(name: str) -> str:
    if os.path.islink(name):  # noqa: PTH114 (never raises)
        return f"{name} is a link to {Path(name).readlink()}, which does not exist."
    return f"there is no file or folder {name}.{did_you_mean(name)}"
