"""Attention heads, of an image or a language model. One that goes is zeroed, so heads that share keys go singly."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from prunelab.errors import InputError
from prunelab.features.fusion import Selection
from prunelab.models.devices import upload
from prunelab.steps.channels.scorers import Scores, as_scores, gated, taylor
from prunelab.study.problems.base import Masking, Problem, StudyTask


class Heads(Problem[StudyTask]):
    def __init__(self, task: StudyTask) -> None:
        super().__init__(task)
        self.groups = [group for group in self.model.heads if group.width]
        self.widths = [group.width for group in self.groups]
        if max(self.widths, default=0) < 2:
            raise InputError(
                f"{type(self.model.module).__name__} has no attention heads to choose among. Try another --structure."
            )
        for name in self.model.fixed_heads:
            self.progress.note(f"The heads of {name} are tied together, and stay.")

    def measure(self, name: str) -> Scores:
        if name == "magnitude":
            return as_scores(name, self.groups, [group.unit_norms for group in self.groups])
        found = self.task.within_memory(lambda size: taylor(self.groups, partial(self._losses, size)))
        return as_scores(name, self.groups, found)

    def _losses(self, size: int) -> Iterator[Tensor]:
        for batch in self.task.calibration().batches(size):
            self.progress.check_stop()
            yield batch.loss(self.model.logits(batch.inputs))

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Masking:
        gates = [
            upload(np.isin(np.arange(group.width), kept)[None], group.weight.device)
            for group, kept in zip(self.groups, selection, strict=True)
        ]
        return partial(gated, self.groups, lambda index, hidden: gates[index].to(hidden.device))
