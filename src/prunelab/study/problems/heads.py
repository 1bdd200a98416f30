"""Attention heads, of an image or a language model. One that goes is zeroed, so heads that share keys go singly."""

from functools import partial

from torch import Tensor

from prunelab.errors import InputError
from prunelab.features.fusion import Selection, kept_masks
from prunelab.hardware.devices import upload
from prunelab.steps.structured.head_channels import tied_heads_notes
from prunelab.steps.structured.scorers import Scores, as_scores, calibration_losses, gated, taylor
from prunelab.study.problems.base import Masking, Problem, StudyTask


class HeadProblem(Problem[StudyTask]):
    def __init__(self, task: StudyTask) -> None:
        super().__init__(task)
        self.groups = [group for group in self.model.heads if group.width]
        self.widths = [group.width for group in self.groups]
        if max(self.widths, default=0) < 2:
            raise InputError(
                f"{type(self.model.module).__name__} has no attention heads to choose among. Try another --structure."
            )
        for note in tied_heads_notes(self.model):
            self.progress.note(note)

    def measure(self, name: str) -> Scores:
        if name == "magnitude":
            return as_scores(name, self.groups, [group.unit_norms for group in self.groups])
        return as_scores(name, self.groups, self.task.batch.run(self._taylor))

    def _taylor(self, size: int) -> list[Tensor]:
        return taylor(
            self.groups, partial(calibration_losses, self.model, self.task.calibration(), size, self.progress)
        )

    def candidate(self, selection: Selection, scorer: str, *, quickly: bool = False) -> Masking:
        gates = [
            upload(kept[None], group.weight.device)
            for group, kept in zip(self.groups, kept_masks(selection, self.widths), strict=True)
        ]
        return partial(gated, self.groups, lambda index, hidden: gates[index].to(hidden.device))
