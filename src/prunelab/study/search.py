"""A search for the selection of channels that scores best on the proxy images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from prunelab.checkpoints import Checkpoints
from prunelab.features.fusion import Selection
from prunelab.results.base import Result
from prunelab.search.optimizers import RandomSearch
from prunelab.steps.base import Inputs
from prunelab.steps.channels.pruner import ChannelPruner
from prunelab.study.race import Race, RaceState
from prunelab.tasks.evaluator import Evaluator
from prunelab.tasks.image import ImageTask

RACE_BATCH = {"cpu": 16, "gpu": 32}
GPU_LAUNCH = 8


class SearchState(Result):
    costs: list[list[float]] = []  # of each step's candidates
    curve: list[float] = []
    race: RaceState = RaceState()


def pruner_for(task: ImageTask, seed: int, least_width: float, round_to: int = 1) -> ChannelPruner:
    """On the shared dense model, which it leaves as it was."""
    workspace = task.workspace
    inputs = Inputs(task.calibration, workspace.device, seed=seed, progress=workspace.progress)
    return ChannelPruner(task.model, inputs, least_width, round_to)


@dataclass(frozen=True)
class ProxySearch:
    task: ImageTask
    pruner: ChannelPruner
    repair: str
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
        task, progress, on_cpu = self.task, self.task.workspace.progress, self.task.workspace.device.type == "cpu"

        def attempt(batch_size: int) -> tuple[np.ndarray, SearchState]:
            # A GPU fills its batch with several candidates, so that changing the weights costs less for each.
            size = batch_size if on_cpu and not self.racing else min(batch_size, RACE_BATCH["cpu" if on_cpu else "gpu"])
            race = Race(
                Evaluator(task.model, task.proxy(seed), size, repeated=True),
                partial(self.pruner.repaired, how=self.repair, quickly=True),
                racing=self.racing,
                launch=1 if on_cpu else max(1, min(GPU_LAUNCH, batch_size // size)),
                after_batch=progress.check_stop,
            )
            search, state = optimizer(), checkpoints.load("search", SearchState) or SearchState()
            race.restore(state.race)
            for costs in state.costs:
                search.tell(costs)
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

        return task.within_memory(attempt)
