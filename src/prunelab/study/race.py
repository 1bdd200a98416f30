"""The cost of candidates on the proxy set. An identical selection is scored once, and a clear loser only in part."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prunelab.features.fusion import Selection, selection_hash
from prunelab.results.base import Result
from prunelab.tasks.image_evaluator import PerExample, Scorer

# A candidate is dropped when it trails the leader by this many standard errors of the paired difference.
DROP_AT = 1.0
TIE_BREAK = 1e-4
HEAT = 12  # candidates that race together, and so are in memory at once
LEAST_SEEN = 8  # examples, before any candidate is dropped


class RaceState(Result):
    known: dict[str, float] = {}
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
        return RaceState.model_validate(vars(self))

    def restore(self, state: RaceState, leader: Selection) -> None:
        """The leader is scored again, so that a saved state does not depend on the order of the examples."""
        vars(self).update(state.model_dump())
        if self.racing:
            self.leader = _probabilities([self.evaluator.score(self.to_candidate(leader), self.after_batch)])

    def costs(self, selections: Sequence[Selection]) -> list[float]:
        keys = [selection_hash(selection) for selection in selections]
        fresh = [pair for pair in dict(zip(keys, selections, strict=True)).items() if pair[0] not in self.known]
        heats = -(-len(fresh) // (HEAT if self.racing else self.launch))
        for first in range(heats):
            self._run_heat({key: self.to_candidate(selection) for key, selection in fresh[first::heats]})
        return [self.known[key] for key in keys]

    def _run_heat(self, running: dict[str, Any]) -> None:
        """Successive halving: each time that the examples seen have doubled, the worse half leaves."""
        seen: dict[str, list[PerExample]] = {key: [] for key in running}
        start, batches = 0, len(self.evaluator.batches)
        while running and start < batches:
            end = min(max(1, 2 * start), batches) if self.racing and len(running) > 1 else batches
            entered = list(running.items())
            running = {}
            for first in range(0, len(entered), self.launch):
                running |= self._advance(dict(entered[first : first + self.launch]), seen, start, end)
            if (start := end) < batches and len(PerExample.joined(seen[entered[0][0]]).correct) >= LEAST_SEEN:
                best = sorted(running, key=lambda key: -_probabilities(seen[key]).mean())[: max(1, len(entered) // 2)]
                running = {key: running[key] for key in best}
        for key in running:
            self._finish(key, PerExample.joined(seen[key]))
        for key in seen.keys() - running.keys():  # an estimate, and never the best
            self.known[key] = self.leader_cost + max(TIE_BREAK, float(self._behind(seen[key]).mean()))

    def _advance(
        self, running: dict[str, Any], seen: dict[str, list[PerExample]], batch: int, end: int
    ) -> dict[str, Any]:
        """Score these candidates together up to batch `end`. Returns those that do not clearly trail the leader."""
        while running and batch < end:
            entered = list(running)
            with self.evaluator.loaded(list(running.values())) as score_batch:
                while batch < end and len(running) == len(entered):
                    outcome = score_batch(batch)
                    batch += 1
                    self.images_scored += outcome.correct.size
                    for place, key in enumerate(entered):
                        seen[key].append(outcome.of(place))
                        if batch < len(self.evaluator.batches) and self._clearly_trails(seen[key]):
                            del running[key]
                    self.after_batch()
        return running

    def _behind(self, seen: list[PerExample]) -> np.ndarray:
        probabilities = _probabilities(seen)
        return self.leader[: len(probabilities)] - probabilities

    def _clearly_trails(self, seen: list[PerExample]) -> bool:
        if not self.racing or not len(self.leader) or len(behind := self._behind(seen)) < LEAST_SEEN:
            return False
        return bool(behind.mean() > DROP_AT * behind.std(ddof=1) / len(behind) ** 0.5)

    def _finish(self, key: str, outcome: PerExample) -> None:
        probabilities, accuracy = _probabilities([outcome]), float(outcome.correct.mean())
        self.known[key] = cost = 1 - accuracy - TIE_BREAK * float(probabilities.mean())
        if cost < self.leader_cost:
            self.leader, self.leader_cost, self.leader_accuracy = probabilities, cost, accuracy


def _probabilities(seen: list[PerExample]) -> np.ndarray:
    """Of the true class. They separate two candidates on far fewer examples than right and wrong do."""
    return np.exp(PerExample.joined(seen).log_likelihood).astype(float)
