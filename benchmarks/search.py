"""The study's search beside a Torch-Pruning loop, and what racing costs in held-out accuracy.

pip install torch-pruning
python benchmarks/search.py --model FINE_TUNED_DIR --data cifar10 [--parts candidate,search,accuracy]
"""

import argparse
import time
from itertools import product

import numpy as np
import torch
from common.images import open_bench
from common.peers import prune_to, right_answers
from common.resumable import remembered

from prunelab.calibration.batches import Batch
from prunelab.data.images.loading import load_images
from prunelab.features import Fusion, selection_hash
from prunelab.optimizers import DungBeetles
from prunelab.results.base import in_points
from prunelab.stats import crossed_effect
from prunelab.steps.structured.scorers import channel_scores
from prunelab.structure.cuts import Cut
from prunelab.study.search import GPU_LAUNCH, RACE_BATCH, Race
from prunelab.tasks.image_evaluator import ChannelEvaluator

TIMED_SEARCH = (10, 10)  # beetles and steps: the defaults
STUDY_SEARCH = (8, 5)  # those of the preset plateau-vit
CLASSES = ("A5", "V1b", "Noise")  # of the accuracy's searches, each with its own seed
PEER_EVERY = 5  # all candidates have the same widths, so the peer's time for some stands for all
TESTED = 1000  # the last of the test split, which no study reaches

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
parser.add_argument("--signal", default="taylor")
parser.add_argument("--sparsity", default="0.5,0.6,0.7,0.8")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--parts", default="candidate,search,accuracy")
parser.add_argument("--work", default="racing", help="keeps the finished searches of the part accuracy")
args = parser.parse_args()

model, roles, decoded = open_bench(args.model, args.data, args.dtype)
grid, on_cpu = [float(each) for each in args.sparsity.split(",")], model.device.type == "cpu"


def losses():
    for batch in decoded(roles.calibration).batches(32):
        yield Batch(batch.pixels, batch.labels).loss(model.logits(batch.pixels))


def cuts(selection):
    return [Cut(torch.as_tensor(kept)) for kept in selection]


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def run_search(feature, sparsity, seed, size, proxy, *, racing):
    """The winner, every distinct selection that was asked for, and the images that were scored."""
    fusion, asked = Fusion(feature, signal, sparsity, seed), {}
    evaluator = ChannelEvaluator(model, proxy, RACE_BATCH["cpu" if on_cpu else "gpu"] if racing else 32, repeated=True)
    race = Race(evaluator, cuts, racing=racing, launch=1 if on_cpu else GPU_LAUNCH)
    beetles = DungBeetles(fusion.lower, fusion.upper, *size, seed)
    while not beetles.done:
        selections = [fusion.select(point) for point in beetles.ask()]
        asked |= {selection_hash(each): each for each in selections}
        beetles.tell(race.costs(selections))
    return fusion.select(beetles.best), list(asked.values()), race.images_scored


def candidate(sparsity):
    proxy, rng = decoded(roles.proxy(0)), np.random.default_rng(0)
    fusion, evaluator = Fusion("A5", signal, sparsity, 0), ChannelEvaluator(model, proxy, 64, repeated=True)
    selections = [fusion.select(rng.uniform(fusion.lower, fusion.upper)) for _ in range(4)]
    ours, fast = timed(lambda: [evaluator.score(cuts(each)).correct for each in selections])
    theirs, slow = timed(lambda: [right_answers(prune_to(model, each), proxy) for each in selections])
    same = np.mean(np.array(ours) == theirs)
    print(f"S={sparsity}: {fast / 4:.2f} s a candidate against {slow / 4:.2f} s, {slow / fast:.2f}×; {same:.1%} alike")


def search(sparsity):
    proxy = decoded(roles.proxy(0))
    (_, asked, scored), fast = timed(lambda: run_search("A5", sparsity, 0, TIMED_SEARCH, proxy, racing=True))
    some = asked[::PEER_EVERY]
    slow = timed(lambda: [right_answers(prune_to(model, each), proxy) for each in some])[1] * len(asked) / len(some)
    work = f"{len(asked)} distinct candidates, {scored / len(asked):.0f} images each"
    print(f"S={sparsity}: {work}: {fast:.1f} s against {slow:.1f} s, {slow / fast:.1f}×", flush=True)


def accuracy():
    tested = ChannelEvaluator(model, decoded(load_images(args.data).test.take(slice(-TESTED, None))), 32)

    def outcome(sparsity, seed, racing):
        def compute():
            proxy = decoded(roles.proxy(seed))
            winner, asked, scored = run_search(CLASSES[seed], sparsity, seed, STUDY_SEARCH, proxy, racing=racing)
            return {"images": scored / len(asked), "correct": tested.score(cuts(winner)).correct.tolist()}

        found = remembered(args.work, f"{args.signal}-{sparsity}-{seed}-{'racing' if racing else 'whole'}", compute)
        name = f"S={sparsity} {CLASSES[seed]} {'with' if racing else 'without'} racing"
        print(f"{name}: {np.mean(found['correct']):.3f}, from {found['images']:.0f} images a candidate", flush=True)
        return found["correct"]

    searches = list(product(grid, range(len(CLASSES))))
    raced, whole = (np.array([outcome(*each, racing) for each in searches], float) for racing in (True, False))
    gain = in_points(crossed_effect(raced - whole).summary(0.05))
    print(f"held-out accuracy: {raced.mean():.3f} with racing, {whole.mean():.3f} without: {gain} points")


signal = channel_scores(args.signal, model.groups, losses)
for part in args.parts.split(","):
    if part == "accuracy":
        accuracy()
    else:
        for each in grid:
            {"candidate": candidate, "search": search}[part](each)
