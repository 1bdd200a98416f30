"""The one way to save unfinished work. What cannot be read back counts as not saved, and a note says so."""

import json
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from prunelab.files import Json, staged, write_json
from prunelab.progress import SILENT, Progress
from prunelab.ranks import ALONE, Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoints:
    folder: Path | None = None  # Without one, nothing is saved.
    progress: Progress = SILENT
    ranks: Ranks = ALONE  # The first alone writes, and tells the others what there is to read.

    def within(self, name: str) -> "Checkpoints":
        return replace(self, folder=self.folder and self.folder / name)

    def save(self, name: str, value: Any) -> None:
        if self.folder and self.ranks.is_first:
            write_json(self.folder / f"{name}.json", TypeAdapter(Any).dump_python(value))

    def load(self, name: str, kind: type[T]) -> T | None:
        return self._read(f"{name}.json", lambda path: TypeAdapter(kind).validate_json(path.read_bytes()))

    def remembered(self, name: str, kind: type[T], compute: Callable[[], T]) -> T:
        if (value := self.load(name, kind)) is None:
            value = compute()
            if self.ranks.count > 1:  # They all go on with the first's, since another card may round otherwise.
                adapter = TypeAdapter(kind)
                value = adapter.validate_python(self.ranks.value_from(0, adapter.dump_python(value, mode="json")))
            self.save(name, value)
        return value

    def save_tensors(self, name: str, tensors: dict[str, Tensor], report: Json | None = None) -> None:
        if self.folder and self.ranks.is_first:
            # safetensors refuses tensors that share memory. Copying all would double a large optimiser's state.
            users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
            on_host = {
                key: tensor.detach().to("cpu", copy=users[tensor.untyped_storage().data_ptr()] > 1).contiguous()
                for key, tensor in tensors.items()
            }
            with staged(self.folder / f"{name}.safetensors") as temporary:
                save_file(
                    on_host, temporary, metadata={"report": json.dumps(report or {}), "checksum": _total(on_host)}
                )

    def load_tensors(self, name: str) -> tuple[dict[str, Tensor], Json] | None:
        """Return the tensors and the report that was saved with them, or None if there are none."""
        return self._read(f"{name}.safetensors", _read_tensors)

    def remembered_tensors(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        if saved := self.load_tensors(name):
            return saved[0]
        tensors = self.ranks.tensors_from(0, compute())
        self.save_tensors(name, tensors)
        return tensors

    def own_file(self, name: str) -> Path | None:
        """Return the file of tensors that this process has just saved or loaded, unless another rank wrote it."""
        return self.folder / f"{name}.safetensors" if self.folder and self.ranks.is_first else None

    def discard(self, name: str) -> None:
        if self.folder and self.ranks.is_first:
            (self.folder / f"{name}.safetensors").unlink(missing_ok=True)

    def _read(self, name: str, read: Callable[[Path], T]) -> T | None:
        if not self.folder:
            return None
        path, value = self.folder / name, None
        if self.ranks.is_first and path.exists():
            try:
                value = read(path)
            except (ValueError, SafetensorError):
                self.progress.note(f"The checkpoint {name} was damaged, so that part is done again.")
        if self.ranks.value_from(0, value is not None):
            value = value if self.ranks.is_first else read(path)
            self.ranks.all_values(None)  # The first may replace or delete the file once all have read it.
        return value


NOT_KEPT = Checkpoints()


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def _total(tensors: dict[str, Tensor]) -> str:
    return str(sum(map(checksum, tensors.values())))


def _read_tensors(path: Path) -> tuple[dict[str, Tensor], Json]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    tensors = load_file(path)
    if "checksum" in metadata and metadata["checksum"] != _total(tensors):  # The first release wrote none.
        raise ValueError(f"{path} fails its checksum.")
    return tensors, json.loads(metadata.get("report", "{}"))
