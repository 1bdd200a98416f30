"""A pruned ViT in int8 beside the dense one in float32, both in onnxruntime: accuracy and speed.

python benchmarks/vit_int8.py --model vit --pruned DIR/vit-0.3 --data DATA/cifar10 --work DIR

vit_structures.py makes both models. The figures are from the last 3,000 test images.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from common.resumable import remembered, run, step

from prunelab.data.images.loading import load_images
from prunelab.exports.onnx import opened
from prunelab.hardware.timing import compare_rates, rate_of
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate
from prunelab.results.base import in_points
from prunelab.stats import crossed_effect

TIMED = 128
FURTHER = [step("channels", 0.15), step("tokens", 0.42), step("distil", epochs=1, samples=6400)]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", required=True)
parser.add_argument("--pruned", required=True)
parser.add_argument("--data", required=True)
parser.add_argument("--work", type=Path, required=True, help="for the files and runs; finished ones are reused")
parser.add_argument("--batch-sizes", default="1,32")
parser.add_argument("--further", action="store_true", help="prune it a little more first")
parser.add_argument("--shrink", type=int, metavar="BYTES", help="let shrink make a file of this size instead")
args = parser.parse_args()

name = f"shrunk-{args.shrink}" if args.shrink else "further" if args.further else "pruned"
files = {"dense": args.work / "dense.onnx", "pruned": args.work / f"{name}-int8.onnx"}
shared = {"kind": "prune", "data": args.data, "test_size": 32}
steps = [*FURTHER * args.further, step("quantise", type="int8", samples=256)]
run(args.work, **shared, model=args.model, out=str(files["dense"]))
if args.shrink:
    run(args.work, kind="shrink", model=args.model, data=args.data, size=args.shrink, out=str(files["pruned"]))
else:
    run(args.work, **shared, model=args.pruned, steps=steps, out=str(files["pruned"]))

held_out = load_images(args.data).test.take(slice(-3000, None))
pixels = load_image_model(locate(str(Path(args.model).resolve())), weights=False).preprocess(held_out.images())
sessions = {name: opened(file) for name, file in files.items()}


def correct(session):
    return (torch.cat([session(each).argmax(1) for each in pixels.split(32)]).numpy() == held_out.labels).tolist()


def rates(session, size):
    return {"images": rate_of(TIMED, lambda: [session(each) for each in pixels[:TIMED].split(size)])}


right = {
    name: torch.tensor(remembered(args.work, files[name].stem, partial(correct, each))).double()
    for name, each in sessions.items()
}
for name, file in files.items():
    print(f"{name}: {file.stat().st_size / 1e6:.1f} MB, accuracy {right[name].mean():.4f}")
print("drop", in_points(crossed_effect((right["dense"] - right["pruned"]).numpy()[None]).summary(0.05), ""))
for size in map(int, args.batch_sizes.split(",")):
    (speed,) = compare_rates(*(partial(rates, each, size) for each in sessions.values()))
    ratio = f"{speed.speedup:.2f}× [{speed.low:.2f}, {speed.high:.2f}]"
    print(f"batch {size}: {speed.dense:.0f} → {speed.pruned:.0f} images a second, {ratio}")
