from pathlib import Path

import pytest
import transformers

import prunelab
from prunelab.errors import InputError, SpecError
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.formats import FORMATS
from tests import tiny
from tests.exports import toy_format


def test_a_format_with_a_type_of_its_own_is_one_file_and_one_entry(prune_spec, monkeypatch):
    spec = prune_spec | {"structure": "channels", "method": "reconstruct", "sparsity": 0.3, "quantise": "t5"}
    with pytest.raises(SpecError, match="unknown type"):
        prunelab.load_spec(spec)
    monkeypatch.setitem(FORMATS, "toy", toy_format.TOY)
    for overwrite in (False, True):
        result = prunelab.run(spec, out="small.toy", overwrite=overwrite)
    file = Path("small.toy")
    assert (result["export"]["format"], result["export"]["bytes"]) == ("toy", file.stat().st_size)
    assert set(result["steps"][-1]["types"].values()) == {"T5"}
    weight = toy_format.read(file)["model.layers.0.mlp.down_proj.weight"]
    assert weight.shape == (32, 48)  # 45 channels would be left, but for the format's multiple.
    assert "It opens with `read`." in Path("small.toy.README.md").read_text()


@pytest.mark.parametrize(
    ("name", "family", "hidden", "types", "stock_only", "fixed"),
    [
        ("gguf", "llama", 64, FORMATS["gguf"].types, False, []),
        ("gguf", "qwen3", 40, ["F16", "BF16"], True, []),
        ("gguf", "olmo2", 64, FORMATS["gguf"].types, True, ["vocabulary"]),
        ("gguf", "phi3", 64, FORMATS["gguf"].types, True, ["heads"]),
        ("gguf", "gemma3_text", 64, FORMATS["gguf"].types, True, ["blocks"]),
        ("compressed-tensors", "llama", 96, ["W8A16", "W4A16", "FP8", "NVFP4", "NVFP4A16"], True, []),
        ("compressed-tensors", "llama", 40, ["W8A16", "FP8"], True, []),
        ("onnx", "bert", 40, ["int8"], False, []),
        ("safetensors", "llama", 40, [], False, []),
    ],
)
def test_the_rules_come_from_the_config_alone(name, family, hidden, types, stock_only, fixed):
    config = transformers.AutoConfig.for_model(family, hidden_size=hidden, num_attention_heads=4, num_key_value_heads=4)
    rules = export_for(name).rules(config)
    assert (rules.types, bool(rules.stock_only), list(rules.fixed_structures)) == (types, stock_only, fixed)


def test_an_export_refuses_what_its_rules_rule_out():
    with pytest.raises(InputError, match="cannot have fewer heads"):
        export_for("gguf").check(tiny.language_model("phi3"), PlannedChanges(structures=["heads"]))


def test_a_search_is_offered_whole_types_for_a_speed_and_mixed_ones_for_a_size():
    gguf = FORMATS["gguf"]
    assert gguf.candidates(for_speed=True) == [({"type": "Q8_0"}, 8.5), ({"type": "Q4_0"}, 4.5)]
    for fewest, last in ((0, 21), (4.5, 45)):
        offered = gguf.candidates(for_speed=False, fewest_bits=fewest)
        assert [bits for _, bits in offered] == [tenths / 10 for tenths in range(85, last - 1, -1)]
    assert [bits for _, bits in FORMATS["compressed-tensors"].candidates(for_speed=False)] == [8, 4.125]
    assert FORMATS["safetensors"].candidates(for_speed=False) == []
