"""From the frontier to the one point that meets the budget, for a budget of cost and for one of quality."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from prunelab.files import Json
from prunelab.results.shrink import Costs, Point
from prunelab.shrink.plans import Plan, Planner
from prunelab.shrink.points import Points
from prunelab.specs.budgets import BudgetSettings
from prunelab.stats import Interval, unseen_share

STAGE = "Landing on the budget"
TRIES = 6  # for a cost
HALVINGS, FINISHES = 3, 3  # for a quality
# The shares of a budget between which a cost is near enough. A speed keeps some room for the next timing's noise.
NEAR = {"size": (0.98, 1.0), "flops": (0.985, 1.0), "speedup": (1 / 1.14, 1 / 1.07)}
WORTH_A_FINISH = 0.88  # of the cost so far


def most_bytes(size: float, dense: Costs) -> int:
    return int(size if size > 1 else size * dense.bytes)


@dataclass
class Landing(ABC):
    budget: BudgetSettings
    points: Points
    drafts: list[tuple[Plan, Point]] = field(default_factory=list, init=False)

    def draft(self, plan: Plan) -> Point:
        if known := [point for other, point in self.drafts if other.tables == plan.tables]:
            return known[0]
        self.drafts.append((plan, point := self.points.draft(plan.tables)))
        return point

    @abstractmethod
    def cost_of(self, costs: Costs) -> float:
        """What the search spends, as a share of the dense model's."""

    @property
    def goal(self) -> float:
        """The most of that which may be left."""
        return 1.0

    @abstractmethod
    def likely_share(self) -> float:
        """Of the plan that it will end on, by the drafts so far."""

    @abstractmethod
    def land(self, planner: Planner) -> Point:
        """Finished. If none meets the budget, the nearest."""


class OnCost(Landing):
    def cost_of(self, costs: Costs) -> float:
        dense = self.points.meter.dense
        if self.budget.speedup:
            return 1 / (costs.speedup or 1)
        return costs.bytes / dense.bytes if self.budget.size else costs.flops / dense.flops

    @property
    def goal(self) -> float:
        budget, dense = self.budget, self.points.meter.dense
        return (
            most_bytes(budget.size, dense) / dense.bytes if budget.size else budget.flops or 1 / (budget.speedup or 1)
        )

    @property
    def _near(self) -> tuple[float, float]:
        low, high = NEAR[self.budget.budgets[0]]
        return low * self.goal, high * self.goal

    @property
    def _measured(self) -> list[tuple[Plan, float]]:
        return [(plan, self.cost_of(point)) for plan, point in self.drafts]

    def likely_share(self) -> float:
        return self._share_between(self._measured)

    def _share_between(self, measured: list[tuple[Plan, float]]) -> float:
        """The predicted share at which the measured cost should be in the middle of what is near enough."""
        aim = math.prod(self._near) ** 0.5
        known = sorted([(1.0, 1.0), *((plan.share, cost) for plan, cost in measured)])
        if not (deep := max((each for each in known if each[1] <= aim), default=None)):
            return known[0][0] * (aim / known[0][1]) ** 1.5
        light = min((each for each in known if each[0] > deep[0]), default=deep)
        return float(np.exp(np.interp(math.log(aim), np.log([deep[1], light[1]]), np.log([deep[0], light[0]]))))

    def land(self, planner: Planner) -> Point:
        tried, (low, high) = self._measured, self._near
        for number in range(TRIES):
            self.points.progress.stage(STAGE, number, TRIES)
            misses = [plan.tables for plan, cost in tried if cost > high]
            share = 0 if number == TRIES - 1 and len(misses) == len(tried) else self._share_between(tried)
            while (plan := planner.at(share)).tables in misses and plan != planner.deepest:
                share = 0.99 * min(share, plan.share)
            if any(plan.tables == other.tables for other, _ in tried):
                break
            cost = self.cost_of(self.points.costs(plan.tables, is_timed=bool(self.budget.speedup)))
            tried.append((plan, cost))
            if low <= cost <= high:
                break
        meeting = [plan for plan, cost in tried if cost <= high] or [plan for plan, cost in tried if cost <= self.goal]
        if not meeting:
            return self.points.finished(min(tried, key=lambda each: each[1])[0].tables)
        return self.points.finished(list(map(self._filling, min(meeting, key=lambda plan: plan.loss).tables)))

    def _filling(self, table: Json) -> Json:
        """A GGUF file spends its last bytes on finer types."""
        if not self.budget.size or "bits" not in table:
            return table
        return {"step": "quantise", "size": most_bytes(self.budget.size, self.points.meter.dense)}


class OnQuality(Landing):
    def cost_of(self, costs: Costs) -> float:
        dense = self.points.meter.dense
        return (costs.bytes / dense.bytes + costs.flops / dense.flops) / 2

    def _holds(self, point: Point) -> bool:
        return not point.collapsed and point.most_drop <= self._limit

    @cached_property
    def _limit(self) -> float:
        """The most that a candidate's predicted interval may reach."""
        points, budget = self.points, self.budget.max_drop or 0
        unchanged = points.most_drop(Interval(0, 0, unseen_share(points.judge.size)), 0) * (1 + 1e-2)
        if unseen_share(points.test_size) > budget:
            # No model can meet the budget on so few examples, so take one that seems well within it.
            return unchanged + budget / 2
        return max(budget, unchanged)

    @property
    def _failing(self) -> float:
        """The share of the lightest draft that fails. One that holds beyond it was lucky."""
        return max((plan.share for plan, point in self.drafts if not self._holds(point)), default=0.0)

    def likely_share(self) -> float:
        return min((plan.share for plan, _ in self.drafts if plan.share > self._failing), default=1.0)

    def land(self, planner: Planner) -> Point:
        for number in range(HALVINGS):
            self.points.progress.stage(STAGE, number, HALVINGS)
            between = (max(self._failing, planner.deepest.share) * min(self.likely_share(), planner.at(1).share)) ** 0.5
            self.draft(planner.at(between))
        plans = sorted((plan for plan, _ in self.drafts), key=lambda plan: plan.share)
        plan = next((each for each in plans if each.share > self._failing), plans[-1])
        if self._holds(point := self.points.finished(plan.tables)):
            return self._deeper(planner, plan, point)
        for _ in range(FINISHES - 1):
            if not (lighter := planner.at_loss(plan.loss / 2)) or lighter.share <= plan.share:
                break
            if self._holds(point := self.points.finished((plan := lighter).tables)):
                break
        return point

    def _deeper(self, planner: Planner, plan: Plan, point: Point) -> Point:
        """The full repair and distillation may have left room for more."""
        gain = (self.draft(plan).distance or 0) / max(point.distance or 0, 1e-12)
        if not (deeper := planner.at_loss(plan.loss * gain)) or deeper.share > WORTH_A_FINISH * plan.share:
            return point
        return other if self._holds(other := self.points.finished(deeper.tables)) else point
