"""Copying a checkpoint shard for shard, with the model's changed tensors in place of the stored ones.

The checkpoint may store them under other names, fused or split.
"""

import json
import re
import shutil
from pathlib import Path

import torch
from torch import Tensor

from prunelab.errors import RunError
from prunelab.exports.side_files import without_local_paths
from prunelab.files import json_object_in
from prunelab.hardware.disk_tensors import HOST, PART_BYTES, loaded
from prunelab.hardware.tensor_files import write_safetensors
from prunelab.models.base import Model
from prunelab.models.source import Source
from prunelab.models.stored import INDEXES, file_metadata, read_tensors, stored_tensors, weight_files
from prunelab.models.stored_names import AnyBlockNames, loaded_names, stored_form, stored_names
from prunelab.structure.layers import any_index


def write_patched(model: Model, source: Source, draft: Path, changed: set[str], casts: bool) -> set[str]:
    """Write the shards, in which only the `changed` tensors may differ. Return the stored names of those.

    Quantised tensors are left empty, for the format to put their packed form there.
    """
    stored, shards = stored_tensors(source), weight_files(source)
    in_any_block = AnyBlockNames(stored)
    ours = dict(stored_form(model, changed, in_any_block if model.config_edits else stored))
    for tensor_name in model.quantised:
        ours |= dict.fromkeys(stored_names(model, tensor_name, ours), torch.empty(0))
    new = {
        name: _patched(tensor, stored[in_any_block.like[any_index(name)]], casts)
        for name, tensor in ours.items()
        if name not in stored
    }
    gone = _removed_names(model, source, stored)
    files = []
    for number, shard in enumerate(shards, 1):
        kept = {name: tensor for name, tensor in read_tensors(shard).items() if name not in gone}
        tensors = {name: _patched(ours.get(name), tensor, casts) for name, tensor in kept.items()}
        if number == len(shards):
            tensors |= new
        if tensors:
            files.append(draft / _file_name(shard, number, len(shards)))
            write_safetensors(tensors, files[-1], without_local_paths(file_metadata(shard)))
    written = {name: tensor for file in files for name, tensor in read_tensors(file).items()}
    for name in sorted(stored.keys() - gone):
        if name not in written or not (name in ours or torch.equal(_bits(stored[name]), _bits(written[name]))):
            raise RunError(f"The export lacks the source's {name}, so it was not kept. Please report this.")
    if len(shards) > 1:
        write_index(draft / INDEXES[0], files, source.path / INDEXES[0])
    return set(ours)


def _removed_names(model: Model, source: Source, stored: dict[str, Tensor]) -> set[str]:
    """Return the stored names that lie past the blocks and experts that are left, which have moved up."""
    if not model.config_edits:
        return set()
    left = loaded_names(model, stored)
    gone = loaded_names(model, stored, model.built({}, source.config)) - left
    numbered = re.compile(r".*?\.\d+\.")
    blocks, blocks_left = ({match[0] for name in names if (match := numbered.match(name))} for names in (gone, left))
    return gone | {name for name in stored if name.startswith(tuple(blocks - blocks_left))}  # such as old masks


def write_index(path: Path, shards: list[Path], original: Path | None = None) -> None:
    """Write the index of these shards, or copy the `original` one if their size has not changed."""
    tensors = [(name, shard.name, tensor) for shard in shards for name, tensor in read_tensors(shard).items()]
    size = sum(tensor.nbytes for *_, tensor in tensors)
    if original and json_object_in(original).get("metadata", {}).get("total_size") == size:
        shutil.copyfile(original, path)
        return
    metadata = {"total_parameters": sum(tensor.numel() for *_, tensor in tensors), "total_size": size}
    index = {"metadata": metadata, "weight_map": {name: file for name, file, _ in tensors}}
    path.write_text(json.dumps(index, indent=2), encoding="utf-8")


def _file_name(shard: Path, number: int, count: int) -> str:
    if count == 1:
        return "model.safetensors"
    return shard.name if shard.suffix == ".safetensors" else f"model-{number:05d}-of-{count:05d}.safetensors"


def loads_as(ours: Tensor, stored: Tensor) -> bool:
    """Return whether `ours` is the stored tensor as loading gives it."""
    if ours.shape != stored.shape or not ours.dim() or not ours.numel():
        return ours.shape == stored.shape and torch.equal(ours.cpu(), stored.to(ours.dtype))
    size = max(1, PART_BYTES // ours[0].nbytes)
    parts = zip(ours.split(size), stored.split(size), strict=True)
    return all(torch.equal(loaded(mine, HOST), loaded(theirs).to(ours.dtype)) for mine, theirs in parts)


def _patched(ours: Tensor | None, stored: Tensor, casts: bool) -> Tensor:
    """Return the tensor to save, in the stored dtype unless that would lose bits or the export `casts` to another."""
    if ours is None or (not casts and loads_as(ours, stored)):
        return stored
    cast = ours.to(stored.dtype)
    return ours if casts or not loads_as(ours, cast) else cast


def _bits(tensor: Tensor) -> Tensor:
    return loaded(tensor).flatten().contiguous().view(torch.uint8)
