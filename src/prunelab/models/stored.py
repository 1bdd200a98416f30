"""A checkpoint's files: which hold its weights, and the folder as its own library can load it."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from prunelab.errors import InputError
from prunelab.files import RECORD, read_json, scratch_dir, write_json
from prunelab.models.adapter_files import adapter_shapes
from prunelab.models.compact import COMPACT_WEIGHTS, inflate
from prunelab.models.embedder_files import module_folders
from prunelab.models.source import Source

INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def weight_files(source: Source) -> list[Path]:
    """Return the files of weights that the model's library would read, by that library's order of preference."""
    folder = source.path
    if (named := folder / source.config.get("transformers_weights", "")).suffix == ".safetensors" and named.exists():
        return [named]
    for name in (COMPACT_WEIGHTS, "model.safetensors", INDEXES[0], "*.safetensors", INDEXES[1], "*.bin", "*.pth"):
        files = [path for path in sorted(folder.glob(name)) if not path.name.startswith(("adapter_", "training_args"))]
        if name == COMPACT_WEIGHTS and not source.record.get("needs_load_pruned"):
            continue
        if name == "*.safetensors" and not source.is_timm:
            continue
        if files and name in INDEXES:
            return [folder / shard for shard in sorted(set(read_json(files[0])["weight_map"].values()))]
        if files:
            return files[:1]
    raise InputError(f"{source.name} has no weights that its library would load.")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-map a file's tensors. A pickle file reaches this function only after --allow-pickle."""
    if path.suffix == ".safetensors":
        return load_file(path)
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return stored.get("state_dict", stored)


def stored_tensors(source: Source) -> dict[str, Tensor]:
    return {name: tensor for path in weight_files(source) for name, tensor in read_tensors(path).items()}


def file_metadata(path: Path) -> dict[str, str] | None:
    if path.suffix != ".safetensors":
        return {"format": "pt"}
    with safe_open(path, "pt") as file:
        return file.metadata()


def weights_dtype(source: Source) -> torch.dtype:
    """Return the dtype of most of the stored values, whatever the config says."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in stored_tensors(source).items():
        if tensor.dtype in FLOATS and not name.endswith(".attn.bias"):  # old GPT-2 files store their masks
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


@contextmanager
def as_stock(source: Source, *, weights: bool = True) -> Iterator[Source]:
    """Yield the source as a plain checkpoint: with compact weights padded again, and without its adapter."""
    is_compact = weights and source.record.get("needs_load_pruned")
    if not is_compact and not source.adapter:
        yield source
        return
    files = {path.name: path for path in source.path.iterdir()}
    if source.adapter and source.adapter != source.path:  # its tokenizer and template are those that it learnt with
        beside = [path for path in source.adapter.iterdir() if path.is_file() and path.name != "config.json"]
        files |= {path.name: path for path in beside if not path.name.startswith(("model.", "model-"))}
        subfolders = {Path(name).parts[0] for name in ("additional_chat_templates", *module_folders(source.adapter))}
        files |= {name: source.adapter / name for name in subfolders if (source.adapter / name).exists()}
    supplied = adapter_shapes(source.adapter, allow_pickle=source.allow_pickle) if source.adapter else {}
    with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder:
        for name, path in files.items():
            if not name.startswith("adapter_") and name not in (COMPACT_WEIGHTS, RECORD):
                Path(folder, name).symlink_to(path.absolute())
        if source.config != read_json(source.path / "config.json"):
            write_json(Path(folder, "config.json"), source.config, allow_nan=True)  # which replaces the link
        if is_compact:
            Path(folder, "model.safetensors").unlink(missing_ok=True)
            inflate(source.path / COMPACT_WEIGHTS, Path(folder, "model.safetensors"))
        yield replace(source, path=Path(folder), adapter=None, supplied=frozenset(supplied))
