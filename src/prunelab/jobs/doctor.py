"""`doctor`: what this machine offers a run, and what might cost one."""

import configparser
import getpass
import platform
import shutil
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch
from huggingface_hub import constants

from prunelab.files import Json, cache_dir
from prunelab.jobs.context import PACKAGES
from prunelab.models.devices import device_name, dtype_name, pick_device, pick_dtype
from prunelab.runs.gpus import visible_gpus

EXTRAS = ("textual", "submitit", "onnxruntime")
LOW_DISK_BYTES = 5 << 30


def examine(runs: Path) -> Json:
    default = pick_device("auto")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = {device_name(gpu): torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus}
    folders = {"runs": runs, "prunelab cache": cache_dir(), "hub cache": Path(constants.HF_HUB_CACHE)}
    disks: Json = {name: {"path": str(path), "free_bytes": _free_bytes(path)} for name, path in folders.items()}
    kills = logout_kills_work()
    warnings = [
        f"The disk of the {name} has under 5 GiB free." for name in disks if disks[name]["free_bytes"] < LOW_DISK_BYTES
    ]
    if kills:
        warnings.append(
            "This machine kills a user's processes at logout. Run `loginctl enable-linger`, and start runs under "
            "`systemd-run --user --scope`."
        )
    if visible_gpus() and not gpus:
        warnings.append("The driver has a GPU that this build of torch cannot use. Install a matching CUDA build.")
    return {
        "default_device": f"{device_name(default)}, {dtype_name(pick_dtype('auto', default))}",
        "devices": devices | {f"cpu ({psutil.cpu_count()} threads)": psutil.virtual_memory().total},
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES + EXTRAS},
        "folders": disks,
        "hub_offline": bool(constants.HF_HUB_OFFLINE),
        "slurm": shutil.which("sbatch") is not None,
        "logout_kills_work": kills,
        "warnings": warnings,
    }


def _version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def logout_kills_work(root: Path = Path("/")) -> bool:
    """systemd-logind's KillUserProcesses, which ends even detached processes."""
    places = [root / prefix / "systemd" for prefix in ("usr/lib", "run", "etc")]
    drop_ins = sorted((path for place in places for path in place.glob("logind.conf.d/*.conf")), key=lambda p: p.name)
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    settings.read([*(place / "logind.conf" for place in places), *drop_ins])
    login, user = settings["Login"] if "Login" in settings else settings["DEFAULT"], getpass.getuser()
    if user in login.get("KillExcludeUsers", "root").split():
        return False
    only = login.get("KillOnlyUsers", "").split()
    return user in only if only else login.getboolean("KillUserProcesses", False)
