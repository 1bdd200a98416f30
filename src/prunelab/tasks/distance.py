"""How far a model's outputs lie from the dense one's. It is far less noisy than counting answers, so it ranks."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration, predicting
from prunelab.calibration.streams import outputs_of
from prunelab.calibration.teacher import STAGE, TeacherExample, divergence, spelled, teacher_examples
from prunelab.evaluate import divergence as fidelity
from prunelab.models.base import Model
from prunelab.models.inputs import mapped
from prunelab.progress import Progress
from prunelab.tasks.base import Task

TEMPERATURE = 2.0  # so that a few images near a boundary do not own the mean


class Distance:
    def __init__(self, task: Task, examples: Calibration, progress: Progress) -> None:
        self.task, self.examples, self.progress = task, examples, progress

    def of(self, model: Model) -> np.ndarray:
        """For each example."""
        if model.output == "tokens":
            sums, _, sizes = self.along_replies(model)
            return sums / max(1, sizes.mean())
        softer = TEMPERATURE if model.output == "classes" else 1
        return fidelity.distance(model.output, self._dense_rows / softer, self._rows(model) / softer).numpy()

    @cached_property
    def _dense_rows(self) -> Tensor:
        return self._rows(self.task.original())

    @torch.no_grad()
    def _rows(self, model: Model) -> Tensor:
        examples = self.examples.spelled(model.spelling) if model.spelling else self.examples
        places = [place for each in examples.places(examples.batch_size) for place in each]
        rows = torch.cat([each.float().cpu() for each in self._outputs(model, examples.plain(examples.batch_size))])
        return rows[torch.tensor(places).argsort()]

    def _outputs(self, model: Model, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return outputs_of(model, batches, self.task.workspace.device, self.progress, STAGE)

    @cached_property
    def _dense_predictions(self) -> list[TeacherExample]:
        """Weighted by 1 where the model speaks, and by 0 where it only reads."""
        found = teacher_examples(self.task.original(), self.examples, 1, self.task.workspace.device, self.progress)
        for place, each in enumerate(found if self.examples.is_answer is not None else []):
            each.targets["weights"] = self.examples.position_weights(place, 2) - 1
        return found

    def read_original(self) -> None:
        """Read a language model's predictions now, and not when they are first needed."""
        _ = self._dense_predictions

    @torch.no_grad()
    def along_replies(self, model: Model) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each dense reply: the sum of its tokens' KL divergences, how many of them the model would have written
        too, and their number. Where a token is gone, the model is to write its pieces."""
        examples = [spelled(each, model.spelling) if model.spelling else each for each in self._dense_predictions]
        batches, rows = [mapped(each.inputs, lambda row: row[None]) for each in examples], []
        for example, logits in zip(examples, self._outputs(model, batches), strict=True):
            targets = example.targets
            speaks = targets["weights"] > 0
            wanted = targets["likeliest"].gather(1, targets["probabilities"].argmax(1, keepdim=True))[:, 0]
            same = logits[0, : len(predicting(example.inputs))].argmax(-1).cpu() == wanted
            count = int(speaks.sum())
            rows.append(
                (count * max(0.0, float(divergence(logits, targets))) if count else 0.0, int(same[speaks].sum()), count)
            )
        sums, same_tops, sizes = map(np.array, zip(*rows, strict=True))
        return sums, same_tops, sizes
