"""Wanda and SparseGPT beside llm-compressor: time, peak memory and perplexity, on the same model and tokens.

python -m venv peer && peer/bin/pip install "llmcompressor==0.14.*"  # later releases have neither method
python benchmarks/weights.py --data DATA --peer peer/bin/python

Each side runs in a process of its own. The clock covers the pruning call, with the model already loaded.
Memory is given for the whole process and for that call, since loading alone can set the first. It needs Linux.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path

from common.resident import take_peak_mib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="holds text/c4-sample.txt and text/wikitext2-test.txt")
parser.add_argument("--peer", help="a Python that has llmcompressor; without it only prunelab runs")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--methods", default="wanda,sparsegpt", help="also dense and magnitude")
parser.add_argument("--pattern", default="0:0", help="2:4, or 0:0 for unstructured")
parser.add_argument("--windows", type=int, default=16)
parser.add_argument("--window", type=int, default=512)
parser.add_argument("--polish-steps", type=int)
parser.add_argument("--no-perplexity", action="store_true")
parser.add_argument("--side", help=argparse.SUPPRESS)
args = parser.parse_args()


def windows_of(tokenizer, name, count):
    import torch

    text = (args.data / "text" / name).read_text(encoding="utf-8")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(tokens[: count * args.window]).view(count, args.window)


def prepare_ours(model, tokenizer, windows, method, device):
    from prunelab.calibration.batches import Calibration, windows_per_batch
    from prunelab.hardware.kernels import use_fast_linears
    from prunelab.models.kinds.language import LanguageModel
    from prunelab.specs.steps import UnstructuredSpec
    from prunelab.steps.base import StepInputs
    from prunelab.steps.unstructured import UnstructuredStep

    settings = {"method": "magnitude", "sparsity": 0} if method == "dense" else {"method": method, "sparsity": 0.5}
    settings |= {} if args.pattern == "0:0" or method == "dense" else {"pattern": args.pattern}
    settings |= {} if args.polish_steps is None else {"polish_steps": args.polish_steps}
    batch_size = windows_per_batch("cpu" if device.type == "cpu" else "gpu", args.window)

    def prune():
        use_fast_linears(model.requires_grad_(False))
        ours = LanguageModel(model, tokenizer)
        step = UnstructuredStep(
            UnstructuredSpec(**settings), StepInputs(lambda: Calibration(windows, batch_size), device)
        )
        step.apply(ours, step.check(ours, set()).tensors)

    return prune


def prepare_peer(model, tokenizer, windows, method, device):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.pruning import SparseGPTModifier, WandaPruningModifier

    modifier = {"wanda": WandaPruningModifier, "sparsegpt": SparseGPTModifier}[method]
    recipe = modifier(sparsity=0.5, mask_structure=args.pattern, targets=["Linear"], ignore=["re:.*lm_head"])
    data = Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": (windows >= 0).long().tolist()})
    sizes = {"num_calibration_samples": len(windows), "max_seq_length": args.window}
    return lambda: oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, **sizes)


def measure(side, method):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    calibration, test = (
        windows_of(tokenizer, "c4-sample.txt", args.windows),
        windows_of(tokenizer, "wikitext2-test.txt", 16),
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    prune = {"prunelab": prepare_ours, "llm-compressor": prepare_peer}[side](
        model, tokenizer, calibration, method, device
    )
    loading, start = take_peak_mib(), time.perf_counter()
    prune()
    seconds, pruning = time.perf_counter() - start, take_peak_mib()
    weights = [each for name, each in model.named_parameters() if ".layers." in name and each.dim() == 2]
    zeros = sum(int((each == 0).sum()) for each in weights) / sum(each.numel() for each in weights)
    figures = {"seconds": round(seconds, 1), "peak_mib": max(loading, pruning), "pruning_mib": pruning, "zeros": zeros}
    if not args.no_perplexity:
        with torch.no_grad():
            losses = [float(model.to(device)(row[None], labels=row[None]).loss) for row in test.to(device)]
        figures["perplexity"] = round(math.exp(sum(losses) / len(losses)), 2)
    return figures


def in_own_process(python, side, method):
    command = [python, __file__, *sys.argv[1:], "--side", side, "--methods", method]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    figures = json.loads(done.stdout.splitlines()[-1])
    print(f"{method} {args.pattern} {side}: {figures}", flush=True)
    return figures


if args.side:
    print(json.dumps(measure(args.side, args.methods)))
else:
    for name in args.methods.split(","):
        ours = in_own_process(sys.executable, "prunelab", name)
        if args.peer:
            print(f"  {in_own_process(args.peer, 'llm-compressor', name)['seconds'] / ours['seconds']:.2f}× as fast")
