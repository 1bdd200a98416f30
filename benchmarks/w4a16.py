"""W4A16 from prunelab and from llm-compressor's GPTQ: the time to make each, and its perplexity on other text.

pip install --no-deps --target PEER llmcompressor==0.15.0 compressed-tensors==0.20.1 auto-round py-cpuinfo
python benchmarks/w4a16.py --calibration c4-sample.txt --judge wikitext2-test.txt --work DIR --peer-path PEER

Both get the same windows, the same groups and float32 arithmetic, each in a process of its own. A side's time runs from
loading the model to the saved folder; ours includes checking that folder, and leaves out timing it.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

WINDOW, WINDOWS, JUDGED_WINDOWS, GROUP = 512, 96, 24, 64

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--calibration", required=True)
parser.add_argument("--judge", required=True, help="other text")
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--peer-path", default="", help="folders to import llm-compressor and its own pins from")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--sides", default="peer,prunelab", help="also refit, which sets refit = true, and shrink")
parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
args = parser.parse_args()
work = args.work.resolve()


def compress_as_peer():
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    rows, start = np.load(work / "windows.npy"), time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    # Its preset W4A16, but for the group: 128 does not divide this model's rows.
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    recipe = GPTQModifier(config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    data = Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": np.ones_like(rows).tolist()})
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=data,
        recipe=recipe,
        max_seq_length=WINDOW,
        num_calibration_samples=WINDOWS,
    )
    model.save_pretrained(work / "peer", save_compressed=True)
    print(time.perf_counter() - start)


if args.as_peer:
    sys.exit(compress_as_peer())

from common import same_text  # noqa: E402 (the peer's process has other versions)
from common.resumable import remembered, run, seconds_by_stage, step  # noqa: E402

from prunelab.data.text.windows import TextRequest  # noqa: E402

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)


def losses(folder):
    return same_text.losses(folder, args.model, args.judge, WINDOW, JUDGED_WINDOWS)


def peer():
    np.save(work / "windows.npy", TextRequest("text", args.calibration, WINDOWS, seed=0).windows(tokenizer, WINDOW))
    line, environment = [sys.executable, *sys.argv, "--as-peer"], os.environ | {"PYTHONPATH": args.peer_path}
    said = subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return {"seconds": float(said.split()[-1]), "losses": losses(work / "peer")}


def ours(side):
    steps = [step("quantise", type="W4A16", **({"refit": True} if side == "refit" else {}))]
    reading = {"calibration": args.calibration, "calibration_samples": WINDOWS, "window": WINDOW}
    result = run(work, kind="prune", model=args.model, steps=steps, out=str(work / side), **reading)
    assert f"groups of {GROUP}" in result["steps"][0]["summary"]
    stages = seconds_by_stage(result)
    return {"seconds": stages.total() - stages["Timing the export"], "losses": losses(work / side)}


def shrunk():
    """Given only the text and the bytes of our W4A16."""
    size = sum(each.stat().st_size for each in (work / "prunelab").glob("*.safetensors"))
    reading = {"calibration": args.calibration, "calibration_samples": WINDOWS, "window": WINDOW}
    spec = {"kind": "shrink", "model": args.model, "size": size, "export_format": "compressed-tensors"}
    return losses(run(work, **spec, **reading, out=str(work / "shrunk"))["out"])


work.mkdir(parents=True, exist_ok=True)
found = {}
for side in args.sides.split(","):
    if side == "shrink":
        print(f"shrink: {same_text.beside(remembered(work, 'w4a16-shrink', shrunk), found['prunelab']['losses'])}")
        continue
    found[side] = own = remembered(work, f"w4a16-{side}", peer if side == "peer" else lambda side=side: ours(side))
    line = f"{side}: {own['seconds']:.0f} s, perplexity {np.exp(np.mean(own['losses'])):.2f}"
    if side != "peer" and "peer" in found:
        from prunelab.stats import paired_ratio

        ratio, low, high = paired_ratio(np.exp(own["losses"]), np.exp(found["peer"]["losses"]))
        line += f"; {found['peer']['seconds'] / own['seconds']:.2f}× as fast"
        line += f", {ratio:.3f}× [{low:.3f}, {high:.3f}] the perplexity"
    print(line, flush=True)
print(f"dense: perplexity {np.exp(np.mean(remembered(work, 'w4a16-dense', lambda: losses(args.model)))):.2f}")
