"""What a model's config can tell is refused by a run, a dry run and a fetch, before any weights are downloaded."""

from pathlib import Path

import pytest
import tomli_w
import transformers
from typer.testing import CliRunner

import prunelab
from prunelab.cli.app import app
from prunelab.jobs.preflight import check_spec
from prunelab.runs.folder import create_run, runs_dir
from prunelab.specs.load import validate
from tests import kinds, tiny
from tests.processes import resume_here

PRUNE = {"kind": "prune", "model": "org/model"}
CUT = PRUNE | {"sparsity": 0.5}
SHRINK = {"kind": "shrink", "model": "org/model", "size": "60%"}
PROBE = {"kind": "probe", "model": "org/model", "data": "builtin", "method": "magnitude", "sparsity": 0.5}


def put_model(folder, name):
    if name == "audio":
        transformers.Wav2Vec2Config(architectures=["Wav2Vec2ForCTC"]).save_pretrained(folder)
        (folder / "model.safetensors").write_bytes(b"never read")
    elif name == "narrow":
        tiny.language_model(hidden_size=24).save(folder)
    elif name in kinds.CONFIGS:
        kinds.store(name, folder)
    else:
        tiny.language_model(name).save(folder)


def invoke(*words):
    own = {"HF_HUB_VERBOSITY": None, "TQDM_DISABLE": None}  # so that they are put back
    return CliRunner(env=own).invoke(app, words, catch_exceptions=False)


@pytest.mark.parametrize(
    ("model", "spec", "message"),
    [
        ("llama", CUT | {"model": "org/modle"}, "no such model"),
        ("audio", CUT | {"data": "digits"}, "is a speech recognition model"),
        ("opt", PRUNE | {"quantise": "Q8_0", "out": "small.gguf"}, "this model is opt"),
        ("gpt_neox", SHRINK | {"out": "small.gguf"}, "this model is gpt_neox"),
        ("gpt2", PRUNE | {"quantise": "W8A16", "out": "small"}, "only plain linear layers"),
        ("narrow", PRUNE | {"quantise": "Q5_0", "out": "small.gguf"}, "multiple of 32"),
        ("llama", PRUNE | {"quantise": "int8", "out": "small.onnx"}, "cannot go into onnx"),
        ("llama", CUT | {"structure": "experts"}, "no mixture of experts"),
        ("llama", CUT | {"calibration_size": 9}, "calibration_size: would do nothing"),
        ("llama", SHRINK | {"calibration_size": 9}, "calibration_size: would do nothing"),
        ("llama", {"kind": "finetune", "model": "org/model", "data": "digits", "out": "fit"}, "fits image models"),
        ("llama", PROBE | {"data": "prompts.txt", "beams": 2}, "needs questions with short answers"),
        ("BertModel", SHRINK, "needs --data"),
        ("BertModel", PROBE, "asks language models"),
        ("LlamaForSequenceClassification", PROBE, "predicts no next token"),
        ("ViTModel", SHRINK | {"data": "digits", "export_format": "gguf"}, "cannot go into gguf"),
        ("ViTModel", SHRINK | {"data": "digits", "use": "+vocabulary"}, "has no vocabulary to remove"),
        ("ViTModel", SHRINK | {"data": "digits", "window": 99}, "window: would do nothing"),
    ],
)
def test_an_impossible_job_is_refused_before_the_weights_are_downloaded(hub, model, spec, message):
    put_model(hub.folder("org/model", "models"), model)
    Path("prompts.txt").write_text("Describe a harbour.\nList three metals.\n")
    Path("spec.toml").write_text(tomli_w.dumps(spec | {"device": "cpu"}))
    for words in (["run", "spec.toml", "--dry-run"], ["fetch", "spec.toml"]):
        with pytest.raises(prunelab.InputError, match=message):
            invoke(*words)
    assert not Path("runs").exists()
    with pytest.raises(prunelab.InputError, match=message):
        prunelab.run("spec.toml")
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == []


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"quantise": "Q4_K", "out": "small.gguf"}),
        ("phi3", {"sparsity": 0.5, "structure": "channels", "out": "small.gguf"}),
        ("gemma3_text", {"size": "50%", "out": "small.gguf"}),
        ("granitemoe", {"quantise": "Q8_0", "out": "small.gguf"}),
        ("mistral", {"quantise": "W4A16", "out": "small"}),
        ("qwen3_moe", {"sparsity": 0.5, "structure": "experts"}),
    ],
)
def test_a_possible_job_passes_with_no_weights_at_hand(hub, family, settings):
    put_model(hub.folder("org/model", "models"), family)
    check_spec(prunelab.load_spec(PRUNE | settings))
    assert "config.json" in hub.downloads
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == []


def test_a_dry_run_refuses_an_out_that_is_taken_and_writes_nothing():
    Path("small").mkdir()
    Path("small/notes.txt").write_text("Mine.")
    words = ["prune", "--model", "digits-vit", "--data", "digits", "--sparsity", "0.5", "--dry-run", "--out"]
    with pytest.raises(prunelab.InputError, match="already exists"):
        invoke(*words, "small")
    assert invoke(*words, "new/small").exit_code == 0
    assert not Path("new").exists()


def test_a_stopped_run_resumes_with_its_idle_settings_and_a_new_one_is_refused(prune_spec):
    spec = validate(prune_spec | {"method": "magnitude", "slurm_partition": "long", "test_size": 5})
    refused, stopped = (create_run(runs_dir(), spec, ["cpu"]) for _ in range(2))
    stopped.attempt.request_stop()
    for run in (refused, stopped):
        resume_here(run)
    assert (refused.status, "would do nothing" in refused.document()["error"]) == ("failed", True)
    assert stopped.status == "done"


def test_with_no_hub_a_dry_run_says_what_it_could_not_check_and_refuses_a_mistyped_folder(hub):
    hub.go_offline()
    done = invoke("run", "illusion-paper", "--dry-run", "--json")
    assert '"model_checked": false' in done.stdout
    Path("checkpoints/best").mkdir(parents=True)
    for name in ("checkpoints/last", "chekpoints/best", "tuned"):
        with pytest.raises(prunelab.InputError, match=f"{name} is not cached"):
            invoke("run", "illusion-paper", "--dry-run", "--set", f"model={name}")
