"""Models that fit their device whole, and are judged beside the dense one on held-out examples."""

import copy
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from prunelab.calibration.batches import Calibration
from prunelab.errors import RunError
from prunelab.evaluate import divergence
from prunelab.evaluate.scores import (
    Score,
    agreement_score,
    as_difference,
    class_recalls,
    collapsed_classes,
    judged_by_agreement,
    labels_can_show_loss,
    paired_score,
    untested_classes,
)
from prunelab.files import Json
from prunelab.hardware.timing import time_in_turns
from prunelab.models.base import Model
from prunelab.models.inputs import Input, example_count, same_shapes, stacked
from prunelab.results.base import pack
from prunelab.results.harm import ClassDrop
from prunelab.results.prune import ERROR_RATES, MEASURES, Correct, Measurement
from prunelab.specs.recipes import Recipe
from prunelab.stats import rate, resampled_effect, statistic_interval
from prunelab.structure.flops import flops
from prunelab.structure.layers import parameter_count
from prunelab.tasks.base import Batching, Outcome, Task, latency_figures, unit_counts
from prunelab.tasks.image_evaluator import NOT_FINITE

TIMED_EXAMPLES = 32
UNRELATED_CHRF = 0.15  # Any two texts in one language share about this much.
WRONG_LABELS = "Check that the labels are right, and that they are this model's."


@dataclass(frozen=True)
class Judged:
    """One model on the held-out examples."""

    outputs: Any  # as `Model.output` says, in rows; or the texts that it wrote
    correct: np.ndarray | None = None  # where the measure is accuracy
    measure: str | None = None  # else its key in `Figures`, and its value when each example counts so many times
    value: Callable[[np.ndarray], float] = lambda counts: np.nan


@dataclass(frozen=True)
class Shown:
    """A held-out example, for a report."""

    name: str
    gold: str | None = None  # its class
    image: Image | None = None


