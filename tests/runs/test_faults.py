"""What happens on shared machines, with real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import prunelab
from prunelab.checkpoints import Checkpoints
from prunelab.jobs.doctor import logout_kills_work
from prunelab.probe.suites.questions import QuestionRunner
from prunelab.runs import presence
from tests import tiny
from tests.processes import (
    command,
    events,
    figures,
    flags,
    json_of,
    needs_namespaces,
    on_a_small_disk,
    resume_here,
    until,
    worker_pids,
)
from tests.runs import kills

LONG = {"iterations": 40, "features": "A5,Noise"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in kills.KINDS if kind != "ranks"])  # test_ranks.py kills those.
def test_sigkill_then_resume_equals_an_uninterrupted_run(kind, vit, tmp_path):
    tiny.language_model(num_hidden_layers=8).save(tmp_path / "llama")
    spec = kills.spec_for(kind, vit, str(tmp_path / "llama"))
    count = 2 if kind == "prune" else 1  # each starts another worker, which takes most of the time
    assert kills.kill_and_resume(spec, kills.uninterrupted(spec, tmp_path / "clean"), tmp_path, 1, count) >= 1


def test_a_stopped_probe_resumes_at_its_batch(probe_spec, monkeypatch):
    real, asked = QuestionRunner.ask, []

    def ask_then_stop(self, items, examples):
        records = real(self, items, examples)
        asked.append(items[0].question.id)
        if len(asked) == 3:
            prunelab.open_run().attempt.request_stop()
        return records

    monkeypatch.setattr(QuestionRunner, "ask", ask_then_stop)
    assert prunelab.run(probe_spec, batch_size=6)["status"] == "stopped"
    assert (resume_here(prunelab.open_run())["status"], len(asked)) == ("done", 4)


def started_in_a_shell(spec, runs):
    line = [sys.executable, "-m", "prunelab", *map(str, flags(spec)), "--json"]
    shell = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    run = prunelab.open_run(until(lambda: next(runs.glob("[0-9]*"), None)))
    until(lambda: events(run, "search"))
    return shell, run


@pytest.mark.slow
def test_ctrl_c_stops_sigterm_stops_and_a_closed_terminal_does_not(study_spec, runs):
    shell, run = started_in_a_shell(study_spec | LONG | {"iterations": 80}, runs)
    os.killpg(shell.pid, signal.SIGINT)
    assert (json.load(shell.stdout)["status"], shell.wait()) == ("stopped", 130)
    json_of("resume", "last", "--detach")
    os.kill(until(lambda: worker_pids(run))[0], signal.SIGTERM)
    until(lambda: run.status == "stopped")
    shell = subprocess.Popen(
        [sys.executable, "-m", "prunelab", "resume", "last"],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )
    until(lambda: run.status == "running")
    os.killpg(shell.pid, signal.SIGHUP)
    assert (shell.wait(), json_of("attach", "last")["status"]) == (-signal.SIGHUP, "done")


@pytest.mark.slow
async def test_a_torn_event_and_two_resumes_at_once(study_spec):
    run = await prunelab.start(prunelab.load_spec(study_spec | LONG))
    until(lambda: events(run, "search"))
    await prunelab.stop(run)
    assert (await prunelab.wait(run))["status"] == "stopped"
    with next((run.path / "events").iterdir()).open("a") as file:
        file.write('{"event": "cell", "ti')
    line = [sys.executable, "-m", "prunelab", "resume", run.id, "--json"]
    shells = [subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(2)]
    results = [json.loads(shell.communicate()[0]) for shell in shells]
    assert (results[0] == results[1], results[0]["status"], len(events(run, "started"))) == (True, "done", 2)


@pytest.mark.slow
async def test_two_workers_give_the_cells_of_one_also_when_one_dies(study_spec, tmp_path):
    spec = study_spec | LONG | {"seeds": 4}
    run = await prunelab.start(prunelab.load_spec(spec, device="cpu:0,cpu:1"))
    until(lambda: sum('"search"' in path.read_text() for path in (run.path / "events").glob("*")) == 2)
    os.kill(worker_pids(run)[0], signal.SIGKILL)
    assert figures(await prunelab.wait(run)) == figures(prunelab.run(spec, runs_dir=tmp_path / "alone"))


@pytest.mark.slow
def test_two_cpu_workers_serve_a_run_from_a_fresh_shell(study_spec, monkeypatch):
    monkeypatch.delenv("KMP_INIT_AT_FORK", raising=False)  # joblib set it in this process, and no user's shell has it
    line = [sys.executable, "-m", "prunelab", *map(str, flags(study_spec | {"device": "cpu:0,cpu:1"})), "--json"]
    assert json.loads(subprocess.run(line, capture_output=True, check=False).stdout)["status"] == "done"


@pytest.mark.slow
@pytest.mark.parametrize("role", ["model", "calibration text"])
async def test_resuming_with_changed_inputs_is_refused_by_name(prune_spec, role):
    tiny.language_model().save(Path("model"))
    Path("text.txt").write_text("Rain falls on a hillside. " * 100)
    prunelab.run(prune_spec, model="model", calibration="text.txt")
    (run := prunelab.open_run()).path.joinpath("result.json").unlink()
    tiny.language_model(seed=role == "model").save(Path("model"))
    Path("text.txt").write_text("Snow falls on a hillside. " * 100)
    done = command("resume", run.id)
    assert (done.returncode, f"The {role} (" in done.stderr, "has changed" in done.stderr) == (2, True, True)


@pytest.mark.slow
@needs_namespaces
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(study_spec, tmp_path):
    script = (
        "{run} --detach >/dev/null; until grep -qs '\"search\"' disk/runs/*/events/*; do sleep .02; done; "
        "head -c 9M /dev/zero > disk/filler; {python} -m prunelab attach last; echo exit $? >&2; rm disk/filler; "
        "{python} -m prunelab resume last --json"
    )
    done = on_a_small_disk(script, study_spec | LONG)
    assert ("The disk is full" in done.stderr, "exit 1" in done.stderr) == (True, True), done.stderr
    assert figures(json.loads(done.stdout)) == figures(prunelab.run(study_spec | LONG))


@pytest.mark.parametrize(("free", "flag"), [(100_000, "--runs-dir"), (200_000, "--out")])
def test_a_lack_of_disk_is_met_before_any_work(free, flag, prune_spec, monkeypatch):
    from prunelab.jobs import recipes

    monkeypatch.setattr(recipes, "free_disk", lambda path: free)  # the checkpoints take 147 kB, and the export 225
    with pytest.raises(prunelab.InputError, match=f"give another {flag}"):
        prunelab.run(prune_spec, out="small")
    assert not (prunelab.open_run().path / "cells").exists()


@pytest.mark.slow
@needs_namespaces
def test_a_read_only_folder_is_named(study_spec):
    done = on_a_small_disk("mount -o remount,ro disk; {run}", study_spec)
    assert (done.returncode, "Read-only file system" in done.stderr, "--runs-dir" in done.stderr) == (2, True, True)


def test_a_checkpoint_is_as_readable_to_colleagues_as_any_other_file(tmp_path):
    folder = tmp_path / "checkpoints"
    Checkpoints(folder).save_tensors("cuts-0000", {"kept": torch.arange(2)})
    (folder / "plain").touch()
    assert (folder / "cuts-0000.safetensors").stat().st_mode == (folder / "plain").stat().st_mode


def test_a_worker_on_another_host_is_known_by_its_heartbeat(tmp_path):
    (path := tmp_path / "worker").write_text(f"elsewhere\n{os.getpid()}\n")
    assert presence.is_alive(path)
    os.utime(path, (0, 0))
    assert not presence.is_alive(path)


def test_doctor_reads_whether_logout_kills(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "user")
    (tmp_path / "etc/systemd/logind.conf.d").mkdir(parents=True)
    (tmp_path / "etc/systemd/logind.conf").write_text("[Login]\n#KillUserProcesses=yes\n")
    assert not logout_kills_work(tmp_path)
    (tmp_path / "etc/systemd/logind.conf.d/site.conf").write_text("[Login]\nKillUserProcesses=yes\n")
    assert logout_kills_work(tmp_path)
