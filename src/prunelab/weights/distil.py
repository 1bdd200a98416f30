"""Gradient steps on the kept weights, towards the dense model's next-token probabilities. Zeros stay zero."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.errors import RunError
from prunelab.files import seed_from
from prunelab.models.language import LanguageModel
from prunelab.models.training import one_cycle, restore_training, save_training
from prunelab.weights.masks import rounded
from prunelab.weights.matrices import Coverage

LIKELIEST = 32  # tokens kept of each dense prediction; all others count as one
PEAK_RATE = 1e-3  # of a matrix's root mean square, so that it suits models of any scale


@dataclass(frozen=True)
class Lesson:
    """A batch, and what the dense model predicts after each of its tokens."""

    tokens: Tensor
    weights: Tensor
    likeliest: Tensor
    probabilities: Tensor


@torch.no_grad()
def lesson_from(logits: Tensor, tokens: Tensor, weights: Tensor) -> Lesson:
    probabilities, likeliest = logits.float().softmax(-1).topk(min(LIKELIEST, logits.shape[-1] - 1))
    return Lesson(tokens, weights, likeliest.cpu(), probabilities.cpu())


def divergence(logits: Tensor, lesson: Lesson) -> Tensor:
    """Kullback-Leibler, from the dense prediction, as a weighted mean over the positions."""
    dense, weights = lesson.probabilities.to(logits.device), lesson.weights.to(logits.device)
    logs = logits.float().log_softmax(-1).gather(-1, lesson.likeliest.to(logits.device))
    dense_rest, rest = ((1 - each.sum(-1)).clamp(min=1e-6) for each in (dense, logs.exp()))
    each = (dense.xlogy(dense) - dense * logs).sum(-1) + dense_rest * (dense_rest / rest).log()
    return (each * weights).sum() / weights.sum()


def distil(
    model: LanguageModel, coverage: Coverage, lessons: Sequence[Lesson], epochs: int, seed: int, checkpoint: Path
) -> Iterator[tuple[int, int, float]]:
    """Changes the model in place, and yields (steps done, steps in all, loss). It saves after each epoch."""
    weights = list({each.owner.get_parameter(each.attribute): None for each in coverage.matrices})
    masks = [weight != 0 for weight in weights]
    exact = nn.ParameterList(weight.detach().to(torch.float32, copy=True) for weight in weights)
    peaks = [PEAK_RATE * float(each.detach().square().mean().sqrt()) for each in exact]
    optimizer = torch.optim.Adam([{"params": [each]} for each in exact], betas=(0.9, 0.95), fused=True)
    steps = epochs * len(lessons)
    start = restore_training(checkpoint, exact, optimizer) if checkpoint.exists() else 0
    _copy(exact, weights)
    for step in range(start, steps):
        epoch, place = divmod(step, len(lessons))
        lesson = lessons[np.random.default_rng(seed_from(seed, epoch)).permutation(len(lessons))[place]]
        loss, gradients = _gradients(model, weights, lesson)
        if not math.isfinite(loss):
            raise RunError(f"The loss is not finite at step {step + 1} of the distillation. Try --dtype bfloat16.")
        for group, peak, gradient, mask in zip(optimizer.param_groups, peaks, gradients, masks, strict=True):
            group["lr"] = peak * one_cycle((step + 0.5) / steps)
            group["params"][0].grad = (gradient * mask).float()
        optimizer.step()
        _copy(exact, weights)
        if place == len(lessons) - 1 and step + 1 < steps:
            save_training(checkpoint, step + 1, exact, optimizer)
        yield step + 1, steps, loss


def _gradients(model: LanguageModel, weights: Sequence[Tensor], lesson: Lesson) -> tuple[float, Sequence[Tensor]]:
    try:
        for weight in weights:
            weight.requires_grad_(True)
        with torch.enable_grad():
            loss = divergence(model.logits(lesson.tokens), lesson)
            return loss.item(), torch.autograd.grad(loss, weights, materialize_grads=True)
    finally:
        for weight in weights:
            weight.requires_grad_(False)


@torch.no_grad()
def _copy(sources: nn.ParameterList, targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(rounded(source, target.dtype))
