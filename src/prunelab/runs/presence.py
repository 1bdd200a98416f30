"""Whether a worker is alive: a file lock on its own host, a heartbeat from any other."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prunelab.files import staged

HEARTBEAT_SECONDS = 5.0
# Above the minute for which NFS may cache a file's attributes.
SILENCE_SECONDS = 90.0


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def is_locked(path: Path) -> bool:
    # A shared lock on a read-only descriptor: two watchers never mistake each other for a worker.
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextmanager
def present(path: Path) -> Iterator[None]:
    """Show this process as alive at `path`, until the block ends or the process dies."""
    with staged(path) as draft:
        file = draft.open("w", encoding="utf-8")
        file.write(f"{host()}\n{os.getpid()}\n")
        file.flush()
        with suppress(OSError):  # some cluster file systems have no locks; other hosts go by the heartbeat
            fcntl.flock(file, fcntl.LOCK_EX)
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
        its_host = path.read_text(encoding="utf-8").partition("\n")[0]
        if its_host == host():
            return is_locked(path)
        return bool(its_host) and time.time() - path.stat().st_mtime < SILENCE_SECONDS
    except FileNotFoundError:
        return False
