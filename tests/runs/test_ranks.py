"""Several workers as the ranks of one job, on gloo over loopback. Most tests share one pair of lingering workers."""

import asyncio
import ipaddress
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from safetensors.torch import load_file

import prunelab
from prunelab.runs import folder, inbox, presence
from prunelab.runs.launchers import Launch, current_launch
from prunelab.runs.seats import Seat
from tests import tiny
from tests.processes import PATIENCE, events, flags, kill_workers, until, with_rank_probes, worker_pids

TEXT = {"kind": "prune", "calibration": "builtin", "calibration_samples": 8, "window": 64, "batch_size": 2}
Q4_0 = {"quantise": "Q4_0", "out": "out.gguf"}
SEARCH = {"kind": "shrink", "test_size": 4, "proxy_size": 4, "iterations": 0, "window": 512, "calibration_samples": 4}
RECIPES = {
    "Q4_0": ("llama", Q4_0),
    "MoE in Q4_0": ("granitemoe", Q4_0),
    "Q8_0": ("llama", Q4_0 | {"quantise": "Q8_0"}),
    "streamed": ("llama", Q4_0 | {"stream": "always"}),
    "sparsegpt": ("llama", {"sparsity": 0.5, "out": "out"}),
    "channels": ("llama", {"sparsity": 0.5, "structure": "channels", "out": "out"}),
    "shrink": ("llama", SEARCH | {"size": 0.9, "use": "channels", "out": "out"}),
}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("ranks")
    tiny.language_model(num_hidden_layers=3).save(home / "llama")
    tiny.language_model("granitemoe", num_local_experts=6, num_experts_per_tok=2).save(home / "granitemoe")
    yield home
    kill_workers(home)


@pytest.fixture
def probes(home, monkeypatch):
    """Each test has the same environment, and so the same workers."""
    monkeypatch.setenv("PRUNELAB_RUNS", str(home / "runs"))
    monkeypatch.setenv("PRUNELAB_PRESETS", str(home / "presets"))
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", "")
    return with_rank_probes(home, monkeypatch)


def spec_of(home, name):
    family, recipe = RECIPES[name]
    return TEXT | {"model": str(home / family)} | recipe


def start(spec, device="cpu:0,cpu:1", **changes):
    return asyncio.run(prunelab.start(prunelab.load_spec(spec, device=device, **changes), linger=120))


def ended(run):
    until(lambda: run.status not in folder.ACTIVE)
    return run.document()


def finished(run):
    assert ended(run)["status"] == "done", run.document()
    return Path(run.spec.out)


def resumed(run, device=None):
    asyncio.run(prunelab.resume(run, device=device, linger=120))
    return finished(run)


def held(probes, spec, rank):
    """A run whose rank waits in its second block."""
    (probes / f"hold-{rank}").touch()
    run = start(spec)
    until(lambda: (probes / "holding").exists() or run.status not in folder.ACTIVE)
    assert run.status == "running", run.document()
    return run


def weights(path):
    if path.is_dir():
        return {name: tensor.float().numpy() for name, tensor in load_file(path / "model.safetensors").items()}
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def assert_as_alone(run, spec):
    """Sums in another order may round a weight the other way. GPTQ carries that on, so later blocks drift apart."""
    path = finished(run)
    alone = Path(f"alone{path.suffix}")
    reference = prunelab.open_run(prunelab.run(spec, out=alone, device="cpu", runs_dir="runs-alone")["path"])
    ours, theirs = weights(path), weights(alone)
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    for name, each in theirs.items():
        drifts = name.startswith(("blk.1.", "blk.2."))
        assert np.linalg.norm(ours[name] - each) <= (0.15 if drifts else 0.01) * np.linalg.norm(each), name
    our_errors, their_errors = ({e["block"]: e["error"] for e in events(each, "block")} for each in (run, reference))
    assert our_errors == pytest.approx(their_errors, rel=0.1)


def shares(probes, rank, kind):
    lines = [line.split() for line in (probes / f"shares-{rank}").read_text().splitlines()]
    return [sum(int(line[column]) for line in lines if line[0] == kind) for column in (1, 2)]


