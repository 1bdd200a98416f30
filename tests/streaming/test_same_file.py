"""A model that is streamed from disk must give the very file that it gives in memory."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import prunelab
from prunelab.hardware import disk_tensors
from prunelab.hardware.tensor_files import ScratchFile
from tests import tiny
from tests.exports.test_gguf_presets import wide_model
from tests.processes import figures

TEXT = {"calibration": "builtin", "calibration_samples": 6, "window": 48, "batch_size": 2}
HALF = {"sparsity": 0.5}
SEARCH = {"kind": "shrink", "test_size": 4, "proxy_size": 4, "iterations": 0} | TEXT | {"window": 512}
MOE = {"granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 2}}


def steps(*names, **last):
    return {"steps": [{"step": name} | HALF for name in names] + ([{"step": "quantise"} | last] if last else [])}


RECIPES = {
    "Q4_0": ("llama", {"quantise": "Q4_0", "out": "out.gguf", "perplexity": "builtin", "perplexity_windows": 40}),
    "IQ4_NL": ("qwen3", {"quantise": "IQ4_NL", "out": "out.gguf"}),
    "Q8_0": ("qwen3", {"quantise": "Q8_0", "out": "out.gguf"}),
    "F16": ("granitemoe", {"quantise": "F16", "out": "out.gguf", "calibration": "c4"}),
    "mixed types": ("llama", {"size": 0.9, "out": "out.gguf"}),
    "MoE in Q4_0": ("granitemoe", {"quantise": "Q4_0", "out": "out.gguf"}),
    "MoE in mixed types": ("granitemoe", {"size": 0.6, "out": "out.gguf"}),
    "W4A16": ("llama", {"quantise": "W4A16"}),
    "MoE in NVFP4": ("granitemoe", {"quantise": "NVFP4", "perplexity": "builtin", "perplexity_windows": 2}),
    "sparsegpt": ("gpt2", HALF),
    "sparsegpt of an MoE": ("qwen3_moe", HALF),
    "wanda, spread by OWL": ("opt", HALF | {"method": "wanda", "allocation": "owl"}),
    "zeros with a refit": ("llama", HALF | {"refit": True}),
    "uneven channels": ("llama", HALF | {"structure": "channels", "widths": "uneven"}),
    "channels by taylor": ("phi3", HALF | {"structure": "channels", "method": "taylor"}),
    "channels by magnitude": ("llama", HALF | {"structure": "channels", "method": "magnitude", "repair": "none"}),
    "heads, blocks and vocabulary": ("llama", steps("vocabulary", "heads", "blocks")),
    "experts and their channels": ("qwen3_moe", steps("experts", "channels")),
    "channels, then Q4_0": ("llama", steps("channels", type="Q4_0") | {"out": "out.gguf"}),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Tiny tensors are read in parts too, and tiny activations go to disk."""
    monkeypatch.setattr(disk_tensors, "PART_BYTES", 4096)
    monkeypatch.setattr(disk_tensors, "PART_WEIGHTS", 4096)
    monkeypatch.setattr("prunelab.calibration.storage.MAX_BESIDE_STREAMED", 0)
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", "")


def saved(family, dtype=torch.bfloat16):
    model = tiny.language_model(family, **MOE.get(family, {}))
    tiny.with_random_vectors(model.module).to(dtype).save_pretrained("model", max_shard_size="50KB")
    model.tokenizer.save_pretrained("model")
    return "model"


def outcome(spec, stream):
    """The weights' files, and the figures that do not come from a timing."""
    Path(stream).mkdir()
    out = Path(stream, spec.get("out", "out"))
    result = prunelab.run(spec, stream=stream, out=out, device="cpu", runs_dir=f"{stream}/runs")
    assert prunelab.open_run(result["path"]).provenance.get("streamed", False) == (stream == "always")
    files = [out] if out.is_file() else sorted(out.glob("*.safetensors"))
    assert files
    return {path.name: path.read_bytes() for path in files}, figures([result[key] for key in ("dense", "pruned")])


def assert_same(spec):
    (ours, our_figures), (theirs, their_figures) = outcome(spec, "always"), outcome(spec, "never")
    assert ours == theirs
    for streamed, resident in zip(our_figures, their_figures, strict=True):
        numbers = {key: value for key, value in resident.items() if isinstance(value, int | float)}
        assert {key: streamed[key] for key in numbers} == pytest.approx(numbers, rel=1e-4)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_the_same_file(name):
    family, recipe = RECIPES[name]
    text = {} if recipe.get("quantise") == "F16" else TEXT
    assert_same({"kind": "prune", "model": saved(family)} | text | recipe)


