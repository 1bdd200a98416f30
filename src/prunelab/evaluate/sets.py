"""An evaluation set holds examples and the original model's results on them, and scores other models beside those."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from prunelab.calibration.batches import Calibration
from prunelab.evaluate.metrics import Score
from prunelab.models.base import Model
from prunelab.results.prune import Harm, Measurement
from prunelab.specs.recipes import Recipe


@dataclass(frozen=True)
class Assessment:
    """All that the held-out examples show of a compressed model beside the original."""

    dense: Measurement
    pruned: Measurement
    score: Score | None = None
    harm: Harm | None = None
    test_size: int | None = None
    summary: str = ""  # The model card states the change in quality in these words.
    warnings: list[str] = field(default_factory=list)


class EvaluationSet(ABC):
    noun: str  # Messages call its examples by this plural.
    test_split: Any  # These examples are scored.
    usable_share = 1.0  # The rest of the data is too long for the model.

    @property
    def test_size(self) -> int:
        return len(self.test_split)

    @property
    def left_out(self) -> int:
        """How many more examples it would hold, if none were too long."""
        return round(self.test_size * (1 / self.usable_share - 1))

    @abstractmethod
    def test_inputs(self) -> Calibration:
        """Return its first few examples, as the original model reads them."""

    @abstractmethod
    def score(self, model: Model) -> Score: ...

    @abstractmethod
    def compare(self, original: Measurement, pruned: Model, recipe: Recipe) -> Assessment: ...
