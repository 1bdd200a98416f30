"""Every causal family that both transformers and llama.cpp's converter know, from a tiny checkpoint to llama.cpp.

python -m tests.families.gguf_sweep WORK [FAMILY ...]

Each is quantised to a preset, and must then give the measured model's logits in llama.cpp, or be refused clearly. The
results stay in WORK, and the sweep goes on where it stopped.
"""

import argparse
import gc
import json
import math
import re
import subprocess
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import transformers

import prunelab
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.exports.gguf import GGUFExport
from prunelab.exports.gguf.converter import SCRIPT, find_converter
from prunelab.exports.side_files import rewrite_json
from prunelab.probe.servers.process import find_program
from tests import tiny
from tests.exports import tokenizers
from tests.families import language

RECIPE = {"quantise": "Q4_K_M", "calibration": "builtin", "calibration_samples": 8, "window": 32}
# These are shares of the KL divergence from a model that knows nothing.
MAX_RUNTIME_KL, MAX_QUANTISING_KL = 0.002, 0.05
VERIFY = GGUFExport.verify
VOCABULARY = tokenizers.SIZE + 28
# llama.cpp's groups have 32 weights, and its sliding windows are not all transformers'.
SIZES = {key: 32 for key, size in language.SIZE_OF.items() if size == 16}
SIZES |= dict.fromkeys(("mamba_d_head", "mamba_head_dim"), 16) | dict.fromkeys(("sliding_window", "index_topk"), 128)
SIZES |= {key: VOCABULARY for key, size in language.SIZE_OF.items() if size == tiny.VOCABULARY}
# With more value heads than key heads, the converter permutes the columns of Qwen3.5's output projection.
SIZES |= {"linear_num_key_heads": 2}
# llama.cpp knows these families only as their publishers configure them, which the configs' defaults do not.
NORMALISED = {"norm_topk_prob": True}
SIGMOID = {"scoring_func": "sigmoid"}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
QWEN3_5 = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "head_dim": 32, "rope_parameters": ROTARY}
GEMMA_4 = language.SHARING | {"hidden_size_per_layer_input": 32}
SETTINGS = {
    "qwen3_moe": NORMALISED,
    **dict.fromkeys(("deepseek_v3", "glm_moe_dsa", "minimax_m2", "dots1", "exaone_moe"), SIGMOID),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), QWEN3_5),
    **{family: {f"text_config.{key}": each for key, each in QWEN3_5.items()} for family in ("qwen3_5", "qwen3_5_moe")},
    "bamba": {"attn_layer_indices": [1, 3]},
    "bloom": {"seq_length": 256},
    "gemma2": {"query_pre_attn_scalar": 8},
    "gemma4": {f"text_config.{key}": each for key, each in GEMMA_4.items()},
    "gemma4_text": GEMMA_4,
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "phi": {"intermediate_size": 128},
}
# Published configs have these keys, which the converter reads and transformers no longer saves so.
PUBLISHED = {
    "gpt2": {"n_ctx": 256},
    "cohere2": {"rotary_pct": 1.0},
    "falcon_h1": {"head_dim": 8},
    "gpt_neox": {"rotary_pct": 0.25},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "minimax_m2": {"rotary_dim": 8},
}
GLM_TOKENS = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"]
# The converter knows a tokenizer by a hash of its tokens, so it is told how the tiny one splits text.
WRAPPER = """
import runpy, sys
sys.path[:0] = [{folder!r}, {folder!r} + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
runpy.run_path({script!r}, run_name="__main__")
"""


def converter_for_tiny_tokenizers(folder):
    script = find_converter()
    (wrapper := Path(folder, SCRIPT)).write_text(WRAPPER.format(folder=str(script.parent), script=str(script)))
    return wrapper


def families():
    """Those whose class the converter's code names."""
    text = "".join(path.read_text() for path in (find_converter().parent / "conversion").glob("*.py"))
    known = set(re.findall(r'"(\w+)"', text))
    return [family for family in language.families() if language.class_of(family).__name__ in known]


