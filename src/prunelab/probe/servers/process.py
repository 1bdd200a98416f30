"""Running a GGUF model in a llama-server that only this process can use, and that does not outlive it."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import torch

from prunelab.cores import allotted_cores
from prunelab.errors import InputError, RunError, shortened
from prunelab.files import scratch_dir, user_path
from prunelab.probe.servers.client import Client, StopCheck
from prunelab.specs.probing import KEY_VARIABLE, ServerSettings

HOST = "127.0.0.1"
FOLDER_VARIABLE = "PRUNELAB_LLAMA_CPP"
STARTS_TO_TRY = 3
GGUF_MAGIC = b"GGUF"
SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
ERROR_LINE = re.compile(r"(?i)error|failed|assert")
# The shell becomes the server, and leaves behind a watcher on its input. That pipe closes however this process ends,
# and the watcher then kills its own process group, which holds the two of them and nothing else.
WATCHED = 'exec 3<&0; (trap "" HUP INT TERM; read -r _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'
# These are variables, since a release that lacks one ignores it, but would refuse the flag.
OPTIONS = {
    "LLAMA_ARG_UI": "0",
    "LLAMA_ARG_WEBUI": "0",
    "LLAMA_ARG_ENDPOINT_SLOTS": "0",
    "LLAMA_ARG_CACHE_RAM": "0",  # Each passage stays in one slot, so no second cache is needed.
    "LLAMA_ARG_SWA_FULL": "1",  # Otherwise a sliding window's cache could not go back to the end of the passage.
    "LLAMA_ARG_CTX_CHECKPOINTS": "4",
    "LLAMA_OFFLINE": "1",
}


def gguf_parts(name: str) -> list[Path]:
    """Return all the files of a GGUF model in order, given any one of them."""
    path = user_path(name).absolute()
    parts = [path]
    if (split := SPLIT_NAME.fullmatch(path.name)) and int(split[2]):
        stem, count, suffix = split.groups()
        parts = [path.with_name(f"{stem}-{number + 1:05}-of-{count}{suffix}") for number in range(int(count))]
    for part in parts:
        try:
            with part.open("rb") as file:
                start = file.read(len(GGUF_MAGIC))
        except OSError as error:
            remedy = f"All {len(parts)} parts must be in one folder." if len(parts) > 1 else "Check the path."
            raise InputError(f"Cannot read {part}: {error.strerror}. {remedy}") from error
        if start != GGUF_MAGIC:
            raise InputError(
                f"{part} is not a GGUF file. It may be a web page or a Git LFS pointer: download or convert it again."
            )
    return parts


def find_program(name: str) -> str:
    folder = os.environ.get(FOLDER_VARIABLE)
    if program := shutil.which(name, path=user_path(folder) if folder else None):
        return str(Path(program).absolute())
    where = f"in {folder}, which {FOLDER_VARIABLE} names" if folder else "on PATH"
    raise InputError(
        f"A GGUF file is run by llama.cpp, and there is no {name} {where}. Install it, with "
        "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, "
        f"or set {FOLDER_VARIABLE} to the folder that holds it."
    )


def server_version() -> str:
    """Return llama-server's release and compiler, without the lines about this machine's devices."""
    try:
        output = subprocess.run([find_program("llama-server"), "--version"], capture_output=True, text=True).stderr
    except OSError as error:
        raise InputError(f"Cannot run llama-server: {error.strerror}. Install llama.cpp again.") from error
    return " ".join(re.findall(r"(?m)^(?:version:|built with) .*", output))


def launch_notes(device: torch.device) -> list[str]:
    notes = []
    if ignored := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        notes.append(f"llama-server ignores {', '.join(ignored)} here. To set it up yourself, give its URL instead.")
    if device.type != "cpu":
        line = [find_program("llama-server"), "--list-devices"]
        listed = subprocess.run(line, env=environment_for(device), capture_output=True, text=True, check=False).stdout
        if not re.search(r"(?m)^\s+(?!BLAS|CPU)\w+: ", listed):
            notes.append(f"This build of llama.cpp cannot use {device}, so the GGUF file runs on the CPU.")
    return notes


@contextmanager
def llama_server(
    model: Path,
    settings: ServerSettings,
    device: torch.device,
    context: int,
    log: Path | None,
    check_stop: StopCheck,
    variables: Mapping[str, str] | None = None,
) -> Iterator[Client]:
    """Start a server with `context` tokens in each of its slots, and provide a client for it."""
    flags = {"--model": model, "--parallel": settings.concurrency, "--ctx-size": settings.concurrency * context}
    arguments = [str(word) for flag in (flags | device_flags(device)).items() for word in flag]
    with ExitStack() as stack:
        output = log or Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch_dir()))) / "llama-server.log"
        output.parent.mkdir(parents=True, exist_ok=True)
        for tries_left in reversed(range(STARTS_TO_TRY)):
            server = _Server(
                [find_program("llama-server"), *arguments], {**environment_for(device), **(variables or {})}, output
            )
            stack.callback(server.end)
            if server.wait_until_ready(settings.timeout, check_stop):
                break
            server.end()
            if not (tries_left and server.is_worth_another_start()):
                raise InputError(
                    f"llama.cpp could not load {model.name}: {server.cause()}. The file may be damaged, too large for "
                    f"the memory, or newer than this llama.cpp.{f' Its log is {log}.' if log else ''}"
                )
        with Client(server.origin, server.key, settings, check_stop, server.check_alive) as client:
            yield client


class _Server:
    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        with socket.socket() as free:
            free.bind((HOST, 0))
            port = free.getsockname()[1]
        self.origin = f"http://{HOST}:{port}"
        self.key = secrets.token_hex(24)
        self.alias = secrets.token_hex(8)
        with log.open("ab") as file:
            self.log, self.log_start = log, file.tell()
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", WATCHED, "sh", *command, "--host", HOST, "--port", str(port)],
                # Other users can read a command line, but not an environment.
                env=environment | OPTIONS | {"LLAMA_API_KEY": self.key, "LLAMA_ARG_ALIAS": self.alias},
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def wait_until_ready(self, timeout: float, check_stop: StopCheck) -> bool:
        """Return False if the server ends first. Its alias shows that no other server has taken the port."""
        deadline = time.monotonic() + timeout
        with httpx.Client(headers={"Authorization": f"Bearer {self.key}"}, timeout=1, trust_env=False) as http:
            while self.process.poll() is None:
                with suppress(httpx.HTTPError):
                    if self.alias in http.get(f"{self.origin}/v1/models").raise_for_status().text:
                        return True
                if time.monotonic() > deadline:
                    raise RunError(f"llama.cpp did not load the file within {timeout:g} s. Raise --timeout.")
                check_stop()
                time.sleep(0.03)
        return False

    def check_alive(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2)  # Its sockets close just before it ends.
            raise RunError(f"llama-server ended in mid-run: {self.cause()}. If memory ran out, lower --concurrency.")

    def log_lines(self) -> list[str]:
        with self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - 100_000))
            output = file.read().decode(errors="replace")
        return [" ".join(re.sub(r"^[\d.]+ [A-Z] ", "", line).split()) for line in output.splitlines()]

    def is_worth_another_start(self) -> bool:
        """Return whether another program took the port first, or the reason for the failure is missing.

        llama.cpp logs from a thread and exits without waiting for it, so a busy machine can lose the last lines.
        """
        lines = self.log_lines()
        lost_its_reason = self.process.returncode > 0 and not any(map(ERROR_LINE.search, lines))
        return lost_its_reason or any("couldn't bind" in line for line in lines)

    def cause(self) -> str:
        """Return the log's first errors and how the server ended. Later errors only repeat that it failed."""
        lines = self.log_lines()
        errors = list(dict.fromkeys(filter(ERROR_LINE.search, lines)))
        code = self.process.returncode
        ending = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
        return "; ".join([*map(shortened, errors[:2] or lines[-1:]), ending])

    def end(self) -> None:
        assert self.process.stdin
        if not self.process.stdin.closed:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has only just ended.
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.stdin.close()
            self.process.wait()


def device_flags(device: torch.device) -> dict[str, object]:
    threads = min(allotted_cores(), torch.get_num_threads())  # torch's count is this worker's share.
    return {"--threads": threads} | ({"--device": "none", "--n-gpu-layers": 0} if device.type == "cpu" else {})


def environment_for(device: torch.device) -> dict[str, str]:
    """Return the environment without keys and llama.cpp's variables, which could open the server or change answers."""
    keys = (KEY_VARIABLE, "OPENAI_API_KEY")
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_") and name not in keys}
    if device.type == "cuda":
        index = device.index or 0
        visible = kept.get("CUDA_VISIBLE_DEVICES")
        kept["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index].strip() if visible else str(index)
    return kept
