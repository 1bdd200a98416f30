"""For each structure, and for the bit widths, a ladder: its steps from the lightest to the deepest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from prunelab.files import Json

MOST_RUNGS = 200


@dataclass(frozen=True)
class Ladder:
    """Level 0 leaves the model as it is, and level n takes the step `tables[n - 1]`."""

    name: str
    tables: list[Json]
    amounts: np.ndarray  # by level: what is saved grows in proportion
    losses: np.ndarray  # by level, as predicted, in a unit of its own
    # Where the loss is weighed by depth, the ladder for a tilt: above 0, early layers give up more.
    tilted: Callable[[float], "Ladder"] | None = field(default=None, compare=False)

    @property
    def top(self) -> int:
        return len(self.tables)

    def level_near(self, share: float) -> int:
        """That takes about this share of the deepest step's amount."""
        return 1 + int(np.abs(self.amounts[1:] - share * self.amounts[-1]).argmin())


def ladder_of(name: str, rungs: Sequence[tuple[Json, float, float]]) -> Ladder:
    """From each step's settings, amount and loss."""
    amounts, losses = (np.array([0.0, *(rung[place] for rung in rungs)]) for place in (1, 2))
    return Ladder(name, [{"step": name} | rung[0] for rung in rungs], amounts, np.maximum.accumulate(losses))


@dataclass(frozen=True)
class LayerOptions:
    """What one layer can keep."""

    counts: Sequence[int]  # of its units: all of them first, and then ever fewer
    price: float  # what one unit costs
    losses: np.ndarray  # by count


def _rung(layers: Sequence[LayerOptions], keep: Sequence[int], settings: Json) -> tuple[Json, float, float]:
    pairs = list(zip(layers, keep, strict=True))
    amount = sum(layer.price * (layer.counts[0] - count) for layer, count in pairs)
    return settings | {"keep": list(keep)}, amount, float(sum(layer.losses[count] for layer, count in pairs))


def even_counts(options: Sequence[Sequence[int]]) -> list[list[int]]:
    """Every layer keeps about the same share."""
    finest = max(options, key=len)
    shares = [count / finest[0] for count in finest[1:]]
    rows = (tuple(min(own, key=lambda count: abs(count / own[0] - share)) for own in options) for share in shares)
    return [list(row) for row in dict.fromkeys(rows) if row != tuple(own[0] for own in options)]


def even_ladder(name: str, layers: Sequence[LayerOptions], keeps: Sequence[Sequence[int]], settings: Json) -> Ladder:
    return ladder_of(name, [_rung(layers, keep, settings) for keep in keeps])


def uneven_ladder(name: str, layers: Sequence[LayerOptions], settings: Json) -> Ladder:
    """The units that lose least for their price go first, from any layer."""

    @cache
    def tilted(tilt: float) -> Ladder:
        moves = []
        for place, layer in enumerate(layers):
            counts, weight = np.array(layer.counts), math.exp(tilt * (place / max(1, len(layers) - 1) - 0.5))
            rates = np.maximum.accumulate(np.diff(layer.losses[counts]) / -np.diff(counts)) * weight / layer.price
            moves += [(rate, turn, place) for turn, rate in enumerate(rates, 1)]
        keep, rungs, every = [layer.counts[0] for layer in layers], [], -(-len(moves) // MOST_RUNGS)
        for done, (_, turn, place) in enumerate(sorted(moves), 1):
            keep[place] = layers[place].counts[turn]
            if (len(moves) - done) % every == 0:
                rungs.append(_rung(layers, keep, settings))
        return replace(ladder_of(name, rungs), tilted=tilted)

    return tilted(0.0)
