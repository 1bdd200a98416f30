"""How far a model's outputs lie from the original's. That is far less noisy than accuracy, so searches rank by it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration, decoder_tokens
from prunelab.calibration.block_loop import outputs_of
from prunelab.evaluate.kl import output_distance
from prunelab.evaluate.teacher import STAGE, TeacherExample, retokenised_example, teacher_examples, weighted_kl
from prunelab.models.base import Model
from prunelab.models.inputs import map_tensors
from prunelab.progress import Progress

TEMPERATURE = 2.0  # It keeps a few examples near a class boundary from dominating the mean.


class ReplyAgreement(NamedTuple):
    """A model that is teacher-forced along the original's replies, with a value for each reply."""

    kl_sums: np.ndarray
    same_counts: np.ndarray  # The model would have written this many of the reply's tokens too.
    lengths: np.ndarray

    @property
    def kl(self) -> float:
        return float(self.kl_sums.sum() / max(1, self.lengths.sum()))

    @property
    def same_top(self) -> float:
        return float(self.same_counts.sum() / max(1, self.lengths.sum()))


@dataclass
class ReferenceOutputs:
    """The original's outputs on some examples, which are computed when they are first needed."""

    original: Callable[[], Model]
    examples: Calibration
    device: torch.device
    progress: Progress
    stage: str = STAGE

    def distances(self, model: Model) -> np.ndarray:
        """Return each example's KL divergence from the original, or for embeddings its relative squared error."""
        if model.output == "tokens":
            replies = self.teacher_force(model)
            return replies.kl_sums / max(1, replies.lengths.mean())
        temperature = TEMPERATURE if model.output == "classes" else 1
        return output_distance(model.output, self._original_rows / temperature, self._rows(model) / temperature).numpy()

    @cached_property
    def _original_rows(self) -> Tensor:
        return self._rows(self.original())

    @torch.no_grad()
    def _rows(self, model: Model) -> Tensor:
        examples = self.examples.spelled(model.spelling) if model.spelling else self.examples
        indices = [index for batch in examples.batch_indices(examples.batch_size) for index in batch]
        outputs = outputs_of(model, examples.input_batches(examples.batch_size), self.device, self.progress, self.stage)
        return torch.cat([output.float().cpu() for output in outputs])[torch.tensor(indices).argsort()]

    @cached_property
    def predictions(self) -> list[TeacherExample]:
        """The original's next-token predictions, weighted by 1 in a reply and by 0 in a prompt."""
        predictions = teacher_examples(self.original(), self.examples, 1, self.device, self.progress, self.stage)
        if self.examples.is_answer is not None:
            for index, example in enumerate(predictions):
                example.targets["weights"] = self.examples.position_weights(index, 2) - 1
        return predictions

    @torch.no_grad()
    def teacher_force(self, model: Model) -> ReplyAgreement:
        """Read the original's replies with the model. Where its vocabulary lacks a token, it is to write the pieces."""
        examples = self.predictions
        if model.spelling:
            examples = [retokenised_example(example, model.spelling) for example in examples]
        batches = [map_tensors(example.inputs, lambda row: row[None]) for example in examples]
        outputs = outputs_of(model, batches, self.device, self.progress, self.stage)
        rows = []
        for example, logits in zip(examples, outputs, strict=True):
            targets = example.targets
            in_reply = targets["weights"] > 0
            expected = targets["likeliest"].gather(1, targets["probabilities"].argmax(1, keepdim=True))[:, 0]
            is_same = logits[0, : len(decoder_tokens(example.inputs))].argmax(-1).cpu() == expected
            length = int(in_reply.sum())
            kl = max(0.0, float(weighted_kl(logits, targets))) if length else 0.0
            rows.append((length * kl, int(is_same[in_reply].sum()), length))
        return ReplyAgreement(*map(np.array, zip(*rows, strict=True)))
