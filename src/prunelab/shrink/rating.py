"""Trials of each step alone, which tell what its ladder's losses and savings are worth."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from prunelab.results.shrink import Costs
from prunelab.shrink.allocation import Allocation, Option, Reading
from prunelab.shrink.ladders import Ladder
from prunelab.shrink.points import Points

FIRST_TRIAL = {"blocks": 0.15, "quantise": 1.0}  # as a share of the ladder's depth
USUAL_TRIAL = 0.35
MIDDLE_BITS = 0.9  # about 5.6 bits
FAR = {"classes": 0.15, "tokens": 0.5, "vector": 0.25}  # a distance at which a model is of little use
CostOf = Callable[[Costs], float]  # as a share of the dense model's


def rated(
    ladders: Sequence[Ladder], least: Mapping[str, int], points: Points, cost_of: CostOf, *, is_timed: bool
) -> Allocation:
    far, options = FAR[points.builder.task.original().output], []
    for number, ladder in enumerate(ladders):
        points.progress.stage("Trying each step alone", number, len(ladders))
        first = _reading(
            ladder, ladder.level_near(share := FIRST_TRIAL.get(ladder.name, USUAL_TRIAL)), points, cost_of, is_timed
        )
        level = _second_level(ladder, share, first, far)
        is_enough = not level or ladder.amounts[level] == first.amount
        readings = [first] if is_enough else [first, _reading(ladder, level, points, cost_of, is_timed)]
        options.append(Option(ladder, readings, least.get(ladder.name, 0)))
    return Allocation(options)


def _second_level(ladder: Ladder, share: float, first: Reading, far: float) -> int:
    """0 if the first trial, at that share of the ladder, tells enough."""
    if ladder.name == "quantise":  # where one type is no faster, another may be
        return 1 if ladder.top == 2 else ladder.level_near(MIDDLE_BITS)
    if ladder.name == "blocks" or first.saved <= 0:
        return 0
    return ladder.level_near(share / 2 if first.distance > far / 4 else 2 * share)


def _reading(ladder: Ladder, level: int, points: Points, cost_of: CostOf, is_timed: bool) -> Reading:
    trial = points.trial([ladder.tables[level - 1]], is_timed=is_timed)
    return Reading(ladder.amounts[level], ladder.losses[level], fmean(trial.detail), 1 - cost_of(trial))