@pytest.fixture
def whole(home, probes):
    """The file of two ranks that nothing interrupts."""
    if not (path := home / "whole/out.gguf").exists():
        finished(start(spec_of(home, "Q4_0"), out=path))
    return path.read_bytes()


@slow
@pytest.mark.parametrize("name", RECIPES)
def test_two_ranks_divide_the_work_and_give_the_model_of_one(name, home, probes, brief_search):
    run = start(spec := spec_of(home, name))
    assert_as_alone(run, spec)
    for kind in ("batches",) if name in ("channels", "shrink") else ("batches", "solves"):
        (first, total), (second, _) = (shares(probes, rank, kind) for rank in range(2))
        assert (first + second, first > 0, second > 0) == (total, True, True), kind
    assert len(events(run, "started")) == 1
    assert run.provenance["streamed"] == (name == "streamed")


@slow
def test_three_ranks_with_two_batches(home, probes):
    spec = spec_of(home, "Q4_0") | {"calibration_samples": 4}
    assert_as_alone(start(spec, "cpu:0,cpu:1,cpu:2"), spec)
    assert (shares(probes, 2, "batches")[0], shares(probes, 2, "solves")[0] > 0) == (0, True)


@slow
def test_a_stop_is_no_failure_and_the_ranks_listen_on_loopback_alone(home, probes, whole):
    run = held(probes, spec_of(home, "Q4_0"), rank=1)
    pids = worker_pids(run)
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections()]
    assert {ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets} == {True}
    asyncio.run(prunelab.stop(run))
    (probes / "hold-1").unlink()
    assert (ended(run)["status"], run.attempt.error) == ("stopped", None)
    assert not any(psutil.Process(pid).net_connections() for pid in pids)
    assert resumed(run).read_bytes() == whole


@slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_without_memory_is_named_and_one_device_can_go_on(rank, home, probes):
    (probes / f"exhaust-{rank}").touch()
    run = start(spec := spec_of(home, "Q4_0"))
    error = ended(run)["error"]
    assert error.startswith(f"Rank {rank} (cpu:{rank} on {presence.host()}) failed. Out of memory.")
    assert f"prunelab resume {run.id}" in error
    resumed(run, "cpu")
    assert_as_alone(run, spec)


@slow
def test_the_first_waits_for_a_busy_device_and_gives_way_to_an_older_run(home, probes):
    older = start(spec_of(home, "Q4_0"), out="older.gguf")
    asyncio.run(prunelab.stop(older))
    ended(older)
    busy = start(spec_of(home, "sparsegpt") | {"distil_epochs": 1000, "out": "busy"}, "cpu:1")
    stopped, newer = (start(spec_of(home, "Q4_0"), out=f"{name}.gguf") for name in ("stopped", "newer"))
    waiting = f"Waiting for rank 1 (cpu:1 on {presence.host()})"
    until(lambda: waiting in [each["stage"] for each in events(stopped, "progress")])
    asyncio.run(prunelab.stop(stopped))
    assert ended(stopped)["status"] == "stopped"
    until(lambda: events(newer, "progress"))
    # The newer run now holds cpu:0, and cpu:1 will take the older one first.
    asyncio.run(prunelab.resume(older, linger=120))
    asyncio.run(prunelab.stop(busy))
    assert finished(older).exists()
    assert finished(newer).exists()
    assert len(events(newer, "started")) == 2


@slow
@pytest.mark.parametrize(("killed", "hangs"), [(1, False), (0, True)])
def test_a_killed_rank_is_named_and_resume_gives_the_same_file(killed, hangs, home, probes, whole):
    """A rank that is held for good stands for one in NCCL, which may never learn that its peer has gone."""
    run = held(probes, spec_of(home, "Q4_0"), rank=1)
    os.kill(worker_pids(run)[killed], signal.SIGKILL)
    error = ended(run)["error"]
    assert error.startswith(f"Rank {killed} (cpu:{killed} on {presence.host()}) has died")
    assert f"prunelab resume {run.id}" in error
    assert ("cannot leave its process group" in run.log_path.read_text()) == hangs
    (probes / "hold-1").unlink()
    assert resumed(run).read_bytes() == whole


