"""The search for the selection that scores best on the proxy set. Its candidates may race, by successive halving."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from prunelab.checkpoints import Checkpoints
from prunelab.features import Selection, selection_hash
from prunelab.optimizers import RandomSearch
from prunelab.results.base import Result
from prunelab.specs.studies import FusionSettings
from prunelab.study.problems import Problem
from prunelab.tasks.image_evaluator import PerExample, Scorer

RACE_BATCH = {"cpu": 12, "gpu": 32}  # A race is judged each time that it has seen so many more images.
TOKENS_PER_IMAGE = 4  # A batch of text with fewer tokens would leave a language model waiting for its weights.
GPU_LAUNCH = 8  # At most this many candidates share a forward pass.
RACE_SIZE = 12  # At most this many candidates race together, and so are in memory at once.
MIN_EXAMPLES = 8  # No candidate is dropped on fewer.
DROP_AT = 1.0  # A candidate is dropped when it trails the leader by this many standard errors of the paired difference.
TIE_BREAK = 1e-4

Outcomes = dict[str, list[PerExample]]  # It holds each candidate's results on the batches that it has seen.


class RaceState(Result):
    known: dict[str, float] = {}  # These are the costs, by the hash of each selection.
    leader_cost: float = 2.0
    leader_accuracy: float = 0.0
    images_scored: int = 0


class SearchState(Result):
    costs: list[list[float]] = []  # Each step has a row, with the cost of each candidate.
    curve: list[float] = []
    race: RaceState = RaceState()


class Race:
    """The costs of candidates. An identical selection is scored once, and with `racing` a clear loser only in part.

    The cost is the error rate, and the mean probability of the true class breaks ties.
    """

    def __init__(
        self,
        evaluator: Scorer,
        to_candidate: Callable[[Selection], Any],
        racing: bool,
        launch: int = 1,
        after_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.evaluator, self.to_candidate, self.after_batch = evaluator, to_candidate, after_batch
        self.racing = racing
        self.launch = launch if evaluator.takes_several else 1
        self.known: dict[str, float] = {}
        self.leader = np.zeros(0)  # This is its probability of the true class on each example.
        self.leader_cost, self.leader_accuracy = 2.0, 0.0
        self.images_scored = 0

    def restore(self, state: RaceState, leader: Selection) -> None:
        vars(self).update(state.model_dump())
        if self.racing:  # The leader is scored again, so that a saved state does not depend on the examples' order.
            self.leader = _probabilities([self.evaluator.score(self.to_candidate(leader), self.after_batch)])

    def costs(self, selections: Sequence[Selection]) -> list[float]:
        keys = [selection_hash(selection) for selection in selections]
        distinct = dict(zip(keys, selections, strict=True))
        unknown = [key for key in distinct if key not in self.known]
        races = math.ceil(len(unknown) / (RACE_SIZE if self.racing else self.launch))
        for first in range(races):
            self._run({key: self.to_candidate(distinct[key]) for key in unknown[first::races]})
        return [self.known[key] for key in keys]

    def _run(self, running: dict[str, Any]) -> None:
        """Race these candidates. Each time that the examples seen have doubled, the worse half leaves."""
        seen: Outcomes = {key: [] for key in running}
        start, batches = 0, len(self.evaluator.batches)
        while running and start < batches:
            end = min(max(1, 2 * start), batches) if self.racing and len(running) > 1 else batches
            entered = list(running.items())
            running = {}
            for first in range(0, len(entered), self.launch):
                running |= self._advance(dict(entered[first : first + self.launch]), seen, start, end)
            start = end
            if end < batches and len(_probabilities(seen[entered[0][0]])) >= MIN_EXAMPLES:
                ranked = sorted(running, key=lambda key: -_probabilities(seen[key]).mean())
                better_half = ranked[: max(1, len(entered) // 2)]
                running = {key: running[key] for key in better_half}
        for key in running:
            probabilities = _probabilities(seen[key])
            accuracy = float(PerExample.joined(seen[key]).correct.mean())
            self.known[key] = cost = 1 - accuracy - TIE_BREAK * float(probabilities.mean())
            if cost < self.leader_cost:
                self.leader, self.leader_cost, self.leader_accuracy = probabilities, cost, accuracy
        for key in seen.keys() - running.keys():  # A dropped candidate gets an estimate, which is never the best.
            self.known[key] = self.leader_cost + max(TIE_BREAK, float(self._deficits(seen[key]).mean()))

    def _advance(self, running: dict[str, Any], seen: Outcomes, batch: int, end: int) -> dict[str, Any]:
        """Score these candidates together up to batch `end`, and return those that do not clearly trail the leader."""
        while running and batch < end:
            entered = list(running)
            with self.evaluator.loaded(list(running.values())) as score_batch:
                while batch < end and len(running) == len(entered):
                    outcome = score_batch(batch)
                    batch += 1
                    self.images_scored += outcome.correct.size
                    for index, key in enumerate(entered):
                        seen[key].append(outcome.of(index))
                        if self.racing and batch < len(self.evaluator.batches) and self._clearly_trails(seen[key]):
                            del running[key]
                    self.after_batch()
        return running

    def _deficits(self, seen: list[PerExample]) -> np.ndarray:
        probabilities = _probabilities(seen)
        return self.leader[: len(probabilities)] - probabilities

    def _clearly_trails(self, seen: list[PerExample]) -> bool:
        if not len(self.leader):
            return False
        deficits = self._deficits(seen)
        count = len(deficits)
        return count >= MIN_EXAMPLES and bool(deficits.mean() > DROP_AT * deficits.std(ddof=1) / count**0.5)


def _probabilities(seen: list[PerExample]) -> np.ndarray:
    """Return the probabilities of the true class, which separate candidates on far fewer examples than accuracy."""
    return np.exp(PerExample.joined(seen).log_likelihood).astype(float)


def search_proxy(
    problem: Problem[Any],
    label: str,
    optimizer: RandomSearch,
    select: Callable[[np.ndarray], Selection],
    seed: int,
    checkpoints: Checkpoints,
    settings: FusionSettings | None = None,
    reference: float | None = None,
) -> tuple[np.ndarray, SearchState]:
    """Return the optimizer's best position, and what it took. Without `settings`, it races by magnitude."""
    scorer, racing = (settings.signal, settings.racing) if settings else ("magnitude", True)
    task, progress = problem.task, problem.progress
    on_cpu = task.workspace.device.type == "cpu"
    race_batch = RACE_BATCH["cpu" if on_cpu else "gpu"]
    if task.per_example > 1:
        race_batch = max(1, TOKENS_PER_IMAGE * race_batch // task.per_example)

    def attempt(batch_size: int) -> tuple[np.ndarray, SearchState]:
        # A GPU fills its batch with several candidates, so that changing the weights costs less for each.
        size = batch_size if on_cpu and not racing else min(batch_size, race_batch)
        launch = 1 if on_cpu else max(1, min(GPU_LAUNCH, batch_size // size))
        evaluator = problem.evaluator(task.proxy(seed), size, repeated=True)
        to_candidate = partial(problem.candidate, scorer=scorer, quickly=True)
        race = Race(evaluator, to_candidate, racing, launch, progress.check_stop)
        # An attempt that follows one which ran out of memory needs a fresh optimizer.
        search = copy.deepcopy(optimizer)
        state = checkpoints.load("search", SearchState) or SearchState()
        for costs in state.costs:
            search.tell(costs)
        if state.costs:
            race.restore(state.race, select(search.best))
        while not search.done:
            progress.stage(label, search.step, search.steps + 1)
            costs = race.costs([select(position) for position in search.ask()])
            curve = [*state.curve, race.leader_accuracy]
            state = SearchState(costs=[*state.costs, costs], curve=curve, race=RaceState.model_validate(vars(race)))
            checkpoints.save("search", state)
            progress.search(label, search.step, race.leader_accuracy, reference)
            search.tell(costs)
        return search.best, state

    return task.batch.run(attempt)
