"""Quality is what the model produces. A judge holds one set of examples, and the dense model's results on them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from prunelab.calibration.batches import Calibration
from prunelab.models.base import Model
from prunelab.results.harm import Harm
from prunelab.results.prune import AGREEMENTS, MEASURES, Figures, Measurement
from prunelab.specs.recipes import Recipe
from prunelab.stats import Effect, resampled_effect
from prunelab.tasks.compared import ComparedTask
from prunelab.tasks.harm import harm_of


@dataclass(frozen=True)
class Score:
    measure: str
    dense: float
    quality: float
    drop: Effect
    doubt: float = 0.0  # the error that the drop would have if no answer had changed


@dataclass(frozen=True)
class Verdict:
    score: Score
    dense: Figures
    pruned: Figures
    harm: Harm


def paired(measure: str, dense: np.ndarray, pruned: np.ndarray, sizes: np.ndarray | None = None) -> Score:
    """From sums over units that are drawn independently, each of `sizes` examples. Answers that are right or wrong
    get the doubt of Bonett and Price (2012), since a few that did not change prove little."""
    sizes = np.ones(len(dense)) if sizes is None else sizes
    lost, total = dense.astype(float) - pruned, float(sizes.sum())
    drop = Effect(float(lost.sum() / total), 0.0, max(1, len(lost) - 1))
    if np.ptp(lost / sizes):
        drop = resampled_effect(lambda counts: float(counts @ lost / (counts @ sizes)), len(lost))
    doubt = doubt_of(total) if pruned.dtype.kind in "bi" else 0.0
    drop = replace(drop, error=float(np.hypot(drop.error, doubt)))
    return Score(measure, float(dense.sum() / total), float(pruned.sum() / total), drop, doubt)


def doubt_of(count: float) -> float:
    return 2**0.5 / (count + 2)


class Judge(ABC):
    noun: str

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def counts_answers(self) -> bool:
        """Whether each example is right or wrong."""

    @abstractmethod
    def inputs(self) -> Calibration:
        """Some of its examples, as the dense model reads them."""

    @abstractmethod
    def score(self, model: Model) -> Score: ...

    @abstractmethod
    def verdict(self, dense: Measurement, model: Model, recipe: Recipe) -> Verdict: ...


class ComparedJudge(Judge):
    INPUTS = 320

    def __init__(self, task: ComparedTask) -> None:
        self.task, self.noun = task, task.noun

    @property
    def size(self) -> int:
        return self.task.test_size

    @property
    def counts_answers(self) -> bool:
        return self.task.model.output == "classes" or bool(self.task.classes_held_out())

    def inputs(self) -> Calibration:
        return self.task.held_out_inputs(self.INPUTS)

    def score(self, model: Model) -> Score:
        before, after = self.task.both_judged(model)
        if before.correct is not None and after.correct is not None:
            return paired("accuracy", before.correct, after.correct)
        if after.measure and (drop := self.task.drop(before, after)):
            once = np.ones(self.size, int)
            return Score(MEASURES[after.measure], before.value(once), after.value(once), drop)
        name, values = self.task.agreements(before.outputs, after.outputs)
        return paired(AGREEMENTS[name], np.ones(len(values)), values.astype(int) if name == "same class" else values)

    def verdict(self, dense: Measurement, model: Model, recipe: Recipe) -> Verdict:
        outcome = self.task.compare(dense, model, recipe)
        return Verdict(self.score(model), outcome.dense, outcome.pruned, harm_of(self.task, model))
