"""The search: try each step alone, measure a frontier, refine the split, and solve for the budget.

It sees only development examples, and knows a step only by the `Candidates` that the step offers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from prunelab.files import seed_from
from prunelab.optimizers import DungBeetles
from prunelab.results.shrink import Candidate, Costs
from prunelab.shrink.allocate import Allocation, Plan, Planner, RatedStep, TrialResult
from prunelab.shrink.measure import Measurer, max_bytes
from prunelab.stats import Interval, is_clear_lead, unseen_share
from prunelab.steps.candidates import Candidates, Phase

SOLVING = "Closing in on the budget"
COST_TRIES = 6  # for a budget of cost
BISECTIONS, FULL_BUILDS = 3, 3  # for a budget of quality
# The shares of a budget between which a cost is near enough. A speed keeps some room for the next timing's noise.
NEAR = {"size": (0.98, 1.0), "flops": (0.985, 1.0), "speedup": (1 / 1.14, 1 / 1.07)}
WORTH_A_FULL_BUILD = 0.88  # A deeper plan is built only if it leaves at most this share of the cost so far.
FRONTIER_SIZE = 5
BEYOND_BUDGET = 0.85  # The frontier reaches at least this share of the budget.
FIRST_TRIAL_DEPTH = 0.35
USELESS_DISTANCE = {"classes": 0.15, "tokens": 0.5, "vector": 0.25}  # by what the model outputs
WEIGHT_REACH = 1.2  # A step's losses may be scaled by up to e to this power.
REFINING = "the budget's split"
REFINED = "A search (the Dung Beetle Optimizer) found a better split of the budget than the ranking's."
ONLY_QUANTISED = "Quantising alone is best for this budget, so nothing was pruned."
AS_IT_IS = "The model meets the budget as it is."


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
            self.measurer.progress.stage(SOLVING, attempt, COST_TRIES)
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
        limit = max_bytes(self.budget.size, self.original)
        offers = self.measurer.builder.offers
        return replace(plan, specs=[offers[spec.name].fill_size(spec, limit) for spec in plan.specs])


class QualitySolver(BudgetSolver):
    def cost_of(self, costs: Costs) -> float:
        return (costs.bytes / self.original.bytes + costs.flops / self.original.flops) / 2

    def _holds(self, candidate: Candidate) -> bool:
        """Return whether the candidate keeps every class, and its predicted interval ends within the budget."""
        max_drop = self.budget.max_drop or 0
        no_loss = Interval(0, 0, unseen_share(self.measurer.development.test_size))
        unchanged = 1.01 * self.measurer.predicted_max_drop(no_loss, error=0)
        limit = max(max_drop, unchanged)
        if unseen_share(self.measurer.test_size) > max_drop:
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
            self.measurer.progress.stage(SOLVING, attempt, BISECTIONS)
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


class SearchOutcome(NamedTuple):
    frontier: list[Candidate]
    chosen: Candidate
    summaries: list[str]


def search(offers: Sequence[Candidates], measurer: Measurer) -> SearchOutcome:
    """Return the frontier and the candidate that meets the budget. `offers` are in the order of a recipe."""
    solver = CostSolver(measurer) if measurer.budget.max_drop is None else QualitySolver(measurer)
    useless = USELESS_DISTANCE[measurer.builder.task.original().output]
    recovery = next((offer for offer in offers if offer.phase is Phase.RECOVERY), None)
    saving = [offer for offer in offers if offer.phase is not Phase.RECOVERY]
    rated = []
    for index, offer in enumerate(saving):
        measurer.progress.stage("Trying each step alone", index, len(saving))
        rated.append(RatedStep(offer, _trials(offer, solver, useless)))
    planner = Planner(Allocation(rated), recovery)
    plans = planner.spread(FRONTIER_SIZE, useless, BEYOND_BUDGET * solver.goal)
    for index, plan in enumerate(plans):
        measurer.progress.stage("Measuring the frontier", index, len(plans))
        solver.estimate(plan)
    summaries = []
    if refined := _refine(planner.allocation, solver):
        planner = Planner(refined, recovery)
        summaries.append(REFINED)
    plan, chosen = solver.solve(planner)
    if not plan.specs:
        summaries.append(AS_IT_IS)
    elif plan.only_quantises and len(saving) > 1:
        summaries.append(ONLY_QUANTISED)
    others = [candidate for _, candidate in solver.estimates if candidate.steps != chosen.steps]
    return SearchOutcome([*others, chosen], chosen, summaries)


def _trials(offer: Candidates, solver: BudgetSolver, useless: float) -> list[TrialResult]:
    """Try one or two of a step's candidates alone, to learn what its predicted losses and savings are worth."""

    def trial_at(level: int) -> TrialResult:
        trial = solver.measurer.trial([offer.items[level - 1].spec], is_timed=bool(solver.budget.speedup))
        return TrialResult(offer.amounts[level], offer.losses[level], fmean(trial.detail), 1 - solver.cost_of(trial))

    first_depth, *depths = offer.trial_depths or [FIRST_TRIAL_DEPTH]
    first = trial_at(offer.level_near(first_depth))
    if not offer.trial_depths and first.saving > 0:
        depths = [first_depth / 2 if first.distance > useless / 4 else 2 * first_depth]
    levels = [offer.level_near(depth) for depth in depths]
    return [first] + [trial_at(level) for level in levels if offer.amounts[level] != first.amount]


