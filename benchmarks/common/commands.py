"""The time, memory and disk of a whole command with its workers. It needs Linux."""

import hashlib
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


def workers_in(folder):
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if "prunelab.worker" in words and any(word.startswith(f"{folder}/") for word in words):
            yield process


def measured(words, model):
    with tempfile.TemporaryDirectory() as name:
        folder, start, workers, private, resident, disk = Path(name), time.time(), [], 0, 0, 0
        free = psutil.disk_usage(name).free
        line = [sys.executable, "-m", "prunelab", *words, "--model", model, "--runs-dir", f"{name}/runs", "--json"]
        with (folder / "result.json").open("w") as result:
            command = subprocess.Popen(line, cwd=folder, stdout=result, stderr=subprocess.DEVNULL)
        while command.poll() is None:
            workers = workers if time.time() - start > 10 else list(workers_in(folder))
            for worker in workers:
                with suppress(psutil.Error):
                    memory = worker.memory_info()
                    private, resident = max(private, memory.rss - memory.shared), max(resident, memory.rss)
            disk = max(disk, free - psutil.disk_usage(name).free)
            time.sleep(0.05)
        seconds, result = time.time() - start, json.loads((folder / "result.json").read_text())
        if result.get("status") != "done":
            sys.exit(f"The command failed: {result}")
        files = sorted([*folder.glob("*.gguf"), *folder.glob("out/*.safetensors")])
        checksum = hashlib.sha256("".join(map(_digest, files)).encode()).hexdigest()[:12]
        streamed = json.loads(Path(result["path"], "provenance.json").read_text()).get("streamed", False)
    print(
        f"{seconds:.0f} s; private {private / 1e9:.2f} GB, resident {resident / 1e9:.2f} GB, disk {disk / 1e9:.1f} GB; "
        f"{'streamed' if streamed else 'not streamed'}; file {checksum}; general text {result.get('general')}",
        flush=True,
    )
    return seconds, private


def _digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compare(words, model, *variants):
    times = []
    for flags in variants:
        print(f"{flags}: ", end="", flush=True)
        times.append(measured([*words, *flags.split()], model)[0])
    print("Time, as a share of the first's: " + ", ".join(f"{seconds / times[0]:.3f}" for seconds in times))
