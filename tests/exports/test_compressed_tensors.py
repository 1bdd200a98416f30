import json
import re
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import load_file

import prunelab
from prunelab.data.text.windows import TextRequest
from prunelab.errors import InputError
from prunelab.evaluate.perplexity import perplexity
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.exports.compressed_tensors import tensors
from prunelab.formats import E2M1, E4M3
from prunelab.hardware.devices import HOST
from prunelab.models.kinds.language import LanguageModel, load_language_model
from prunelab.models.source import locate
from prunelab.quantisation.weights import nearest_float
from tests import tiny


@pytest.mark.slow
@pytest.mark.parametrize(("name", "group", "shard"), [("W4A16", 32, "30kB"), ("W8A16", None, "1GB")])
def test_stock_transformers_loads_the_model_that_was_measured(name, group, shard, prune_spec, tmp_path):
    model = tiny.language_model("qwen2", intermediate_size=256)
    tiny.with_random_vectors(model.module).bfloat16().save_pretrained(tmp_path / "source", max_shard_size=shard)
    model.tokenizer.save_pretrained(tmp_path / "source")
    settings = {"structure": "channels", "method": "magnitude", "perplexity": "builtin", "perplexity_windows": 2}
    result = prunelab.run(prune_spec | settings, model=tmp_path / "source", quantise=name, out="packed")
    config = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]
    assert (config["ignore"], config["config_groups"]["group_0"]["weights"]["group_size"]) == (["lm_head"], group)
    stored = {
        key: each for file in (tmp_path / "packed").glob("*.safetensors") for key, each in load_file(file).items()
    }
    assert {each.dtype for key, each in stored.items() if "_shape" not in key} == {torch.bfloat16, torch.int32}
    assert stored["model.layers.0.mlp.down_proj.weight_packed"].shape == (32, 128 * int(name[1]) // 32)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "packed")
    module(windows := torch.from_numpy(TextRequest("sample", "builtin", 2).windows(tokenizer, 64)))
    again = perplexity(LanguageModel(module, tokenizer), windows, torch.device("cpu"))
    assert again == pytest.approx(result["pruned"]["perplexity"], rel=1e-4)
    assert [each["of"] for each in result["export"]["speeds"]] == ["tokens read", "tokens written"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "FP8"), ("llama", "NVFP4"), ("llama", "NVFP4A16"), ("qwen3_moe", "NVFP4"), ("granitemoe", "FP8")],
)
def test_what_is_measured_includes_the_rounding_of_the_activations(family, name, prune_spec, tmp_path):
    tiny.language_model(family).save(tmp_path / "source")
    spec = {key: value for key, value in prune_spec.items() if key not in ("method", "sparsity")}
    measured = prunelab.run(
        spec, model="source", quantise=name, perplexity="builtin", perplexity_windows=2, out="packed"
    )
    model = load_language_model(locate("packed"), torch.float32)
    windows = torch.from_numpy(TextRequest("sample", "builtin", 2).windows(model.tokenizer, 64))
    assert perplexity(model, windows, HOST) == pytest.approx(measured["pruned"]["perplexity"], rel=1e-4)
    with_rounding = model.logits(windows)
    for module in model.module.modules():
        module._forward_pre_hooks.clear()
        vars(module).pop("forward", None)
    assert torch.allclose(model.logits(windows), with_rounding, atol=1e-4) == (name == "NVFP4A16")
    with pytest.raises(InputError, match="is quantised"):
        prunelab.run(prune_spec, model="packed")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FP8", "NVFP4", "NVFP4A16"])
def test_stock_transformers_opens_a_dense_model_of_small_floats(name, prune_spec, tmp_path):
    model = tiny.language_model()
    model.module.bfloat16()
    model.save(tmp_path / "source")
    prunelab.run(prune_spec, model="source", quantise=name, out="packed")  # It keeps the zeros too.
    theirs = transformers.AutoModelForCausalLM.from_pretrained("packed", dtype=torch.bfloat16)
    theirs(tiny.tokens())
    ours = load_language_model(locate("packed"), torch.bfloat16).module
    for key, weight in ours.state_dict().items():
        assert torch.equal(theirs.state_dict()[key], weight), key
        assert "proj" not in key or (weight == 0).float().mean() >= 0.5


