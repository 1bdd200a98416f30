"""Whose environment a run has, and what is said when its worker cannot serve it."""

import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest

import prunelab
from prunelab.worker import forget_user_modules
from tests.processes import command, events, flags, json_of, until, worker_pids

pytestmark = pytest.mark.slow

LONG = {"iterations": 5000, "features": "A5"}


def detached(spec, **options):
    return prunelab.open_run(json_of(*flags(spec), "--detach", **options)["path"])


def test_a_run_behind_a_live_worker_has_its_starters_umask_and_pythonpath(study_spec, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/my_shapes.py").write_text("import numpy as np\nwave = lambda u: np.sin(9 * u)\n")
    quick = study_spec | {"seeds": 1, "features": "V1a"}
    first = detached(study_spec | LONG, umask=0o022)
    second = detached(quick | {"features": "my_shapes:wave"}, umask=0o077, env=os.environ | {"PYTHONPATH": "library"})
    third = detached(quick, umask=0o022)
    assert [each.status for each in (first, second, third)] == ["running", "queued", "queued"]
    json_of("stop", first.id)
    until(lambda: third.status == "done")
    assert [(each.path / "result.json").stat().st_mode & 0o777 for each in (second, third)] == [0o600, 0o644]
    assert events(second)[-1]["time"] < events(third)[0]["time"]


def test_a_frozen_worker_and_a_run_behind_a_killed_one_say_what_to_do(study_spec):
    first, second = detached(study_spec | LONG), detached(study_spec | {"seeds": 1, "features": "V1a"})
    (pid,) = until(lambda: worker_pids(first))
    os.kill(pid, signal.SIGSTOP)
    done = command("stop", first.id)
    assert (done.returncode, "frozen" in done.stderr, f"kill -CONT {pid}" in done.stderr) == (1, True, True)
    os.kill(pid, signal.SIGKILL)
    until(lambda: second.status == "interrupted", patience=10)
    assert "its worker died; resume it" in command("runs").stdout
    elsewhere = command("attach", second.id, env=os.environ | {"PYTHONPATH": "/other"})
    assert (elsewhere.returncode, f"prunelab resume {second.id}" in elsewhere.stderr) == (130, True)
    assert json_of("attach", second.id)["status"] == "done"


def test_a_deleted_working_folder(study_spec, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    first = detached(study_spec | LONG, cwd=folder)
    second = detached(study_spec | {"seeds": 1, "features": "V1a"}, cwd=folder)
    until(lambda: events(first, "search"))
    line = f"rmdir {folder}; {sys.executable} -m prunelab run plateau-demo"
    done = subprocess.run(["bash", "-c", line], cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, "working folder has been deleted" in done.stderr) == (2, True), done.stderr
    json_of("stop", first.id)
    assert json_of("attach", second.id)["status"] == "done"


def test_only_the_users_modules_are_forgotten(monkeypatch, tmp_path):
    files = {
        "shapes": "shapes.py",
        "mine.helper": "mine/helper.py",
        "on_pythonpath": "library/on_pythonpath.py",
        "prunelab.checked_out": "prunelab/src/prunelab/checked_out.py",
        "fast": "fast-env/lib/fast/__init__.py",
    }
    for name, file in files.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=str(tmp_path / file)))
    forget_user_modules(tmp_path, ["V1a", "on_pythonpath:wave", "numpy:sin"])
    forget_user_modules(Path(prunelab.__file__).parents[1], [])
    assert [name for name in [*files, "numpy", "prunelab.worker"] if name in sys.modules] == [
        "prunelab.checked_out",
        "fast",
        "numpy",
        "prunelab.worker",
    ]
