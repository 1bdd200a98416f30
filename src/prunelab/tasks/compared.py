"""Tasks whose model fits its device whole, and is tested beside the original on held-out examples."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from prunelab.calibration.batches import Calibration
from prunelab.errors import RunError
from prunelab.evaluate import metrics
from prunelab.evaluate.kl import output_distance
from prunelab.evaluate.metrics import Score
from prunelab.evaluate.sets import Assessment, EvaluationSet
from prunelab.evaluate.worst_examples import clipped, thumbnail, worst_examples
from prunelab.files import Json
from prunelab.hardware.devices import AdaptiveBatch, dtype_name, pick_dtype
from prunelab.hardware.timing import time_in_turns
from prunelab.models.base import Model
from prunelab.models.inputs import Input, example_count
from prunelab.models.source import Source
from prunelab.results.base import pack
from prunelab.results.prune import ERROR_RATES, MEASURES, ClassDrop, Harm, HarmedExample, Measurement, PackedCorrect
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.recipes import Recipe
from prunelab.stats import rate, resampled_effect, statistic_interval
from prunelab.structure.flops import flops
from prunelab.structure.layers import parameter_count
from prunelab.tasks.base import MEMORY_REMEDY, Task, Workspace, latency_figures, unit_counts
from prunelab.tasks.image_evaluator import NOT_FINITE

TIMED_EXAMPLES = 32
RANKING_EXAMPLES = 320  # A search compares its candidates' outputs on this many.
MIN_CLASS_SIZE = 3  # With fewer examples, a collapse can pass for chance.
WRONG_LABELS = "Check that the labels are right, and that they are this model's."


@dataclass(frozen=True)
class Metric:
    """A measure of one model against the labels, other than accuracy."""

    key: str  # in `MEASURES`, and in the result
    value: Callable[[np.ndarray], float]  # It takes how often each example counts, so that it can be bootstrapped.
    chance: float = 0.0  # the value of a model that guesses

    @property
    def sign(self) -> int:
        return -1 if self.key in ERROR_RATES else 1


@dataclass(frozen=True)
class ModelResults:
    """What one model gives on the test split, and how that scores where there are labels."""

    outputs: Any  # a row for each example, as `Model.output` says; or the texts that it generated
    correct: np.ndarray | None = None  # where the measure is accuracy
    metric: Metric | None = None


@dataclass(frozen=True)
class ExampleView:
    """A held-out example, as a report shows it."""

    name: str
    gold: str | None = None
    image: Image | None = None


class ComparedTask(Task, EvaluationSet):
    """The task is its own held-out set. Its development set is a copy whose test split is the development split."""

    usual_batch: ClassVar[dict[str, int]] = {"cpu": 32, "gpu": 128}
    development_split: Any
    max_drop: float | None = None  # A budget search sets it.

    def __init__(self, workspace: Workspace, inputs: TaskInputs, source: Source | None) -> None:
        # An export keeps the precision that the weights came with, so a GPU's usual half precision would not do.
        dtype = "float32" if inputs.dtype == "auto" and inputs.is_exported else inputs.dtype
        super().__init__(workspace, inputs, source, pick_dtype(dtype, workspace.device))
        self.batch = AdaptiveBatch(inputs.batch_size or self.usual_batch[self.hardware], self.note, MEMORY_REMEDY)
        self.progress.stage("Loading the model")
        key = (self.fingerprint, self.dtype, self.device, self.rules.name)
        self.model: Any = workspace.cache.get("model", key, self._load)
        self.model.source = source  # The cached model may have come from a copy of these files.
        workspace.record(dtype=dtype_name(self.dtype))
        self.progress.stage(f"Reading the {self.noun}")
        self.read_data()

    def _load(self) -> Model:
        model: Any = self.open(self.source) if self.source else self.workspace.cache.given.copy()
        return model.ready(self.device, self.dtype)

    @abstractmethod
    def read_data(self) -> None:
        """Read --data, and set the test and development splits."""

    @abstractmethod
    def evaluate(self, model: Any) -> ModelResults: ...

    @abstractmethod
    def view(self, index: int) -> ExampleView: ...

    def true_classes(self) -> list[str]:
        """Return the class of each example of the test split, if they have classes."""
        return []

    def original(self) -> Any:
        return self.model

    def editable_copy(self) -> Any:
        return self.model.copy()

    def evaluation_sets(self, max_drop: float | None) -> tuple[EvaluationSet, EvaluationSet]:
        self.max_drop = max_drop
        development = copy.copy(self)
        development.test_split = self.development_split
        for name in vars(self):  # It must keep nothing that came from the held-out split.
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(development, name)
        return development, self

    @torch.no_grad()
    def outputs(self, forward: Callable[[Input], Tensor], examples: Tensor | Sequence[dict[str, Tensor]]) -> Tensor:
        """Return the output for each example, on the host."""
        data = Calibration(examples)

        def attempt(size: int) -> Tensor:
            rows = torch.cat([run(batch) for batch in data.input_batches(size)])
            return rows[torch.tensor([index for batch in data.batch_indices(size) for index in batch]).argsort()]

        def run(batch: Input) -> Tensor:
            self.progress.check_stop()
            return forward(batch).float().cpu()

        outputs = self.batch.run(attempt)
        if not outputs.isfinite().all():
            raise RunError(NOT_FINITE)
        return outputs

    @cached_property
    def _original_results(self) -> ModelResults:
        return self.evaluate(self.model)

    def flops(self, model: Model) -> int:
        batches = self.timed_batches(model)
        return flops(model.module, partial(_run_batches, model, batches)) // sum(map(example_count, batches))

    def agreements(self, original: Any, pruned: Any) -> tuple[str, np.ndarray]:
        """Return how two models' outputs are compared, and their agreement on each example."""
        if self.model.output == "classes":
            return "same class", (original.argmax(-1) == pruned.argmax(-1)).float().numpy()
        if original.shape[1] == 1:
            # The mean of these values is Pearson's r.
            before, after = (functional.normalize(side[:, 0] - side.mean(), dim=0) for side in (original, pruned))
            constant = 2 - before.square().sum() - after.square().sum()  # It is 0 unless a model's scores never vary.
            gaps = (before - after).square() + constant / len(original)
            return "correlation", (1 - len(original) * gaps / 2).numpy()
        return "cosine", functional.cosine_similarity(original, pruned, dim=-1).numpy()

    def agreement_clusters(self) -> list[object] | None:
        """Return a key for each value of `agreements`, if some of them repeat one input."""
        return None

    def measure_original(self, recipe: Recipe) -> Measurement:
        self.progress.stage("Testing the original model")
        return self._measure(self.model, self._original_results, recipe)

    def _measure(self, model: Model, results: ModelResults, recipe: Recipe) -> Measurement:
        reference = self._original_results.outputs
        name, agreements = self.agreements(reference, results.outputs)
        figures = unit_counts(model, recipe)
        figures |= {"agreement": float(agreements.mean()), "agreement_of": name}
        if name == "same class":
            figures["kl"] = max(0.0, float(output_distance("classes", reference, results.outputs).mean()))
        if (correct := results.correct) is not None:
            figures["accuracy"] = float(correct.mean())
            figures["rate"] = rate(int(correct.sum()), len(correct))
            figures["per_example"] = PackedCorrect(correct=pack(correct))
        elif results.metric:
            figures[results.metric.key] = results.metric.value(np.ones(self.test_size, int))
        figures |= {"bytes": self.bytes_of(model), "flops": self.flops(model)}
        return Measurement(parameters=parameter_count(model.module), latency_ms=None, latency_of="", **figures)

    def compare(self, original: Measurement, pruned: Model, recipe: Recipe) -> Assessment:
        self.progress.stage("Testing")
        before, after = self._original_results, self.evaluate(pruned)
        measured = self._measure(pruned, after, recipe)
        latencies = self._latencies(pruned, recipe)
        if after.correct is not None or after.metric:
            key = after.metric.key if after.metric else "accuracy"
            old, new = getattr(original, key), getattr(measured, key)
            summary = f"Its {MEASURES[key]} is {new:.3f}, and the original's is {old:.3f}."
        else:
            summary = f"Agreement with the original model ({measured.agreement_of}): {measured.agreement:.3f}."
        score = self.score_results(after)
        return Assessment(
            dense=original.model_copy(update=latencies[0]),
            pruned=measured.model_copy(update=latencies[1]),
            score=score,
            harm=self._worst_examples(before, after),
            test_size=self.test_size,
            summary=summary,
            warnings=score.warnings,
        )

    def _latencies(self, pruned: Model, recipe: Recipe) -> list[Json]:
        """Return the latency figures of the original and of the pruned model, which are timed in turns."""
        timed = [(model, self.timed_batches(model)) for model in (self.model, pruned)]
        passes = [(model.module, partial(_run_batches, model, batches)) for model, batches in timed]
        # torch only imitates quantised layers, so their runtime alone can time them.
        timings = [None, None] if recipe.quantising else time_in_turns(passes, self.device)
        count = sum(map(example_count, timed[0][1]))
        return [{"latency_of": f"{count} {self.noun}"} | latency_figures(timing) for timing in timings]

    def score(self, model: Model) -> Score:
        return self.score_results(self.evaluate(model))

    def score_results(self, after: ModelResults) -> Score:
        """Return what a model lost: on the labels if they can show a loss of `max_drop`, and else by agreement."""
        before = self._original_results
        warnings = []
        score = self._score_on_labels(before, after)
        classes = self.recalls(before, after)
        if score and not metrics.labels_can_show_loss(_skill(score, before, classes), self.max_drop):
            warnings = [metrics.agreement_warning(score.measure, score.dense, WRONG_LABELS)]
            score = None
        if score is None:
            score = metrics.agreement_score(*self.agreements(before.outputs, after.outputs), self.agreement_clusters())
            classes = self._recalls_of_predictions(before, after)
        untested = [recall.name for recall in classes if recall.count < MIN_CLASS_SIZE]
        return replace(score, collapsed=metrics.collapsed_classes(classes), untested=untested, warnings=warnings)

    def _score_on_labels(self, before: ModelResults, after: ModelResults) -> Score | None:
        if before.correct is not None and after.correct is not None:
            return metrics.paired_score("accuracy", before.correct, after.correct)
        old, new, size = before.metric, after.metric, self.test_size
        if not old or not new or size < 2:
            return None
        effect = resampled_effect(lambda counts: old.sign * (old.value(counts) - new.value(counts)), size)
        if not np.isfinite(effect.error):
            return None
        drop = metrics.as_difference(statistic_interval(effect, size), effect)
        once = np.ones(size, int)
        return Score(MEASURES[old.key], old.value(once), new.value(once), drop, effect.error, size)

    @property
    def class_names(self) -> list[str]:
        """The classes that the model can name."""
        return list(getattr(self.model, "labels", None) or []) if self.model.output == "classes" else []

    def predicted_classes(self, results: ModelResults) -> np.ndarray | None:
        """Return a boolean table of the classes that a model gave each example, if it gives classes."""
        if not self.class_names:
            return None
        return results.outputs.argmax(-1).numpy()[:, None] == np.arange(len(self.class_names))

    def recalls(self, before: ModelResults, after: ModelResults) -> list[ClassDrop]:
        """Return each class's recall on the labelled examples, also for the classes that have none."""
        golds = self.true_classes()
        if before.correct is None or after.correct is None or not golds:
            return []
        names = sorted(set(golds))
        members = np.equal.outer(np.array(golds), np.array(names))
        recalls = metrics.class_recalls(names, members, before.correct[:, None], after.correct[:, None])
        # The data may call a class otherwise than the model does, so a right answer also shows that it has examples.
        if (predicted := self.predicted_classes(before)) is not None:
            for name, has_examples in zip(self.class_names, predicted[before.correct].any(0), strict=True):
                if not has_examples and name not in names:
                    recalls.append(ClassDrop(name=name, count=0, dense=0, pruned=0))
        return recalls

    def _recalls_of_predictions(self, before: ModelResults, after: ModelResults) -> list[ClassDrop]:
        """Return each class's recall where the original's predictions stand in for labels."""
        old, new = self.predicted_classes(before), self.predicted_classes(after)
        return [] if old is None or new is None else metrics.class_recalls(self.class_names, old, old, new)

    def _worst_examples(self, before: ModelResults, after: ModelResults) -> Harm:
        measure, agreements = self.agreements(before.outputs, after.outputs)
        harm = 1 - agreements
        if self.model.output == "classes":  # The surer the original was, the worse it is to differ.
            harm = harm * before.outputs.softmax(-1).amax(-1).numpy()
        if before.correct is not None and after.correct is not None:
            harm = harm * (before.correct & ~after.correct)

        def describe(index: int) -> HarmedExample:
            if measure == "cosine":  # An embedding cannot be shown, and CLIP's outputs are not even in rows.
                old, new = "cosine 1.000", f"cosine {agreements[index]:.3f}"
            else:
                old, new = self._answer(before, index), self._answer(after, index)
            view = self.view(index)
            image = thumbnail(view.image) if view.image else None
            return HarmedExample(example=clipped(view.name), gold=view.gold, dense=old, pruned=new, thumbnail=image)

        classes = self.recalls(before, after) or self._recalls_of_predictions(before, after)
        return worst_examples(self.noun, harm, describe, classes)

    def _answer(self, results: ModelResults, index: int) -> str:
        output = results.outputs[index]
        if isinstance(output, str):
            return clipped(output)
        if (predicted := self.predicted_classes(results)) is not None:
            return ", ".join(self.class_names[label] for label in np.flatnonzero(predicted[index])) or "no label"
        if self.model.output == "classes":
            return f"class {int(output.argmax())}"
        return f"{float(output):.3g}"


def _skill(score: Score, original: ModelResults, classes: Sequence[ClassDrop]) -> float:
    """Return how far the original scores above a model that guesses."""
    if original.metric:
        return original.metric.sign * (score.dense - original.metric.chance)
    # The mean recall, since on unbalanced data a model that always names the commonest class has a high accuracy.
    recalls = [recall.dense for recall in classes if recall.count] or [score.dense]
    return float(np.mean(recalls)) - 1 / max(2, len(recalls))


def _run_batches(model: Model, batches: Sequence[Input]) -> None:
    for batch in batches:
        model.logits(batch)