@pytest.mark.parametrize(
    "recipe",
    [
        {"quantise": "Q4_0", "out": "out.gguf"},
        {"quantise": "FP8", "perplexity": "builtin", "perplexity_windows": 2},
        HALF,
        steps("experts", "channels"),
    ],
)
def test_experts_that_are_read_one_by_one_give_the_same_file(recipe, monkeypatch):
    monkeypatch.setattr("prunelab.models.placement.MAX_BLOCK_ON_HOST", 0)
    assert_same({"kind": "prune", "model": saved("granitemoe")} | TEXT | recipe)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "out", "size"), [("llama", "out", 0.8), ("granitemoe", "out.gguf", 0.4)])
def test_a_shrink_gives_the_same_file(family, out, size, brief_search):
    use = "channels,heads,blocks" if family == "llama" else "channels,experts,quantise"
    assert_same({"model": saved(family), "size": size, "out": out, "use": use} | SEARCH)


def with_adapter():
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(Path(saved("llama")).absolute(), dtype=torch.float32)
    settings = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(base, settings).save_pretrained("adapter")
    return {"model": "adapter"}


def with_uneven_widths():
    prunelab.run({"kind": "prune", "model": saved("llama"), "out": "cut"} | TEXT | RECIPES["uneven channels"][1])
    assert Path("cut/pruned.safetensors").exists()
    return {"model": "cut"}


def as_pickle():
    torch.save(AutoModelForCausalLM.from_pretrained(saved("llama")).state_dict(), "model/pytorch_model.bin")
    for path in Path("model").glob("*.safetensors*"):
        path.unlink()
    return {"model": "model", "allow_pickle": True}


@pytest.mark.parametrize("source", [with_adapter, with_uneven_widths, as_pickle])
def test_other_kinds_of_checkpoint_give_the_same_file(source):
    assert_same({"kind": "prune"} | source() | HALF | TEXT)


def test_a_quantised_block_takes_no_disk_beside_its_checkpoint(monkeypatch):
    kept = []
    real = ScratchFile.keep

    def keep(self, tensor, **options):
        kept.extend([] if options else [tensor.dtype])
        return real(self, tensor, **options)

    monkeypatch.setattr(ScratchFile, "keep", keep)
    spec = {"kind": "prune", "model": saved("llama"), "quantise": "Q4_0", "stream": "always", "device": "cpu"} | TEXT
    prunelab.run(spec)
    assert kept.count(torch.float16) == 2 * 7  # the scales of each block's matrices
    assert torch.int8 not in kept
    assert kept.count(torch.float32) == 3  # the trial cut of one MLP


def test_what_needs_the_whole_model_is_left_out_by_name(brief_search):
    common = {"model": saved("llama"), "stream": "always", "device": "cpu"} | TEXT
    with pytest.raises(prunelab.InputError, match=r"Distillation trains the whole model.*--stream never"):
        prunelab.run({"kind": "prune", "distil_epochs": 1} | HALF | common)
    notes = prunelab.run(common | SEARCH | {"size": 0.9})["notes"]
    assert any(note.startswith("Step distil is left out. Distillation trains") for note in notes)
    assert any("is streamed from disk, so it was not timed" in note for note in notes)


@pytest.mark.parametrize(
    ("memory", "distils", "streams"), [(1 << 40, 0, False), (1 << 20, 0, True), (1 << 20, 1, False)]
)
def test_only_a_model_that_is_large_for_the_host_is_streamed(memory, distils, streams, monkeypatch):
    monkeypatch.setattr("prunelab.models.streaming.total_host_bytes", lambda: memory)
    spec = {"kind": "prune", "model": saved("llama"), "distil_epochs": distils, "device": "cpu"} | HALF | TEXT
    assert prunelab.open_run(prunelab.run(spec)["path"]).provenance["streamed"] is streams


@pytest.mark.slow
@pytest.mark.parametrize(("family", "template"), [("qwen3", "dense.gguf"), ("granitemoe", None)])
def test_a_tuned_low_bit_preset_too(family, template):
    wide_model(family).copy(torch.bfloat16).save(Path("model"))
    spec = {"kind": "prune", "model": "model", "out": "out.gguf"}
    prunelab.run(spec, quantise="BF16", out="dense.gguf", device="cpu")
    assert_same(spec | TEXT | {"quantise": "IQ2_M", "calibration_samples": 12, "template": template})
