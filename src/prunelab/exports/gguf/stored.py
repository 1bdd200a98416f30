"""Reading an unquantised GGUF file: its metadata, and its tensors as they are needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.exports.gguf.packing import packed
from prunelab.exports.gguf.tensors import (
    FLOAT_TYPES,
    FileTensor,
    bytes_of,
    row_parts,
)
from prunelab.formats import scheme_of
from prunelab.probe.servers.process import gguf_parts
from prunelab.quantisation.gptq import plainly_rounded
from prunelab.quantisation.weights import QuantisedWeight

# The writer sets these itself.
OWN_KEYS = (
    "GGUF.",
    "split.",
    *(f"general.{key}" for key in ("architecture", "alignment", "file_type", "quantization_version")),
)


@dataclass(frozen=True, eq=False)
class StoredTensor(FileTensor):
    """A tensor that is copied from the template, and rounded without calibration if `rounded_to` names a type."""

    file: Path
    offset: int
    stored_type: str
    rounded_to: str | None = None

    def type_name(self, types: Mapping[str, str]) -> str:
        return self.rounded_to if self.rounded_to and types else self.stored_type

    def _bytes(self) -> np.ndarray:
        return np.memmap(self.file, np.uint8, "c", self.offset, (bytes_of(self.shape, self.stored_type),))

    def rows(self) -> Tensor:
        return torch.from_numpy(self._bytes()).view(FLOAT_TYPES[self.stored_type]).view(-1, self.shape[-1])

    def data(self, type_name: str, quantised: Mapping[str, QuantisedWeight]) -> np.ndarray:
        if type_name == self.stored_type or not (scheme := scheme_of(type_name)):
            return self._bytes()
        return np.concatenate([packed(plainly_rounded(self.rows()[part], scheme)) for part in row_parts(self.shape)])


@dataclass(frozen=True, eq=False)
class TemplateFile:
    path: Path
    architecture: str
    metadata: dict[str, tuple[Any, ...]]  # each key's value and types
    tensors: list[StoredTensor]

    @property
    def has_draft_blocks(self) -> bool:
        return any(".nextn." in tensor.name for tensor in self.tensors)

    @property
    def lacks_draft_blocks(self) -> bool:
        promised, *_ = self.metadata.get(f"{self.architecture}.nextn_predict_layers", (0,))
        return bool(promised) and not self.has_draft_blocks

    @staticmethod
    def read(path: Path) -> "TemplateFile":
        import gguf

        parts = gguf_parts(str(path))
        try:
            readers = list(map(gguf.GGUFReader, parts))
            fields = readers[0].fields
            metadata = {
                key: (each.contents(), *each.types) for key, each in fields.items() if not key.startswith(OWN_KEYS)
            }
            architecture = fields["general.architecture"].contents()
        except (ValueError, IndexError, KeyError) as error:
            raise InputError(f"{path} is damaged or cut short ({error}). Convert or download it again.") from error
        tensors = [
            StoredTensor(each.name, tuple(each.shape.tolist()[::-1]), part, each.data_offset, each.tensor_type.name)
            for part, reader in zip(parts, readers, strict=True)
            for each in reader.tensors
        ]
        if quantised := next((tensor for tensor in tensors if scheme_of(tensor.stored_type)), None):
            raise InputError(f"{path} holds {quantised.stored_type} tensors. A template must be in BF16, F16 or F32.")
        return TemplateFile(parts[0], architecture, metadata, tensors)
