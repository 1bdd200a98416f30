"""`doctor`: what this machine offers a run, and what might cost one."""

import configparser
import getpass
import platform
import re
import shutil
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch
from huggingface_hub import constants

from prunelab.cores import allotted_cores
from prunelab.errors import InputError
from prunelab.files import cache_dir, free_disk
from prunelab.hardware.devices import device_name, dtype_name, gpu_problem, pick_device, pick_dtype
from prunelab.jobs.context import PACKAGES, UNSEEN_GPU
from prunelab.results.machine import FolderSpace, Machine
from prunelab.runs.gpus import driver_version, visible_gpus

EXTRAS = ("textual", "submitit", "onnxruntime")
LOW_DISK_BYTES = 5 << 30


def examine(runs: Path) -> Machine:
    default, cards = pick_device("auto"), range(torch.cuda.device_count())
    gpus = [torch.device("cuda", index) for index in cards if not gpu_problem(index)]
    devices = {device_name(gpu): torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus}
    paths = {"runs": runs, "prunelab cache": cache_dir(), "hub cache": Path(constants.HF_HUB_CACHE)}
    folders = {name: FolderSpace(path=str(path), free_bytes=free_disk(path)) for name, path in paths.items()}
    warnings = [
        f"The disk of the {name} has under 5 GiB free." for name in folders if folders[name].free_bytes < LOW_DISK_BYTES
    ]
    if kills := logout_kills_work():
        warnings.append(
            "This machine kills a user's processes at logout. Run `loginctl enable-linger`, and start runs under "
            "`systemd-run --user --scope`."
        )
    warnings += filter(None, map(gpu_problem, cards))
    if visible_gpus() and not cards:
        warnings.append(UNSEEN_GPU)
    versions: dict[str, str | None] = {"system": platform.platform(), "python": platform.python_version()}
    versions |= {name: _version(name) for name in PACKAGES + EXTRAS}
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "NVIDIA driver": driver_version()}
    return Machine(
        default_device=f"{device_name(default)}, {dtype_name(pick_dtype('auto', default))}",
        devices=devices | {f"cpu ({allotted_cores()} threads)": psutil.virtual_memory().total},
        versions=versions | {name: build for name, build in builds.items() if build},
        folders=folders,
        hub_offline=bool(constants.HF_HUB_OFFLINE),
        slurm=shutil.which("sbatch") is not None,
        logout_kills_work=kills,
        warnings=warnings,
    )


def checked_device(name: str) -> str | None:
    """Return the name of the device to check, or None for the CPU, which the others are checked against."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"--check tries one device, and {name} is none. Give one such as --device cuda:1.")
    device = pick_device(name)
    return None if device.type == "cpu" else device_name(device)


def _version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def logout_kills_work(root: Path = Path("/")) -> bool:
    """Return whether systemd-logind's KillUserProcesses applies, which ends even detached processes."""
    folders = [root / prefix / "systemd" for prefix in ("usr/lib", "run", "etc")]
    drop_ins = [path for folder in folders for path in folder.glob("logind.conf.d/*.conf")]
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    settings.read([folder / "logind.conf" for folder in folders] + sorted(drop_ins, key=lambda path: path.name))
    login, user = settings["Login"] if "Login" in settings else settings["DEFAULT"], getpass.getuser()
    if user in login.get("KillExcludeUsers", "root").split():
        return False
    only = login.get("KillOnlyUsers", "").split()
    return user in only if only else login.getboolean("KillUserProcesses", False)
