"""Spending one budget over all ladders, wherever it loses least. Numbers in, levels out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prunelab.files import Json
from prunelab.shrink.ladders import Ladder

SCALES_THE_REST = ("blocks", "tokens", "quantise")  # what they save is a share of what the others leave
TINY = 1e-12
# Each step takes time and changes a shape or the tokenizer, so one that saves next to nothing is left out.
WORTH_A_STEP = 0.015  # of the cost
FOR_FEWER_STEPS = 0.15  # the share by which the loss may then grow
Levels = tuple[int, ...]


@dataclass(frozen=True)
class Reading:
    """What was measured of one step alone."""

    amount: float  # as its ladder has it, and likewise
    predicted: float
    distance: float
    saved: float  # the share of the cost


@dataclass(frozen=True)
class Option:
    """A ladder, with the readings that put its losses and savings into the units that all share."""

    ladder: Ladder
    readings: Sequence[Reading]
    least: int = 0  # the level that the format demands
    price: float = 1.0  # of its losses

    def losses(self) -> np.ndarray:
        known = sorted(self.readings, key=lambda each: each.predicted)
        # Rounding can leave a divergence just below zero.
        logs = np.log(np.maximum([[each.predicted, each.distance] for each in known], 0) + TINY)
        scales = np.exp(np.interp(np.log(self.ladder.losses + TINY), logs[:, 0], logs[:, 1] - logs[:, 0]))
        losses = np.maximum.accumulate(scales * (self.ladder.losses + TINY))
        return np.concatenate([[0.0], losses[1:]])

    def savings(self) -> np.ndarray:
        known = sorted((each.amount, each.saved) for each in self.readings)
        amounts, saved = np.array([(0.0, 0.0), *known]).T
        beyond = np.maximum(0, self.ladder.amounts - amounts[-1]) * saved[-1] / amounts[-1]
        return np.minimum(np.interp(self.ladder.amounts, amounts, saved) + beyond, 0.99)


class Allocation:
    def __init__(self, options: Sequence[Option]) -> None:
        self.options = options
        self._losses, self._savings = [each.losses() for each in options], [each.savings() for each in options]
        self._scales = np.array([each.ladder.name in SCALES_THE_REST for each in options])

    def adjusted(self, prices: Mapping[str, float], tilt: float) -> "Allocation":
        def one(option: Option) -> Option:
            ladder = option.ladder
            return replace(
                option, ladder=ladder.tilted(tilt) if ladder.tilted else ladder, price=prices.get(ladder.name, 1)
            )

        return Allocation(list(map(one, self.options)))

    def tables(self, levels: Levels) -> list[Json]:
        return [each.ladder.tables[level - 1] for each, level in zip(self.options, levels, strict=True) if level]

    def loss(self, levels: Levels) -> float:
        return float(sum(each[level] for each, level in zip(self._losses, levels, strict=True)))

    def cost(self, levels: Levels) -> float:
        """The share of the dense model's that is predicted to be left."""
        return float(self._costs(levels, 0)[levels[0]])

    def _costs(self, levels: Levels, place: int) -> np.ndarray:
        """At each level of one ladder."""
        saved = np.tile(
            [each[level] for each, level in zip(self._savings, levels, strict=True)], (len(self._savings[place]), 1)
        )
        saved[:, place] = self._savings[place]
        return np.maximum(1 - saved[:, ~self._scales].sum(1), 0.01) * (1 - saved[:, self._scales]).prod(1)

    def levels_for(self, goal: float, held: Mapping[int, int] = {}) -> Levels:
        """The least loss at a cost of at most `goal`, or else the least cost. Ladders that are `held` do not move."""
        levels = self._cheapest(goal, held)
        slight = {
            place: option.least
            for place, option in enumerate(self.options)
            if place not in held and self._savings[place][levels[place]] < WORTH_A_STEP
        }
        if any(levels[place] > least for place, least in slight.items()):
            fewer = self._cheapest(goal, {**held, **slight})
            if self.cost(fewer) <= goal and self.loss(fewer) <= (1 + FOR_FEWER_STEPS) * self.loss(levels):
                return fewer
        return levels

    def _cheapest(self, goal: float, held: Mapping[int, int]) -> Levels:
        levels = [held.get(place, each.least) for place, each in enumerate(self.options)]
        free = [place for place in range(len(levels)) if place not in held]
        while (cost := self.cost(tuple(levels))) > goal:
            moves = [move for place in free if (move := self._best_move(tuple(levels), place, cost, goal))]
            if not moves:
                break
            levels[min(moves)[1]] += 1
        # A coarse step may have gone so far that finer ones before it are not needed.
        for place in sorted(free, key=lambda place: -self._losses[place][levels[place]]):
            least, limit = self.options[place].least, max(goal, self.cost(tuple(levels)))
            levels[place] = least + int((self._costs(tuple(levels), place)[least:] <= limit).argmax())
        return tuple(levels)

    def _best_move(self, levels: Levels, place: int, cost: float, goal: float) -> tuple[float, int] | None:
        """The least loss for a saving, over all deeper levels. What is saved beyond the goal does not count."""
        now = levels[place]
        saved = cost - np.maximum(self._costs(levels, place)[now + 1 :], goal)
        lost = (self._losses[place][now + 1 :] - self._losses[place][now]) * self.options[place].price
        return (float((lost[saved > 0] / saved[saved > 0]).min()), place) if (saved > 0).any() else None
