"""DistilBERT at half its FLOPs beside Torch-Pruning, and MiniLM at half its bytes beside dropping its last layers.

pip install torch-pruning
python benchmarks/text_structures.py --data DATA --work DIR [classifier] [embedder] [shrunk]

The recipes were chosen on SST-2's training split, and on the half of STS-B that is not tested on.
"""

import argparse
import csv
import re
from pathlib import Path

import numpy as np
import torch
from common.resumable import remembered, run, step

from prunelab.data.text.examples import load_examples
from prunelab.hardware.devices import pick_device
from prunelab.models.inputs import batches_by_shape, stack_examples
from prunelab.models.kinds.encoders import TextClassifier
from prunelab.models.source import locate
from prunelab.results.base import Difference, in_points

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER_STEPS = [step("heads", 0.4), step("channels", 0.56, widths="uneven")]
EMBEDDER_STEPS = [step("vocabulary", 0.5), step("channels", 0.63, samples=3072), step("heads", 0.31, samples=3072)]
EMBEDDER_STEPS += [step("distil", epochs=2)]
CALIBRATION, WEB_SENTENCES = 512, 6000

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("parts", nargs="*", default=["classifier", "embedder", "shrunk"])
parser.add_argument("--data", type=Path, required=True, help="holds sst2/, stsb/ and text/")
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
args = parser.parse_args()


def show(name, result, measure, cost):
    dense, pruned = result["dense"], result["pruned"]
    drop = in_points(Difference(**result["drop"]), "")
    figures = f"{dense[measure]:.4f} → {pruned[measure]:.4f}, drop {drop}"
    print(f"{name}: {pruned[cost] / dense[cost]:.1%} of the {cost}, {figures} on {result['test_size']}", flush=True)


def torch_pruning_figures():
    from common.torch_pruning_peer import VARIANTS, gradients_of, pruned_to

    model = TextClassifier.load(locate(CLASSIFIER)).ready(pick_device("auto"), torch.float32)
    data = load_examples(str(args.data / "sst2"), "label")

    def batches(examples):
        rows, labels = (
            model.encoded([each.text for each in examples]),
            torch.tensor([int(each.gold) for each in examples]),
        )
        return [(stack_examples([rows[place] for place in each]), labels[each]) for each in batches_by_shape(rows, 32)]

    order = np.random.default_rng(0).permutation(len(data.train))[:CALIBRATION]
    gradients, test, figures = (
        gradients_of(model, batches([data.train[place] for place in order])),
        batches(data.test),
        {},
    )
    for variant in VARIANTS:
        if found := pruned_to(model, 0.5, *variant, gradients):
            with torch.no_grad():
                right = sum(int((found[0].logits(rows).argmax(1).cpu() == labels).sum()) for rows, labels in test)
            figures[" ".join(variant)] = found[1], right / len(data.test)
    return figures


def classifier():
    spec = {"kind": "prune", "model": CLASSIFIER, "data": str(args.data / "sst2"), "calibration_size": CALIBRATION}
    show(
        "prunelab",
        run(args.work, **spec, steps=CLASSIFIER_STEPS, out=str(args.work / "distilbert")),
        "accuracy",
        "flops",
    )
    for name, (share, accuracy) in remembered(args.work, "distilbert-peer", torch_pruning_figures).items():
        print(f"Torch-Pruning, {name}: {share:.1%} of the flops, {accuracy:.4f}")


def sentences():
    """Writes a folder with the two halves of STS-B, and a file of texts from the first half and the web."""
    with (args.data / "stsb/dev.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    rows = [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]
    web = re.split(r"(?<=[.?!])\s+|\n", (args.data / "text/c4-sample.txt").read_text(encoding="utf-8"))
    texts = [
        *(text for row in rows[750:] for text in row[:2]),
        *[each for each in web if 20 < len(each) < 200][:WEB_SENTENCES],
    ]
    (halves := args.work / "stsb").mkdir(parents=True, exist_ok=True)
    (calibration := args.work / "sentences.txt").write_text("\n".join(texts), encoding="utf-8")
    for name, half in (("test.csv", rows[:750]), ("train.csv", rows[750:])):
        with (halves / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *half])
    return halves, calibration


def embedder():
    halves, calibration = sentences()
    spec = {"kind": "prune", "model": EMBEDDER, "data": str(halves / "test.csv")}
    ours = run(args.work, **spec, calibration=str(calibration), steps=EMBEDDER_STEPS, out=str(args.work / "minilm"))
    show("prunelab", ours, "spearman", "bytes")
    for gone in (3, 5):  # its embeddings alone are over half of the bytes, so no number of layers is enough
        show(
            f"without the last {gone} layers",
            run(args.work, **spec, steps=[step("blocks", gone / 6, method="last")]),
            "spearman",
            "bytes",
        )


def shrunk():
    """Given only the data and the budget. The held-out examples are those of the recipes."""
    spec = {"kind": "shrink", "model": CLASSIFIER, "data": str(args.data / "sst2"), "use": "channels,heads,blocks"}
    show("shrink", run(args.work, **spec, flops=0.49), "accuracy", "flops")
    halves, calibration = sentences()
    spec = {"kind": "shrink", "model": EMBEDDER, "data": str(halves), "calibration": str(calibration)}
    show("shrink", run(args.work, **spec, size=0.5, use="+vocabulary"), "spearman", "bytes")


for part in args.parts:
    {"classifier": classifier, "embedder": embedder, "shrunk": shrunk}[part]()
