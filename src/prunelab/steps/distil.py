"""Step `distil`: gradient steps on what earlier steps changed, towards the dense model's predictions. Zeros stay."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.calibration.streams import each_block, require_replay, streams
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError, RunError
from prunelab.files import seed_from
from prunelab.models.base import Model
from prunelab.models.devices import HOST, free_bytes, upload
from prunelab.models.gradients import each_gradient, row_parts, summed_in_parts
from prunelab.models.layers import parameter_bytes
from prunelab.models.memory import DISTIL_ROWS, optimiser_bytes
from prunelab.models.placement import ROOM_FOR_GRADIENTS, whole_on
from prunelab.models.training import one_cycle, restore_training, save_training
from prunelab.results.prune import StepResult
from prunelab.solvers.masks import rounded
from prunelab.specs.steps import DistilSpec
from prunelab.steps.base import Scope, Step

ANSWER_WEIGHT = 16.0
CHECKPOINT_BYTES = 12  # for a weight: its float32 copy and Adam's two moments
LIKELIEST = 32  # tokens kept of each dense prediction; all others count as one
PEAK_RATE = 1e-3  # of a matrix's root mean square, so that it suits models of any scale


class Distil(Step[DistilSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        model.require_token_head("distillation")
        require_replay(model, list(model.blocks.values()))
        trained = {name: each for name, each in model.module.named_parameters() if name in earlier and each.dim() > 1}
        check_room(parameter_bytes(model.module), optimiser_bytes(trained.values()), self.inputs.device)
        return Scope(set(trained))

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        trained = sum(each.numel() for name, each in model.module.named_parameters() if name in tensors)
        # An epoch's checkpoint is written before the last one is removed.
        return self.language_memory(model, "distil", min(2, self.spec.epochs) * CHECKPOINT_BYTES * trained)

    def prepare(self, dense: Model) -> None:
        device, progress, blocks = self.inputs.device, self.inputs.progress, list(dense.blocks.values())
        batches, weights = self.inputs.calibration().weighted(DISTIL_ROWS, ANSWER_WEIGHT)
        with streams(dense, blocks, batches, device, before_batch=progress.check_stop) as (stream,):
            for index in each_block(stream):
                progress.stage("Reading the dense predictions", index, len(blocks))
                stream.advance()
            self.batches = [teacher_batch(stream.finish(n), batches[n], weights[n]) for n in range(len(stream))]

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        inputs, epochs = self.inputs, self.spec.epochs
        with whole_on(model, inputs.device):
            weights = [each for name, each in model.module.named_parameters() if name in tensors]
            for step, steps, loss in distil(model, weights, self.batches, epochs, inputs.seed, inputs.checkpoints):
                inputs.progress.loss(step, loss)
                inputs.progress.stage("Distilling", step, steps)
        return self.result(f"The kept weights were then trained on the dense model's predictions ({epochs} epochs).")


STEP = Distil


def check_room(weights: int, optimiser: int, device: torch.device) -> None:
    if weights + optimiser < ROOM_FOR_GRADIENTS * free_bytes(device):
        return
    if optimiser > (free := free_bytes(HOST)):
        raise InputError(
            f"Distillation needs {optimiser / 2**30:.1f} GiB of the host's memory, where {free / 2**30:.1f} are free. "
            "Leave it out, as --distil-epochs 0 does, to prune one block at a time."
        )


@dataclass(frozen=True)
class TeacherBatch:
    """A batch, and what the dense model predicts after each of its tokens, as rows."""

    tokens: Tensor
    weights: Tensor
    likeliest: Tensor
    probabilities: Tensor


@torch.no_grad()
def teacher_batch(logits: Tensor, tokens: Tensor, weights: Tensor) -> TeacherBatch:
    rows, count = logits.flatten(0, -2), min(LIKELIEST, logits.shape[-1] - 1)
    parts = [rows[part].float().softmax(-1).topk(count) for part in row_parts(len(rows))]
    probabilities, likeliest = (torch.cat(each).cpu() for each in zip(*parts, strict=True))
    return TeacherBatch(tokens, weights.flatten(), likeliest, probabilities)


def divergence(logits: Tensor, batch: TeacherBatch) -> Tensor:
    """Kullback-Leibler, from the dense prediction, as a weighted mean over the positions."""
    probabilities, likeliest, shares = (
        upload(each, logits.device)
        for each in (batch.probabilities, batch.likeliest, batch.weights / batch.weights.sum())
    )

    def of_rows(rows: Tensor, part: slice) -> Tensor:
        dense, logs = probabilities[part], rows.log_softmax(-1).gather(-1, likeliest[part])
        dense_rest, rest = ((1 - each.sum(-1)).clamp(min=1e-6) for each in (dense, logs.exp()))
        each = (dense.xlogy(dense) - dense * logs).sum(-1) + dense_rest * (dense_rest / rest).log()
        return (each * shares[part]).sum()

    return summed_in_parts(logits, of_rows)


def distil(
    model: Model,
    weights: Sequence[Tensor],
    batches: Sequence[TeacherBatch],
    epochs: int,
    seed: int,
    checkpoints: Checkpoints,
) -> Iterator[tuple[int, int, float]]:
    """Changes the model in place, and yields (steps done, steps in all, loss). It saves after each epoch."""
    adam, steps = MaskedAdam(weights), epochs * len(batches)
    start = restore_training(checkpoints, "distillation", adam.exact, adam.optimizer)
    adam.publish(range(len(weights)))
    for step in range(start, steps):
        epoch, place = divmod(step, len(batches))
        batch = batches[np.random.default_rng(seed_from(seed, epoch)).permutation(len(batches))[place]]
        with adam.stepping(one_cycle((step + 0.5) / steps)):
            loss = divergence(model.logits(batch.tokens), batch)
            if not math.isfinite(value := loss.item()):
                raise RunError(f"The loss is not finite at step {step + 1} of the distillation. Try --dtype bfloat16.")
            loss.backward()
        if place == len(batches) - 1:
            save_training(checkpoints, "distillation", step + 1, adam.exact, adam.optimizer)
        yield step + 1, steps, value


class MaskedAdam:
    """Adam on float32 copies of the weights, which stay on the host unless the device has room for them."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, device = weights, weights[0].device
        home = device if optimiser_bytes(weights) < ROOM_FOR_GRADIENTS * free_bytes(device) else HOST
        self.exact = nn.ParameterList(each.detach().to(home).to(torch.float32, copy=True) for each in weights)
        self.masks = [each != 0 for each in self.exact]
        self.peaks = [PEAK_RATE * float(each.detach().square().mean().sqrt()) for each in self.exact]
        self.optimizer = torch.optim.Adam([{"params": [each]} for each in self.exact], betas=(0.9, 0.95), fused=True)

    @contextmanager
    def stepping(self, rate: float) -> Iterator[None]:
        """A backward pass inside moves each weight as soon as its gradient is whole, so that none piles up."""
        waiting = set(range(len(self.weights)))

        def update(number: int, gradient: Tensor) -> None:
            exact = self.exact[number]
            self.optimizer.param_groups[number]["lr"] = rate * self.peaks[number]
            exact.grad = (gradient.to(exact.device) * self.masks[number]).float()
            self.optimizer.step()
            exact.grad = None
            self.publish([number])
            waiting.remove(number)

        with each_gradient(self.weights, update):
            yield
        for number in sorted(waiting):  # no token reached them, but they have momentum
            update(number, torch.zeros_like(self.exact[number]))

    @torch.no_grad()
    def publish(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.weights[number].copy_(rounded(self.exact[number], self.weights[number].dtype))
