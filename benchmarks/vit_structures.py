"""A ViT at 40% of its FLOPs with no gradient step, and at 30% with distillation, beside Torch-Pruning.

pip install torch-pruning
prunelab finetune --model timm/vit_small_patch16_224.augreg_in21k_ft_in1k --data DATA/cifar10 --image-size 112 \\
    --train-size 6400 --epochs 1 --learning-rate 1e-4 --out vit
python benchmarks/vit_structures.py --model vit --data DATA/cifar10 --work DIR

The recipes and the peer's variant were chosen on development images. The figures are from the last 3,000 test images.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common.resumable import remembered, run, stage_seconds, step

from prunelab.calibration.batches import Calibration
from prunelab.data.images.loading import load_images
from prunelab.evaluate.image_splits import split_images
from prunelab.hardware.devices import pick_device
from prunelab.models.kinds.image import load_image_model
from prunelab.models.source import locate
from prunelab.results.base import in_points
from prunelab.specs.steps import DistilSpec
from prunelab.stats import crossed_effect
from prunelab.steps.base import StepInputs
from prunelab.steps.distil import DistilStep
from prunelab.structure.flops import flops

CALIBRATION, DEVELOPMENT = 1024, 1000
DISTIL = {"epochs": 2, "samples": 13600}
RECIPES = {
    0.4: [
        step("heads", 0.375, unit="channels", samples=2048),
        step("channels", 0.55, samples=2560),
        step("tokens", 0.28),
    ],
    0.3: [
        step("heads", 0.5, unit="channels"),
        step("channels", 0.64),
        step("tokens", 0.36),
        step("distil", **DISTIL),
    ],
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", required=True)
parser.add_argument("--data", required=True)
parser.add_argument("--work", type=Path, required=True, help="for the models and runs; finished ones are reused")
parser.add_argument("--sides", default="prunelab,shrink,peer")
parser.add_argument("--shares", default="0.4,0.3")
args = parser.parse_args()

device, source, data = pick_device("auto"), locate(str(Path(args.model).resolve())), load_images(args.data)
dense = load_image_model(source).ready(device, torch.float32)
roles = split_images(data, source.record["training"], DEVELOPMENT, CALIBRATION, 0)


def decoded(split):
    return dense.preprocess(split.images()), torch.as_tensor(split.labels)


held_out = cache(lambda: decoded(data.test.take(slice(-3000, None))))


@torch.no_grad()
def correct(model, pixels, labels):
    return (torch.cat([model.logits(each).argmax(1).cpu() for each in pixels.split(100)]) == labels).tolist()


def measured(model):
    share = flops(model.module, model.traced_pass) / flops(dense.module, dense.traced_pass)
    return {"flops": share, "correct": correct(model, *held_out())}


def ours(share):
    spec = {"kind": "prune", "model": args.model, "data": args.data, "test_size": DEVELOPMENT}
    result = run(args.work, **spec, steps=RECIPES[share], out=str(args.work / f"vit-{share}"))
    print(stage_seconds(result), flush=True)
    return measured(load_image_model(locate(result["out"])).ready(device, torch.float32))


def shrink(share):
    """Given only the budget. It distils where the recipe does."""
    use = "channels,heads,blocks,tokens" + ",distil" * (RECIPES[share][-1]["step"] == "distil")
    spec = {"kind": "shrink", "model": args.model, "data": args.data, "flops": share, "use": use}
    result = run(args.work, **spec, out=str(args.work / f"shrunk-{share}"))
    print(stage_seconds(result), flush=True)
    return measured(load_image_model(locate(result["out"])).ready(device, torch.float32))


def peer(share):
    """Its best variant on the development images, and then the same distillation."""
    from common.torch_pruning_peer import VARIANTS, gradients_of, pruned_to

    pixels, labels = decoded(roles.calibration)
    gradients = gradients_of(dense, zip(pixels.split(64), labels.split(64), strict=True))
    tried = {variant: found[0] for variant in VARIANTS if (found := pruned_to(dense, share, *variant, gradients))}
    development = decoded(roles.held_out)
    variant = max(tried, key=lambda each: sum(correct(tried[each], *development)))
    if RECIPES[share][-1]["step"] == "distil":
        examples = Calibration(decoded(roles.for_calibration(DISTIL["samples"]))[0])
        inputs = StepInputs(lambda: examples, device, earlier_calibrations=lambda: [Calibration(pixels)])
        distil = DistilStep(DistilSpec(trains="blocks", **DISTIL), inputs)
        distil.prepare(dense)
        distil.apply(tried[variant], distil.check(tried[variant], set()).tensors)
    return measured(tried[variant]) | {"variant": variant}


before = np.array(remembered(args.work, "vit-dense", lambda: measured(dense))["correct"], float)
print(f"dense: {before.mean():.4f}")
for share in map(float, args.shares.split(",")):
    for side in args.sides.split(","):
        found = remembered(
            args.work,
            f"vit-{share}-{side}",
            lambda s=share, f={"prunelab": ours, "shrink": shrink, "peer": peer}[side]: f(s),
        )
        drop = in_points(crossed_effect((before - found["correct"])[None]).summary(0.05), "")
        variant = " ".join(found.get("variant", []))
        print(
            f"{side} {variant}: {found['flops']:.1%} of the FLOPs, {np.mean(found['correct']):.4f}, drop {drop}",
            flush=True,
        )
