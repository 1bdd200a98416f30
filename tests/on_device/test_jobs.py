"""Every job and step runs on the second device, and gives what the CPU gives."""

import json

import pytest
import torch
from typer.testing import CliRunner

import prunelab
from prunelab import selfcheck
from prunelab.cli.app import app
from prunelab.hardware import kernels
from prunelab.hardware.timing import LATENCY_TOKENS
from prunelab.quantisation import codebooks
from prunelab.report.jobs.items import read_items
from prunelab.selfcheck import CHECKS, run_check
from prunelab.selfcheck.models import DECODER, random_decoder
from prunelab.solvers import sparsegpt
from prunelab.specs.jobs import KINDS
from prunelab.specs.resolve import recipes_of
from prunelab.specs.steps import STEPS
from prunelab.specs.tasks import TASK_RULES
from tests import tiny
from tests.exports.test_gguf_presets import wide_model
from tests.on_device.device import DEVICE

DEEP = {"num_hidden_layers": 16, "hidden_size": 768, "intermediate_size": 256, "head_dim": 8, "num_attention_heads": 2}
BY_NAME = {check.name: check for check in CHECKS}


@pytest.mark.parametrize("name", [check.name for check in CHECKS if not check.detached])
def test_doctors_check_passes(name, models, card, brief_search, monkeypatch):
    monkeypatch.setattr("prunelab.shrink.search.FRONTIER_SIZE", 1)
    result = run_check(BY_NAME[name], models, "auto")
    assert (result.error, result.passed) == (None, True), result
    assert result.difference is not None


def test_doctor_checks_every_job_and_step():
    specs = [
        prunelab.load_spec(check.spec | {"out": "out"} if check.spec["kind"] == "finetune" else check.spec)
        for check in CHECKS
    ]
    rules = {"decoder": "language", "moe": "language", "vit": "image", "encoder_decoder": "text_to_text"}
    recipes = [
        each for spec in specs if spec.kind == "prune" for each in recipes_of(spec, TASK_RULES[rules[spec.model]])
    ]
    steps = {step.name for recipe in recipes for step in recipe.steps}
    assert ({spec.kind for spec in specs}, steps) == (set(KINDS), set(STEPS))


def test_doctor_finds_a_wrong_kernel_and_a_crash_and_goes_on(monkeypatch):
    sweep = sparsegpt._sweep

    def faulty(w, mask, u, pattern):
        if not w.is_cpu and pattern:
            return w + torch.ones(w.shape)
        return sweep(w, mask, u, pattern) if w.is_cpu else torch.zeros_like(w)

    monkeypatch.setattr(sparsegpt, "_sweep", faulty)
    names = ["zeros by SparseGPT", "zeros by SparseGPT, 2:4, 16-bit", "zeros by Wanda"]
    monkeypatch.setattr(selfcheck, "CHECKS", [BY_NAME[name] for name in names])
    done = CliRunner().invoke(app, ["doctor", "--check", "--json"])
    wrong, crashed, right = (machine := json.loads(done.stdout))["checks"]
    assert (done.exit_code, wrong["passed"], crashed["passed"], right["passed"]) == (1, False, False, True)
    assert wrong["difference"] > wrong["allowed"]
    assert all(words in machine["bug_report"] for words in ("1 of 3 passed", "same device", "solvers/sparsegpt.py:"))


