"""From the frontier to the one candidate that meets the budget, for a budget of cost and for one of quality."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from prunelab.results.shrink import Candidate, Costs
from prunelab.shrink.allocate import Plan, Planner
from prunelab.shrink.costs import max_bytes
from prunelab.shrink.measure import Measurer
from prunelab.stats import Interval, unseen_share

STAGE = "Closing in on the budget"
COST_TRIES = 6
BISECTIONS, FULL_BUILDS = 3, 3  # for a budget of quality
# The shares of a budget between which a cost is near enough. A speed keeps some room for the next timing's noise.
NEAR = {"size": (0.98, 1.0), "flops": (0.985, 1.0), "speedup": (1 / 1.14, 1 / 1.07)}
WORTH_A_FULL_BUILD = 0.88  # A deeper plan is built only if it leaves at most this share of the cost so far.


class BudgetSolver(ABC):
    goal = 1.0  # This share of the original's cost may be left.

    def __init__(self, measurer: Measurer) -> None:
        self.measurer = measurer
        self.budget = measurer.budget
        self.original = measurer.meter.original
        self.estimates: list[tuple[Plan, Candidate]] = []

    def estimate(self, plan: Plan) -> Candidate:
        for known, candidate in self.estimates:
            if known.specs == plan.specs:
                return candidate
        candidate = self.measurer.quick_estimate(plan.specs)
        self.estimates.append((plan, candidate))
        return candidate

    def build(self, plan: Plan) -> Candidate:
        return self.measurer.full(self.measurer.builder.tables(plan.specs))

    @abstractmethod
    def cost_of(self, costs: Costs) -> float:
        """Return what the search spends, as a share of the original's."""

    @abstractmethod
    def likely_cost(self) -> float:
        """Return the predicted cost of the plan that it will end on, going by the quick estimates so far."""

    @abstractmethod
    def solve(self, planner: Planner) -> tuple[Plan, Candidate]:
        """Return the plan that meets the budget, or else the nearest, with its fully built candidate."""


class CostSolver(BudgetSolver):
    def __init__(self, measurer: Measurer) -> None:
        super().__init__(measurer)
        if self.budget.size:
            self.goal = max_bytes(self.budget.size, self.original) / self.original.bytes
        else:
            self.goal = self.budget.flops or 1 / (self.budget.speedup or 1)
        self._near = [share * self.goal for share in NEAR[self.budget.budgets[0]]]

    def cost_of(self, costs: Costs) -> float:
        if self.budget.speedup:
            return 1 / (costs.speedup or 1)
        if self.budget.size:
            return costs.bytes / self.original.bytes
        return costs.flops / self.original.flops

    @property
    def _measured(self) -> list[tuple[Plan, float]]:
        return [(plan, self.cost_of(candidate)) for plan, candidate in self.estimates]

    def likely_cost(self) -> float:
        return self._interpolate(self._measured)

    def _interpolate(self, measured: list[tuple[Plan, float]]) -> float:
        """Return the predicted cost at which the measured one should lie in the middle of what is near enough."""
        aim = math.prod(self._near) ** 0.5
        known = sorted([(1.0, 1.0), *((plan.cost, cost) for plan, cost in measured)])
        deep = max((pair for pair in known if pair[1] <= aim), default=None)
        if not deep:
            predicted, cost = known[0]
            return predicted * (aim / cost) ** 1.5
        light = min((pair for pair in known if pair[0] > deep[0]), default=deep)
        log_predicted, log_measured = np.log([deep, light]).T
        return float(np.exp(np.interp(math.log(aim), log_measured, log_predicted)))

    def solve(self, planner: Planner) -> tuple[Plan, Candidate]:
        tried = self._measured
        low, high = self._near
        for attempt in range(COST_TRIES):
            self.measurer.progress.stage(STAGE, attempt, COST_TRIES)
            misses = [plan.specs for plan, cost in tried if cost > high]
            is_last_hope = attempt == COST_TRIES - 1 and len(misses) == len(tried)
            wanted = 0 if is_last_hope else self._interpolate(tried)
            while (plan := planner.at_cost(wanted)).specs in misses and plan != planner.deepest:
                wanted = 0.99 * min(wanted, plan.cost)
            if any(plan.specs == other.specs for other, _ in tried):
                break
            cost = self.cost_of(self.measurer.costs(plan.specs))
            tried.append((plan, cost))
            if low <= cost <= high:
                break
        meeting = [plan for plan, cost in tried if cost <= high] or [plan for plan, cost in tried if cost <= self.goal]
        if meeting:
            plan = self._filled(min(meeting, key=lambda plan: plan.loss))
        else:
            plan, _ = min(tried, key=lambda pair: pair[1])
        return plan, self.build(plan)

    def _filled(self, plan: Plan) -> Plan:
        """Let the plan's steps spend the bytes that are left under a budget of size."""
        if not self.budget.size:
            return plan
        limit, offers = max_bytes(self.budget.size, self.original), self.measurer.builder.offers
        return replace(plan, specs=[offers[spec.name].fill_size(spec, limit) for spec in plan.specs])


