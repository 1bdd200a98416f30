"""An image model's channels: the paper's own problem."""

from prunelab.features.fusion import Selection
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.pruner import ChannelPruner
from prunelab.steps.structured.scorers import Scores
from prunelab.study.problems.base import Examples, Problem
from prunelab.tasks.image import ImageTask
from prunelab.tasks.image_evaluator import Candidate, Evaluator, Images, PerExample


class ChannelProblem(Problem[ImageTask]):
    """On the shared dense model, which it leaves as it was."""

    def __init__(
        self, task: ImageTask, repair: str = "none", *, seed: int = 0, least_width: float = 0.0, round_to: int = 1
    ) -> None:
        super().__init__(task)
        task.model.require_channels()
        inputs = StepInputs(task.calibration, task.workspace.device, seed=seed, progress=self.progress)
        self.pruner, self.repair = ChannelPruner(task.model, inputs, least_width, round_to), repair
        self.searches_exactly = repair != "least-squares"
        self.widths = [group.width for group in task.model.groups]

    def measure(self, name: str) -> Scores:
        return self.pruner.scores(name)

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Candidate:
        return self.pruner.repaired(selection, self.repair, quickly=quickly)

    def evaluator(self, examples: Images, batch_size: int, *, repeated: bool = False) -> Evaluator:
        return Evaluator(self.model, examples, batch_size, repeated=repeated)

    def score_dense(self, examples: Examples) -> PerExample:
        return self.score([], examples)
