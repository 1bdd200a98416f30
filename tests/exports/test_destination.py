"""Only a model's own files are ever replaced, and a kill at any moment loses nothing."""

import shutil
from pathlib import Path

import pytest

import prunelab
from prunelab import InputError
from prunelab.runs.destination import Destination
from prunelab.runs.folder import remove_run
from tests import tiny
from tests.processes import events, figures, needs_namespaces, on_a_small_disk, resume_here

MINE = {
    "thesis.tex": "precious",
    "README.md": "my notes",
    "data/a.csv": "1,2",
    ".env": "secret",
    "lora.safetensors": "x",
}


class Killed(BaseException):
    pass


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def with_my_files(folder):
    for name, text in MINE.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


@pytest.mark.parametrize("files", [{}, {"config.json": '{"port": 80}'}], ids=["no config", "another program's config"])
def test_a_folder_without_a_model_is_never_written_to(prune_spec, files):
    with_my_files("mine")
    for name, text in files.items():
        Path("mine", name).write_text(text)
    before = contents("mine")
    for overwrite, message in ((False, "already exists"), (True, "not a model folder")):
        with pytest.raises(InputError, match=message):
            prunelab.run(prune_spec, out="mine", overwrite=overwrite)
    assert contents("mine") == before


@pytest.mark.parametrize("out", ["old", ".", "source"])
def test_overwrite_replaces_the_model_and_keeps_all_else(prune_spec, monkeypatch, tmp_path, out):
    shutil.copytree(prune_spec["model"], "source")
    if out != "source":
        old = tiny.language_model("gpt2")
        old.module.save_pretrained("old", max_shard_size="100KB")
        Path("old/added_tokens.json").write_text('{"stale": 600}')
    with_my_files(folder := tmp_path / ("source" if out == "source" else "old"))
    monkeypatch.chdir(folder if out == "." else tmp_path)
    result = prunelab.run(prune_spec, model=tmp_path / "source", out=out, overwrite=True)
    after = contents(folder)
    assert {name: after[name].decode() for name in MINE} == MINE
    assert not [name for name in after if name.startswith(("model-", "added_tokens", ".prunelab")) or "index" in name]
    assert ((prunelab.load_pruned(folder).model.layers[0].mlp.up_proj.weight == 0).float().mean()) == 0.5
    assert b"by prunelab" in after["README.prunelab.md"]
    said = [each.get("text", each["event"]) for each in events(prunelab.open_run(result["path"]))]
    announced = [place for place, text in enumerate(said) if "will replace the source model" in text]
    assert (announced[0] < said.index("cell_started")) if out == "source" else not announced


def test_a_failed_check_leaves_the_old_model_and_no_draft(prune_spec, monkeypatch):
    prunelab.run(prune_spec, out="out")
    before = contents("out")
    monkeypatch.setattr("prunelab.exports.safetensors._patched", lambda ours, stored, casts: stored)
    with pytest.raises(prunelab.RunError, match="does not load back"):
        prunelab.run(prune_spec, out="out", overwrite=True, method="wanda")
    assert (contents("out"), sorted(path.name for path in Path().iterdir())) == (before, ["out", "runs"])


@pytest.mark.parametrize(("out", "moves"), [("new", None), ("new", 0), ("source", None), ("source", 0), ("source", 3)])
def test_resume_mends_a_kill_while_writing_or_publishing(prune_spec, monkeypatch, out, moves):
    """`moves` files have reached --out at the kill; None means that the draft was still being written."""
    shutil.copytree(prune_spec["model"], "source")
    spec = prune_spec | {"model": "source", "overwrite": True}
    expected, real, moved = prunelab.run(spec, out="clean"), Path.replace, []

    def die(*_):
        raise Killed

    def replace(path, target):
        if Path(target).parent.name == out:
            moved.append(target)
        return die() if len(moved) > moves else real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Destination, "discard", lambda _: None)  # a killed process cleans nothing up
        if moves is None:
            patch.setattr("prunelab.jobs.exporting.write_card", die)
        else:
            patch.setattr(Path, "rename", die)
            patch.setattr(Path, "replace", replace)
        with pytest.raises(Killed):
            prunelab.run(spec, out=out)
    assert list(Path().glob("**/.*.partial"))
    assert figures(resume_here(prunelab.open_run()))["pruned"] == figures(expected)["pruned"]
    assert (contents(out)["model.safetensors"], set(contents(out))) == (
        contents("clean")["model.safetensors"],
        set(contents("clean")),
    )
    assert not list(Path().glob("**/.*.partial"))


def test_removing_a_run_removes_its_draft(prune_spec):
    run = prunelab.open_run(prunelab.run(prune_spec, out="out")["path"])
    (draft := Path(f"out/.prunelab-{run.id}.partial")).mkdir()
    remove_run(run)
    assert (draft.exists(), Path("out/model.safetensors").exists()) == (False, True)


@needs_namespaces
def test_an_empty_mount_point_takes_an_export(prune_spec):
    Path("volume").mkdir()
    done = on_a_small_disk(
        "mount -t tmpfs tmpfs volume; mkdir volume/lost+found; {run} && ls -A volume", prune_spec | {"out": "volume"}
    )
    assert (done.returncode, "\nmodel.safetensors\n" in done.stdout, "partial" in done.stdout) == (0, True, False), (
        done.stderr
    )
