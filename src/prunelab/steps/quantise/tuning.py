"""Tuning a gain for each row of the quantised matrices, on the KL divergence of the whole model.

Rounding fits one layer at a time. The gains are free, since the file's scales take them, and they see what the errors
do at the output. They are kept only if they bring held-back windows nearer to the unrounded model.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.checkpoints import Checkpoints
from prunelab.evaluate.teacher import TeacherExample, batched, teacher_examples, weighted_kl
from prunelab.hardware.devices import HOST
from prunelab.hardware.kernels import fast_products
from prunelab.models.base import Model
from prunelab.models.placement import whole_model_on
from prunelab.models.training import one_cycle
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.storing import keep_quantised
from prunelab.structure.layers import forward_hooks
from prunelab.structure.matrices import Matrix

TUNED_BELOW_BITS = 3.5  # With more, it has not been seen to help.
TUNED_EVERY = 4  # One calibration window in so many is read,
MAX_TOKENS = 512  # up to this length,
MAX_WINDOWS = 40
HELD_BACK_EVERY = 5  # and of those, one in so many judges the result.
PEAK_RATE = 3e-3
LOSSES = "losses"
STAGE = "Tuning the scales"


class ScaleTuning:
    """Make it before the model is rounded, and `apply` it afterwards."""

    def __init__(self, model: Model, matrices: Sequence[Matrix], inputs: StepInputs, checkpoints: Checkpoints) -> None:
        self.model, self.matrices, self.inputs, self.checkpoints = model, matrices, inputs, checkpoints
        saved = inputs.checkpoints.remembered_tensors("predictions", self._predictions)
        self.examples = [
            TeacherExample(tokens[None], {name: saved[name][row][None] for name in saved if name != "tokens"})
            for row, tokens in enumerate(saved["tokens"])
        ]

    def _predictions(self) -> dict[str, Tensor]:
        """Return some rows of the calibration, with the unrounded model's likeliest tokens."""
        inputs, data = self.inputs, self.inputs.calibration()
        data = data.sample(min(MAX_WINDOWS, max(2, len(data.inputs) // TUNED_EVERY)), MAX_TOKENS)
        with fast_products(inputs.device):
            examples = teacher_examples(self.model, data, 1, inputs.device, inputs.progress)
        (batch,) = batched(examples, len(examples))
        return {"tokens": batch.inputs, **batch.targets}

    def apply(self) -> str:
        """Tune the gains, put them into the scales if they help, and return a sentence on that."""
        quantised = self.model.quantised
        self.matrices = [each for each in self.matrices if quantised[each.tensor_name].scheme.can_rescale_rows]
        if len(self.examples) < 2 or not self.matrices:
            return "Its scales could not be tuned."
        found = self.checkpoints.remembered_tensors("gains", self._tuned if self.inputs.ranks.is_first else dict)
        before, after = found[LOSSES].tolist()
        if not after < before:
            return "Tuning the scales did not lower the KL divergence on held-back windows, so it was undone."
        for matrix in self.matrices:
            weight = quantised[matrix.tensor_name].times(found[matrix.name].exp())
            if not self.model.is_streamed:
                matrix.weight.copy_(weight.values())
            keep_quantised(self.model, {matrix: weight}, {})
        return f"Tuning the scales lowered the KL divergence on held-back windows from {before:.3g} to {after:.3g}."

    def _tuned(self) -> dict[str, Tensor]:
        """Return the log of each row's gain by matrix, and the held-back loss without and with them."""
        device, progress = self.inputs.device, self.inputs.progress
        logs = {each.owner: torch.zeros(len(each.weight), device=device, requires_grad=True) for each in self.matrices}
        held_back = self.examples[::HELD_BACK_EVERY]
        training = [example for number, example in enumerate(self.examples) if number % HELD_BACK_EVERY]
        optimizer = torch.optim.Adam(logs.values(), betas=(0.8, 0.95), foreach=True)

        def loss_of(example: TeacherExample) -> Tensor:
            with fast_products(device):
                return weighted_kl(self.model.logits(example.inputs), example.targets)

        def held_back_loss() -> Tensor:
            return torch.stack(list(map(loss_of, held_back))).mean()

        with whole_model_on(self.model, device), forward_hooks(logs, partial(_with_gains, logs)):
            progress.stage(STAGE, 0, len(training))
            before = held_back_loss()
            for step, example in enumerate(training):
                optimizer.param_groups[0]["lr"] = PEAK_RATE * one_cycle(step, len(training))
                with torch.enable_grad():
                    loss_of(example).backward()
                optimizer.step()
                optimizer.zero_grad()
                progress.stage(STAGE, step + 1, len(training))
            losses = torch.stack([before, held_back_loss()])
        return {each.name: logs[each.owner].detach().to(HOST) for each in self.matrices} | {LOSSES: losses.to(HOST)}


def _with_gains(logs: dict[nn.Module, Tensor], layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    bias = getattr(layer, "bias", None)
    return output + ((output if bias is None else output - bias) * logs[layer].expm1()).to(output.dtype)
