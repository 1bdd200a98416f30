"""What a job takes on this machine, and refusing one that cannot fit before its weights are downloaded."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from prunelab.errors import InputError
from prunelab.estimates.duration import measured_speeds, seconds_of
from prunelab.estimates.space import Space, space_of
from prunelab.estimates.workload import Workload, workload_of
from prunelab.files import free_disk, nearest_existing
from prunelab.hardware.devices import device_name, has_own_memory
from prunelab.hardware.host_memory import total_host_bytes
from prunelab.models.kinds.detection import task_of
from prunelab.models.kinds.language import load_skeleton
from prunelab.models.source import Source
from prunelab.report.text import binary_size
from prunelab.results.machine import Footprint
from prunelab.specs.jobs import PruneSpec, ShrinkSpec, Spec

CERTAIN_SHARE = 0.85  # of an estimate of memory, which may be too high by the rest


def workload_for(spec: Spec, source: Source | None, device: torch.device) -> Workload | None:
    """Return the workload of a `prune` or a `shrink` of a language model. No other job is estimated."""
    if not isinstance(spec, PruneSpec | ShrinkSpec) or source is None or task_of(source) != "language":
        return None
    with suppress(InputError):  # The job's own checks say what is wrong with a model that has no plain blocks.
        work = workload_of(spec, load_skeleton(source), device)
        return work if work.sizes.matrices else None
    return None


def _card_bytes(device: torch.device) -> int | None:
    return torch.get_device_module(device).mem_get_info(device)[1] if has_own_memory(device) else None


def _space(work: Workload) -> Space:
    return space_of(work, total_host_bytes(), _card_bytes(work.device))


def _download_bytes(work: Workload) -> int:
    source = work.skeleton.source
    if not source or not source.repository or source.adapter:
        return 0
    cached = sum(path.stat().st_size for path in source.path.iterdir() if path.suffix in (".safetensors", ".bin"))
    return max(0, work.sizes.parameters * work.skeleton.dtype.itemsize - cached)


def footprint_of(work: Workload) -> Footprint:
    """Estimate it. This times some products and solvers on the device, for a few seconds."""
    space = _space(work)
    return Footprint(
        device=device_name(work.device),
        streamed=work.streams,
        host_bytes=space.host,
        device_bytes=space.device,
        disk_bytes=space.run_folder + space.export,
        download_bytes=_download_bytes(work),
        seconds=round(seconds_of(work, measured_speeds(work.device, work.dtype))),
    )


def require_fit(work: Workload, runs: Path, out: str | None) -> None:
    """Refuse a job that does not fit this machine even with its smallest batch, and with nothing else running."""
    space, card = _space(work), _card_bytes(work.device)
    if CERTAIN_SHARE * space.least_host > (memory := total_host_bytes()):
        remedy = "Use a machine with more, a smaller --window, or --dtype bfloat16."
        if not work.streams:
            remedy = "Let it stream from disk, with --stream always."
        if "distil" in work.methods:
            remedy = "Leave out the distillation, which trains the whole model."
        raise _too_little(space.least_host, "of the host's memory, which has", memory, remedy)
    if card and CERTAIN_SHARE * space.least_device > card:
        remedy = "Use a larger card, a smaller --window, or --device cpu."
        raise _too_little(space.least_device, f"on {work.device}, which has", card, remedy)
    assert work.skeleton.source
    places = [(work.skeleton.source.path, _download_bytes(work), "HF_HOME"), (runs, space.run_folder, "--runs-dir")]
    # What a cut will leave is not known yet. The run checks the disk for that export again, once it is.
    is_whole = all(spec.structure in (None, "weights") for spec in work.specs)
    by_disk = Counter[int]()
    for folder, size, setting in [*places, *([(Path(out), space.export, "--out")] if out and is_whole else [])]:
        disk = nearest_existing(folder).stat().st_dev
        by_disk[disk] += size
        if size and by_disk[disk] > (free := free_disk(folder)):
            raise InputError(
                f"The run needs {binary_size(by_disk[disk])} on the disk of {folder}, which has {binary_size(free)} "
                f"free. Free some space, or give another {setting}."
            )


def _too_little(needed: int, where: str, present: int, remedy: str) -> InputError:
    return InputError(f"The run needs at least {binary_size(needed)} {where} {binary_size(present)}. {remedy}")
