"""Reading each passage once.

A passage's questions, options, beams and samples all go into one row of a key-value cache, and a mask lets each token
see only its own ancestors. So no sequence has a copy of its own. Tokens go through the linear layers packed end to
end, and are laid out in rows only inside attention.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prunelab.hardware.devices import upload
from prunelab.probe.backends.attention import TreeAttention, TreeCache
from prunelab.probe.backends.shapes import ForwardPass, Shapes
from prunelab.probe.backends.tree import Node, depth_first
from prunelab.structure.attention_override import attending_by

ROOM_FOR_PASSES = 8  # A compacted cache has room for so many more.
READS_PER_MOVE = 10  # On a CPU, moving a slot takes about as long as reading it so many times.


class Frontier(NamedTuple):
    group: Tensor
    position: Tensor
    visible: Tensor  # (sequences, slots of its row)


class TreeLayout:
    """The `wanted` nodes and their ancestors, laid out in a cache depth first. Each has its index in `nodes`."""

    def __init__(self, wanted: Sequence[Node], shapes: Shapes, device: torch.device) -> None:
        descendants, asked = depth_first(wanted), set(wanted)
        self.nodes = list(descendants)
        facts = np.array([(node.token, node.position, node.group, count) for node, count in descendants.items()])
        token, self.position, group, below = facts.T
        self.is_wanted, sizes = np.array([node in asked for node in self.nodes]), np.bincount(group)
        is_trunk = (self.position + 1 + below == sizes[group]) & ~self.is_wanted
        self.shared = _shared_length(token, is_trunk, sizes)
        self.cache = cache = TreeCache(shapes, sizes, np.zeros_like(sizes), device)
        self._tokens, self.positions, self.groups, counts = upload(facts, device).T
        cache.positions, self._last_below = cache.table(self.positions), cache.table(cache.indices[1] + counts, -1)

    def passes(self, numbers: np.ndarray) -> list[np.ndarray]:
        return [numbers[part] for part in self.cache.shapes.passes(self.cache.row[numbers], self.cache.slot[numbers])]

    def tokens(self, numbers: np.ndarray) -> ForwardPass:
        row = self.cache.row[numbers]
        at, column = upload(np.stack([numbers, np.arange(len(row)) - np.searchsorted(row, row)]), self.cache.device)
        rows, slots = (each[at] for each in self.cache.indices)
        counts = np.bincount(row, minlength=self.cache.rows)
        return ForwardPass(self._tokens[at], self.positions[at], rows, slots, column, self.visible(at), counts)

    def visible(self, numbers: Tensor) -> Tensor:
        """Return the mask of each token's ancestors: the earlier ones in its row whose descendants reach up to it."""
        rows, slots = (each[numbers] for each in self.cache.indices)
        is_earlier = torch.arange(self.cache.slots, device=slots.device) <= slots[:, None]
        return is_earlier & (slots[:, None] <= self._last_below[rows])


def _shared_length(tokens: np.ndarray, is_trunk: np.ndarray, sizes: np.ndarray) -> int:
    """Return how many tokens every group begins with, before it branches or is asked for logits."""
    firsts = (sizes.cumsum() - sizes)[:, None] + np.arange(sizes.min())
    same = (is_trunk[firsts] & (tokens[firsts] == tokens[firsts[0]])).all(0)
    return int(same.cumprod().sum()) if len(sizes) > 1 else 0


