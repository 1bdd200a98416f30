"""How much of the host's memory this process may use."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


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
    """Return how much more this process can take. Its mapped files do not count, since the kernel can drop them."""
    own = psutil.Process().memory_info()
    return min(psutil.virtual_memory().available, total_host_bytes() - own.rss + getattr(own, "shared", 0))


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps it otherwise, in gaps that later tensors do not fit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
