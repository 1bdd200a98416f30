"""Compare the two ways to ask for a structured cut: a `sparsity`, and the `keep` list that `shrink` writes.

python benchmarks/pruners.py --model vit --data DATA/cifar10 --work DIR

Each pair has the same widths and calibration. The figure is the mean KL from the original on the last test images.
"""

import argparse
from pathlib import Path

import torch
from common.resumable import run, stage_seconds, step

import prunelab
from prunelab.data.images.loading import load_images
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--cuts", default="channels:0.5,channels:0.8,heads:0.5")
parser.add_argument("--calibration-size", type=int, default=512)
parser.add_argument("--test-size", type=int, default=300)
args = parser.parse_args()

original = load_image_model(locate(args.model))
pixels = original.preprocess(load_images(args.data).test.take(slice(-args.test_size, None)).images())


@torch.no_grad()
def log_probabilities(folder):
    module = prunelab.load_pruned(folder)
    outputs = [module(batch) for batch in pixels.split(100)]
    return torch.cat([getattr(each, "logits", each) for each in outputs]).log_softmax(-1)


def pruned(label, table):
    spec = {"kind": "prune", "model": args.model, "data": args.data, "calibration_size": args.calibration_size}
    result = run(args.work, **spec, test_size=16, steps=[table], out=str(args.work / label))
    kl = torch.nn.functional.kl_div(log_probabilities(result["out"]), reference, reduction="batchmean", log_target=True)
    print(f"{label}: KL {kl:.5f}, {stage_seconds(result)}", flush=True)
    return result["pruned"], float(kl)


reference = log_probabilities(args.model)
for cut in args.cuts.split(","):
    name, sparsity = cut.split(":")
    figures, by_sparsity = pruned(f"{name}-{sparsity}", step(name, float(sparsity)))
    keep = figures["widths" if name == "channels" else "heads"]
    _, by_list = pruned(f"{name}-{sparsity}-keep", {"step": name, "keep": keep})
    print(f"{cut}: keep has {by_list / by_sparsity:.2f} times the KL of sparsity", flush=True)