def torchrun(*words):
    """In a network of its own where that is possible, since torchrun's own store listens on every interface."""
    if subprocess.run(["sh", "-c", "unshare -rn ip link set lo up"], check=False, capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    apart = ["unshare", "-rn", "sh", "-c", 'ip link set lo up; ip addr add 127.0.0.2/8 dev lo; exec "$@"', "-"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    line = [*apart, *launcher, "--master-port", 29500, "-m", "prunelab", *words]
    return subprocess.Popen(list(map(str, line)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@slow
def test_torchrun_makes_one_run_names_a_killed_rank_and_resumes(home, probes, whole, monkeypatch, tmp_path):
    monkeypatch.setenv("PRUNELAB_RUNS", str(root := tmp_path / "runs"))
    (probes / "hold-1").touch()
    with torchrun(*flags(spec_of(home, "Q4_0")), "--device", "cpu") as first:
        until(lambda: (probes / "holding").exists() or first.poll() is not None)
        (run,) = folder.all_runs(root)
        os.kill(worker_pids(run)[1], signal.SIGKILL)
        _, errors = first.communicate(timeout=PATIENCE)
    assert (first.returncode, run.status) == (1, "failed")
    assert errors.count(f"Error: Rank 1 (cpu on {presence.host()}) has died") == 1
    (probes / "hold-1").unlink()
    with torchrun("resume", run.id, "--json") as second:
        output, errors = second.communicate(timeout=PATIENCE)
    assert (second.returncode, json.loads(output)["status"]) == (0, "done"), errors
    assert (Path("out.gguf").read_bytes() == whole, (root / "inbox").exists()) == (True, False)


def queued(devices):
    spec = prunelab.load_spec("plateau-demo", device=devices)
    return folder.create_run(folder.runs_dir(), spec, inbox.queues_for(devices)).attempt


def test_only_devices_of_the_first_ones_kind_are_ranks():
    attempt = queued("cuda:1,cpu,cuda:0")
    seats = [Seat.at_queue(attempt, queue, lambda: None) for queue in attempt.request["queues"]]
    assert [(seat.index, seat.count, seat.left_out) for seat in seats] == [(n, 2, ["cpu:0"]) for n in (0, 2, 1)]


def test_a_rank_that_will_never_come_fails_the_run_and_the_first_cause_stays():
    attempt = queued("cpu:0,cpu:1")
    attempt.settle_sharing(lambda: True)
    seat = Seat.at_queue(attempt, queue := attempt.request["queues"][0], lambda: None)
    with presence.present(attempt.worker_file(queue)):
        seat.take(queue, "cpu")
        assert (seat.awaited(0), attempt.error) == ([1], None)
        (attempt.path / "placed").touch()
        seat.awaited(0)
        seat.fail("Connection reset by peer.")
    assert attempt.run.status == "failed"
    assert attempt.error.startswith(f"Rank 1 (cpu:1 on {presence.host()}) will not come")


def test_a_launched_process_takes_the_card_of_its_local_rank(monkeypatch):
    monkeypatch.setattr("prunelab.runs.launchers.usable_gpu_count", lambda: 2)
    launch = Launch("torchrun", "key", 3, 4, 1, is_restart=False)
    assert [launch.device(name) for name in ("auto", "cpu", "cuda:2,cuda:3")] == ["cuda:1", "cpu", "cuda:3"]
    with pytest.raises(prunelab.InputError, match="too few devices"):
        launch.device("cuda:0")


def test_inherited_variables_make_no_launch(monkeypatch):
    for name in ("TORCHELASTIC_RUN_ID", "SLURM_STEP_NUM_TASKS", "SLURM_TASK_PID", "SLURM_PROCID", "SLURM_LOCALID"):
        monkeypatch.setenv(name, "2")
    assert current_launch() is None
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))
    assert current_launch().launcher == "srun"


@slow
def test_two_ranks_make_several_presets_of_an_moe(home, probes):
    spec = spec_of(home, "MoE in Q4_0") | {"quantise": "Q3_K_M,Q5_K_M"}
    together, alone = ended(start(spec)), prunelab.run(spec, out="alone.gguf", device="cpu", runs_dir="runs-alone")
    for ours, theirs in zip(together["by_type"], alone["by_type"], strict=True):
        assert ours["step"]["types"] == theirs["step"]["types"]
        assert ours["general"]["kl"] == pytest.approx(theirs["general"]["kl"], rel=0.5)
