"""How quickly the bench answers, measured on a pseudo-terminal as a user's terminal would see it.

python benchmarks/app/screen.py
"""

import fcntl
import json
import math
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
from prunelab_tui.form import Form, SavedBench, save_state

STYLES = re.compile(rb"\x1b\[[0-9;]*m")
EVENTS, ROUNDS = 100_000, 75
LEFT, RIGHT = "\x1b[D", "\x1b[C"
# Each with what it is for, and the text that shows its effect.
KEYS = [
    *[("the slider", LEFT, "─ 0.89"), ("the slider", RIGHT, "─ 0.9 ")] * 2,
    ("another panel", "2", "┏━ 2 Features"),
    ("a list", "j", r"\[ \] V1d"),
    ("a choice", " ", r"\[x\] V1d"),
    ("a choice", " ", r"\[ \] V1d"),
    ("a list", "k", r"\[x\] V1a"),
    ("another tab", "l", "sorted by age"),
    ("another tab", "b", "┏━ 1 Model"),
    ("another panel", "3", "┏━ 3 Share"),
]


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
    figures = {"median": statistics.median(seconds), "worst": max(seconds)}
    if len(seconds) >= 100:
        figures["99 of 100 within"] = sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]
    print(f"{what}, {len(seconds)} times:", ", ".join(f"{name} {1000 * each:.0f} ms" for name, each in figures.items()))


def launch(runs):
    times = []
    for _ in range(5):
        with bench(runs) as terminal:
            times.append(terminal.seconds_until("Run a paper's study"))
    report("launch to the first screen", times)


def keys_while_streaming(runs):
    with bench(runs) as terminal:
        terminal.seconds_until("Run a paper's study")
        terminal.seconds_until("share that is removed", "bo/seeds\r\r600\r\x1b\x1b3")
        terminal.seconds_until("step of the search", "r")
        times, pauses = {}, random.Random(0)
        for kind, key, effect in KEYS * ROUNDS:
            times.setdefault(kind, []).append(terminal.seconds_until(effect, key))
            terminal.drain(pauses.uniform(0.05, 0.3))
        assert all_runs(runs)[0].status == "running"
        for kind, own in times.items():
            report(f"  {kind}", own)
        report("a key while a run streams", [each for own in times.values() for each in own])


def tweaks(runs):
    with bench(runs) as terminal:
        terminal.seconds_until("Run a paper's study")
        terminal.seconds_until("study done", "b3r")
        times = []
        for value in (89, 88, 87):
            terminal.seconds_until(f" 0.{value}", LEFT)
            times.append(terminal.seconds_until(rf"80% removed +(8\d% removed +)*?{value}% removed", "r"))
            terminal.seconds_until("study done")
        report("a tweak to its first figure", times)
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
    events.append({"event": "note", "text": "the last event"})
    (run.path / "events").mkdir()
    lines = (json.dumps(event | {"time": float(n)}) + "\n" for n, event in enumerate(events))
    (run.path / "events/0001-worker.jsonl").write_text("".join(lines))
    times = []
    for _ in range(3):
        save_state(runs, SavedBench(**Form().saved_state(), tab="start", offered=str(run.attempt.path)))
        with bench(runs) as terminal:
            terminal.seconds_until("Run a paper's study")
            terminal.drain(2)
            terminal.seconds_until(run.id, "l")
            times.append(terminal.seconds_until("the last event", "\r"))
    report(f"attach to {EVENTS:,} events", times)


for part in (launch, keys_while_streaming, tweaks, attach):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        part(Path(folder).resolve())
