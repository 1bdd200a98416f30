"""Peak bytes on the second device, scaled up to decoders of 8B parameters."""

import pytest

import prunelab
from prunelab.jobs.inspection import inspect_model
from prunelab.selfcheck.models import QWEN3_8B
from prunelab.steps.structured.pruner import ChannelPruner
from tests import tiny
from tests.on_device.device import DEVICE
from tests.on_device.memory import FACTOR, STEPS, peaks, scaled_spec

CARD = 24e9
WIDE_MLP = QWEN3_8B | {"intermediate_size": 14336, "vocab_size": 32768}
NARROW = QWEN3_8B | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "num_hidden_layers": 2}


def estimate_for(spec, name):
    return inspect_model(spec).memory[f"device, {name}"]


@pytest.mark.parametrize(
    ("name", "shape", "windows"),
    [
        # These hold one block, so few blocks will do, but enough windows for two batches.
        *((name, QWEN3_8B | {"num_hidden_layers": 2}, 16) for name in ("Wanda", "SparseGPT", "auto")),
        *((name, WIDE_MLP | {"num_hidden_layers": 2}, 4) for name in ("Wanda", "SparseGPT", "auto", "reconstruct")),
        *((name, NARROW, 32) for name in ("Wanda", "auto")),
        # These hold the whole model, and one or two windows at a time.
        ("taylor", QWEN3_8B | {"num_hidden_layers": 8}, 2),
        ("distil", QWEN3_8B, 2),
        ("reconstruct", QWEN3_8B | {"num_hidden_layers": 10, "intermediate_size": 1024}, 2),
    ],
    ids=lambda value: "{num_hidden_layers}x{intermediate_size}".format(**value) if isinstance(value, dict) else None,
)
def test_inspect_is_within_a_tenth_of_the_peak(name, shape, windows, monkeypatch):
    spec = scaled_spec(monkeypatch, shape, STEPS[name], windows)
    _, of_steps, of_run = peaks(monkeypatch, spec, 80e9 / FACTOR**2)
    assert estimate_for(spec, name) == pytest.approx(of_steps, rel=0.1)
    assert max(estimate_for(spec, name), estimate_for(spec, "timing")) == pytest.approx(of_run, rel=0.1)
    assert of_run * FACTOR**2 <= CARD


def test_no_step_needs_more_than_24_gb_at_the_usual_calibration(tmp_path):
    from transformers import AutoConfig

    AutoConfig.for_model("qwen3", dtype="bfloat16", **QWEN3_8B).save_pretrained(tmp_path / "8b")
    memory = inspect_model(
        prunelab.load_spec({"kind": "prune", "model": "8b", "method": "wanda", "sparsity": 0.5})
    ).memory
    assert max(memory[f"device, {name}"] for name in STEPS) <= CARD
    assert memory["disk, checkpoints"] == pytest.approx(14e9, rel=0.02)


def test_the_trial_cuts_of_a_model_on_the_host_do_not_pile_up_on_the_card(card):
    pruner = ChannelPruner(tiny.language_model(), tiny.inputs(tiny.tokens(), device=DEVICE))
    cuts = pruner.reconstructed(pruner.widths(0.5), "least-squares")
    assert card.launches > 0
    assert all(cut.weight.is_cpu for cut in cuts)


def test_a_full_card_halves_the_probes_batch(probe_spec, card, tmp_path):
    tiny.language_model(num_hidden_layers=8).save(tmp_path / "model")
    spec = probe_spec | {
        "model": tmp_path / "model",
        "method": "magnitude",
        "device": "auto",
        "limit": 40,
        "recovery": False,
    }
    card.reset(capacity=25_000_000)
    notes = prunelab.run(spec)["notes"]
    assert any(note.startswith("Out of memory: going on") for note in notes)
