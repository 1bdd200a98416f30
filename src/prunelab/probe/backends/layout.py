"""Prompts and options, whose tokens are known beforehand, laid out in a cache depth first."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prunelab.hardware.devices import upload
from prunelab.probe.backends.cache import TreeCache
from prunelab.probe.backends.shapes import ForwardPass, Shapes
from prunelab.probe.backends.tree import Node, depth_first


class TreeLayout:
    """The `wanted` nodes and their ancestors, each known by its number in `nodes`."""

    def __init__(self, wanted: Sequence[Node], shapes: Shapes, device: torch.device) -> None:
        descendants, asked = depth_first(wanted), set(wanted)
        self.nodes = list(descendants)
        facts = np.array([(each.token, each.position, each.group, count) for each, count in descendants.items()])
        token, self.position, group, below = facts.T
        self.is_wanted, sizes = np.array([each in asked for each in self.nodes]), np.bincount(group)
        is_trunk = (self.position + 1 + below == sizes[group]) & ~self.is_wanted
        self.shared = _shared_length(token, is_trunk, sizes)
        self.cache = cache = TreeCache(shapes, sizes, 0 * sizes, device)
        self._tokens, self.positions, self.groups, counts = upload(facts, device).T
        cache.positions, self._last_below = cache.table(self.positions), cache.table(cache.places[1] + counts, -1)

    def passes(self, numbers: np.ndarray) -> list[np.ndarray]:
        return [numbers[part] for part in self.cache.shapes.passes(self.cache.row[numbers], self.cache.slot[numbers])]

    def tokens(self, numbers: np.ndarray) -> ForwardPass:
        row = self.cache.row[numbers]
        at, column = upload(np.stack([numbers, np.arange(len(row)) - np.searchsorted(row, row)]), self.cache.device)
        rows, slots = (each[at] for each in self.cache.places)
        counts = np.bincount(row, minlength=self.cache.rows)
        return ForwardPass(self._tokens[at], self.positions[at], rows, slots, column, self.visible(at), counts)

    def visible(self, numbers: Tensor) -> Tensor:
        """A token's ancestors are the earlier ones in its row whose descendants reach up to it."""
        rows, slots = (each[numbers] for each in self.cache.places)
        is_earlier = torch.arange(self.cache.slots, device=slots.device) <= slots[:, None]
        return is_earlier & (slots[:, None] <= self._last_below[rows])


def _shared_length(tokens: np.ndarray, is_trunk: np.ndarray, sizes: np.ndarray) -> int:
    """How many tokens every group begins with, before it branches or is asked for logits."""
    firsts = (sizes.cumsum() - sizes)[:, None] + np.arange(sizes.min())
    same = (is_trunk[firsts] & (tokens[firsts] == tokens[firsts[0]])).all(0)
    return int(same.cumprod().sum()) if len(sizes) > 1 else 0
