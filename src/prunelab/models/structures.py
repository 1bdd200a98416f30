"""What can be removed from a model: the seam, its table, and what a recipe leaves whole."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from prunelab.models.base import Model
from prunelab.results.prune import Part
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Cut, install
from prunelab.structure.experts import routed_channels
from prunelab.structure.layers import any_index, parameter_count
from prunelab.structure.matrices import Matrix, find_matrices

Undo = Callable[[], object]


class Structure(Protocol):
    def find(self, model: Model) -> Sequence[Any]:
        """Its groups of units, in the order that the model computes them."""

    def cut(self, group: Any, kept: Tensor) -> Undo:
        """Remove all but the `kept` units of a group."""

    def count(self, model: Model) -> tuple[int, int]:
        """The units that are left, and those that the model has room for. Both count what no step can reach."""


class ChannelUnits:
    def find(self, model: Model) -> list[ChannelGroup]:
        return model.groups

    def cut(self, group: ChannelGroup, kept: Tensor) -> Undo:
        return partial(install, install(group.changes(Cut(kept))))

    def count(self, model: Model) -> tuple[int, int]:
        total = sum(group.width for group in self.find(model)) + routed_channels(model.module)
        return total, total


class WeightUnits:
    def find(self, model: Model) -> list[Matrix]:
        return find_matrices(model.module).matrices

    def cut(self, group: Matrix, kept: Tensor) -> Undo:
        original = group.weight.clone()
        group.weight.masked_fill_(~kept, 0)
        return lambda: group.weight.copy_(original)

    def count(self, model: Model) -> tuple[int, int]:
        zeros, size = find_matrices(model.module).zero_counts()
        return size - zeros, size


STRUCTURES: dict[str, Structure] = {"channels": ChannelUnits(), "weights": WeightUnits()}


def left_whole(model: Model, touched: set[str]) -> list[Part]:
    """The outermost parts without a `touched` tensor, largest first, with * for a block's number."""
    reached = {".".join(name.split(".")[:end]) for name in touched for end in range(1, name.count(".") + 2)}
    sizes: Counter[str] = Counter()
    for name, parameter in model.module.named_parameters():
        if name not in touched:
            prefixes = (".".join(name.split(".")[:end]) for end in range(1, name.count(".") + 2))
            sizes[any_index(next(prefix for prefix in prefixes if prefix not in reached))] += parameter.numel()
    total = parameter_count(model.module)
    return [Part(name=name, parameters=size, share=size / total) for name, size in sizes.most_common()]
