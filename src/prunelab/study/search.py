"""A search for the selection that scores best on the proxy set."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from prunelab.checkpoints import Checkpoints
from prunelab.features.fusion import Selection
from prunelab.optimizers import RandomSearch
from prunelab.results.base import Result
from prunelab.study.problems.base import Problem
from prunelab.study.race import Race, RaceState

RACE_BATCH = {"cpu": 12, "gpu": 32}
GPU_LAUNCH = 8
TOKENS_AN_IMAGE = 4  # in a race's batch: fewer would leave a language model waiting for its weights


class SearchState(Result):
    costs: list[list[float]] = []  # of each step's candidates
    curve: list[float] = []
    race: RaceState = RaceState()


@dataclass(frozen=True)
class ProxySearch:
    problem: Problem[Any]
    scorer: str = "magnitude"  # whose ranking the selections are made from
    racing: bool = True

    def run(
        self,
        label: str,
        optimizer: Callable[[], RandomSearch],
        select: Callable[[np.ndarray], Selection],
        seed: int,
        checkpoints: Checkpoints,
        reference: float | None = None,
    ) -> tuple[np.ndarray, SearchState]:
        """The best point that the optimizer finds, and what it took. Saves after each step."""
        problem, task, progress = self.problem, self.problem.task, self.problem.progress
        on_cpu = task.workspace.device.type == "cpu"
        between_looks = RACE_BATCH["cpu" if on_cpu else "gpu"]
        if task.per_example > 1:
            between_looks = max(1, TOKENS_AN_IMAGE * between_looks // task.per_example)

        def attempt(batch_size: int) -> tuple[np.ndarray, SearchState]:
            # A GPU fills its batch with several candidates, so that changing the weights costs less for each.
            size = batch_size if on_cpu and not self.racing else min(batch_size, between_looks)
            race = Race(
                problem.evaluator(task.proxy(seed), size, repeated=True),
                partial(problem.candidate, scorer=self.scorer, quickly=True),
                racing=self.racing,
                launch=1 if on_cpu else max(1, min(GPU_LAUNCH, batch_size // size)),
                after_batch=progress.check_stop,
            )
            search, state = optimizer(), checkpoints.load("search", SearchState) or SearchState()
            for costs in state.costs:
                search.tell(costs)
            if state.costs:
                race.restore(state.race, select(search.best))
            while not search.done:
                progress.stage(label, search.step, search.steps + 1)
                costs = race.costs([select(point) for point in search.ask()])
                state = SearchState(
                    costs=[*state.costs, costs], curve=[*state.curve, race.leader_accuracy], race=race.state()
                )
                checkpoints.save("search", state)
                progress.search(label, search.step, race.leader_accuracy, reference)
                search.tell(costs)
            return search.best, state

        return task.batch.run(attempt)
