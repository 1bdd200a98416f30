import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import prunelab
from prunelab.data.text.windows import TextRequest
from prunelab.errors import InputError
from prunelab.evaluate.perplexity import perplexity
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.models.kinds.language import LanguageModel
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


@pytest.mark.parametrize(
    ("family", "planned", "words"),
    [
        ("qwen3_moe", PlannedChanges(), "--quantise Q4_0"),
        ("gpt2", PlannedChanges(), "c_attn.weight is not in one"),
        ("llama", PlannedChanges(is_stock=False), "--pad"),
    ],
)
def test_what_vllm_could_not_load_is_refused(family, planned, words):
    with pytest.raises(InputError, match=words):
        export_for("compressed-tensors").check(tiny.language_model(family), planned)
