"""Temporary files live in the run's folder, and `rm` and `clean` free what no run needs."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import prunelab
from prunelab.cli.app import app
from prunelab.files import cache_dir, scratch_dir
from prunelab.runs import folder, presence
from prunelab.runs.storage import clean, record_use, remove_run


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path / "cache"))


def stored(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * size)
    return path


def a_run(root, *uses, is_done=True):
    run = folder.create_run(root, prunelab.load_spec({"kind": "study", "model": "digits-vit", "data": "digits"}), [])
    for path in uses:
        record_use(run, path)
    if is_done:
        run.result_path.write_text("{}")
    return run


def test_rm_frees_what_only_that_run_used_in_any_runs_folder(runs, tmp_path):
    own, common = (stored(runs / "cells" / name, 10_000) for name in ("own.json", "common.json"))
    own_model, common_model = (stored(cache_dir() / "models" / name / "w", 100_000).parent for name in "ab")
    first, second = a_run(runs, own, common, own_model, common_model), a_run(runs, common)
    elsewhere = a_run(tmp_path / "other runs", common_model)
    in_folder = sum(path.stat().st_size for path in first.path.rglob("*") if path.is_file())
    assert remove_run(first) == in_folder + 110_000
    assert [each.exists() for each in (first.path, own, own_model, common, common_model)] == [0, 0, 0, 1, 1]
    remove_run(second), remove_run(elsewhere)
    assert not common.exists()
    assert not common_model.exists()


def test_a_real_runs_cached_cells_go_with_the_last_run_that_used_them(runs, probe_spec):
    first, second = (prunelab.open_run(prunelab.run(probe_spec, limit=2)["path"]) for _ in range(2))
    cached = set((runs / "cells").iterdir())
    remove_run(first)
    assert cached == set((runs / "cells").iterdir()) != set()
    remove_run(second)
    assert not list((runs / "cells").iterdir())


def test_clean_keeps_what_a_resume_or_a_live_worker_needs_and_a_dry_run_deletes_nothing(runs):
    spent, awaited = stored(runs / "cells" / "spent.json", 100), stored(runs / "cells" / "awaited.json", 1)
    orphan, fitted = (stored(cache_dir() / "models" / name / "w", 20).parent for name in ("orphan", "fitted"))
    done, killed, live = a_run(runs, spent), a_run(runs, awaited, fitted, is_done=False), a_run(runs, is_done=False)
    junk = [stored(done.path / "checkpoints" / "a", 3), stored(killed.attempt.path / "scratch/cpu" / "dense.onnx", 4)]
    kept = [awaited, fitted, stored(killed.path / "checkpoints" / "a", 1), stored(live.attempt.path / "scratch/b", 1)]
    with presence.present(live.attempt.worker_file("cpu")):
        said = json.loads(CliRunner().invoke(app, ["clean", "--dry-run", "--json"]).stdout)
        assert said["freed"] == {"cached_cells": 100, "fine_tuned_models": 20, "temporary_files": 7}
        assert all(each.exists() for each in (spent, orphan, *junk))
        assert sum(clean(runs).values()) == said["bytes"] == 127
    assert not any(each.exists() for each in (spent, orphan, *junk))
    assert all(each.exists() for each in kept)


def test_clean_frees_copies_of_local_data_and_keeps_what_was_fetched(runs):
    copy, fetched = (stored(cache_dir() / "data" / name, 50) for name in ("tables-1f/train.arrow", "c4-rows.json"))
    assert (sum(clean(runs).values()), copy.exists(), fetched.exists()) == (50, False, True)


def test_scratch_files_are_in_the_runs_folder_and_go_when_it_fails(prune_spec, monkeypatch):
    written = []

    def job(_):
        written.append(stored(scratch_dir() / "trial.gguf", 1))
        raise prunelab.RunError("It broke.")

    monkeypatch.setattr("prunelab.jobs.dispatch.run_job", job)
    with pytest.raises(prunelab.RunError, match="It broke"):
        prunelab.run(prune_spec)
    assert written[0].is_relative_to(prunelab.open_run().path)
    assert not written[0].exists()
    assert not scratch_dir().is_relative_to(prunelab.open_run().path)


def test_a_runs_folder_with_a_newline_is_refused():
    with pytest.raises(prunelab.InputError, match="control character"):
        folder.runs_dir("runs\n#SBATCH --exclusive")


def test_no_part_of_a_run_writes_to_the_systems_temporary_folder():
    package, outside_runs = Path(prunelab.__file__).parent, ("cli/machine.py", "runs/login.py")
    call = re.compile(r"tempfile\.(?:\w*Temporary\w+|mk[ds]temp)\((?![^)]*dir=)")
    found = [str(path.relative_to(package)) for path in package.rglob("*.py") if call.search(path.read_text("utf-8"))]
    assert sorted(found) == sorted(outside_runs)
