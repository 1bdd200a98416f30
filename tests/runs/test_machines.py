"""Machines unlike this one: without file locks, with a share of the cores, and with GPUs that NVML misreports."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import filelock
import joblib
import psutil
import pytest

import prunelab
from prunelab import worker
from prunelab.cores import allotted_cores
from prunelab.runs import folder, gpus, inbox, presence
from prunelab.runs.presence import environment_fingerprint
from tests.processes import until


def break_locks(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


def serve_here(run, monkeypatch):
    """The device that each of the run's workers would ask torch for."""
    devices = []

    def execute(attempt, name, device, cache, seat):
        devices.append(device)

    monkeypatch.setattr(worker, "execute", execute)
    monkeypatch.setattr(os, "dup2", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for queue in run.attempt.awaited_queues():
        box = inbox.Inbox(run.path.parent / "inbox" / queue)
        box.post(run.attempt)
        worker.Worker(box, 0, run.attempt.environment).serve(lambda: None)
    return devices


def queued(device):
    spec = prunelab.load_spec("plateau-demo", device=device)
    return folder.create_run(folder.runs_dir(), spec, inbox.queues_for(device))


def test_a_worker_that_can_be_looked_up_needs_neither_locks_nor_a_heartbeat(monkeypatch):
    break_locks(monkeypatch, errno.ENOLCK)
    with presence.present(path := Path("worker")):
        os.utime(path, (0, 0))
        assert presence.is_alive(path)
        *lines, identity = path.read_text().splitlines()
        Path("reused-pid").write_text("\n".join([*lines, str(int(identity) + 1)]))
        assert not presence.is_alive(Path("reused-pid"))
    assert not presence.is_alive(path)


def test_a_killed_worker_is_dead_at_once_even_if_nothing_reaps_it():
    script = (
        "import pathlib; from prunelab.runs import presence\nwith presence.present(pathlib.Path('worker')): input()"
    )
    path = Path("worker")
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as process:
        until(lambda: presence.is_alive(path))
        process.send_signal(signal.SIGSTOP)
        assert until(lambda: presence.suspended_pid(path), patience=10) == process.pid
        assert presence.is_alive(path)
        process.kill()
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        assert not presence.is_alive(path)
    assert not presence.is_alive(path)


@pytest.mark.parametrize("rest", ["", "{host}/pid:[1]/0\n7\n"], ids=["release 0.2", "another container"])
def test_a_worker_on_this_host_that_cannot_be_looked_up_is_alive_while_its_heart_beats(rest):
    (path := Path("worker")).write_text(("{host}\n99999999\n" + rest).format(host=presence.host()))
    assert (presence.is_alive(path), presence.suspended_pid(path)) == (True, None)
    os.utime(path, (0, 0))
    assert not presence.is_alive(path)


def test_locks_that_fail_are_named(monkeypatch):
    break_locks(monkeypatch, errno.ENOLCK)
    run = queued("cpu")
    assert serve_here(run, monkeypatch) == []
    assert (run.status, "cannot lock files" in run.attempt.error) == ("failed", True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*flock")
def test_without_locks_workers_still_take_turns_and_a_dead_one_keeps_none(monkeypatch):
    class Waited(Exception):
        pass

    def sleep(_):
        raise Waited

    break_locks(monkeypatch, errno.ENOSYS)
    run = queued("cpu")
    lock_path = run.path.parent / "inbox" / run.attempt.request["queues"][0] / "worker.lock"
    with monkeypatch.context() as patch, filelock.SoftFileLock(lock_path), pytest.raises(Waited):
        patch.setattr(worker, "time", types.SimpleNamespace(sleep=sleep))
        serve_here(run, patch)
    dying = "import filelock, os, sys; (lock := filelock.SoftFileLock(sys.argv[1])).acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", dying, lock_path], check=True)
    assert serve_here(run, monkeypatch) == ["cpu"]
    assert not lock_path.exists()


def test_cpu_workers_share_the_allotted_cores(monkeypatch):
    threads = []
    monkeypatch.setattr(inbox.Inbox, "start_worker", lambda *given: threads.append(given[-1]["OMP_NUM_THREADS"]))
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    monkeypatch.delenv("OMP_NUM_THREADS")
    inbox.wake_workers(queued("cpu,cpu").attempt)
    assert threads == ["3", "3"]


