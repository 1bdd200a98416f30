"""The steps that the allocation gives for a cost or a loss, before any of them is measured."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from prunelab.files import Json
from prunelab.shrink.allocation import Allocation, Levels

LOOKED_AT = 80  # costs, from all to the least
CHANGES_LITTLE = ("vocabulary", "quantise")  # distillation has little to win back from these
LEFT_BY_FINISHING = 0.5  # of what a draft loses by the other steps, once it is repaired in full and distilled


@dataclass(frozen=True)
class Plan:
    share: float  # of the cost
    loss: float
    tables: list[Json]


@dataclass(frozen=True)
class Planner:
    allocation: Allocation
    distils_from: float = math.inf  # the share of the cost that pruning must save

    def at(self, share: float) -> Plan:
        allocation = self.allocation
        if self._distils(levels := allocation.levels_for(share)):
            levels = self._distilled.levels_for(share)
        tables = allocation.tables(levels)
        if self._distils(levels):
            tables.insert(len(tables) - (tables[-1]["step"] == "quantise"), {"step": "distil"})
        return Plan(allocation.cost(levels), allocation.loss(levels), tables)

    def _distils(self, levels: Levels) -> bool:
        pairs = zip(self.allocation.options, levels, strict=True)
        pruning = tuple(level * (option.ladder.name not in CHANGES_LITTLE) for option, level in pairs)
        return any(pruning) and 1 - self.allocation.cost(pruning) >= self.distils_from

    @cached_property
    def _distilled(self) -> Allocation:
        return Allocation(
            [
                each if each.ladder.name in CHANGES_LITTLE else replace(each, price=each.price * LEFT_BY_FINISHING)
                for each in self.allocation.options
            ]
        )

    @cached_property
    def deepest(self) -> Plan:
        return self.at(0)

    @cached_property
    def _range(self) -> list[Plan]:
        """From the lightest to the deepest."""
        plans = {repr(plan.tables): plan for plan in map(self.at, np.geomspace(1, self.deepest.share, LOOKED_AT))}
        return sorted((plan for plan in plans.values() if plan.tables), key=lambda plan: -plan.share)

    def at_loss(self, loss: float) -> Plan | None:
        """The deepest that loses no more, or else the lightest."""
        return next((plan for plan in self._range[::-1] if plan.loss <= loss), next(iter(self._range), None))

    def spread(self, count: int, most_loss: float, least_share: float) -> list[Plan]:
        """In even ratios of their costs, down to that loss or that share, whichever is deeper."""
        plans = [
            plan
            for place, plan in enumerate(self._range)
            if plan.loss <= most_loss or plan.share >= least_share or place < count
        ]
        if not plans:
            return []
        # Quantising alone comes first, since nothing lighter is then worth having.
        alone = (plan.share for plan in plans if [table["step"] for table in plan.tables] == ["quantise"])
        start, chosen = next(alone, plans[-1].share ** (1 / count)), []
        for wanted in np.geomspace(start, plans[-1].share, count)[: len(plans)]:
            chosen.append(nearest := min(plans, key=lambda plan: abs(math.log(plan.share / wanted))))
            plans.remove(nearest)
        return sorted(chosen, key=lambda plan: -plan.share)
