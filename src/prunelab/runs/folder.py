"""A run folder: the one interface between the workers and whoever watches them. Format: docs/reference/runs.md."""

import os
import re
import time
import tomllib
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import platformdirs
from pydantic import ValidationError

from prunelab.errors import InputError
from prunelab.files import Json, json_object_in, read_json, staged, user_path, working_folder, write_json
from prunelab.results.jobs import RESULTS, JobResult
from prunelab.runs import presence, slurm
from prunelab.runs.migration import upgraded_spec
from prunelab.specs.jobs import FORMAT, Spec
from prunelab.specs.load import to_toml, validate

ACTIVE = ("queued", "running")
MAX_NAME = 80
BALLAST_BYTES = 1 << 16  # of a file that reserves room for a failure's message
PLACING_SECONDS = 60  # for a starter to find or start a worker
DAMAGE = (OSError, ValueError, KeyError, TypeError)  # what reading a damaged run may raise


class Stopped(BaseException):
    """The user asked for a stop, or another rank has failed. It is no Exception, so nothing takes it for a failure."""


def runs_dir(given: str | Path | None = None) -> Path:
    chosen = given or os.environ.get("PRUNELAB_RUNS") or platformdirs.user_data_path("prunelab") / "runs"
    path = user_path(chosen)
    path = (path if path.is_absolute() else working_folder() / path).resolve()
    if re.search(r"[\x00-\x1f\x7f]", str(path)):  # It is written into Slurm's batch script.
        raise InputError(f"The runs folder {str(path)!r} holds a control character. Give another --runs-dir.")
    return path


@dataclass(frozen=True)
class Attempt:
    """One start or resume of a run."""

    path: Path

    @property
    def run(self) -> "Run":
        return Run(self.path.parents[1])

    @property
    def request(self) -> Json:
        return read_json(self.path / "request.json")

    @property
    def environment(self) -> str | None:
        """The fingerprint of its starter's environment."""
        return self.request.get("environment")

    @property
    def started_in(self) -> Path:
        return Path(self.request["cwd"])

    def accepts(self, environment: str) -> bool:
        """Return whether a worker with this fingerprint may serve it. Any may, if it has recorded none."""
        return self.environment in (None, environment)

    @property
    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    @property
    def failure(self) -> Json:
        return json_object_in(self.path / "failure.json")

    @property
    def error(self) -> str | None:
        return self.failure.get("message")

    @property
    def slurm_job(self) -> str | None:
        return json_object_in(self.path / "slurm.json").get("job")

    @property
    def slurm_notes(self) -> list[str]:
        return json_object_in(self.path / "slurm.json").get("notes", [])

    @property
    def has_ranks(self) -> bool:
        """Whether its workers have settled on being ranks of one job, so that none can go on without the others."""
        with suppress(OSError):
            return (self.path / "sharing").readlink().name == "ranks"
        return False

    def settle_sharing(self, as_ranks: Callable[[], bool]) -> None:
        """Decide how the workers share the job. The first one's answer holds for all."""
        if not (link := self.path / "sharing").is_symlink():
            with suppress(FileExistsError):
                link.symlink_to("ranks" if as_ranks() else "claims")

    def request_stop(self) -> None:
        (self.path / "stop").touch()

    def record_failure(self, message: str, *, bad_input: bool = False) -> None:
        (self.path / "ballast").unlink(missing_ok=True)  # This makes room for the message on a full disk.
        write_json(self.path / "failure.json", {"message": message, "bad_input": bad_input})
        with suppress(FileNotFoundError):
            self.run.kept_result.rename(self.run.result_path)

    def worker_file(self, name: str) -> Path:
        return self.path / "workers" / name

    def events_file(self, worker: str) -> Path:
        (self.run.path / "events").mkdir(exist_ok=True)
        return self.run.path / "events" / f"{self.path.name}-{worker}.jsonl"

    def awaited_queues(self) -> list[str]:
        """Return the device queues whose worker has not come yet."""
        return [queue for queue in self.request["queues"] if not self.worker_file(queue).exists()]

    def workers_of(self, queue: str) -> list[Path]:
        """Return the presence files of the live workers at this queue that could take the attempt."""
        folder = self.run.path.parent / "inbox" / queue / "workers"
        return [path for path in folder.glob(f"{self.environment or '[!.]*'}.*") if presence.is_alive(path)]

    def abandoned_queues(self) -> list[str]:
        """Return the awaited queues whose worker has died, so that nothing will take the attempt."""
        if not (self.path / "placed").exists() and time.time() - self.request["time"] < PLACING_SECONDS:
            return []
        return [queue for queue in self.awaited_queues() if not self.workers_of(queue)]

    def live_workers(self) -> list[Path]:
        return [path for path in (self.path / "workers").glob("[!.]*") if presence.is_alive(path)]


