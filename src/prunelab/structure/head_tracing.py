"""Finding attention heads by their gradients, whatever the layout of queries, keys and values."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunelab.structure.cuts import Cut, installed, with_cuts
from prunelab.structure.heads import PRUNED_HEADS, HeadGroup, HeadLayout, HeadRows, Quirk
from prunelab.structure.layers import Trace, any_index, graph_behind, is_layer, is_transposed, suppress_failure, trace

ATTENDS = re.compile("Softmax|Attention")  # in the names of autograd nodes
TracedPass = Callable[[], Tensor]


def find_head_groups(
    model: nn.Module, run: TracedPass, blocks: Sequence[nn.Module]
) -> tuple[list[HeadGroup], list[str]]:
    """Return the attentions in these blocks that can lose heads, in order, and the names of those that cannot."""
    names = {module: name for name, module in model.named_modules()}
    layouts: dict[object, HeadLayout | None] = {}
    groups, others = [], []
    with torch.enable_grad(), ExitStack() as undo:
        for block in blocks:
            for _, _, tensor in _extra_tensors(block):
                undo.callback(tensor.requires_grad_, tensor.requires_grad)
                tensor.requires_grad_(True)
        traced = trace(model, run, noise=True)
        for block in blocks:
            inside = {module: name for name, module in block.named_modules()}
            for consumer in filter(is_layer, inside):
                if (heads := getattr(consumer, PRUNED_HEADS, None)) is None and _attends(consumer, traced):
                    producers = [layer for layer in traced.outputs if layer in traced.sources[consumer]]
                    # The full name counts, since two towers of one width may have other heads.
                    shapes = (layer.weight.shape for layer in (*producers, consumer))
                    kind = (any_index(names[consumer]), *shapes, len(inside))
                    if kind not in layouts and (layout := _layout(consumer, producers, block, traced)):
                        layouts[kind] = _verified(HeadGroup(names[consumer], consumer, block, layout), run)
                    if (heads := layouts.setdefault(kind, None)) is None:
                        others.append(names[consumer])
                if heads is not None:
                    groups.append(HeadGroup(names[consumer], consumer, block, heads))
    prunable = {any_index(group.name) for group in groups}
    fixed = (name if any_index(name) in prunable else any_index(name) for name in others)
    return groups, list(dict.fromkeys(fixed))


def _extra_tensors(module: nn.Module) -> list[tuple[str, str, Tensor]]:
    """Return what heads may own beside rows of a projection: a sink, a table of biases, a scale."""
    return [
        (path, name, tensor)
        for path, inner in module.named_modules()
        if not is_layer(inner)
        for name, tensor in inner.named_parameters(recurse=False)
        if tensor.is_floating_point()
    ]


def _attends(consumer: nn.Module, traced: Trace) -> bool:
    """Return whether the layer reads an attention's result, and not a residual stream or an MoE layer's."""
    if consumer not in traced.outputs or isinstance(consumer, nn.Conv2d) or not 1 <= len(traced.sources[consumer]) <= 4:
        return False
    nodes = [node.name() for node in graph_behind(traced.inputs[consumer])]
    return any(map(ATTENDS.search, nodes)) and not any("Topk" in node for node in nodes)


def _layout(consumer: nn.Module, producers: list[nn.Module], block: nn.Module, traced: Trace) -> HeadLayout | None:
    inside = {module: name for name, module in block.named_modules()}
    if not all(layer in inside and not isinstance(layer, nn.Conv2d) for layer in producers):
        return None
    attention_name = _common_owner([inside[layer] for layer in (*producers, consumer)])
    attention = block.get_submodule(attention_name)
    within = {module: name for name, module in attention.named_modules()}
    hidden, extras = traced.inputs[consumer], _extra_tensors(attention)
    leaves = [*(traced.outputs[layer] for layer in producers), *(tensor for _, _, tensor in extras)]
    signs = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)

    def reached(columns: slice) -> list[Tensor]:
        total = (hidden * signs)[..., columns].sum()
        gradients = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
        return [gradient.ne(0).cpu() for gradient in gradients]

    @cache
    def rows_of_column(column: int) -> Tensor:
        masks = reached(slice(column, column + 1))[: len(producers)]
        return torch.cat([_along(mask, -1) for mask in masks])

    def in_common(column: int) -> int:
        return int((rows_of_column(0) & rows_of_column(column)).sum())

    # The columns of one head share its queries and keys. The next head's first column shares at most the keys.
    width = hidden.shape[-1]
    sizes = (size for size in range(2, width) if width % size == 0 and in_common(size) < in_common(1))
    size = next(sizes, width)
    by_head = [reached(slice(start, start + size)) for start in range(0, width, size)]
    gradients, rows = [torch.stack(masks) for masks in zip(*by_head, strict=True)], []
    for layer, gradient in zip(producers, gradients, strict=False):
        read = torch.stack([_along(mask, -1) for mask in gradient])
        rows.append(HeadRows(within[layer], "weight", int(is_transposed(layer)), read))
        if layer.bias is not None:
            rows.append(HeadRows(within[layer], "bias", 0, read))
    for (path, name, tensor), gradient in zip(extras, gradients[len(producers) :], strict=True):
        for axis in range(tensor.dim()):
            read = torch.stack([_along(mask, axis) for mask in gradient])
            if len(read) > 1 and read.any() and not read.all(0).any():
                rows.append(HeadRows(path, name, axis, read))
                break
    mixer = _common_owner([within[layer] for layer in producers])
    numbers = {
        path: {name: value for name, value in vars(module).items() if type(value) is int}
        for module, path in within.items()
        if not is_layer(module)
    }
    return HeadLayout(
        size, _kv_groups(rows), tuple(rows), attention_name, mixer, 0, numbers, torch.arange(len(by_head))
    )


def _along(mask: Tensor, axis: int) -> Tensor:
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1)


def _common_owner(names: list[str]) -> str:
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _kv_groups(rows: Sequence[HeadRows]) -> Tensor:
    """Return each head's key-value group, whose heads share rows. A latent attention's heads all share a few more."""
    read = torch.cat([tensor.read for tensor in rows], 1)
    shared = (read[1:] & read[:-1]).sum(1)  # by each pair of neighbours
    private = int((read.sum(0) == 1).sum()) // len(read)
    starts = shared < shared.max() if len(shared.unique()) > 1 else shared < private
    return torch.cat([torch.zeros(1, dtype=torch.long), starts.cumsum(0)])


@torch.no_grad()
def _verified(group: HeadGroup, run: TracedPass) -> HeadLayout | None:
    """Return the layout if cutting heads gives what masking them gives. A trace shows no size fixed in the code."""
    mixer, outputs = group.attention.get_submodule(group.layout.mixer), []
    with mixer.register_forward_hook(lambda module, args, output: outputs.append(output)):
        run()
    kv_group_ids = group.kv_group_ids
    if len(outputs) != 1 or len(kv_group_ids.bincount().unique()) > 1:
        return None
    is_first = kv_group_ids.diff(prepend=torch.tensor([-1])) != 0
    trials = [mask.nonzero()[:, 0] for mask in (kv_group_ids > 0, ~is_first) if mask.any()]
    output_count = len(outputs[0]) if isinstance(outputs[0], tuple) else 0
    for quirk in get_args(Quirk):
        heads = replace(group.layout, output_count=output_count, quirk=quirk)
        if all(cut_equals_mask(replace(group, layout=heads), kept, run) for kept in trials):
            return heads
    return None


class _RefusingEmptyAttention(TorchFunctionMode):
    """A wrong trial cut may leave no key-value heads. torch 2.11 divides by their number, which kills the process."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention and not all(map(Tensor.numel, args[:3])):
            raise ValueError("The attention has no heads.")
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def cut_equals_mask(group: HeadGroup, kept: Tensor, run: TracedPass) -> bool:
    mask = torch.zeros(group.width, 1).index_fill_(0, kept, 1).to(group.weight)
    masked, outputs = (group.weight * mask).flatten(1), []
    with group.consumer.register_forward_hook(lambda module, args, output: outputs.append(output.float().clone())):
        with installed(group.reading(masked)):
            outputs.append(run().float().clamp(min=-1e4))
        count = len(outputs)
        with suppress_failure(), with_cuts([group], [Cut(kept)]), _RefusingEmptyAttention():
            outputs.append(run().float().clamp(min=-1e4))
            return outputs_agree(outputs[:count], outputs[count:], group.weight.dtype)
    return False


def outputs_agree(masked: Sequence[Tensor], cut: Sequence[Tensor], dtype: torch.dtype) -> bool:
    tolerance = 1e-3 if dtype == torch.float32 else 1e-1
    if [output.shape for output in masked] != [output.shape for output in cut]:
        return False
    return all((a - b).norm() <= tolerance * a.norm() for a, b in zip(masked, cut, strict=True))
