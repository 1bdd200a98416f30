"""The memory and time of whole commands, streamed or not, and on one rank or two. It needs Linux.

python benchmarks/streaming.py memory qwen3-4b 6 36 -- prune --quantise Q4_0 --out out.gguf ...
python benchmarks/streaming.py compare MODEL "--stream never" "--stream always" -- prune --quantise Q4_0 ...

`memory` runs the command on a random model of that shape with each count of blocks. `compare` runs it on MODEL with
each set of flags in turn. Private memory is the workers' anonymous memory, which the kernel cannot drop. Resident
memory also counts the libraries and the mapped parts of files.
"""

import sys
import tempfile
from pathlib import Path

from common.commands import compare, measured
from common.large_models import write_random_checkpoint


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


if "--" not in sys.argv:
    sys.exit(__doc__)
split = sys.argv.index("--")
{"memory": memory, "compare": compare}[sys.argv[1]](sys.argv[split + 1 :], *sys.argv[2:split])
