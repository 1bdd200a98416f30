"""Measuring points and trials. Each is a cell, so a stop or a kill loses only the one in hand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from prunelab.evaluate.reference import ReferenceOutputs
from prunelab.evaluate.sets import EvaluationSet
from prunelab.files import Json
from prunelab.progress import Progress
from prunelab.recipe import Pruned
from prunelab.results.shrink import Costs, Point, Trial
from prunelab.shrink.building import Builder
from prunelab.shrink.meter import Meter
from prunelab.stats import Interval, reach_with

ERRORS = 1.3  # Standard errors of room for noise. A normal error exceeds this one time in ten.


@dataclass
class Points:
    builder: Builder
    meter: Meter
    judge: EvaluationSet  # of the development examples
    test_size: int
    identity: object  # all else that decides a result
    run_id: str  # It keeps a timing to its own run, since the machine may be busier or quieter in another.
    rounds: int  # of timing
    needs_distances: bool  # of points too, and not only of trials

    @property
    def progress(self) -> Progress:
        return self.builder.task.workspace.progress

    @cached_property
    def _distances(self) -> list[ReferenceOutputs]:
        halves = self.judge.inputs().halves()
        task = self.builder.task
        return [
            ReferenceOutputs(task.original, each, task.workspace.device, self.progress.quietly()) for each in halves
        ]

    def most_drop(self, loss: Interval, error: float) -> float:
        """Predict, from a loss on the development examples, where its interval on the held-out ones will end."""
        examples = self.judge.size
        # A few examples that did not change prove little, so the error has the floor of Bonett and Price (2012).
        noise = math.hypot(error, 2**0.5 / (examples + 2)) * math.sqrt(1 + examples / self.test_size)
        return loss.mean + ERRORS * noise + reach_with(loss, examples, self.test_size)

    def trial(self, tables: Sequence[Json], *, is_timed: bool = False, half: int = 0) -> Trial:
        """The second `half` of the examples is for confirming what the first found."""

        def compute() -> Trial:
            pruned = self.builder.draft(tables, quiet := self.progress.quietly())
            costs = self.meter.rough_costs(pruned.model)
            if is_timed:
                costs = costs.model_copy(update={"speedup": self.meter.costs(pruned, self.rounds, quiet)[0].speedup})
            return Trial(detail=self._distances[half].distances(pruned.model).tolist(), **dict(costs))

        identity = [self.identity, "trial", tables, is_timed and self.run_id, half]
        return self.builder.task.workspace.remembered("a trial", identity, Trial, compute)

    def costs(self, tables: Sequence[Json], *, is_timed: bool) -> Costs:
        def compute() -> Costs:
            quiet = self.progress.quietly()
            return self.meter.costs(self.builder.draft(tables, quiet), self.rounds * is_timed, quiet)[0]

        identity = [self.identity, "costs", tables, is_timed and self.run_id]
        return self.builder.task.workspace.remembered("a trial's costs", identity, Costs, compute)

    def draft(self, tables: Sequence[Json]) -> Point:
        steps = self.builder.steps(tables)

        def compute() -> Point:
            pruned = self.builder.draft(tables, quiet := self.progress.quietly())
            costs = self.meter.costs(pruned, self.rounds, quiet)[0]
            return self._point(pruned, steps, costs, is_draft=True)

        return self.builder.task.workspace.remembered(
            "a point", [self.identity, "draft", steps, self.needs_distances, self.run_id], Point, compute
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
            "a finished point", [self.identity, "finished, reselected", steps, self.needs_distances], Point, compute
        )

    def _point(self, pruned: Pruned, steps: Sequence[Json], costs: Costs, *, is_draft: bool) -> Point:
        blocks, dense = self.meter.blocks_left(pruned.model, steps), self.meter.dense
        distance = float(self._distances[0].distances(pruned.model).mean()) if self.needs_distances else None
        score = self.judge.score(pruned.model)
        return Point(
            **dict(costs),
            bytes_share=costs.bytes / dense.bytes,
            flops_share=costs.flops / dense.flops,
            measure=score.measure,
            quality=score.quality,
            drop=score.drop,
            most_drop=self.most_drop(score.loss, score.error),
            collapsed=[each.name for each in score.collapsed],
            distance=distance,
            is_draft=is_draft,
            steps=list(steps),
            blocks=blocks,
        )
