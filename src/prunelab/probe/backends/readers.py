"""The two readers of a tree of tokens, and the check that decides whether a model can take the faster one.

The branching reader reads each passage once. Its questions, options, beams and samples all go into one row of a KV
cache, and a mask lets each token see only its own ancestors. So no sequence has a copy of its own. Tokens go through
the linear layers packed end to end, and are laid out in rows only inside attention.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prunelab.hardware.devices import free_bytes, upload
from prunelab.probe.backends.cache import ExactShapes, FixedShapes, ForwardPass, Shapes, TreeAttention, TreeCache
from prunelab.probe.backends.tree import Node, Reader, depth_first
from prunelab.structure.attention_override import custom_attention
from prunelab.structure.layers import suppress_failure

ROOM_FOR_PASSES = 8  # A compacted cache has room for so many more.
READS_PER_MOVE = 10  # On a CPU, moving a slot takes about as long as reading it so many times.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # It varies by family and by release of transformers.
SMALL_TREE = ([[3, 5, 7, 9, 11, 13, 2], [3, 5, 7, 4, 6, 8]], [[3, 10, 12, 14, 1, 9]])
SMALL_SHAPES = FixedShapes(call_slots=32, min_slots=32)


class Frontier(NamedTuple):
    group: Tensor
    position: Tensor
    visible: Tensor  # (sequences, slots of its row)


class TreeLayout:
    """The `wanted` nodes and their ancestors, laid out in a cache depth first. Each has its index in `nodes`."""

    def __init__(self, wanted: Sequence[Node], shapes: Shapes, device: torch.device) -> None:
        descendants = depth_first(wanted)
        asked = set(wanted)
        self.nodes = list(descendants)
        facts = np.array([(node.token, node.position, node.group, count) for node, count in descendants.items()])
        token, self.position, group, below = facts.T
        self.is_wanted = np.array([node in asked for node in self.nodes])
        sizes = np.bincount(group)
        is_trunk = (self.position + 1 + below == sizes[group]) & ~self.is_wanted
        self.shared = _shared_length(token, is_trunk, sizes)
        self.cache = cache = TreeCache(shapes, sizes, np.zeros_like(sizes), device)
        self._tokens, self.positions, self.groups, counts = upload(facts, device).T
        cache.positions = cache.table(self.positions)
        self._last_below = cache.table(cache.indices[1] + counts, -1)

    def passes(self, numbers: np.ndarray) -> list[np.ndarray]:
        return [numbers[part] for part in self.cache.shapes.passes(self.cache.row[numbers], self.cache.slot[numbers])]

    def tokens(self, numbers: np.ndarray) -> ForwardPass:
        row = self.cache.row[numbers]
        index_in_row = np.arange(len(row)) - np.searchsorted(row, row)
        at, column = upload(np.stack([numbers, index_in_row]), self.cache.device)
        rows, slots = (index[at] for index in self.cache.indices)
        counts = np.bincount(row, minlength=self.cache.rows)
        return ForwardPass(self._tokens[at], self.positions[at], rows, slots, column, self.visible(at), counts)

    def visible(self, numbers: Tensor) -> Tensor:
        """Return the mask of each token's ancestors: the earlier ones in its row whose descendants reach up to it."""
        rows, slots = (index[numbers] for index in self.cache.indices)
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
        self.module, self.shapes = module, shapes
        self.device = module.get_input_embeddings().weight.device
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
        old = self._frontier
        groups = len(self.cache.row_of)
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
        self._frontier = new
        row_of = np.repeat(self.cache.row_of, fresh)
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
            count = len(keep)
            indices = upload(np.resize(keep, max(1, self.shapes.padded(len(keep)))), self.device)
        with custom_attention(self.module, TreeAttention(self.cache, tokens, self.windows_seen)):
            inputs = {"input_ids": tokens.token[None], "position_ids": tokens.position[None]}
            logits = self.module(**inputs, use_cache=False, logits_to_keep=indices).logits
        return logits[0, :count]


def _tally(numbers: Tensor, size: int, counted: Tensor | None = None) -> Tensor:
    """Count as `bincount` does, but without waiting for the device to learn the size."""
    ones = torch.ones_like(numbers) if counted is None else counted
    return numbers.new_zeros(size, dtype=torch.int32).index_add_(0, numbers, ones.int())