class ComparedTask(Batching, Task):
    model: Any  # the dense one
    batch_size: int
    noun: str  # for its examples
    _latest: tuple[weakref.ref[Model], Judged] | None = None

    def original(self) -> Any:
        return self.model

    def editable_copy(self) -> Any:
        return self.model.copy()

    @abstractmethod
    def judge(self, model: Any) -> Judged: ...

    @abstractmethod
    def timed_batches(self, model: Any) -> list[Input]:
        """A few held-out examples, as this model reads them."""

    @property
    @abstractmethod
    def test_size(self) -> int: ...

    @abstractmethod
    def held_out_inputs(self, count: int) -> Calibration:
        """The first ones, as the dense model reads them."""

    @abstractmethod
    def shown(self, place: int) -> Shown: ...

    def classes_held_out(self) -> list[str]:
        """Of each example, if they have classes."""
        return []

    def developing(self) -> Self:
        """A twin that judges on the development examples, and knows nothing of the held-out ones."""
        twin = copy.copy(self)
        for name in ("_dense_judged", "_latest", "_held_out", "_timed"):
            vars(twin).pop(name, None)
        twin.hold_out_development()
        return twin

    @abstractmethod
    def hold_out_development(self) -> None: ...

    @torch.no_grad()
    def outputs(self, forward: Callable[[Input], Tensor], examples: Tensor | Sequence[dict[str, Tensor]]) -> Tensor:
        """For each example, on the host."""

        def attempt(size: int) -> Tensor:
            if isinstance(examples, Tensor):
                return torch.cat([run(batch) for batch in examples.split(size)])
            places = same_shapes(examples, size)
            rows = torch.cat([run(stacked([examples[place] for place in each])) for each in places])
            return rows[torch.tensor([place for each in places for place in each]).argsort()]

        def run(batch: Input) -> Tensor:
            self.workspace.progress.check_stop()
            return forward(batch).float().cpu()

        if not (found := self.within_memory(attempt)).isfinite().all():
            raise RunError(NOT_FINITE)
        return found

    @cached_property
    def _dense_judged(self) -> Judged:
        return self.judge(self.model)

    def both_judged(self, pruned: Model) -> tuple[Judged, Judged]:
        if self._latest is None or self._latest[0]() is not pruned:
            self._latest = weakref.ref(pruned), self.judge(pruned)
        return self._dense_judged, self._latest[1]

    def measure_dense(self, recipe: Recipe) -> Measurement:
        self.workspace.progress.stage("Testing the dense model")
        return self._measure(self.model, self._dense_judged, recipe)

    def flops(self, model: Model) -> int:
        batches = self.timed_batches(model)
        return flops(model.module, partial(_run_batches, model, batches)) // sum(map(example_count, batches))

    def agreements(self, dense: Any, pruned: Any) -> tuple[str, np.ndarray]:
        """The measure's name, and values for the examples whose mean it is."""
        if self.model.output == "classes":
            return "same class", divergence.agreement("classes", dense, pruned).numpy()
        if dense.shape[1] == 1:
            before, after = (functional.normalize(each[:, 0] - each.mean(), dim=0) for each in (dense, pruned))
            gaps = (before - after).square() + (2 - before.square().sum() - after.square().sum()) / len(dense)
            return "correlation", (1 - len(dense) * gaps / 2).numpy()
        return "cosine", divergence.agreement("vector", dense, pruned).numpy()

    def agreement_clusters(self) -> list[object] | None:
        """Return a key for each value of `agreements`, if some of them repeat one input."""
        return None

    def agreement(self, dense: Any, pruned: Any) -> Json:
        name, values = self.agreements(dense, pruned)
        figures = {"agreement": float(values.mean()), "agreement_of": name}
        if name == "same class":
            figures["kl"] = max(0.0, float(divergence.distance("classes", dense, pruned).mean()))
        return figures

    def _measure(self, model: Model, judged: Judged, recipe: Recipe) -> Measurement:
        count, figures = parameter_count(model.module), unit_counts(model, recipe)
        figures |= self.agreement(self._dense_judged.outputs, judged.outputs)
        if (correct := judged.correct) is not None:
            figures |= {"accuracy": float(correct.mean()), "rate": rate(int(correct.sum()), len(correct))}
            figures["per_example"] = Correct(correct=pack(correct))
        elif judged.measure:
            figures[judged.measure] = judged.value(np.ones(self.test_size, int))
        return Measurement(
            parameters=count,
            bytes=self.bytes_of(model),
            flops=self.flops(model),
            latency_ms=None,
            latency_of="",
            **figures,
        )

    def compare(self, dense: Measurement, pruned: Model, recipe: Recipe) -> Outcome:
        self.workspace.progress.stage("Testing")
        _, after = self.both_judged(pruned)
        measured = self._measure(pruned, after, recipe)
        batches = [self.timed_batches(each) for each in (self.model, pruned)]
        passes = [
            (model.module, partial(_run_batches, model, own))
            for model, own in zip((self.model, pruned), batches, strict=True)
        ]
        timed = {"latency_of": f"{sum(map(example_count, batches[0]))} {self.noun}"}
        # torch only imitates int8, so its runtime alone can time that.
        timings = [None, None] if recipe.quantising else time_in_turns(passes, self.workspace.device)
        dense, measured = (
            side.model_copy(update=timed | latency_figures(timing))
            for side, timing in zip((dense, measured), timings, strict=True)
        )
        if key := "accuracy" if after.correct is not None else after.measure:
            name = MEASURES[key]
            summary = f"Its {name} is {getattr(measured, key):.3f}, and the original's is {getattr(dense, key):.3f}."
        else:
            summary = f"Agreement with the dense model ({measured.agreement_of}): {measured.agreement:.3f}."
        score = self.score(pruned)
        return Outcome(
            dense,
            measured,
            summary,
            drop=score.drop,
            test_size=self.test_size,
            per_example=measured.per_example,
            warnings=score.warnings,
            measure=score.measure,
            collapsed=score.collapsed,
        )

    def score(self, pruned: Model, max_drop: float | None = None) -> Score:
        """Return what a model lost: on the labels if they can show a loss of `max_drop`, and else by agreement."""
        before, after = self.both_judged(pruned)
        score, classes, warnings = self._score_on_labels(before, after), self.recalls(before, after), []
        if score and not labels_can_show_loss(_skill(score, before, classes), max_drop):
            warnings = [judged_by_agreement(score.measure, score.dense, WRONG_LABELS)]
            score = None
        if score is None:
            score = agreement_score(*self.agreements(before.outputs, after.outputs), self.agreement_clusters())
            classes = self.recalls_of_predictions(before, after)
        return replace(
            score, collapsed=collapsed_classes(classes), untested=untested_classes(classes), warnings=warnings
        )

    def _score_on_labels(self, before: Judged, after: Judged) -> Score | None:
        if before.correct is not None and after.correct is not None:
            return paired_score("accuracy", before.correct, after.correct)
        if not after.measure or self.test_size < 2:
            return None
        sign = -1 if after.measure in ERROR_RATES else 1
        effect = resampled_effect(lambda counts: sign * (before.value(counts) - after.value(counts)), self.test_size)
        if not np.isfinite(effect.error):
            return None
        drop, once = as_difference(statistic_interval(effect, self.test_size), effect), np.ones(self.test_size, int)
        return Score(MEASURES[after.measure], before.value(once), after.value(once), drop, effect.error, self.test_size)

    @property
    def class_names(self) -> list[str]:
        """The classes that the model can name."""
        return list(getattr(self.model, "labels", None) or []) if self.model.output == "classes" else []

    def recalls(self, before: Judged, after: Judged) -> list[ClassDrop]:
        """Return each class's recall on the labelled examples, also for the classes that have none."""
        golds = self.classes_held_out()
        if before.correct is None or after.correct is None or not golds:
            return []
        names = sorted(set(golds))
        members = np.equal.outer(np.array(golds), np.array(names))
        found = class_recalls(names, members, before.correct[:, None], after.correct[:, None])
        # The data may call a class otherwise than the model does, so a right answer also shows that it has examples.
        chosen = self.predictions(before)
        has_examples = np.zeros(len(self.class_names)) if chosen is None else chosen[before.correct].any(0)
        absent = [
            name for name, has in zip(self.class_names, has_examples, strict=True) if not has and name not in names
        ]
        return found + [ClassDrop(name=name, count=0, dense=0, pruned=0) for name in absent]

    def predictions(self, judged: Judged) -> np.ndarray | None:
        """Return a boolean table of the classes that a model gave each example, if it gives classes."""
        if not self.class_names:
            return None
        return judged.outputs.argmax(-1).numpy()[:, None] == np.arange(len(self.class_names))

    def recalls_of_predictions(self, before: Judged, after: Judged) -> list[ClassDrop]:
        """Return each class's recall where the original's predictions stand in for labels."""
        dense, pruned = self.predictions(before), self.predictions(after)
        return [] if dense is None or pruned is None else class_recalls(self.class_names, dense, dense, pruned)


def _skill(score: Score, original: Judged, classes: Sequence[ClassDrop]) -> float:
    """Return how far the original scores above a model that guesses."""
    if original.correct is not None:
        # The mean recall, since on unbalanced data a model that always names the commonest class has a high accuracy.
        recalls = [each.dense for each in classes if each.count] or [score.dense]
        return float(np.mean(recalls)) - 1 / max(2, len(recalls))
    if original.measure in ERROR_RATES:
        return 1 - score.dense
    return score.dense - UNRELATED_CHRF if original.measure == "chrf" else score.dense


def _run_batches(model: Model, batches: Sequence[Input]) -> None:
    for batch in batches:
        model.logits(batch)
