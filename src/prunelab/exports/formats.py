"""The seam for formats, and its table."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch

from prunelab.exports import compressed_tensors, gguf, onnx, safetensors
from prunelab.exports.base import PlannedChanges, RuntimeSetup
from prunelab.exports.local_paths import remove_local_paths
from prunelab.exports.side_files import copy_licences
from prunelab.files import RECORD, Json, write_json
from prunelab.models.base import Model
from prunelab.results.prune import RuntimeCheck, Speed
from prunelab.seen_data import without_seen_data
from prunelab.specs.jobs import FORMAT


class Export(Protocol):
    FILE: str  # its name in a folder, if the format is a single file

    def check(self, model: Model, planned: PlannedChanges) -> list[str]:
        """Before any work: refuse a model that it cannot write once the steps are done, or return notes."""

    def write(self, model: Model, path: Path, dtype: torch.dtype, record: Json) -> None:
        """To a file or a folder. `dtype` is that of the weights that are not quantised."""

    def verify(self, model: Model, path: Path, setting: RuntimeSetup) -> RuntimeCheck:
        """Open it in its runtime, and raise RunError unless that gives the model's outputs."""

    def speeds(self, dense: Callable[[], Model], model: Model, path: Path, setting: RuntimeSetup) -> list[Speed]:
        """In its runtime, beside the dense model in the same format."""


EXPORTS: dict[str, Export] = {
    "safetensors": safetensors,
    "onnx": onnx,
    "gguf": gguf,
    "compressed-tensors": compressed_tensors,
}


@torch.no_grad()
def export(
    model: Model,
    formats: Sequence[str],
    draft: Path,
    dtype: torch.dtype,
    record: Json,
    setting: RuntimeSetup | None = None,
    file_name: str | None = None,
) -> RuntimeCheck:
    """Of a model on the host, with the `record` of what prunelab did. Each format is opened again, and the check of
    the last one is returned."""
    record = without_seen_data(record)
    for name in formats:
        EXPORTS[name].write(model, path := draft / (file_name or EXPORTS[name].FILE), dtype, record)
        remove_local_paths(draft)
        found = EXPORTS[name].verify(model, path, setting or RuntimeSetup())
    if EXPORTS[formats[0]].FILE and model.source:  # a folder has all of its source's side files already
        copy_licences(model.source, draft)
    if not (draft / RECORD).exists():
        write_json(draft / RECORD, record | {"export": formats[0], "format": FORMAT})
    return found


def weight_bytes(name: str, draft: Path, file_name: str | None = None) -> int:
    if not (file_name := file_name or EXPORTS[name].FILE):
        return sum(each.stat().st_size for each in draft.glob("*.safetensors"))
    files = draft / file_name, draft / f"{file_name}.data"  # past 2 GB, ONNX keeps its weights in a second one
    return sum(each.stat().st_size for each in files if each.exists())
