"""Only a model's own files are ever replaced, and a kill at any moment loses nothing."""

import errno
import itertools
import json
import shutil
from pathlib import Path

import pytest

import prunelab
from prunelab import InputError
from prunelab.runs.destination import Destination, SingleFile
from prunelab.runs.storage import remove_run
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


@pytest.mark.slow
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
    monkeypatch.setattr("prunelab.exports.safetensors.patching._patched", lambda ours, stored, casts: stored)
    with pytest.raises(prunelab.RunError, match="does not load back"):
        prunelab.run(prune_spec, out="out", overwrite=True, method="wanda")
    assert (contents("out"), sorted(path.name for path in Path().iterdir())) == (before, ["out", "runs"])


@pytest.mark.slow
@pytest.mark.parametrize(("out", "moves"), [("new", None), ("new", 0), ("source", None), ("source", 0), ("source", 3)])
def test_resume_mends_a_kill_while_writing_or_publishing(prune_spec, monkeypatch, out, moves):
    """`moves` files have reached --out at the kill; None means that the draft was still being written."""
    shutil.copytree(prune_spec["model"], "source")
    spec = prune_spec | {"model": "source", "overwrite": True}
    expected, real, moved = prunelab.run(spec, out="clean"), Path.replace, []

    def die(*_, **__):
        raise Killed

    def replace(path, target):
        if Path(target).parent.name == out:
            moved.append(target)
        return die() if len(moved) > moves else real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Destination, "discard", lambda _: None)  # a killed process cleans nothing up
        if moves is None:
            patch.setattr("prunelab.jobs.prune.write_card", die)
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


EARLIER = {
    "config.json": '{"model_type": "gpt2"}',
    "model-00001-of-00002.safetensors": "old 1",
    "model-00002-of-00002.safetensors": "old 2",
    "LICENSE.txt": "for research only",
    "modules.json": '[{"path": "1_Pooling"}]',
    "1_Pooling/config.json": "{}",
}


