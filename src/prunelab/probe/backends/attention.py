"""The KV cache of a tree of tokens, and attention over it. It has rows of slots, and a group is all in one row."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.hardware.devices import upload
from prunelab.probe.backends.shapes import Attention, ForwardPass, Shapes


class TreeCache:
    def __init__(self, shapes: Shapes, sizes: np.ndarray, room: np.ndarray, device: torch.device) -> None:
        """Give each group `sizes` slots side by side, in a row that has `room` for more."""
        self.shapes, self.device = shapes, device
        placement = shapes.place(sizes + room)
        self.rows, self.slots, self.row_of = placement.rows, placement.slots, placement.row
        self.used, self.start_of = np.zeros(self.rows, int), np.zeros(len(sizes), int)
        for number, (row, size) in enumerate(zip(self.row_of, sizes, strict=True)):
            self.start_of[number] = self.used[row]
            self.used[row] += size
        # These are the group, the row and the slot of each token that is there from the start.
        group = np.repeat(np.arange(len(sizes)), sizes)
        self.row = self.row_of[group]
        self.slot = self.start_of[group] + np.arange(len(group)) - (sizes.cumsum() - sizes)[group]
        self.indices = (upload(self.row, device), upload(self.slot, device))
        self.owners, self.positions = self.table(upload(group, device), len(sizes)), torch.empty(0)
        self._row_of, self._used = upload(self.row_of, device), upload(self.used, device)
        self.layers: dict[nn.Module, list[Tensor]] = {}
        self.wasted = 0  # This counts the slots that no live sequence saw, summed over the passes.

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
        self.used, self._used = self.used + counts, self._used + so_far[-1]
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
        row, slot = kept // self.slots, kept % self.slots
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
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        keys, values = self.cache.store(layer, self.tokens.row, self.tokens.slot, [key, value])
        query, window = query.unflatten(1, (key.shape[1], -1)), options.get("sliding_window")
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
