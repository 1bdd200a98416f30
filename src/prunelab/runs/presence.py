"""Whether a worker is alive: a file lock on its own host; a heartbeat from any other, or where locks fail."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from prunelab.files import staged

HEARTBEAT_SECONDS = 5.0
# Above the minute for which NFS may cache a file's attributes.
SILENCE_SECONDS = 90.0


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def try_lock(file: IO[Any], kind: int) -> bool | None:
    """Whether it was had. None on a file system without locks, as some clusters have."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextmanager
def turn_at(path: Path) -> Iterator[Callable[[], bool]]:
    """Gives a function that tries to take the turn. One process of a host has it, until the block or process ends."""
    with path.open("a") as file, ExitStack() as held:

        def take() -> bool:
            if (had := try_lock(file, fcntl.LOCK_EX)) is not None:
                return had
            import filelock

            with suppress(filelock.Timeout):
                held.enter_context(filelock.SoftFileLock(path.with_suffix(".pid"), blocking=False))
                return True
            return False

        yield take


@contextmanager
def present(path: Path) -> Iterator[None]:
    """Show this process as alive at `path`, until the block ends or the process dies."""
    with staged(path) as draft:
        file = draft.open("w", encoding="utf-8")
        file.write(f"{host()}\n{os.getpid()}\n")
        file.flush()
        try_lock(file, fcntl.LOCK_EX)
    leaving = threading.Event()

    def beat() -> None:
        while not leaving.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        leaving.set()
        with file:
            file.truncate(0)


def frozen_process(path: Path) -> int | None:
    """The id of the live worker at `path`, if it is on this host and a signal or a debugger has suspended it."""
    import psutil

    with suppress(OSError, ValueError, psutil.Error):
        its_host, pid = path.read_text(encoding="utf-8").split()
        if its_host == host() and psutil.Process(int(pid)).status() in (
            psutil.STATUS_STOPPED,
            psutil.STATUS_TRACING_STOP,
        ):
            return int(pid)
    return None


def is_alive(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            its_host = file.readline().strip()
            # A shared lock on a read-only descriptor: two watchers never mistake each other for a worker.
            if its_host == host() and (is_free := try_lock(file, fcntl.LOCK_SH)) is not None:
                return not is_free
        return bool(its_host) and time.time() - path.stat().st_mtime < SILENCE_SECONDS
    except FileNotFoundError:
        return False
