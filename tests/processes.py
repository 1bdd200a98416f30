"""Real commands and real workers."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from prunelab.runs import presence
from prunelab.runs.events import EventReader
from prunelab.runs.folder import add_attempt
from prunelab.worker import execute

PATIENCE = 180
VARYING = ("run", "path", "out", "latency_ms", "latency_is_noisy", "export")
needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode != 0,
    reason="needs a mount namespace for a tiny or read-only disk",
)


def command(*words, prefix=(), **options):
    line = [*prefix, sys.executable, "-m", "prunelab", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE, check=False, **options)


def json_of(*words, **options):
    done = command(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def flags(spec):
    pairs = [(key, ",".join(map(str, value)) if isinstance(value, list) else value) for key, value in spec.items()]
    return [
        spec["kind"],
        *(word for key, value in pairs if key != "kind" for word in (f"--{key.replace('_', '-')}", value)),
    ]


def on_a_small_disk(script, spec):
    Path("disk").mkdir()
    run = " ".join([sys.executable, "-m", "prunelab", *map(str, flags(spec))])
    lines = "mount -t tmpfs -o size=8m tmpfs disk || exit; export PRUNELAB_RUNS=$PWD/disk/runs; "
    lines += script.format(run=run, python=sys.executable)
    return subprocess.run(
        ["unshare", "-rm", "bash", "-c", lines], capture_output=True, text=True, timeout=180, check=False
    )


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)
    return result


def events(run, kind=None):
    return [each for each in EventReader(run.path / "events").read() if kind in (None, each["event"])]


def resume_here(run):
    """In this process, where a test's patches hold."""
    add_attempt(run, int(run.attempt.path.name) + 1, ["here"], on_slurm=False)
    with presence.present(run.attempt.worker_file("here")):
        execute(run.attempt, "here", "cpu")
    return run.document()


def worker_pids(run):
    texts = [path.read_text().split() for path in sorted((run.attempt.path / "workers").glob("[!.]*"))]
    return [int(text[1]) for text in texts if text]


def kill_workers(folder):
    """Those of the runs folders under `folder`, and no others."""
    if any(folder.glob("*/inbox")):
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if "prunelab.worker" in words and any(word.startswith(f"{folder}/") for word in words):
                with suppress(psutil.Error):
                    process.kill()


def figures(value):
    """A result without what differs between equal runs."""
    if isinstance(value, dict):
        return {key: figures(each) for key, each in value.items() if key not in VARYING}
    return [figures(each) for each in value] if isinstance(value, list) else value


def with_rank_probes(folder, monkeypatch):
    """Have the processes that start from now on load rank_probes.py, which keeps its files in the returned folder."""
    (probes := folder / "probes").mkdir(exist_ok=True)
    for path in [*probes.glob("*-[0-9]"), *probes.glob("holding")]:
        path.unlink()
    shutil.copy(Path(__file__).parent / "runs/rank_probes.py", probes / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(probes), prepend=os.pathsep)
    return probes
