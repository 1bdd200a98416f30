"""Heads and MLP channels removed by Torch-Pruning's own pruner, down to a share of the FLOPs."""

import torch
import torch_pruning

from prunelab.hardware.kernels import use_fast_linears
from prunelab.structure.flops import flops

VARIANTS = [(importance, spread) for importance in ("magnitude", "taylor") for spread in ("even", "global")]
IMPORTANCE = {
    "magnitude": torch_pruning.importance.GroupMagnitudeImportance,
    "taylor": torch_pruning.importance.GroupTaylorImportance,
}


def gradients_of(model, batches):
    """`batches` are (inputs, labels)."""
    twin = model.copy()
    twin.module.requires_grad_(True)
    for inputs, labels in batches:
        torch.nn.functional.cross_entropy(twin.logits(inputs), labels.to(twin.device), reduction="sum").backward()
    return [each.grad for each in twin.module.parameters()]


def pruned_by(model, ratio, importance, spread, gradients):
    twin = model.copy()
    attentions = [(group.attention.get_submodule(group.layout.mixer), group) for group in twin.heads]
    inner = {layer for group in twin.groups for layer in group.producers}
    heads = {layer: group.width for _, group in attentions for layer in group.modules[:-1]}
    use_fast_linears(twin.module.requires_grad_(True), False)
    for parameter, gradient in zip(twin.module.parameters(), gradients, strict=True):
        parameter.grad = None if gradient is None else gradient.clone()
    layers = [each for each in twin.module.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)]
    pruner = torch_pruning.pruner.BasePruner(
        twin.module,
        twin.example,
        IMPORTANCE[importance](),
        forward_fn=lambda _, inputs: twin.logits(inputs),
        ignored_layers=[each for each in layers if each not in inner and each not in heads],
        pruning_ratio=ratio,
        global_pruning=spread == "global",
        isomorphic=spread == "global",
        max_pruning_ratio=0.95,
        num_heads=heads,
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=ratio * 2 / 3,  # heads hurt more than channels, so they get the smaller share
    )
    pruner.step()
    for mixer, group in attentions:  # as its examples for timm and transformers do
        count = group.consumer.in_features // group.layout.size
        for name, size in (
            ("num_heads", 1),
            ("n_heads", 1),
            ("attn_dim", group.layout.size),
            ("dim", group.layout.size),
        ):
            if hasattr(mixer, name):
                setattr(mixer, name, count * size)
    twin.module.zero_grad()
    use_fast_linears(twin.module.requires_grad_(False))
    return twin


def pruned_to(model, share, importance, spread, gradients):
    """The least pruning within that share of the FLOPs, and the share that it has."""
    low, high, dense, best = 0.3, 0.95, flops(model.module, model.traced_pass), None
    for _ in range(6):
        middle = (low + high) / 2
        try:
            twin = pruned_by(model, middle, importance, spread, gradients)
            left = flops(twin.module, twin.traced_pass) / dense
        except RuntimeError:  # it took every head of a block
            high = middle
            continue
        low, high, best = (low, middle, (twin, left)) if left <= share else (middle, high, best)
    return best
