"""Choosing the channels that explain most of a layer's output: forward selection, then swaps."""

import torch
from torch import Tensor

SHORTLIST = 3  # times the channels to be moved
STEPS = 48  # in which a whole layer's width would be added
SWAP_ROUNDS = 6


class Subset:
    """A regression on some of the channels, kept up to date by the sweep operator (Goodnight, 1979).

    In the swept table, one formula gives both what an absent channel would add and what a present one would cost to
    drop. A channel of a convolution is `taps` columns.
    """

    def __init__(self, table: Tensor, taps: int, inside: Tensor | None = None) -> None:
        self.table, self.taps = table, taps  # [XᵀX, XᵀY]
        self.inside = (
            torch.zeros(len(table) // taps, dtype=torch.bool, device=table.device) if inside is None else inside
        )
        self.explained = 0.0

    def _columns(self, channels: Tensor) -> Tensor:
        return (channels[:, None] * self.taps + torch.arange(self.taps, device=channels.device)).flatten()

    def worth(self) -> Tensor:
        size, count = len(self.table), len(self.inside)
        cross = self.table[:, size:]
        if self.taps == 1:
            return cross.square().sum(1) / self.table.diagonal().abs()
        blocks = self.table[:, :size].unflatten(1, (count, -1)).unflatten(0, (count, -1)).diagonal(0, 0, 2)
        cross = cross.unflatten(0, (count, -1))
        return (cross * torch.linalg.solve(blocks.permute(2, 0, 1), cross)).sum((1, 2)).abs()

    def sweep(self, channels: Tensor) -> None:
        """Move channels that are all absent in, or all present out."""
        at, size, sign = self._columns(channels), len(self.table), -1 if self.inside[channels[0]] else 1
        rows = self.table[at]
        inverse = torch.linalg.inv(rows[:, at])
        solved = inverse @ rows
        self.explained += float((rows[:, size:] * solved[:, size:]).sum())
        self.table.addmm_(rows[:, :size].T, solved, alpha=-1)
        self.table[at] = sign * solved
        self.table[:, at] = sign * solved[:, :size].T
        self.table[at[:, None], at] = -inverse
        self.inside[channels] = sign > 0

    def _ranked(self, *, adding: bool) -> Tensor:
        worth = self.worth()
        return (-worth if adding else worth).masked_fill(self.inside == adding, torch.inf).argsort(stable=True)

    def move(self, count: int, *, adding: bool) -> tuple[list[int], list[float]]:
        """Add the best channels or drop the cheapest, one by one within a shortlist, so that twins are seen as such."""
        shortlist = self._ranked(adding=adding)[: min(SHORTLIST * count, int((self.inside != adding).sum()))]
        at = self._columns(shortlist)
        rows = self.table[at]
        small = Subset(torch.cat([rows[:, at], rows[:, len(self.table) :]], 1), self.taps, self.inside[shortlist])
        places, changes = [], []
        for _ in range(count):
            before = small.explained
            small.sweep(place := small._ranked(adding=adding)[:1])
            places.append(place)
            changes.append(small.explained - before)
        self.sweep(moved := shortlist[torch.cat(places)])
        return moved.tolist(), changes

    def grow(self, count: int) -> tuple[list[int], list[float]]:
        """The channels in the order that they were added, and what each explained."""
        order: list[int] = []
        gains: list[float] = []
        while len(order) < count:
            channels, changes = self.move(min(self._stride, count - len(order)), adding=True)
            order, gains = order + channels, gains + changes
        return order, gains

    def swapped(self) -> Tensor:
        """The channels after rounds of adding some and dropping as many, for as long as that explains more."""
        best, most = self.inside.clone(), self.explained
        # With one at a time, the newcomer is mostly the first to go again.
        count = min(max(2, self._stride), int((~self.inside).sum()))
        for _ in range(SWAP_ROUNDS if count else 0):
            self.move(count, adding=True)
            self.move(count, adding=False)
            if self.explained <= most * (1 + 1e-9):
                break
            best, most = self.inside.clone(), self.explained
        return best.nonzero()[:, 0].cpu()

    @property
    def _stride(self) -> int:
        return max(1, len(self.inside) // STEPS)
