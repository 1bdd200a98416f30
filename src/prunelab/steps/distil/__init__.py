"""Step `distil`: gradient steps towards the dense model's outputs, for any kind of model. Zeros stay."""

import torch

from prunelab.calibration.memory import DISTIL_ROWS, optimiser_bytes
from prunelab.calibration.streams import require_replay
from prunelab.calibration.teacher import batched, spelled, teacher_examples
from prunelab.errors import InputError
from prunelab.hardware.devices import HOST, free_bytes
from prunelab.models.base import Model
from prunelab.models.placement import ROOM_FOR_GRADIENTS, whole_on
from prunelab.results.prune import StepResult
from prunelab.specs.steps import DistilSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.distil.training import Distillation
from prunelab.structure.layers import parameter_bytes

CHECKPOINT_BYTES = 16  # for a weight: its float32 copy, Adam's two moments, and its best value
DEVELOPMENT_EVERY = 10  # examples
NOTHING_FRESH = "Distillation had no unseen example to test itself on. Give it more data than the steps before it."
# Examples a step, and the peak rate as a share of a tensor's root mean square, so that it suits any scale.
BATCH = {"tokens": DISTIL_ROWS, "classes": 32, "vector": 32}
PEAK_RATE = {"tokens": 1e-3, "classes": 1e-3, "vector": 3e-3}


class DistilStep(Step[DistilSpec]):
    runs_on_merged_tokens = True

    def check(self, model: Model, earlier: set[str]) -> Scope:
        if model.device.type != self.inputs.device.type:
            require_replay(model, list(model.blocks.values()))
        parameters = dict(model.module.named_parameters())
        names = {name for name in earlier if name in parameters and parameters[name].dim() > 1}
        if self.spec.trains == "blocks":
            names |= model.block_tensor_names()
        trained = {name: each for name, each in parameters.items() if name in names and each.is_floating_point()}
        check_room(parameter_bytes(model.module), optimiser_bytes(trained.values()), self.inputs.device)
        return Scope(set(trained))

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        trained = sum(each.numel() for name, each in model.module.named_parameters() if name in tensors)
        disk = min(2, self.spec.epochs) * CHECKPOINT_BYTES * trained  # an epoch's is written before the last one goes
        return self.language_memory(model, "distil", disk)

    def _batch_size(self, model: Model) -> int:
        return DISTIL_ROWS if self.inputs.calibration().is_token_rows else BATCH[model.output]

    def prepare(self, dense: Model) -> None:
        inputs, calibration = self.inputs, self.inputs.calibration()
        self.examples = teacher_examples(dense, calibration, self._batch_size(dense), inputs.device, inputs.progress)
        # An example that an earlier step was fitted on would flatter the start.
        seen = {each for earlier in inputs.seen() for each in earlier.checksums()}
        self.fresh = [place for place, each in enumerate(calibration.checksums()) if each not in seen]

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs, size = self.spec, self.inputs, self._batch_size(model)
        examples = [spelled(each, model.spelling) for each in self.examples] if model.spelling else self.examples
        pool, count = self.fresh or range(len(examples)), -(-len(examples) // DEVELOPMENT_EVERY)
        held = {pool[place * len(pool) // count] for place in range(count)}
        development = [examples[place] for place in sorted(held)]
        training = [each for place, each in enumerate(examples) if place not in held] or development
        notes = [NOTHING_FRESH] * (not self.fresh or len(examples) == 1)
        with whole_on(model, inputs.device):
            weights = [each for name, each in model.module.named_parameters() if name in tensors and each.numel()]
            work = Distillation(model, weights, batched(training, size), batched(development, size), inputs.checkpoints)
            for step, steps, loss in work.run(spec.epochs, spec.learning_rate or PEAK_RATE[model.output], inputs.seed):
                inputs.progress.loss(step, loss)
                inputs.progress.stage("Distilling", step, steps)
        summary = _summary(len(training), work.losses, work.best_epoch)
        return self.result(summary, development_loss=work.losses, notes=notes)


def _summary(trained: int, losses: list[float], best: int) -> str:
    if not best:
        return "Distillation came no nearer to the dense model on examples that it did not train on, so it was undone."
    return (
        f"Distillation on {trained:,} examples closed {1 - losses[best] / losses[0]:.0%} of the gap to the dense "
        f"model, on others that it did not train on (epoch {best} of {len(losses) - 1})."
    )


def check_room(weights: int, optimiser: int, device: torch.device) -> None:
    if weights + optimiser < ROOM_FOR_GRADIENTS * free_bytes(device):
        return
    if optimiser > (free := free_bytes(HOST)):
        raise InputError(
            f"Distillation needs {optimiser / 2**30:.1f} GiB of the host's memory, where {free / 2**30:.1f} are free. "
            "Leave it out, as --distil-epochs 0 does, to prune one block at a time."
        )
