"""vLLM's formats from prunelab and from llm-compressor: the time to make each, and its KL divergence on other text.

pip install --no-deps --target PEER llmcompressor==0.15.0 compressed-tensors==0.20.1 transformers==5.21.0 auto-round \\
    py-cpuinfo
python benchmarks/server_formats.py --data DATA --work DIR --peer-path PEER --type NVFP4 --recipes gptq,gptq+imatrix

Both sides get the same windows, and each computes in its own default dtype. A side's time runs from loading the model
to the saved folder; ours includes checking that folder. Both folders are unpacked by compressed-tensors and run in
float32, with their activations rounded as in vLLM. Tune nothing on the test texts: use `--texts development`.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from common import broad_text
from common.resumable import remembered, run, seconds_by_stage, stage_seconds
from safetensors.torch import load_file, save_file

from prunelab.data.text.windows import TextRequest
from prunelab.models.kinds.language import load_language_model
from prunelab.models.source import locate
from prunelab.stats import paired_ratio

WINDOW = 512

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", type=Path, required=True, help="the folder of the public data sets")
parser.add_argument("--work", type=Path, required=True, help="for the folders and runs; finished ones are reused")
parser.add_argument("--peer-path", default="", help="folders to import llm-compressor and its own pins from")
parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
parser.add_argument("--type", default="NVFP4A16")
parser.add_argument("--recipes", default="gptq", help="the peer's: nearest or gptq, with +imatrix, +awq or +routed")
parser.add_argument("--sides", default="peer,prunelab")
parser.add_argument("--windows", type=int, default=64, help=f"of {WINDOW} tokens, to calibrate on")
parser.add_argument("--judged-windows", type=int, default=8, help="of each text; 0 only takes the times")
parser.add_argument("--texts", choices=("test", "development"), default="test")
parser.add_argument("--clock", choices=("perf_counter", "process_time"), default="perf_counter", help="of `time`")
args = parser.parse_args()

work = args.work.resolve() / Path(args.model).name / f"{args.windows}-windows"
work.mkdir(parents=True, exist_ok=True)
tokenizer, text = transformers.AutoTokenizer.from_pretrained(args.model), work / "calibration.txt"
text.write_text(broad_text.calibration(args.data, tokenizer, args.windows + 2, WINDOW), encoding="utf-8")


def by_peer(recipe, folder):
    np.save(work / "windows.npy", TextRequest("text", str(text), args.windows).windows(tokenizer, WINDOW))
    script = Path(__file__).parent / "common" / "llm_compressor_peer.py"
    line = [sys.executable, script, args.model, args.type, recipe, work / "windows.npy", folder, args.clock]
    environment = os.environ | {"PYTHONPATH": args.peer_path}
    return float(subprocess.run(line, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def by_prunelab(folder):
    reading = {"calibration": str(text), "calibration_order": "first", "calibration_samples": args.windows}
    start = getattr(time, args.clock)()
    result = run(work, kind="prune", model=args.model, quantise=args.type, out=str(folder), window=WINDOW, **reading)
    print(stage_seconds(result), flush=True)
    stages = seconds_by_stage(result)
    return (getattr(time, args.clock)() - start) * (1 - stages["Timing the export"] / stages.total())


@torch.no_grad()
def log_probs(name):
    """Yield each judged window's kind of text, and the model's predictions in its second half."""
    module = load_language_model(locate(str(name)), torch.float32).module
    for kind, judged in broad_text.judged_texts(args.data, args.texts).items():
        for row in torch.tensor(tokenizer.encode(judged[:100_000])[: args.judged_windows * WINDOW]).view(-1, 1, WINDOW):
            yield kind, module(row, logits_to_keep=WINDOW // 2).logits[0].log_softmax(1)


def divergences(folder):
    """Return each window's mean KL divergence, by its kind of text."""
    if not (stored := work.parent / f"{args.texts}-{args.judged_windows}.safetensors").exists():
        save_file({str(number): rows for number, (_, rows) in enumerate(log_probs(args.model))}, stored)
    original, found = load_file(stored), {}
    for number, (kind, got) in enumerate(log_probs(folder)):
        want = original[str(number)]
        found.setdefault(kind, []).append(float((want.exp() * (want - got)).sum(1).mean()))
    return found


def measured(name, make):
    folder = work / f"{args.type}-{name}"
    seconds = remembered(work, folder.name, partial(make, folder))
    judging = f"{folder.name}-{args.texts}-{args.judged_windows}"
    kls = remembered(work, judging, partial(divergences, folder)) if args.judged_windows else {}
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    shown = ", ".join(f"{kind} {np.mean(each):.5f}" for kind, each in kls.items())
    print(f"{args.type} by {name}: {seconds:.0f} s, {size / 1e6:.1f} MB; KL on {shown or 'nothing'}", flush=True)
    return seconds, kls


recipes = args.recipes.split(",") if "peer" in args.sides else []
peers = {recipe: measured(recipe, partial(by_peer, recipe)) for recipe in recipes}
if "prunelab" in args.sides:
    seconds, ours = measured("prunelab", by_prunelab)
    for recipe, (peer_seconds, theirs) in peers.items():
        ratios = (
            "{} {:.2f} [{:.2f}, {:.2f}]".format(kind, *paired_ratio(np.array(ours[kind]), theirs[kind]))
            for kind in ours
        )
        print(f"    as a share of {recipe}: time {seconds / peer_seconds:.2f}; KL on {', '.join(ratios)}")
