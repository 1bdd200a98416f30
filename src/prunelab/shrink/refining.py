"""The Dung Beetle Optimizer's try at a better split of the budget than the ranking's."""

import math
from collections.abc import Callable

import numpy as np

from prunelab.files import Json, seed_from
from prunelab.optimizers import DungBeetles
from prunelab.results.shrink import Costs
from prunelab.shrink.allocation import Allocation
from prunelab.shrink.points import Points
from prunelab.stats import is_clear_lead

QUICK = ("channels", "heads", "tokens")  # whose trials need no pass through the calibration
REACH = 1.2  # a price may be scaled by up to e to this power
LABEL = "the budget's split"


def refined(
    ranking: Allocation,
    goal: float,
    points: Points,
    cost_of: Callable[[Costs], float] | None,
    population: int,
    steps: int,
) -> Allocation | None:
    """With other prices for the structures, and a tilt by depth, if that is clearly nearer to the dense model on
    examples that the beetles did not see. Splits of unequal cost are compared as if both were at the ranking's."""
    levels = ranking.levels_for(goal)
    moving = [
        place
        for place, each in enumerate(ranking.options)
        if each.ladder.name in QUICK and "keep" in each.ladder.tables[0]
    ]
    held = {place: level for place, level in enumerate(levels) if place not in moving}
    if not steps or not any(levels[place] for place in moving):
        return None
    names, cost = [ranking.options[place].ladder.name for place in moving[1:]], ranking.cost(levels)
    lighter = ranking.levels_for(cost * 1.1, held)
    gap = math.log(ranking.cost(lighter) / cost)
    slope = (
        min(6.0, math.log((ranking.loss(levels) + 1e-12) / (ranking.loss(lighter) + 1e-12)) / gap) if gap > 0 else 0.0
    )

    def allocation(position: np.ndarray) -> Allocation:
        return ranking.adjusted(dict(zip(names, np.exp(position[1:]), strict=True)), float(position[0]))

    def distances(each: Allocation, half: int) -> np.ndarray:
        own = each.levels_for(goal, held)
        tables: list[Json] = each.tables(tuple(level * (place in moving) for place, level in enumerate(own)))
        trial = points.trial(tables, half=half)
        return np.array(trial.detail) * (cost_of(trial) if cost_of else each.cost(own)) ** slope

    reach = np.full(len(moving), REACH)
    beetles = DungBeetles(-reach, reach, population, steps, seed_from(LABEL, points.builder.seed))
    start = float(distances(ranking, 0).mean())
    while not beetles.done:
        points.progress.stage("Trying other splits of the budget", beetles.step, steps + 1)
        beetles.tell([distances(allocation(position), 0).mean() for position in beetles.ask()])
        points.progress.search(LABEL, beetles.step - 1, beetles.best_cost / max(start, 1e-30), 1.0)
    if beetles.best_cost >= start:
        return None
    lead = distances(ranking, 1) - distances(best := allocation(beetles.best), 1)
    return best if is_clear_lead(lead) else None
