"""What a job gets from its worker: the device, a way to report, and cells that are shared out, saved and reused."""

import platform
import shutil
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from prunelab.errors import InputError, RunError
from prunelab.files import Json, digest, read_json, write_json
from prunelab.jobs.shelf import Shelf
from prunelab.models.devices import device_name, is_out_of_memory, pick_device, release_memory
from prunelab.models.source import Source, locate
from prunelab.runs import presence
from prunelab.runs.events import EventWriter
from prunelab.runs.folder import Attempt

PACKAGES = ("prunelab", "torch", "transformers", "timm", "datasets", "numpy", "scipy")
PROGRESS_SECONDS = 0.2
WAIT_SECONDS = 0.1


class Stopped(BaseException):
    """The user asked for a stop. Not an Exception, so that nothing takes it for a failure."""


@dataclass(frozen=True)
class Cell:
    """The unit of work, resume and placement."""

    label: str
    identity: Any  # JSON of all that decides the result
    compute: Callable[[Path], Json]  # takes a folder for its checkpoints
    effort: float = 1.0  # against the other cells, for the time left
    reusable: bool = True  # False if computing it also leaves files elsewhere

    @cached_property
    def key(self) -> str:
        return digest(self.identity)


@cache
def package_versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES}


class Context:
    def __init__(self, attempt: Attempt, worker: str, device: str, shelf: Shelf) -> None:
        self.attempt, self.worker, self.shelf = attempt, worker, shelf
        self.run, self.spec = attempt.run, attempt.run.spec
        self.emit = EventWriter(self.run.path / "events" / f"{attempt.path.name}-{worker}.jsonl").emit
        self.device = pick_device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.notes: list[str] = []
        self._reported = ("", 0.0)
        self.emit("started", device=device_name(self.device), host=presence.host())
        machine = {"python": platform.python_version(), "platform": platform.platform()}
        self.record(device=device_name(self.device), versions=package_versions(), seed=self.spec.seed, **machine)

    def check_stop(self) -> None:
        if self.attempt.stop_requested:
            raise Stopped

    def progress(self, stage: str, done: int = 0, total: int = 0) -> None:
        self.check_stop()
        last_stage, last_time = self._reported
        if stage != last_stage or done == total or time.monotonic() - last_time > PROGRESS_SECONDS:
            self._reported = (stage, time.monotonic())
            self.emit("progress", stage=stage, done=done, total=total)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.emit("note", text=text)

    def record(self, **facts: Any) -> None:
        write_json(self.run.path / "provenance.json", self.run.provenance | facts)

    def pin(self, role: str, name: str, fingerprint: str) -> None:
        """Record an input, and refuse to go on if an earlier attempt saw a different one."""
        inputs = self.run.provenance.get("inputs", {})
        if role in inputs and inputs[role]["fingerprint"] != fingerprint:
            raise InputError(f"The {role} ({name}) has changed since this run began. Restore it, or start a new run.")
        self.record(inputs=inputs | {role: {"name": name, "fingerprint": fingerprint}})

    def locate(self, name: str, role: str = "model") -> Source:
        self.progress(f"Fetching {Path(name).name}")
        source = locate(name, allow_pickle=self.spec.allow_pickle, trust_remote_code=self.spec.trust_remote_code)
        self.pin(role, name, source.fingerprint)
        return source

    def complete(self, cells: Sequence[Cell]) -> list[Json]:
        """Compute the cells that no other worker has taken, wait for the rest, and return all their results."""
        self.emit("plan", effort={cell.key: cell.effort for cell in cells})
        waiting, failures = list(cells), []
        while waiting:
            others = []
            for cell in waiting:
                self.check_stop()
                failure = self.attempt.path / "failed" / f"{cell.key}.json"
                if self._find(cell):
                    continue
                if not failure.exists() and self._claim(cell) and not self._find(cell):
                    self._compute(cell, failure)
                if failure.exists():
                    failures.append(f"{cell.label}: {read_json(failure)['message']}")
                elif not self._path(cell).exists():
                    others.append(cell)
            if waiting := others:
                time.sleep(WAIT_SECONDS)
        if failures:
            count = f"{len(failures)} of {len(cells)} cells failed; the first is " if len(cells) > 1 else ""
            raise RunError(
                f"{count}{failures[0]}\n`prunelab resume {self.run.id}` tries again; see {self.run.log_path}."
            )
        return [read_json(self._path(cell)) for cell in cells]

    def _path(self, cell: Cell) -> Path:
        return self.run.path / "cells" / f"{cell.key}.json"

    def _shared_path(self, cell: Cell) -> Path:
        return self.run.path.parent / "cells" / f"{digest(cell.key, package_versions(), self.device.type)}.json"

    def _find(self, cell: Cell) -> bool:
        """Whether the cell is finished, in this run or in an earlier one."""
        if not self._path(cell).exists() and cell.reusable and self._shared_path(cell).exists():
            write_json(self._path(cell), read_json(self._shared_path(cell)))
        if not self._path(cell).exists():
            return False
        self._announce(cell, read_json(self._path(cell)), reused=True)
        return True

    def _claim(self, cell: Cell) -> bool:
        """A claim is a link to its worker, made atomically. A dead worker's claim is outbid by the next number."""
        folder = self.attempt.path / "claims"
        folder.mkdir(exist_ok=True)
        number = 0
        while True:
            claim = folder / f"{cell.key}.{number}"
            try:
                claim.symlink_to(Path("..", "workers", self.worker))
            except FileExistsError:
                if presence.is_alive(claim):
                    return claim.readlink().name == self.worker
                number += 1
            else:
                return True

    def _compute(self, cell: Cell, failure: Path) -> None:
        self.emit("cell_started", key=cell.key, label=cell.label)
        checkpoints = self.run.path / "checkpoints" / cell.key
        checkpoints.mkdir(parents=True, exist_ok=True)
        try:
            result = cell.compute(checkpoints)
        except (InputError, OSError):
            raise  # every other cell would meet it too
        except Exception as error:
            if "No space left" in str(error):
                raise
            traceback.print_exc()
            message = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
            if is_out_of_memory(error):
                message = "Out of memory. Free the device, or use a smaller --batch-size, --dtype or model."
            write_json(failure, {"message": message})
            self.emit("cell_failed", key=cell.key, label=cell.label, message=message)
        else:
            write_json(self._path(cell), result)
            if cell.reusable:
                write_json(self._shared_path(cell), result)
            self._announce(cell, result, reused=False)
            shutil.rmtree(checkpoints, ignore_errors=True)
            return
        self.shelf.clear()
        release_memory()

    def _announce(self, cell: Cell, result: Json, *, reused: bool) -> None:
        self.emit("cell", key=cell.key, label=cell.label, reused=reused, summary=without_detail(result))


def without_detail(result: Json) -> Json:
    """A cell's result less its per-image or per-question part."""
    return {key: value for key, value in result.items() if key != "detail"}
