"""What the study's features, search and verdicts need of a selection problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from prunelab.features.fusion import Selection, selection_hash
from prunelab.files import digest
from prunelab.models.base import Model
from prunelab.steps.structured.scorers import Scores
from prunelab.tasks.image import ImageTask
from prunelab.tasks.image_evaluator import Images, PerExample, Scorer
from prunelab.tasks.next_token import NextTokenTask, Windows

StudyTask = ImageTask | NextTokenTask
AnyTask = TypeVar("AnyTask", bound=StudyTask)
Examples = Images | Windows
Masking = Callable[[], AbstractContextManager[Any]]  # while it is entered, the model runs under one selection
T = TypeVar("T")


class Problem(ABC, Generic[AnyTask]):
    widths: list[int]  # the units of each layer
    fewest = 1  # that a layer must keep
    searches_exactly = True  # False if a candidate that is made `quickly` scores otherwise

    def __init__(self, task: AnyTask) -> None:
        self.task, self.model, self.progress = task, task.model, task.workspace.progress
        self._scores: dict[str, Scores] = {}

    def scores(self, name: str, seed: int = 0) -> Scores:
        """One for each unit. Higher means keep."""
        if name == "random":
            rng = np.random.default_rng(seed)
            return [rng.random(width) for width in self.widths]
        if name not in self._scores:
            self._scores[name] = self.measure(name)
        return self._scores[name]

    @abstractmethod
    def measure(self, name: str) -> Scores: ...

    @abstractmethod
    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Any:
        """What `evaluator` scores. The selection was made from the scores of `scorer`; `quickly` is for a search."""

    def key_of(self, selection: Selection, scorer: str) -> str:
        """Equal for candidates that keep the same units."""
        return selection_hash(selection)

    def evaluator(self, examples: Any, batch_size: int, *, repeated: bool = False) -> Scorer:
        """Unless a problem has a quicker way, its candidates are maskings."""
        return MaskedEvaluator(self.model, examples, batch_size)

    def score(self, candidate: Any, examples: Examples) -> PerExample:
        tick = self.progress.check_stop
        return self.task.batch.run(lambda size: self.evaluator(examples, size).score(candidate, tick))

    def score_dense(self, examples: Examples) -> PerExample:
        return self.score(self.candidate([np.arange(width) for width in self.widths], "magnitude"), examples)


class RankProblem(Problem[AnyTask]):
    """Its units are new in each example, so a selection names ranks: "the 3rd and 9th token by their norms".

    A scorer's scores are those at each rank, as a mean over calibration examples. A random selection takes random
    ranks by magnitude.
    """

    def __init__(self, task: AnyTask) -> None:
        super().__init__(task)
        self._kept: dict[bool, tuple[Examples, Any]] = {}

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> tuple[str, Selection]:
        return "magnitude" if scorer == "random" else scorer, selection

    def key_of(self, selection: Selection, scorer: str) -> str:
        return digest(self.candidate(selection, scorer)[0], selection_hash(selection))

    def kept_for(self, examples: Examples, compute: Callable[[], T]) -> T:
        """What no selection changes, kept for the held-out examples and for the latest proxy set."""
        is_held_out = examples is self.task.held_out
        if is_held_out not in self._kept or self._kept[is_held_out][0] is not examples:
            self._kept.pop(is_held_out, None)  # before the new one needs its memory
            self._kept[is_held_out] = (examples, compute())
        return self._kept[is_held_out][1]


class MaskedEvaluator(Scorer):
    batches: Sequence[Examples]

    def __init__(self, model: Model, examples: Examples, batch_size: int) -> None:
        self.model, self.batches = model, examples.batches(batch_size)

    @contextmanager
    def loaded(self, candidates: Sequence[Masking]) -> Iterator[Callable[[int], PerExample]]:
        (masking,) = candidates
        with masking():
            yield self._score_batch

    @torch.no_grad()
    def _score_batch(self, batch: int) -> PerExample:
        return self.batches[batch].scored(self.model)
