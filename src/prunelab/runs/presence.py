"""Whether a worker is alive, and which environment it has.

A worker keeps a file that names its process. Whoever can look that process up does so. All others, such as those on
another host, go by the heartbeat with which the worker touches the file.
"""

import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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


def _process_table() -> str:
    """Name the processes that this one can look up. A container has its own, and a host may hide other users'."""
    namespace = Path("/proc/self/ns/pid").resolve().name  # This is just "pid" on a system without namespaces.
    return f"{host()}/{namespace}/{os.getuid()}"


@contextmanager
def present(path: Path) -> Iterator[None]:
    """Show this process as alive at `path` until the block ends or it dies."""
    import psutil

    # The hash covers the pid and the start time. Unlike `create_time`, it stays the same when the clock is set.
    identity = hash(psutil.Process())
    with staged(path) as temporary:
        temporary.write_text(f"{host()}\n{os.getpid()}\n{_process_table()}\n{identity}\n", encoding="utf-8")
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
        with suppress(FileNotFoundError):  # The run may have been removed.
            os.truncate(path, 0)


def is_alive(path: Path) -> bool:
    with suppress(FileNotFoundError):
        lines = path.read_text(encoding="utf-8").splitlines()
        if _process_table() in lines:
            return _process_status(lines) not in ("dead", "zombie")
        return bool(lines) and time.time() - path.stat().st_mtime < SILENCE_SECONDS
    return False


def suspended_pid(path: Path) -> int | None:
    """Return the pid of the worker at `path`, if it can be looked up and a signal or a debugger has suspended it."""
    with suppress(OSError):
        lines = path.read_text(encoding="utf-8").splitlines()
        if _process_table() in lines and _process_status(lines) in ("stopped", "tracing-stop"):
            return int(lines[1])
    return None


def _process_status(lines: list[str]) -> str:
    """Return psutil's status of the process that a worker's file names. It is dead if another one has its pid."""
    import psutil

    _, pid, _, identity = lines
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid))
        if hash(process) == int(identity):
            return process.status()
    return psutil.STATUS_DEAD
