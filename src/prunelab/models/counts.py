"""Counting what is left of a model: its channels and weights, and the parts that a recipe leaves whole."""

from collections import Counter
from itertools import accumulate

from prunelab.models.base import Model
from prunelab.results.prune import WholePart
from prunelab.structure.experts import routed_channels
from prunelab.structure.layers import any_index, parameter_count
from prunelab.structure.matrices import find_matrices

COUNTED = ("channels", "weights")  # the structures that other steps change too, and so are counted on the model


def channel_count(model: Model) -> int:
    """Return the number of inner channels, with those that no step can reach."""
    return sum(group.width for group in model.groups) + routed_channels(model.module)


def unit_counts(model: Model, structure: str) -> tuple[int, int]:
    """Return the "channels" or the nonzero "weights" that are left, and how many the model has room for."""
    if structure == "channels":
        return channel_count(model), channel_count(model)
    zeros, size = find_matrices(model.module).zero_counts()
    return size - zeros, size


def _prefixes(name: str) -> list[str]:
    return list(accumulate(name.split("."), lambda prefix, part: f"{prefix}.{part}"))


def left_whole(model: Model, touched: set[str]) -> list[WholePart]:
    """Return the outermost parts without a `touched` tensor, largest first, with * for a block's number."""
    reached, sizes = {prefix for name in touched for prefix in _prefixes(name)}, Counter[str]()
    for name, parameter in model.module.named_parameters():
        if name not in touched:
            outermost = next(prefix for prefix in _prefixes(name) if prefix not in reached)
            sizes[any_index(outermost)] += parameter.numel()
    total = parameter_count(model.module)
    return [WholePart(name=name, parameters=size, share=size / total) for name, size in sizes.most_common()]
