"""The channels inside attention heads: which rows make each head's queries, keys and values, and resizing them."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from prunelab.errors import RunError
from prunelab.hardware.devices import upload
from prunelab.structure.cuts import ABSENT, Changes, installed
from prunelab.structure.head_tracing import TracedPass, outputs_agree
from prunelab.structure.heads import ALL_HEADS_SIZE, PRUNED_HEADS, HeadGroup
from prunelab.structure.layers import any_index, forward_hooks, is_layer, is_transposed, suppress_failure, weight_of

FULL_SIZE = "full_head_size"  # the attribute of an output projection that holds the config's size, while it has less
ONE_HEADS_SIZE = re.compile("head.*(dim|size)|(dim|size).*head")
QUERIES, KEYS, VALUES = range(3)


@dataclass(frozen=True, eq=False)
class Projections:
    """An attention's q, k and v layers. Each run of `size` rows makes the queries, keys or values of one head."""

    group: HeadGroup
    layers: list[nn.Module]
    runs: Tensor  # (3, heads): the number of each run of queries, keys and values, counted on through the layers

    @property
    def size(self) -> int:
        return weight_of(self.group.consumer).shape[1] // self.runs.shape[1]

    def outputs_in(self, layer: nn.Module, output: Tensor, role: int) -> Tensor | None:
        """Return the `QUERIES` or `KEYS` as (..., heads, size), if this layer makes them."""
        start, count = next((start, count) for other, start, count in self._spans() if other is layer)
        runs = self.runs[role] - start
        if not 0 <= runs[0] < count:
            return None
        return output.unflatten(-1, (count, self.size))[..., upload(runs, output.device), :]

    def mixed(self, bases: Tensor) -> Changes:
        """Return changes that multiply each head's queries, keys and values by `bases`, of (3, heads, size, size)."""
        by_run = bases.flatten(0, 1)[upload(self.runs.flatten().argsort(), bases.device)]
        return self._each_tensor(lambda runs, span: (by_run[span].mT.float().to(runs.device) @ runs.float()).to(runs))

    def scaled_for(self, size: int) -> Changes:
        """Return changes that scale the queries for this size, since attention divides by the root of the size."""
        factors = torch.ones(self.runs.numel())
        factors[self.runs[QUERIES]] = math.sqrt(size / self.size)
        return self._each_tensor(lambda runs, span: (runs * upload(factors[span, None, None], runs.device)).to(runs))

    def resized(self, size: int) -> Changes:
        """Return changes that drop each head's last channels, or append zeros. Use `scaled_for` to keep the outputs."""
        consumer, old, heads = self.group.consumer, self.size, self.runs.shape[1]
        changes = self._each_tensor(lambda runs, _: functional.pad(runs, (0, 0, 0, size - old)))
        reading = functional.pad(weight_of(consumer).unflatten(1, (heads, old)), (0, size - old))
        for module in self.group.attention.modules():
            for name, value in () if is_layer(module) else vars(module).items():
                if type(value) is int and value == old and ONE_HEADS_SIZE.search(name):
                    changes.append((module, name, size))
                elif type(value) is int and value == heads * old and ALL_HEADS_SIZE.search(name):
                    changes.append((module, name, heads * size))
                elif isinstance(value, float) and "scal" in name and value:
                    changes.append((module, name, value * math.sqrt(old / size)))
        full = getattr(consumer, FULL_SIZE, old)
        changes += self.group.reading(reading.flatten(1))
        return [*changes, (consumer, FULL_SIZE, ABSENT if size == full else full)]

    def _spans(self) -> Iterator[tuple[nn.Module, int, int]]:
        """Yield each layer, with the number of its first run and its count of them."""
        start = 0
        for layer in self.layers:
            count = len(weight_of(layer)) // self.size
            yield layer, start, count
            start += count

    def _each_tensor(self, change: Callable[[Tensor, slice], Tensor]) -> Changes:
        """Apply `change` to each weight and bias, as (runs, size, inputs) with the span of those runs."""
        changes = Changes()
        for layer, start, count in self._spans():
            span = slice(start, start + count)
            weight = change(weight_of(layer).unflatten(0, (count, -1)), span).flatten(0, 1)
            changes.append((layer, "weight", (weight.T if is_transposed(layer) else weight).contiguous()))
            if isinstance(bias := layer.bias, Tensor):
                changes.append((layer, "bias", change(bias.detach().view(count, -1, 1), span).flatten()))
        return changes


