"""GGUF files from prunelab and from `llama-quantize` with an importance matrix, judged by llama.cpp itself.

python benchmarks/gguf_quality.py --calibration c4-sample.txt --judge wikitext2-test.txt --work DIR
    [--model HuggingFaceTB/SmolLM2-360M-Instruct] [--types IQ4_NL,Q4_0,Q4_K_M] [--sides peer,prunelab]

Both sides read the same file of calibration text. Ours has the same type, or for Q4_K_M a tenth fewer bytes.
"""

import argparse
import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path

from common import same_text
from common.resumable import remembered, run, stage_seconds, step

from prunelab.data.text.windows import TextRequest
from prunelab.models.kinds.language import load_tokenizer
from prunelab.models.source import locate

WINDOW, WINDOWS, JUDGED_WINDOWS = 512, 96, 24
FEWER_BYTES = 0.9

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--calibration", type=Path, required=True)
parser.add_argument("--judge", type=Path, required=True, help="other text")
parser.add_argument("--work", type=Path, required=True, help="for the files and runs; finished ones are reused")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--types", default="IQ4_NL,Q4_0,Q4_K_M")
parser.add_argument("--sides", default="peer,prunelab", help="and shrink")
parser.add_argument("--threads", default=str(len(os.sched_getaffinity(0))))
args = parser.parse_args()

work = args.work.resolve() / Path(args.model).name
work.mkdir(parents=True, exist_ok=True)
text, dense, matrix, logits = (work / name for name in ("calibration.txt", "F16.gguf", "imatrix.gguf", "logits.bin"))
SHAPE = ["--ctx-size", WINDOW, "--batch-size", WINDOW, "--threads", args.threads]


def llama(program, *words):
    line = [Path(os.environ.get("PRUNELAB_LLAMA_CPP", "")) / f"llama-{program}", *words]
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def made(path, make):
    if not path.exists():
        make(draft := path.with_name(f"draft-{path.name}"))
        draft.rename(path)
    return path


def draw_calibration(path):
    tokenizer = load_tokenizer(locate(args.model))
    # One more, so that both sides find enough when they tokenise the file again.
    rows = TextRequest("text", str(args.calibration), WINDOWS + 1, seed=0).windows(tokenizer, WINDOW)
    path.write_text("".join(tokenizer.batch_decode(rows)), encoding="utf-8")


def judged(file):
    reading = ["--file", args.judge, "--chunks", JUDGED_WINDOWS, *SHAPE]
    made(logits, lambda path: llama("perplexity", "--model", dense, "--kl-divergence-base", path, *reading))
    said = llama("perplexity", "--model", file, "--kl-divergence-base", logits, "--kl-divergence", *reading)
    kl, error = map(float, re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", said).groups())
    same = float(re.search(r"Same top p:\s+(\S+)", said)[1])
    return {"bytes": file.stat().st_size, "kl": kl, "error": error, "same_top": same}


def peer(kind):
    start, reading = time.perf_counter(), ["--file", text, "--chunks", WINDOWS, "--no-ppl", *SHAPE]
    made(matrix, lambda path: llama("imatrix", "--model", dense, "--output", path, *reading))
    llama("quantize", "--imatrix", matrix, dense, file := work / f"peer-{kind}.gguf", kind, args.threads)
    print(f"llama.cpp took {time.perf_counter() - start:.0f} s", flush=True)
    return judged(file)


def ours(kind, peer_bytes):
    settings = {"size": int(FEWER_BYTES * peer_bytes)} if kind == "Q4_K_M" else {"type": kind}
    reading = {"calibration": str(text), "calibration_order": "first", "calibration_samples": WINDOWS, "window": WINDOW}
    out = work / f"prunelab-{kind}.gguf"
    result = run(work, kind="prune", model=args.model, steps=[step("quantise", **settings)], out=str(out), **reading)
    print(stage_seconds(result), flush=True)
    return judged(out)


def shrunk(kind, size):
    """Given only the text and the bytes of a type's file. llama.cpp's judge could not follow a smaller vocabulary."""
    reading = {"calibration": str(text), "calibration_samples": WINDOWS, "window": WINDOW}
    out = work / f"shrunk-{size}.gguf"
    print(stage_seconds(run(work, kind="shrink", model=args.model, size=size, out=str(out), **reading)), flush=True)
    files = out, work / f"prunelab-{kind}.gguf"
    return [same_text.losses(each, args.model, args.judge, WINDOW, JUDGED_WINDOWS) for each in files]


def shown(figures):
    size, kl, error, same = figures.values()
    return f"{size / 1e6:.2f} MB, KL {kl:.4f} ± {error:.4f}, same top {same:.1f}%"


made(text, draw_calibration)
if not dense.exists():
    run(work, kind="prune", model=args.model, quantise="F16", out=str(dense))
for kind in args.types.split(","):
    theirs = remembered(work, f"peer-{kind}", lambda kind=kind: peer(kind))
    print(f"{kind} by llama-quantize: {shown(theirs)}", flush=True)
    if "prunelab" in args.sides:
        own = remembered(work, f"prunelab-{kind}", lambda kind=kind, size=theirs["bytes"]: ours(kind, size))
        ratios = f"{own['kl'] / theirs['kl']:.2f}× the KL in {own['bytes'] / theirs['bytes']:.3f}× the bytes"
        print(f"{kind} by prunelab: {shown(own)}; {ratios}", flush=True)
    if "prunelab" in args.sides and "shrink" in args.sides:
        found = remembered(work, f"shrunk-{kind}", partial(shrunk, kind, own["bytes"]))
        print(f"as many bytes by shrink: {same_text.beside(*found)}", flush=True)