@dataclass(frozen=True)
class Run:
    """A handle on a run folder. Every property reads the folder anew."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def name(self) -> str | None:
        with suppress(OSError):
            return (self.path / "name").read_text(encoding="utf-8", errors="replace").strip() or None
        return None

    def rename(self, name: str) -> None:
        """Name the run, or remove its name if `name` is empty."""
        try:
            with staged(self.path / "name") as temporary:
                temporary.write_text(checked_name(name), encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot name run {self.id}: {error.strerror}.") from error

    @property
    def spec(self) -> Spec:
        try:
            values = tomllib.loads((self.path / "spec.toml").read_text(encoding="utf-8"))
            return validate(upgraded_spec(values))
        except (OSError, ValueError) as error:
            raise InputError(f"Run {self.id} cannot be read: {error}") from error

    @property
    def result(self) -> Json | None:
        return self._optional("result.json")

    @property
    def provenance(self) -> Json:
        return self._optional("provenance.json") or {}

    @property
    def pinned(self) -> dict[str, str]:
        """The fingerprint of each input that the run has read, by its role."""
        return {role: source["fingerprint"] for role, source in self.provenance.get("inputs", {}).items()}

    @property
    def result_path(self) -> Path:
        return self.path / "result.json"

    @property
    def kept_result(self) -> Path:
        """The file in which a sound result waits while torn items are made anew. It comes back if that fails."""
        return self.path / "result.kept.json"

    @property
    def log_path(self) -> Path:
        return self.path / "worker.log"

    @property
    def attempt(self) -> Attempt:
        attempts = sorted((self.path / "attempts").glob("[0-9]*"))
        if not attempts:
            raise InputError(f"Run {self.id} is damaged: its attempts folder is gone. Remove it with `prunelab rm`.")
        return Attempt(attempts[-1])

    @property
    def status(self) -> str:
        """The run is queued, running, done, stopped, interrupted or failed."""
        attempt = self.attempt
        # These are read in the order that a worker changes them, so that no step is missed between two looks.
        awaited, abandoned = attempt.awaited_queues(), attempt.abandoned_queues()
        awaited = [queue for queue in awaited if queue not in abandoned]
        if attempt.live_workers():
            return "running"
        if self.result_path.exists():
            return "done"
        if attempt.stop_requested:
            return "stopped"
        if attempt.failure and (attempt.has_ranks or len(awaited) in (0, len(attempt.request["queues"]))):
            return "failed"
        if awaited or (attempt.request["slurm"] and slurm.is_waiting(attempt.slurm_job, attempt.request["time"])):
            return "queued"
        return "interrupted"

    def typed_result(self) -> JobResult:
        if (status := self.status) != "done":
            raise InputError(f"Run {self.id} is {status}, so it has no result yet. Attach to it or resume it.")
        try:
            return RESULTS[self.spec.kind].model_validate(self.result)
        except ValidationError as error:
            raise self._damaged("result.json") from error

    def summary(self) -> Json:
        """Return the keys that every JSON result starts with."""
        spec, status = self.spec, self.status
        head = {"run": self.id, "path": str(self.path), "status": status, "kind": spec.kind, "model": spec.model}
        optional = {"name": self.name, "error": self.attempt.error if status == "failed" else None}
        return head | {key: value for key, value in optional.items() if value is not None}

    def document(self) -> Json:
        """Return what `--json` prints."""
        return self.summary() | (self.result or {})

    def _optional(self, name: str) -> Json | None:
        try:
            return read_json(self.path / name)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise self._damaged(name) from error

    def _damaged(self, name: str) -> InputError:
        is_result = name == "result.json"
        remedy = f"`prunelab resume {self.id}` makes it anew" if is_result else "Delete that file and resume"
        return InputError(f"Run {self.id} is damaged: its {name} cannot be read. {remedy}.")


def checked_name(name: str) -> str:
    name = name.strip()
    if len(name) > MAX_NAME or not name.isprintable() or name == "last":
        raise InputError(f"A run's name is one line of at most {MAX_NAME} characters, and not `last`.")
    return name


def create_run(root: Path, spec: Spec, queues: list[str]) -> Run:
    now = time.time()
    # Milliseconds keep runs that start together in order.
    stamp = time.strftime("%y%m%d-%H%M%S", time.gmtime(now)) + f"-{int(now % 1 * 1000):03d}{uuid.uuid4().hex[:3]}"
    with staged(root / stamp) as temporary:
        temporary.mkdir()
        (temporary / "spec.toml").write_text(to_toml(spec), encoding="utf-8")
        add_attempt(Run(temporary), 1, queues, on_slurm=spec.slurm, device=spec.device)
    return Run(root / stamp)


def add_attempt(run: Run, number: int, queues: list[str], *, on_slurm: bool, device: str | None = None) -> None:
    """Add an attempt, or raise OSError if it exists, so that only one of two simultaneous resumes wins."""
    with staged(run.path / "attempts" / f"{number:04d}") as temporary:
        (temporary / "workers").mkdir(parents=True)
        (temporary / "ballast").write_bytes(os.urandom(BALLAST_BYTES))
        request = {
            "format": FORMAT,
            "time": time.time(),
            "cwd": str(working_folder()),
            "device": device,
            "queues": queues,
            "slurm": on_slurm,
            "environment": presence.environment_fingerprint(),
        }
        write_json(temporary / "request.json", request)


def all_runs(root: Path) -> list[Run]:
    """Return the runs in a folder, newest first."""
    return [Run(path) for path in sorted(root.glob("[0-9]*"), reverse=True) if path.is_dir()]


def list_runs(root: Path) -> list[Json]:
    summaries = []
    for run in all_runs(root):
        try:
            summaries.append(run.summary())
        except DAMAGE as error:
            head = {"run": run.id, "path": str(run.path), "status": "failed", "kind": None, "model": None}
            summaries.append(head | {"error": str(error)})
    return summaries


def find_run(name: str | Path, root: Path) -> Run:
    """Return the run with this id, unique prefix or folder; or the newest with this name, or of all for `last`."""
    runs = all_runs(root)
    matches = runs[:1] if name == "last" else [run for run in runs if name and run.id.startswith(str(name))]
    if len(matches) != 1:
        matches = list(islice((run for run in runs if run.name == name), 1)) or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{name} starts {len(matches)} runs, such as {matches[0].id} and {matches[1].id}. Type more.")
    if (user_path(name) / "spec.toml").is_file():
        return Run(user_path(name).resolve())
    raise InputError(f"There is no run {name} in {root}. `prunelab runs` lists them.")
