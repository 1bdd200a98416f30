"""The process that executes runs on one device. It answers its inbox before it imports torch."""

import errno
import gc
import os
import shutil
import signal
import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunelab.cores import allotted_cores
from prunelab.errors import InputError, RunError, without_tokens
from prunelab.files import scratch_in, write_json
from prunelab.runs import presence
from prunelab.runs.folder import Attempt, Stopped
from prunelab.runs.inbox import Inbox
from prunelab.runs.launchers import slurm_launch
from prunelab.runs.seats import Seat

if TYPE_CHECKING:
    from prunelab.tasks.cache import WorkerCache

IDLE_POLL_SECONDS = 0.05
TURN_POLL_SECONDS = 0.2


def execute(
    attempt: Attempt, name: str, device: str, cache: "WorkerCache | None" = None, seat: Seat | None = None
) -> "WorkerCache | None":
    """Do this worker's share of a run, and record how it ended. Return the cache with the loaded model."""
    team = None
    try:
        if seat:
            seat.take(name, device)
        from prunelab.jobs.context import Context
        from prunelab.jobs.dispatch import run_job
        from prunelab.jobs.team import Team, takes_ranks
        from prunelab.tasks.cache import WorkerCache

        cache = cache or WorkerCache()
        if seat:
            attempt.settle_sharing(lambda: takes_ranks(attempt.run.spec, attempt.run.pinned))
        if seat and attempt.has_ranks:
            if seat.index >= seat.count:
                return cache
            team = Team(seat)
        for scratch in attempt.run.path.glob("attempts/*/scratch"):
            if scratch.parent != attempt.path:  # A killed worker left it behind.
                shutil.rmtree(scratch, ignore_errors=True)
        with suppress(Stopped), scratch_in(attempt.path / "scratch" / name):
            if result := run_job(Context(attempt, name, device, cache, team)):
                write_json(attempt.run.result_path, result.model_dump())
                attempt.run.kept_result.unlink(missing_ok=True)
                shutil.rmtree(attempt.run.path / "checkpoints", ignore_errors=True)  # A search keeps some until now.
    except Exception as error:
        if team:
            team.seat.fail(_explain_rank(error, team.seat), bad_input=isinstance(error, InputError))
        else:
            attempt.record_failure(explain(error, attempt), bad_input=isinstance(error, InputError))
        with suppress(OSError), attempt.run.log_path.open("a", encoding="utf-8") as log:
            log.write(without_tokens(traceback.format_exc()))
    finally:
        if team:
            team.close()
    if team and cache and attempt.failure:  # The next run gets the device as after a failed cell.
        cache.clear()
    return cache


def _explain_rank(error: Exception, seat: Seat) -> str:
    from prunelab.jobs.cells import memory_message

    message = memory_message(error) or explain(error, seat.attempt)
    if isinstance(error, InputError) and seat.index == 0:  # A lone worker would have refused the same.
        return message
    resume = f"`prunelab resume {seat.attempt.run.id}`"
    advice = "" if resume in message else f"\n{resume} goes on from the last checkpoint."
    return f"Rank {seat.describe(seat.index)} failed. {message}{advice}"


def explain(error: Exception, attempt: Attempt) -> str:
    """Return the cause of a failure, and what to do about it."""
    resume = f"`prunelab resume {attempt.run.id}`"
    if isinstance(error, InputError | RunError):
        message = str(error)
    elif os.strerror(errno.ENOSPC) in str(error) or os.strerror(errno.EDQUOT) in str(error):
        message = f"The disk is full. Free some space, then {resume}."
    elif isinstance(error, FileNotFoundError) and not attempt.started_in.is_dir():
        message = f"The run was started in {attempt.started_in}, which has been deleted. From another folder, {resume}."
    elif isinstance(error, OSError) and error.errno == errno.ENOLCK:
        message = "The file system cannot lock files. Start its lock service, or give another --runs-dir."
    elif isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
        message = f"Cannot use {error.filename}: {error.strerror}. Mend its permissions, then {resume}."
    else:
        message = f"{type(error).__name__}: {error}\nThe traceback is in {attempt.run.log_path}; {resume} tries again."
    return without_tokens(message)


