"""The study's search beside a Torch-Pruning loop, on the same candidates.

pip install torch-pruning
python benchmarks/search.py --model FINE_TUNED_DIR --data cifar10 [--parts candidate,search,accuracy]
"""

import argparse
import resource
import time

import numpy as np
import torch
from images import open_bench
from peers import prune_to, right_answers

from prunelab.features.fusion import Fusion, selection_hash
from prunelab.models.cuts import Cut
from prunelab.search.optimizers import DungBeetles
from prunelab.steps.channels.scorers import channel_scores
from prunelab.study.race import Race
from prunelab.study.search import GPU_LAUNCH, RACE_BATCH
from prunelab.tasks.evaluator import Evaluator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
parser.add_argument("--feature", default="A5")
parser.add_argument("--sparsity", type=float, default=0.19)
parser.add_argument("--dtype", default="float32")
parser.add_argument("--parts", default="candidate,search,accuracy")
args = parser.parse_args()

model, roles, decoded = open_bench(args.model, args.data, args.dtype)
magnitude, on_cpu = channel_scores("magnitude", model.groups, list), model.device.type == "cpu"


def cuts(selection):
    return [Cut(torch.as_tensor(kept)) for kept in selection]


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def run_search(seed, proxy, *, racing):
    """The winner, and every distinct selection that was asked for."""
    fusion, asked = Fusion(args.feature, magnitude, args.sparsity, seed), {}
    evaluator = Evaluator(model, proxy, RACE_BATCH["cpu" if on_cpu else "gpu"] if racing else 64, repeated=True)
    race = Race(evaluator, cuts, racing=racing, launch=1 if on_cpu else GPU_LAUNCH)
    beetles = DungBeetles(fusion.lower, fusion.upper, 10, 10, seed)
    while not beetles.done:
        selections = [fusion.select(point) for point in beetles.ask()]
        asked |= {selection_hash(each): each for each in selections}
        beetles.tell(race.costs(selections))
    return fusion.select(beetles.best), list(asked.values())


def candidate():
    proxy, rng = decoded(roles.proxy(0)), np.random.default_rng(0)
    for sparsity in (args.sparsity, 0.7):
        fusion, evaluator = Fusion(args.feature, magnitude, sparsity, 0), Evaluator(model, proxy, 64, repeated=True)
        selections = [fusion.select(rng.uniform(fusion.lower, fusion.upper)) for _ in range(4)]
        ours, fast = timed(lambda: [evaluator.score(cuts(each)).correct for each in selections])  # noqa: B023
        theirs, slow = timed(lambda: [right_answers(prune_to(model, each), proxy) for each in selections])  # noqa: B023
        same = np.mean(np.array(ours) == theirs)
        print(
            f"S={sparsity}: {fast / 4:.2f} s a candidate against {slow / 4:.2f} s, {slow / fast:.2f}×; {same:.1%} alike"
        )


def search():
    proxy = decoded(roles.proxy(0))
    (_, asked), fast = timed(lambda: run_search(0, proxy, racing=True))
    _, slow = timed(lambda: [right_answers(prune_to(model, each), proxy) for each in asked])
    print(f"a whole search, {len(asked)} distinct candidates: {fast:.1f} s against {slow:.1f} s, {slow / fast:.1f}×")


def accuracy():
    held_out, rows = Evaluator(model, decoded(roles.held_out), 64), []
    for seed in range(5):
        winners = [run_search(seed, decoded(roles.proxy(seed)), racing=racing)[0] for racing in (True, False)]
        rows.append([held_out.score(cuts(each)).correct.mean() for each in winners])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"seed {seed}: racing {rows[-1][0]:.4f}, exhaustive {rows[-1][1]:.4f}; peak {peak:.0f} MiB", flush=True)
    print("mean held-out accuracy: racing {:.4f}, exhaustive {:.4f}".format(*np.mean(rows, axis=0)))


for part in args.parts.split(","):
    {"candidate": candidate, "search": search, "accuracy": accuracy}[part]()
