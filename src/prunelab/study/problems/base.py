"""What the study's features, search and verdicts need of a selection problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from prunelab.features.fusion import Selection, selection_hash
from prunelab.models.base import Model
from prunelab.steps.structured.scorers import Scores
from prunelab.tasks.image import ImageTask
from prunelab.tasks.image_evaluator import Images, PerExample, Scorer
from prunelab.tasks.next_token import NextTokenTask, Windows

StudyTask = ImageTask | NextTokenTask
AnyTask = TypeVar("AnyTask", bound=StudyTask)
Examples = Images | Windows
Masking = Callable[[], AbstractContextManager[Any]]  # While it is entered, the model runs under one selection.


class Problem(ABC, Generic[AnyTask]):
    widths: list[int]  # Each layer has this many units.
    fewest = 1  # A layer must keep at least this many.
    searches_exactly = True  # It is False if a candidate that is made `quickly` scores otherwise.

    def __init__(self, task: AnyTask) -> None:
        self.task, self.model, self.progress = task, task.model, task.workspace.progress
        self.model_name = type(self.model.module).__name__
        self._scores: dict[str, Scores] = {}

    def scores(self, name: str, seed: int = 0) -> Scores:
        """Return the named scorer's importance of each unit. Higher means keep."""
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
        """Turn a selection that was made from `scorer` into what `evaluator` scores. A search passes `quickly`."""

    def key_of(self, selection: Selection, scorer: str) -> str:
        """Return a key that is equal for candidates that keep the same units."""
        return selection_hash(selection)

    def evaluator(self, examples: Any, batch_size: int, *, repeated: bool = False) -> Scorer:
        """Return a scorer of maskings, unless the problem has a quicker way."""
        return MaskedEvaluator(self.model, examples, batch_size)

    def score(self, candidate: Any, examples: Examples) -> PerExample:
        check_stop = self.progress.check_stop
        return self.task.batch.run(lambda size: self.evaluator(examples, size).score(candidate, check_stop))

    def score_original(self, examples: Examples) -> PerExample:
        return self.score(self.candidate([np.arange(width) for width in self.widths], "magnitude"), examples)


class MaskedEvaluator(Scorer):
    batches: Sequence[Examples]

    def __init__(self, model: Model, examples: Examples, batch_size: int) -> None:
        self.model, self.batches = model, examples.batches(batch_size)

    @contextmanager
    def loaded(self, candidates: Sequence[Masking]) -> Iterator[Callable[[int], PerExample]]:
        (masking,) = candidates
        with masking(), torch.no_grad():
            yield lambda batch: self.batches[batch].scored(self.model)
