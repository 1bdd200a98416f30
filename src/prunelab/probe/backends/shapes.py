"""The shapes that the tree's cache and attention take.

A CPU pays for padding, so it gets nearly exact shapes and many calls. A GPU pays for each call and each new shape,
so it gets few of both.
"""

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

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


class Shapes(Protocol):
    pass_tokens: int
    reads_whole_rows: bool

    def zeros(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Allocate keys or values. Attention reads some unused slots, and its mask would not hide a NaN there."""

    def place(self, needs: np.ndarray) -> Placement:
        """Put the groups in rows that have the slots that each needs."""

    def passes(self, row: np.ndarray, slot: np.ndarray) -> list[np.ndarray]:
        """Split these tokens' indices into passes that read each row from left to right."""

    def padded(self, tokens: int) -> int:
        """Return the padded size of a pass with this many tokens."""

    def attention(self, tokens: ForwardPass, mask: Tensor, heads_per_key: int) -> Attention:
        """Prepare attention on queries of shape (tokens, key heads, heads per key, size), so no key is repeated."""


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
        try:  # torch's own zeros would write every page.
            pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError from error
        return torch.frombuffer(pages, dtype=like.dtype).view(shape)

    def place(self, needs: np.ndarray) -> Placement:
        row = np.maximum((needs > 0).cumsum() - 1, 0)  # A finished group leaves no gap between its neighbours.
        return Placement(int(row[-1]) + 1, int(needs.max()) * 3 // 2 + 64, row)

    def passes(self, row: np.ndarray, slot: np.ndarray) -> list[np.ndarray]:
        return _in_parts(np.lexsort((slot, row)), self.pass_tokens)

    def padded(self, tokens: int) -> int:
        return tokens

    def attention(self, tokens: ForwardPass, mask: Tensor, heads_per_key: int) -> Attention:
        calls, masks = list(self._calls(tokens)), []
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
        slots, call, shortest = tokens.slot.tolist(), None, 0
        for row, (first, last) in enumerate(pairwise([0, *tokens.counts.cumsum().tolist()])):
            for start, end in pairwise([*range(first, last, self.call_tokens), last]):
                length = slots[end - 1] + 1
                if call and call.rows.stop == row and _size(call.tokens) == _size(call.rows) * (end - start):
                    shortest, longest = min(shortest, length), max(call.length, length)
                    if (longest - shortest) * (end - start) <= self.call_padding:
                        call = Call(slice(call.rows.start, row + 1), slice(call.tokens.start, end), longest)
                        continue
                if call:
                    yield call
                call, shortest = Call(slice(row, row + 1), slice(start, end), length), length
        if call:
            yield call


@dataclass
class FixedShapes:
    """Groups share rows. A call's shape follows from the rows' length and its columns, which take few values."""

    call_slots: int = 16384
    least_slots: int = 1024
    prompt_columns: int = 256
    pass_tokens: int = 4096
    reads_whole_rows: bool = True

    def zeros(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_zeros(shape)

    def place(self, needs: np.ndarray) -> Placement:
        slots = max(self.least_slots, next_power(2, needs.max()))
        used, row = np.zeros(len(needs), int), np.zeros(len(needs), int)
        for group in np.argsort(-needs, kind="stable"):  # This is first-fit decreasing.
            row[group] = np.argmax(used + needs[group] <= slots)
            used[row[group]] += needs[group]
        return Placement(max(int(row.max()) + 1, self._call_rows(slots)), slots, row)

    def _call_rows(self, slots: int) -> int:
        return max(1, self.call_slots // slots)

    def passes(self, row: np.ndarray, slot: np.ndarray) -> list[np.ndarray]:
        order, strip = np.lexsort((slot, row)), slot // self.prompt_columns
        return [part for each in np.unique(strip) for part in _in_parts(order[strip[order] == each], self.pass_tokens)]

    def padded(self, tokens: int) -> int:
        step = min(256, next_power(2, max(16, tokens)))
        return math.ceil(tokens / step) * step

    def attention(self, tokens: ForwardPass, mask: Tensor, heads_per_key: int) -> Attention:
        rows, slots = len(tokens.counts), mask.shape[1]
        columns, size = next_power(4, max(16, tokens.counts.max())), self._call_rows(slots)
        # The last call steps back over rows that are done, so that it has the shape of the others.
        in_use = [start for start in range(0, rows, size) if tokens.counts[start : start + size].any()]
        starts = [min(start, rows - size) for start in in_use]
        row, column = tokens.row.to(mask.device), tokens.column.to(mask.device)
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
