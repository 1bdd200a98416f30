"""GGUF files from prunelab and from `llama-quantize` with an importance matrix, judged by llama.cpp itself.

python benchmarks/gguf_quality.py --data DATA --work DIR [--model ibm-granite/granite-4.0-350m] [--types IQ2_M,Q4_K_M]

Both sides read the same file of calibration text, and start from the converter's unquantised file. PRUNELAB_LLAMA_CPP
must be build/bin of a checkout that was compiled for this CPU. Tune nothing on the test texts: use
`--texts development`.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from functools import partial
from itertools import groupby
from pathlib import Path

from common import broad_text
from common.resumable import remembered, run, stage_seconds
from gguf import GGUFReader

from prunelab.exports.gguf.converter import find_converter
from prunelab.formats import FORMATS
from prunelab.models.kinds.language import load_tokenizer
from prunelab.models.source import locate

WINDOW = 512

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", type=Path, required=True, help="the folder of the public data sets")
parser.add_argument("--work", type=Path, required=True, help="for the files and runs; finished ones are reused")
parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
parser.add_argument("--types", default="IQ2_M,IQ3_XXS,IQ4_XS,Q4_K_M")
parser.add_argument("--windows", type=int, default=64, help=f"of {WINDOW} tokens, to calibrate on")
parser.add_argument("--judged-windows", type=int, default=8, help="of each text; 0 only takes the times")
parser.add_argument("--texts", choices=("test", "development"), default="test")
parser.add_argument("--sides", default="peer,prunelab")
parser.add_argument("--alone", default="", help="types that prunelab also makes in a run of their own, for the time")
parser.add_argument("--same-embedding", action="store_true", help="also give ours the peer's type for the embedding")
parser.add_argument("--also", type=Path, nargs="*", default=[], help="other GGUF files of the model to judge")
args = parser.parse_args()

source, programs = locate(args.model), Path(os.environ["PRUNELAB_LLAMA_CPP"])
threads = os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))
shared = args.work.resolve() / Path(args.model).name
work = shared / f"{args.windows}-windows"
work.mkdir(parents=True, exist_ok=True)
text, dense, matrix = work / "calibration.txt", shared / "BF16.gguf", work / "imatrix.gguf"
SHAPE = ["--ctx-size", WINDOW, "--batch-size", WINDOW, "--threads", threads]


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def llama(program, *words):
    return output_of(programs / f"llama-{program}", *words)


def made(path, make):
    """Return the seconds that it took to make the file."""

    def timed():
        start = time.perf_counter()
        make(path)
        return time.perf_counter() - start

    return remembered(path.parent, path.name, timed)


def kl_on(file, kind, judged_text):
    name = f"{args.texts}-{kind}-{args.judged_windows}"
    (judge := shared / f"{name}.txt").write_text(judged_text, encoding="utf-8")
    logits = shared / f"{name}.logits"
    reading = ["--file", judge, "--chunks", args.judged_windows, *SHAPE, "--kl-divergence-base", logits]
    made(logits, lambda _: llama("perplexity", "--model", dense, *reading))
    said = llama("perplexity", "--model", file, "--kl-divergence", *reading)
    return list(map(float, re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", said).groups()))


def judged(file):
    texts = broad_text.judged_texts(args.data, args.texts)
    name = f"{file.name}-{args.texts}-{args.judged_windows}"
    return remembered(work, name, lambda: {kind: kl_on(file, kind, each) for kind, each in texts.items()})


def show(name, file, peer_file=None):
    if not args.judged_windows:
        return
    kls = judged(file)
    shown = ", ".join(f"{kind} {kl:.4f} ± {error:.4f}" for kind, (kl, error) in kls.items())
    print(f"{name}: {file.stat().st_size / 1e6:.2f} MB; KL on {shown}", flush=True)
    if peer_file:
        ratios = ", ".join(f"{kind} {kls[kind][0] / kl:.2f}×" for kind, (kl, _) in judged(peer_file).items())
        print(f"    {file.stat().st_size / peer_file.stat().st_size:.4f}× the peer's bytes; {ratios}", flush=True)


def peer(kind):
    reading = ["--file", text, "--chunks", args.windows, "--no-ppl", "--parse-special", *SHAPE]
    seconds = made(matrix, lambda path: llama("imatrix", "--model", dense, "--output", path, *reading))
    file = work / f"peer-{kind}.gguf"
    seconds += made(file, lambda path: llama("quantize", "--imatrix", matrix, dense, path, kind, threads))
    return file, seconds


def quantise(path, **settings):
    reading = {"calibration": str(text), "calibration_order": "first", "calibration_samples": args.windows}
    result = run(work, kind="prune", model=args.model, out=str(path), window=WINDOW, **reading, **settings)
    print(stage_seconds(result), flush=True)


def ours(kinds, name, **settings):
    """Return each type's file, and the seconds of the one run that made them all."""
    out = work / f"{name}-{len(kinds)}-{kinds[0]}.gguf"
    seconds = made(out, partial(quantise, quantise=",".join(kinds), **settings))
    return dict(zip(kinds, map(out.with_name, FORMATS["gguf"].file_names(out.name, kinds)), strict=True)), seconds


def embedding_type(file):
    return next(each.tensor_type.name for each in GGUFReader(file).tensors if each.name == "token_embd.weight")


def compare(kinds, name, **settings):
    files, seconds = ours(kinds, name, **settings)
    print(f"{name}: {', '.join(kinds)} in {seconds:.0f} s", flush=True)
    for kind, file in files.items():
        show(f"{kind} by {name}", file, peers[kind])


made(dense, partial(output_of, sys.executable, find_converter(), source.path, "--outtype", "bf16", "--outfile"))
# Some more, so that both sides find enough when they tokenise the file again.
text.write_text(broad_text.calibration(args.data, load_tokenizer(source), args.windows + 2, WINDOW), encoding="utf-8")
peers = {}
for kind in args.types.split(","):
    peers[kind], seconds = peer(kind)
    print(f"llama-imatrix and llama-quantize: {kind} in {seconds:.0f} s", flush=True)
    show(f"{kind} by llama-quantize", peers[kind])
for kind in filter(None, args.alone.split(",")):
    compare([kind], "prunelab")
if "prunelab" in args.sides:
    compare(list(peers), "prunelab")
if args.same_embedding:
    for name, kinds in groupby(peers, lambda kind: embedding_type(peers[kind])):
        compare(list(kinds), "same-embedding", embedding_type=name)
for file in args.also:
    show(file.name, file)