@pytest.mark.slow
def test_a_damaged_expert_fails_the_check_even_if_no_token_reaches_it(prune_spec, tmp_path, monkeypatch):
    tiny.language_model("qwen3_moe").save(tmp_path / "source")
    real, calls = tensors._packed, count()
    monkeypatch.setattr(
        tensors,
        "_packed",
        lambda weight, scale: real(replace(weight, levels=-weight.levels) if next(calls) == 9 else weight, scale),
    )
    with pytest.raises(prunelab.RunError, match="does not load back as it was"):
        prunelab.run(prune_spec, model="source", quantise="NVFP4A16", out="packed")


@given(arrays(np.float32, 64, elements=st.floats(-600, 600, width=32)), st.integers(-12, 0))
def test_small_floats_round_as_torch_and_compressed_tensors_do(values, power):
    x = torch.from_numpy(values) * 2.0**power
    assert torch.equal(nearest_float(x, E4M3), x.clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert torch.equal(nearest_float(x, E2M1), FP4_E2M1_DATA.cast_to_fp4(x.clamp(-6, 6)))


@pytest.mark.parametrize(
    ("shape", "multiple"), [((14336, 32, 8), 1024), ((14336, 28, 4), 512), ((4864, 14, 2), 256), ((1536, 9, 3), 128)]
)
def test_pruned_widths_suit_as_many_cards_as_the_originals(shape, multiple):
    keys = ("intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = transformers.LlamaConfig(hidden_size=128 * shape[1], **dict(zip(keys, shape, strict=True)))
    assert export_for("compressed-tensors").rules(config).width_multiple == multiple


@pytest.mark.slow
def test_a_prune_keeps_the_width_that_two_cards_need(prune_spec, tmp_path):
    tiny.language_model(hidden_size=256, intermediate_size=2048, num_hidden_layers=1).save(tmp_path / "source")
    prunelab.run(
        prune_spec, model="source", structure="channels", method="magnitude", sparsity=0.44, quantise="W4A16", out="a"
    )
    assert json.loads((tmp_path / "a/config.json").read_text())["intermediate_size"] % 256 == 0
    assert "It runs on 1 or 2 cards" in (tmp_path / "a/README.md").read_text()


@pytest.mark.slow
def test_the_gates_of_linear_attention_stay_in_floats(prune_spec, tmp_path):
    sizes = {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    tiny.language_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **sizes).save(
        tmp_path / "source"
    )
    spec = {key: value for key, value in prune_spec.items() if key not in ("method", "sparsity")}
    prunelab.run(spec, model="source", quantise="NVFP4", out="packed")
    stored = {key.partition("linear_attn.")[2]: each for key, each in load_file("packed/model.safetensors").items()}
    assert stored["in_proj_a.weight"].dtype == stored["in_proj_b.weight"].dtype == torch.float32
    # vLLM fuses these two, and keeps one global scale for them.
    for scale in ("weight_global_scale", "input_global_scale"):
        assert stored[f"in_proj_qkv.{scale}"] == stored[f"in_proj_z.{scale}"]
    ignored = json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]["ignore"]
    layers = (f"language_model.model.layers.0.linear_attn.in_proj_{name}" for name in ("a", "b", "z"))
    assert [any(re.match(each[3:], layer) for each in ignored if each[:3] == "re:") for layer in layers] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("family", "planned", "words"),
    [
        ("gpt_oss", PlannedChanges(), "--quantise Q4_0"),
        ("gpt2", PlannedChanges(), "c_attn.weight is neither"),
        ("llama", PlannedChanges(is_stock=False), "--pad"),
    ],
)
def test_what_vllm_could_not_load_is_refused(family, planned, words):
    with pytest.raises(InputError, match=words):
        export_for("compressed-tensors").check(tiny.language_model(family), planned)
