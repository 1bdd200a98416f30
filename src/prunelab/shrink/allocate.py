"""Spending one budget over all steps' candidates, wherever it is predicted to lose least. Nothing here runs a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from prunelab.specs.step_bases import StepSpec
from prunelab.steps.candidates import Candidates, Phase

TINY = 1e-12
# Each step takes time and changes a shape or the tokenizer, so one that saves next to nothing is left out.
MIN_SAVING = 0.015  # as a share of the cost
LOSS_FOR_FEWER_STEPS = 0.15  # The loss may then grow by this share.
PLANS_CONSIDERED = 80  # between the original's cost and the lowest
WORTH_RECOVERING = 0.1  # A recovery step is added once pruning saves this share of the cost.
LEFT_AFTER_RECOVERY = 0.5  # This share of a quick estimate's loss is left after the full refit and the recovery.
Levels = tuple[int, ...]  # the level of each step's candidates


class TrialResult(NamedTuple):
    """One candidate's predicted figures, beside what was measured of it alone."""

    amount: float
    predicted_loss: float
    distance: float
    saving: float  # as a share of the cost


@dataclass(frozen=True)
class RatedStep:
    """A step's candidates, with the trials that put their losses and savings into the units that all steps share."""

    candidates: Candidates
    trials: Sequence[TrialResult]
    loss_weight: float = 1.0

    @property
    def min_level(self) -> int:
        return int(self.candidates.is_required)

    @cached_property
    def losses(self) -> np.ndarray:
        measured = sorted((trial.predicted_loss, trial.distance) for trial in self.trials)
        # Rounding can leave a divergence just below zero.
        log_predicted, log_measured = np.log(np.maximum(measured, 0) + TINY).T
        predicted = self.candidates.losses + TINY
        scales = np.exp(np.interp(np.log(predicted), log_predicted, log_measured - log_predicted))
        return np.concatenate([[0.0], np.maximum.accumulate(scales * predicted)[1:]])

    @cached_property
    def savings(self) -> np.ndarray:
        measured = sorted((trial.amount, trial.saving) for trial in self.trials)
        amounts, savings = np.array([(0.0, 0.0), *measured]).T
        extrapolated = np.maximum(0, self.candidates.amounts - amounts[-1]) * savings[-1] / amounts[-1]
        return np.minimum(np.interp(self.candidates.amounts, amounts, savings) + extrapolated, 0.99)


@dataclass(frozen=True)
class Allocation:
    steps: Sequence[RatedStep]

    def adjusted(self, loss_weights: Mapping[int, float], tilt: float) -> "Allocation":
        """Return it with these weights on the losses of the steps at these indices, and with a tilt by depth."""
        steps = []
        for index, step in enumerate(self.steps):
            candidates = step.candidates.tilted(tilt) if step.candidates.tilted else step.candidates
            steps.append(RatedStep(candidates, step.trials, loss_weights.get(index, 1)))
        return Allocation(steps)

    def specs(self, levels: Levels) -> list[StepSpec]:
        return [step.candidates.items[level - 1].spec for step, level in zip(self.steps, levels, strict=True) if level]

    def loss(self, levels: Levels) -> float:
        return float(sum(step.losses[level] for step, level in zip(self.steps, levels, strict=True)))

    def cost(self, levels: Sequence[int]) -> float:
        """Return the share of the original's cost that is predicted to be left."""
        return float(self._costs(levels, 0)[levels[0]])

    def _costs(self, levels: Sequence[int], index: int) -> np.ndarray:
        """Return the cost at each level of one step, while the others keep theirs."""
        current = [step.savings[level] for step, level in zip(self.steps, levels, strict=True)]
        savings = np.tile(current, (len(self.steps[index].savings), 1))
        savings[:, index] = self.steps[index].savings
        scales = np.array([step.candidates.scales_the_rest for step in self.steps])
        left = np.maximum(1 - savings[:, ~scales].sum(1), 0.01)
        return left * (1 - savings[:, scales]).prod(1)

    def levels_for(self, goal: float, fixed: Mapping[int, int] = {}) -> Levels:
        """Return the levels that lose least within the cost `goal`, or else cost least. Those in `fixed` stay."""
        levels = self._greedy(goal, fixed)
        slight = {
            index: step.min_level
            for index, step in enumerate(self.steps)
            if index not in fixed and step.savings[levels[index]] < MIN_SAVING
        }
        if any(levels[index] > min_level for index, min_level in slight.items()):
            fewer = self._greedy(goal, {**fixed, **slight})
            if self.cost(fewer) <= goal and self.loss(fewer) <= (1 + LOSS_FOR_FEWER_STEPS) * self.loss(levels):
                return fewer
        return levels

    def _greedy(self, goal: float, fixed: Mapping[int, int]) -> Levels:
        # `solvers.greedy` does not serve here, since what a step saves depends on the levels of the others.
        levels = [fixed.get(index, step.min_level) for index, step in enumerate(self.steps)]
        free = [index for index in range(len(levels)) if index not in fixed]
        while (cost := self.cost(levels)) > goal:
            rates = {index: self._best_rate(levels, index, cost, goal) for index in free}
            if min(rates.values(), default=math.inf) == math.inf:
                break
            levels[min(rates, key=rates.__getitem__)] += 1
        # A coarse step may have gone so far that finer ones before it are not needed.
        for index in sorted(free, key=lambda index: -self.steps[index].losses[levels[index]]):
            min_level = self.steps[index].min_level
            limit = max(goal, self.cost(levels))
            levels[index] = min_level + int((self._costs(levels, index)[min_level:] <= limit).argmax())
        return tuple(levels)

    def _best_rate(self, levels: Sequence[int], index: int, cost: float, goal: float) -> float:
        """Return a step's least loss for a saving, over its deeper levels. A saving beyond the goal does not count."""
        step, level = self.steps[index], levels[index]
        saved = cost - np.maximum(self._costs(levels, index)[level + 1 :], goal)
        lost = (step.losses[level + 1 :] - step.losses[level]) * step.loss_weight
        return float((lost[saved > 0] / saved[saved > 0]).min(initial=math.inf))