@pytest.mark.parametrize("name", ["decoder's channels by taylor", "ViT's channels by reconstruct"])
def test_a_device_without_float64(name, models, card):
    card.has_float64 = False
    result = run_check(BY_NAME[name], models, "auto")
    assert (result.error, result.passed, card.launches > 0) == (None, True, True)


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "auto", "calibration_questions": "builtin", "window": 256, "calibration_samples": 1}
        # The rows of these two layers are short, so that the sweeps are.
        | {"calibration": "answers", "include": ["o_proj", "down_proj"]},
        {"structure": "channels", "method": "gradient"},
        {
            "method": None,
            "sparsity": None,
            "steps": [{"step": "channels", "sparsity": 0.3}, {"step": "distil", "epochs": 1}],
        },
    ],
    ids=["auto", "gradient", "reconstruct and distil"],
)
def test_a_model_larger_than_the_card(changes, prune_spec, card, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.Generator, "manual_seed")  # the host's noise, so that the results can be equal
    monkeypatch.setattr(kernels, "USE_ONEDNN", False)  # and its rounding: with so few tokens, that picks the channels
    model = random_decoder(DECODER | DEEP, tiny.tokenizer())
    model.save(tmp_path / "deep")
    text = {"calibration_samples": 2, "window": 96, "perplexity": "builtin", "perplexity_windows": 2}
    spec = prune_spec | text | {"model": tmp_path / "deep"} | changes
    card.reset(capacity=model.module.num_parameters() * 4 * 9 // 10)
    ours, expected = (prunelab.run(spec, device=device) for device in ("auto", "cpu"))
    assert "The original model does not fit gpu:0 whole, so it was not timed." in ours["notes"]
    assert ours["pruned"]["perplexity"] == pytest.approx(expected["pruned"]["perplexity"], rel=0.005)


def test_types_are_chosen_on_the_device_and_saved_from_the_host(prune_spec, card, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_LLAMA_CPP", str(tmp_path))  # which cannot use this device
    tiny.language_model().save(tmp_path / "model")
    spec = prune_spec | {"model": tmp_path / "model", "method": None, "sparsity": None, "size": "48kB"}
    ours, expected = (prunelab.run(spec, device=each, out=f"{each}.gguf") for each in ("auto", "cpu"))
    assert card.launches > 0
    assert ours["steps"][0]["types"] == expected["steps"][0]["types"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "lfm2"])
def test_experts_windows_and_a_cache_that_cannot_branch(family, probe_spec, card, tmp_path):
    tiny.language_model(family).save(tmp_path / "model")
    spec = probe_spec | {"model": tmp_path / "model", "method": "sparsegpt", "limit": 2, "beams": 2, "samples": 2}
    ours, expected = (
        read_items(prunelab.open_run(prunelab.run(spec, device=each)["path"])) for each in ("auto", "cpu")
    )
    assert card.launches > 0
    for mine, other in zip(ours, expected, strict=True):
        assert mine.pruned.choice.sums == pytest.approx(other.pruned.choice.sums, abs=1e-2)
        assert (mine.pruned.open, mine.pruned.recovery) == (other.pruned.open, other.pruned.recovery)


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "prune", "structure": "channels", "sparsity": 0.5, "perplexity": "builtin", "perplexity_windows": 2},
        {"kind": "shrink", "flops": 0.8, "use": "blocks", "iterations": 0, "test_size": 2, "proxy_size": 2}
        | {"data": "prompts.txt", "window": 48},
    ],
    ids=["backward passes", "generation"],
)
def test_a_streamed_model_larger_than_the_card(changes, card, tmp_path, monkeypatch, brief_search):
    monkeypatch.setattr("prunelab.shrink.search.FRONTIER_SIZE", 1)
    monkeypatch.setattr("prunelab.tasks.language.general_texts", lambda: {"prose": ["The river rose in the night."]})
    monkeypatch.setitem(LATENCY_TOKENS, "gpu", 4)
    model = random_decoder(DECODER | DEEP | {"num_hidden_layers": 12}, tiny.tokenizer())
    model.save(tmp_path / "deep")
    (tmp_path / "prompts.txt").write_text("".join(f"Count to {number}.\n" for number in range(40)))
    spec = {"model": tmp_path / "deep", "calibration": "builtin", "calibration_samples": 2, "window": 256} | changes
    results = []
    for stream, share in (("always", 0.9), ("never", 100)):
        card.reset(capacity=int(model.module.num_parameters() * 4 * share))
        results.append(prunelab.run(spec, stream=stream, out=stream, runs_dir=f"runs-{stream}"))
        assert card.launches > 0
    assert "The original model does not fit gpu:0 whole, so it was not timed." in results[0]["notes"]
    assert results[0]["general"]["kl"] == pytest.approx(results[1]["general"]["kl"], rel=1e-3)


def test_experts_that_the_card_has_no_room_for_go_one_by_one(prune_spec, card, tmp_path, monkeypatch):
    tiny.language_model("granitemoe", num_local_experts=4, num_experts_per_tok=2).save(tmp_path / "moe")
    spec = prune_spec | {"model": tmp_path / "moe", "device": "auto", "method": None, "sparsity": None}
    spec |= {"quantise": "Q4_0", "stream": "always"}
    whole = prunelab.run(spec)
    monkeypatch.setattr("prunelab.models.placement.MAX_BLOCK_SHARE", 0)
    monkeypatch.setattr("prunelab.calibration.storage.has_own_memory", lambda device: False)
    monkeypatch.setattr("prunelab.calibration.storage.HOST_SHARE", 0)
    uploaded = card.uploaded_bytes
    assert prunelab.run(spec)["general"]["kl"] == pytest.approx(whole["general"]["kl"], rel=0.05)
    assert card.uploaded_bytes > 3 * uploaded


def test_activations_stay_on_a_card_that_has_room_for_them_beside_the_work(card):
    model = tiny.language_model()
    data = tiny.inputs(tiny.tokens(4000), device=DEVICE).calibration_pass(model, 4)
    size = 10 * model.activation_bytes(data.batches)
    for room, place in ((1.2 * size, DEVICE), (size, torch.device("cpu"))):
        card.reset(capacity=int(card.used + room))
        with data.streams(2, 8) as (stream, _):
            assert stream.storage.device == place


@pytest.mark.parametrize(("family", "name"), [("llama", "FP8"), ("granitemoe", "NVFP4")])
def test_small_floats_are_as_good_as_the_cpus(family, name, tmp_path):
    tiny.language_model(family, num_hidden_layers=1).save(tmp_path / "model")
    spec = {"kind": "prune", "model": tmp_path / "model", "dtype": "float32", "quantise": name}
    spec |= {"calibration": "builtin", "calibration_samples": 12, "window": 32}
    ours, theirs = (prunelab.run(spec, device=device, out=device) for device in ("auto", "cpu"))
    assert ours["general"]["kl"] == pytest.approx(theirs["general"]["kl"], rel=0.3)


@pytest.mark.parametrize("family", ["qwen3", "granitemoe"])
def test_a_low_bit_preset_is_as_good_as_the_cpus(family, tmp_path, request):
    for kept in (codebooks._codes, codebooks._table):  # Later tests count every byte on the card.
        request.addfinalizer(kept.cache_clear)
    wide_model(family, num_hidden_layers=1).save(tmp_path / "model")
    spec = {"kind": "prune", "model": tmp_path / "model", "dtype": "float32"}
    spec["steps"] = [{"step": "quantise", "type": "IQ2_M", "tune": True}]
    spec |= {"calibration": "builtin", "calibration_samples": 12, "window": 32}
    ours, theirs = (prunelab.run(spec, device=device) for device in ("auto", "cpu"))
    assert "Tuning" in ours["steps"][0]["summary"]
    assert ours["general"]["kl"] == pytest.approx(theirs["general"]["kl"], rel=0.3)
