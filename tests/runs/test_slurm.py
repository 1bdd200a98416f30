"""Against a real two-node Slurm, in namespaces of its own."""

import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest

import prunelab
from tests import processes
from tests.processes import events, figures, flags, until

HAS_SLURM = os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged", "nsenter", "ip")))
pytestmark = pytest.mark.skipif(
    not HAS_SLURM and not os.environ.get("PRUNELAB_REQUIRE_SLURM"), reason="needs root, and Slurm's and munge's daemons"
)
# With process ids of their own, Slurm's daemons can signal nothing else on the machine, and all end together.
APART = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
SLURM = ["--slurm", "--slurm-gpus", 0, "--slurm-cpus", 1, "--slurm-width", 2]


@pytest.fixture
def on_login_node(monkeypatch):
    """The words that run a command inside the cluster's network."""
    with tempfile.TemporaryDirectory() as folder:  # a short path, for munge's socket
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


def slurm(prefix, *words):
    return subprocess.run([*prefix, *words], capture_output=True, text=True, check=False).stdout


def test_two_nodes_through_a_stop_and_a_pre_emption_give_the_cells_of_one_worker(on_login_node, study_spec, tmp_path):
    json_of, spec = partial(processes.json_of, prefix=on_login_node), study_spec | {"iterations": 100, "seeds": 4}
    refused = processes.command(*flags(spec), *SLURM, "--slurm-partition", "absent", prefix=on_login_node)
    assert (refused.returncode, "Slurm refused" in refused.stderr) == (2, True)

    run = prunelab.open_run(json_of(*flags(spec), *SLURM, "--detach")["path"])
    until(lambda: events(run, "search"))
    assert json_of("runs")[0]["status"] == "running"
    assert json_of("stop", run.id)["status"] == "stopped"

    assert json_of("resume", run.id, "--detach")["status"] in ("queued", "running")
    until(lambda: sum('"search"' in path.read_text() for path in run.path.glob("events/0002-*")) == 2)
    task = f"{run.attempt.slurm_job}_0"
    slurm(on_login_node, "scancel", "--signal=USR2", task)  # what Slurm sends before a time limit or pre-emption
    until(lambda: "Restarts=1" in slurm(on_login_node, "scontrol", "show", "job", task))
    slurm(on_login_node, "scontrol", "update", f"job={task}", "StartTime=now")

    assert figures(json_of("attach", run.id)) == figures(prunelab.run(spec, runs_dir=tmp_path / "alone"))
    assert {each["host"] for each in events(run, "started")} == {"n1", "n2"}
