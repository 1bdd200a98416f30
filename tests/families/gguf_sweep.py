"""Every causal family that both transformers and llama.cpp's converter know, from a tiny checkpoint to llama.cpp.

python -m tests.families.gguf_sweep WORK [FAMILY ...]

Each is quantised to a preset, and must then give the measured model's logits in llama.cpp, or be refused clearly. The
results stay in WORK, and the sweep goes on where it stopped.
"""

import argparse
import gc
import json
import re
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
from prunelab.errors import RunError
from prunelab.exports.gguf import GGUFExport
from prunelab.exports.gguf.converter import SCRIPT, find_converter
from tests import tiny
from tests.exports import tokenizers
from tests.families import language

RECIPE = {"quantise": "Q4_K_M", "calibration": "builtin", "calibration_samples": 8, "window": 32}
MAX_KL = 0.02  # Two unrelated models of this kind are about 1 apart.
VOCABULARY = tokenizers.SIZE + 28
# llama.cpp's groups have 32 weights, and its sliding windows are not all transformers'.
SIZES = {key: 32 for key, size in language.SIZE_OF.items() if size == 16}
SIZES |= dict.fromkeys(("mamba_d_head", "mamba_head_dim"), 16) | dict.fromkeys(("sliding_window", "index_topk"), 128)
SIZES |= {key: VOCABULARY for key, size in language.SIZE_OF.items() if size == tiny.VOCABULARY}
# With more value heads than key heads, the converter permutes the columns of Qwen3.5's output projection.
SIZES |= {"linear_num_key_heads": 2}
SETTINGS = {}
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
    module = language.built(family, SIZES, SETTINGS.get(family, {}))
    for weight in module.parameters():
        if weight.dim() > 1:  # wider than the usual start, so that outputs depend on the context
            weight.normal_(std=0.15)
    tiny.with_random_vectors(module).to(torch.bfloat16).save_pretrained(folder)
    is_sentencepiece = re.search(r"gemma|^phi3|^phimoe|^ernie|^minicpm3|^jamba", family)
    tokenizers.tokenizer("Gemma" if is_sentencepiece else "GPT2").save_pretrained(folder)
    if is_sentencepiece:
        import sentencepiece

        with (folder / "tokenizer.model").open("wb") as file:
            sentences = iter(BUILT_IN_TEXT.read_text(encoding="utf-8").splitlines())
            settings = {"model_type": "bpe", "byte_fallback": True, "vocab_size": tokenizers.SIZE, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **settings)


def run(source, folder, **recipe):
    spec = {"kind": "prune", "model": str(source), "out": str(folder / "out.gguf"), "device": "cpu", "overwrite": True}
    with (
        mock.patch("prunelab.exports.gguf.converter.find_converter", lambda: converter_for_tiny_tokenizers(folder)),
        mock.patch.object(GGUFExport, "speeds", return_value=[]),
    ):
        return prunelab.run(spec | recipe, runs_dir=folder / "runs")


def try_family(family):
    """`passed`, `refused`, `not built` or `failed`, and what there is to say of it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            store(family, folder / family)
        except Exception as error:
            return "not built", str(error)
        try:
            result = run(folder / family, folder, **RECIPE)
        except (prunelab.InputError, RunError) as error:
            log = "".join(path.read_text() for path in folder.glob("runs/*/worker.log"))
            # A file that llama.cpp cannot run is no fault of the quantising only if the unquantised one fails too.
            is_crash = re.match(r"quantise \w+: \w+(Error|Exception): ", str(error))
            is_late = isinstance(error, RunError) or "llama.cpp could not" in str(error)
            if is_crash or (is_late and _runs_unquantised(folder / family, folder)):
                return "failed", f"{error}\n{log}"
            return "refused", str(error)
        except Exception:
            return "failed", traceback.format_exc()
        kl = result["export"]["check"]["kl"]
        said = f"KL {kl:.4f} in llama.cpp, and {result['general']['kl']:.3f} from the original. {result['notes']}"
        if kl < MAX_KL:
            return "passed", said
        return "failed" if _runs_unquantised(folder / family, folder, kl / 4) else "inexact", said


def _runs_unquantised(source, folder, max_kl=MAX_KL):
    try:
        return run(source, folder, quantise="F16")["export"]["check"]["kl"] < max_kl
    except (prunelab.InputError, RunError):
        return False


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
