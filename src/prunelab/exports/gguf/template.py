"""An unquantised GGUF file as a template: its metadata stays, and its tensors are replaced by the model's.

llama.cpp's converter splits, stacks and permutes tensors in hundreds of ways. So no table of names is kept here. Each
tensor of the template is looked for in the model by its contents, and one that is not found is taken as it is.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.exports.gguf.packing import packed
from prunelab.exports.gguf.tensors import (
    FLOAT_TYPES,
    USUAL_FLOAT,
    FileTensor,
    ModelTensor,
    as_rows,
    block_of,
    bytes_of,
    may_be_quantised,
    row_parts,
)
from prunelab.formats import scheme_of
from prunelab.hardware.devices import HOST
from prunelab.hardware.disk_tensors import loaded
from prunelab.models.base import Model
from prunelab.probe.servers.process import gguf_parts
from prunelab.quantisation.gptq import plainly_rounded
from prunelab.quantisation.weights import QuantisedWeight
from prunelab.structure.layers import any_index, is_transposed
from prunelab.structure.matrices import has_reordered_inputs

# The writer sets these itself.
OWN_KEYS = (
    "GGUF.",
    "split.",
    *(f"general.{key}" for key in ("architecture", "alignment", "file_type", "quantization_version")),
)
NORM_OFFSETS = (0.0, 1.0)  # Some norms multiply by 1 + weight, and llama.cpp's by the weight.
UNMATCHED_TYPE = "Q8_0"
DRAFT_TYPE = "Q4_0"  # Blocks for multi-token prediction only propose tokens, and transformers does not load them.
MIN_MATCHED_SHARE = 0.5  # of the weights in the model's blocks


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


@dataclass(frozen=True)
class Match:
    """Where a tensor of the template is in the model."""

    source: str
    rows: Tensor | None = None  # if they are not all of the source's, in order
    columns: Tensor | None = None  # if they are in another order
    offset: float = 0.0


@dataclass(frozen=True)
class Template:
    file: TemplateFile
    matches: dict[str, Match]  # by the tensor's name in the file
    block_count: int  # of the model

    @staticmethod
    def of(file: TemplateFile, model: Model) -> "Template":
        """Match the file's tensors with the model, which must still have the weights that were converted."""
        finder = _Finder(model)
        floats = [tensor for tensor in file.tensors if tensor.stored_type in FLOAT_TYPES]
        found = {tensor.name: match for tensor in floats if (match := finder.match(tensor))}
        unsafe = set(_unsafe_sources(found, finder))
        template = Template(
            file, {name: match for name, match in found.items() if match.source not in unsafe}, len(model.blocks)
        )
        sizes = {tensor.name: math.prod(tensor.shape) for tensor in file.tensors if not template.is_draft(tensor)}
        if (share := sum(sizes[name] for name in found) / max(1, sum(sizes.values()))) < MIN_MATCHED_SHARE:
            raise InputError(f"Only {share:.0%} of the weights in {file.path.name} are this model's.")
        return template

    def is_draft(self, tensor: FileTensor) -> bool:
        return (tensor.block or 0) >= self.block_count and any(".nextn." in each.name for each in self.file.tensors)

    @property
    def sources(self) -> set[str]:
        """The model's tensors that the file takes. A change to any other would not reach it."""
        return {match.source for match in self.matches.values()}

    @property
    def input_orders(self) -> dict[str, list[int]]:
        return {match.source: match.columns.tolist() for match in self.matches.values() if match.columns is not None}

    def notes(self) -> list[str]:
        left = [each for each in self.file.tensors if each.name not in self.matches and _is_roundable(each)]
        names = ", ".join(dict.fromkeys(any_index(tensor.name) for tensor in left if not self.is_draft(tensor)))
        notes = []
        if names:
            notes.append(
                f"These tensors of the GGUF file are no plain copy of the model's, so a quantised file has them in "
                f"{UNMATCHED_TYPE}, without calibration: {names}."
            )
        if any(map(self.is_draft, left)):
            notes.append(
                f"A quantised file has the blocks for multi-token prediction in {DRAFT_TYPE}, without calibration."
            )
        return notes

    def tensors(self, model: Model) -> Iterator[FileTensor]:
        for stored in self.file.tensors:
            if not (match := self.matches.get(stored.name)):
                rounded_to = DRAFT_TYPE if self.is_draft(stored) else UNMATCHED_TYPE
                yield replace(stored, rounded_to=rounded_to) if _is_roundable(stored) else stored
                continue
            values = _upright(model, match.source)
            if match.columns is not None and not has_reordered_inputs(_owner(model, match.source)):
                values = values[:, match.columns]
            values = values.float() + match.offset if match.offset else values
            float_type = model.float_type or USUAL_FLOAT if values.dim() > 1 else stored.stored_type
            yield ModelTensor(stored.name, stored.shape, match.source, values, match.rows, float_type)


def _is_roundable(tensor: StoredTensor) -> bool:
    return tensor.stored_type in FLOAT_TYPES and may_be_quantised(tensor.name, tensor.shape)


def _owner(model: Model, name: str) -> Any:
    return model.module.get_submodule(name.rpartition(".")[0])


def _upright(model: Model, name: str) -> Tensor:
    """Return a parameter with its inputs along the last axis, which is how its quantised form has them."""
    owner, weight = _owner(model, name), model.module.get_parameter(name).detach()
    is_flipped = is_transposed(owner) if weight.dim() == 2 else getattr(owner, "is_transposed", False)
    return weight.mT if is_flipped and weight.dim() > 1 else weight


