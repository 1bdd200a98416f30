"""How much of the host's memory this process may use."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MAX_HEAP_GROWTH = 128 << 20  # bytes. Trimming more often would cost time, since the pages must be touched again.
_lowest_since_trim = 0


def total_host_bytes() -> int:
    """Return the host's memory, or the limit of the container or the Slurm job if that is lower."""
    limits = [psutil.virtual_memory().total, int(os.environ.get("SLURM_MEM_PER_NODE", 0)) << 20]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controller, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents) if controller in ("", "memory") else ():
                path = CGROUPS / controller / folder / ("memory.limit_in_bytes" if controller else "memory.max")
                with suppress(OSError, ValueError):  # A group without a limit says "max".
                    limits.append(int(path.read_text(encoding="utf-8")))
    return min(filter(None, limits))


def available_host_bytes() -> int:
    """Return how much more this process can take."""
    return min(psutil.virtual_memory().available, total_host_bytes() - _private_bytes())


def _private_bytes() -> int:
    """Return this process's memory without its mapped files, which the kernel can drop."""
    own = psutil.Process().memory_info()
    return own.rss - getattr(own, "shared", 0)


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps it otherwise, in gaps that later tensors do not fit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def trim_heap_if_grown() -> None:
    """Trim the heap if the process has grown much since this last did.

    In a pass through a whole streamed model, small tensors settle in the gap that each weight leaves. The next weight
    then needs new memory, until the heap is as large as the model.
    """
    global _lowest_since_trim
    size = _private_bytes()
    if size > _lowest_since_trim + MAX_HEAP_GROWTH:
        trim_heap()
        _lowest_since_trim = _private_bytes()
    _lowest_since_trim = min(_lowest_since_trim, size)
