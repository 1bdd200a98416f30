"""Each step's peak on the second device, scaled up to an 8B decoder, beside what `inspect` says.

python -m tests.on_device.memory [METHOD ...]

Every width and the window are divided by one factor, so every matrix and activation is its square smaller.
"""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import prunelab
from prunelab.calibration import memory
from prunelab.calibration.batches import BATCH_TOKENS
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.hardware.timing import LATENCY_TOKENS
from prunelab.jobs.inspection import inspect_model
from prunelab.selfcheck.models import QWEN3_8B, narrowed, random_decoder
from prunelab.solvers import least_squares
from prunelab.steps.distil import DistilStep
from prunelab.steps.structured import selection
from prunelab.steps.structured.channels import ChannelsStep
from prunelab.steps.unstructured import UnstructuredStep
from prunelab.tasks import language
from tests import tiny
from tests.on_device.device import card, stand_in

FACTOR = 32
WINDOW = 2048
MAGNITUDE = {"step": "zeros", "method": "magnitude", "sparsity": 0.5}
# By the names of their figures in `inspect`.
STEPS = {
    "Wanda": [{"step": "zeros", "method": "wanda", "sparsity": 0.5}],
    "SparseGPT": [{"step": "zeros", "method": "sparsegpt", "sparsity": 0.5}],
    "auto": [{"step": "zeros", "method": "auto", "sparsity": 0.5, "calibration": "text.txt"}],
    "reconstruct": [{"step": "channels", "method": "reconstruct", "sparsity": 0.3, "widths": "uneven"}],
    "taylor": [{"step": "channels", "method": "taylor", "sparsity": 0.3}],
    "distil": [MAGNITUDE, {"step": "distil", "epochs": 1}],
}


def scaled_spec(monkeypatch, shape, steps, windows, factor=FACTOR):
    """It writes the model and its text into the working folder."""
    random_decoder(narrowed(shape, factor), tiny.tokenizer(), torch.bfloat16).save(Path("model"))
    Path("text.txt").write_text(BUILT_IN_TEXT.read_text(encoding="utf-8") * 8, encoding="utf-8")
    for tokens in (BATCH_TOKENS, LATENCY_TOKENS):
        monkeypatch.setitem(tokens, "gpu", tokens["gpu"] // factor)
    monkeypatch.setattr(language, "SAMPLE_TOKENS", language.SAMPLE_TOKENS // factor)
    monkeypatch.setattr(least_squares, "PART_VALUES", least_squares.PART_VALUES // factor**2)
    for module in (least_squares, selection):
        monkeypatch.setattr(module, "PART_ROWS", module.PART_ROWS // factor)
    for module in (least_squares, memory):
        monkeypatch.setattr(module, "MAX_INPUTS_FOR_FLOAT64", module.MAX_INPUTS_FOR_FLOAT64 // factor)
    text = {"calibration": "text.txt", "calibration_samples": windows, "window": WINDOW // factor}
    return prunelab.load_spec({"kind": "prune", "model": "model", "steps": steps} | text)


def peaks(monkeypatch, spec, capacity):
    """The result, and the peak bytes of its steps and of the whole run, on a card of this size."""
    during_steps, before = [], []

    def watched(method):
        def call(*args):
            before.append(card.peak)
            card.peak = card.used
            try:
                return method(*args)
            finally:
                during_steps.append(card.peak)

        return call

    for step in (UnstructuredStep, ChannelsStep, DistilStep):
        for name in ("prepare", "apply"):
            monkeypatch.setattr(step, name, watched(getattr(step, name)))
    card.reset(capacity=int(capacity))
    return prunelab.run(spec), max(during_steps), max(*before, card.peak)


def main(names):
    print("GB for Qwen3-8B on 128 windows of 2,048 tokens, on an 80 GB card: inspect / step's peak / run's peak")
    for name in names or STEPS:
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.chdir(folder)
            monkeypatch.setitem(os.environ, "PRUNELAB_RUNS", f"{folder}/runs")
            stand_in(monkeypatch)
            spec = scaled_spec(monkeypatch, QWEN3_8B, STEPS[name], 128)
            sizes = (inspect_model(spec).memory[f"device, {name}"], *peaks(monkeypatch, spec, 80e9 / FACTOR**2)[1:])
            print(f"{name:12}", *(f"{size * FACTOR**2 / 1e9:6.1f}" for size in sizes), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