def test_a_variable_set_while_a_run_is_placed_does_not_estrange_its_worker(monkeypatch):
    environments = []
    monkeypatch.setattr(inbox.Inbox, "start_worker", lambda _, environment, *__: environments.append(environment))
    attempt = queued("cpu").attempt
    monkeypatch.setenv("SET_BY_A_LIBRARY", "1")
    inbox.wake_workers(attempt)
    assert environments == [attempt.environment]


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_the_allotment_stays_within_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert allotted_cores() == 1


@pytest.mark.slow
def test_a_worker_is_spawned_apart_and_can_be_seen_at_once(runs, tmp_path):
    Path("sitecustomize.py").write_text("import os\nos.fork = None\n")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    box = inbox.Inbox(runs / "inbox/cpu-0@here")
    box.path.mkdir(parents=True)
    with filelock.FileLock(box.path / "worker.lock"):  # so that the worker waits
        box.post((run := queued("cpu")).attempt)
        request = run.attempt.request | {"queues": [box.queue]}
        folder.write_json(run.attempt.path / "request.json", request)
        box.start_worker(environment_fingerprint(), 0, variables)
        (path,) = run.attempt.workers_of(box.queue)
        process = psutil.Process(int(path.suffix[1:]))
        assert (process.ppid() == os.getpid(), os.getsid(process.pid) == os.getsid(0)) == (False, False)
        process.kill()
    Path("sitecustomize.py").write_text("import os\nos._exit(1)\n")
    with pytest.raises(prunelab.InputError, match=r"did not start.*worker\.log"):
        box.start_worker(environment_fingerprint(), 0, variables)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(build, listed, driver, counting):
        monkeypatch.setattr(gpus, "_torch_build", lambda: build)
        monkeypatch.setattr(gpus, "visible_gpus", lambda: listed)
        monkeypatch.setattr(gpus, "_driver_cuda_major", lambda: driver)
        monkeypatch.setattr(gpus, "DRIVER_FILES", [tmp_path])
        monkeypatch.setattr(gpus, "COUNTING", counting)
        monkeypatch.setattr(sys, "platform", "linux")

    gpus._counted_by_torch.cache_clear()
    yield pretend
    gpus._counted_by_torch.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("facts", "first", "every"),
    [
        pytest.param(({"cuda": "13.0"}, ["2", "5"], 13, "1 / 0"), "cuda", ["cuda:0", "cuda:1"], id="NVIDIA"),
        pytest.param(({"hip": "7.1"}, [], 0, "print(2)"), "cuda", ["cuda:0", "cuda:1"], id="ROCm"),
        pytest.param(({"cuda": "13.0"}, ["0", "1"], 12, "print(0)"), "cpu", ["auto"], id="old driver"),
        pytest.param(({"cuda": None}, ["0", "1"], 13, "1 / 0"), "cpu", ["auto"], id="torch for the CPU"),
    ],
)
def test_auto_waits_in_the_queue_of_the_device_that_torch_will_pick(machine, monkeypatch, facts, first, every):
    machine(*facts)
    assert inbox.queues_for("auto") == inbox.queues_for(first) == inbox.queues_for("all")[:1]
    assert [serve_here(queued(each), monkeypatch) for each in ("auto", "all", "cuda")] == [["auto"], every, ["cuda:0"]]


@pytest.mark.slow
def test_a_torch_that_cannot_count_its_cards_is_not_taken_for_one_without(machine):
    machine({"hip": "7.1"}, [], 0, "raise OSError('no libamdhip64')")
    with pytest.raises(prunelab.InputError, match=r"no libamdhip64.*--device cpu"):
        inbox.queues_for("all")


def test_on_a_mac_auto_and_mps_are_one_queue(machine, monkeypatch):
    machine({"cuda": None}, [], 0, "")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert inbox.queues_for("auto") == inbox.queues_for("mps")


def test_the_build_is_read_without_importing_torch():
    import torch

    assert (gpus._torch_build()["cuda"], gpus._torch_build()["hip"]) == (torch.version.cuda, torch.version.hip)
