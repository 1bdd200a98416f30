"""Finding a GGUF file's tensors in a model by their contents: whole, split, fused, or with rows or columns permuted."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from prunelab.exports.gguf.stored import StoredTensor
from prunelab.exports.gguf.tensors import (
    FLOAT_TYPES,
    as_rows,
    block_of,
    may_be_quantised,
    row_parts,
)
from prunelab.hardware.devices import HOST
from prunelab.hardware.disk_tensors import loaded
from prunelab.models.base import Model
from prunelab.structure.layers import is_transposed

HASHED_AT_ONCE = 1 << 18  # weights, whose copies then stay in the CPU's cache
NORM_OFFSETS = (0.0, 1.0)  # Some norms multiply by 1 + weight, and llama.cpp's by the weight.


@dataclass(frozen=True)
class Match:
    """Where a tensor of the template is in the model."""

    sources: tuple[str, ...]  # There are several if the converter has fused them.
    rows: Tensor | None = None  # if they are not all of the sources', in order
    columns: Tensor | None = None  # if they are in another order
    offset: float = 0.0


def owner_of(model: Model, name: str) -> Any:
    return model.module.get_submodule(name.rpartition(".")[0])


def upright(model: Model, name: str) -> Tensor:
    """Return a parameter with its inputs along the last axis, which is how its quantised form has them."""
    owner, weight = owner_of(model, name), model.module.get_parameter(name).detach()
    is_flipped = is_transposed(owner) if weight.dim() == 2 else getattr(owner, "is_transposed", False)
    return weight.mT if is_flipped and weight.dim() > 1 else weight


def unsafe_sources(matches: Mapping[str, Match], finder: "Finder") -> Iterator[str]:
    """Yield the matrices that the file holds only in part, or in two orders of their columns."""
    by_source: dict[str, list[Match]] = {}
    for match in matches.values():
        for source in match.sources:
            by_source.setdefault(source, []).append(match)
    for source, parts in by_source.items():
        if any(len(part.sources) > 1 for part in parts):  # A fused tensor has the whole of each source.
            yield from (each for part in parts for each in part.sources if len(parts) > 1)
            continue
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
    for part in row_parts(rows.shape, HASHED_AT_ONCE):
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
class Finder:
    model: Model
    _known: dict[tuple[str, str, bool], Tensor] = field(default_factory=dict)

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        parameters = self.model.module.named_parameters()
        return {name: upright(self.model, name).shape for name, weight in parameters if weight.dim() and weight.numel()}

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
            found = found or self._fused(tensor, near)
            if not found and tensor.block is not None:  # A few converters number the blocks in their own way.
                found = self._matrices(tensor, [name for name in alike if self.blocks[name] is not None])
        if len(found) > 1 and tensor.name in ("token_embd.weight", "output.weight"):  # A head may copy the embedding.
            module = self.model.module
            layer = module.get_output_embeddings() if tensor.name == "output.weight" else module.get_input_embeddings()
            found = [match for match in found if module.get_parameter(match.sources[0]) is layer.weight]
        return found[0] if len(found) == 1 else None

    def _vectors(self, tensor: StoredTensor, names: Sequence[str]) -> list[Match]:
        stored = tensor.rows()[0].float()
        if stored.min() == stored.max():  # Any number of tensors might give that.
            return []
        found = []
        for name in names:
            own = loaded(upright(self.model, name), HOST)
            # A converter adds the offset before or after it casts.
            for offset in NORM_OFFSETS:
                tolerance = torch.finfo(torch.bfloat16).eps * stored.abs() if offset else 0
                if ((own.float() + offset - stored).abs() <= tolerance).all():
                    found.append(Match((name,), offset=offset))
        return found

    def _dtypes(self, tensor: StoredTensor) -> tuple[torch.dtype, torch.dtype]:
        """Both sides pass through the model's dtype and the file's, since either may be the coarser."""
        return self.model.dtype, FLOAT_TYPES[tensor.stored_type]

    def _hashes_of(self, name: str, tensor: StoredTensor, *, any_order: bool = False) -> Tensor:
        if (key := (name, tensor.stored_type, any_order)) not in self._known:
            self._known[key] = _hashes(as_rows(upright(self.model, name)), self._dtypes(tensor), any_order=any_order)
        return self._known[key]

    def _matrices(self, tensor: StoredTensor, names: Sequence[str], *, any_order: bool = False) -> list[Match]:
        stored, dtypes = tensor.rows(), self._dtypes(tensor)
        names = [name for name in names if math.prod(self.shapes[name][:-1]) >= len(stored)]
        wanted = _hashes(stored, dtypes, any_order=any_order) if names else torch.empty(0)
        found = []
        for name in names:
            own = self._hashes_of(name, tensor, any_order=any_order)
            if (rows := _places(wanted, own)) is None:
                continue
            match = Match((name,), None if rows.equal(torch.arange(len(own))) else rows)
            if not any_order:
                found.append(match)
            elif len(self.shapes[name]) == 2:
                columns = _places(_hashes(stored.T, dtypes), _hashes(upright(self.model, name)[rows].T, dtypes))
                found += [] if columns is None else [replace(match, columns=columns)]
        return found

    def _fused(self, tensor: StoredTensor, names: Sequence[str]) -> list[Match]:
        """Return a match if the tensor consists of all the rows of some matrices."""
        wanted = _hashes(tensor.rows(), self._dtypes(tensor))
        parts = {name: self._hashes_of(name, tensor) for name in names}
        parts = {name: hashes for name, hashes in parts.items() if torch.isin(hashes, wanted).all()}
        if sum(map(len, parts.values())) != len(wanted):
            return []
        rows = _places(wanted, torch.cat(list(parts.values())))
        return [] if rows is None else [Match(tuple(parts), rows)]