@contextmanager
def working_on(attempt: Attempt, name: str) -> Iterator[None]:
    """Be this run's worker: alive in its folder, printing to its log, and importing from where it was started."""
    for quiet in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
        os.environ.setdefault(quiet, "1")
    with presence.present(attempt.worker_file(name)), attempt.run.log_path.open("a", encoding="utf-8") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
        print(time.strftime("%Y-%m-%d %H:%M:%S"), f"worker {name}, attempt {int(attempt.path.name)}", flush=True)
        started_in = attempt.started_in
        if not started_in.is_dir():
            print(f"{started_in} has been deleted, so the run works in its own folder.", flush=True)
        os.chdir(started_in if started_in.is_dir() else attempt.run.path)
        sys.path.append(str(started_in))  # A feature may be given as module:function.
        try:
            yield
        finally:
            sys.path.remove(str(started_in))
            forget_user_modules(started_in, getattr(attempt.run.spec, "features", []))


def forget_user_modules(folder: Path, features: list[str]) -> None:
    """Unload the user's features and their local imports, so that a lingering worker sees the next edit."""
    named = {feature.partition(":")[0].partition(".")[0] for feature in features if ":" in feature}
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or top in ("prunelab", "__main__"):
            continue
        parts = name.split(".")
        is_local = Path(file) in (folder.joinpath(*parts).with_suffix(".py"), folder.joinpath(*parts, "__init__.py"))
        if (is_local or top in named) and not any(map(Path(file).is_relative_to, installed)):
            del sys.modules[name]


def is_wanted(attempt: Attempt) -> bool:
    return (
        attempt.path.is_dir()
        and attempt == attempt.run.attempt
        and not attempt.stop_requested
        and not attempt.run.result_path.exists()
    )


@dataclass
class ArrayTask:
    """What each Slurm task runs: a worker that takes the run's next free cell, or one of the job's ranks."""

    caches: Sequence[str] = ()  # where the login node put all that the run needs from the hub
    as_ranks: bool = False  # The tasks are then those of one job, and not of an array.

    def __call__(self, path: str, index: int) -> None:
        attempt, restart = Attempt(Path(path)), int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if not is_wanted(attempt):
            return
        device, seat = "cpu" if attempt.run.spec.device == "cpu" else "auto", None
        if self.as_ranks:
            launch = slurm_launch()
            index, seat = launch.index, Seat(attempt, launch.index, launch.count, restart=restart)
            device = launch.device(device if attempt.run.spec.slurm_gpus else "cpu")
        name = f"slurm-{index}-{restart}@{presence.host()}"
        os.environ.setdefault("OMP_NUM_THREADS", str(allotted_cores()))
        if self.caches and all(Path(cache).exists() for cache in self.caches):
            os.environ.setdefault("HF_HUB_OFFLINE", "1")  # Behind a firewall, asking the hub may hang.
        with working_on(attempt, name):
            execute(attempt, name, device, seat=seat)

    def checkpoint(self, path: str, index: int) -> Any:
        """Requeue the task, on pre-emption or near the time limit. The work so far is already in the run folder."""
        from submitit.helpers import DelayedSubmission

        # Submitit now runs `scontrol requeue`, upon which Slurm sends SIGTERM to all of the job. If scontrol died of
        # that, its error would surface in the interrupted cell and fail it. A child inherits an ignored signal.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return DelayedSubmission(self, path, index)


