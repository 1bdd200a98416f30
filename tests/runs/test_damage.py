"""Damaged files are made anew, and nothing is reused that should not be."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

import prunelab
from prunelab.jobs.context import RunProgress
from prunelab.report.formats import write_report
from tests import tiny
from tests.processes import command, events, figures, resume_here

DAMAGE = {
    "empty": lambda data: b"",
    "torn": lambda data: data[: len(data) // 2],
    "other": lambda data: b'{"a": 1}' if data[:1] in b"{[" else data[:-9] + b"123456789",
}


def without_notes(result):
    return figures(result) | {"notes": None}


def stopped_after(spec, kind, count, monkeypatch):
    real, seen = RunProgress.emit, []

    def emit(self, event):
        real(self, event)
        seen.append(event["event"])
        if seen.count(kind) == count:
            self.attempt.request_stop()

    with monkeypatch.context() as patch:
        patch.setattr(RunProgress, "emit", emit)
        assert prunelab.run(spec)["status"] == "stopped"
    return prunelab.open_run()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "event", "damage"),
    [
        *(("prune_spec", {"allocation": "owl"}, "block", each) for each in DAMAGE),
        ("prune_spec", {"structure": "channels", "method": "reconstruct"}, "block", "torn"),
        ("probe_spec", {"batch_size": 2, "recovery": False}, "tally", "other"),
        ("study_spec", {"seeds": 1, "iterations": 5}, "search", "empty"),
    ],
)
def test_damaged_cells_and_checkpoints_are_computed_again(
    request, monkeypatch, runs, tmp_path, name, changes, event, damage
):
    spec = request.getfixturevalue(name) | changes
    run = stopped_after(spec, event, 2, monkeypatch)
    saved = [path for path in (run.path / "checkpoints").rglob("*") if path.is_file()]
    for path in [*saved, *runs.glob("**/cells/*.json")]:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    result = resume_here(run)
    assert without_notes(result) == without_notes(prunelab.run(spec, runs_dir=tmp_path / "clean"))
    assert any(f"checkpoint {path.name} was damaged" in note for path in saved for note in result["notes"])


def test_a_new_run_does_not_trip_over_a_damaged_shared_cell(probe_spec, runs):
    first = prunelab.run(probe_spec, limit=2, recovery=False)
    for path in (runs / "cells").iterdir():
        path.write_bytes(b"")
    second, third = (prunelab.run(probe_spec, limit=2, recovery=False) for _ in range(2))
    assert (second["results"], sum("was damaged" in note for note in second["notes"])) == (first["results"], 2)
    assert figures(third) == figures(first)


@pytest.mark.slow
def test_torn_items_are_made_anew_or_else_counted(probe_spec):
    shutil.copytree(probe_spec["model"], "model")
    run = prunelab.open_run(prunelab.run(probe_spec, model="model", recovery=False)["path"])
    whole = (items := run.path / "items.jsonl").read_bytes()
    items.write_bytes(whole[:-50])
    assert "1 of 10 questions in items.jsonl" in write_report(run, form="md")[0].read_text()
    done = command("report", run.id, "--format", "csv")
    assert (done.returncode, "made anew" in done.stderr, items.read_bytes()) == (0, True, whole)
    items.write_bytes(whole[:-50])
    shutil.rmtree("model")
    done = command("report", run.id, "--format", "csv")
    assert (done.returncode, "1 of 10 questions" in done.stderr, run.status) == (0, True, "done")


@pytest.mark.slow
async def test_resume_makes_a_torn_result_anew(study_spec):
    expected = prunelab.run(study_spec, features="V1a", seeds=1)
    (run := prunelab.open_run()).path.joinpath("result.json").write_text('{"dense_acc')
    with pytest.raises(prunelab.InputError, match="prunelab resume"):
        run.document()
    await prunelab.resume(run)
    assert await prunelab.wait(run) == expected


def test_cells_are_not_reused_after_the_chat_template_or_the_code_changes(probe_spec, monkeypatch):
    module = tiny.language_model().module

    def computed(template):
        prunelab.run(probe_spec, model=module, tokenizer=tiny.tokenizer(template), limit=1, recovery=False)
        return len(events(prunelab.open_run(), "cell_started"))

    assert [computed(each) for each in (tiny.TEMPLATE, tiny.TEMPLATE, tiny.TEMPLATE.replace(": ", "; "))] == [2, 0, 2]
    monkeypatch.setattr("prunelab.jobs.context.code_fingerprint", lambda: "edited")
    assert computed(tiny.TEMPLATE) == 2


def test_a_run_stays_at_the_commit_that_it_began_with(prune_spec, monkeypatch, tmp_path):
    branches = {"main": "a" * 40, "v1": "c" * 40}
    for commit in "abc":
        shutil.copytree(prune_spec["model"], tmp_path / "snapshots" / (commit * 40))

    def download(name, revision=None, **_):
        return tmp_path / "snapshots" / branches.get(revision or "main", revision)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    run = stopped_after(prune_spec | {"model": "org/model"}, "block", 1, monkeypatch)
    branches["main"] = "b" * 40
    assert resume_here(run)["status"] == "done"
    others = [Path(prunelab.run(prune_spec, model="org/model", revision=each)["path"]) for each in (None, "v1")]
    commits = [prunelab.open_run(path).provenance["inputs"]["model"]["fingerprint"][0] for path in (run.path, *others)]
    assert commits == ["a", "b", "c"]