def _unsafe_sources(matches: Mapping[str, Match], finder: "_Finder") -> Iterator[str]:
    """Yield the matrices that the file holds only in part, or in two orders of their columns."""
    by_source: dict[str, list[Match]] = {}
    for match in matches.values():
        by_source.setdefault(match.source, []).append(match)
    for source, parts in by_source.items():
        rows = [part.rows for part in parts if part.rows is not None]
        count = math.prod(finder.shapes[source][:-1])
        # A converter may leave out the embedding's rows past the last token.
        is_whole = len(rows) < len(parts) or len(torch.cat(rows).unique()) == count or finder.blocks[source] is None
        orders = {None if part.columns is None else tuple(part.columns.tolist()) for part in parts}
        if not is_whole or len(orders) > 1:
            yield source


@cache
def _multipliers(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.int64).random_(generator=torch.Generator().manual_seed(0)) | 1


def _hashes(rows: Tensor, dtypes: Sequence[torch.dtype], *, any_order: bool = False) -> Tensor:
    """Return a 64-bit hash of each row, once it has been cast to these dtypes in turn."""
    hashes = []
    for part in row_parts(rows.shape):
        values = loaded(rows[part], HOST)
        for dtype in dtypes:
            values = values.to(dtype)
        values = values.sort(1).values if any_order else values
        bits = (values + 0).contiguous().view(torch.int16)  # Adding zero takes the sign off a zero.
        hashes.append(bits.long().mul_(_multipliers(bits.shape[1])).sum(1))
    return torch.cat(hashes)


def _places(wanted: Tensor, among: Tensor) -> Tensor | None:
    """Return the place of each wanted hash, or None if one is missing. Equal hashes are taken in their order."""
    ordered, order = among.sort(stable=True)
    sorted_wanted, wanted_order = wanted.sort(stable=True)
    repeats = torch.arange(len(wanted)) - torch.searchsorted(sorted_wanted, sorted_wanted)
    places = torch.searchsorted(ordered, sorted_wanted) + repeats
    if places[-1] >= len(among) or not ordered[places].equal(sorted_wanted):
        return None
    return order[places][wanted_order.argsort()]


@dataclass
class _Finder:
    model: Model
    _known: dict[tuple[str, torch.dtype, bool], Tensor] = field(default_factory=dict)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        parameters = self.model.module.named_parameters()
        return {
            name: _upright(self.model, name).shape for name, weight in parameters if weight.dim() and weight.numel()
        }

    @cached_property
    def blocks(self) -> dict[str, int | None]:
        prefixes = list(enumerate(f"{name}." for name in self.model.blocks))
        return {name: next((n for n, prefix in prefixes if name.startswith(prefix)), None) for name in self.shapes}

    def match(self, tensor: StoredTensor) -> Match | None:
        """Return the one place of the tensor in the model. Blocks may be copies, so its own comes first."""
        is_vector = len(tensor.shape) == 1
        if not is_vector and not may_be_quantised(tensor.name, tensor.shape):
            return None
        alike = [
            name
            for name, shape in self.shapes.items()
            if (len(shape) == 1) == is_vector and shape[-1] == tensor.shape[-1]
        ]
        near = [name for name in alike if self.blocks[name] == block_of(tensor.name)]
        if is_vector:
            found = self._vectors(tensor, near)
        else:
            found = self._matrices(tensor, near) or self._matrices(tensor, near, any_order=True)
            if not found and tensor.block is not None:  # A few converters number the blocks in their own way.
                found = self._matrices(tensor, [name for name in alike if self.blocks[name] is not None])
        if len(found) > 1 and tensor.name in ("token_embd.weight", "output.weight"):  # A head may copy the embedding.
            module = self.model.module
            layer = module.get_output_embeddings() if tensor.name == "output.weight" else module.get_input_embeddings()
            found = [match for match in found if module.get_parameter(match.source) is layer.weight]
        return found[0] if len(found) == 1 else None

    def _vectors(self, tensor: StoredTensor, names: Sequence[str]) -> list[Match]:
        stored = tensor.rows()[0].float()
        if stored.min() == stored.max():  # Any number of tensors might give that.
            return []
        found = []
        for name in names:
            own = loaded(_upright(self.model, name), HOST)
            # A converter adds the offset before or after it casts.
            for offset in NORM_OFFSETS:
                tolerance = torch.finfo(torch.bfloat16).eps * stored.abs() if offset else 0
                if ((own.float() + offset - stored).abs() <= tolerance).all():
                    found.append(Match(name, offset=offset))
        return found

    def _matrices(self, tensor: StoredTensor, names: Sequence[str], *, any_order: bool = False) -> list[Match]:
        # Both sides pass through the model's dtype and the file's, since either may be the coarser.
        stored, dtypes = tensor.rows(), (self.model.dtype, FLOAT_TYPES[tensor.stored_type])
        names = [name for name in names if math.prod(self.shapes[name][:-1]) >= len(stored)]
        wanted = _hashes(stored, dtypes, any_order=any_order) if names else torch.empty(0)
        found = []
        for name in names:
            own = as_rows(_upright(self.model, name))
            if (key := (name, dtypes[1], any_order)) not in self._known:
                self._known[key] = _hashes(own, dtypes, any_order=any_order)
            if (rows := _places(wanted, self._known[key])) is None:
                continue
            columns = _places(_hashes(stored.T, dtypes), _hashes(own[rows].T, dtypes)) if any_order else None
            if not any_order or (columns is not None and len(self.shapes[name]) == 2):
                found.append(Match(name, None if rows.equal(torch.arange(len(own))) else rows, columns))
        return found
