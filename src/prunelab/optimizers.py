"""The Dung Beetle Optimizer (Xue and Shen, 2023) and random search. Both minimise.

A search is a function of its seed and of the costs that it was told, so telling a new one the same costs resumes it.
"""

from collections.abc import Sequence

import numpy as np

ROLE_SHARES = (6, 6, 7, 11)  # rollers, breeders, foragers and thieves, of 30


class RandomSearch:
    """`steps + 1` uniform populations: the same budget as the beetles get."""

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
        """The positions to score next, a row each."""
        return self.trials

    def tell(self, costs: Sequence[float] | np.ndarray) -> None:
        costs = np.asarray(costs, dtype=float)
        if costs.min() < self.best_cost:
            self.best, self.best_cost = self.trials[costs.argmin()], float(costs.min())
        self.step += 1
        self.trials = self._next_trials(costs)

    def _next_trials(self, costs: np.ndarray) -> np.ndarray:
        return self.rng.uniform(self.lower, self.upper, self.trials.shape)


class DungBeetles(RandomSearch):
    def __init__(self, lower: np.ndarray, upper: np.ndarray, population: int, steps: int, seed: int) -> None:
        super().__init__(lower, upper, population, steps, seed)
        self.positions, self.costs = self.trials, np.full(population, np.inf)
        self.roles = role_slices(population)

    def _next_trials(self, costs: np.ndarray) -> np.ndarray:
        earlier, improved = self.positions, costs < self.costs
        self.positions = x = np.where(improved[:, None], self.trials, earlier)
        self.costs = np.where(improved, costs, self.costs)
        latest_best, latest_worst = self.trials[costs.argmin()], self.trials[costs.argmax()]
        r = max(0.0, 1 - self.step / max(self.steps, 1))
        rollers, breeders, foragers, thieves = self.roles
        trials = [
            roll(self.rng, x[rollers], earlier[rollers], latest_worst),
            breed(self.rng, x[breeders], latest_best, *self._region(latest_best, r)),
            forage(self.rng, x[foragers], *self._region(self.best, r)),
            steal(self.rng, x[thieves], latest_best, self.best),
        ]
        return np.clip(np.concatenate(trials), self.lower, self.upper)

    def _region(self, centre: np.ndarray, r: float) -> tuple[np.ndarray, np.ndarray]:
        # centre·(1 ∓ R), in order also where a coordinate is negative.
        reach = np.abs(centre) * r
        return np.maximum(centre - reach, self.lower), np.minimum(centre + reach, self.upper)


def role_slices(population: int) -> list[slice]:
    ends = np.round(np.cumsum(ROLE_SHARES) * population / sum(ROLE_SHARES)).astype(int)
    return [slice(start, end) for start, end in zip([0, *ends[:-1]], ends, strict=True)]


def roll(rng: np.random.Generator, x: np.ndarray, earlier: np.ndarray, worst: np.ndarray) -> np.ndarray:
    each = (len(x), 1)
    a = np.where(rng.random(each) < 0.9, 1, -1)
    rolled = x + a * 0.1 * earlier + 0.3 * np.abs(x - worst)
    theta = rng.uniform(0, np.pi, each)
    danced = x + np.where(theta == np.pi / 2, 0, np.tan(theta)) * np.abs(x - earlier)
    return np.where(rng.random(each) < 0.9, rolled, danced)


def breed(rng: np.random.Generator, x: np.ndarray, best: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.clip(best + rng.random(x.shape) * (x - low) + rng.random(x.shape) * (x - high), low, high)


def forage(rng: np.random.Generator, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return x + rng.normal(size=(len(x), 1)) * (x - low) + rng.random(x.shape) * (x - high)


def steal(rng: np.random.Generator, x: np.ndarray, latest_best: np.ndarray, best: np.ndarray) -> np.ndarray:
    return best + 0.5 * rng.normal(size=x.shape) * (np.abs(x - latest_best) + np.abs(x - best))
