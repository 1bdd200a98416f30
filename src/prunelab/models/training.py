"""Resumable gradient training: the schedule, data order and checkpoints, and fine-tuning an image classifier."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from prunelab.checkpoints import Checkpoints
from prunelab.cores import allotted_cores
from prunelab.errors import InputError, RunError
from prunelab.files import seed_from
from prunelab.models.kinds.image import ImageModel
from prunelab.specs.settings import Training

CHECKPOINT_STEPS = 100
WEIGHT_DECAY = 0.05
WARM_UP = 0.15  # share of the steps


@dataclass
class TrainingBatches(Dataset):
    """A training run's batches by step. Each is the same whenever it is asked for."""

    load: Callable[[np.ndarray], tuple[Tensor, Tensor]]
    count: int
    size: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.count / self.size)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor] | str:
        epoch, index = divmod(step, self.per_epoch)
        order = epoch_order(self.count, self.seed, epoch)
        try:
            return self.load(order[index * self.size : (index + 1) * self.size])
        except InputError as error:
            return str(error)  # A loader process would bury the message in a traceback.


@torch.enable_grad()
def train(
    model: ImageModel,
    batches: TrainingBatches,
    settings: Training,
    dtype: torch.dtype,
    checkpoints: Checkpoints,
    micro_batch: int,
) -> Iterator[tuple[int, int, float]]:
    """Yield (steps done, steps in all, loss). The weights stay in float32, and `dtype` is that of autocast."""
    module, device = model.module.train().requires_grad_(True), model.device
    head = model.head_parameters()
    body = [weight for weight in module.parameters() if not any(weight is other for other in head)]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}], weight_decay=WEIGHT_DECAY, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    steps = settings.epochs * batches.per_epoch
    peak_rates = (settings.learning_rate, settings.head_learning_rate)
    start = restore_training(checkpoints, "state", module, optimizer)
    workers = min(8, allotted_cores() - 1) if device.type == "cuda" else 0
    loader = DataLoader(batches, batch_size=None, sampler=range(start, steps), num_workers=workers)
    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
    for step, batch in enumerate(loader, start):
        if isinstance(batch, str):
            raise InputError(batch)
        torch.manual_seed(seed_from(batches.seed, "dropout", step))
        for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = peak * one_cycle(step, steps)
        optimizer.zero_grad()
        total = 0.0
        for pixels, labels in zip(*(tensor.split(micro_batch) for tensor in batch), strict=True):
            with autocast():
                logits = model.logits(pixels)
            loss = functional.cross_entropy(logits.float(), labels.to(device), reduction="sum") / len(batch[1])
            scaler.scale(loss).backward()
            total += loss.item()
        require_finite_loss(total, step, "Lower --learning-rate, or use --dtype float32.")
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if (step + 1) % CHECKPOINT_STEPS == 0:
            save_training(checkpoints, "state", step + 1, module, optimizer)
        yield step + 1, steps, total
    module.eval().requires_grad_(False).zero_grad()


def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(seed_from(seed, epoch)).permutation(count)


def one_cycle(step: int, steps: int) -> float:
    """Return the share of the peak rate. It depends on the step alone, so a checkpoint needs no scheduler state."""
    progress = (step + 0.5) / steps
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def require_finite_loss(loss: float, step: int, remedy: str) -> None:
    if not math.isfinite(loss):
        raise RunError(f"The loss is not finite at step {step + 1} of the training. {remedy}")


def save_training(checkpoints: Checkpoints, name: str, step: int, module: nn.Module, optimizer: Optimizer) -> None:
    tensors = {f"model/{key}": tensor for key, tensor in module.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"adam/{index}/{key}": tensor for key, tensor in state.items()}
    checkpoints.save_tensors(name, tensors | {"step": torch.tensor(step)})


def restore_training(checkpoints: Checkpoints, name: str, module: nn.Module, optimizer: Optimizer) -> int:
    """Load what `save_training` saved, and return the steps that were done, which is 0 without a checkpoint."""
    if not (saved := checkpoints.load_tensors(name)):
        return 0
    tensors, weights, state = saved[0], {}, dict[int, dict[str, Tensor]]()
    for key, tensor in tensors.items():
        match key.split("/"):
            case "model", weight_name:
                weights[weight_name] = tensor
            case "adam", index, field:
                state.setdefault(int(index), {})[field] = tensor
    module.load_state_dict(weights)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(tensors["step"])
