"""Text classifiers, scored by accuracy, and sentence embedders, scored by Spearman's ρ on pairs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.tables.class_labels import HeadLabels
from prunelab.data.text.examples import Example
from prunelab.errors import InputError
from prunelab.evaluate.metrics import class_recalls
from prunelab.models.inputs import Input
from prunelab.models.kinds.class_mapping import CHECKED_EXAMPLES, checked_pairing, match_classes, multi_hot
from prunelab.models.kinds.encoders import Embedder, TextClassifier
from prunelab.models.kinds.multi_input import MultiInputModel
from prunelab.results.prune import ClassDrop
from prunelab.specs.tasks import TASK_RULES
from prunelab.tasks.compared import RANKING_EXAMPLES, TIMED_EXAMPLES, ExampleView, Metric, ModelResults
from prunelab.tasks.image_evaluator import score_logits
from prunelab.tasks.multi_input import Features, MultiInputTask

COUNTED_TEXTS = 100_000  # A vocabulary is chosen on at most this many.


def _spearman(predicted: Tensor, examples: Sequence[Example], counts: np.ndarray) -> float:
    golds = np.array([float(example.gold or 0) for example in examples])
    return float(np.nan_to_num(spearmanr(predicted.numpy().repeat(counts), golds.repeat(counts)).statistic))


def _thresholded(logits: Tensor) -> np.ndarray:
    """Return the labels whose sigmoid is above one half."""
    return (logits > 0).numpy()


def _micro_f1(predicted: np.ndarray, true: np.ndarray, counts: np.ndarray) -> float:
    hits = counts @ (predicted & true).sum(1)
    total = counts @ (predicted.sum(1) + true.sum(1))
    return float(2 * hits / max(1, total))


def encoded(model: MultiInputModel, examples: Sequence[Example]) -> list[Features]:
    has_pairs = any(example.second for example in examples)
    seconds = [example.second or "" for example in examples] if has_pairs else None
    return model.encoded([example.text for example in examples], seconds)


class TextTask(MultiInputTask):
    noun = "texts"
    test_split: list[Example]

    def read_data(self) -> None:
        data = self.read_texts(self.inputs.data, "data")
        limit = self.model.position_limit
        self.spare = self.split_examples(data.train, data.test)
        if truncated := sum(len(row["input_ids"]) >= limit for row in self._test_features(self.model)):
            self.note(f"{truncated:,} held-out texts are cut at the model's limit of {limit:,} tokens.")

    @property
    def is_labelled(self) -> bool:
        return self.test_split[0].gold is not None

    def as_read(self, examples: Sequence[Example]) -> list[Example]:
        """Return one example for each input that the model gets."""
        return list(examples)

    def _test_features(self, model: MultiInputModel, count: int | None = None) -> list[Features]:
        return encoded(model, self.as_read(self.test_split)[:count])

    def calibration_examples(self, name: str | None) -> list[Example]:
        spare = self.as_read(self.calibration_texts(name) if name else self.spare)
        tested = self.as_read([*self.test_split, *self.development_split])
        # None may be left if no step reads data, but such a step still takes one example.
        return self.unseen(spare, tested) or tested[:1]

    def read_calibration(self, name: str | None, count: int) -> tuple[list[Features], Tensor | None]:
        examples = self.calibration_examples(name)[:count]
        return encoded(self.model, examples), self.labels_of(examples)

    def labels_of(self, examples: Sequence[Example]) -> Tensor | None:
        """Return the head's output for each example's class, if they all have one."""
        return None

    def all_text(self, name: str | None) -> Calibration:
        return Calibration(encoded(self.model, self.calibration_examples(name)[:COUNTED_TEXTS]))

    def test_inputs(self) -> Calibration:
        return Calibration(self._test_features(self.model, RANKING_EXAMPLES), self.batch.size)

    def view(self, index: int) -> ExampleView:
        example = self.test_split[index]
        return ExampleView(" | ".join(filter(None, (example.text, example.second))), example.gold)

    def timed_batches(self, model: MultiInputModel) -> list[Input]:
        return Calibration(self._test_features(model, TIMED_EXAMPLES)).input_batches(self.batch.size)


class ClassifierTask(TextTask):
    rules = TASK_RULES["classifier"]
    open = TextClassifier.load

    def read_data(self) -> None:
        config = self.model.module.config
        self._is_multi_label = config.problem_type == "multi_label_classification"
        if len(self.model.labels) > 1:
            self.head = HeadLabels(self.model.labels, self._is_multi_label)
        elif not self._is_multi_label:
            self.gold = "score"
        super().read_data()
        if getattr(config, "pad_token_id", None) is None:  # A decoder then takes one text at a time.
            self.batch.size = 1
        self._head_outputs: dict[str | None, int] = {}
        examples = [*self.development_split, *self.spare, *self.test_split]
        if self.is_labelled and self.model.output == "classes":
            self._match_classes([example for example in examples if example.gold is not None])
        elif self.is_labelled and self._is_multi_label:
            # All are read at once, so that numbers count from 0 or from 1 alike in every split.
            label_sets = list({example.labels for example in examples})
            rows = multi_hot(self.model.labels, label_sets, self.inputs.data)
            self._label_rows = dict(zip(label_sets, rows, strict=True))

    def _match_classes(self, examples: Sequence[Example]) -> None:
        """Find the head's output for each class of the data, and test any guess against the original's predictions."""
        labels = self.model.labels
        names = sorted({str(example.gold) for example in examples})
        try:
            outputs, notes = match_classes(labels, names, self.inputs.model)
        except InputError:
            raise InputError(
                f"The labels in {self.inputs.data} ({', '.join(names[:8])}) are not the model's "
                f"({', '.join(labels[:8])}). Write the model's names, or their numbers from 0."
            ) from None
        if notes:
            sample = examples[:CHECKED_EXAMPLES]
            predicted = self.outputs(self.model.logits, encoded(self.model, sample)).argmax(1).numpy()
            truth = np.array([names.index(str(example.gold)) for example in sample])
            outputs, notes = checked_pairing(labels, names, (outputs, notes), truth, predicted)
        self._head_outputs = dict(zip(names, outputs, strict=True))
        for note in notes:
            self.note(note)

    def labels_of(self, examples: Sequence[Example]) -> Tensor | None:
        if all(example.gold in self._head_outputs for example in examples):
            return torch.tensor([self._head_outputs[example.gold] for example in examples])
        return None

    def true_classes(self) -> list[str]:
        labels = self.labels_of(self.test_split)
        return [] if labels is None else [self.model.labels[label] for label in labels.tolist()]

    @property
    def _true_labels(self) -> np.ndarray:
        """A boolean table of a multi-label model's held-out examples and labels."""
        return np.stack([self._label_rows[example.labels] for example in self.test_split])

    @property
    def class_names(self) -> list[str]:
        return self.model.labels if self._is_multi_label else super().class_names

    def predicted_classes(self, results: ModelResults) -> np.ndarray | None:
        return _thresholded(results.outputs) if self._is_multi_label else super().predicted_classes(results)

    def recalls(self, before: ModelResults, after: ModelResults) -> list[ClassDrop]:
        if not (self._is_multi_label and before.metric):
            return super().recalls(before, after)
        old, new = _thresholded(before.outputs), _thresholded(after.outputs)
        return class_recalls(self.class_names, self._true_labels, old, new)

    def agreements(self, original: Tensor, pruned: Tensor) -> tuple[str, np.ndarray]:
        if not self._is_multi_label:
            return super().agreements(original, pruned)
        # The cosine of the logits stays near 1 even when every label has fallen below its threshold.
        return "same labels", (_thresholded(original) == _thresholded(pruned)).all(1).astype(float)

    def evaluate(self, model: MultiInputModel) -> ModelResults:
        outputs = self.outputs(model.logits, self._test_features(model))
        metric = None
        if (labels := self.labels_of(self.test_split)) is not None:
            return ModelResults(outputs, score_logits(outputs, labels).correct)
        if self.is_labelled and self._is_multi_label:
            metric = Metric("f1", partial(_micro_f1, _thresholded(outputs), self._true_labels))
        elif self.is_labelled and outputs.shape[1] == 1:
            metric = Metric("spearman", partial(_spearman, outputs[:, 0], self.test_split))
        return ModelResults(outputs, metric=metric)


