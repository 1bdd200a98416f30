"""Storing a model whose widths its config cannot express."""

from collections.abc import Container
from pathlib import Path

from safetensors.torch import load_file, save_file

# Not model.safetensors: a stock loader must fail on it, not fill the mismatched layers at random.
COMPACT_WEIGHTS = "pruned.safetensors"
KEPT = "::kept"


def compact(shards: list[Path], padded: Container[str]) -> None:
    """Replace the shards by one file beside them, without the zeros of the `padded` tensors.

    A model whose widths its config cannot express is saved padded to the config's, and then compacted. Its tensors so
    keep the library's checkpoint names, which stay readable when the library's module names change.
    """
    stored, folder = {}, shards[0].parent
    for shard in shards:
        for name, tensor in load_file(shard).items():
            axes = 3 if tensor.dim() == 3 else min(tensor.dim(), 2)  # stacked experts have three axes to cut
            for axis in range(axes if name in padded else 0):
                if not tensor.numel():
                    break
                kept = tensor.ne(0).movedim(axis, 0).reshape(tensor.shape[axis], -1).any(1)
                if not kept.all():
                    stored[f"{name}{KEPT}{axis}"] = kept
                    tensor = tensor.index_select(axis, kept.nonzero()[:, 0])
            stored[name] = tensor.clone()
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file(stored, folder / COMPACT_WEIGHTS)


def inflate(compact_file: Path, stock_file: Path) -> None:
    """Write a checkpoint that any loader takes, by padding the compact tensors with their zeros again."""
    stored = load_file(compact_file)
    for key in [key for key in stored if KEPT in key]:
        (name, _, axis), kept = key.rpartition(KEPT), stored.pop(key)
        shape = [len(kept) if index == int(axis) else size for index, size in enumerate(stored[name].shape)]
        stored[name] = stored[name].new_zeros(shape).index_copy_(int(axis), kept.nonzero()[:, 0], stored[name])
    save_file(stored, stock_file, metadata={"format": "pt"})
