"""Method reconstruct beside Torch-Pruning's magnitude and Taylor importance, on the same layers and images.

pip install torch-pruning
python benchmarks/channels.py --model FINE_TUNED_DIR --data cifar10
"""

import argparse
import tempfile
import time
from pathlib import Path

from common.images import open_bench
from common.peers import prune_by, right_answers

import prunelab
from prunelab.hardware.kernels import use_fast_linears
from prunelab.results.base import Difference, in_points
from prunelab.runs.events import EventReader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
parser.add_argument("--sparsity", default="0.5,0.7,0.8")
parser.add_argument("--widths", default="uneven")
parser.add_argument("--sides", default="prunelab,peer")
args = parser.parse_args()

for sparsity in map(float, args.sparsity.split(",")):
    if "prunelab" in args.sides:
        with tempfile.TemporaryDirectory() as runs:
            spec, start = {"kind": "prune", "method": "reconstruct", "widths": args.widths}, time.time()
            result = prunelab.run(spec, model=args.model, data=args.data, sparsity=sparsity, runs_dir=runs)
            events = EventReader(Path(result["path"]) / "events").read()
        tested = {event["label"]: event["time"] for event in events if event["event"] == "cell"}
        begun = {event["stage"]: event["time"] for event in reversed(events) if "stage" in event}
        pruning = begun["Testing"] - start - (tested["dense"] - begun["Testing the dense model"])
        dense, pruned, drop = result["dense"], result["pruned"], in_points(Difference(**result["drop"]), "")
        left = {key: pruned[key] / dense[key] for key in ("parameters", "flops", "latency_ms")}
        print(
            f"S={sparsity} reconstruct: {dense['accuracy']:.4f} → {pruned['accuracy']:.4f}, "
            f"drop {drop}; {left['parameters']:.0%} of the parameters, {left['flops']:.0%} of the "
            f"FLOPs, {1 / left['latency_ms']:.2f}× as fast; "
            f"pruned after {pruning:.0f} s, tested after {time.time() - start:.0f} s",
            flush=True,
        )
    if "peer" in args.sides:
        model, roles, decoded = open_bench(args.model, args.data)
        held_out, calibration = decoded(roles.held_out), decoded(roles.calibration)
        for importance in ("magnitude", "taylor"):
            twin = prune_by(model, importance, sparsity, calibration)
            use_fast_linears(twin.module)  # only its accuracy is compared
            print(f"S={sparsity} Torch-Pruning {importance}: {right_answers(twin, held_out).mean():.4f}", flush=True)
