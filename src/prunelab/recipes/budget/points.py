"""Measuring points and trials. Each is a cell, so a stop or a kill loses only the one in hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from prunelab.files import Json
from prunelab.progress import Progress
from prunelab.recipes.budget.building import Builder
from prunelab.recipes.budget.distance import Distance
from prunelab.recipes.budget.judges import Judge
from prunelab.recipes.budget.meter import Meter
from prunelab.recipes.run import Pruned
from prunelab.results.shrink import Costs, Point, Trial

ERRORS = 2.0  # standard errors of room for noise


@dataclass
class Points:
    builder: Builder
    meter: Meter
    judge: Judge  # of the development examples
    test_size: int
    identity: object  # all else that decides a result
    rounds: int  # of timing
    needs_distances: bool  # of points too, and not only of trials

    @property
    def progress(self) -> Progress:
        return self.builder.task.workspace.progress

    @cached_property
    def _distances(self) -> list[Distance]:
        halves = self.judge.inputs().halves()
        return [Distance(self.builder.task, each, self.progress.quietly()) for each in halves]

    def room_for(self, error: float) -> float:
        """For the noise of a drop here, and again on the held-out examples."""
        return ERRORS * error * (1 + self.judge.size / self.test_size) ** 0.5

    def trial(self, tables: Sequence[Json], *, is_timed: bool = False, half: int = 0) -> Trial:
        """The second `half` of the examples is for confirming what the first found."""

        def compute() -> Trial:
            pruned = self.builder.draft(tables, quiet := self.progress.quietly())
            costs = self.meter.rough_costs(pruned.model)
            if is_timed:
                costs = costs.model_copy(update={"speedup": self.meter.costs(pruned, self.rounds, quiet)[0].speedup})
            return Trial(detail=self._distances[half].of(pruned.model).tolist(), **dict(costs))

        identity = [self.identity, "trial", tables, is_timed, half]
        return self.builder.task.workspace.remembered("a trial", identity, Trial, compute)

    def costs(self, tables: Sequence[Json], *, is_timed: bool) -> Costs:
        def compute() -> Costs:
            quiet = self.progress.quietly()
            return self.meter.costs(self.builder.draft(tables, quiet), self.rounds * is_timed, quiet)[0]

        identity = [self.identity, "costs", tables, is_timed]
        return self.builder.task.workspace.remembered("a trial's costs", identity, Costs, compute)

    def draft(self, tables: Sequence[Json]) -> Point:
        steps = self.builder.steps(tables)

        def compute() -> Point:
            pruned = self.builder.draft(tables, quiet := self.progress.quietly())
            costs = self.meter.costs(pruned, self.rounds, quiet)[0]
            return self._point(pruned, steps, costs, is_draft=True)

        return self.builder.task.workspace.remembered(
            "a point", [self.identity, "draft", steps, self.needs_distances], Point, compute
        )

    def finished(self, tables: Sequence[Json]) -> Point:
        return self.of_steps(self.builder.steps(tables))

    def of_steps(self, steps: Sequence[Json]) -> Point:
        """It is timed later, if it is chosen."""

        def compute() -> Point:
            pruned = self.builder.finished(steps)
            self.progress.stage("Trying it on the examples that guide the search")
            return self._point(pruned, steps, self.meter.rough_costs(pruned.model), is_draft=False)

        return self.builder.task.workspace.remembered(
            "a finished point", [self.identity, "finished", steps, self.needs_distances], Point, compute
        )

    def _point(self, pruned: Pruned, steps: Sequence[Json], costs: Costs, *, is_draft: bool) -> Point:
        blocks, dense = self.meter.blocks_left(pruned.model, steps), self.meter.dense
        distance = float(self._distances[0].of(pruned.model).mean()) if self.needs_distances else None
        score = self.judge.score(pruned.model)
        return Point(
            **dict(costs),
            bytes_share=costs.bytes / dense.bytes,
            flops_share=costs.flops / dense.flops,
            measure=score.measure,
            quality=score.quality,
            drop=score.drop.summary(0.05),
            most_drop=score.drop.mean + self.room_for(score.drop.error),
            distance=distance,
            is_draft=is_draft,
            steps=list(steps),
            blocks=blocks,
        )
