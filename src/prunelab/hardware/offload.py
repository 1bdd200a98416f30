"""Offloading tensors that are kept for every block, and so would make the host's memory grow with a model's depth."""

import tempfile
import weakref

from safetensors.torch import load, save
from torch import Tensor

from prunelab.files import scratch_dir


class Parked:
    """A host tensor in a temporary file. A tensor on a device stays there, since copying it would block."""

    def __init__(self, tensor: Tensor) -> None:
        self._on_device = None if tensor.is_cpu else tensor
        if tensor.is_cpu:
            self._file = tempfile.TemporaryFile(dir=scratch_dir())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(save({"tensor": tensor.detach().contiguous()}))

    def fetched(self) -> Tensor:
        if self._on_device is not None:
            return self._on_device
        self._file.seek(0)
        return load(self._file.read())["tensor"]