class PlainReader:
    """A slow reader for any model: one path at a time, through the model's own cache where it has one."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.device = module.get_input_embeddings().weight.device
        self.tokens_read = 0
        accepted = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "past_key_values")
        self._frontier: list[tuple[Tensor, Any]] = []  # Each sequence has its tokens and the model's cache of them.

    def read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[list[Node], Tensor]]:
        unread, self._frontier = set(wanted), []
        for index, end in enumerate([*starts, *sorted(wanted, key=lambda node: -node.position)]):
            if index >= len(starts) and end not in unread:
                continue
            tokens = upload(end.tokens(), self.device)
            logits, cache = self._forward(tokens)
            if index < len(starts):
                self._frontier.append((tokens, cache))
            if passed := [node for node in end.path() if node in unread]:
                unread -= set(passed)
                yield passed, logits[upload([node.position for node in passed], logits.device)]

    def start_from(self, starts: Sequence[Node]) -> None:
        paths = [upload(start.tokens(), self.device) for start in starts]
        self._frontier = [(tokens, self._forward(tokens)[1]) for tokens in paths]

    def extend(self, parents: Tensor, tokens: Tensor, live: Tensor) -> Iterator[Tensor]:
        earlier, self._frontier = self._frontier, []
        rows = []
        for parent, token in zip(parents.masked_fill(~live, -1).tolist(), tokens.split(1), strict=True):
            if parent >= 0:
                sequence = torch.cat([earlier[parent][0], token])
                cache = earlier[parent][1]
                logits, cache = self._forward(sequence if cache is None else token, copy.deepcopy(cache))
                self._frontier.append((sequence, cache))
                rows.append(logits[-1].clone())
        if rows:
            yield torch.stack(rows)

    @torch.no_grad()
    def _forward(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        self.tokens_read += len(tokens)
        options = {} if cache is None else {self._cache_name: cache}
        output = self.module(input_ids=tokens[None], use_cache=True, **options)
        return output.logits[0], next((output[name] for name in CACHE_NAMES if name in output), None)


def reader_for(module: Any) -> Reader:
    """Return the branching reader if it agrees with the model's own forward pass on a small tree, or else the plain."""
    plain = PlainReader(module)
    on_cpu = plain.device.type == "cpu"
    branching = BranchingReader(module, ExactShapes() if on_cpu else SMALL_SHAPES)
    expected = _on_small_tree(plain)
    tolerance = (1e-3 if module.dtype == torch.float32 else 0.1) * expected.std() * expected.numel() ** 0.5
    agrees = False
    with suppress_failure():  # The model's own code may fail on another attention.
        agrees = bool((expected - _on_small_tree(branching)).norm() <= tolerance)
    if not (agrees and _shows_its_windows(module, branching.windows_seen)):
        return plain
    if on_cpu:
        return branching
    return BranchingReader(module, branching.cache.fixed_shapes_within(free_bytes(plain.device) // 4))


def _on_small_tree(reader: Reader) -> Tensor:
    roots = [Node(group=group) for group in range(len(SMALL_TREE))]
    ends = [root.extended(prompt) for root, prompts in zip(roots, SMALL_TREE, strict=True) for prompt in prompts]
    after = {node: row for nodes, logits in reader.read(ends, ends) for node, row in zip(nodes, logits, strict=True)}
    parents = upload(range(len(ends)), reader.device)
    further = reader.extend(parents, torch.full_like(parents, 5), parents >= 0)
    return torch.cat([torch.stack([after[end] for end in ends]), *further]).float().log_softmax(-1)


def _shows_its_windows(module: Any, windows: set[int | None]) -> bool:
    """Return whether the layers told attention of their windows. The small tree cannot show one in a mask."""
    config = module.config.get_text_config()
    default = ["sliding_attention"] if getattr(config, "sliding_window", 0) else []
    kinds = set(getattr(config, "layer_types", None) or default)
    if not windows or not kinds <= {"full_attention", "sliding_attention"}:
        return False
    return "sliding_attention" not in kinds or any(windows)
