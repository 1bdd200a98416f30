"""The files behind `DiskTensor`s: safetensors files, which are only read, and a scratch file for what changes."""

import json
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor

from prunelab.files import scratch_dir
from prunelab.hardware.disk_tensors import HOST, PART_BYTES, Contents, DiskTensor, Rows, loaded

METADATA = "__metadata__"
# These are in the order in which safetensors lays tensors out, which keeps each one aligned.
DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class OpenFile:
    """A file that stays open while any tensor lies in it, so that it may be deleted or replaced meanwhile."""

    def __init__(self, file: BinaryIO) -> None:
        self.descriptor = file.fileno()
        weakref.finalize(self, file.close)


@dataclass(frozen=True, eq=False)
class Region:
    """The bytes of one contiguous tensor in a file."""

    file: OpenFile
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def read(self, rows: Rows) -> Tensor:
        """Map the tensor anew, so that its pages leave the process with the result."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)[rows]
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self.file.descriptor, lead + self.nbytes, access=mmap.ACCESS_COPY, offset=self.offset - lead)
        return torch.frombuffer(mapped, dtype=self.dtype, offset=lead).view(self.shape)[rows]

    def write(self, rows: slice, values: Tensor) -> None:
        # Through a mapping, a full disk would kill the process instead of raising an error.
        data = _bytes_of(values.to(self.dtype))
        position = self.offset + rows.indices(self.shape[0])[0] * self.shape[1:].numel() * self.dtype.itemsize
        while len(data):
            count = os.pwrite(self.file.descriptor, data, position)
            data, position = data[count:], position + count


@dataclass(eq=False)
class ScratchFile:
    """One nameless file for many tensors. A tensor's room is used again once it is freed, and a kill leaves nothing."""

    precision: torch.dtype | None = None  # Values that this smaller dtype holds exactly are stored in it.
    folder: Path = field(default_factory=scratch_dir)  # The threads of a backward pass do not know the run's.
    defers: bool = False
    _end: int = 0
    _free: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # offsets, by size

    @cached_property
    def _file(self) -> OpenFile:
        return OpenFile(tempfile.TemporaryFile(dir=self.folder))

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Let a library convert all of a model's tensors between their stored and loaded forms, without reading any."""
        before, self.defers = self.defers, True
        try:
            yield
        finally:
            self.defers = before

    def keep(self, tensor: Tensor, *, writable: bool = False) -> DiskTensor:
        """Copy a tensor into the file. A `writable` one is changed in place, and any other moves when it changes."""
        contents = Contents(tensor.shape, tensor.dtype, lambda rows: region.read(rows), self)
        parts, dtype = contents.parts(slice(None)), tensor.dtype
        if not writable and self.precision and tensor.is_floating_point() and self.precision.itemsize < dtype.itemsize:
            is_exact = all(torch.equal(tensor[part].to(self.precision).to(dtype), tensor[part]) for part in parts)
            dtype = self.precision if is_exact else dtype
        region = self._region(tensor.shape, dtype)
        for part in parts:
            region.write(part, tensor[part])
        contents.write = region.write if writable else None
        return DiskTensor(contents)

    def _region(self, shape: torch.Size, dtype: torch.dtype) -> Region:
        size = -(-shape.numel() * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        if not self._free[size]:
            self._free[size].append(self._end)
            self._end += size
        region = Region(self._file, self._free[size].pop(), shape, dtype)
        weakref.finalize(region, self._free[size].append, region.offset)
        return region

    def tensors_in(self, path: Path) -> dict[str, Tensor]:
        """Return a safetensors file's tensors without reading them. Changes to them go into this scratch file."""
        with safe_open(path, "numpy"):  # The library checks the header against the file.
            file = path.open("rb")
        length = int.from_bytes(file.read(8), "little")
        header, opened = json.loads(file.read(length)), OpenFile(file)
        header.pop(METADATA, None)
        tensors: dict[str, Tensor] = {}
        for name, entry in header.items():
            shape, dtype = torch.Size(entry["shape"]), DTYPES[entry["dtype"]]
            region = Region(opened, 8 + length + entry["data_offsets"][0], shape or torch.Size([1]), dtype)
            contents = Contents(shape, dtype, region.read, self)
            tensors[name] = DiskTensor(contents) if shape else region.read(slice(None))[0].clone()
        return tensors


def write_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Write the file that safetensors would, but a part of a tensor at a time. The library needs all in memory."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    order = sorted(tensors, key=lambda name: (list(names).index(tensors[name].dtype), name))
    header: dict[str, object] = {} if metadata is None else {METADATA: dict(sorted(metadata.items()))}
    ends = list(accumulate((tensors[name].nbytes for name in order), initial=0))
    for name, span in zip(order, pairwise(ends), strict=True):
        header[name] = {"dtype": names[tensors[name].dtype], "shape": tensors[name].shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            tensor = torch.atleast_1d(tensors[name])
            for part in tensor.split(max(1, PART_BYTES // tensor[0].nbytes)) if tensor.numel() else ():
                file.write(_bytes_of(part))


def _bytes_of(tensor: Tensor) -> memoryview:
    return loaded(tensor.detach(), HOST).contiguous().view(-1).view(torch.uint8).numpy().data
