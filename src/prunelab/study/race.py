"""The cost of candidates on the proxy set. An identical selection is scored once, and a clear loser only in part."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from prunelab.features.fusion import Selection, selection_hash
from prunelab.results.base import Result
from prunelab.tasks.evaluator import PerExample, Scorer

# A candidate is dropped when it trails the leader by this many standard errors of the paired difference.
DROP_AT = 1.0
TIE_BREAK = 1e-4


class RaceState(Result):
    known: dict[str, float] = {}
    leader: list[float] = []
    leader_cost: float = 2.0
    leader_accuracy: float = 0.0
    images_scored: int = 0


class Race:
    """Cost is the error rate; the mean probability of the true class breaks ties."""

    def __init__(
        self,
        evaluator: Scorer,
        to_candidate: Callable[[Selection], Any],
        *,
        racing: bool,
        launch: int = 1,
        after_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self.evaluator, self.to_candidate, self.after_batch = evaluator, to_candidate, after_batch
        self.racing, self.launch = racing, launch if evaluator.takes_several else 1
        self.known: dict[str, float] = {}
        self.leader = np.zeros(0)  # its probability of the true class for each image
        self.leader_cost, self.leader_accuracy = 2.0, 0.0
        self.images_scored = 0

    def state(self) -> RaceState:
        return RaceState.model_validate(vars(self) | {"leader": self.leader.tolist()})

    def restore(self, state: RaceState) -> None:
        vars(self).update(state.model_dump(), leader=np.array(state.leader))

    def costs(self, selections: Sequence[Selection]) -> list[float]:
        keys = [selection_hash(selection) for selection in selections]
        fresh = iter({key: each for key, each in zip(keys, selections, strict=True) if key not in self.known}.items())
        while heat := list(islice(fresh, self.launch)):
            self._run({key: self.to_candidate(selection) for key, selection in heat})
        return [self.known[key] for key in keys]

    def _run(self, running: dict[str, Any]) -> None:
        seen: dict[str, list[PerExample]] = {key: [] for key in running}
        batch, batches = 0, len(self.evaluator.batches)
        while running and batch < batches:
            entered = list(running)
            with self.evaluator.loaded(list(running.values())) as score_batch:
                while batch < batches and len(running) == len(entered):
                    outcome = score_batch(batch)
                    batch += 1
                    self.images_scored += outcome.correct.size
                    for place, key in enumerate(entered):
                        seen[key].append(outcome.of(place))
                        if batch < batches and (gap := self._clear_gap(PerExample.joined(seen[key]))):
                            self.known[key] = self.leader_cost + gap  # an estimate, and never the best
                            del running[key]
                    self.after_batch()
        for key in running:
            self._finish(key, PerExample.joined(seen[key]))

    def _clear_gap(self, outcome: PerExample) -> float | None:
        # On probabilities, which separate two candidates on far fewer images than right and wrong do.
        if not self.racing or not len(self.leader) or len(outcome.correct) < 8:
            return None
        behind = self.leader[: len(outcome.correct)] - np.exp(outcome.log_likelihood)
        return float(behind.mean()) if behind.mean() > DROP_AT * behind.std(ddof=1) / len(behind) ** 0.5 else None

    def _finish(self, key: str, outcome: PerExample) -> None:
        probabilities, accuracy = np.exp(outcome.log_likelihood).astype(float), float(outcome.correct.mean())
        self.known[key] = cost = 1 - accuracy - TIE_BREAK * float(probabilities.mean())
        if cost < self.leader_cost:
            self.leader, self.leader_cost, self.leader_accuracy = probabilities, cost, accuracy