class QualitySolver(BudgetSolver):
    def cost_of(self, costs: Costs) -> float:
        return (costs.bytes / self.original.bytes + costs.flops / self.original.flops) / 2

    def _holds(self, candidate: Candidate) -> bool:
        """Return whether the candidate keeps every class, and its predicted interval ends within the budget."""
        measurer, max_drop = self.measurer, self.budget.max_drop or 0
        unchanged = measurer.predicted_max_drop(Interval(0, 0, unseen_share(measurer.development.test_size)), 0) * 1.01
        limit = max(max_drop, unchanged)
        if unseen_share(measurer.test_size) > max_drop:
            # No model can meet the budget on so few examples, so take one that seems well within it.
            limit = unchanged + max_drop / 2
        return not candidate.collapsed and candidate.most_drop <= limit

    @property
    def _failing_cost(self) -> float:
        """The cost of the lightest quick estimate that fails. One that holds beyond it was lucky."""
        return max((plan.cost for plan, candidate in self.estimates if not self._holds(candidate)), default=0.0)

    def likely_cost(self) -> float:
        return min((plan.cost for plan, _ in self.estimates if plan.cost > self._failing_cost), default=1.0)

    def solve(self, planner: Planner) -> tuple[Plan, Candidate]:
        for attempt in range(BISECTIONS):
            self.measurer.progress.stage(STAGE, attempt, BISECTIONS)
            low = max(self._failing_cost, planner.deepest.cost)
            high = min(self.likely_cost(), planner.at_cost(1).cost)
            self.estimate(planner.at_cost((low * high) ** 0.5))
        plans = sorted((plan for plan, _ in self.estimates), key=lambda plan: plan.cost)
        plan = next((plan for plan in plans if plan.cost > self._failing_cost), plans[-1])
        candidate = self.build(plan)
        if self._holds(candidate):
            return self._try_deeper(planner, plan, candidate)
        for _ in range(FULL_BUILDS - 1):
            lighter = planner.at_loss(plan.loss / 2)
            if not lighter or lighter.cost <= plan.cost:
                break
            plan, candidate = lighter, self.build(lighter)
            if self._holds(candidate):
                break
        return plan, candidate

    def _try_deeper(self, planner: Planner, plan: Plan, candidate: Candidate) -> tuple[Plan, Candidate]:
        """Use the room that the full refit and the recovery may have left."""
        gain = (self.estimate(plan).distance or 0) / max(candidate.distance or 0, 1e-12)
        deeper = planner.at_loss(plan.loss * gain)
        if deeper and deeper.cost <= WORTH_A_FULL_BUILD * plan.cost:
            built = self.build(deeper)
            if self._holds(built):
                return deeper, built
        return plan, candidate
