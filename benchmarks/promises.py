"""Whether `shrink` keeps its word: --max-drop on held-out images, and --speedup when the export is timed again.

python benchmarks/promises.py --work DIR [drop] [speed]

Each seed divides the digits anew and trains its own small ViT, so the runs share neither a model nor a held-out set.
Both figures are measured here, from the export, and not read from the run.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from common.resumable import remembered, run

import prunelab
from prunelab.data.images.loading import load_images
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate

TRAINED, HELD_OUT = 600, 600  # the other 597 guide the search
MAX_DROP, SPEEDUP, TIMED = 0.02, 2, 32
ROUNDS, PASSES = 80, 10
STEPS = "channels,heads,blocks,tokens"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("parts", nargs="*", default=["drop", "speed"])
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--seeds", type=int, nargs=2, default=[0, 20], metavar=("FIRST", "END"))
args = parser.parse_args()


def fitted(seed):
    folder, digits = args.work / str(seed), load_images("digits")
    if not (folder / "data").exists():
        every = digits.train.followed_by(digits.test)
        every = every.take(np.random.default_rng(seed).permutation(len(every)))
        for number, (image, label) in enumerate(zip(every.images(), every.labels, strict=True)):
            (own := folder / "draft" / ("test" if number < HELD_OUT else "train") / str(label)).mkdir(
                parents=True, exist_ok=True
            )
            image.save(own / f"{number}.png")
        (folder / "draft").rename(folder / "data")
    spec = {"data": str(folder / "data"), "seed": seed}
    rates = {"learning_rate": 3e-3, "head_learning_rate": 3e-3, "train_size": TRAINED, "epochs": 30}
    run(folder, kind="finetune", model="digits-vit", out=str(folder / "dense"), **spec, **rates)
    return folder, spec | {"kind": "shrink", "model": str(folder / "dense"), "use": STEPS}


def shrunk(seed, name, **budget):
    folder, spec = fitted(seed)
    result = run(folder, **spec, **budget, out=str(folder / name))
    test = load_images(spec["data"]).test
    pixels = load_image_model(locate(spec["model"])).preprocess(test.images())
    return result, [prunelab.load_pruned(folder / each) for each in ("dense", name)], pixels, test.labels


@torch.no_grad()
def drop(seed):
    result, models, pixels, labels = shrunk(seed, "within-drop", max_drop=MAX_DROP)
    before, after = (int((model(pixels).argmax(1).numpy() == labels).sum()) for model in models)
    lost, left = (before - after) / len(labels), result["pruned"]["flops"] / result["dense"]["flops"]
    return {"holds": lost <= MAX_DROP, "value": lost, "flops": left, "verdict": result["verdict"]}


@torch.no_grad()
def speed(seed):
    result, models, pixels, _ = shrunk(seed, "twice-as-fast", speedup=SPEEDUP)

    def seconds(model):
        start = time.perf_counter()
        for _ in range(PASSES):
            model(pixels[:TIMED])
        return time.perf_counter() - start

    # A pass takes milliseconds, and a shared machine's speed drifts for seconds at a time.
    ratio = statistics.median(before / after for before, after in (map(seconds, models) for _ in range(ROUNDS)))
    return {"holds": ratio >= SPEEDUP, "value": ratio, "reported": result["speedup"], "verdict": result["verdict"]}


for part in args.parts:
    found = []
    for seed in range(*args.seeds):
        found.append(
            remembered(args.work, f"{part}-{seed}", lambda s=seed, f={"drop": drop, "speed": speed}[part]: f(s))
        )
        print(part, seed, found[-1], flush=True)
    values = [each["value"] for each in found]
    print(f"{part}: {sum(each['holds'] for each in found)} of {len(found)}: {min(values):.3f}-{max(values):.3f}")
