"""`prune` for a language model, by weights or by the channels of its MLPs."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from prunelab.files import Json
from prunelab.jobs.channel_pruner import ChannelPruner
from prunelab.jobs.context import Cell, Context
from prunelab.jobs.exporting import ZEROS_SAVE_NOTHING, export_model
from prunelab.jobs.language_bench import LanguageBench, coverage_of
from prunelab.models import latency
from prunelab.models.channels import apply_cuts
from prunelab.models.devices import HOST
from prunelab.models.language import LanguageModel, cast_weights, fits_on, place, position_limit, visiting
from prunelab.models.structure import parameter_count
from prunelab.specs.jobs import PruneSpec
from prunelab.weights.perplexity import next_token_loss, perplexity

LATENCY_TOKENS = {"cpu": 64, "gpu": 2048}
COLLAPSE = 20  # times the dense perplexity


def prune_language(context: Context, spec: PruneSpec, structure: str) -> Json:
    bench, sparsity = LanguageBench(context, spec, spec.model), spec.target or 0.0
    if structure == "weights":
        bench.announce_coverage()
        bench.pruning_identity(spec.method, sparsity)
    text = bench.windows("perplexity text", spec.perplexity, spec.perplexity_windows, None) if spec.perplexity else None
    measure = partial(_measure, context, bench, text, structure)

    def compute(checkpoints: Path) -> Json:
        if structure == "weights":
            model, report = bench.pruned(spec.method, sparsity, checkpoints)
        else:
            model, report = _without_channels(context, spec, bench, checkpoints)
        result: Json = {"structure": structure, "method": spec.method, "pattern": spec.pattern} | report
        result |= {"dense": dense, "pruned": measure("pruned", model)}
        if structure == "weights":
            result["notes"] += [ZEROS_SAVE_NOTHING]
            result["pruned"] |= _sparse_kernel_latency(context, spec, bench, model)
        if text is not None and result["pruned"]["perplexity"] > COLLAPSE * dense["perplexity"]:
            result["notes"] += ["The pruned model has collapsed. Try a lower sparsity or another method."]
        if spec.out:
            cast_weights(model.module, bench.export_dtype)
            passages = [shared[0].cluster for shared in bench.questions] if bench.answers_for(spec.method) else []
            record = {"structure": structure, "sparsity": report["sparsity"], "calibration_passages": passages}
            result |= export_model(context, spec, model, bench.record, record, _summary(result))
        return result

    (dense,) = context.complete([Cell("dense", "dense", lambda _: measure("dense", bench.shared()), reusable=False)])
    return context.complete([Cell(spec.method, "prune", compute, reusable=False)])[0]


def _without_channels(
    context: Context, spec: PruneSpec, bench: LanguageBench, checkpoints: Path
) -> tuple[LanguageModel, Json]:
    def loss(logits: Tensor, part: slice) -> Tensor:
        return next_token_loss(logits, bench.calibration[part])

    model = place(bench.own(), context.device, spread=False)
    pruner = ChannelPruner(
        context,
        model.logits,
        model.groups,
        lambda: bench.calibration,
        loss,
        spec.batch_size or 1,
        spec.least_width,
        spec.round_to,
    )
    repair = spec.repair or ("least-squares" if spec.method == "reconstruct" else "none")
    notes = [
        f"Left dense: {name}, whose MLP channels cannot be removed alone."
        for name, block in model.blocks.items()
        if all(group.block is not block for group in model.groups)
    ]
    if repair == "mean" and any(getattr(group.consumer, "bias", None) is None for group in model.groups):
        notes.append("This model's MLPs have no bias to hold the mean, so that repair changed nothing.")
    before = sum(group.width for group in model.groups)
    apply_cuts(
        model.groups,
        pruner.pruned(spec.method, spec.target or 0.0, repair, uneven=spec.widths == "uneven", saves=checkpoints),
    )
    # What is measured must be what is exported.
    cast_weights(cast_weights(model.module, bench.export_dtype), bench.dtype).to(HOST)
    return model, {
        "sparsity": 1 - sum(group.width for group in model.groups) / before,
        "repair": repair,
        "notes": notes,
    }


def _latency_tokens(bench: LanguageBench, device: torch.device) -> Tensor:
    count = min(LATENCY_TOKENS["cpu" if device.type == "cpu" else "gpu"], position_limit(bench.config))
    return torch.arange(count)[None] % len(bench.tokenizer)


def _measure(
    context: Context, bench: LanguageBench, text: Tensor | None, structure: str, name: str, model: LanguageModel
) -> Json:
    module, device, tokens = model.module.to(HOST), context.device, _latency_tokens(bench, context.device)
    count = parameter_count(module)
    figures: Json = {"parameters": count, "bytes": count * bench.export_dtype.itemsize, "latency_ms": None}
    if text is not None:
        figures["perplexity"] = perplexity(model, text, device, partial(context.progress, f"Perplexity, {name}"))
    if structure == "channels":
        figures["flops"] = latency.flops(module, lambda: model.logits(tokens[:, :64])) // tokens[:, :64].numel()
        figures["widths"] = [group.width for group in model.groups]
    if fits_on(module, device):
        context.progress(f"Latency, {name}")
        with visiting(module, device):
            figures["latency_ms"] = latency.milliseconds(module, lambda: model.logits(tokens), device)
    return figures | {"latency_of": f"{tokens.numel()} tokens"}


def _sparse_kernel_latency(context: Context, spec: PruneSpec, bench: LanguageBench, model: LanguageModel) -> Json:
    device, tokens = context.device, _latency_tokens(bench, context.device)
    if (
        spec.pattern != "2:4"
        or not latency.has_sparse_kernels(device, bench.dtype)
        or not fits_on(model.module, device)
    ):
        return {}
    layers = [each.owner for each in coverage_of(model.module, spec).matrices if isinstance(each.owner, nn.Linear)]
    try:
        with visiting(model.module, device), latency.semi_structured(layers):
            return {
                "sparse_kernel_latency_ms": latency.milliseconds(model.module, lambda: model.logits(tokens), device)
            }
    except (RuntimeError, NotImplementedError) as error:
        context.note(f"torch's 2:4 kernels did not take this model: {str(error).splitlines()[0]}")
        return {}


def _summary(result: Json) -> str:
    what = "linear weights are zero" if result["structure"] == "weights" else "MLP channels were removed"
    sentences = [f"{result['sparsity']:.1%} of the blocks' {what}, by {result['method']}."]
    if "perplexity" in result["dense"]:
        sentences.append(
            f"Perplexity {result['dense']['perplexity']:.2f} dense, {result['pruned']['perplexity']:.2f} pruned."
        )
    return " ".join(sentences + result["notes"])
