"""What a job gets from its worker: the device, a way to report, its provenance, and its cells."""

import platform
import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from prunelab.errors import InputError
from prunelab.files import Json, code_fingerprint, digest, write_json
from prunelab.hardware.devices import device_name, pick_device
from prunelab.jobs.cells import Cell, CellRunner
from prunelab.jobs.team import Team
from prunelab.models.source import Source, locate
from prunelab.progress import Progress
from prunelab.ranks import ALONE, Ranks
from prunelab.results.base import Result
from prunelab.results.events import Event
from prunelab.runs import presence
from prunelab.runs.events import append_event
from prunelab.runs.folder import Attempt, Stopped
from prunelab.runs.gpus import visible_gpus
from prunelab.seen_data import lacks_seen_data
from prunelab.specs.choices import DIGITS_MODEL
from prunelab.tasks.cache import WorkerCache

PACKAGES = ("prunelab", "torch", "transformers", "timm", "datasets", "numpy", "scipy")
UNSEEN_GPU = "The driver has a GPU that this build of torch cannot use. Install a matching CUDA build."
PROGRESS_SECONDS = 0.2
R = TypeVar("R", bound=Result)


@cache
def package_versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES}


class RunProgress(Progress):
    def __init__(self, attempt: Attempt, worker: str, team: Team | None = None) -> None:
        self.attempt = attempt
        self.team = team
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._events_file = attempt.events_file(worker)
        self._reported = ("", 0.0)

    def emit(self, event: Event) -> None:
        if not self.team or self.team.is_first or event["event"] == "note":  # The first rank's stages stand for all.
            append_event(self._events_file, event)

    def check_stop(self) -> None:
        if self.attempt.stop_requested or (self.team and self.team.is_over):
            raise Stopped

    def stage(self, name: str, done: int = 0, total: int = 0) -> None:
        self.check_stop()
        last_stage, last_time = self._reported
        if name != last_stage or done == total or time.monotonic() - last_time > PROGRESS_SECONDS:
            self._reported = (name, time.monotonic())
            self.emit({"event": "progress", "stage": name, "done": done, "total": total})

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.announce(text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        self.note(text)

    def announce(self, text: str) -> None:
        """Tell those who watch something that is of no use once the run is done. The result leaves it out."""
        self.emit({"event": "note", "text": text})


class Context:
    def __init__(
        self, attempt: Attempt, worker: str, device: str, cache: WorkerCache, team: Team | None = None
    ) -> None:
        self.run, self.spec, self.cache, self.team = attempt.run, attempt.run.spec, cache, team
        self.leads = not team or team.is_first  # Of several ranks, the first alone writes the run's files.
        self.progress = RunProgress(attempt, worker, team)
        self.device = pick_device(device, self.progress.note)
        if device == "auto" and visible_gpus() and not torch.cuda.device_count():
            self.progress.note(f"The run uses the CPU. {UNSEEN_GPU}")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        software = digest(package_versions(), code_fingerprint(), self.device.type)
        self.cells = CellRunner(attempt, worker, self.progress, software, cache.clear, outlives_failures=not team)
        self.progress.emit({"event": "started", "device": device_name(self.device), "host": presence.host()})
        machine = {"python": platform.python_version(), "platform": platform.platform()}
        self.record(device=device_name(self.device), versions=package_versions(), seed=self.spec.seed, **machine)

    def record(self, **facts: Any) -> None:
        if self.leads:
            write_json(self.run.path / "provenance.json", self.run.provenance | facts)

    def pin(self, role: str, name: str, fingerprint: str) -> None:
        """Record an input, and refuse to go on if an earlier attempt saw a different one."""
        inputs = self.run.provenance.get("inputs", {})
        if role in inputs and inputs[role]["fingerprint"] != fingerprint:
            raise InputError(
                f"The {role} ({name}) has changed since it was first read. Restore it, or start a new run."
            )
        self.record(inputs=inputs | {role: {"name": name, "fingerprint": fingerprint}})

    def pinned(self, role: str) -> str | None:
        return self.run.pinned.get(role)

    def locate(self, name: str, role: str = "model") -> Source:
        """Find and pin a model. A hub model stays at the commit that the run first saw."""
        self.progress.stage(f"Fetching {Path(name).name}")
        spec = self.spec
        revision = self.pinned(role) or (spec.revision if role == "model" else None)
        source = locate(
            name, revision=revision, allow_pickle=spec.allow_pickle, trust_remote_code=spec.trust_remote_code
        )
        self.pin(role, name, source.fingerprint)
        if source.adapter:
            self.progress.note(f"The adapter of {Path(name).name} is merged into its weights.")
        if lacks_seen_data(source.record):
            self.progress.note(
                f"This machine has no record of the data that calibrated or trained {Path(name).name}, so that data "
                "cannot be left out of the test. Test it on other data."
            )
        return source

    def model_source(self) -> Source | None:
        """Locate the job's model, unless it is in memory or is the digits model, which is trained on the spot."""
        return None if self.cache.given or self.spec.model == DIGITS_MODEL else self.locate(self.spec.model)

    def call_ranks(self, request: Json) -> Ranks:
        return self.team.call(request) if self.team else ALONE

    def remembered(self, label: str, identity: Any, kind: type[R], compute: Callable[[], R]) -> R:
        if not self.leads:
            return compute()
        return self.cells.complete([Cell(label, identity, kind, lambda _: compute())])[0]
