"""Choosing the channels that explain most of a layer's output: forward selection, then swaps."""

import torch
from torch import Tensor

from prunelab.hardware.host_memory import trim_heap

SHORTLIST = 3  # times the channels to be moved
STEPS = 48  # in which a whole layer's width would be added
SWAP_ROUNDS = 6
# Sweeping a table this large trims the heap, since the copies of its rows leave gaps of up to half its size.
MIN_BYTES_TO_TRIM = 256 << 20


class SubsetRegression:
    """A regression on some of the channels, kept up to date by the sweep operator (Goodnight, 1979).

    In the swept table, one formula gives both what an absent channel would add and what a present one would cost to
    drop. A convolution's channel is `kernel_size` columns. Choices stay on the device, so none is waited for.
    """

    def __init__(self, table: Tensor, kernel_size: int) -> None:
        self.table, self.kernel_size = table, kernel_size  # [XᵀX, XᵀY]
        self.inside = torch.zeros(len(table) // kernel_size, dtype=torch.bool, device=table.device)
        self.count = 0
        self.explained = table.new_zeros(())
        self._offsets = torch.arange(kernel_size, device=table.device)

    def _columns(self, channels: Tensor) -> Tensor:
        return channels if self.kernel_size == 1 else (channels[:, None] * self.kernel_size + self._offsets).flatten()

    def sweep(self, channels: Tensor, *, adding: bool) -> None:
        """Move channels that are all absent in, or all present out."""
        if self.table.is_cpu and self.table.nbytes >= MIN_BYTES_TO_TRIM:
            trim_heap()
        columns, size = self._columns(channels), len(self.table)
        sign = 1 if adding else -1
        rows = self.table[columns]
        inverse = torch.linalg.inv_ex(rows[:, columns]).inverse
        solved = inverse @ rows
        self.explained = self.explained + (rows[:, size:] * solved[:, size:]).sum()
        self.table.addmm_(rows[:, :size].T, solved, alpha=-1)
        self.table[columns] = sign * solved
        self.table[:, columns] = sign * solved[:, :size].T
        self.table[columns[:, None], columns] = -inverse
        self.inside.index_fill_(0, channels, adding)
        self.count += sign * len(channels)

    def coarser(self, size: int) -> "SubsetRegression":
        """Return a view in which each `size` neighbours, all present or all absent, count as one channel."""
        subset = SubsetRegression(self.table, size * self.kernel_size)
        subset.inside, subset.count = self.inside[::size].clone(), self.count // size
        return subset

    def move(self, count: int, *, adding: bool, spared: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Add the best channels or drop the cheapest, one by one within a shortlist, so that twins are seen as such."""
        sign, barred = 1 if adding else -1, self.inside == adding
        barred = barred if spared is None else barred | spared
        ranked = (-sign * _worth(self.table, self.kernel_size)).masked_fill(barred, torch.inf).argsort(stable=True)
        shortlist = ranked[: min(SHORTLIST * count, len(self.inside) - self.count if adding else self.count)]
        columns = self._columns(shortlist)
        rows = self.table[columns]
        subtable = torch.cat([rows[:, columns], rows[:, len(self.table) :]], 1)
        taken = barred[shortlist]
        picks, changes = [], []
        for _ in range(count):
            change, pick = (
                (sign * _worth(subtable, self.kernel_size)).masked_fill_(taken, -torch.inf).max(0, keepdim=True)
            )
            picks.append(pick)
            changes.append(change)
            taken.index_fill_(0, pick, True)
            _eliminate(subtable, self._columns(pick))
        moved = shortlist[torch.cat(picks)]
        self.sweep(moved, adding=adding)
        return moved, torch.cat(changes)

    def grow(self, count: int) -> tuple[Tensor, Tensor]:
        """Add `count` channels greedily. Return them in the order that they were added, and what each explained."""
        moves = [self.move(min(self._stride, count - done), adding=True) for done in range(0, count, self._stride)]
        return torch.cat([channels for channels, _ in moves]), torch.cat([gains for _, gains in moves])

    def swapped(self) -> Tensor:
        """Add some channels and drop as many, for as long as that explains more. Return the best set that it met."""
        best, max_explained = self.inside.clone(), self.explained
        # With one at a time, the newcomer is mostly the first to go again.
        count = min(max(2, self._stride), len(self.inside) - self.count)
        for _ in range(SWAP_ROUNDS if count else 0):
            self.move(count, adding=True)
            self.move(count, adding=False)
            if self.explained <= max_explained * (1 + 1e-9):
                break
            best, max_explained = self.inside.clone(), self.explained
        return best.cpu().nonzero()[:, 0]

    @property
    def _stride(self) -> int:
        return max(1, len(self.inside) // STEPS)


def _worth(table: Tensor, kernel_size: int) -> Tensor:
    """Return what each absent channel would explain, and what each present one would cost to drop."""
    size, count = len(table), len(table) // kernel_size
    cross = table[:, size:]
    if kernel_size == 1:
        return cross.norm(dim=1).square() / table.diagonal().abs()
    blocks = table[:, :size].unflatten(1, (count, -1)).unflatten(0, (count, -1)).diagonal(0, 0, 2)
    cross = cross.unflatten(0, (count, -1))
    return (cross * torch.linalg.solve_ex(blocks.permute(2, 0, 1), cross).result).sum((1, 2)).abs()


def _eliminate(table: Tensor, columns: Tensor) -> None:
    """Sweep in a way that is right only for the other channels, which is enough where none moves twice."""
    rows = table.index_select(0, columns)
    pivot = rows.index_select(1, columns)
    solved = rows / pivot if len(rows) == 1 else torch.linalg.solve_ex(pivot, rows).result
    table.addmm_(rows[:, : len(table)].T, solved, alpha=-1)
