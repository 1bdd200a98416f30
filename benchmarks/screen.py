"""How quickly the bench answers, measured on a pseudo-terminal as a user's terminal would see it.

python benchmarks/screen.py
"""

import fcntl
import json
import os
import pty
import random
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

import prunelab
from prunelab.runs.folder import all_runs, create_run

STYLES = re.compile(rb"\x1b\[[0-9;]*m")
EVENTS = 100_000


class Terminal:
    def __init__(self, runs):
        self.ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 200, 0, 0))
        line, streams = [sys.executable, "-m", "prunelab"], dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        environment = os.environ | {"PRUNELAB_RUNS": str(runs), "TERM": "xterm-256color"}
        self.process = subprocess.Popen(line, env=environment, start_new_session=True, **streams)

    def seconds_until(self, pattern, keys=""):
        self.drain(0)
        start, seen = time.perf_counter(), b""
        os.write(self.ours, keys.encode())
        while not re.search(pattern, STYLES.sub(b"", seen).decode(errors="replace")):
            if not select.select([self.ours], [], [], 120)[0]:
                raise TimeoutError(f"{pattern!r} never showed")
            seen = seen[-20_000:] + os.read(self.ours, 1 << 16)
        return time.perf_counter() - start

    def drain(self, seconds):
        end = time.perf_counter() + seconds
        while select.select([self.ours], [], [], max(0, end - time.perf_counter()))[0]:
            os.read(self.ours, 1 << 16)


@contextmanager
def bench(runs):
    terminal = Terminal(runs)
    try:
        yield terminal
    finally:
        terminal.process.kill()
        for process in psutil.process_iter(["cmdline"]):  # the worker would linger
            if any(word.startswith(f"{runs}/inbox") for word in process.info["cmdline"] or []):
                process.kill()


def report(what, seconds):
    print(f"{what}: median {1000 * statistics.median(seconds):.0f} ms, worst {1000 * max(seconds):.0f} ms", flush=True)


def launch(runs):
    times = []
    for _ in range(5):
        with bench(runs) as terminal:
            times.append(terminal.seconds_until("keeps 26 of 256"))
    report("launch to a whole bench", times)


def in_use(runs):
    with bench(runs) as terminal:
        terminal.seconds_until("3 Sparsity")
        terminal.seconds_until("A5  S=0.7", "3r")
        keys, pauses = [], random.Random(0)
        for value, key in [("0.89", "\x1b[D"), ("0.9 ", "\x1b[C")] * 10:
            keys.append(terminal.seconds_until(f"─ {value}", key))
            terminal.drain(pauses.uniform(0.05, 0.5))
        assert all_runs(runs)[0].status == "running"
        report("a key while a run streams", keys)
        terminal.seconds_until("study done")
        tweaks = []
        for value in ("0.89", "0.88", "0.87"):
            terminal.seconds_until(f"─ {value}", "\x1b[D")
            tweaks.append(terminal.seconds_until(rf"S=0.8 +(S=0\.8\d +)*?S={value}", "r"))
            terminal.seconds_until("study done")
        report("a tweak to its first figure", tweaks)
        terminal.drain(2)
        (process := psutil.Process(terminal.process.pid)).cpu_percent()
        terminal.drain(10)
        has_torch = any("libtorch" in each.path for each in process.memory_maps())
        print(f"idle: {process.cpu_percent():.1f}% of a core; torch loaded: {has_torch}")


def attach(runs):
    run = create_run(runs, prunelab.load_spec("plateau-demo"), [])
    events = [
        {"event": "search", "label": f"cell {n // 100}", "step": n % 100 // 2, "best": n / EVENTS, "plateau": 0.1}
        if n % 2
        else {"event": "progress", "stage": f"cell {n // 100}", "done": n % 100, "total": 100}
        for n in range(EVENTS)
    ]
    (run.path / "events").mkdir()
    lines = (json.dumps(event | {"time": float(n)}) + "\n" for n, event in enumerate(events))
    (run.path / "events/0001-worker.jsonl").write_text("".join(lines))
    times = []
    for _ in range(3):
        with bench(runs) as terminal:
            terminal.seconds_until("3 Sparsity")
            terminal.drain(2)
            terminal.seconds_until(run.id, "l")
            times.append(terminal.seconds_until(f"cell {EVENTS // 100 - 1}", "\r"))
    report(f"attach to {EVENTS:,} events", times)


for part in (launch, in_use, attach):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        part(Path(folder).resolve())
