"""Perplexity as the pruning papers compute it: whole windows that do not overlap, each read from scratch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prunelab.calibration.batches import Batch, Calibration
from prunelab.calibration.block_loop import outputs_of
from prunelab.data.overlap import seen_windows
from prunelab.errors import InputError, RunError
from prunelab.models.base import Model, TextModel
from prunelab.progress import SILENT, Progress


def perplexity(
    model: Model, windows: Tensor, device: torch.device, progress: Progress = SILENT, stage: str = ""
) -> float:
    loss = _total_loss(model, windows.split(1), device, progress, stage)
    return math.exp(min(loss / windows[:, 1:].numel(), 700))


def bits_per_byte(
    model: TextModel, windows: Tensor, tokenizer: Any, device: torch.device, progress: Progress, stage: str
) -> float:
    """Return the loss in bits for each byte of the windows, which are in the tokens of the original's `tokenizer`."""
    rows = _retokenised(windows, tokenizer, model) if model.spelling else windows.split(1)
    texts = tokenizer.batch_decode(windows[:, 1:], clean_up_tokenization_spaces=False)  # A first token is given.
    return _total_loss(model, rows, device, progress, stage) / math.log(2) / sum(len(text.encode()) for text in texts)


@torch.no_grad()
def _total_loss(model: Model, rows: Sequence[Tensor], device: torch.device, progress: Progress, stage: str) -> float:
    """Return the cross-entropy in nats, summed over every token but each row's first."""
    # A loop over `zip` would hold one row's logits while the next are computed.
    outputs = outputs_of(model, rows, device, progress, stage)
    total = sum(map(lambda logits, row: float(Batch(row).loss(logits)), outputs, rows))
    if not math.isfinite(total):
        raise RunError("The model's loss is not finite. Try --dtype bfloat16 or float32.")
    return total


def _retokenised(windows: Tensor, tokenizer: Any, model: TextModel) -> list[Tensor]:
    """Return the same texts in the model's own tokens. One that outgrows the context goes on in another row."""
    texts = tokenizer.batch_decode(windows, clean_up_tokenization_spaces=False)
    limit = model.position_limit
    rows = model.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return [torch.tensor([row[start : start + limit]]) for row in rows for start in range(0, len(row) - 1, limit - 1)]


def unseen_windows(windows: Tensor, calibrations: Sequence[Calibration], progress: Progress) -> Tensor:
    """Return the windows that share no text with the calibration, which would flatter the pruned model."""
    seen = seen_windows(windows.numpy(), [row for data in calibrations for row in data.inputs.cpu().numpy()])
    if seen.all():
        raise InputError(
            f"All {len(windows):,} windows of the perplexity text also calibrate the pruning, so none is left to test "
            "on. Give --perplexity another text, or lower --calibration-samples."
        )
    if seen.any():
        progress.note(
            f"Perplexity leaves out {seen.sum():,} of its {len(windows):,} windows, since their text also calibrates "
            "the pruning."
        )
    return windows[torch.from_numpy(~seen)]
