"""Where activations and sums wait between passes: on the device, on the host, or on disk."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.hardware.devices import HOST, free_bytes, has_own_memory, storage_for
from prunelab.hardware.host_memory import available_host_bytes
from prunelab.hardware.tensor_files import ScratchFile

HOST_SHARE = 0.25  # of the available memory; several ranks may each take as much
MAX_BESIDE_STREAMED = 256 << 20  # bytes. A CPU computes so much longer than it reads that the disk costs it little.


@dataclass(frozen=True)
class Storage:
    device: torch.device
    scratch: ScratchFile | None = None

    def keep(self, tensor: Tensor) -> Tensor:
        """Return a copy in this storage, which may be changed in place."""
        if self.scratch and tensor.dim():
            return self.scratch.keep(tensor, writable=True)
        return tensor.to(self.device, copy=True)


def storage_of(size: int, device: torch.device, *, is_streamed: bool, working_bytes: int | None = None) -> Storage:
    """Return the fastest storage that has room for `size` bytes.

    `working_bytes` is what the work itself needs on a card. Where that is unknown, most of the card is left to it.
    """
    if has_own_memory(device):
        has_room = storage_for(size, device) == device or (working_bytes and size + working_bytes < free_bytes(device))
        if has_room:
            return Storage(device)
    room = HOST_SHARE * available_host_bytes()
    if size > (min(room, MAX_BESIDE_STREAMED) if is_streamed and device.type == "cpu" else room):
        return Storage(HOST, ScratchFile())
    return Storage(HOST if has_own_memory(device) else device)
