"""The KV cache of a tree of tokens, and attention over it. It has rows of slots, and a group is all in one row.

A CPU pays for padding, so it gets nearly exact shapes and many calls. A GPU pays for each call and each new shape,
so it gets few of both.
"""

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.hardware.devices import upload

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # It takes queries, keys, values and an additive mask.
Attention = Callable[[Kernel, Tensor, Tensor, Tensor], Tensor]  # It takes a kernel, queries, keys and values.


class Placement(NamedTuple):
    rows: int
    slots: int  # Each row has so many.
    row: np.ndarray  # Each group is in this row.


class ForwardPass(NamedTuple):
    """The tokens of one forward pass, and where they are in the cache."""

    token: Tensor
    position: Tensor
    row: Tensor
    slot: Tensor
    column: Tensor  # This is a token's index among those of its row in this pass.
    visible: Tensor  # (tokens, slots of its row)
    counts: np.ndarray  # Each row has so many tokens.

    def padded_to(self, size: int) -> "ForwardPass":
        """Pad with copies of the last token, which write the same keys to the same slot."""
        if size == len(self.token):
            return self
        indices = torch.arange(size, device=self.token.device).clamp_(max=len(self.token) - 1)
        return ForwardPass._make([*(tensor[indices] for tensor in self[:-1]), self.counts])


def _in_parts(numbers: np.ndarray, size: int) -> list[np.ndarray]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def next_power(base: int, minimum: int) -> int:
    power = 1
    while power < minimum:
        power *= base
    return power


class Call(NamedTuple):
    """One call of attention, over neighbouring rows that have equally many tokens in it."""

    rows: slice
    tokens: slice
    length: int  # It reads so many slots of each row.


def _size(part: slice) -> int:
    return part.stop - part.start


