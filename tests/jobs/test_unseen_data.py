"""Whole jobs leave out of their test whatever trained or calibrated the model, and read its classes rightly."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import prunelab
from prunelab import InputError
from prunelab.data.images.loading import load_images
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.models.source import locate
from tests import kinds, tiny

pytestmark = pytest.mark.slow

REQUESTS = [f"Explain item {number}: {text}." for number, text in enumerate(kinds.SENTENCES[:12])]


def test_perplexity_is_measured_only_on_windows_that_did_not_calibrate(prune_spec):
    Path("copy.txt").write_text(BUILT_IN_TEXT.read_text(encoding="utf-8"), encoding="utf-8")
    spec = prune_spec | {"method": "wanda", "calibration_order": "first", "perplexity": "copy.txt"}
    result = prunelab.run(spec, perplexity_windows=6)
    assert any("leaves out 4 of its 6 windows" in each for each in result["notes"])
    module, tokenizer = prunelab.load_pruned(spec["model"]), tiny.tokenizer()
    unseen = torch.tensor(tokenizer(Path("copy.txt").read_text(encoding="utf-8"), add_special_tokens=False).input_ids)
    unseen = unseen[4 * 64 : 6 * 64].view(2, 64)
    with torch.no_grad():
        assert result["dense"]["perplexity"] == pytest.approx(module(unseen, labels=unseen).loss.exp().item(), rel=1e-4)
    with pytest.raises(InputError, match="All 4 windows of the perplexity text also calibrate"):
        prunelab.run(spec, perplexity_windows=4)


def test_a_probe_leaves_out_the_prompts_that_calibrated_an_export_as_text(prune_spec):
    chats = ({"messages": [{"role": "user", "content": each}]} for each in REQUESTS[:8])
    Path("log.jsonl").write_text("\n".join(map(json.dumps, [*chats, {"text": "and so on " * 20}])))
    Path("asked.txt").write_text("\n".join(REQUESTS))
    prunelab.run(prune_spec, method="wanda", calibration="log.jsonl", calibration_samples=64, window=32, out="small")
    spec = {"kind": "probe", "model": prune_spec["model"], "pruned": "small", "data": "asked.txt", "device": "cpu"}
    notes = prunelab.run(spec, max_new_tokens=2)["notes"]
    assert any(each.startswith("8 prompts are left out") for each in notes)


def test_a_shrink_calibrates_only_on_the_prompts_that_it_does_not_test(llama, brief_search):
    Path("asked.txt").write_text("\n".join(f"Explain item {n}: {text}." for n, text in enumerate(kinds.SENTENCES)))
    spec = {"kind": "shrink", "model": llama, "size": "90%", "use": "channels", "window": 64, "device": "cpu"}
    result = prunelab.run(spec, data="asked.txt", calibration="asked.txt")
    assert "asked.txt: 30 lines are left out of calibration as part of the test." in result["notes"]


def test_a_cached_fine_tuning_is_not_reused_for_other_pixels(vit):
    def fitted_model(seed):
        for number, noise in enumerate(np.random.default_rng(seed).integers(0, 255, (24, 8, 8), np.uint8)):
            Path("set", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise).save(f"set/{'ab'[number % 2]}/{number}.bmp")
        spec = {"kind": "prune", "model": vit, "data": "set", "method": "magnitude", "sparsity": 0.25, "device": "cpu"}
        run = prunelab.open_run(prunelab.run(spec, finetune={"epochs": 1})["path"])
        return run.provenance["inputs"]["fine-tuned model"]["name"]

    first, second = map(fitted_model, (0, 1))
    assert first != second
    before, after = (set(locate(each).record["training"]["images"]) for each in (first, second))
    assert set() < after - before <= set(load_images("set").train.hashes.tolist())


def test_class_folders_in_another_order_than_a_nameless_head_are_scored_rightly(vit, tmp_path):
    data, names = (
        load_images("digits"),
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"],
    )
    some = data.train.take(slice(300))
    for number, (image, label) in enumerate(zip(some.images(), some.labels, strict=True)):
        for root, name in (("words", names[label]), ("numbers", str(label))):
            (folder := Path(root, "train" if number < 200 else "test", name)).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{number}.png")
    nameless = shutil.copytree(vit, tmp_path / "nameless")
    config = json.loads((nameless / "config.json").read_text())
    (nameless / "config.json").write_text(json.dumps({key: each for key, each in config.items() if "label" not in key}))
    spec = {"kind": "prune", "method": "magnitude", "sparsity": 0.25, "device": "cpu"}
    guessed, named = prunelab.run(spec, model=nameless, data="words"), prunelab.run(spec, model=vit, data="numbers")
    assert guessed["dense"]["accuracy"] == named["dense"]["accuracy"] > 0.6
    assert any("paired by the original model's predictions" in each for each in guessed["notes"])
