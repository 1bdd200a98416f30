"""Text classifiers, scored by accuracy, and sentence embedders, scored by Spearman's ρ on pairs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.text.examples import Example
from prunelab.errors import InputError
from prunelab.evaluate.scores import class_recalls
from prunelab.models.inputs import Input
from prunelab.models.kinds.class_mapping import match_classes, multi_hot
from prunelab.models.kinds.encoders import Embedder, TextClassifier
from prunelab.models.kinds.towers import Towers
from prunelab.results.harm import ClassDrop
from prunelab.specs.tasks import TASK_RULES, Gold
from prunelab.tasks.compared import TIMED_EXAMPLES, Judged, Shown
from prunelab.tasks.image_evaluator import judge
from prunelab.tasks.towers import COUNTED_TEXTS, TowersTask, in_batches


def _spearman(said: Tensor, examples: Sequence[Example], counts: np.ndarray) -> float:
    golds = np.array([float(each.gold or 0) for each in examples])
    return float(np.nan_to_num(spearmanr(said.numpy().repeat(counts), golds.repeat(counts)).statistic))


def _thresholded(logits: Tensor) -> np.ndarray:
    """Return the labels whose sigmoid is above one half."""
    return (logits > 0).numpy()


def _micro_f1(predicted: np.ndarray, true: np.ndarray, counts: np.ndarray) -> float:
    return float(2 * counts @ (predicted & true).sum(1) / max(1, counts @ (predicted.sum(1) + true.sum(1))))


class TextTask(TowersTask):
    noun = "texts"

    @property
    def gold(self) -> Gold:
        return self.rules.gold

    def read_data(self) -> None:
        data = self.texts_in(self.data_name, self.gold, "data")
        roles = self.divided(data.train, data.test)
        self.held_out, self.development, self.spare = roles.held_out, roles.development, roles.spare
        rows = self.encoded(self.model, self.as_read(self.held_out))
        if full := sum(len(each["input_ids"]) >= self.model.position_limit for each in rows):
            self.workspace.progress.note(
                f"{full:,} held-out texts are cut at the model's limit of {self.model.position_limit:,} tokens."
            )

    def as_read(self, examples: Sequence[Example]) -> list[Example]:
        """One for each of the model's inputs."""
        return list(examples)

    @staticmethod
    def encoded(model: Towers, examples: Sequence[Example]) -> list[dict[str, Tensor]]:
        seconds = [each.second or "" for each in examples] if any(each.second for each in examples) else None
        return model.encoded([each.text for each in examples], seconds)

    def free(self, name: str | None) -> list[Example]:
        spare = self.as_read(self.other_texts(name, self.gold) if name else self.spare)
        free = self.unseen(spare, self.as_read([*self.held_out, *self.development]), lambda each: each.content)
        return free or self.as_read(self.held_out)[:1]  # for a step that reads no data

    def read_calibration(self, name: str | None, count: int) -> tuple[list[dict[str, Tensor]], Tensor | None]:
        return self.encoded(self.model, self.free(name)[:count]), None

    def all_text(self, name: str | None) -> Calibration:
        if (name, 0) not in self._calibrations:
            self._calibrations[name, 0] = Calibration(self.encoded(self.model, self.free(name)[:COUNTED_TEXTS]))
        return self._calibrations[name, 0]

    @property
    def test_size(self) -> int:
        return len(self.held_out)

    @property
    def is_labelled(self) -> bool:
        return self.held_out[0].gold is not None

    def hold_out_development(self) -> None:
        self.held_out = self.development

    def held_out_inputs(self, count: int) -> Calibration:
        return Calibration(self.encoded(self.model, self.as_read(self.held_out)[:count]), self.batch_size)

    def shown(self, place: int) -> Shown:
        example = self.held_out[place]
        return Shown(" | ".join(filter(None, (example.text, example.second))), example.gold)

    def timed_batches(self, model: Towers) -> list[Input]:
        return in_batches(self.encoded(model, self.as_read(self.held_out)[:TIMED_EXAMPLES]), self.batch_size)

    def held_out_outputs(self, model: Towers) -> Tensor:
        return self.outputs(model.logits, self.encoded(model, self.as_read(self.held_out)))


