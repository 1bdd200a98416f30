"""Units that one layer alone reads, such as channels or heads, and how they are cut out and put back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.hardware.devices import upload
from prunelab.hardware.disk_tensors import DiskTensor
from prunelab.structure.layers import is_transposed, weight_of

Changes = list[tuple[nn.Module, str, Any]]  # a module's tensor or other attribute, and its new value
ABSENT = object()  # the value of an attribute that the module does not have


@dataclass(frozen=True)
class Cut:
    """What is left of one group: its kept units and, if it was refitted, the consumer's new weight."""

    kept: Tensor
    weight: Tensor | None = None  # (outputs, kept, ...)
    shift: Tensor | None = None  # to add to the consumer's output
    padding: int = 0  # units of zeros to append
    gate: "Cut | None" = None  # the same refit for a squeeze-excitation that also reads them

    def to(self, device: torch.device) -> "Cut":
        weight, shift = (None if part is None else part.to(device) for part in (self.weight, self.shift))
        return replace(self, weight=weight, shift=shift, gate=self.gate and self.gate.to(device))


@dataclass(frozen=True)
class Group(ABC):
    """Units that one layer, the `consumer`, reads."""

    name: str  # the consumer's
    consumer: nn.Module
    block: nn.Module

    @property
    @abstractmethod
    def modules(self) -> tuple[nn.Module, ...]:
        """The modules whose tensors a cut replaces."""

    @property
    def weight(self) -> Tensor:
        """The consumer's weight, as (outputs, units, ...)."""
        return weight_of(self.consumer)

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    @property
    def has_gate(self) -> bool:
        """Whether a squeeze-excitation reads its units too."""
        return False

    @abstractmethod
    def changes(self, cut: Cut) -> Changes: ...

    def weight_after(self, cut: Cut) -> Tensor:
        """Return the consumer's weight for the kept units: the refitted one, if the cut has one."""
        if cut.weight is not None:
            return cut.weight.to(self.weight)
        weight, kept = self.weight, upload(cut.kept, self.weight.device)
        if weight.dim() == 2:  # On the CPU, gather is several times faster than index_select along the last axis.
            return weight.gather(1, kept.expand(len(weight), -1))
        return weight.index_select(1, kept)

    def reading(self, weight: Tensor) -> Changes:
        """Return the changes that give the consumer this weight, of (outputs, inputs, ...)."""
        if not is_transposed(self.consumer):
            return [(self.consumer, "weight", weight.contiguous())]
        forward = ABSENT if weight.numel() else partial(_only_bias, self.consumer)  # GPT-2's layer fails on no input.
        return [(self.consumer, "forward", forward), (self.consumer, "weight", weight.T.contiguous())]

    def bias_changes(self, shift: Tensor | None) -> Changes:
        if shift is None or not (target := shift_target(self)):
            return []
        module, name, sign = target
        tensor = getattr(module, name).detach()
        return [(module, name, (tensor + sign * shift.to(tensor.device)).to(tensor.dtype))]


def _only_bias(layer: Any, x: Tensor) -> Tensor:
    return layer.bias.expand(*x.shape[:-1], -1).clone()


def shift_target(group: Group) -> tuple[nn.Module, str, int] | None:
    """Return the tensor that adds a constant to the consumer's output, and its sign: a bias or a batch norm's mean."""
    if getattr(group.consumer, "bias", None) is not None:
        return group.consumer, "bias", 1
    modules = list(group.block.modules())
    following = modules[modules.index(group.consumer) + 1 :][:1]
    return (following[0], "running_mean", -1) if following and isinstance(following[0], nn.BatchNorm2d) else None


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def padded(tensor: Tensor, axis: int, parts: int, padding: int) -> Tensor:
    """Append zeros to each of the tensor's `parts`. A fused gate and up layer has two."""
    if not padding:
        return tensor
    zeros = tensor.new_zeros(resized(tensor.shape, axis, padding))
    return torch.cat([piece for part in tensor.tensor_split(parts, axis) for piece in (part, zeros)], axis)


def resizing(groups: Sequence[Group], widths: Sequence[int]) -> list[Cut]:
    """Return cuts that bring each group to a width, by dropping its last units or by appending zeros."""
    pairs = zip(groups, widths, strict=True)
    return [Cut(torch.arange(min(group.width, width)), padding=max(0, width - group.width)) for group, width in pairs]


def install(changes: Changes) -> Changes:
    """Make the changes, and return those that undo them."""
    undo: Changes = []
    for module, name, value in changes:
        is_own = any(name in table for table in (vars(module), module._parameters, module._buffers, module._modules))
        old = getattr(module, name) if is_own else ABSENT
        undo.insert(0, (module, name, old))
        if value is ABSENT:
            module.__dict__.pop(name, None)
        elif isinstance(old, nn.Parameter) and not isinstance(value, nn.Parameter):
            if isinstance(old, DiskTensor) and not isinstance(value, DiskTensor):  # A streamed model stays on disk.
                value = old.contents.overflow.keep(value)
            setattr(module, name, nn.Parameter(value, requires_grad=False))
        else:
            setattr(module, name, value)
        _update_sizes(module)
    return undo


@contextmanager
def installed(changes: Changes) -> Iterator[None]:
    undo = install(changes)
    try:
        yield
    finally:
        install(undo)


def apply_cuts(groups: Sequence[Group], cuts: Sequence[Cut]) -> None:
    """Shrink the model for good. Each group's old tensors are freed before the next group's new ones are made."""
    # Each cut is made from the model as it then is, since a bottleneck's middle layer is in two groups.
    for group, cut in zip(groups, cuts, strict=True):
        install(group.changes(cut))


@contextmanager
def with_cuts(groups: Sequence[Group], cuts: Sequence[Cut]) -> Iterator[None]:
    with ExitStack() as undo:
        for group, cut in zip(groups, cuts, strict=True):
            undo.callback(install, install(group.changes(cut)))
        yield


def _update_sizes(module: nn.Module) -> None:
    """Make the module's size attributes agree with its tensors again."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Conv2d):
        module.out_channels, module.in_channels = len(module.weight), module.groups * module.weight.shape[1]
    elif isinstance(module, nn.BatchNorm2d) and module.running_mean is not None:
        module.num_features = len(module.running_mean)
    elif isinstance(module, nn.Embedding):
        module.num_embeddings, module.embedding_dim = module.weight.shape
    elif is_transposed(module):
        module.__dict__["nf"], module.__dict__["nx"] = weight_of(module).shape
