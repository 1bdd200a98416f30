"""Choosing what lays a model out as GGUF: the user's template, prunelab's own writer, or llama.cpp's converter."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch

from prunelab.errors import InputError
from prunelab.exports.base import export_for
from prunelab.exports.gguf.architecture import Architecture
from prunelab.exports.gguf.converter import HOW_TO_GET, convert, find_converter
from prunelab.exports.gguf.own_tensors import own_tensors
from prunelab.exports.gguf.stored import TemplateFile
from prunelab.exports.gguf.template import Template
from prunelab.exports.gguf.tensors import FileTensor
from prunelab.exports.gguf.tokenizer import pre_tokenizer_of
from prunelab.exports.side_files import copy_side_files, remove_local_paths, rewrite_json
from prunelab.files import RECORD, digest, free_disk, json_object_in, scratch_dir
from prunelab.formats import DEFAULT_FORMAT
from prunelab.model_files import BASE_CARD
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.source import Source
from prunelab.models.stored import weight_files, weights_dtype
from prunelab.probe.servers.process import gguf_parts
from prunelab.progress import SILENT, Progress
from prunelab.structure.layers import parameter_count

TEMPLATE = "unquantised.gguf"
OWN_WRITER = object()  # stands for the layout of a model that needs no template
ONLY_STOCK = (
    "llama.cpp's converter takes only shapes that the model's config can express. Use --widths uniform and whole "
    "blocks, or --pad."
)


def needs_template(model: LanguageModel) -> bool:
    """Return whether the own writer is not to write this model. Refuse one that nothing here can write."""
    if model.template:
        return True
    try:
        architecture = Architecture(model)
        architecture.check()
        own_tensors(architecture)
        pre_tokenizer_of(model.tokenizer)
    except InputError as error:
        if not find_converter():
            raise InputError(f"{error} llama.cpp's converter may take it, but was not found. {HOW_TO_GET}") from error
        return True
    return False


def template_of(model: LanguageModel, progress: Progress = SILENT) -> Template | None:
    """Return the model's template, or None for the own writer. The first call must come before it is quantised."""
    if model.layout is None:
        if not needs_template(model):
            model.layout = OWN_WRITER
        elif model.template:
            model.layout = _users_template(model.template, model)
        else:
            model.layout = _converted(model, progress)
    return None if model.layout is OWN_WRITER else model.layout


def tensors_of(model: LanguageModel) -> list[FileTensor]:
    template = template_of(model)
    return list(template.tensors(model) if template else own_tensors(Architecture(model)))


def _users_template(path: Path, model: LanguageModel) -> Template:
    """What is not found in the model is taken from the file, so the file of a related model must not pass."""
    remedy = "Give --template the converter's output for this very model."
    template = _matched(path, model, remedy)
    if differing := template.differing(model):
        raise InputError(f"{differing[0]} in {path.name} is not this model's, as if it were its base model's. {remedy}")
    return template


def _matched(path: Path, model: LanguageModel, remedy: str) -> Template:
    file = _read(path)
    try:
        return Template.of(file, model)
    except InputError as error:
        raise InputError(f"{error} {remedy}") from error


def _read(path: Path) -> TemplateFile:
    first = gguf_parts(str(path))[0]
    return _read_once(first, first.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read_once(path: Path, _modified: int) -> TemplateFile:
    """Reading a tokenizer's metadata takes seconds, and a search loads its model many times."""
    return TemplateFile.read(path)


def _unchanged_source(model: LanguageModel) -> Source | None:
    source = model.source
    is_changed = model.changed or model.config_edits
    return None if not source or is_changed or source.adapter or source.record.get("needs_load_pruned") else source


def _converted(model: LanguageModel, progress: Progress) -> Template:
    """A source's template is kept for the rest of the run, and a changed model's for as long as it is used."""
    source, dtype = _unchanged_source(model), weights_dtype(model.source) if model.source else model.dtype
    if source:
        (folder := scratch_dir() / f"template-{digest(source.fingerprint, str(source.path))}").mkdir(exist_ok=True)
    else:
        folder = Path(tempfile.mkdtemp(dir=scratch_dir()))
    try:
        if not (folder / TEMPLATE).exists():
            _require_disk(parameter_count(model.module) * dtype.itemsize * (1 if source else 2))
            with _checkpoint_for_converter(model, source) as checkpoint:
                _convert_text_model(checkpoint, folder / TEMPLATE, dtype, progress)
        remedy = "The converter changes the others, so prunelab cannot put its own in their place. Use llama-quantize."
        template = _matched(folder / TEMPLATE, model, remedy)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if not source:
        weakref.finalize(template, shutil.rmtree, folder, ignore_errors=True)
    return template


def _convert_text_model(checkpoint: Path, file: Path, dtype: torch.dtype, progress: Progress) -> None:
    """transformers drops the blocks for multi-token prediction, so a fine-tune lacks them although its family has them.

    The converter then fails, or writes a file that promises them, unless it is told to leave them out.
    """
    try:
        convert(checkpoint, file, dtype, progress)
        if _read(file).lacks_draft_blocks:
            raise InputError("This checkpoint lacks the blocks for multi-token prediction that its config.json names.")
    except InputError as error:
        try:
            convert(checkpoint, file, dtype, progress, "--no-mtp")
        except InputError:
            raise error from None


def _require_disk(size: int) -> None:
    if size > (free := free_disk(scratch_dir())):
        raise InputError(
            f"Converting the model takes {size / 1e9:.1f} GB of the run's disk, which has {free / 1e9:.1f} free. "
            "Give --template, or another --runs-dir."
        )


def projector_of(model: LanguageModel, progress: Progress = SILENT) -> Path:
    """Return the model's vision or audio towers as llama.cpp's projector. No step changes them, so it is made once."""
    source = model.source
    assert source is not None
    file = scratch_dir() / f"mmproj-{digest(source.fingerprint, str(source.path))}.gguf"
    if not file.exists():
        with _checkpoint_for_converter(model, None if source.adapter else source) as checkpoint:
            convert(checkpoint, file, weights_dtype(source), progress, "--mmproj")
    return file


def model_name(model: LanguageModel) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(model.source.name).name).strip(".") or "model" if model.source else "model"


@contextmanager
def _checkpoint_for_converter(model: LanguageModel, source: Source | None) -> Iterator[Path]:
    """Yield a folder with the weights of `source`, or else the model's. The converter names the model after it."""
    with tempfile.TemporaryDirectory(dir=scratch_dir()) as temporary:
        (folder := Path(temporary, model_name(model))).mkdir()
        if source:
            for file in (*weight_files(source), *source.path.glob("*.index.json")):
                (folder / file.name).symlink_to(file.absolute())
            copy_side_files(source, folder)
        else:
            dtype = weights_dtype(model.source) if model.source else model.dtype
            export_for(DEFAULT_FORMAT).write(model, folder, dtype, {})
            if json_object_in(folder / RECORD).get("needs_load_pruned"):
                raise InputError(ONLY_STOCK)
        remove_local_paths(folder)
        if (folder / BASE_CARD).exists():  # The converter reads the licence from it.
            (folder / BASE_CARD).replace(folder / "README.md")
        if not (model.source and model.source.trust_remote_code):
            _remove_remote_code(folder)
        yield folder


def _remove_remote_code(folder: Path) -> None:
    """For some families the converter runs the code that comes with a model, and does not ask."""
    for file in folder.rglob("*.py"):
        file.unlink()
    for file in folder.glob("*config*.json"):
        rewrite_json(file, lambda config: {key: value for key, value in config.items() if key != "auto_map"})