@dataclass
class Worker:
    """A process that takes the runs of its own environment. Those of several take turns, oldest run first."""

    inbox: Inbox
    linger: float
    environment: str
    cache: "WorkerCache | None" = None
    attempt: Attempt | None = None
    terminated: bool = False
    leave: Callable[[], None] = lambda: None  # `serve` sets it to what must be done before the process ends.

    def terminate(self, *_: object) -> None:
        self.terminated = True
        if self.attempt:
            self.attempt.request_stop()

    def serve(self, on_present: Callable[[], object]) -> None:
        path = self.inbox.path / "workers" / f"{self.environment}.{os.getpid()}"
        variables, folder = dict(os.environ), Path.cwd()

        def hand_over() -> bool:
            """Let a fresh process wait for the next turn, so that this one's model leaves the device."""
            if has_work := self._has_work():
                self.inbox.start_worker(self.environment, self.linger, variables, folder if folder.is_dir() else None)
            return has_work

        def leave() -> None:
            handed_over = hand_over()
            path.unlink(missing_ok=True)
            if not handed_over:  # Whoever posted a ticket meanwhile saw this worker, and so started no other.
                hand_over()

        self.leave = leave
        with presence.present(path):
            on_present()
            self._take_turn()
            leave()

    def _waiting(self) -> list[Attempt]:
        """Return the attempts that a live worker will take, and remove the tickets that are taken or unwanted."""
        waiting, queue = [], self.inbox.queue
        for attempt in self.inbox.posted():
            with suppress(OSError, InputError):  # The run may just have been removed.
                has_failed = attempt.has_ranks and attempt.failure  # A late worker may still finish shared cells.
                if not is_wanted(attempt) or has_failed or queue not in attempt.awaited_queues():
                    self.inbox.withdraw(attempt)
                elif attempt.accepts(self.environment) or attempt.workers_of(queue):
                    waiting.append(attempt)
        return waiting

    def _has_work(self) -> bool:
        return not self.terminated and any(attempt.accepts(self.environment) for attempt in self._waiting())

    def _take_turn(self) -> None:
        """Wait until a run of this environment is next and the device is free, then work through the inbox."""
        import filelock

        lock = filelock.FileLock(self.inbox.path / "worker.lock", blocking=False)
        while self._has_work():
            waiting = self._waiting()
            if waiting and waiting[0].accepts(self.environment):
                with self._failing(waiting[0]), suppress(filelock.Timeout), lock:
                    return self._work_through_inbox()
            time.sleep(TURN_POLL_SECONDS)

    def _work_through_inbox(self) -> None:
        """Take runs until none has come for `linger` seconds, or another environment's run is next."""
        idle_since = time.monotonic()
        while not self.terminated and self.inbox.path.is_dir():
            waiting = self._waiting()
            if waiting and waiting[0].accepts(self.environment):
                self._take(waiting[0])
                idle_since = time.monotonic()
            elif waiting or time.monotonic() - idle_since >= self.linger:
                return
            else:
                time.sleep(IDLE_POLL_SECONDS)

    def _take(self, attempt: Attempt) -> None:
        name, self.attempt = self.inbox.queue, attempt
        with self._failing(attempt), working_on(attempt, name):
            seat = Seat.at_queue(attempt, name, self.leave)
            self.cache = execute(attempt, name, self.inbox.device_for(attempt), self.cache, seat)
        self.attempt = None
        if attempt.worker_file(name).exists():  # A rank that has given way to an older run keeps its ticket.
            self.inbox.withdraw(attempt)

    @contextmanager
    def _failing(self, attempt: Attempt) -> Iterator[None]:
        """Fail the attempt if the block cannot use the runs folder, and live on for the other runs."""
        try:
            yield
        except (OSError, InputError) as error:
            with suppress(OSError):
                attempt.record_failure(explain(error, attempt))
            self.inbox.withdraw(attempt)


def main(inbox: str, linger: str, environment: str, pipe: str) -> None:
    def tell_starter() -> None:
        with suppress(BrokenPipeError), os.fdopen(int(pipe), "w") as starter:
            starter.write(".")

    worker = Worker(Inbox(Path(inbox)), float(linger), environment)
    signal.signal(signal.SIGTERM, worker.terminate)
    gc.set_threshold(100_000)  # At the usual one, a tenth of torch's import goes into collecting.
    worker.serve(tell_starter)
    sys.stdout.flush()
    os._exit(0)  # Taking the libraries down takes seconds, in which the next worker would find the device full.


if __name__ == "__main__":
    main(*sys.argv[1:])
