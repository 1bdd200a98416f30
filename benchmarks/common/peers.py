"""The loop that a user would write with Torch-Pruning: copy, prune, evaluate."""

import copy

import torch
import torch_pruning

from prunelab.hardware.kernels import use_fast_linears
from prunelab.models.kinds.image import ImageModel


def stock_copy(model):
    twin = ImageModel(copy.deepcopy(model.module).requires_grad_(True), model.labels, model.processor)
    use_fast_linears(twin.module, False)
    return twin


def prune_to(model, selection):
    """The same channels as `selection`, removed by Torch-Pruning's own layer pruners."""
    twin, names = stock_copy(model), {module: name for name, module in model.module.named_modules()}
    for group, kept in zip(model.groups, selection, strict=True):
        gone = sorted(set(range(group.width)) - set(kept.tolist()))
        # Without its dependency graph, which it would have to trace for each copy: the quickest fair form.
        torch_pruning.prune_linear_out_channels(twin.module.get_submodule(names[group.producers[0]]), gone)
        torch_pruning.prune_linear_in_channels(twin.module.get_submodule(group.name), gone)
    return twin


def prune_by(model, importance, sparsity, calibration):
    """Torch-Pruning's own choice of the same layers' channels, by `magnitude` or `taylor`."""
    twin, names = stock_copy(model), {module: name for name, module in model.module.named_modules()}
    graph = torch_pruning.DependencyGraph().build_dependency(
        twin.module, example_inputs=model.example.to(model.device), forward_fn=lambda _, pixels: twin.logits(pixels)
    )
    scorer = torch_pruning.importance.GroupMagnitudeImportance()
    if importance == "taylor":
        scorer = torch_pruning.importance.GroupTaylorImportance()
        for batch in calibration.batches(64)[:4]:
            torch.nn.functional.cross_entropy(twin.logits(batch.pixels), batch.labels.to(model.device)).backward()
    chosen = []
    for group in model.groups:
        layer = twin.module.get_submodule(names[group.producers[0]])
        cut = graph.get_pruner_of_module(layer).prune_out_channels
        scores = scorer(graph.get_pruning_group(layer, cut, list(range(group.width))))
        chosen.append((layer, cut, scores.argsort()[: round(sparsity * group.width)].tolist()))
    for layer, cut, gone in chosen:
        graph.get_pruning_group(layer, cut, gone).prune()
    return twin


@torch.no_grad()
def right_answers(model, images):
    return torch.cat(
        [model.logits(batch.pixels).argmax(1).cpu() == batch.labels for batch in images.batches(64)]
    ).numpy()
