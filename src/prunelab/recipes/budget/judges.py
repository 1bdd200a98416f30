"""Quality is what the model produces. A judge holds one set of examples, and the dense model's results on them."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL.Image import Image

from prunelab.calibration.batches import Calibration
from prunelab.models.base import Model
from prunelab.results.prune import MEASURES, Figures, Measurement
from prunelab.results.shrink import ClassDrop, Harmed
from prunelab.specs.recipes import Recipe
from prunelab.stats import Effect, resampled_effect
from prunelab.tasks.compared import ComparedTask, Judged

SHOWN = 8  # examples or classes that suffered most
SHOWN_CHARACTERS = 400
THUMBNAIL = 96
AGREEMENTS = {
    "same class": "same answer as the original",
    "cosine": "cosine to the original",
    "correlation": "correlation with the original",
    "chrF": "chrF against the original",
}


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
    harmed: list[Harmed]
    classes: list[ClassDrop] = field(default_factory=list)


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


def clipped(text: str) -> str:
    return text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS)


def most_harmed(harm: np.ndarray) -> list[int]:
    return [place for place in np.argsort(-harm, kind="stable")[:SHOWN].tolist() if harm[place] > 0]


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
        outcome, (before, after) = self.task.compare(dense, model, recipe), self.task.both_judged(model)
        harmed = [self._harmed(place, before, after) for place in most_harmed(self._harm(before, after))]
        classes = _class_drops(self.task.classes_held_out(), before.correct, after.correct)
        return Verdict(self.score(model), outcome.dense, outcome.pruned, harmed, classes)

    def _harm(self, before: Judged, after: Judged) -> np.ndarray:
        harm = 1 - self.task.agreements(before.outputs, after.outputs)[1]
        if self.task.model.output == "classes":  # the surer the dense model was, the worse
            harm = harm * before.outputs.softmax(-1).amax(-1).numpy()
        if before.correct is not None and after.correct is not None:
            harm = harm * (before.correct & ~after.correct)
        return harm

    def _harmed(self, place: int, before: Judged, after: Judged) -> Harmed:
        shown, model = self.task.shown(place), self.task.model
        if isinstance(before.outputs, list):
            dense, pruned = (clipped(each.outputs[place]) for each in (before, after))
        elif model.output == "classes":
            dense, pruned = (_class_name(model.labels, int(each.outputs[place].argmax())) for each in (before, after))
        else:
            name, values = self.task.agreements(before.outputs, after.outputs)
            dense, pruned = (f"{name} {value:.3f}" for value in (1, values[place]))
            if name == "correlation":
                dense, pruned = (f"{float(each.outputs[place]):.3g}" for each in (before, after))
        thumbnail = _thumbnail(shown.image) if shown.image else None
        return Harmed(example=clipped(shown.name), gold=shown.gold, dense=dense, pruned=pruned, thumbnail=thumbnail)


def _class_name(labels: Sequence[str] | None, number: int) -> str:
    return labels[number] if labels else f"class {number}"


def _class_drops(names: list[str], before: np.ndarray | None, after: np.ndarray | None) -> list[ClassDrop]:
    if before is None or after is None:
        return []
    members = {name: np.equal(names, name) for name in sorted(set(names))}
    drops = [
        ClassDrop(name=name, count=int(own.sum()), dense=before[own].mean(), pruned=after[own].mean())
        for name, own in members.items()
    ]
    return [drops[place] for place in most_harmed(np.array([each.dense - each.pruned for each in drops]))]


def _thumbnail(image: Image) -> str:
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
