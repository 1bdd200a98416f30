"""The search: try each step alone, measure a frontier, refine the split, and solve for the budget.

It sees only development examples, and knows a step only by the `Candidates` that the step offers.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from prunelab.files import seed_from
from prunelab.optimizers import DungBeetles
from prunelab.results.shrink import Candidate
from prunelab.shrink.allocate import Allocation, Planner, RatedStep, TrialResult
from prunelab.shrink.measure import Measurer
from prunelab.shrink.solve import BudgetSolver, CostSolver, QualitySolver
from prunelab.stats import is_clear_lead
from prunelab.steps.candidates import Candidates, Phase

FRONTIER_SIZE = 5
BEYOND_BUDGET = 0.85  # The frontier reaches at least this share of the budget.
FIRST_TRIAL_DEPTH = 0.35
USELESS_DISTANCE = {"classes": 0.15, "tokens": 0.5, "vector": 0.25}  # by what the model outputs
WEIGHT_REACH = 1.2  # A step's losses may be scaled by up to e to this power.
REFINING = "the budget's split"
REFINED = "A search (the Dung Beetle Optimizer) found a better split of the budget than the ranking's."
ONLY_QUANTISED = "Quantising alone is best for this budget, so nothing was pruned."
AS_IT_IS = "The model meets the budget as it is."


class SearchOutcome(NamedTuple):
    frontier: list[Candidate]
    chosen: Candidate
    summaries: list[str]


def search(offers: Sequence[Candidates], measurer: Measurer) -> SearchOutcome:
    """Return the frontier and the candidate that meets the budget. `offers` are in the order of a recipe."""
    solver = CostSolver(measurer) if measurer.budget.max_drop is None else QualitySolver(measurer)
    useless = USELESS_DISTANCE[measurer.builder.task.original().output]
    recovery = next((offer for offer in offers if offer.phase is Phase.RECOVERY), None)
    saving, rated = [offer for offer in offers if offer.phase is not Phase.RECOVERY], []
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
    return [
        first,
        *(trial_at(level) for level in map(offer.level_near, depths) if offer.amounts[level] != first.amount),
    ]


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
        return ranking.adjusted(dict(zip(free[1:], np.exp(position[1:]), strict=True)), float(position[0]))

    def distances(allocation: Allocation, half: int) -> np.ndarray:
        chosen = allocation.levels_for(goal, fixed)
        free_only = tuple(level if index in free else 0 for index, level in enumerate(chosen))
        trial = measurer.trial(allocation.specs(free_only), half=half)
        cost = allocation.cost(chosen) if settings.speedup else solver.cost_of(trial)  # These trials are not timed.
        return np.array(trial.detail) * cost**slope

    reach, seed = np.full(len(free), WEIGHT_REACH), seed_from(REFINING, measurer.builder.task.inputs.seed)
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