def _by_rows(kernel: Kernel, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Run the kernel on queries that lie end to end, row after row, and return the outputs in that order."""
    if (rows := keys.shape[0]) == 1:  # This is the usual case, where even views would show in the time.
        return kernel(queries, keys, values, mask)
    outputs = kernel(queries[0].unflatten(1, (rows, -1)).transpose(0, 1), keys, values, mask)
    return outputs.transpose(0, 1).flatten(1, 2)[None]


@dataclass
class ExactShapes:
    """A row for each group. Slots that are never written take no memory, so rows are generous."""

    pass_tokens: int = 768
    call_tokens: int = 96  # They are few, so that a call reads little past its own tokens.
    call_padding: int = 64  # To save a call, a row's tokens may read so many unused slots between them.
    reads_whole_rows: bool = False

    def zeros(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Allocate keys or values. Attention reads some unused slots, and its mask would not hide a NaN there."""
        try:  # torch's own zeros would write every page.
            pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError from error
        return torch.frombuffer(pages, dtype=like.dtype).view(shape)

    def place(self, needs: np.ndarray) -> Placement:
        row = np.maximum((needs > 0).cumsum() - 1, 0)  # A finished group leaves no gap between its neighbours.
        return Placement(int(row[-1]) + 1, int(needs.max()) * 3 // 2 + 64, row)

    def passes(self, row: np.ndarray, slot: np.ndarray) -> list[np.ndarray]:
        """Split these tokens' indices into passes that read each row from left to right."""
        return _in_parts(np.lexsort((slot, row)), self.pass_tokens)

    def padded(self, tokens: int) -> int:
        return tokens

    def attention(self, tokens: ForwardPass, mask: Tensor, heads_per_key: int) -> Attention:
        """Prepare attention on queries of shape (tokens, key heads, heads per key, size), so no key is repeated."""
        calls = list(self._calls(tokens))
        masks = []
        sizes = [_size(call.tokens) * heads_per_key for call in calls]
        for rows, part, length in calls:
            masks.append(mask[part, :length].repeat_interleave(heads_per_key, 0).view(_size(rows), 1, -1, length))

        def attend(kernel: Kernel, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            parts = query.transpose(0, 1).flatten(1, 2)[None].split(sizes, 2)
            outputs = [
                _by_rows(kernel, part, keys[rows, :, :length], values[rows, :, :length], call_mask)
                for part, (rows, _, length), call_mask in zip(parts, calls, masks, strict=True)
            ]
            return torch.cat(outputs, 2)[0].unflatten(1, (-1, heads_per_key)).transpose(0, 1)

        return attend

    def _calls(self, tokens: ForwardPass) -> Iterator[Call]:
        """Join neighbouring rows into calls. In decoding, a call for each row would cost more than its FLOPs."""
        slots = tokens.slot.tolist()
        call, shortest = None, 0
        for row, (first, last) in enumerate(pairwise([0, *tokens.counts.cumsum().tolist()])):
            for start, end in pairwise([*range(first, last, self.call_tokens), last]):
                length = slots[end - 1] + 1
                if call and call.rows.stop == row and _size(call.tokens) == _size(call.rows) * (end - start):
                    shortest = min(shortest, length)
                    longest = max(call.length, length)
                    if (longest - shortest) * (end - start) <= self.call_padding:
                        call = Call(slice(call.rows.start, row + 1), slice(call.tokens.start, end), longest)
                        continue
                if call:
                    yield call
                call = Call(slice(row, row + 1), slice(start, end), length)
                shortest = length
        if call:
            yield call


@dataclass
class FixedShapes:
    """Groups share rows. A call's shape follows from the rows' length and its columns, which take few values."""

    call_slots: int = 16384
    min_slots: int = 1024
    prompt_columns: int = 256
    pass_tokens: int = 4096
    reads_whole_rows: bool = True

    def zeros(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_zeros(shape)

    def place(self, needs: np.ndarray) -> Placement:
        slots = max(self.min_slots, next_power(2, needs.max()))
        used = np.zeros(len(needs), int)
        row = np.zeros(len(needs), int)
        for group in np.argsort(-needs, kind="stable"):  # This is first-fit decreasing.
            row[group] = np.argmax(used + needs[group] <= slots)
            used[row[group]] += needs[group]
        return Placement(max(int(row.max()) + 1, self._call_rows(slots)), slots, row)

    def _call_rows(self, slots: int) -> int:
        return max(1, self.call_slots // slots)

    def passes(self, row: np.ndarray, slot: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort((slot, row))
        strips = slot[order] // self.prompt_columns
        by_strip = (order[strips == strip] for strip in np.unique(strips))
        return [part for numbers in by_strip for part in _in_parts(numbers, self.pass_tokens)]

    def padded(self, tokens: int) -> int:
        step = min(256, next_power(2, max(16, tokens)))
        return math.ceil(tokens / step) * step

    def attention(self, tokens: ForwardPass, mask: Tensor, heads_per_key: int) -> Attention:
        rows = len(tokens.counts)
        slots = mask.shape[1]
        columns = next_power(4, max(16, tokens.counts.max()))
        size = self._call_rows(slots)
        # The last call steps back over rows that are done, so that it has the shape of the others.
        in_use = [start for start in range(0, rows, size) if tokens.counts[start : start + size].any()]
        starts = [min(start, rows - size) for start in in_use]
        row = tokens.row.to(mask.device)
        column = tokens.column.to(mask.device)
        masks = mask.new_zeros(rows, columns, heads_per_key, slots)  # Padding must see something, or it turns into NaN.
        masks[row, column] = mask[:, None]
        masks = masks.flatten(1, 2)[:, None]

        def attend(kernel: Kernel, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            queries = query.new_zeros(rows, query.shape[1], columns, *query.shape[2:])
            queries[row, :, column] = query
            outputs = query.new_empty(*queries.shape[:-1], values.shape[-1])
            for part in (slice(start, start + size) for start in starts):
                output = kernel(queries[part].flatten(2, 3), keys[part], values[part], masks[part])
                outputs[part] = output.unflatten(2, (columns, -1))
            return outputs[row, :, column]

        return attend


Shapes = ExactShapes | FixedShapes


class TreeCache:
    def __init__(self, shapes: Shapes, sizes: np.ndarray, room: np.ndarray, device: torch.device) -> None:
        """Give each group `sizes` slots side by side, in a row that has `room` for more."""
        self.shapes, self.device = shapes, device
        self.rows, self.slots, self.row_of = shapes.place(sizes + room)
        self.used = np.zeros(self.rows, int)
        self.start_of = np.zeros(len(sizes), int)
        for number, (row, size) in enumerate(zip(self.row_of, sizes, strict=True)):
            self.start_of[number] = self.used[row]
            self.used[row] += size
        # These are the group, the row and the slot of each token that is there from the start.
        group = np.repeat(np.arange(len(sizes)), sizes)
        self.row = self.row_of[group]
        self.slot = self.start_of[group] + np.arange(len(group)) - (sizes.cumsum() - sizes)[group]
        self.indices = (upload(self.row, device), upload(self.slot, device))
        self.owners = self.table(upload(group, device), len(sizes))
        self.positions = torch.empty(0)
        self._row_of, self._used = upload(self.row_of, device), upload(self.used, device)
        self.layers: dict[nn.Module, list[Tensor]] = {}
        self.wasted = 0  # This counts the slots that no live sequence saw, summed over the passes.

    def fixed_shapes_within(self, memory: int) -> FixedShapes:
        """Return shapes for this model whose smallest cache, that of one call of attention, fits in `memory` bytes."""
        total_bytes = sum(tensor.nbytes for layer in self.layers.values() for tensor in layer)
        slot_bytes = total_bytes // (self.rows * self.slots)
        return FixedShapes(call_slots=min(FixedShapes.call_slots, next_power(2, memory // (2 * slot_bytes))))

    def table(self, values: Tensor, elsewhere: int = 0) -> Tensor:
        """Return a value for every slot, given those of the slots that were in use from the start."""
        return values.new_full((self.rows, self.slots), elsewhere).index_put_(self.indices, values)

    def counts(self, tokens: np.ndarray) -> np.ndarray:
        """Return the number of tokens in each row, given that in each group."""
        return np.bincount(self.row_of, tokens, self.rows).astype(int)

    def append(self, groups: Tensor, positions: Tensor, counts: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Give these tokens the next free slots. Return their rows, slots and indices among a row's new tokens."""
        row = self._row_of[groups]
        so_far = (row[:, None] == torch.arange(self.rows, device=self.device)).cumsum(0)
        column = so_far.gather(1, row[:, None])[:, 0] - 1
        slot = self._used[row] + column
        self.owners[row, slot], self.positions[row, slot] = groups, positions
        self.used = self.used + counts
        self._used = self._used + so_far[-1]
        return row, slot, column

    def store(self, layer: nn.Module, row: Tensor, slot: Tensor, fresh: list[Tensor]) -> list[Tensor]:
        """Write the layer's keys and values, each (tokens, heads, size), and return all that it has."""
        if layer not in self.layers:
            shapes = [(self.rows, tensor.shape[1], self.slots, tensor.shape[2]) for tensor in fresh]
            self.layers[layer] = list(map(self.shapes.zeros, fresh, shapes))
        for kept, tensor in zip(self.layers[layer], fresh, strict=True):
            kept[row.to(kept.device), :, slot.to(kept.device)] = tensor
        return self.layers[layer]

    def share_start(self, length: int) -> None:
        """Copy the first group's first slots to every group."""
        row = upload(self.row_of[:, None], self.device)
        slot = upload(self.start_of[:, None] + np.arange(length), self.device)
        for layer, tensors in self.layers.items():
            first = [tensor[self.row_of[0], :, :length].transpose(0, 1).clone() for tensor in tensors]
            self.store(layer, row, slot, first)

    def needed(self, groups: Tensor, visible: Tensor) -> Tensor:
        """Return the group of each slot that one of these sequences sees. Other slots get a number past the last."""
        seen = torch.zeros_like(self.owners, dtype=torch.int32).index_add_(0, self._row_of[groups], visible.int())
        return self.owners.masked_fill(seen == 0, len(self.row_of))

    def compacted(
        self, needed: Tensor, sizes: np.ndarray, room: np.ndarray, groups: Tensor, visible: Tensor
    ) -> tuple["TreeCache", Tensor]:
        """Move the `needed` slots to a new cache, and return it with what these sequences see there."""
        new = TreeCache(self.shapes, sizes, room, self.device)
        kept = needed.flatten().argsort(stable=True)[: int(sizes.sum())]
        row = kept // self.slots
        slot = kept % self.slots
        new.positions = new.table(self.positions[row, slot])
        for layer in list(self.layers):  # Each layer is freed as it goes.
            moved = [tensor[row.to(tensor.device), :, slot.to(tensor.device)] for tensor in self.layers.pop(layer)]
            new.store(layer, *new.indices, moved)
        rows = new._row_of[groups]
        return new, visible.gather(1, new.table(slot)[rows]) & (new.owners[rows] == groups[:, None])


class TreeAttention:
    """It stands in for a model's own attention during one forward pass, and adds each layer's window to `windows`."""

    def __init__(self, cache: TreeCache, tokens: ForwardPass, windows: set[int | None]) -> None:
        self.cache, self.tokens, self.windows = cache, tokens, windows
        self._prepared: dict[tuple[int | None, int, torch.device], Attention] = {}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("s_aux") is not None:
            raise NotImplementedError("attention sinks")
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        keys, values = self.cache.store(layer, self.tokens.row, self.tokens.slot, [key, value])
        query = query.unflatten(1, (key.shape[1], -1))
        window = options.get("sliding_window")
        if (kind := (window, query.shape[2], query.device)) not in self._prepared:
            self.windows.add(window)
            self._prepared[kind] = self.cache.shapes.attention(self.tokens, self._mask(window, query), query.shape[2])
        kernel = partial(_kernel, options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"))
        return self._prepared[kind](kernel, query, keys, values).flatten(1, 2)[None]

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
