"""Step `distil`: gradient steps towards the original model's outputs, for any kind of model. Zeros stay.

Training stops early on a development split, and keeps its best epoch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.calibration.gradients import each_gradient
from prunelab.calibration.memory import DISTIL_ROWS, optimiser_bytes
from prunelab.calibration.replay import require_replay
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.evaluate.teacher import TeacherExample, batched, distillation_loss, retokenised_example, teacher_examples
from prunelab.hardware.devices import HOST, free_bytes
from prunelab.models.base import Model
from prunelab.models.inputs import example_count
from prunelab.models.placement import MAX_TRAINING_SHARE, fits_on, whole_model_on
from prunelab.models.training import epoch_order, one_cycle, require_finite_loss, restore_training, save_training
from prunelab.results.prune import StepResult
from prunelab.solvers.masks import cast_keeping_nonzeros
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import DistilSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.candidates import CandidateRequest, Candidates, Effort, Phase, StepCandidate
from prunelab.structure.layers import parameter_bytes

CHECKPOINT_BYTES = 16  # for a weight: its float32 copy, Adam's two moments, and its best value
DEVELOPMENT_EVERY = 10  # examples
PATIENCE = 3  # epochs with no new best, and no gain on the one before
NOTHING_UNSEEN = "Distillation had no unseen example to test itself on. Give it more data than the steps before it."
BATCH_SIZE = {"tokens": DISTIL_ROWS, "classes": 32, "vector": 32}
# The peak rate is a share of each tensor's root mean square, so that it suits any scale.
PEAK_RATE = {"tokens": 1e-3, "classes": 1e-3, "vector": 3e-3}


class DistilStep(Step[DistilSpec]):
    runs_on_merged_tokens = True

    def check(self, model: Model, earlier: set[str]) -> Scope:
        if model.is_streamed and not fits_on(model.module, self.inputs.device, MAX_TRAINING_SHARE):
            raise InputError(
                "Distillation trains the whole model, and this one is streamed from disk. If it fits in memory with "
                "its optimiser, give --stream never."
            )
        if model.device.type != self.inputs.device.type:
            require_replay(model)
        weights = {name: weight for name, weight in model.module.named_parameters() if weight.is_floating_point()}
        trained = {name for name in earlier & weights.keys() if weights[name].dim() > 1}
        if self.spec.trains == "blocks":
            trained |= model.block_tensor_names() & weights.keys()
        if self.spec.trains == "changed" and not trained:
            raise InputError('The steps before distil change no matrix that it could train. Set trains = "blocks".')
        optimiser = optimiser_bytes(weights[name] for name in trained)
        check_room(parameter_bytes(model.module), optimiser, self.inputs.device)
        return Scope(trained)

    @property
    def estimated_as(self) -> str:
        return "distil"

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        trained = sum(weight.numel() for name, weight in model.module.named_parameters() if name in tensors)
        checkpoints = min(2, self.spec.epochs)  # An epoch's is written before the previous one is deleted.
        return self.language_memory(model, checkpoints * CHECKPOINT_BYTES * trained)

    def prepare(self, original: Model) -> None:
        inputs, calibration = self.inputs, self.inputs.calibration()
        self.batch_size = DISTIL_ROWS if calibration.is_token_rows else BATCH_SIZE[original.output]
        self.examples = teacher_examples(original, calibration, self.batch_size, inputs.device, inputs.progress)
        # An example that an earlier step was fitted on would flatter the start.
        seen = {checksum for earlier in inputs.earlier_calibrations() for checksum in earlier.checksums()}
        self.unseen = [index for index, checksum in enumerate(calibration.checksums()) if checksum not in seen]

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs, size = self.spec, self.inputs, self.batch_size
        training, development = self._split(model)
        with whole_model_on(model, inputs.device):
            weights = [weight for name, weight in model.module.named_parameters() if name in tensors and weight.numel()]
            work = Distillation(model, weights, batched(training, size), batched(development, size), inputs.checkpoints)
            for step, steps, loss in work.run(spec.epochs, spec.learning_rate or PEAK_RATE[model.output], inputs.seed):
                inputs.progress.loss(step, loss)
                inputs.progress.stage("Distilling", step, steps)
        notes = [] if self.unseen and len(self.examples) > 1 else [NOTHING_UNSEEN]
        summary = _summary(len(training), work.losses, work.best_epoch)
        return self.result(summary, development_loss=work.losses, notes=notes)

    def _split(self, model: Model) -> tuple[list[TeacherExample], list[TeacherExample]]:
        """Return the training and the development examples. The second are spread evenly over the unseen ones."""
        examples = self.examples
        if model.spelling:
            examples = [retokenised_example(example, model.spelling) for example in examples]
        pool = self.unseen or range(len(examples))
        count = math.ceil(len(examples) / DEVELOPMENT_EVERY)
        held_out = {pool[number * len(pool) // count] for number in range(count)}
        development = [examples[index] for index in sorted(held_out)]
        training = [example for index, example in enumerate(examples) if index not in held_out]
        return training or development, development


def _summary(trained: int, losses: list[float], best: int) -> str:
    if not best:
        return "Distillation came no nearer to the original on examples that it did not train on, so it was undone."
    return (
        f"Distillation on {trained:,} examples closed {1 - losses[best] / losses[0]:.0%} of the gap to the original "
        f"model, on others that it did not train on (epoch {best} of {len(losses) - 1})."
    )


def check_room(weights: int, optimiser: int, device: torch.device) -> None:
    """Refuse an optimiser of so many bytes if it fits neither beside the weights on the device nor on the host."""
    if weights + optimiser < MAX_TRAINING_SHARE * free_bytes(device):
        return
    if optimiser > (free := free_bytes(HOST)):
        raise InputError(
            f"Distillation needs {optimiser / 2**30:.1f} GiB of the host's memory, where {free / 2**30:.1f} are free. "
            "Leave it out, as --distil-epochs 0 does, to prune one block at a time."
        )


@dataclass
class Distillation:
    model: Model
    weights: Sequence[Tensor]
    training: Sequence[TeacherExample]
    development: Sequence[TeacherExample]
    checkpoints: Checkpoints
    losses: list[float] = field(default_factory=list)  # on the development split: at the start, and after each epoch

    def run(self, epochs: int, rate: float, seed: int) -> Iterator[tuple[int, int, float]]:
        """Train the model in place, and yield (steps done, steps in all, loss). It saves after each epoch."""
        adam, count = MaskedAdam(self.weights, rate), len(self.training)
        self._best_weights = self._weights_on_host()
        for epoch in range(self._resume(adam), epochs):
            if epoch - self.best_epoch >= PATIENCE and not self.losses[-1] < self.losses[-2]:
                break
            for step, index in enumerate(epoch_order(count, seed, epoch), epoch * count):
                with adam.stepping(one_cycle(step, epochs * count)):
                    loss = distillation_loss(self.model, self.training[index])
                    value = loss.item()
                    require_finite_loss(value, step, "Try --dtype bfloat16.")
                    loss.backward()
                yield step + 1, epochs * count, value
            self._end_epoch(adam, (epoch + 1) * count)
        for index, weight in enumerate(self.weights):
            weight.detach().copy_(self._best_weights[str(index)])

    def _resume(self, adam: "MaskedAdam") -> int:
        """Load what was saved, and return the number of finished epochs."""
        checkpoints = self.checkpoints
        self.losses = checkpoints.load("development", list[float]) or [self._development_loss()]
        # A checkpoint without its losses was made with no development split, and does not fit the batches.
        steps = restore_training(checkpoints, "distillation", adam.masters, adam.optimizer) if self.losses[1:] else 0
        epochs = steps // len(self.training)
        del self.losses[1 + epochs :]
        if self.best_epoch and (saved := checkpoints.load_tensors(f"best-{self.best_epoch}")):
            self._best_weights = saved[0]
        for index in range(len(self.weights)):
            adam.write_back(index)
        return epochs

    def _end_epoch(self, adam: "MaskedAdam", steps: int) -> None:
        checkpoints, previous_best = self.checkpoints, self.best_epoch
        self.losses.append(self._development_loss())
        if self.best_epoch != previous_best:
            self._best_weights = self._weights_on_host()
            checkpoints.save_tensors(f"best-{self.best_epoch}", self._best_weights)
        checkpoints.save("development", self.losses)
        save_training(checkpoints, "distillation", steps, adam.masters, adam.optimizer)
        if self.best_epoch != previous_best:
            checkpoints.discard(f"best-{previous_best}")

    @property
    def best_epoch(self) -> int:
        """The epoch with the lowest development loss, where 0 is the start."""
        return int(np.nanargmin(self.losses))

    def _weights_on_host(self) -> dict[str, Tensor]:
        return {str(index): weight.detach().to(HOST, copy=True) for index, weight in enumerate(self.weights)}

    @torch.no_grad()
    def _development_loss(self) -> float:
        counts = [example_count(batch.inputs) for batch in self.development]
        losses = torch.stack([distillation_loss(self.model, batch) for batch in self.development]).cpu()
        return float(np.average(losses, weights=counts))


class MaskedAdam:
    """Adam on float32 master weights, which stay on the host unless the device has room for them."""

    def __init__(self, weights: Sequence[Tensor], rate: float) -> None:
        self.weights, device = weights, weights[0].device
        home = device if optimiser_bytes(weights) < MAX_TRAINING_SHARE * free_bytes(device) else HOST
        self.masters = nn.ParameterList(weight.detach().to(home).to(torch.float32, copy=True) for weight in weights)
        self.masks = [master != 0 for master in self.masters]
        self.peak_rates = [rate * float(master.detach().square().mean().sqrt()) for master in self.masters]
        groups = [{"params": [master]} for master in self.masters]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)

    @contextmanager
    def stepping(self, rate: float) -> Iterator[None]:
        """Let a backward pass update each weight as soon as its gradient is whole, so that none piles up."""
        pending = set(range(len(self.weights)))

        def update(index: int, gradient: Tensor) -> None:
            master, groups = self.masters[index], self.optimizer.param_groups
            master.grad = (gradient.to(master.device) * self.masks[index]).float()
            # The optimiser would otherwise visit every weight's group, for every weight.
            self.optimizer.param_groups = [groups[index] | {"lr": rate * self.peak_rates[index]}]
            self.optimizer.step()
            self.optimizer.param_groups, master.grad = groups, None
            self.write_back(index)
            pending.remove(index)

        with each_gradient(self.weights, update):
            yield
        for index in sorted(pending):  # No token reached these, but they have momentum.
            update(index, torch.zeros_like(self.masters[index]))

    @torch.no_grad()
    def write_back(self, index: int) -> None:
        self.weights[index].copy_(cast_keeping_nonzeros(self.masters[index], self.weights[index].dtype))


def distil_candidates(request: CandidateRequest) -> Candidates:
    def configure(spec: StepSpec, recipe: Sequence[StepSpec], effort: Effort) -> StepSpec | None:
        return None if effort.is_quick else effort.with_calibration(spec, effort.sizes.distil)

    only = StepCandidate(DistilSpec(epochs=request.settings.distil_epochs), 0, 0)
    return Candidates([only], Phase.RECOVERY, configure, is_required=DistilSpec.name in request.settings.use)