class ClassifierTask(TextTask):
    rules, model_class = TASK_RULES["classifier"], TextClassifier

    @property
    def gold(self) -> Gold:
        return "score" if len(self.model.labels) == 1 and not self._is_multi_label else "label"

    def read_data(self) -> None:
        super().read_data()
        labels, self.classes = self.model.labels, dict[str | None, int]()
        if getattr(self.model.module.config, "pad_token_id", None) is None:  # a decoder then takes one text at a time
            self.batch_size = 1
        if self.is_labelled and self.model.output == "classes":
            names = sorted(
                {each.gold for each in (*self.held_out, *self.development, *self.spare) if each.gold is not None}
            )
            try:
                outputs, guesses = match_classes(labels, names, self.spec.model)
            except InputError:
                raise InputError(
                    f"The labels in {self.data_name} ({', '.join(names[:8])}) are not the model's "
                    f"({', '.join(labels[:8])}). Write the model's names, or their numbers from 0."
                ) from None
            examples = [*self.development, *self.spare, *self.held_out]
            outputs, guesses = self.checked_classes(names, (outputs, guesses), examples)
            self.classes = dict(zip(names, outputs, strict=True))
            for note in guesses:
                self.workspace.progress.note(note)
        elif self.is_labelled and self._is_multi_label:
            # All at once, so that numbers count from 0 or from 1 alike in every split.
            label_sets = list({each.labels for each in (*self.held_out, *self.development, *self.spare)})
            self._label_rows = dict(zip(label_sets, multi_hot(labels, label_sets, self.data_name), strict=True))

    @property
    def _is_multi_label(self) -> bool:
        return bool(self.model.module.config.problem_type == "multi_label_classification")

    @property
    def _true_labels(self) -> np.ndarray:
        """A boolean table of a multi-label model's held-out examples and labels."""
        return np.stack([self._label_rows[each.labels] for each in self.held_out])

    @property
    def class_names(self) -> list[str]:
        return self.model.labels if self._is_multi_label else super().class_names

    def predictions(self, judged: Judged) -> np.ndarray | None:
        return _thresholded(judged.outputs) if self._is_multi_label else super().predictions(judged)

    def recalls(self, before: Judged, after: Judged) -> list[ClassDrop]:
        if before.measure != "f1":
            return super().recalls(before, after)
        dense, pruned = _thresholded(before.outputs), _thresholded(after.outputs)
        return class_recalls(self.class_names, self._true_labels, dense, pruned)

    def agreements(self, dense: Tensor, pruned: Tensor) -> tuple[str, np.ndarray]:
        if not self._is_multi_label:
            return super().agreements(dense, pruned)
        # The cosine of the logits stays near 1 even when every label has fallen below its threshold.
        return "same labels", (_thresholded(dense) == _thresholded(pruned)).all(1).astype(float)

    def read_calibration(self, name: str | None, count: int) -> tuple[list[dict[str, Tensor]], Tensor | None]:
        examples = self.free(name)[:count]
        return self.encoded(self.model, examples), self._labels(examples)

    def classes_held_out(self) -> list[str]:
        labels = self._labels(self.held_out)
        return [] if labels is None else [self.model.labels[each] for each in labels.tolist()]

    def _labels(self, examples: Sequence[Example]) -> Tensor | None:
        if all(each.gold in self.classes for each in examples):
            return torch.tensor([self.classes[each.gold] for each in examples])
        return None

    def judge(self, model: Towers) -> Judged:
        outputs = self.held_out_outputs(model)
        if (labels := self._labels(self.held_out)) is not None:
            return Judged(outputs, judge(outputs, labels).correct)
        if self.is_labelled and self._is_multi_label:
            return Judged(outputs, None, "f1", partial(_micro_f1, _thresholded(outputs), self._true_labels))
        if self.is_labelled and outputs.shape[1] == 1:
            return Judged(outputs, None, "spearman", partial(_spearman, outputs[:, 0], self.held_out))
        return Judged(outputs)


class EmbedderTask(TextTask):
    rules, model_class = TASK_RULES["embedder"], Embedder

    def read_data(self) -> None:
        super().read_data()
        if self.model.pooling is None:
            self.workspace.progress.note(
                "The model has no modules.json to say how it pools, so a text's embedding is the mean of its tokens."
            )
        if self.is_labelled and not self._is_scored:
            self.workspace.progress.note(
                "The data does not score pairs of texts, so only agreement with the original model is measured."
            )

    @property
    def _is_scored(self) -> bool:
        return self.is_labelled and all(each.second is not None for each in self.held_out)

    def as_read(self, examples: Sequence[Example]) -> list[Example]:
        return [Example(text) for each in examples for text in (each.text, each.second) if text is not None]

    def agreement_clusters(self) -> list[object]:
        return [each.content for each in self.as_read(self.held_out)]

    def shown(self, place: int) -> Shown:
        return Shown(self.as_read(self.held_out)[place].text)

    def judge(self, model: Towers) -> Judged:
        outputs = self.held_out_outputs(model)
        if not self._is_scored:
            return Judged(outputs)
        similarities = self.model.similarities(outputs[::2], outputs[1::2])
        return Judged(outputs, None, "spearman", partial(_spearman, similarities, self.held_out))
