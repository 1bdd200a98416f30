"""The GPUs of this machine, without importing torch."""

import importlib.util
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pynvml

from prunelab.errors import InputError
from prunelab.files import Json

# The drivers of ROCm, NVIDIA, WSL and Jetson make these files, also for a card that NVML does not list.
DRIVER_FILES = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")
VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
COUNTING = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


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


def driver_version() -> str | None:
    return pynvml.nvmlSystemGetDriverVersion() if _driver_count() else None


def visible_gpus() -> list[str]:
    """Return NVIDIA's index or UUID for cuda:0, cuda:1 and so on."""
    indices = [str(index) for index in range(_driver_count())]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not indices:
        return indices
    return [name for name in chosen.replace(" ", "").split(",") if name in indices or name.startswith(("GPU", "MIG"))]


def card_names() -> list[str]:
    """Return names that tell this shell's cuda:0, cuda:1 and so on from another shell's."""
    chosen = next(filter(None, map(os.environ.get, VISIBILITY_VARIABLES)), "")
    return visible_gpus() or chosen.replace(",", " ").split()


def usable_gpu_count() -> int:
    """Count the GPUs that torch can use. Asking torch takes seconds, so NVML answers if its driver is new enough."""
    build, cards = _torch_build(), visible_gpus()
    if not build.get("cuda") and not build.get("hip"):
        return 0
    if cards and build.get("cuda") and _driver_cuda_major() >= int(build["cuda"].partition(".")[0]):
        return len(cards)
    if cards or any(Path(name).exists() for name in DRIVER_FILES):
        return _counted_by_torch(tuple(map(os.environ.get, VISIBILITY_VARIABLES)))
    return 0


def _torch_build() -> Json:
    package = importlib.util.find_spec("torch")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("version.py")))


def _driver_cuda_major() -> int:
    try:
        return int(pynvml.nvmlSystemGetCudaDriverVersion()) // 1000
    except pynvml.NVMLError:
        return 0


@cache
def _counted_by_torch(chosen: tuple[str | None, ...]) -> int:
    done = subprocess.run([sys.executable, "-P", "-c", COUNTING], capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or "it crashed"
        raise InputError(f"torch cannot count the GPUs ({cause}). Mend its driver, or give --device cpu.")
    return int(done.stdout.split()[-1])


def gpu_loads() -> dict[str, GpuLoad]:
    loads = {}
    for index, name in enumerate(visible_gpus()):
        try:
            if name.isdigit():
                handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                handle = pynvml.nvmlDeviceGetHandleByUUID(name)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        except pynvml.NVMLError:
            continue  # A MIG slice reports no utilisation.
        loads[f"cuda:{index}"] = GpuLoad(busy, memory.used, memory.total)
    return loads
