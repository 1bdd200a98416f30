"""The process that executes runs on one device. It answers its inbox before it imports torch."""

import errno
import fcntl
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from prunelab.errors import InputError, RunError
from prunelab.files import write_json
from prunelab.runs import presence
from prunelab.runs.folder import Attempt
from prunelab.runs.inbox import Inbox

if TYPE_CHECKING:
    from prunelab.jobs.shelf import Shelf

IDLE_POLL_SECONDS = 0.05
LOCK_TRIES = 10


def execute(attempt: Attempt, name: str, device: str, shelf: "Shelf | None" = None) -> "Shelf | None":
    """Do this worker's share of a run, and record how it ended. Returns the shelf with the loaded model."""
    try:
        from prunelab.jobs.context import Context, Stopped
        from prunelab.jobs.dispatch import run_job
        from prunelab.jobs.shelf import Shelf

        shelf = shelf or Shelf()
        with suppress(Stopped):
            write_json(attempt.run.path / "result.json", run_job(Context(attempt, name, device, shelf)))
    except Exception as error:
        attempt.record_failure(explain(error, attempt), bad_input=isinstance(error, InputError))
        with suppress(OSError), attempt.run.log_path.open("a", encoding="utf-8") as log:
            log.write(without_tokens(traceback.format_exc()))
    return shelf


def explain(error: Exception, attempt: Attempt) -> str:
    """The cause of a failure, and what to do about it."""
    resume = f"`prunelab resume {attempt.run.id}`"
    if isinstance(error, InputError | RunError):
        message = str(error)
    elif os.strerror(errno.ENOSPC) in str(error) or os.strerror(errno.EDQUOT) in str(error):
        message = f"The disk is full. Free some space, then {resume}."
    elif isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
        message = f"Cannot use {error.filename}: {error.strerror}. Mend its permissions, then {resume}."
    else:
        message = f"{type(error).__name__}: {error}\nThe traceback is in {attempt.run.log_path}; {resume} tries again."
    return without_tokens(message)


def without_tokens(text: str) -> str:
    return re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+", "[token]", text)


@contextmanager
def attending(attempt: Attempt, name: str) -> Iterator[None]:
    """Be this run's worker: alive in its folder, printing to its log, and importing from where it was started."""
    for quiet in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
        os.environ.setdefault(quiet, "1")
    with presence.present(attempt.worker_file(name)), attempt.run.log_path.open("a", encoding="utf-8") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
        print(time.strftime("%Y-%m-%d %H:%M:%S"), f"worker {name}, attempt {int(attempt.path.name)}", flush=True)
        sys.path.append(attempt.request["cwd"])  # for features given as module:function
        try:
            yield
        finally:
            sys.path.remove(attempt.request["cwd"])
            _forget_modules_in(Path(attempt.request["cwd"]))


def _forget_modules_in(folder: Path) -> None:
    """A lingering worker must see the user's next edit of their feature."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder / name.partition(".")[0])):
            del sys.modules[name]


def is_wanted(attempt: Attempt) -> bool:
    return attempt.path.is_dir() and not attempt.stop_requested and not (attempt.run.path / "result.json").exists()


def serve_on_slurm(path: Path, index: int) -> None:
    attempt = Attempt(path)
    name = f"slurm-{index}-{os.environ.get('SLURM_RESTART_COUNT', 0)}@{presence.host()}"
    if is_wanted(attempt):
        with attending(attempt, name):
            execute(attempt, name, "cpu" if attempt.run.spec.device == "cpu" else "auto")


class Worker:
    def __init__(self, inbox: Inbox, linger: float) -> None:
        self.inbox, self.linger = inbox, linger
        self.shelf: Shelf | None = None
        self.attempt: Attempt | None = None
        self.terminated = False

    def terminate(self, *_: object) -> None:
        self.terminated = True
        if self.attempt:
            self.attempt.request_stop()

    def serve(self) -> None:
        # A ticket posted while we were leaving saw our lock, and so started no other worker: look once more.
        while self.inbox.tickets() and not self.terminated:
            with self.inbox.lock_path.open("a") as lock:
                if not _acquire(lock.fileno()):
                    return
                self._empty_inbox()

    def _empty_inbox(self) -> None:
        idle_since = time.monotonic()
        while not self.terminated and self.inbox.path.is_dir():
            if tickets := self.inbox.tickets():
                self._take(*tickets[0])
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since >= self.linger:
                return
            else:
                time.sleep(IDLE_POLL_SECONDS)

    def _take(self, ticket: Path, attempt: Attempt) -> None:
        name = self.inbox.queue
        try:
            if is_wanted(attempt) and name in attempt.awaited_queues():
                self.attempt = attempt
                with attending(attempt, name):
                    self.shelf = execute(attempt, name, self.inbox.device, self.shelf)
        except OSError as error:
            with suppress(OSError):
                attempt.record_failure(explain(error, attempt))
        finally:
            self.attempt = None
            ticket.unlink(missing_ok=True)


def _acquire(descriptor: int) -> bool:
    for _ in range(LOCK_TRIES):  # a watcher's look holds the lock for an instant
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        else:
            return True
    return False


if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    worker = Worker(Inbox(Path(sys.argv[1])), float(sys.argv[2]))
    signal.signal(signal.SIGTERM, worker.terminate)
    worker.serve()
