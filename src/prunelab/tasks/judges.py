"""Quality is what the model produces. A judge holds one set of examples, and the dense model's results on them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from prunelab.calibration.batches import Calibration
from prunelab.evaluate.scores import Score
from prunelab.models.base import Model
from prunelab.results.harm import Harm
from prunelab.results.prune import Figures, Measurement
from prunelab.specs.recipes import Recipe
from prunelab.tasks.compared import ComparedTask
from prunelab.tasks.harm import harm_of


@dataclass(frozen=True)
class Assessment:
    """All that the held-out examples show of the chosen model."""

    score: Score
    dense: Figures
    pruned: Figures
    harm: Harm


class Judge(ABC):
    noun: str
    usable_share = 1.0  # The rest of the data is too long for the model.

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def left_out(self) -> int:
        """How many more examples it would hold, if none were too long."""
        return round(self.size * (1 / self.usable_share - 1))

    @abstractmethod
    def inputs(self) -> Calibration:
        """Some of its examples, as the dense model reads them."""

    @abstractmethod
    def score(self, model: Model) -> Score: ...

    @abstractmethod
    def assess(self, dense: Measurement, model: Model, recipe: Recipe) -> Assessment: ...


class ComparedJudge(Judge):
    INPUTS = 320

    def __init__(self, task: ComparedTask, max_drop: float | None) -> None:
        self.task, self.noun, self.max_drop = task, task.noun, max_drop

    @property
    def size(self) -> int:
        return self.task.test_size

    def inputs(self) -> Calibration:
        return self.task.held_out_inputs(self.INPUTS)

    def score(self, model: Model) -> Score:
        return self.task.score(model, self.max_drop)

    def assess(self, dense: Measurement, model: Model, recipe: Recipe) -> Assessment:
        outcome = self.task.compare(dense, model, recipe)
        return Assessment(self.score(model), outcome.dense, outcome.pruned, harm_of(self.task, model))
