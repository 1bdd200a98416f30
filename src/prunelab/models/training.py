"""Fine-tuning an image classifier: AdamW under one cycle, resumable at any checkpoint."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from prunelab.checkpoints import Checkpoints
from prunelab.cores import allotted_cores
from prunelab.errors import InputError, RunError
from prunelab.files import seed_from
from prunelab.models.kinds.image import ImageModel
from prunelab.specs.jobs import Training

CHECKPOINT_STEPS = 100
WEIGHT_DECAY = 0.05


@dataclass
class Batches(Dataset):
    """Batch number `step` of a training run, the same whenever it is asked for."""

    load: Callable[[np.ndarray], tuple[Tensor, Tensor]]
    count: int
    size: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.count / self.size)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor] | str:
        epoch, place = divmod(step, self.per_epoch)
        order = np.random.default_rng(seed_from(self.seed, epoch)).permutation(self.count)
        try:
            return self.load(order[place * self.size : (place + 1) * self.size])
        except InputError as error:
            return str(error)  # a loader process would bury the message in a traceback


@torch.enable_grad()
def train(
    model: ImageModel,
    batches: Batches,
    settings: Training,
    dtype: torch.dtype,
    checkpoints: Checkpoints,
    micro_batch: int,
) -> Iterator[tuple[int, int, float]]:
    """Yields (steps done, steps in all, loss). The weights stay in float32; `dtype` is that of the arithmetic."""
    module, device = model.module.train().requires_grad_(True), model.device
    head = model.head_parameters()
    body = [each for each in module.parameters() if not any(each is other for other in head)]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}], weight_decay=WEIGHT_DECAY, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    steps = settings.epochs * batches.per_epoch
    start = restore_training(checkpoints, "state", module, optimizer)
    workers = min(8, allotted_cores() - 1) if device.type == "cuda" else 0
    loader = DataLoader(batches, batch_size=None, sampler=range(start, steps), num_workers=workers)
    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)
    for step, batch in enumerate(loader, start):
        if isinstance(batch, str):
            raise InputError(batch)
        torch.manual_seed(seed_from(batches.seed, "dropout", step))
        for group, peak in zip(
            optimizer.param_groups, (settings.learning_rate, settings.head_learning_rate), strict=True
        ):
            group["lr"] = peak * one_cycle((step + 0.5) / steps)
        optimizer.zero_grad()
        total = 0.0
        for pixels, labels in zip(*(tensor.split(micro_batch) for tensor in batch), strict=True):
            with autocast():
                logits = model.logits(pixels)
            loss = functional.cross_entropy(logits.float(), labels.to(device), reduction="sum") / len(batch[1])
            scaler.scale(loss).backward()
            total += loss.item()
        if not math.isfinite(total):
            raise RunError(f"The loss is not finite at step {step + 1}. Lower --learning-rate, or use --dtype float32.")
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if (step + 1) % CHECKPOINT_STEPS == 0:
            save_training(checkpoints, "state", step + 1, module, optimizer)
        yield step + 1, steps, total
    module.eval().requires_grad_(False).zero_grad()


def one_cycle(progress: float, warm_up: float = 0.15) -> float:
    """The share of the peak rate. A function of the step alone, so a checkpoint needs no scheduler state."""
    if progress < warm_up:
        return progress / warm_up
    return (1 + math.cos(math.pi * (progress - warm_up) / (1 - warm_up))) / 2


def save_training(
    checkpoints: Checkpoints, name: str, step: int, module: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    tensors = {f"model/{key}": tensor for key, tensor in module.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"adam/{index}/{key}": tensor for key, tensor in state.items()}
    checkpoints.save_tensors(name, tensors | {"step": torch.tensor(step)})


def restore_training(
    checkpoints: Checkpoints, name: str, module: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> int:
    """The steps that were done; 0 without a checkpoint."""
    if not (saved := checkpoints.load_tensors(name)):
        return 0
    tensors = saved[0]
    module.load_state_dict({key[6:]: each for key, each in tensors.items() if key.startswith("model/")})
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if key.startswith("adam/"):
            _, index, field = key.split("/")
            state.setdefault(int(index), {})[field] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(tensors["step"])
