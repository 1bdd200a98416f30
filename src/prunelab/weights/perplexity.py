"""Perplexity as the pruning papers compute it: whole windows that do not overlap, each read from scratch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from prunelab.errors import RunError
from prunelab.models.language import LanguageModel
from prunelab.weights.driver import each_block, streams


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    """Summed over the batch."""
    targets = tokens[:, 1:].flatten().to(logits.device)
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")


def perplexity(
    model: LanguageModel, windows: Tensor, device: torch.device, on_block: Callable[[int, int], None] = lambda *_: None
) -> float:
    """With one block on the device at a time."""
    with streams(model, windows.split(1), device) as (stream,):
        for index, _ in each_block(model, device):
            stream.advance(lambda: on_block(index, len(model.blocks)))  # noqa: B023 (called at once)
        total = sum(float(next_token_loss(stream.finish(place), stream.batches[place])) for place in range(len(stream)))
    if not math.isfinite(total):
        raise RunError("The model's loss is not finite. Try --dtype bfloat16 or float32.")
    return math.exp(min(total / windows[:, 1:].numel(), 700))
