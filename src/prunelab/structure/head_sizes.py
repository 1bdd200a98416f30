"""The channels inside attention heads: which rows make each head's queries, keys and values, and resizing them."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from prunelab.errors import RunError
from prunelab.hardware.devices import is_out_of_memory, upload
from prunelab.structure.cuts import ABSENT, Changes, installed
from prunelab.structure.head_tracing import Run
from prunelab.structure.heads import ALL_HEADS_SIZE, STATE, HeadGroup
from prunelab.structure.layers import is_layer, is_transposed, weight_of

FULL_SIZE = "full_head_size"  # the attribute of an output projection that holds the config's size, while it has less
ONE_HEADS_SIZE = re.compile("head.*(dim|size)|(dim|size).*head")


@dataclass(frozen=True)
class Projections:
    """An attention whose layers make, in runs of rows, nothing but each head's own queries, keys and values."""

    group: HeadGroup
    layers: list[nn.Module]
    runs: Tensor  # (3, heads): the number of each run of queries, keys and values, counted on through the layers

    @property
    def size(self) -> int:
        return weight_of(self.group.consumer).shape[1] // self.runs.shape[1]

    def outputs_in(self, layer: nn.Module, output: Tensor, role: int) -> Tensor | None:
        """The queries (role 0) or keys (1) as (..., heads, size), if this layer makes them."""
        start, count = next((start, count) for each, start, count in self._spans() if each is layer)
        runs = self.runs[role] - start
        if not 0 <= runs[0] < count:
            return None
        return output.unflatten(-1, (count, self.size))[..., upload(runs, output.device), :]

    def mixed(self, bases: Tensor) -> Changes:
        """Each head's queries, keys and values times a matrix. `bases` is (3, heads, size, size)."""
        by_run = bases.flatten(0, 1)[upload(self.runs.flatten().argsort(), bases.device)]
        return self._each_tensor(
            lambda runs, own: (by_run[own].mT.float().to(runs.device) @ runs.float()).to(runs.dtype)
        )

    def scaled_for(self, size: int) -> Changes:
        """Attention divides by the root of a head's size, so the queries make up for another."""
        factors = torch.ones(self.runs.numel()).index_fill_(0, self.runs[0], math.sqrt(size / self.size))
        return self._each_tensor(
            lambda runs, own: (runs * upload(factors[own, None, None], runs.device)).to(runs.dtype)
        )

    def resized(self, size: int) -> Changes:
        """Without each head's last channels, or with zeros after them. Only `scaled_for` keeps the outputs."""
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
        return [
            *changes,
            *self.group.reading(reading.flatten(1)),
            (consumer, FULL_SIZE, ABSENT if size == full else full),
        ]

    def _spans(self) -> Iterator[tuple[nn.Module, int, int]]:
        """Each layer, with the number of its first run and its count of them."""
        start = 0
        for layer in self.layers:
            yield layer, start, (count := len(weight_of(layer)) // self.size)
            start += count

    def _each_tensor(self, change: Callable[[Tensor, slice], Tensor]) -> Changes:
        """`change` is given a weight or bias as (runs, size, inputs), and which runs those are."""
        changes = Changes()
        for layer, start, count in self._spans():
            own = slice(start, start + count)
            weight = change(weight_of(layer).unflatten(0, (count, -1)), own).flatten(0, 1)
            changes.append((layer, "weight", (weight.T if is_transposed(layer) else weight).contiguous()))
            if isinstance(bias := layer.bias, Tensor):
                changes.append((layer, "bias", change(bias.detach().view(count, -1, 1), own).flatten()))
        return changes


class _Seen(Exception):
    pass


class _Numbering(TorchFunctionMode):
    """Puts their own numbers in place of some layers' outputs, and notes what attention is then given."""

    def __init__(self) -> None:
        super().__init__()
        self.layers, self.given = list[nn.Module](), list[Tensor]()
        self.token_counts: set[int] = set()

    def number(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        start = sum(len(weight_of(each)) for each in self.layers)
        self.layers.append(layer)
        self.token_counts.add(output[..., 0].numel())
        return torch.arange(start, start + output.shape[-1], device=output.device).float().expand(output.shape).clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and self.layers:
            self.given = [each.cpu() for each in args[:3]]
            raise _Seen
        return func(*args, **kwargs or {})


def _stop(module: nn.Module, args: Any) -> None:
    raise _Seen


@torch.no_grad()
def projections_of(group: HeadGroup, run: Run) -> Projections | None:
    """None if heads were cut or share keys, or if a norm, rotation or pooling comes before the attention."""
    if hasattr(group.consumer, STATE):
        return None
    numbering = _Numbering()
    with ExitStack() as hooks, numbering:
        for layer in filter(is_layer, group.modules[:-1]):
            hooks.enter_context(layer.register_forward_hook(numbering.number))
        hooks.enter_context(group.consumer.register_forward_pre_hook(_stop))
        try:
            run()
        except Exception as error:  # the end of what is needed, or whatever the model's own code makes of the numbers
            if is_out_of_memory(error):
                raise
    heads, given = len(group.found.families), numbering.given
    size, rows = weight_of(group.consumer).shape[1] // heads, sum(len(weight_of(each)) for each in numbering.layers)
    if (
        not given
        or rows != 3 * heads * size
        or any(each.dim() != 4 or each.shape[1::2] != (heads, size) for each in given)
    ):
        return None
    runs = torch.stack([each[0, :, 0, 0].long() // size for each in given])
    numbers = (size * runs[..., None] + torch.arange(size))[:, :, None]
    is_plain = all((each == own).all() for each, own in zip(given, numbers, strict=True))
    is_plain &= given[0][:, 0, :, 0].numel() in numbering.token_counts
    return Projections(group, numbering.layers, runs) if is_plain and len(runs.unique()) == 3 * heads else None


@torch.no_grad()
def narrower_equals_mask(projections: Projections, run: Run) -> bool:
    """False where a size is fixed in the code, or where attention is scaled by another rule."""
    size, consumer, outputs = projections.size // 2, projections.group.consumer, []
    first = (torch.arange(projections.size) < size).float().diag().expand(*projections.runs.shape, -1, -1)
    with consumer.register_forward_hook(lambda module, args, output: outputs.append(output.float().clone())):
        with installed(projections.mixed(first)):
            run()
        try:
            with installed(projections.scaled_for(size)), installed(projections.resized(size)):
                run()
        except Exception as error:  # whatever the model's own code makes of another size
            if is_out_of_memory(error):
                raise
            return False
    tolerance = 1e-3 if weight_of(consumer).dtype == torch.float32 else 1e-1
    return len(outputs) == 2 and bool((outputs[0] - outputs[1]).norm() <= tolerance * outputs[0].norm())


def found_again(group: HeadGroup, run: Run) -> Projections:
    """Of an attention that has been narrowed, or that a record says was."""
    if (projections := projections_of(group, run)) is None:
        raise RunError(f"The heads of {group.name} cannot be resized with this version of the model's library.")
    return projections
