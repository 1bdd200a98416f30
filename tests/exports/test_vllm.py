"""Each kind of export, opened by vLLM's own code. One process opens them all, since importing it takes a while."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from filelock import FileLock
from safetensors.torch import load_file, save_file

import prunelab
from prunelab.models.kinds.language import load_language_model
from prunelab.models.source import locate
from tests import tiny

pytestmark = pytest.mark.slow
TYPES = ("W4A16", "W8A16", "FP8", "NVFP4", "NVFP4A16")
# vLLM's attention takes no head of under 32 channels, and its experts no hidden size that 128 does not divide.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHAPES = {
    "llama": {"head_dim": 32},
    "qwen2": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, "moe_intermediate_size": 128},
    "qwen2_moe": {
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "mixtral": EXPERTS | {"head_dim": 32},
    "granitemoe": EXPERTS | {"head_dim": 32, "attention_multiplier": 0.1},
}
FEWER_EXPERTS = {"structure": "experts", "sparsity": 0.25}
CASES = {
    **{f"{family}-{name}": (family, name, {}) for family in ("llama", "qwen3_moe") for name in TYPES},
    "mixtral-fewer-experts": ("mixtral", "NVFP4", FEWER_EXPERTS),
    "granitemoe-fewer-experts": ("granitemoe", "W4A16", FEWER_EXPERTS),
    "granitemoe-streamed": ("granitemoe", "FP8", {"stream": "always"}),
    "shared-expert-streamed": ("qwen2_moe", "NVFP4A16", {"stream": "always"}),
    "skipped-layers": ("mixtral", "W4A16", {"skip": ["layers.0.self_attn.k_proj", "layers.1.mlp.experts.down_proj"]}),
    "qwen2-fewer-heads": ("qwen2", "W4A16", {"structure": "heads", "sparsity": 0.5}),
    "gemma3-with-vision": ("gemma3", "W4A16", {}),
    "llava-with-vision": ("llava", "FP8", {}),
}
TOKENS = tiny.tokens(1, 24)


def with_vision(family):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision |= {"image_size": 16, "patch_size": 4, "hidden_act": "gelu_pytorch_tanh"}
    text = WIDE | {"vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2, "head_dim": 32}
    own = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_source(family, folder):
    module = tiny.language_model(family, **WIDE | SHAPES[family]).module if family in SHAPES else with_vision(family)
    for parameter in tiny.with_random_vectors(module.requires_grad_(False)).parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.06)
    module.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    # Published checkpoints have this level in their towers' names, and vLLM needs it.
    tensors = load_file(file := folder / "model.safetensors")
    renamed = {
        re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key): tensors[key].clone()
        for key in tensors
    }
    save_file(renamed, file, {"format": "pt"})


@pytest.fixture(scope="module")
def exports(common_folder):
    if not (packages := os.environ.get("PRUNELAB_VLLM")) and os.environ.get("PRUNELAB_REQUIRE_VLLM") != "1":
        pytest.skip("set PRUNELAB_VLLM to a folder with vLLM's wheel and what it imports, as .ci/run does")
    folder = common_folder / "vllm"
    with FileLock(common_folder / "vllm.lock"):
        if not folder.exists():
            reading = {"kind": "prune", "calibration": "builtin", "calibration_samples": 4, "window": 64}
            for family in {family for family, *_ in CASES.values()}:
                save_source(family, folder / family)
            for name, (family, kind, settings) in CASES.items():
                places = {"model": folder / family, "out": folder / name, "runs_dir": folder / "runs"}
                prunelab.run(reading | settings, quantise=kind, device="cpu", **places)
            save_file({"tokens": TOKENS[0]}, folder / "tokens")
            line = [sys.executable, Path(__file__).with_name("in_vllm.py"), "tokens", *CASES]
            # -P keeps this folder's tokenizers.py from standing in for the library.
            subprocess.run(
                [line[0], "-P", *line[1:]], cwd=folder, env=os.environ | {"PYTHONPATH": packages}, check=True
            )
    return folder


@pytest.mark.parametrize("name", CASES)
def test_vllm_computes_what_was_measured_on_as_many_cards_as_the_card_says(name, exports):
    error = exports / f"{name}.error"
    assert not error.exists(), error.read_text()
    found = load_file(exports / f"{name}.vllm")
    models = (load_language_model(locate(str(exports / each)), torch.float32) for each in (name, CASES[name][0]))
    ours, original = (model.logits(TOKENS)[0] for model in models)
    # A last digit may send an activation to another level, which then changes that token and the later ones.
    by_token = (found["logits"] - ours).norm(dim=1) / (original - ours).norm(dim=1)
    assert by_token.median() < 0.01 and by_token.max() < (1 if CASES[name][1] in ("FP8", "NVFP4") else 0.01)
    record = json.loads((exports / name / "prunelab.json").read_text())
    assert record["tensor_parallel_sizes"] == found["sizes"].tolist()
    assert record["loading"] in (exports / name / "README.md").read_text()
    assert ("version 0.36" in record["loading"]) == (name == "qwen2-fewer-heads")
