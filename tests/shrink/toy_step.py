"""A whole step: it keeps the first channels of every MLP, and offers that to the budget search."""

import torch

from prunelab.specs.step_bases import StepSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.candidates import Candidates, StepCandidate
from prunelab.structure.cuts import Cut, apply_cuts


class TruncateSpec(StepSpec):
    name = "truncate"
    implementation = f"{__name__}:TruncateStep"
    candidates = f"{__name__}:truncate_candidates"

    width: int


class TruncateStep(Step[TruncateSpec]):
    def check(self, model, earlier):
        return Scope(model.tensor_names([module for group in model.groups for module in group.modules]))

    def apply(self, model, tensors):
        apply_cuts(model.groups, [Cut(torch.arange(self.spec.width)) for _ in model.groups])
        return self.result(f"Each MLP keeps its first {self.spec.width} channels.")


def truncate_candidates(request):
    full, multiple = request.model.groups[0].width, request.rules.width_multiple
    widths = range(full - multiple, 0, -multiple)
    return Candidates([StepCandidate(TruncateSpec(width=width), full - width, (full - width) ** 2) for width in widths])
