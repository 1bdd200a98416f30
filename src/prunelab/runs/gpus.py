"""The NVIDIA GPUs of this machine, as the driver sees them, without torch."""

import os
from dataclasses import dataclass
from functools import cache

import pynvml


@dataclass(frozen=True)
class GpuLoad:
    utilisation: float
    used_bytes: int
    total_bytes: int


@cache
def _driver_count() -> int:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0


def visible_gpus() -> list[str]:
    """The driver's index or UUID of cuda:0, cuda:1, ..."""
    everything = [str(index) for index in range(_driver_count())]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not everything:
        return everything
    return [
        name for name in chosen.replace(" ", "").split(",") if name in everything or name.startswith(("GPU", "MIG"))
    ]


def gpu_loads() -> dict[str, GpuLoad]:
    loads = {}
    for index, name in enumerate(visible_gpus()):
        try:
            by_index = name.isdigit()
            handle = (
                pynvml.nvmlDeviceGetHandleByIndex(int(name)) if by_index else pynvml.nvmlDeviceGetHandleByUUID(name)
            )
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        except pynvml.NVMLError:
            continue  # a MIG slice reports no utilisation
        loads[f"cuda:{index}"] = GpuLoad(busy, memory.used, memory.total)
    return loads