class BranchingReader:
    cache: TreeCache
    _frontier: Frontier
    _layout: TreeLayout

    def __init__(self, module: Any, shapes: Shapes) -> None:
        self.module, self.shapes, self.device = module, shapes, module.get_input_embeddings().weight.device
        self.tokens_read = 0
        self.windows_seen: set[int | None] = set()

    def read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[list[Node], Tensor]]:
        layout = self._layout = TreeLayout(wanted, self.shapes, self.device)
        self.cache = layout.cache
        # What all groups begin with is read once and copied.
        for part in layout.passes(np.arange(layout.shared)):
            self._forward(layout.tokens(part), part[:0])
        self.cache.share_start(layout.shared)
        for part in layout.passes(np.flatnonzero(layout.position >= layout.shared)):
            keep = np.flatnonzero(layout.is_wanted[part])
            yield [layout.nodes[number] for number in part[keep]], self._forward(layout.tokens(part), keep)
        if starts:
            self.start_from(starts)

    def start_from(self, starts: Sequence[Node]) -> None:
        layout = self._layout
        numbers = {node: number for number, node in enumerate(layout.nodes)}
        at = upload([numbers[start] for start in starts], self.device)
        self._frontier = Frontier(layout.groups[at], layout.positions[at], layout.visible(at))

    def extend(self, parents: Tensor, tokens: Tensor, live: Tensor) -> Iterator[Tensor]:
        old, groups = self._frontier, len(self.cache.row_of)
        is_parent = _tally(parents, len(old.group), live) > 0
        needed = self.cache.needed(old.group, old.visible & is_parent[:, None])
        tallies = [_tally(old.group[parents], groups, live), _tally(needed.flatten(), groups + 1)[:groups]]
        fresh, sizes = torch.stack(tallies).cpu().long().numpy()  # This is the one wait for the device.
        if not (total := int(fresh.sum())):
            return
        parents, tokens = parents[:total], tokens[:total]
        new = Frontier(old.group[parents], old.position[parents] + 1, old.visible[parents])
        self.cache.wasted += int(self.cache.used.sum() - sizes.sum())
        if self._must_compact(fresh, sizes):
            self.cache, visible = self.cache.compacted(needed, sizes, ROOM_FOR_PASSES * fresh, new.group, new.visible)
            new = new._replace(visible=visible)
        self._frontier, row_of = new, np.repeat(self.cache.row_of, fresh)
        for start in range(0, total, self.shapes.pass_tokens):
            part = slice(start, start + self.shapes.pass_tokens)
            counts = np.bincount(row_of[part], minlength=self.cache.rows)
            row, slot, column = self.cache.append(new.group[part], new.position[part], counts)
            visible = new.visible[part].scatter_(1, slot[:, None], True)
            yield self._forward(ForwardPass(tokens[part], new.position[part], row, slot, column, visible, counts))

    def _must_compact(self, fresh: np.ndarray, sizes: np.ndarray) -> bool:
        """Return whether a row is full, or attention reads too many slots in vain."""
        cache = self.cache
        if (cache.used + cache.counts(fresh)).max() > cache.slots:
            return True
        if not self.shapes.reads_whole_rows:
            return cache.wasted > READS_PER_MOVE * int(sizes.sum())
        smaller = self.shapes.place(sizes + ROOM_FOR_PASSES * fresh)
        return 2 * smaller.rows * smaller.slots <= cache.rows * cache.slots

    @torch.no_grad()
    def _forward(self, tokens: ForwardPass, keep: np.ndarray | None = None) -> Tensor:
        """Return the logits after the tokens to `keep`, or after all."""
        count = len(tokens.token)
        self.tokens_read += count
        tokens = tokens.padded_to(self.shapes.padded(count))
        indices: Any = 0  # To transformers, this means all of them.
        if keep is not None:
            count, indices = len(keep), upload(np.resize(keep, max(1, self.shapes.padded(len(keep)))), self.device)
        with attending_by(self.module, TreeAttention(self.cache, tokens, self.windows_seen)):
            inputs = {"input_ids": tokens.token[None], "position_ids": tokens.position[None]}
            logits = self.module(**inputs, use_cache=False, logits_to_keep=indices).logits
        return logits[0, :count]


def _tally(numbers: Tensor, size: int, counted: Tensor | None = None) -> Tensor:
    """Count as `bincount` does, but without waiting for the device to learn the size."""
    ones = torch.ones_like(numbers) if counted is None else counted
    return numbers.new_zeros(size, dtype=torch.int32).index_add_(0, numbers, ones.int())
