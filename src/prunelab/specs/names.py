"""Refuse names that are valid text but would not do what the user meant."""

import os
import unicodedata
from pathlib import Path

from prunelab.errors import SpecError
from prunelab.files import strings_in
from prunelab.formats import DEFAULT_FORMAT, either, single_files
from prunelab.specs.catalogue import OTHER_FILE_ENDINGS
from prunelab.specs.jobs import FinetuneSpec, PruneSpec, Spec
from prunelab.specs.sources import SOURCE_KEYS

FREE_TEXT_KEYS = ("prompts", "columns")  # a prompt may have several lines, and so may the heading of a column
CONTROL_CATEGORIES = ("Cc", "Zl", "Zp")  # control characters, and Unicode's own line breaks


def refuse_control_characters(spec: Spec) -> None:
    """Names end up in batch scripts and Modelfiles, where a line break would start a new instruction."""
    problems = {
        key: f"{text[:200]!r} holds a line break or another control character. Rename or retype it."
        for key, value in spec.model_dump(exclude=set(FREE_TEXT_KEYS)).items()
        for text in strings_in(value)
        if any(unicodedata.category(character) in CONTROL_CATEGORIES for character in text)
        and not (key in SOURCE_KEYS and _is_file_to_read(text))
    }
    if problems:
        raise SpecError(problems)


def _is_file_to_read(name: str) -> bool:
    """A file that someone else named may hold an escape code, which every screen and report shows as text."""
    return name.splitlines() == [name] and os.path.exists(name)  # noqa: PTH110 (never raises)


def refuse_misleading_out(spec: Spec) -> None:
    """Refuse an --out that reads as a file but would become a folder. A folder that exists may have any name."""
    out = getattr(spec, "out", None)
    if not out or Path(out).is_dir():
        return
    ending = Path(out).suffix.casefold()
    if ending not in (*single_files(), *OTHER_FILE_ENDINGS):
        return
    folder = f"a folder, such as {Path(out).stem}"
    if isinstance(spec, FinetuneSpec):
        raise SpecError({"out": f"finetune writes no {ending} file. Give {folder}."})
    if isinstance(spec, PruneSpec) and spec.onnx:
        raise SpecError({"out": f"--onnx puts its file beside the safetensors. Drop --onnx, or give {folder}."})
    if ending == f".{DEFAULT_FORMAT}":
        raise SpecError({"out": f"safetensors are written with their config and side files. Give {folder}."})
    if ending not in single_files():
        files = either(single_files())
        raise SpecError({"out": f"prunelab writes no {ending} file. Give a file that ends in {files}, or {folder}."})
