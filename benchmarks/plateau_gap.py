"""What lifts ViT-Small's plateau off chance: one change at a time, on images that no study is tested on.

python benchmarks/plateau_gap.py --model FITTED --data cifar10 --out gap.json [--also "224 px=FITTED_AT_224"]
"""

import argparse
import json
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from common.images import open_bench
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from prunelab.calibration.batches import Calibration
from prunelab.features import global_widths, top_indices, top_of_each
from prunelab.specs.choices import PAPER_GRID
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.pruner import ChannelPruner
from prunelab.structure.cuts import with_cuts
from prunelab.tasks.image_evaluator import ChannelEvaluator

IMAGES = 500
FLOOR = 1.0  # a sparsity that leaves each block one channel, so that the selection cannot matter
LEAST_WIDTH = 0.01  # of a block under one Top-K

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
parser.add_argument("--also", action="append", default=[], help="NAME=FOLDER of the model, fine-tuned otherwise")
parser.add_argument("--out", type=Path, required=True, help="rows that it already holds are kept")
args = parser.parse_args()


class Plateau:
    def __init__(self, folder):
        self.model, roles, decoded = open_bench(folder, args.data)
        self.known, self.images = decoded(roles.calibration), decoded(roles.proxy_pool.take(slice(-IMAGES, None)))
        calibration = Calibration(self.known.pixels, 32, 32, self.known.labels)
        self.pruner = ChannelPruner(self.model, StepInputs(lambda *_: calibration, self.model.device))

    def accuracy(self, cuts):
        return float(ChannelEvaluator(self.model, self.images, 32).score(cuts).correct.mean())

    @cached_property
    def dense(self):
        return self.accuracy([])

    def by(self, scores, repair="none"):
        return lambda sparsity: self.accuracy(self.pruner.repaired(top_of_each(scores, sparsity), repair))

    def by_norm(self, norm):
        return self.by([norm(group.producers[0].weight, group.weight.T).numpy() for group in self.model.groups])

    def by_one_top_k(self, sparsity):
        scores = self.pruner.scores("magnitude")
        kept = [top_indices(*each) for each in zip(scores, global_widths(scores, sparsity, LEAST_WIDTH), strict=True)]
        return self.accuracy(self.pruner.repaired(kept, "none"))

    def with_new_head(self, sparsity):
        def features(images):
            module = self.model.module
            parts = [module.forward_head(module.forward_features(x), pre_logits=True) for x in images.pixels.split(32)]
            return torch.cat(parts).numpy()

        cuts = self.pruner.repaired(top_of_each(self.pruner.scores("magnitude"), sparsity), "none")
        with with_cuts(self.model.groups, cuts):
            head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
            head.fit(features(self.known), self.known.labels.numpy())
            return float(np.mean(head.predict(features(self.images)) == self.images.labels.numpy()))


def measure(name, plateau, at_sparsity):
    rows = json.loads(args.out.read_text()) if args.out.exists() else {}
    row = rows.setdefault(name, {})
    for column in [each for each in ("dense", *PAPER_GRID, FLOOR) if str(each) not in row]:
        row[str(column)] = plateau.dense if column == "dense" else at_sparsity()(column)
        args.out.write_text(json.dumps(rows, indent=1) + "\n")
    print(name, rows[name], flush=True)


torch.set_grad_enabled(False)
base = Plateau(args.model)
CHANGES = {
    "none": lambda: base.by(base.pruner.scores("magnitude")),
    "L1 norm": lambda: base.by_norm(lambda rows, _: rows.abs().sum(1)),
    "L2 norm over both matrices": lambda: base.by_norm(lambda *both: torch.cat(both, 1).norm(dim=1)),
    "one Top-K over all blocks": lambda: base.by_one_top_k,
    "repair by the mean": lambda: base.by(base.pruner.scores("magnitude"), "mean"),
    "a refitted head": lambda: base.with_new_head,
    "Taylor scores": lambda: base.by(base.pruner.scores("taylor")),
    "repair by least squares": lambda: base.by(base.pruner.scores("magnitude"), "least-squares"),
}
for change, made in CHANGES.items():
    measure(change, base, made)
for change, folder in (each.split("=", 1) for each in args.also):
    other = Plateau(folder)
    measure(change, other, lambda: other.by(other.pruner.scores("magnitude")))  # noqa: B023
