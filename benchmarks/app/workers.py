"""One single-thread CPU worker beside two, on the same study, from the command to its result.

python benchmarks/app/workers.py
"""

import asyncio
import os
import tempfile
import time

import prunelab

os.environ["OMP_NUM_THREADS"] = "1"


async def timed(device, **changes):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as runs:
        spec, start = prunelab.load_spec("plateau-demo", device=device, **changes), time.perf_counter()
        result = await prunelab.wait(await prunelab.start(spec, runs_dir=runs))
        return result["cells"], time.perf_counter() - start


asyncio.run(timed("cpu", features="V1a", seeds=1))  # trains and caches the digits model
(alone, one), (shared, two) = (asyncio.run(timed(device, seeds=6, iterations=10)) for device in ("cpu", "cpu:0,cpu:1"))
print(f"{len(alone)} cells: one worker {one:.1f} s, two {two:.1f} s, {one / two:.2f}×; identical: {alone == shared}")
