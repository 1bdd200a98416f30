"""The frontier, and the point on it that meets the budget. It sees only development examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prunelab.results.shrink import Point
from prunelab.shrink.ladders import Ladder
from prunelab.shrink.landing import OnCost, OnQuality
from prunelab.shrink.plans import Planner
from prunelab.shrink.points import Points
from prunelab.shrink.rating import FAR, rated
from prunelab.shrink.refining import refined
from prunelab.specs.shrinking import SearchSettings

POINTS = 5
BEYOND = 0.85  # of the budget: the frontier goes at least so far
REFINED = "A search (the Dung Beetle Optimizer) found a better split of the budget than the ranking's."
ONLY_QUANTISED = "Quantising alone is best for this budget, so nothing was pruned."
AS_IT_IS = "The model meets the budget as it is."


@dataclass(frozen=True)
class Found:
    frontier: list[Point]
    chosen: Point
    summaries: list[str]


def search(
    spec: SearchSettings, ladders: Sequence[Ladder], least: Mapping[str, int], points: Points, distils_from: float
) -> Found:
    """`least` has the levels that the format demands."""
    landing, is_timed = (OnCost if spec.max_drop is None else OnQuality)(spec, points), bool(spec.speedup)
    planner = Planner(rated(ladders, least, points, landing.cost_of, is_timed=is_timed), distils_from)
    plans = planner.spread(POINTS, FAR[points.builder.task.original().output], BEYOND * landing.goal)
    for number, plan in enumerate(plans):
        points.progress.stage("Measuring the frontier", number, len(plans))
        landing.draft(plan)
    cost_of = None if is_timed else landing.cost_of
    better = refined(planner.allocation, landing.likely_share(), points, cost_of, spec.population, spec.iterations)
    chosen = landing.land(replace(planner, allocation=better) if better else planner)
    used = [step["step"] for step in chosen.steps if step.get("type") != "F16"]
    summaries = [REFINED] * bool(better) + [AS_IT_IS] * (not used)
    summaries += [ONLY_QUANTISED] * (used == ["quantise"] and len(ladders) > 1)
    others = [point for _, point in landing.drafts if point.steps != chosen.steps]
    return Found([*others, chosen], chosen, summaries)