class EmbedderTask(TextTask):
    rules = TASK_RULES["embedder"]
    open = Embedder.load

    def read_data(self) -> None:
        super().read_data()
        if self.model.pooling is None:
            self.note(
                "The model has no modules.json to say how it pools, so a text's embedding is the mean of its tokens."
            )
        if self.is_labelled and not self._has_scored_pairs:
            self.note("The data does not score pairs of texts, so only agreement with the original model is measured.")

    @property
    def _has_scored_pairs(self) -> bool:
        return self.is_labelled and all(example.second is not None for example in self.test_split)

    def as_read(self, examples: Sequence[Example]) -> list[Example]:
        return [Example(text) for example in examples for text in (example.text, example.second) if text is not None]

    def agreement_clusters(self) -> list[object]:
        return [example.content for example in self.as_read(self.test_split)]

    def view(self, index: int) -> ExampleView:
        return ExampleView(self.as_read(self.test_split)[index].text)

    def evaluate(self, model: MultiInputModel) -> ModelResults:
        outputs = self.outputs(model.logits, self._test_features(model))
        if not self._has_scored_pairs:
            return ModelResults(outputs)
        similarities = self.model.similarities(outputs[::2], outputs[1::2])
        return ModelResults(outputs, metric=Metric("spearman", partial(_spearman, similarities, self.test_split)))