@dataclass(frozen=True)
class Plan:
    """Steps that have not been measured together, with their predicted figures."""

    cost: float  # as a share of the original's
    loss: float
    specs: list[StepSpec]
    only_quantises: bool


@dataclass(frozen=True)
class Planner:
    """Gives the plan for a cost or a loss, with the recovery step where that is worth its time."""

    allocation: Allocation
    recovery: Candidates | None = None

    def at_cost(self, cost: float) -> Plan:
        allocation = self.allocation
        levels = allocation.levels_for(cost)
        if self._recovers(levels):
            levels = self._recovered.levels_for(cost)
        specs = allocation.specs(levels)
        phases = [step.candidates.phase for step, level in zip(allocation.steps, levels, strict=True) if level]
        if self.recovery and self._recovers(levels):
            position = sum(phase < Phase.RECOVERY for phase in phases)
            specs.insert(position, self.recovery.lightest)
        return Plan(allocation.cost(levels), allocation.loss(levels), specs, phases == [Phase.QUANTISATION])

    def _recovers(self, levels: Levels) -> bool:
        pairs = zip(self.allocation.steps, levels, strict=True)
        pruning = [level if step.candidates.is_recoverable else 0 for step, level in pairs]
        if not self.recovery or not any(pruning):
            return False
        return self.recovery.is_required or 1 - self.allocation.cost(pruning) >= WORTH_RECOVERING

    @cached_property
    def _recovered(self) -> Allocation:
        """The allocation in which the losses that a recovery wins back count for less."""
        steps = list(self.allocation.steps)
        for index, step in enumerate(steps):
            if step.candidates.is_recoverable:
                steps[index] = replace(step, loss_weight=step.loss_weight * LEFT_AFTER_RECOVERY)
        return Allocation(steps)

    @cached_property
    def deepest(self) -> Plan:
        return self.at_cost(0)

    @cached_property
    def _lightest_first(self) -> list[Plan]:
        costs = np.geomspace(1, self.deepest.cost, PLANS_CONSIDERED)
        plans = {repr(plan.specs): plan for plan in map(self.at_cost, costs) if plan.specs}
        return sorted(plans.values(), key=lambda plan: -plan.cost)

    def at_loss(self, loss: float) -> Plan | None:
        """Return the deepest plan that loses no more than this, or else the lightest."""
        within = [plan for plan in self._lightest_first if plan.loss <= loss]
        return within[-1] if within else next(iter(self._lightest_first), None)

    def spread(self, count: int, max_loss: float, min_cost: float) -> list[Plan]:
        """Return plans at even ratios of their costs, down to that loss or that cost, whichever is deeper."""
        plans = [
            plan
            for index, plan in enumerate(self._lightest_first)
            if plan.loss <= max_loss or plan.cost >= min_cost or index < count
        ]
        if not plans:
            return []
        # Quantising alone comes first, since nothing lighter is then worth having.
        start = next((plan.cost for plan in plans if plan.only_quantises), plans[-1].cost ** (1 / count))
        chosen = []
        for wanted in np.geomspace(start, plans[-1].cost, count)[: len(plans)]:
            chosen.append(min(plans, key=lambda plan: abs(math.log(plan.cost / wanted))))
            plans.remove(chosen[-1])
        return sorted(chosen, key=lambda plan: -plan.cost)
