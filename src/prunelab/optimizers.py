"""The Dung Beetle Optimizer (Xue and Shen, 2023) and random search. Both minimise.

A search is a function of its seed and of the costs that it was told, so telling a new one the same costs resumes it.
"""

from collections.abc import Sequence

import numpy as np

ROLE_SHARES = (6, 6, 7, 11)  # A population of 30 has so many rollers, breeders, foragers and thieves.


class RandomSearch:
    """A search of `steps + 1` uniform populations, which is the same budget as the beetles get."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray, population: int, steps: int, seed: int) -> None:
        self.lower, self.upper, self.steps = lower, upper, steps
        self.rng = np.random.default_rng(seed)
        self.step = 0
        self.trials = self.rng.uniform(lower, upper, (population, len(lower)))
        self.best, self.best_cost = self.trials[0], np.inf

    @property
    def done(self) -> bool:
        return self.step > self.steps

    def ask(self) -> np.ndarray:
        """Return the positions to score next, a row each."""
        return self.trials

    def tell(self, costs: Sequence[float] | np.ndarray) -> None:
        costs = np.asarray(costs, dtype=float)
        if costs.min() < self.best_cost:
            self.best = self.trials[costs.argmin()]
            self.best_cost = float(costs.min())
        self.step += 1
        self.trials = self._next_trials(costs)

    def _next_trials(self, costs: np.ndarray) -> np.ndarray:
        return self.rng.uniform(self.lower, self.upper, self.trials.shape)


class DungBeetles(RandomSearch):
    def __init__(self, lower: np.ndarray, upper: np.ndarray, population: int, steps: int, seed: int) -> None:
        super().__init__(lower, upper, population, steps, seed)
        self.positions = self.trials
        self.costs = np.full(population, np.inf)
        self.role_starts = np.round(np.cumsum(ROLE_SHARES[:-1]) * population / sum(ROLE_SHARES)).astype(int)

    def _next_trials(self, costs: np.ndarray) -> np.ndarray:
        rng = self.rng
        earlier = self.positions
        improved = costs < self.costs
        self.positions = np.where(improved[:, None], self.trials, earlier)
        self.costs = np.where(improved, costs, self.costs)
        latest_best, latest_worst = self.trials[costs.argmin()], self.trials[costs.argmax()]
        rollers, breeders, foragers, thieves = np.split(self.positions, self.role_starts)
        rolled = _roll(rng, rollers, earlier[: len(rollers)], latest_worst)
        low, high = self._region(latest_best)
        eggs = latest_best + rng.random(breeders.shape) * (breeders - low)
        bred = np.clip(eggs + rng.random(breeders.shape) * (breeders - high), low, high)
        low, high = self._region(self.best)
        foraged = foragers + rng.normal(size=(len(foragers), 1)) * (foragers - low)
        foraged += rng.random(foragers.shape) * (foragers - high)
        distances = np.abs(thieves - latest_best) + np.abs(thieves - self.best)
        stolen = self.best + 0.5 * rng.normal(size=thieves.shape) * distances
        return np.clip(np.concatenate([rolled, bred, foraged, stolen]), self.lower, self.upper)

    def _region(self, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return centre·(1 ∓ R), in order also where a coordinate is negative. R falls from 1 to 0 over the steps."""
        reach = np.abs(centre) * max(0.0, 1 - self.step / max(self.steps, 1))
        return np.maximum(centre - reach, self.lower), np.minimum(centre + reach, self.upper)


def _roll(rng: np.random.Generator, x: np.ndarray, earlier: np.ndarray, worst: np.ndarray) -> np.ndarray:
    per_beetle = (len(x), 1)
    direction = np.where(rng.random(per_beetle) < 0.9, 1, -1)
    rolled = x + direction * 0.1 * earlier + 0.3 * np.abs(x - worst)
    theta = rng.uniform(0, np.pi, per_beetle)
    danced = x + np.where(theta == np.pi / 2, 0, np.tan(theta)) * np.abs(x - earlier)
    return np.where(rng.random(per_beetle) < 0.9, rolled, danced)