def _refine(ranking: Allocation, solver: BudgetSolver) -> Allocation | None:
    """Let the Dung Beetle Optimizer weigh the steps' losses anew, and tilt them by depth.

    Return its allocation only if that is clearly nearer to the original on examples that the optimizer did not see.
    """
    measurer, settings = solver.measurer, solver.budget
    goal = solver.likely_cost()
    levels = ranking.levels_for(goal)
    free = [index for index, step in enumerate(ranking.steps) if step.candidates.has_quick_trials]
    if not settings.iterations or not any(levels[index] for index in free):
        return None
    fixed = {index: level for index, level in enumerate(levels) if index not in free}
    # Splits of unequal cost are compared as if both had the ranking's, by the slope of the log loss in the log cost.
    lighter = ranking.levels_for(ranking.cost(levels) * 1.1, fixed)
    cost_gap = math.log(ranking.cost(lighter) / ranking.cost(levels))
    loss_gap = math.log((ranking.loss(levels) + 1e-12) / (ranking.loss(lighter) + 1e-12))
    slope = min(6.0, loss_gap / cost_gap) if cost_gap > 0 else 0.0

    def allocation_at(position: np.ndarray) -> Allocation:
        loss_weights = dict(zip(free[1:], np.exp(position[1:]), strict=True))
        return ranking.adjusted(loss_weights, tilt=float(position[0]))

    def distances(allocation: Allocation, half: int) -> np.ndarray:
        chosen = allocation.levels_for(goal, fixed)
        free_only = tuple(level if index in free else 0 for index, level in enumerate(chosen))
        trial = measurer.trial(allocation.specs(free_only), half=half)
        cost = allocation.cost(chosen) if settings.speedup else solver.cost_of(trial)  # These trials are not timed.
        return np.array(trial.detail) * cost**slope

    reach = np.full(len(free), WEIGHT_REACH)
    seed = seed_from(REFINING, measurer.builder.task.inputs.seed)
    optimizer = DungBeetles(-reach, reach, settings.population, settings.iterations, seed)
    start = float(distances(ranking, 0).mean())
    while not optimizer.done:
        measurer.progress.stage("Trying other splits of the budget", optimizer.step, settings.iterations + 1)
        optimizer.tell([distances(allocation_at(position), 0).mean() for position in optimizer.ask()])
        measurer.progress.search(REFINING, optimizer.step - 1, optimizer.best_cost / max(start, 1e-30), 1.0)
    if optimizer.best_cost >= start:
        return None
    best = allocation_at(optimizer.best)
    return best if is_clear_lead(distances(ranking, 1) - distances(best, 1)) else None
