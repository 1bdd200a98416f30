"""Choosing a device and dtype, and surviving a lack of memory."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from prunelab.errors import InputError, RunError

T = TypeVar("T")
HOST = torch.device("cpu")


def pick_device(name: str) -> torch.device:
    """CUDA, then MPS, then the CPU for `auto`."""
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if name in ("auto", "all"):
        name = "cuda" if gpus else "mps" if has_mps else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) < gpus:
        return torch.device("cuda", device.index or 0)
    if device.type == "cpu" or (device.type == "mps" and has_mps):
        return torch.device(device.type)
    have = [f"cuda:{index}" for index in range(gpus)] + ["mps"] * has_mps + ["cpu"]
    raise InputError(f"There is no device {name} here; torch sees {', '.join(have)}. Choose one with --device.")


def pick_dtype(name: str, device: torch.device, stored: torch.dtype | None = None) -> torch.dtype:
    """For `auto`: float32 on the CPU; elsewhere the weights' `stored` dtype if given, else the fastest safe one."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return stored or (torch.bfloat16 if has_bf16 else torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def precise_device(device: torch.device) -> torch.device:
    """Where float64 algebra can run."""
    return HOST if device.type == "mps" else device


def free_bytes(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def storage_for(size: int, device: torch.device) -> torch.device:
    """The device if `size` bytes leave it room to work, else the host."""
    return HOST if device.type == "cuda" and size > free_bytes(device) // 4 else device


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and said)


def halving(work: Callable[[int], T], batch_size: int, note: Callable[[str], None], remedy: str) -> T:
    """`work(batch_size)`, tried again with half the batch while memory runs out."""
    while True:
        try:
            return work(batch_size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds the tensors.
        release_memory()
        if batch_size == 1:
            raise RunError(f"Out of memory with a batch of 1. {remedy}")
        batch_size //= 2
        note(f"Out of memory: going on with a batch of {batch_size}.")
