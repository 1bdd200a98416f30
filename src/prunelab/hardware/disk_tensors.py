"""A tensor whose values stay on disk. Each operation reads the rows that it needs, and keeps none of them.

A model whose weights are such tensors needs no other code to be traced, run, differentiated or exported. Code that
uses one tensor many times loads it first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from prunelab.hardware.host_memory import trim_heap_if_grown

aten = torch.ops.aten
Rows = slice | Tensor  # along the first axis
PART_BYTES = 16 << 20  # A tensor is read in parts of this size, so that no conversion makes a second copy of it.
PART_WEIGHTS = 1 << 25  # Work on a larger tensor, such as the embeddings, takes so many at a time.
HOST = torch.device("cpu")


class Overflow(Protocol):
    """Where the values go once they are changed, since a checkpoint's own files are never written to."""

    defers: bool  # whether casts, copies and concatenations are recorded, and done only to the rows that are read

    def keep(self, tensor: Tensor, *, writable: bool = False) -> "DiskTensor": ...


@dataclass(eq=False)
class Contents:
    """The values of a contiguous tensor, which all its views share."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Rows], Tensor]  # The result is on the host, and may be changed.
    overflow: Overflow
    write: Callable[[slice, Tensor], None] | None = None

    @property
    def row_size(self) -> int:
        return self.shape[1:].numel()

    def parts(self, rows: slice) -> list[slice]:
        start, stop, _ = rows.indices(self.shape[0])
        return _row_slices(start, stop, self.row_size * self.dtype.itemsize, PART_BYTES)

    def load(self, rows: slice, device: torch.device) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        if self.write is None:  # Activations are writable. They are read so often that trimming would slow a pass.
            trim_heap_if_grown()
        values = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype, device=device)
        for part in self.parts(rows):
            values[part.start - start : part.stop - start] = self.read(part)
        return values

    def store(self, rows: slice, values: Tensor) -> None:
        if self.write is None and values.shape == self.shape:
            self.read = self.overflow.keep(values).contents.read
            return
        if self.write is None:
            own = self.overflow.keep(DiskTensor(self), writable=True).contents
            self.read, self.write = own.read, own.write
        assert self.write is not None
        self.write(rows, values)


class DiskTensor(Tensor):
    """A view of some `Contents`. Its `device` is where operations get its values."""

    contents: Contents
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, contents: Contents, layout: Tensor | None = None, device: torch.device = HOST) -> Any:
        layout = torch.empty(contents.shape, device="meta") if layout is None else layout
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=contents.dtype, device=device
        )
        tensor.contents = contents
        return tensor

    def __init__(self, contents: Contents, layout: Tensor | None = None, device: torch.device = HOST) -> None:
        """Only `__new__` can set a tensor up."""

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DiskTensor({tuple(self.shape)}, {self.dtype})"

    def on(self, device: torch.device) -> "DiskTensor":
        """Return the same view for operations on another device. Its values stay on disk."""
        return DiskTensor(self.contents, self._layout(), device)

    def rows(self, rows: Rows) -> Tensor:
        """Read these rows to the host."""
        if self.shape == self.contents.shape and self.is_contiguous():
            return self.contents.read(rows).to(self.dtype)
        return loaded(self[rows], HOST)

    def refer_to(self, source: "DiskTensor") -> None:
        """Take the values of another tensor of this shape, without reading them. Neither may be a part of a larger."""
        assert source.shape == self.shape == self.contents.shape
        self.contents.read, self.contents.write = source.rows, None

    def data_ptr(self) -> int:
        """Return a number that is equal for the same values, as an address is, and that no real tensor has."""
        return (id(self.contents) << 48) + int(self.storage_offset()) * self.element_size()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return loaded(self, HOST).numpy()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        # torch would attach the new values to this object, whose operations would go on reading the old ones.
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError("A weight that is streamed from disk cannot be moved or cast in place.")
        if values.data_ptr() != self.data_ptr():
            self.detach().copy_(values)

    def tolist(self) -> list[Any]:
        return loaded(self, HOST).tolist()

    def _layout(self) -> Tensor:
        whole = torch.empty(self.contents.shape, dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _read(self, device: torch.device) -> tuple[slice, Tensor, Tensor]:
        """Return the rows of the contents that this view touches, their values, and the view of those."""
        if not self.numel():
            empty = torch.empty(self.shape, dtype=self.dtype, device=device)
            return slice(0, 0), empty, empty
        size, first = self.contents.row_size, int(self.storage_offset())
        last = first + sum((length - 1) * stride for length, stride in zip(self.shape, self.stride(), strict=True))
        rows = slice(first // size, last // size + 1)
        values = self.contents.load(rows, device)
        return rows, values, values.as_strided(self.shape, self.stride(), first - rows.start * size)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, DiskTensor) and func.is_view and func is not aten.view.dtype:
            layouts = func(first._layout(), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda layout: DiskTensor(first.contents, layout, first.device), layouts)
        if isinstance(first, DiskTensor) and func is aten.embedding.default:
            return first.rows(args[1].flatten().cpu()).unflatten(0, args[1].shape).to(first.device)
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DiskTensor)]
        if operands[0].contents.overflow.defers and (recorded := _recorded(func, args, kwargs)) is not None:
            return recorded
        if func is aten._to_copy.default and kwargs.get("dtype", first.dtype) == first.dtype:
            return loaded(first, kwargs.get("device"))
        read = {id(operand): operand._read(operand.device) for operand in operands}
        real_args, real_kwargs = tree_map_only(DiskTensor, lambda operand: read[id(operand)][2], (args, kwargs))
        result = func(*real_args, **real_kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(entry.name) for entry in func._schema.arguments if entry.is_write]
        for operand in tree_leaves(written):
            if isinstance(operand, DiskTensor) and operand.numel():
                rows, values, view = read[id(operand)]
                operand.contents.store(rows, values)
                result = operand if result is view else result
        return result


def is_on_disk(tensor: Tensor) -> bool:
    return isinstance(tensor, DiskTensor)


def loaded(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """Return the tensor in memory, by default on its own device. No gradient flows back to a `DiskTensor`."""
    device = device or tensor.device
    return tensor._read(device)[2] if isinstance(tensor, DiskTensor) else tensor.to(device)


def parts_of(weight: Tensor) -> list[slice]:
    """Divide the rows, so that work on a part reads and copies little of a large tensor."""
    return _row_slices(0, len(weight), weight.shape[1:].numel(), PART_WEIGHTS)


def _row_slices(start: int, stop: int, row_size: int, part_size: int) -> list[slice]:
    rows = max(1, part_size // max(1, row_size))
    return [slice(first, min(stop, first + rows)) for first in range(start, stop, rows)]


def row_by_row(function: Callable[..., Tensor], operands: Sequence[DiskTensor]) -> DiskTensor:
    """Return `function(*operands)` without computing it. Each row of the result must follow from theirs alone."""
    like = function(*(operand._layout() for operand in operands))

    def read(rows: Rows) -> Tensor:
        return function(*(operand.rows(rows) for operand in operands))

    return DiskTensor(Contents(like.shape, like.dtype, read, operands[0].contents.overflow))


def cast(tensor: DiskTensor, dtype: torch.dtype) -> DiskTensor:
    """Return a contiguous copy in this dtype, without reading it."""
    return row_by_row(lambda rows: rows.to(dtype).contiguous(), [tensor])


def joined(parts: Sequence[DiskTensor]) -> DiskTensor:
    """Return the parts one under the other, without reading them."""
    ends = np.cumsum([0, *map(len, parts)]).tolist()

    def read(rows: Rows) -> Tensor:
        if len(parts) == 1:
            return parts[0].rows(rows)
        if isinstance(rows, Tensor):
            return read(slice(None))[rows]
        start, stop, _ = rows.indices(ends[-1])
        spans = zip(parts, ends, ends[1:], strict=False)
        inside = [(part, first) for part, first, end in spans if first < stop and start < end]
        return torch.cat([part.rows(slice(max(0, start - first), stop - first)) for part, first in inside])

    shape = torch.Size([ends[-1], *parts[0].shape[1:]])
    return DiskTensor(Contents(shape, parts[0].dtype, read, parts[0].contents.overflow))


def _recorded(func: Any, args: Any, kwargs: Any) -> DiskTensor | None:
    """Return the result of a cast or a fusion without computing it, or None for any other operation."""
    if func in (aten._to_copy.default, aten.clone.default):
        return cast(args[0], kwargs.get("dtype", args[0].dtype))
    if func not in (aten.cat.default, aten.stack.default) or not all(isinstance(part, DiskTensor) for part in args[0]):
        return None
    axis = args[1] if args[1:] else 0
    parts = [part.unsqueeze(axis) for part in args[0]] if func is aten.stack.default else args[0]
    return row_by_row(lambda *rows: torch.cat(rows, axis), parts) if axis % parts[0].dim() else joined(parts)
