"""The models, files and data sets that a spec names, and the checks that those names get before a new run."""

import os
import unicodedata
from pathlib import Path

from prunelab.errors import SpecError, unknown_name
from prunelab.files import did_you_mean, encodings_by_name, is_named_by, strings_in
from prunelab.formats import DEFAULT_FORMAT, either, served_endings, single_files
from prunelab.specs.choices import OTHER_FILE_ENDINGS, RESERVED_NAMES, is_url
from prunelab.specs.jobs import FinetuneSpec, PruneSpec, Spec
from prunelab.specs.values import names_in

MODEL_KEYS = ("model", "pruned")
DATA_KEYS = ("data", "calibration", "calibration_questions", "perplexity")
SOURCE_KEYS = (*MODEL_KEYS, *DATA_KEYS, "template")
DATA_ENDINGS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".md", ".xlsx", ".gz")
BINARY_ENDINGS = (".parquet", ".xlsx", ".xlsm")
FREE_TEXT_KEYS = {"prompts", "columns"}  # A prompt may have several lines, and so may the heading of a column.
CONTROL_CATEGORIES = ("Cc", "Zl", "Zp")  # control characters, and Unicode's own line breaks


def data_paths(spec: Spec) -> list[Path]:
    """Return the user's own files and folders of data, each once."""
    paths = (Path(name) for key, name in _sources(spec) if key in DATA_KEYS)
    return list(dict.fromkeys(path for path in paths if path.is_absolute()))


def check_names(spec: Spec) -> None:
    """Refuse a name that is unsafe, that would not do what the user meant, or that leads nowhere."""
    _refuse_control_characters(spec)
    _refuse_misleading_out(spec)
    if missing := {key: _why_missing(name) for key, name in _sources(spec) if _is_missing_path(name)}:
        raise SpecError(missing)
    paths = data_paths(spec)
    for name in filter(None, encodings_by_name(spec.encoding)):
        if not any(path.is_dir() or is_named_by(path, name) for path in paths):
            raise SpecError({"encoding": unknown_name("file", name, [path.name for path in paths])})


def refuse_shared_encoding(spec: Spec) -> None:
    """Refuse one encoding for several files. Most decode any bytes, so a UTF-8 file would be garbled in silence."""
    named = encodings_by_name(spec.encoding)
    if (shared := named.pop("", "utf-8")) == "utf-8":
        return
    texts = [path for path in data_paths(spec) if path.suffix.casefold() not in BINARY_ENDINGS]
    names = [path.name for path in texts if not any(is_named_by(path, name) for name in named)]
    if len(names) > 1:
        every_file = ",".join(f"{name}={shared}" for name in dict.fromkeys(names))
        problem = f"{shared} would apply to {' and '.join(names)}, and garble one that is in another encoding."
        raise SpecError({"encoding": f"{problem} Name each file that it is for, as in {every_file}."})


def _refuse_control_characters(spec: Spec) -> None:
    # Names end up in batch scripts and Modelfiles, where a line break would start a new instruction.
    problems = {}
    for key, value in spec.model_dump(exclude=FREE_TEXT_KEYS).items():
        for text in strings_in(value):
            # A file that someone else named may hold an escape code, which every screen and report shows as text.
            if key in SOURCE_KEYS and text.splitlines() == [text] and os.path.exists(text):  # noqa: PTH110
                continue
            if any(unicodedata.category(character) in CONTROL_CATEGORIES for character in text):
                problems[key] = f"{text[:200]!r} holds a line break or another control character. Rename or retype it."
    if problems:
        raise SpecError(problems)


def file_ending(out: str) -> str:
    """Return the ending of a name that reads as a model's file or an archive, and otherwise the empty string."""
    ending = Path(out).suffix
    return ending if ending.casefold() in (*single_files(), *OTHER_FILE_ENDINGS) else ""


def _refuse_misleading_out(spec: Spec) -> None:
    """Refuse an --out that reads as a file but would become a folder. A folder that exists may have any name."""
    out = getattr(spec, "out", None) or ""
    ending, folder = file_ending(out).casefold(), f"a folder, such as {Path(out).stem}"
    if not ending or Path(out).is_dir():
        return
    if isinstance(spec, FinetuneSpec):
        raise SpecError({"out": f"finetune writes no {ending} file. Give {folder}."})
    if isinstance(spec, PruneSpec) and spec.onnx:
        raise SpecError({"out": f"--onnx puts its file beside the safetensors. Drop --onnx, or give {folder}."})
    if ending == f".{DEFAULT_FORMAT}":
        raise SpecError({"out": f"safetensors are written with their config and side files. Give {folder}."})
    if ending not in single_files():
        files = either(single_files())
        raise SpecError({"out": f"prunelab writes no {ending} file. Give a file that ends in {files}, or {folder}."})


def _sources(spec: Spec) -> list[tuple[str, str]]:
    """Return each source that the spec or one of its steps names, with its key."""
    tables = (dict(spec), *getattr(spec, "steps", []))
    return [(key, name) for table in tables for key in SOURCE_KEYS for name in names_in(table.get(key))]


def _is_missing_path(name: str) -> bool:
    is_path = (
        name.startswith(("/", ".", "~"))
        or name.casefold().endswith((*DATA_ENDINGS, *served_endings(), "/"))
        or name.count("/") > 1
        or os.path.islink(name)  # noqa: PTH114
    )
    return is_path and name not in RESERVED_NAMES and not is_url(name) and not os.path.exists(name)  # noqa: PTH110


def _why_missing(name: str) -> str:
    if os.path.islink(name):  # noqa: PTH114 (never raises)
        return f"{name} is a link to {Path(name).readlink()}, which does not exist."
    return f"there is no file or folder {name}.{did_you_mean(name)}"
