"""The frontier, and the point on it that meets the budget. It sees only development examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from prunelab.files import Json
from prunelab.recipes.budget.allocation import Allocation
from prunelab.recipes.budget.judges import doubt_of
from prunelab.recipes.budget.ladders import Ladder
from prunelab.recipes.budget.points import Points
from prunelab.recipes.budget.rating import FAR, rated
from prunelab.recipes.budget.refining import refined
from prunelab.results.shrink import Costs, Point
from prunelab.specs.budgets import BudgetSettings

POINTS = 5
TRIES = 6  # to land on a budget of cost
HALVINGS = 3  # to land on a budget of quality
FINISHES = 3
# The shares of a budget between which a cost is near enough. A speed keeps some room for the next timing's noise.
NEAR = {"size": (0.98, 1.0), "flops": (0.985, 1.0), "speedup": (1 / 1.14, 1 / 1.05)}
WORTH_A_FINISH = 0.88  # of the cost so far
REFINED = "The Dung Beetle Optimizer found a better split of the budget than the ranking's."
ONLY_QUANTISED = "Quantising alone is best for this budget, so nothing was pruned."
AS_IT_IS = "The model meets the budget as it is."


@dataclass(frozen=True)
class Plan:
    share: float  # of the cost, as predicted
    loss: float
    tables: list[Json]


@dataclass(frozen=True)
class Found:
    frontier: list[Point]
    chosen: Point
    summaries: list[str]


@dataclass
class Search:
    budget: BudgetSettings
    points: Points
    population: int
    iterations: int
    drafts: list[tuple[Plan, Point]] = field(default_factory=list, init=False)

    def run(self, ladders: Sequence[Ladder], least: dict[str, int]) -> Found:
        budget = self.budget
        self.allocation = rated(ladders, least, self.points, self.cost_of, is_timed=bool(budget.speedup))
        shares = self._frontier()
        for number, share in enumerate(shares):
            self.points.progress.stage("Measuring the frontier", number, len(shares))
            self._draft(self._plan(share))
        is_refined = self._refine(
            self._share_at_cost(self._anchors()) if budget.max_drop is None else self._bracket()[1]
        )
        chosen = self._within_cost() if budget.max_drop is None else self._within_drop()
        used = [step["step"] for step in chosen.steps if step.get("type") != "F16"]
        summaries = [REFINED] * is_refined + [AS_IT_IS] * (not used)
        summaries += [ONLY_QUANTISED] * (used == ["quantise"] and len(ladders) > 1)
        others = [point for _, point in self.drafts if point.steps != chosen.steps]
        return Found([*others, chosen], chosen, summaries)

    def cost_of(self, costs: Costs) -> float:
        """What the budget is about, as a share of the dense model's. For quality: size and work alike."""
        dense, budget = self.points.meter.dense, self.budget
        if budget.speedup:
            return 1 / (costs.speedup or 1)
        size, work = costs.bytes / dense.bytes, costs.flops / dense.flops
        return size if budget.size else work if budget.flops else (size + work) / 2

    @property
    def _goal(self) -> float:
        size, flops, speedup = self.budget.size, self.budget.flops, self.budget.speedup
        return flops or (
            1 / speedup if speedup else most_bytes(size or 1, self.points.meter.dense) / self.points.meter.dense.bytes
        )

    def _plan(self, share: float) -> Plan:
        allocation: Allocation = self.allocation
        levels = allocation.levels_for(share)
        return Plan(allocation.cost(levels), allocation.loss(levels), allocation.tables(levels))

    def _draft(self, plan: Plan) -> Point:
        if not (known := [point for other, point in self.drafts if other.tables == plan.tables]):
            self.drafts.append((plan, point := self.points.draft(plan.tables)))
            return point
        return known[0]

    def _frontier(self) -> list[float]:
        """Shares of the cost, in even ratios from a light step to where little is left, or past the budget."""
        far = FAR[self.points.builder.task.dense().output]
        plans = {
            repr(plan.tables): plan for plan in map(self._plan, np.geomspace(1, self._plan(0).share, 80)) if plan.tables
        }
        ordered = sorted(plans.values(), key=lambda plan: -plan.share)
        goal = 0.85 * self._goal if self.budget.max_drop is None else 1
        useful = [
            plan for place, plan in enumerate(ordered) if plan.loss <= far or plan.share >= goal or place < POINTS
        ]
        if not useful:
            return []
        # Quantising alone comes first, where nothing lighter is worth having.
        alone = [plan for plan in useful if [table["step"] for table in plan.tables] == ["quantise"]]
        end = useful[-1].share
        start = alone[0].share if alone else end ** (1 / POINTS)
        left, chosen = [plan for plan in useful if plan.share <= start * 1.05 or len(useful) <= 2 * POINTS], []
        left = left if len(left) >= POINTS else useful
        for wanted in np.geomspace(start, end, POINTS)[: len(left)]:
            chosen.append(nearest := min(left, key=lambda plan: abs(math.log(plan.share / wanted))))
            left.remove(nearest)
        return sorted((plan.share for plan in chosen), reverse=True)

    def _refine(self, share: float) -> bool:
        cost_of = None if self.budget.speedup else self.cost_of
        better = refined(self.allocation, share, self.points, cost_of, self.population, self.iterations)
        self.allocation = better or self.allocation
        return better is not None

    def _finish(self, tables: list[Json]) -> Point:
        return self.points.finished(self.points.builder.steps(tables))

    # A budget of bytes, FLOPs or time

    def _anchors(self) -> list[tuple[Plan, float]]:
        return [(plan, self.cost_of(point)) for plan, point in self.drafts]

    @property
    def _near(self) -> tuple[float, float]:
        low, high = NEAR[self.budget.budgets[0]]
        return low * self._goal, high * self._goal

    def _share_at_cost(self, anchors: Sequence[tuple[Plan, float]]) -> float:
        """The predicted share at which the measured cost should be in the middle of what is near enough."""
        aim, known = math.prod(self._near) ** 0.5, sorted([(1.0, 1.0), *((plan.share, cost) for plan, cost in anchors)])
        deep = max((each for each in known if each[1] <= aim), default=None)
        if deep is None:
            return known[0][0] * (aim / known[0][1]) ** 1.5
        light = min((each for each in known if each[0] > deep[0]), default=deep)
        return float(np.exp(np.interp(math.log(aim), np.log([deep[1], light[1]]), np.log([deep[0], light[0]]))))

    def _within_cost(self) -> Point:
        tried, (low, high), deepest = self._anchors(), self._near, self._plan(0)
        for number in range(TRIES):
            if any(low <= cost <= high for _, cost in tried[len(self.drafts) :]):
                break
            self.points.progress.stage("Landing on the budget", number, TRIES)
            is_last_chance = number == TRIES - 1 and all(cost > high for _, cost in tried)
            plan = deepest if is_last_chance else self._plan(share := self._share_at_cost(tried))
            while any(plan.tables == other.tables and cost > high for other, cost in tried) and plan != deepest:
                plan = self._plan(share := 0.99 * min(share, plan.share))
            if any(plan.tables == other.tables for other, _ in tried):
                break
            tried.append((plan, self.cost_of(self.points.costs(plan.tables, is_timed=bool(self.budget.speedup)))))
        meeting = [each for each in tried if each[1] <= high] or [each for each in tried if each[1] <= self._goal]
        plan, _ = min(meeting, key=lambda each: each[0].loss) if meeting else min(tried, key=lambda each: each[1])
        return self._finish(list(map(self._filling, plan.tables)) if meeting else plan.tables)

    def _filling(self, table: Json) -> Json:
        """A GGUF file spends its last bytes on finer types."""
        size = self.budget.size
        return (
            {"step": "quantise", "size": most_bytes(size, self.points.meter.dense)}
            if size and "bits" in table
            else table
        )

    # A budget of quality

    def _holds(self, point: Point) -> bool:
        """Where the examples are too few to show the budget, none of their answers may be lost."""
        judge = self.points.judge
        floor = self.points.room_for(doubt_of(judge.size)) * judge.counts_answers
        return point.most_drop <= max(self.budget.max_drop or 0, floor * (1 + 1e-9))

    def _bracket(self) -> tuple[float, float]:
        """The share of the first point that fails, and of the last before it. One that holds beyond it was lucky."""
        failing = max((plan.share for plan, point in self.drafts if not self._holds(point)), default=0.0)
        holding = min((plan.share for plan, _ in self.drafts if plan.share > failing), default=self._plan(1).share)
        return failing, holding

    def _within_drop(self) -> Point:
        for number in range(HALVINGS):
            self.points.progress.stage("Landing on the budget", number, HALVINGS)
            failing, holding = self._bracket()
            self._draft(self._plan((max(failing, self._plan(0).share) * holding) ** 0.5))
        failing, _ = self._bracket()
        plans = sorted((plan for plan, _ in self.drafts), key=lambda plan: plan.share) or [self._plan(1)]
        plan = next((each for each in plans if each.share > failing), plans[-1])
        point = self._finish(plan.tables)
        if self._holds(point):
            return self._deeper(plan, point)
        for _ in range(FINISHES - 1):
            if (lighter := self._at_loss(plan.loss / 2, plan)).tables == plan.tables:
                break
            if self._holds(point := self._finish((plan := lighter).tables)):
                break
        return point

    def _at_loss(self, loss: float, otherwise: Plan) -> Plan:
        """The deepest plan that is predicted to lose no more."""
        plans = (self._plan(share) for share in np.geomspace(self._plan(0).share, 1, 80))
        return next((plan for plan in plans if plan.tables and plan.loss <= loss), otherwise)

    def _deeper(self, plan: Plan, point: Point) -> Point:
        """The full repair and distillation may have left room for more."""
        draft = self._draft(plan)
        gain = (draft.distance + 1e-12) / (point.distance + 1e-12)
        if (deeper := self._at_loss(plan.loss * gain, plan)).share > WORTH_A_FINISH * plan.share:
            return point
        return other if self._holds(other := self._finish(deeper.tables)) else point


def most_bytes(size: float, dense: Costs) -> int:
    return int(size if size > 1 else size * dense.bytes)
