"""Gradient steps towards the teacher, which stop on a development split and keep the best state."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.calibration.gradients import each_gradient
from prunelab.calibration.memory import optimiser_bytes
from prunelab.calibration.teacher import TeacherExample, loss_of
from prunelab.checkpoints import Checkpoints
from prunelab.errors import RunError
from prunelab.files import seed_from
from prunelab.hardware.devices import HOST, free_bytes
from prunelab.models.base import Model
from prunelab.models.inputs import example_count
from prunelab.models.placement import ROOM_FOR_GRADIENTS
from prunelab.models.training import one_cycle, restore_training, save_training
from prunelab.solvers.masks import rounded

PATIENCE = 3  # epochs with no new best, and no gain on the one before


@dataclass
class Distillation:
    model: Model
    weights: Sequence[Tensor]
    training: Sequence[TeacherExample]
    development: Sequence[TeacherExample]
    checkpoints: Checkpoints
    losses: list[float] = field(default_factory=list)  # on the development split: at the start, and after each epoch

    def run(self, epochs: int, rate: float, seed: int) -> Iterator[tuple[int, int, float]]:
        """Changes the model in place, and yields (steps done, steps in all, loss). It saves after each epoch."""
        adam, count, checkpoints = MaskedAdam(self.weights, rate), len(self.training), self.checkpoints
        best = self._state()
        self.losses = checkpoints.load("development", list[float]) or [self._development_loss()]
        # A checkpoint without its losses is from before there was a development split, and does not fit the batches.
        start = restore_training(checkpoints, "distillation", adam.exact, adam.optimizer) if self.losses[1:] else 0
        del self.losses[1 + start // count :]
        if self.best_epoch and (saved := checkpoints.load_tensors(f"best-{self.best_epoch}")):
            best = [saved[0][str(number)] for number in range(len(best))]
        adam.publish(range(len(self.weights)))
        for epoch in range(start // count, epochs):
            if self._has_stalled:
                break
            order = np.random.default_rng(seed_from(seed, epoch)).permutation(count)
            for step, place in enumerate(order, epoch * count):
                with adam.stepping(one_cycle((step + 0.5) / (epochs * count))):
                    loss = loss_of(self.model, self.training[place])
                    if not math.isfinite(value := loss.item()):
                        raise RunError(
                            f"The loss is not finite at step {step + 1} of the distillation. Try --dtype bfloat16."
                        )
                    loss.backward()
                yield step + 1, epochs * count, value
            earlier = self.best_epoch
            self.losses.append(self._development_loss())
            if self.best_epoch != earlier:
                best = self._state()
                checkpoints.save_tensors(f"best-{self.best_epoch}", {str(n): each for n, each in enumerate(best)})
            checkpoints.save("development", self.losses)
            save_training(checkpoints, "distillation", (epoch + 1) * count, adam.exact, adam.optimizer)
            if self.best_epoch != earlier:
                checkpoints.discard(f"best-{earlier}")
        with torch.no_grad():
            for weight, kept in zip(self.weights, best, strict=True):
                weight.copy_(kept)

    @property
    def best_epoch(self) -> int:
        """0 for the start."""
        return int(np.nanargmin(self.losses))

    @property
    def _has_stalled(self) -> bool:
        return len(self.losses) - 1 - self.best_epoch >= PATIENCE and not self.losses[-1] < self.losses[-2]

    def _state(self) -> list[Tensor]:
        return [each.detach().to(HOST, copy=True) for each in self.weights]

    @torch.no_grad()
    def _development_loss(self) -> float:
        counts = [example_count(batch.inputs) for batch in self.development]
        losses = torch.stack([loss_of(self.model, batch) for batch in self.development]).cpu()
        return float(np.average(losses, weights=counts))


class MaskedAdam:
    """Adam on float32 copies of the weights, which stay on the host unless the device has room for them."""

    def __init__(self, weights: Sequence[Tensor], rate: float) -> None:
        self.weights, device = weights, weights[0].device
        home = device if optimiser_bytes(weights) < ROOM_FOR_GRADIENTS * free_bytes(device) else HOST
        self.exact = nn.ParameterList(each.detach().to(home).to(torch.float32, copy=True) for each in weights)
        self.masks = [each != 0 for each in self.exact]
        self.peaks = [rate * float(each.detach().square().mean().sqrt()) for each in self.exact]
        self.optimizer = torch.optim.Adam([{"params": [each]} for each in self.exact], betas=(0.9, 0.95), fused=True)

    @contextmanager
    def stepping(self, rate: float) -> Iterator[None]:
        """A backward pass inside moves each weight as soon as its gradient is whole, so that none piles up."""
        waiting = set(range(len(self.weights)))

        def update(number: int, gradient: Tensor) -> None:
            exact = self.exact[number]
            exact.grad = (gradient.to(exact.device) * self.masks[number]).float()
            self._step_one(number, rate * self.peaks[number])
            exact.grad = None
            self.publish([number])
            waiting.remove(number)

        with each_gradient(self.weights, update):
            yield
        for number in sorted(waiting):  # no token reached them, but they have momentum
            update(number, torch.zeros_like(self.exact[number]))

    def _step_one(self, number: int, rate: float) -> None:
        """The optimiser would otherwise visit every weight's group, for every weight."""
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = [groups[number] | {"lr": rate}]
        self.optimizer.step()
        self.optimizer.param_groups = groups

    @torch.no_grad()
    def publish(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.weights[number].copy_(rounded(self.exact[number], self.weights[number].dtype))
