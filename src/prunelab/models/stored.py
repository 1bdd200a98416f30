"""A checkpoint's files: which hold its weights, and the folder as its own library can load it."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from prunelab.errors import InputError
from prunelab.files import RECORD, read_json, scratch_dir, write_json
from prunelab.hardware.disk_tensors import Contents, DiskTensor, is_on_disk
from prunelab.hardware.tensor_files import ScratchFile, write_safetensors
from prunelab.models.adapter_files import adapter_shapes
from prunelab.models.embedder_files import module_folders
from prunelab.models.source import Source
from prunelab.structure.cuts import resized

# Not model.safetensors: a stock loader must fail on it, not fill the mismatched layers at random.
COMPACT_WEIGHTS = "pruned.safetensors"
KEPT = "::kept"
INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def compact(shards: list[Path], padded: Container[str]) -> None:
    """Replace the shards by one file beside them, without the zeros of the `padded` tensors.

    A model whose widths its config cannot express is saved padded to the config's, and then compacted. Its tensors so
    keep the library's checkpoint names, which stay readable when the library's module names change.
    """
    stored, folder, scratch = dict[str, Tensor](), shards[0].parent, ScratchFile()
    for shard in shards:
        for name, tensor in read_tensors(shard).items():
            axes = 3 if tensor.dim() == 3 else min(tensor.dim(), 2)  # stacked experts have three axes to cut
            for axis in range(axes if name in padded else 0):
                if not tensor.numel():
                    break
                kept = tensor.ne(0).movedim(axis, 0).reshape(tensor.shape[axis], -1).any(1)
                if not kept.all():
                    stored[f"{name}{KEPT}{axis}"] = kept
                    tensor = tensor.index_select(axis, kept.nonzero()[:, 0])
            stored[name] = tensor if is_on_disk(tensor) or not tensor.dim() else scratch.keep(tensor)
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    write_safetensors(stored, folder / COMPACT_WEIGHTS)


def inflate(compact_file: Path, stock_file: Path) -> None:
    """Write a checkpoint that any loader takes, by padding the compact tensors with their zeros again."""
    stored, scratch = read_tensors(compact_file), ScratchFile()
    for key in [key for key in stored if KEPT in key]:
        name, _, axis = key.rpartition(KEPT)
        kept, tensor = stored.pop(key), stored[name]
        zeros = torch.zeros(resized(tensor.shape, int(axis), len(kept)), dtype=tensor.dtype)
        stored[name] = scratch.keep(zeros.index_copy_(int(axis), kept.nonzero()[:, 0], tensor))
    write_safetensors(stored, stock_file, {"format": "pt"})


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


def read_tensors(path: Path, scratch: ScratchFile | None = None) -> dict[str, Tensor]:
    """Return a file's tensors, which are read when used. A pickle file reaches this function only after --allow-pickle.

    Changes to them go into `scratch`.
    """
    scratch = scratch or ScratchFile()
    if path.suffix == ".safetensors":
        return scratch.tensors_in(path)
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))

    def on_disk(tensor: Tensor) -> Tensor:
        return DiskTensor(Contents(tensor.shape, tensor.dtype, lambda rows: tensor[rows].clone(), scratch))

    return {name: on_disk(part) if part.dim() else part for name, part in stored.get("state_dict", stored).items()}


def stored_tensors(source: Source, scratch: ScratchFile | None = None) -> dict[str, Tensor]:
    return {name: tensor for path in weight_files(source) for name, tensor in read_tensors(path, scratch).items()}


def file_metadata(path: Path) -> dict[str, str] | None:
    if path.suffix != ".safetensors":
        return {"format": "pt"}
    with safe_open(path, "numpy") as file:
        return file.metadata()


def weights_dtype(source: Source) -> torch.dtype:
    """Return the dtype of most of the stored values, whatever the config says."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in stored_tensors(source).items():
        if tensor.dtype in FLOATS and not name.endswith(".attn.bias"):  # old GPT-2 files store their masks
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)


@contextmanager
def plain_checkpoint(source: Source, *, weights: bool = True) -> Iterator[Source]:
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
