"""Whether a worker is alive, and which environment it has.

On its own host a worker is known by a file lock. From another host, or where locks fail, it is known by a heartbeat.
"""

import fcntl
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from prunelab.files import code_fingerprint, digest, staged

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 90.0  # NFS may cache a file's attributes for a minute.
# These tell one shell from the next and change no run. joblib sets the last one when it is imported.
IGNORED_VARIABLES = re.compile(
    r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|DISPLAY|STY|WINDOW(ID)?|(SSH|TMUX|TERM|XDG_SESSION|PYTEST)(_\w+)?|KMP_INIT_AT_FORK"
)
_UMASK = threading.Lock()


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def environment_fingerprint() -> str:
    """Hash what a worker would inherit from this process. The variables may hold tokens, so they are not stored."""
    variables = {name: value for name, value in os.environ.items() if not IGNORED_VARIABLES.fullmatch(name)}
    if "PYTHONPATH" in variables:  # A relative entry means another folder to each starter.
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
    with _UMASK:  # The umask can be read only by setting it.
        mask = os.umask(0o077)
        os.umask(mask)
    return digest(sys.executable, code_fingerprint(), mask, variables)


def _try_lock(file: IO[Any], kind: int) -> bool | None:
    """Return whether the lock was acquired, or None on a file system without locks, as some clusters have."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


@contextmanager
def present(path: Path) -> Iterator[bool]:
    """Show this process as alive at `path` until the block ends or it dies. Yield whether file locks work there."""
    with staged(path) as draft:
        file = draft.open("w", encoding="utf-8")
        print(host(), os.getpid(), sep="\n", file=file, flush=True)
        is_locked = _try_lock(file, fcntl.LOCK_EX)
    leaving = threading.Event()

    def beat() -> None:
        while not leaving.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield bool(is_locked)
    finally:
        leaving.set()
        with file:
            file.truncate(0)


def is_alive(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open(encoding="utf-8") as file:
        worker_host = file.readline().strip()
        # filelock has no shared lock on a read-only file, without which watchers would take each other for workers.
        is_free = _try_lock(file, fcntl.LOCK_SH) if worker_host == host() else None
        if is_free is not None:
            return not is_free
        return bool(worker_host) and time.time() - path.stat().st_mtime < SILENCE_SECONDS
    return False


def suspended_pid(path: Path) -> int | None:
    """Return the pid of the worker at `path`, if it is on this host and a signal or a debugger has suspended it."""
    import psutil

    with suppress(OSError, ValueError, psutil.Error):
        worker_host, pid = path.read_text(encoding="utf-8").split()
        suspended = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        if worker_host == host() and psutil.Process(int(pid)).status() in suspended:
            return int(pid)
    return None