@torch.no_grad()
def store(family, folder):
    """Return how far the model's predictions are from knowing nothing, as a KL divergence."""
    module = language.built(family, SIZES, SETTINGS.get(family, {}))
    for weight in module.parameters():
        if weight.dim() > 1:  # wider than the usual start, so that outputs depend on the context
            weight.normal_(std=0.15)
    spread = _divergence_from_uniform(tiny.with_random_vectors(module))
    module.to(torch.bfloat16).save_pretrained(folder)
    rewrite_json(folder / "config.json", lambda config: config | PUBLISHED.get(family, {}))
    is_sentencepiece = re.search(r"gemma|^phi3|^ernie|^minicpm3|^jamba", family)
    tokenizer = tokenizers.tokenizer("Gemma" if is_sentencepiece else "GPT2")
    tokenizer.add_tokens(GLM_TOKENS, special_tokens=True)
    tokenizer.add_tokens([f"<unused{number}>" for number in range(VOCABULARY - len(tokenizer))], special_tokens=True)
    tokenizer.save_pretrained(folder)
    if is_sentencepiece:
        import sentencepiece

        with (folder / "tokenizer.model").open("wb") as file:
            sentences = iter(BUILT_IN_TEXT.read_text(encoding="utf-8").splitlines())
            settings = {"model_type": "bpe", "byte_fallback": True, "vocab_size": tokenizers.SIZE, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **settings)
    return spread


def _divergence_from_uniform(module):
    log_probs = module(input_ids=tiny.tokens(2, 32), use_cache=False).logits.log_softmax(-1)
    return float((log_probs.exp() * log_probs).sum(-1).mean()) + math.log(log_probs.shape[-1])


def verify_in_floats(export, model, path, setup):
    """llama.cpp rounds the activations of quantised layers, and that noise would hide a small fault. So after the usual
    check, llama.cpp's own quantiser expands the file to float32, and that copy gives the figure."""
    VERIFY(export, model, path, setup)
    expanded = path.parent.parent / "expanded.gguf"
    line = [find_program("llama-quantize"), "--allow-requantize", path, expanded, "F32"]
    subprocess.run(line, capture_output=True, check=True)
    return VERIFY(export, model, expanded, setup)


def run(source, folder, **recipe):
    spec = {"kind": "prune", "model": str(source), "out": str(folder / "out.gguf"), "device": "cpu", "overwrite": True}
    with (
        mock.patch("prunelab.exports.gguf.converter.find_converter", lambda: converter_for_tiny_tokenizers(folder)),
        mock.patch.multiple(GGUFExport, speeds=lambda *_: [], verify=verify_in_floats),
    ):
        return prunelab.run(spec | recipe, runs_dir=folder / "runs")


def try_family(family):
    """`passed`, `inexact`, `refused`, `not built` or `failed`, and what there is to say of it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            spread = store(family, folder / "tiny")
        except Exception as error:
            return "not built", str(error)
        try:
            result = run(folder / "tiny", folder, **RECIPE)
        except Exception as error:
            events = "".join(path.read_text() for path in folder.glob("runs/*/events/*"))
            is_refusal = isinstance(error, prunelab.InputError) and '"event": "block"' not in events
            return ("refused", str(error)) if is_refusal else ("failed", traceback.format_exc())
        kl, loss = result["export"]["check"]["kl"], result["general"]["kl"]
        said = f"KL {kl:.2g} in llama.cpp and {loss:.2g} from the original, of {spread:.2g}. {result['notes']}"
        if loss > MAX_QUANTISING_KL * spread:
            return "failed", said
        # Tensors that are rounded without calibration are not rounded in the measured model.
        if kl < (MAX_QUANTISING_KL if "no plain copy" in said else MAX_RUNTIME_KL) * spread:
            return "passed", said
        # Where llama.cpp computes the family a little differently, that is no fault of the quantising.
        unquantised = run(folder / "tiny", folder, quantise="F16")["export"]["check"]["kl"]
        return "inexact" if unquantised > kl / 4 else "failed", said


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("families", nargs="*", help="these are tried anew")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for family in args.families or families():
        if args.families or not (args.work / f"{family}.json").exists():
            gc.freeze()  # or each run spends seconds collecting among the libraries' objects
            outcome, said = try_family(family)
            (args.work / f"{family}.json").write_text(json.dumps([outcome, said]))
            print(family, outcome, said[:300], flush=True)
    counts = Counter(json.loads(path.read_text())[0] for path in args.work.glob("*.json"))
    print(dict(counts))
    raise SystemExit("failed" in counts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main()
