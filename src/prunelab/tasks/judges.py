"""Quality is what the model produces. A judge holds one set of examples, and the dense model's results on them."""

from prunelab.calibration.batches import Calibration
from prunelab.evaluate.scores import Score
from prunelab.evaluate.sets import Assessment, EvaluationSet
from prunelab.models.base import Model
from prunelab.results.prune import Measurement
from prunelab.specs.recipes import Recipe
from prunelab.tasks.compared import ComparedTask
from prunelab.tasks.harm import harm_of

Judge = EvaluationSet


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
        return Assessment(outcome.dense, outcome.pruned, self.score(model), harm_of(self.task, model))
