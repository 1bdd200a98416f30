"""GGUF files from prunelab and from `llama-quantize` with an importance matrix, judged by llama.cpp itself.

python benchmarks/gguf_quality.py --data DATA --work DIR [--model ibm-granite/granite-4.0-350m] [--types IQ2_M,Q4_K_M]

Both sides read the same file of calibration text, and start from the converter's unquantised file. PRUNELAB_LLAMA_CPP
must hold the converter and programs that were compiled for this CPU. Tune nothing on the test texts: use
`--texts development`.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from common import broad_text
from common.resumable import remembered, run, stage_seconds

from prunelab.models.kinds.language import load_tokenizer
from prunelab.models.source import locate

WINDOW = 512

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", type=Path, required=True, help="the folder of the public data sets")
parser.add_argument("--work", type=Path, required=True, help="for the files and runs; finished ones are reused")
parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
parser.add_argument("--types", default="IQ2_M,IQ3_XXS,IQ4_XS,Q4_K_M")
parser.add_argument("--windows", type=int, default=64, help=f"of {WINDOW} tokens, to calibrate on")
parser.add_argument("--judged-windows", type=int, default=8, help="of each text")
parser.add_argument("--texts", choices=("test", "development"), default="test")
parser.add_argument("--sides", default="peer,prunelab")
parser.add_argument("--together", action="store_true", help="make all of prunelab's types in one run")
parser.add_argument("--same-embedding", action="store_true", help="also give the peer our type for the embedding")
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


def show(name, file, seconds, peer_file=None):
    kls = judged(file)
    shown = ", ".join(f"{kind} {kl:.4f} ± {error:.4f}" for kind, (kl, error) in kls.items())
    print(f"{name}: {file.stat().st_size / 1e6:.2f} MB in {seconds:.0f} s; KL on {shown}", flush=True)
    if peer_file:
        ratios = ", ".join(f"{kind} {kls[kind][0] / kl:.2f}×" for kind, (kl, _) in judged(peer_file).items())
        print(f"    {file.stat().st_size / peer_file.stat().st_size:.4f}× the peer's bytes; {ratios}", flush=True)


def peer(kind, *flags):
    reading = ["--file", text, "--chunks", args.windows, "--no-ppl", "--parse-special", *SHAPE]
    seconds = made(matrix, lambda path: llama("imatrix", "--model", dense, "--output", path, *reading))
    file = work / f"{'-'.join(['peer', kind, *flags[1:]])}.gguf"
    seconds += made(file, lambda path: llama("quantize", "--imatrix", matrix, *flags, dense, path, kind, threads))
    return file, seconds


def quantise(path, **settings):
    reading = {"calibration": str(text), "calibration_order": "first", "calibration_samples": args.windows}
    result = run(work, kind="prune", model=args.model, out=str(path), window=WINDOW, **reading, **settings)
    print(stage_seconds(result), flush=True)


def ours(kind):
    if args.together:
        seconds = made(work / "together.gguf", partial(quantise, quantise=args.types))
        return work / f"together-{kind}.gguf", seconds
    return (file := work / f"prunelab-{kind}.gguf"), made(file, partial(quantise, quantise=kind))


def with_the_peers_embedding(kind, peer_file):
    """Give our file the peer's type for the embedding, so that only the blocks differ."""
    from gguf import GGUFReader

    (embedding,) = (tensor for tensor in GGUFReader(peer_file).tensors if tensor.name == "token_embd.weight")
    steps = [{"step": "quantise", "type": kind, "embedding_type": embedding.tensor_type.name}]
    return (file := work / f"same-embedding-{kind}.gguf"), made(file, partial(quantise, steps=steps))


converter = [
    sys.executable,
    programs.parents[1] / "convert_hf_to_gguf.py",
    source.path,
    "--outtype",
    "bf16",
    "--outfile",
]
made(dense, partial(output_of, *converter))
# Some more, so that both sides find enough when they tokenise the file again.
text.write_text(broad_text.calibration(args.data, load_tokenizer(source), args.windows + 2, WINDOW), encoding="utf-8")
for kind in args.types.split(","):
    peer_file, peer_seconds = peer(kind)
    show(f"{kind} by llama-quantize", peer_file, peer_seconds)
    if "prunelab" in args.sides:
        show(f"{kind} by prunelab", *ours(kind), peer_file)
    if args.same_embedding:
        show(f"{kind} by prunelab, with the peer's embedding", *with_the_peers_embedding(kind, peer_file), peer_file)
for file in args.also:
    show(file.name, file, 0)
