"""Reading each passage once.

A passage's questions, options, beams and samples all go into one row of a key-value cache, and a mask lets each token
see only its own ancestors. So no sequence has a copy of its own. Tokens go through the linear layers packed end to
end, and are laid out in rows only inside attention.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.models.devices import upload
from prunelab.probe.backends.cache import TreeCache
from prunelab.probe.backends.shapes import Attention, Pass, Shapes
from prunelab.probe.backends.tree import Node, depth_first

ATTENTION = "prunelab_tree"
ROOM_FOR_PASSES = 8  # that a compacted cache is left with


@dataclass
class PassAttention:
    """What stands in for the model's attention during one pass."""

    cache: TreeCache
    tokens: Pass
    prepared: dict[tuple[int | None, int, torch.device], Attention] = field(default_factory=dict)

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("s_aux") is not None:
            raise NotImplementedError("attention sinks")
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        keys, values = self.cache.store(layer, self.tokens.row, self.tokens.slot, [key, value])
        query, window = query.unflatten(1, (key.shape[1], -1)), options.get("sliding_window")
        if (kind := (window, query.shape[2], query.device)) not in self.prepared:
            self.prepared[kind] = self.cache.shapes.attention(self.tokens, self._mask(window, query), query.shape[2])
        kernel = partial(_kernel, options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"))
        return self.prepared[kind](kernel, query, keys, values).flatten(1, 2)[None]

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        visible = self.tokens.visible
        if window is not None:
            visible = visible & (self.tokens.position[:, None] - window < self.cache.positions[self.tokens.row])
        return torch.full_like(visible, -torch.inf, dtype=like.dtype).masked_fill_(visible, 0).to(like.device)


def _kernel(scale: float, cap: float | None, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = cap * torch.tanh(queries @ keys.mT * scale / cap) + mask
    return scores.float().softmax(-1).to(values.dtype) @ values


_attention: ContextVar[PassAttention] = ContextVar("attention")


def _attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    return _attention.get()(layer, query, key, value, options), None


@dataclass(frozen=True)
class Frontier:
    group: Tensor
    position: Tensor
    visible: Tensor  # (sequences, slots of its row)


class BranchingReader:
    cache: TreeCache
    _frontier: Frontier

    def __init__(self, module: Any, shapes: Shapes) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION, _attend)
        self.module, self.shapes, self.device = module, shapes, module.get_input_embeddings().weight.device
        self.tokens_read = 0
        self.windows_seen: set[int | None] = set()

    def read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[list[Node], Tensor]]:
        below, asked = depth_first(wanted), set(wanted)
        nodes, numbers = list(below), {node: number for number, node in enumerate(below)}
        facts = np.array(
            [(each.token, each.position, each.group, count, each in asked) for each, count in below.items()]
        )
        token, position, group, descendants, is_wanted = facts.T
        sizes = np.bincount(group)
        cache = self.cache = TreeCache(self.shapes, sizes, 0 * sizes, self.device)
        tokens, positions, groups, counts, _ = upload(facts, self.device).T
        rows, slots = cache.places
        cache.positions, last_below = cache.table(positions), cache.table(slots + counts, -1)

        def visible(at: Tensor) -> Tensor:
            """In depth-first order, a token's ancestors are the earlier ones whose descendants reach up to it."""
            own = slots[at, None]
            return (torch.arange(cache.slots, device=self.device) <= own) & (own <= last_below[rows[at]])

        def logits_of(part: np.ndarray) -> Iterator[tuple[list[Node], Tensor]]:
            row, keep = cache.row[part], np.flatnonzero(is_wanted[part])
            at, column = upload(np.stack([part, np.arange(len(row)) - np.searchsorted(row, row)]), self.device)
            in_rows = np.bincount(row, minlength=cache.rows)
            logits = self._forward(
                Pass(tokens[at], positions[at], rows[at], slots[at], column, visible(at), in_rows), keep
            )
            if len(keep):
                yield [nodes[number] for number in part[keep]], logits

        # What all groups begin with is read once and copied.
        shared = _shared_length(token, (descendants + position + 1 == sizes[group]) & (is_wanted == 0), sizes)
        for numbered in (np.arange(shared), np.flatnonzero(position >= shared)):
            for part in self.shapes.passes(cache.row[numbered], cache.slot[numbered]):
                yield from logits_of(numbered[part])
            if len(numbered) and numbered[0] < shared:
                cache.share_start(shared)
        at = upload([numbers[start] for start in starts], self.device)
        self._frontier = Frontier(groups[at], positions[at], visible(at))

    def extend(self, parents: Tensor, tokens: Tensor, live: Tensor) -> Iterator[Tensor]:
        old, groups = self._frontier, len(self.cache.row_of)
        is_parent = _tally(parents, len(old.group), live) > 0
        needed = self.cache.needed(old.group, old.visible & is_parent[:, None])
        tallies = [_tally(old.group[parents], groups, live), _tally(needed.flatten(), groups + 1)[:groups]]
        fresh, sizes = torch.stack(tallies).cpu().numpy()  # the one wait
        if not (total := int(fresh.sum())):
            return
        parents, tokens = parents[:total], tokens[:total]
        new = Frontier(old.group[parents], old.position[parents] + 1, old.visible[parents])
        if self._must_compact(fresh, sizes):
            self.cache, visible = self.cache.compacted(needed, sizes, ROOM_FOR_PASSES * fresh, new.group, new.visible)
            new = replace(new, visible=visible)
        self._frontier, row_of = new, np.repeat(self.cache.row_of, fresh)
        for start in range(0, total, self.shapes.pass_tokens):
            part = slice(start, start + self.shapes.pass_tokens)
            counts = np.bincount(row_of[part], minlength=self.cache.rows)
            row, slot, column = self.cache.append(new.group[part], new.position[part], counts)
            visible = new.visible[part].scatter_(1, slot[:, None], True)
            yield self._forward(Pass(tokens[part], new.position[part], row, slot, column, visible, counts))

    def _must_compact(self, fresh: np.ndarray, sizes: np.ndarray) -> bool:
        """When a row is full, or when attention would read twice the slots that it must."""
        cache = self.cache
        if (cache.used + cache.counts(fresh)).max() > cache.slots:
            return True
        if not self.shapes.reads_unused_slots:
            return False
        smaller = self.shapes.place(sizes + ROOM_FOR_PASSES * fresh)
        return 2 * smaller.rows * smaller.slots <= cache.rows * cache.slots

    @torch.no_grad()
    def _forward(self, tokens: Pass, keep: np.ndarray | None = None) -> Tensor:
        """The logits after the tokens to `keep`, or after all."""
        count = len(tokens.token)
        self.tokens_read += count
        tokens = tokens.padded_to(self.shapes.padded(count))
        places: Any = 0  # all of them
        if keep is not None:
            count, places = len(keep), upload(np.resize(keep, max(1, self.shapes.padded(len(keep)))), self.device)
        attention, config = PassAttention(self.cache, tokens), self.module.config
        outer, usual, config._attn_implementation = _attention.set(attention), config._attn_implementation, ATTENTION
        try:
            given = {"input_ids": tokens.token[None], "position_ids": tokens.position[None]}
            logits = self.module(**given, use_cache=False, logits_to_keep=places).logits
        finally:
            config._attn_implementation = usual
            _attention.reset(outer)
        self.windows_seen |= {window for window, _, _ in attention.prepared}
        return logits[0, :count]


def _tally(numbers: Tensor, size: int, counted: Tensor | None = None) -> Tensor:
    """bincount, which would wait to learn its size."""
    return numbers.new_zeros(size).index_add_(
        0, numbers, torch.ones_like(numbers) if counted is None else counted.long()
    )


def _shared_length(tokens: np.ndarray, is_trunk: np.ndarray, sizes: np.ndarray) -> int:
    """How many tokens every group begins with, before it branches or is asked for logits."""
    firsts = (sizes.cumsum() - sizes)[:, None] + np.arange(sizes.min())
    same = (is_trunk[firsts] & (tokens[firsts] == tokens[firsts[0]])).all(0)
    return int(same.cumprod().sum()) if len(sizes) > 1 else 0