def write_all(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def drafted(destination, files):
    with destination.drafting() as draft:
        write_all(draft, files | {"prunelab.json": json.dumps({"run": destination.run})})
    return destination


def kill_at(patch, step):
    """Die before the file system's change number `step`."""
    count = itertools.count()

    def mortal(real):
        def change(*given, **options):
            if next(count) == step:
                raise Killed
            return real(*given, **options)

        return change

    for name in ("replace", "rename", "unlink"):
        patch.setattr(Path, name, mortal(getattr(Path, name)))


def test_a_kill_at_any_step_leaves_weights_and_a_resume_leaves_nothing_stale(monkeypatch):
    new = {"config.json": '{"model_type": "llama"}', "model.safetensors": "new"}
    for step in itertools.count():
        write_all(out := Path(f"out{step}"), EARLIER | MINE)
        destination, was_killed = drafted(Destination(out, "run", overwrite=True), new), False
        with monkeypatch.context() as patch:
            kill_at(patch, step)
            try:
                destination.publish()
            except Killed:
                was_killed = True
        assert (out / "model.safetensors").exists() or len(list(out.glob("model-*"))) == 2
        destination.publish()
        assert {name: each.decode() for name, each in contents(out).items() if name != "prunelab.json"} == new | MINE
        if not was_killed:
            break
    assert step > len(EARLIER)


def test_a_move_that_an_earlier_release_began_is_completed(tmp_path):
    write_all(out := tmp_path / "out", {"config.json": '{"model_type": "gpt2"}', "model.safetensors": "old"})
    new = {"config.json": '{"model_type": "llama"}', "model.safetensors": "new"}
    destination = drafted(Destination(out, "run", overwrite=True), new)
    (out / ".prunelab-run.partial/config.json").replace(out / "config.json")
    destination.publish()
    assert {name: (out / name).read_text() for name in new} == new


def test_removing_a_run_that_was_killed_while_publishing_leaves_a_whole_model(prune_spec, monkeypatch):
    write_all("out", EARLIER)
    real = Destination._move

    def move(destination, new, target):
        if target.name == "config.json":
            raise Killed
        real(destination, new, target)

    with monkeypatch.context() as patch:
        patch.setattr(Destination, "_move", move)
        with pytest.raises(Killed):
            prunelab.run(prune_spec, out="out", overwrite=True)
    remove_run(prunelab.open_run())
    assert type(prunelab.load_pruned("out")).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("name", ["a.onnx.tokenizer.json", "a.onnx.NOTICE", "a.onnx.data", "a.onnx.prunelab.json"])
def test_a_side_file_is_refused_before_the_work_and_goes_with_overwrite(name, tmp_path):
    write_all("out", {name: "earlier", "a.onnx.notes.txt": "mine", "a.onnx.README.md": "mine"})
    with pytest.raises(InputError, match=f"{name} already exists"):
        SingleFile(tmp_path / "out/a.onnx", "run").check()
    drafted(SingleFile(tmp_path / "out/a.onnx", "run", overwrite=True), {"a.onnx": "", "README.md": "card"}).publish()
    assert contents("out") == {
        "a.onnx": b"",
        "a.onnx.prunelab.json": b'{"run": "run"}',
        "a.onnx.README.prunelab.md": b"card",
        "a.onnx.README.md": b"mine",
        "a.onnx.notes.txt": b"mine",
    }


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_edited_modelfile_is_replaced_only_with_overwrite(overwrite, tmp_path):
    written = "# Written by prunelab\nFROM ./a.gguf\n"
    Path("Modelfile").write_text(edited := written + "PARAMETER temperature 0\n")
    drafted(SingleFile(tmp_path / "a.gguf", "run", overwrite), {"a.gguf": "GGUF", "Modelfile": written}).publish()
    assert Path("Modelfile").read_text() == (written if overwrite else edited)
    assert Path("a.gguf.Modelfile").exists() != overwrite


@pytest.mark.slow
@pytest.mark.parametrize("kill", [None, "before the move", "after the move"])
def test_a_missed_budget_replaces_nothing_even_after_a_kill(vit, brief_search, monkeypatch, kill):
    write_all("deployed", EARLIER)
    before, real = contents("deployed"), Destination.publish_without_replacing
    spec = {"kind": "shrink", "model": vit, "data": "digits", "device": "cpu", "test_size": 40, "proxy_size": 16}
    spec |= {"size": "1%", "steps": [{"step": "channels", "sparsity": 0.5}], "out": "deployed", "overwrite": True}

    def die(destination):
        if kill == "after the move":
            real(destination)
        raise Killed

    if kill:
        with monkeypatch.context() as patch:
            patch.setattr(Destination, "publish_without_replacing", die)
            with pytest.raises(Killed):
                prunelab.run(spec)
    result = resume_here(prunelab.open_run()) if kill else prunelab.run(spec)
    assert (result["met"], contents("deployed")) == (False, before)
    assert Path(result["out"]).parent == Path.cwd()
    assert any(result["out"] in note for note in result["notes"])
    assert (
        sum(each.numel() for each in prunelab.load_pruned(result["out"]).parameters()) == result["pruned"]["parameters"]
    )


def test_a_single_file_that_misses_its_budget_goes_to_a_free_name_or_beside_a_taken_one(tmp_path):
    first = drafted(SingleFile(tmp_path / "a.gguf", "first", overwrite=True), {"a.gguf": "GGUF 1"})
    assert first.publish_without_replacing()[0] == tmp_path / "a.gguf"
    second = drafted(SingleFile(tmp_path / "a.gguf", "second", overwrite=True), {"a.gguf": "GGUF 2"})
    assert (second.publish_without_replacing()[0].read_text(), Path("a.gguf").read_text()) == ("GGUF 2", "GGUF 1")


def test_a_missed_budget_stays_inside_a_taken_mount_point(tmp_path, monkeypatch):
    write_all(volume := tmp_path / "volume", EARLIER)
    destination, real = drafted(Destination(volume, "run", overwrite=True), {"config.json": "new"}), Path.rename

    def rename(path, target):
        if not target.is_relative_to(volume):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return real(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    assert (destination.publish_without_replacing()[0] / "config.json").read_text() == "new"
    assert all((volume / name).read_text() == text for name, text in EARLIER.items())


@pytest.mark.slow
@needs_namespaces
def test_an_empty_mount_point_takes_an_export(prune_spec):
    Path("volume").mkdir()
    done = on_a_small_disk(
        "mount -t tmpfs tmpfs volume; mkdir volume/lost+found; {run} && ls -A volume", prune_spec | {"out": "volume"}
    )
    assert (done.returncode, "\nmodel.safetensors\n" in done.stdout, "partial" in done.stdout) == (0, True, False), (
        done.stderr
    )
