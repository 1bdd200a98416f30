"""The keys and values of a tree of tokens, in rows of slots. All of a group's tokens are in one row."""

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.hardware.devices import upload
from prunelab.probe.backends.shapes import Shapes


class TreeCache:
    def __init__(self, shapes: Shapes, sizes: np.ndarray, room: np.ndarray, device: torch.device) -> None:
        """Each group gets `sizes` slots side by side, and its row has `room` for more."""
        self.shapes, self.device = shapes, device
        placed = shapes.place(sizes + room)
        self.rows, self.slots, self.row_of = placed.rows, placed.slots, placed.row
        self.used, self.start_of = np.zeros(self.rows, int), np.zeros(len(sizes), int)
        for number, (row, size) in enumerate(zip(self.row_of, sizes, strict=True)):
            self.start_of[number] = self.used[row]
            self.used[row] += size
        # Of the slots that are in use from the start, group by group.
        group = np.repeat(np.arange(len(sizes)), sizes)
        self.row = self.row_of[group]
        self.slot = self.start_of[group] + np.arange(len(group)) - (sizes.cumsum() - sizes)[group]
        self.places = (upload(self.row, device), upload(self.slot, device))
        self.owners, self.positions = self.table(upload(group, device), len(sizes)), torch.empty(0)
        self._row_of, self._used = upload(self.row_of, device), upload(self.used, device)
        self.layers: dict[nn.Module, list[Tensor]] = {}
        self.wasted = 0  # the slots that no live sequence saw, summed over the passes

    def table(self, values: Tensor, elsewhere: int = 0) -> Tensor:
        """A value for each slot, from those of the slots that were in use from the start."""
        return values.new_full((self.rows, self.slots), elsewhere).index_put_(self.places, values)

    def counts(self, tokens: np.ndarray) -> np.ndarray:
        """Of each row, from those of each group."""
        return np.bincount(self.row_of, tokens, self.rows).astype(int)

    def append(self, groups: Tensor, positions: Tensor, counts: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The next free slots for these tokens: the row, the slot, and the place among the row's new tokens."""
        row = self._row_of[groups]
        so_far = (row[:, None] == torch.arange(self.rows, device=self.device)).cumsum(0)
        column = so_far.gather(1, row[:, None])[:, 0] - 1
        slot = self._used[row] + column
        self.owners[row, slot], self.positions[row, slot] = groups, positions
        self.used, self._used = self.used + counts, self._used + so_far[-1]
        return row, slot, column

    def store(self, layer: nn.Module, row: Tensor, slot: Tensor, fresh: list[Tensor]) -> list[Tensor]:
        """Write the layer's keys and values, each (tokens, heads, size). Returns all that it has."""
        if layer not in self.layers:
            self.layers[layer] = [
                self.shapes.zeros(each, (self.rows, each.shape[1], self.slots, each.shape[2])) for each in fresh
            ]
        for kept, each in zip(self.layers[layer], fresh, strict=True):
            kept[row.to(kept.device), :, slot.to(kept.device)] = each
        return self.layers[layer]

    def share_start(self, length: int) -> None:
        """Copy the first group's first slots to every group."""
        row = upload(self.row_of[:, None], self.device)
        slot = upload(self.start_of[:, None] + np.arange(length), self.device)
        for layer, tensors in self.layers.items():
            first = [each[self.row_of[0], :, :length].transpose(0, 1).clone() for each in tensors]
            self.store(layer, row, slot, first)

    def needed(self, groups: Tensor, visible: Tensor) -> Tensor:
        """The owner of each slot that one of these sequences sees. Other slots get a number past the last group."""
        seen = torch.zeros_like(self.owners, dtype=torch.int32).index_add_(0, self._row_of[groups], visible.int())
        return self.owners.masked_fill(seen == 0, len(self.row_of))

    def compacted(
        self, needed: Tensor, sizes: np.ndarray, room: np.ndarray, groups: Tensor, visible: Tensor
    ) -> tuple["TreeCache", Tensor]:
        """A cache with just the `needed` slots, and what these sequences see in it. This one is emptied as it goes."""
        new = TreeCache(self.shapes, sizes, room, self.device)
        kept = needed.flatten().argsort(stable=True)[: int(sizes.sum())]
        row, slot = kept // self.slots, kept % self.slots
        new.positions = new.table(self.positions[row, slot])
        for layer in list(self.layers):
            moved = [each[row.to(each.device), :, slot.to(each.device)] for each in self.layers.pop(layer)]
            new.store(layer, *new.places, moved)
        rows = new._row_of[groups]
        return new, visible.gather(1, new.table(slot)[rows]) & (new.owners[rows] == groups[:, None])
