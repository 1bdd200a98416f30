"""Models whose widths their config cannot express.

Such a model is saved by its own library, padded with zeros to the config's widths, and the all-zero rows and columns
are then dropped from the file. Loading undoes that, so the tensors keep the library's checkpoint names, which stay
readable when its module names change.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from safetensors.torch import load_file, save_file

from prunelab.models.channels import ChannelGroup, apply_cuts, resizing
from prunelab.models.source import Source

# Not model.safetensors: a stock loader must fail on it, not fill the mismatched layers at random.
COMPACT_WEIGHTS = "pruned.safetensors"
KEPT = "::kept"


class Prunable(Protocol):
    module: Any

    @property
    def groups(self) -> list[ChannelGroup]: ...


Model = TypeVar("Model", bound=Prunable)


def compact(folder: Path) -> None:
    stored = {}
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            for axis in range(min(tensor.dim(), 2)):
                kept = tensor.ne(0).movedim(axis, 0).reshape(tensor.shape[axis], -1).any(1)
                if kept.any() and not kept.all():
                    stored[f"{name}{KEPT}{axis}"], tensor = kept, tensor.index_select(axis, kept.nonzero()[:, 0])
            stored[name] = tensor.clone()
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file(stored, folder / COMPACT_WEIGHTS)


@contextmanager
def inflated(source: Source, *, weights: bool = True) -> Iterator[Source]:
    """The source as its own library can load it."""
    if not weights or not source.record.get("needs_load_pruned"):
        yield source
        return
    stored = load_file(source.path / COMPACT_WEIGHTS)
    for key in [key for key in stored if KEPT in key]:
        (name, _, axis), kept = key.rpartition(KEPT), stored.pop(key)
        shape = [len(kept) if place == int(axis) else size for place, size in enumerate(stored[name].shape)]
        stored[name] = stored[name].new_zeros(shape).index_copy_(int(axis), kept.nonzero()[:, 0], stored[name])
    with tempfile.TemporaryDirectory() as folder:
        for path in (*source.path.glob("*.json"), *source.path.glob("*.py")):
            shutil.copy(path, folder)
        save_file(stored, Path(folder, "model.safetensors"), metadata={"format": "pt"})
        yield replace(source, path=Path(folder))


def shrink_to(model: Model, source: Source) -> Model:
    """Cut the padding off a model that was loaded from an `inflated` source."""
    if source.record.get("needs_load_pruned"):
        apply_cuts(model.groups, resizing(model.groups, source.record["widths"]))
    return model
