"""After `fetch`, a spec runs and resumes with no internet."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

import prunelab
from prunelab import engine, worker
from prunelab.cli.app import app
from prunelab.data.images import loading
from prunelab.jobs.inspection import host_memory
from prunelab.jobs.preparation import prepared
from prunelab.results.machine import Prepared
from prunelab.runs import folder, login, slurm
from tests import kinds, tiny
from tests.data.test_hub import PARAGRAPHS, SORTED, put_images
from tests.processes import events, resume_here

TEXT = {"calibration_samples": 2, "window": 96, "device": "cpu"}


def fetch(spec, *words):
    Path("spec.toml").write_text(tomli_w.dumps(spec))
    own = {"HF_HUB_VERBOSITY": None, "TQDM_DISABLE": None}  # so that they are put back
    return CliRunner(env=own).invoke(app, ["fetch", "spec.toml", *words], catch_exceptions=False).stdout


def things(spec, *words):
    return [(each["role"], each["name"]) for each in json.loads(fetch(spec, "--json", *words))["fetched"]]


@pytest.fixture
def hub_llama(hub, llama):
    shutil.copytree(llama, model := hub.folder("org/llama", "models"), dirs_exist_ok=True)
    (model / "LICENSE").write_text("Free.")
    hub.put("allenai/c4", {"train": [{"text": PARAGRAPHS}]}, config="en")
    return "org/llama"


def test_a_prune_of_several_steps_at_a_revision(hub, hub_llama):
    hub.put("org/notes", {"train": [{"text": PARAGRAPHS[3:]}], "test": [{"text": PARAGRAPHS[:3]}]})
    steps = [{"step": "channels", "sparsity": 0.5, "calibration": "org/notes"}, {"step": "zeros", "sparsity": 0.5}]
    spec = {"kind": "prune", "model": hub_llama, "revision": "v1", "steps": steps, "out": "out"} | TEXT
    assert things(spec, "--set", "perplexity=org/notes") == [
        ("model", hub_llama),
        ("calibration text", "org/notes"),
        ("calibration text", "c4"),
        ("perplexity text", "org/notes"),
    ]
    hub.go_offline()
    assert "calibration text: c4 (2 windows of 96 tokens)" in fetch(spec).splitlines()
    run = prunelab.open_run(prunelab.run(spec, perplexity="org/notes")["run"])
    assert Path("out/LICENSE").exists()
    for path in (Path("out"), run.path / "cells"):
        shutil.rmtree(path)
    (run.path / "result.json").unlink()
    assert resume_here(run)["status"] == "done"
    with pytest.raises(prunelab.InputError, match=r"org/llama is not cached.*prunelab fetch"):
        prunelab.run(spec, revision="v2", out=None)


def test_a_probe_of_an_adapter_and_of_method_auto(hub, hub_llama):
    adapter, stem = hub.folder("org/adapter", "models"), "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    tensors = {stem + "A.weight": torch.ones(4, 32), stem + "B.weight": torch.zeros(32, 4)}
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "base_model_name_or_path": hub_llama}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for name in ("quiz", "drill"):
        answers = ["north", "south", "east", "west"]
        hub.put(f"org/{name}", {"test": [{"question": [f"{name} {n}?" for n in range(4)], "answer": answers}]})
    spec = {"kind": "probe", "model": hub_llama, "data": "org/quiz", "recovery": False, "max_new_tokens": 2} | TEXT
    given, auto = {"pruned": "org/adapter"}, {"method": "auto", "sparsity": 0.5, "calibration_questions": "org/drill"}
    assert things(spec | given)[1:3] == [("pruned model", "org/adapter"), ("base of the pruned model", hub_llama)]
    assert things(spec | auto)[1:] == [("questions", "org/quiz"), ("calibration questions", "org/drill")]
    hub.go_offline()
    assert [prunelab.run(spec | each)["status"] for each in (given, auto)] == ["done", "done"]


def test_a_prune_that_fine_tunes_first_gets_whole_splits_and_the_sample(hub, monkeypatch):
    tiny.image_model().save(hub.folder("org/vit", "models"))
    monkeypatch.setattr(loading, "SAMPLED_BYTES", 2 * put_images(hub, SORTED, 5))
    spec = {"kind": "prune", "model": "org/vit", "data": "org/photos", "method": "magnitude", "sparsity": 0.5}
    assert fetch(spec := spec | {"finetune": {"epochs": 1}, "device": "cpu"}).splitlines()[1:] == [
        "training images: org/photos (156 images of 10 classes)",
        "images: org/photos (78 images of 10 classes)",
    ]
    hub.go_offline()
    assert prunelab.run(spec)["status"] == "done"


@pytest.mark.parametrize(("name", "rows"), [("BertModel", 30), ("BartForConditionalGeneration", 24)])
def test_texts_are_fetched_with_their_kinds_gold(name, rows):
    kinds.store(name, Path("model"))
    data = kinds.data(kinds.data_kind(name), Path("data"))
    with data.open("a") as file:
        file.write("It has no gold" + "," * data.read_text().splitlines()[0].count(",") + "\n")
    assert f"{rows} texts" in fetch({"kind": "prune", "model": "model", "data": str(data), "sparsity": 0.5})


def test_every_kind_of_spec_has_a_memory_estimate_that_grows_with_its_data(probe_spec, prune_spec):
    image = {"model": "digits-vit", "data": "digits"}
    growing = [(probe_spec, "calibration_samples"), (prune_spec, "window"), (image | {"kind": "study"}, "test_size")]
    for spec, key in [*growing, (image | {"kind": "finetune", "out": "out"}, "test_size")]:
        small, large = (host_memory(prunelab.load_spec(spec | {key: size})) for size in (8, 1000))
        assert 2**30 < small < large < 9 << 30


async def test_slurm_is_given_a_run_that_needs_no_internet(hub, hub_llama, monkeypatch):
    submitted, offline = [], []
    monkeypatch.setattr(slurm, "require_slurm", lambda: None)
    monkeypatch.setattr(slurm, "is_waiting", lambda *_: False)
    monkeypatch.setattr(slurm, "_submit", lambda task, attempt, _, memory: submitted.append((task, memory)) or "1")
    monkeypatch.setattr(engine, "prepare", lambda spec, run=None: prepared(spec, run.pinned if run else {}))
    spec = prunelab.load_spec({"kind": "prune", "model": hub_llama, "method": "wanda", "sparsity": 0.5}, **TEXT)
    run = await prunelab.start(spec.model_copy(update={"slurm": True}))
    shutil.rmtree("cache/prunelab")
    await prunelab.resume(run)
    assert [memory for _, memory in submitted] == [9, 9]
    assert "9 GiB" in events(run, "note")[0]["text"]
    hub.go_offline()
    assert prunelab.run(spec)["status"] == "done"

    monkeypatch.setattr(worker, "execute", lambda *_, seat: offline.append(os.environ.pop("HF_HUB_OFFLINE", None)))
    monkeypatch.setattr(os, "dup2", lambda *_: None)
    monkeypatch.setattr(os, "environ", {key: each for key, each in os.environ.items() if key != "HF_HUB_OFFLINE"})
    submitted[1][0](str(run.attempt.path), 0)
    shutil.rmtree("cache/prunelab")  # as on a node that does not share it
    submitted[1][0](str(run.attempt.path), 1)
    assert offline == ["1", None]


@pytest.mark.slow
def test_a_login_node_refuses_only_what_no_node_could_run(hub, prune_spec, monkeypatch):
    spec = prunelab.load_spec(prune_spec, slurm=True)
    assert "no such model" in prepared(spec.model_copy(update={"model": "org/absent"}), {}).refusal
    hub.go_offline()
    cut_off = prepared(spec.model_copy(update={"calibration": "c4"}), {})
    assert (cut_off.refusal, cut_off.caches, "prunelab fetch" in cut_off.notes[0]) == (None, [], True)

    monkeypatch.setattr(login, "PREPARING", ["-c", f"raise MemoryError('hf_{'s' * 30}')"])
    assert "(MemoryError: [token])" in login.prepare(spec).notes[0]
    reply = Prepared(refusal="No such model.").model_dump_json()
    monkeypatch.setattr(login, "PREPARING", ["-c", f"import sys; open(sys.argv[2], 'w').write({reply!r})"])
    with pytest.raises(prunelab.InputError, match="No such model"):
        login.prepare(spec)
    assert login.prepare(spec, folder.create_run(folder.runs_dir(), spec, [])).notes == ["No such model."]


def test_a_cache_that_cannot_be_written_names_the_remedy(hub, hub_llama):
    Path("cache").write_text("a file in its way")
    with pytest.raises(prunelab.InputError, match="HF_HOME"):
        fetch({"kind": "prune", "model": hub_llama, "method": "magnitude", "sparsity": 0.5})


def test_fetch_takes_the_unlabelled_images_that_max_drop_takes():
    tiny.image_model().save(Path("model"))
    data = kinds.data("images", Path("data"), labelled=False)
    assert "40 images" in fetch({"kind": "prune", "model": "model", "data": str(data), "max_drop": "5%"})


def test_a_study_of_a_language_model_has_a_memory_estimate(llama):
    spec = {"kind": "study", "model": str(llama), "data": "builtin", "structure": "heads"}
    assert 2**30 < host_memory(prunelab.load_spec(spec)) < 9 << 30


def test_clips_images_and_its_calibration_texts_each_get_their_own_columns():
    kinds.store("CLIPModel", Path("model"))
    images = kinds.data("images", Path("data"), labelled=False)
    rows = [f"{number}.png,{('cat', 'dog')[number % 2]}" for number in range(40)]
    (images / "table.csv").write_text("\n".join(["shot,animal", *rows]))
    Path("texts.csv").write_text("\n".join(["first,second", *(f"same,line {number}" for number in range(7))]))
    spec = {"kind": "prune", "model": "model", "data": "data/table.csv", "calibration": "texts.csv", "sparsity": 0.5}
    assert fetch(spec | {"columns": {"image": "shot", "label": "animal", "text": "second"}}).splitlines()[1:] == [
        f"images: {images.resolve()}/table.csv (40 images of 2 classes)",
        f"texts: {Path.cwd()}/texts.csv (7 texts)",
    ]


def test_remote_code_is_fetched_for_a_backbone_whose_family_has_no_classifier():
    transformers.ViTMAEModel(transformers.ViTMAEConfig(**kinds.VISION)).save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
    spec = {"kind": "prune", "model": "model", "data": str(kinds.data("images", Path("data"))), "sparsity": 0.5}
    assert "40 images" in fetch(spec | {"trust_remote_code": True})


def test_remote_code_in_another_repository_is_fetched_for_an_embedder(hub, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    model = Path(shutil.copytree(llama, "model"))
    parts = {
        "config.json": ("modeling_own", "LlamaModel", {"AutoModel": "org/code--modeling_own.Own"}),
        "tokenizer_config.json": (
            "tokens_own",
            "PreTrainedTokenizerFast",
            {"AutoTokenizer": [None, "org/code--tokens_own.Own"]},
        ),
    }
    for file, (module, base, auto_map) in parts.items():
        code = f"from transformers import {base}\n\nclass Own({base}):\n    pass\n"
        (hub.folder("org/code", "models") / f"{module}.py").write_text(code)
        (model / file).write_text(json.dumps(json.loads((model / file).read_text()) | {"auto_map": auto_map}))
    modules = [("Transformer", ""), ("Pooling", "pooling")]
    listed = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in modules]
    (model / "modules.json").write_text(json.dumps(listed))
    (model / "pooling").mkdir()
    (model / "pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 32}))
    data = str(kinds.data("pairs", Path("data")))
    fetch({"kind": "prune", "model": "model", "data": data, "sparsity": 0.5, "trust_remote_code": True})
    assert {"modeling_own.py", "tokens_own.py"} <= set(hub.downloads)
