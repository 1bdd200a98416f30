"""Against a real two-node Slurm, in namespaces of its own."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest

import prunelab
from prunelab import engine
from prunelab.results.machine import Prepared
from tests import processes
from tests.processes import events, figures, flags, until

HAS_SLURM = os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged", "nsenter", "ip")))
pytestmark = pytest.mark.skipif(
    not HAS_SLURM and not os.environ.get("PRUNELAB_REQUIRE_SLURM"), reason="needs root, and Slurm's and munge's daemons"
)
# With process ids of their own, Slurm's daemons can signal nothing else on the machine, and all end together.
APART = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
SLURM = ["--slurm", "--slurm-gpus", 0, "--slurm-cpus", 1, "--slurm-width", 2]
BRAKE = """
import os, sys, time

def brake(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]).startswith("search") and os.path.exists({held!r}):
        time.sleep(2)

sys.addaudithook(brake)
"""


@pytest.fixture(scope="module")
def on_login_node():
    """The words that run a command inside the cluster's network."""
    # A short path, for munge's socket.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        daemons = subprocess.Popen([*APART, "bash", Path(__file__).with_name("cluster.sh"), folder])
        prefix = ["nsenter", "-t", str(daemons.pid), "-n"]
        try:
            until(Path(folder, "munge.sock").exists, 30)
            until(lambda: slurm(prefix, "sinfo", "-h", "-t", "idle", "-o", "%D").strip() == "2", 60)
            yield prefix
            slurm(prefix, "scancel", "--name", "prunelab")
        finally:
            daemons.kill()
            daemons.wait()


@pytest.fixture
def held(tmp_path, monkeypatch):
    """While this file exists, each step of a worker's search is slow, so that the work cannot end before the test."""
    (folder := tmp_path / "brake").mkdir()
    (held := folder / "held").touch()
    (folder / "sitecustomize.py").write_text(BRAKE.format(held=str(held)))
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return held


def slurm(prefix, *words):
    return subprocess.run([*prefix, *words], capture_output=True, text=True, check=False).stdout


def workers_that_searched(run, attempt):
    return sum('"search"' in path.read_text() for path in run.path.glob(f"events/{attempt}-*"))


@pytest.mark.slow
def test_two_nodes_through_a_stop_and_a_pre_emption_give_the_cells_of_one_worker(
    on_login_node, held, study_spec, tmp_path
):
    json_of, spec = partial(processes.json_of, prefix=on_login_node), study_spec | {"iterations": 50}
    run = prunelab.open_run(json_of(*flags(spec), *SLURM, "--detach")["path"])
    assert "GiB of memory, an estimate" in events(run, "note")[0]["text"]
    assert re.search(r"MinMemoryNode=\d+G", slurm(on_login_node, "scontrol", "show", "job", run.attempt.slurm_job))
    until(lambda: events(run, "search"))
    assert json_of("runs")[0]["status"] == "running"
    assert json_of("stop", run.id)["status"] == "stopped"

    assert json_of("resume", run.id, "--detach")["status"] in ("queued", "running")
    until(lambda: workers_that_searched(run, attempt="0002") == 2)
    task = f"{run.attempt.slurm_job}_0"
    slurm(on_login_node, "scancel", "--signal=USR2", task)  # what Slurm sends before a time limit or pre-emption
    until(lambda: "Restarts=1" in slurm(on_login_node, "scontrol", "show", "job", task))
    slurm(on_login_node, "scontrol", "update", f"job={task}", "StartTime=now")
    until(lambda: workers_that_searched(run, attempt="0002") == 3)
    held.unlink()

    assert figures(json_of("attach", run.id)) == figures(prunelab.run(spec, runs_dir=tmp_path / "alone"))
    assert {each["host"] for each in events(run, "started")} == {"n1", "n2"}


@pytest.mark.slow
async def test_memory_that_no_node_has(on_login_node, monkeypatch, tmp_path):
    for name in ("sbatch", "squeue", "scancel"):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {" ".join(on_login_node)} {shutil.which(name)} "$@"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(engine, "prepare", lambda *_: Prepared(memory=5 << 30))
    spec = partial(prunelab.load_spec, "plateau-demo", slurm=True, slurm_gpus=0, slurm_cpus=1)

    run = await prunelab.start(spec(slurm_partition="no-memory"))
    (note,) = events(run, "note")
    assert (run.status, "no node for the estimated 5 GiB" in note["text"]) == ("queued", True)
    assert "--slurm-memory" in note["text"]
    await prunelab.stop(run)
    with pytest.raises(prunelab.InputError, match=r"(?s)Slurm refused.*the 100 GiB of --slurm-memory"):
        await prunelab.start(spec(slurm_memory=100))
    with pytest.raises(prunelab.InputError, match=r"(?s)Slurm refused.*partition.*Check the --slurm-\* options"):
        await prunelab.start(spec(slurm_partition="absent"))


@pytest.mark.slow
def test_two_nodes_are_ranks_through_a_pre_emption_and_under_srun(on_login_node, prune_spec, monkeypatch, tmp_path):
    probes = processes.with_rank_probes(tmp_path, monkeypatch)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    json_of, words = partial(processes.json_of, prefix=on_login_node), flags(prune_spec | {"batch_size": 1})
    (probes / "hold-0").touch()
    run = prunelab.open_run(json_of(*words, "--out", "submitted", *SLURM, "--detach")["path"])
    until((probes / "holding").exists)
    job = run.attempt.slurm_job
    assert "NumTasks=2" in slurm(on_login_node, "scontrol", "show", "job", job)
    slurm(on_login_node, "scancel", "--signal=USR2", job)
    until(lambda: "Restarts=1" in slurm(on_login_node, "scontrol", "show", "job", job))
    (probes / "hold-0").unlink()
    slurm(on_login_node, "scontrol", "update", f"job={job}", "StartTime=now")
    assert json_of("attach", run.id)["status"] == "done"
    assert run.attempt.error is None
    assert {json.loads(path.read_text())["host"] for path in run.attempt.path.glob("ranks/1/rank-*")} == {"n1", "n2"}

    (probes / "shares-1").unlink()
    processes.json_of(*words, "--out", "in-place", prefix=[*on_login_node, "srun", "--nodes=2", "--ntasks=2"])
    assert Path("in-place/model.safetensors").read_bytes() == Path("submitted/model.safetensors").read_bytes()
    assert ((probes / "shares-1").exists(), len(json_of("runs"))) == (True, 2)
