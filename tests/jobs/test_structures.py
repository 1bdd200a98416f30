"""Models without some of their structure, through the other jobs and formats."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import prunelab
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.report.jobs.items import read_items
from tests import tiny

pytestmark = pytest.mark.slow


def steps(**sparsities):
    return [{"step": name, "sparsity": share} for name, share in sparsities.items()]


@torch.no_grad()
def test_a_stock_export_without_tokens_heads_and_blocks_chats_and_is_compared_by_bits_a_byte(prune_spec, llama):
    held_out = " ".join(reversed(BUILT_IN_TEXT.read_text(encoding="utf-8").split()))  # no window of it calibrates
    Path("held_out.txt").write_text(held_out, encoding="utf-8")
    text = {"perplexity": "held_out.txt", "perplexity_windows": 2, "method": None, "sparsity": None}
    result = prunelab.run(prune_spec | text, steps=steps(vocabulary=0.4, heads=0.5, blocks=0.25), out="out")
    dense, tokenizer = map(transformers.AutoTokenizer.from_pretrained, (llama, "out"))
    module, chat = transformers.AutoModelForCausalLM.from_pretrained("out"), [{"role": "user", "content": "Grüße 🙂"}]
    assert "The export will open with stock transformers." in result["notes"]
    assert module.get_input_embeddings().weight is module.lm_head.weight
    assert (module.config.vocab_size, module.config.num_attention_heads, len(module.model.layers)) == (360, 2, 3)
    assert tokenizer.decode(tokenizer.apply_chat_template(chat)["input_ids"]) == dense.apply_chat_template(
        chat, tokenize=False
    )
    tokens = dense.encode(held_out, add_special_tokens=False)
    bits = size = 0
    for window in (tokens[:64], tokens[64:128]):
        row = torch.tensor([tokenizer.encode(dense.decode(window), add_special_tokens=False)])
        bits += float(module(row, labels=row).loss) * (row.shape[1] - 1) / 0.6931472
        size += len(dense.decode(window[1:]).encode())
    assert result["pruned"]["bits_per_byte"] == pytest.approx(bits / size, rel=1e-4)
    assert ("perplexity" in result["pruned"], result["token_growth"] > 0) == (False, True)


def test_uneven_heads_and_missing_sublayers_are_probed_as_their_padded_twin_is(prune_spec, probe_spec):
    recipe = [
        {"step": "heads", "sparsity": 0.3, "widths": "uneven"},
        {"step": "blocks", "unit": "sublayers", "sparsity": 0.5},
    ]
    spec, scores = prune_spec | {"method": None, "sparsity": None, "steps": recipe}, []
    for out, pad in (("compact", False), ("padded", True)):
        assert prunelab.run(spec, out=out, pad=pad)["export"]["stock"] == pad
        asked = {key: probe_spec[key] for key in ("kind", "model", "data", "device", "max_new_tokens")}
        rows = read_items(prunelab.open_run(prunelab.run(asked, pruned=out, limit=3, beams=2, samples=2)["path"]))
        scores.append([score for row in rows for score in row.pruned.choice.sums])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_merged_tokens_run_in_onnxruntime_and_stay_when_the_export_is_pruned_again(tmp_path):
    tiny.image_model().save(tmp_path / "vit")
    images = {
        "kind": "prune",
        "data": "digits",
        "test_size": 8,
        "calibration_size": 16,
        "sparsity": 0.3,
        "device": "cpu",
    }
    first = prunelab.run(images, model=tmp_path / "vit", structure="tokens", out="merged", onnx=True)
    second = prunelab.run(images, model=tmp_path / "merged", out="narrow")
    records = [json.loads((tmp_path / name / "prunelab.json").read_text()) for name in ("merged", "narrow")]
    assert (records[0]["merging"], (tmp_path / "merged/model.onnx").exists()) == (records[1]["merging"], True)
    assert first["dense"]["flops"] > first["pruned"]["flops"] == second["dense"]["flops"] > second["pruned"]["flops"]


def test_an_expert_keeps_a_width_that_the_grouped_product_takes(prune_spec, tmp_path):
    tiny.language_model("qwen3_moe").save(tmp_path / "mixture")
    result = prunelab.run(prune_spec, model="mixture", method=None, structure="channels", sparsity=0.2)
    assert result["pruned"]["widths"] == [12, 12]
