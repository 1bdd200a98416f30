"""The memory and time of whole commands, streamed or not, and on one rank or two. It needs Linux.

python benchmarks/streaming.py memory qwen3-4b 6 36 -- prune --quantise Q4_0 --out out.gguf ...
python benchmarks/streaming.py compare MODEL "--stream never" "--stream always" -- prune --quantise Q4_0 ...
python benchmarks/streaming.py estimate qwen3-8b qwen3-32b llama3-70b

`memory` runs the command on a random model of that shape with each count of blocks. `compare` runs it on MODEL with
each set of flags in turn. Private memory is the workers' anonymous memory, which the kernel cannot drop. Resident
memory also counts the libraries and the mapped parts of files. `estimate` runs nothing: it prints what a dry run
would give on a 24 GB card in a host with 64 GB, if the card had the speeds that are assumed here.
"""

import sys
import tempfile
from pathlib import Path

import torch
from common.commands import compare, measured
from common.large_models import write_config, write_random_checkpoint

from prunelab import load_spec
from prunelab.estimates.duration import DeviceSpeeds, seconds_of
from prunelab.estimates.footprint import workload_for
from prunelab.estimates.space import space_of
from prunelab.models.source import locate

HOST_BYTES, CARD_BYTES = 64 * 10**9, 24 * 10**9
ASSUMED = DeviceSpeeds(forward=100e12, float32=40e12, cholesky=10e12, sweep=lambda rows, _: 60e-6 + 2.5e-9 * rows)
JOBS = ({"quantise": "Q4_0"}, {"sparsity": 0.5}, {"structure": "channels", "sparsity": 0.25})


def memory(words, shape, *counts):
    peaks = []
    for blocks in counts:
        with tempfile.TemporaryDirectory() as name:
            size = write_random_checkpoint(Path(name), shape, int(blocks))
            print(f"{blocks} blocks, {size / 1e9:.2f} GB: ", end="", flush=True)
            peaks.append((size, measured(words, name)[1]))
    if len(peaks) > 1:
        (small, before), *_, (large, after) = peaks
        print(f"Private memory grows by {(after - before) / (large - small):.3f} bytes for each byte of checkpoint.")


def estimate(_, *shapes):
    for shape in shapes:
        with tempfile.TemporaryDirectory() as name:
            write_config(Path(name), shape)
            for job in JOBS:
                spec = load_spec({"kind": "prune", "model": name, "out": "out", "stream": "always"} | job)
                work = workload_for(spec, locate(name, weights=False), torch.device("meta"))
                space = space_of(work, HOST_BYTES, CARD_BYTES)
                sizes = {"checkpoint": work.sizes.weights, **vars(space)}
                shown = ", ".join(f"{key} {size / 1e9:.1f} GB" for key, size in sizes.items())
                print(f"{shape} {job}: {shown}; {seconds_of(work, ASSUMED) / 3600:.1f} h")


if len(sys.argv) < 3:
    sys.exit(__doc__)
split = [*sys.argv, "--"].index("--")
{"memory": memory, "compare": compare, "estimate": estimate}[sys.argv[1]](sys.argv[split + 1 :], *sys.argv[2:split])
