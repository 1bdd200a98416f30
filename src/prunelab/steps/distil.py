"""Step `distil`: gradient steps on what earlier steps changed, towards the dense model's predictions. Zeros stay."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from prunelab.calibration.streams import each_block, require_replay, streams
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, RunError
from prunelab.files import seed_from
from prunelab.models.base import Model
from prunelab.models.devices import free_bytes
from prunelab.models.layers import parameter_bytes
from prunelab.models.placement import visiting
from prunelab.models.training import one_cycle, restore_training, save_training
from prunelab.results.prune import StepResult
from prunelab.solvers.masks import rounded
from prunelab.specs.steps import DistilSpec
from prunelab.steps.base import Scope, Step

ROWS_A_STEP = 2  # not the batch size, which differs between devices and would change the result
ANSWER_WEIGHT = 16.0
TRAINING_BYTES = 17  # for a weight: a float32 copy and gradient, Adam's two moments and the mask
LIKELIEST = 32  # tokens kept of each dense prediction; all others count as one
PEAK_RATE = 1e-3  # of a matrix's root mean square, so that it suits models of any scale


class Distil(Step[DistilSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        model.require_token_head("distillation")
        require_replay(model, list(model.blocks.values()))
        trained = {name: each for name, each in model.module.named_parameters() if name in earlier and each.dim() > 1}
        size = sum((TRAINING_BYTES + each.itemsize) * each.numel() for each in trained.values())
        check_room(parameter_bytes(model.module) + size, self.inputs.device)
        return Scope(set(trained))

    def prepare(self, dense: Model) -> None:
        device, progress, blocks = self.inputs.device, self.inputs.progress, list(dense.blocks.values())
        batches, weights = self.inputs.calibration().weighted(ROWS_A_STEP, ANSWER_WEIGHT)
        with streams(dense, blocks, batches, device, before_batch=progress.check_stop) as (stream,):
            for index in each_block(stream):
                progress.stage("Reading the dense predictions", index, len(blocks))
                stream.advance()
            self.batches = [teacher_batch(stream.finish(n), batches[n], weights[n]) for n in range(len(stream))]

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        inputs, epochs = self.inputs, self.spec.epochs
        with visiting(model.module, inputs.device):
            weights = [each for name, each in model.module.named_parameters() if name in tensors]
            for step, steps, loss in distil(model, weights, self.batches, epochs, inputs.seed, inputs.checkpoints):
                inputs.progress.loss(step, loss)
                inputs.progress.stage("Distilling", step, steps)
        return self.result(f"The kept weights were then trained on the dense model's predictions ({epochs} epochs).")


STEP = Distil


def check_room(needed: int, device: torch.device) -> None:
    free = free_bytes(device) if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"Distillation needs {needed / 2**30:.1f} GiB on {device}, where {free / 2**30:.1f} are free. "
            "Leave it out, as --distil-epochs 0 does, to prune one block at a time."
        )


@dataclass(frozen=True)
class TeacherBatch:
    """A batch, and what the dense model predicts after each of its tokens."""

    tokens: Tensor
    weights: Tensor
    likeliest: Tensor
    probabilities: Tensor


@torch.no_grad()
def teacher_batch(logits: Tensor, tokens: Tensor, weights: Tensor) -> TeacherBatch:
    probabilities, likeliest = logits.float().softmax(-1).topk(min(LIKELIEST, logits.shape[-1] - 1))
    return TeacherBatch(tokens, weights, likeliest.cpu(), probabilities.cpu())


def divergence(logits: Tensor, batch: TeacherBatch) -> Tensor:
    """Kullback-Leibler, from the dense prediction, as a weighted mean over the positions."""
    dense, weights = batch.probabilities.to(logits.device), batch.weights.to(logits.device)
    logs = logits.float().log_softmax(-1).gather(-1, batch.likeliest.to(logits.device))
    dense_rest, rest = ((1 - each.sum(-1)).clamp(min=1e-6) for each in (dense, logs.exp()))
    each = (dense.xlogy(dense) - dense * logs).sum(-1) + dense_rest * (dense_rest / rest).log()
    return (each * weights).sum() / weights.sum()


def distil(
    model: Model,
    weights: Sequence[Tensor],
    batches: Sequence[TeacherBatch],
    epochs: int,
    seed: int,
    checkpoints: Checkpoints,
) -> Iterator[tuple[int, int, float]]:
    """Changes the model in place, and yields (steps done, steps in all, loss). It saves after each epoch."""
    masks = [weight != 0 for weight in weights]
    exact = nn.ParameterList(weight.detach().to(torch.float32, copy=True) for weight in weights)
    peaks = [PEAK_RATE * float(each.detach().square().mean().sqrt()) for each in exact]
    optimizer = torch.optim.Adam([{"params": [each]} for each in exact], betas=(0.9, 0.95), fused=True)
    steps = epochs * len(batches)
    start = restore_training(checkpoints, "distillation", exact, optimizer)
    _copy(exact, weights)
    for step in range(start, steps):
        epoch, place = divmod(step, len(batches))
        batch = batches[np.random.default_rng(seed_from(seed, epoch)).permutation(len(batches))[place]]
        loss, gradients = _gradients(model, weights, batch)
        if not math.isfinite(loss):
            raise RunError(f"The loss is not finite at step {step + 1} of the distillation. Try --dtype bfloat16.")
        for group, peak, gradient, mask in zip(optimizer.param_groups, peaks, gradients, masks, strict=True):
            group["lr"] = peak * one_cycle((step + 0.5) / steps)
            group["params"][0].grad = (gradient * mask).float()
        optimizer.step()
        _copy(exact, weights)
        if place == len(batches) - 1:
            save_training(checkpoints, "distillation", step + 1, exact, optimizer)
        yield step + 1, steps, loss


def _gradients(model: Model, weights: Sequence[Tensor], batch: TeacherBatch) -> tuple[float, Sequence[Tensor]]:
    try:
        for weight in weights:
            weight.requires_grad_(True)
        with torch.enable_grad():
            loss = divergence(model.logits(batch.tokens), batch)
            return loss.item(), torch.autograd.grad(loss, weights, materialize_grads=True)
    finally:
        for weight in weights:
            weight.requires_grad_(False)


@torch.no_grad()
def _copy(sources: nn.ParameterList, targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(rounded(source, target.dtype))
