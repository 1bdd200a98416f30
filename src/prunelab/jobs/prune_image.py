"""`prune` for an image model."""

import importlib.util
from functools import partial
from pathlib import Path

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.jobs.adaptive import AdaptivePruner
from prunelab.jobs.context import Cell, Context
from prunelab.jobs.exporting import export_model
from prunelab.jobs.image_bench import ImageBench
from prunelab.models.channels import apply_cuts
from prunelab.models.devices import pick_dtype
from prunelab.models.image import ImageModel
from prunelab.models.latency import flops, milliseconds_in_turns
from prunelab.models.structure import parameter_bytes, parameter_count
from prunelab.specs.jobs import PruneSpec
from prunelab.stats import crossed_effect, rate
from prunelab.verdicts.bits import pack

LATENCY_BATCH = 32


def prune_image(context: Context, spec: PruneSpec) -> Json:
    if spec.onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("--onnx needs its extra. Install it with `pip install onnx onnxscript onnxruntime`.")
    if spec.onnx and spec.dtype not in ("auto", "float32"):
        raise InputError("--onnx exports in float32. Drop --dtype.")
    # float32 also on a GPU, so that the export keeps the precision that the weights came with.
    dtype = pick_dtype("float32" if spec.dtype == "auto" else spec.dtype, context.device)
    bench = ImageBench(context, spec, dtype, searches=spec.method == "auto")
    rebuilds = spec.method in ("reconstruct", "auto")
    repair = spec.repair or ("least-squares" if rebuilds else "none")
    adaptive = AdaptivePruner(bench, spec, repair)
    choice = adaptive.choose() if spec.method == "auto" else None

    def compute(checkpoints: Path) -> Json:
        if choice:
            cuts = adaptive.cuts_of(choice["winner"], checkpoints)
        else:
            uneven = spec.widths == "uneven" if spec.widths else rebuilds
            cuts = bench.pruner.pruned(spec.method, spec.target or 0.0, repair, uneven=uneven, saves=checkpoints)
        context.progress("Testing")
        before, after = (bench.score(each, bench.held_out).correct for each in ([], cuts))
        pruned = bench.model.copy()
        apply_cuts(pruned.groups, cuts)
        costs = _costs(bench, [bench.model, pruned])
        sides: Json = {
            name: {"accuracy": float(right.mean()), "rate": rate(int(right.sum()), len(right))} | cost
            for name, cost, right in zip(("dense", "pruned"), costs, (before, after), strict=True)
        }
        sparsity = 1 - sum(sides["pruned"]["widths"]) / sum(sides["dense"]["widths"])
        drop = crossed_effect((before.astype(float) - after)[None]).summary(0.05)
        result: Json = {"structure": "channels", "method": spec.method, "repair": repair, "sparsity": sparsity}
        result |= sides | {"drop": drop, "test_size": len(after), "notes": _warnings(spec, bench, sides, drop)}
        result["auto"] = choice and {
            "chose": choice["winner"]["trial"],
            "reason": choice["reason"],
            "trials": choice["trials"],
        }
        if spec.out:
            summary = (
                f"{sparsity:.1%} of the inner channels removed. Accuracy {before.mean():.3f} → {after.mean():.3f}."
            )
            result |= export_model(
                context, spec, pruned, bench.record, {"structure": "channels", "sparsity": sparsity}, summary
            )
        return result | {"detail": {"correct": pack(after)}}

    (result,) = context.complete([Cell(f"{spec.method}", "prune", compute, reusable=False)])
    return {key: value for key, value in result.items() if key != "detail"}


def _costs(bench: ImageBench, models: list[ImageModel]) -> list[Json]:
    device = bench.model.device
    pixels = bench.held_out.pixels[: min(LATENCY_BATCH, bench.pruner.batch_size)].to(device)
    latencies = milliseconds_in_turns([(model.module, partial(model.logits, pixels)) for model in models], device)
    return [
        {
            "parameters": parameter_count(model.module),
            "bytes": parameter_bytes(model.module),
            "flops": flops(model.module, partial(model.logits, model.example)),
            "latency_ms": latency,
            "latency_of": f"{len(pixels)} images",
            "widths": [group.width for group in model.groups],
        }
        for model, latency in zip(models, latencies, strict=True)
    ]


def _warnings(spec: PruneSpec, bench: ImageBench, sides: Json, drop: Json) -> list[str]:
    notes = []
    if sides["pruned"]["rate"]["low"] <= bench.chance + 0.01:
        notes.append("The pruned model is at chance. Try a lower sparsity, or --method reconstruct.")
    if spec.max_drop is not None and drop["mean"] > spec.max_drop:
        notes.append(f"On held-out images the drop is {drop['mean']:.3f}, above --max-drop. Try a larger --proxy-size.")
    return notes
