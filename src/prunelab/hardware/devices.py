"""Choosing a device and dtype, and surviving a lack of memory."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import InputError, RunError
from prunelab.hardware.host_memory import available_host_bytes

T = TypeVar("T")
HOST = torch.device("cpu")


@cache
def gpu_problem(index: int) -> str | None:
    """Say why torch cannot compute on a card that it counts, such as a driver that is too old for it."""
    try:
        torch.ones(1, device=f"cuda:{index}").add_(1).item()
    except (RuntimeError, AssertionError) as error:
        if not is_out_of_memory(error):
            cause = str(error).strip().partition("\n")[0]
            return f"torch cannot use cuda:{index} ({cause}). Update the driver, or install a torch built for it."
    return None


def pick_device(name: str, note: Callable[[str], None] = lambda _: None) -> torch.device:
    """Return the named device; for `auto`, CUDA, MPS or the CPU. An unusable card is passed over with a `note`."""
    gpus = torch.cuda.device_count()
    others = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name in ("auto", "all"):
        if gpus and gpu_problem(0):
            note(f"The run uses the CPU, since {gpu_problem(0)}")
        name = "cuda" if gpus and not gpu_problem(0) else others[0]
    device = torch.device(name)
    if device.type == "cuda" and (index := device.index or 0) < gpus:
        if gpu_problem(index):
            raise InputError(f"{gpu_problem(index)} Or give --device cpu.")
        return torch.device("cuda", index)
    if device.type in others:
        return torch.device(device.type)
    available = ", ".join([f"cuda:{index}" for index in range(gpus)] + others)
    raise InputError(f"There is no device {name} here; torch sees {available}. Choose one with --device.")


def pick_dtype(name: str, device: torch.device, stored: torch.dtype | None = None) -> torch.dtype:
    """Return the named dtype. `auto` is float32 on the CPU, and elsewhere `stored` or else the fastest safe one."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    has_bf16 = has_own_memory(device) and torch.get_device_module(device).get_device_capability(device)[0] >= 8
    return stored or (torch.bfloat16 if has_bf16 else torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


@cache
def precise_device(device: torch.device) -> torch.device:
    """Return the device if it has float64, and otherwise the host."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:  # MPS has none.
        return HOST
    return device


def converted(tensor: Tensor, like: Tensor) -> Tensor:
    """Match the device and the dtype of `like`, in two calls since MPS cannot move and make float64 in one."""
    return tensor.to(like.device).to(like.dtype)


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy values from the host to the device, without waiting for the work that is queued there."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    # MPS would read the source later, when it may be gone.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def free_bytes(device: torch.device) -> int:
    if not has_own_memory(device):
        return available_host_bytes()
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def has_own_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps", "meta")


def storage_for(size: int, device: torch.device) -> torch.device:
    """Return the device if `size` bytes leave it room to work, else the host."""
    return HOST if has_own_memory(device) and size > free_bytes(device) // 4 else device


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    says_so = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and says_so)


@dataclass
class AdaptiveBatch:
    """A batch size that is halved whenever memory runs out, and stays halved for later work."""

    size: int
    note: Callable[[str], None]
    remedy: str  # what the user can do if even a batch of 1 is too large
    is_fixed: bool = False  # A rank that started again would leave the others waiting.

    def run(self, work: Callable[[int], T]) -> T:
        """Return `work(size)`, and try it again with half the size while memory runs out."""
        while True:
            try:
                return work(self.size)
            except (RuntimeError, MemoryError) as error:
                if self.is_fixed or not is_out_of_memory(error):
                    raise
            # This is outside the handler, whose traceback holds the tensors.
            release_memory()
            if self.size == 1:
                raise RunError(f"Out of memory with a batch of 1. {self.remedy}")
            self.size //= 2
            self.note(f"Out of memory: going on with a batch of {self.size}.")


def retry_on_oom(work: Callable[[int], T], batch_size: int, note: Callable[[str], None], remedy: str) -> T:
    """Return `work(batch_size)`, and try it again with half the batch while memory runs out."""
    return AdaptiveBatch(batch_size, note, remedy).run(work)