class _Numbering(TorchFunctionMode):
    """Replaces each output of some layers by its own index, and records what the attention is then given."""

    def __init__(self) -> None:
        super().__init__()
        self.layers, self.qkv = list[nn.Module](), list[Tensor]()
        self.rows, self.token_counts = 0, set[int]()

    def number(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        indices = torch.arange(self.rows, self.rows + output.shape[-1], device=output.device)
        self.rows += len(weight_of(layer))
        self.layers.append(layer)
        self.token_counts.add(output[..., 0].numel())
        return indices.float().expand(output.shape).clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and self.layers:
            self.qkv = [tensor.cpu() for tensor in args[:3]]
            _stop()
        return func(*args, **kwargs or {})


def _stop(*_: Any) -> None:
    raise RuntimeError("The rest of the forward pass is not needed.")


@torch.no_grad()
def projections_of(group: HeadGroup, run: TracedPass) -> Projections | None:
    """Return None if heads were cut or share keys, or if a norm, RoPE or pooling comes before the attention."""
    if hasattr(group.consumer, PRUNED_HEADS):
        return None
    numbering, layers = _Numbering(), filter(is_layer, group.modules[:-1])
    # The pass ends in an error: either `_stop`, or whatever the model's own code makes of the indices.
    with (
        suppress_failure(),
        forward_hooks(layers, numbering.number),
        group.consumer.register_forward_pre_hook(_stop),
        numbering,
    ):
        run()
    heads, qkv = len(group.layout.kv_group_ids), numbering.qkv
    size = weight_of(group.consumer).shape[1] // heads
    is_by_head = all(tensor.dim() == 4 and tensor.shape[1::2] == (heads, size) for tensor in qkv)
    if not qkv or not is_by_head or numbering.rows != 3 * heads * size:
        return None
    runs = torch.stack([tensor[0, :, 0, 0].long() // size for tensor in qkv])
    expected = (size * runs[..., None] + torch.arange(size))[:, :, None]
    is_plain = all((tensor == indices).all() for tensor, indices in zip(qkv, expected, strict=True))
    is_plain &= qkv[QUERIES][:, 0, :, 0].numel() in numbering.token_counts
    return Projections(group, numbering.layers, runs) if is_plain and len(runs.unique()) == 3 * heads else None


@torch.no_grad()
def narrower_equals_mask(projections: Projections, run: TracedPass) -> bool:
    """Return False where a size is fixed in the code, or where attention is scaled by another rule."""
    size, consumer, outputs = projections.size // 2, projections.group.consumer, []
    is_kept = torch.arange(projections.size) < size
    first_half = is_kept.float().diag().expand(*projections.runs.shape, -1, -1)
    with consumer.register_forward_hook(lambda module, args, output: outputs.append(output.float().clone())):
        with installed(projections.mixed(first_half)):
            run()
        with suppress_failure(), installed(projections.scaled_for(size)), installed(projections.resized(size)):
            run()
            return len(outputs) == 2 and outputs_agree(outputs[:1], outputs[1:], weight_of(consumer).dtype)
    return False


def find_narrowable(groups: Sequence[HeadGroup], run: TracedPass) -> list[Projections]:
    """Return the attentions whose heads can be made smaller. One of each name is tried."""
    works: dict[str, bool] = {}
    attentions = [projections for group in groups if (projections := projections_of(group, run))]
    for projections in attentions:
        if (kind := any_index(projections.group.name)) not in works:
            works[kind] = narrower_equals_mask(projections, run)
    return [projections for projections in attentions if works[any_index(projections.group.name)]]


def require_projections(group: HeadGroup, run: TracedPass) -> Projections:
    """Return the projections of an attention whose heads were made smaller, here or according to a record."""
    if (projections := projections_of(group, run)) is None:
        raise RunError(f"The heads of {group.name} cannot be resized with this version of the model's library.")
    return projections
