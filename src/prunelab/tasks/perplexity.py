"""Perplexity as the pruning papers compute it: whole windows that do not overlap, each read from scratch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prunelab.calibration.batches import Batch, Calibration
from prunelab.calibration.streams import can_replay, each_block, streams
from prunelab.data.overlap import seen_windows
from prunelab.errors import InputError, RunError
from prunelab.models.base import Model, ReadsText
from prunelab.models.placement import whole_on
from prunelab.progress import SILENT, Progress


def perplexity(
    model: Model, windows: Tensor, device: torch.device, progress: Progress = SILENT, stage: str = ""
) -> float:
    return perplexity_from(total_loss(model, windows.split(1), device, progress, stage), windows)


def unseen_windows(windows: Tensor, calibrations: Sequence[Calibration], progress: Progress) -> Tensor:
    """Return the windows that share no text with the calibration, which would flatter the pruned model."""
    seen = seen_windows(windows.numpy(), [row for each in calibrations for row in each.inputs.cpu().numpy()])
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


def perplexity_from(loss: float, windows: Tensor) -> float:
    return math.exp(min(loss / windows[:, 1:].numel(), 700))


def bits_per_byte(loss: float, windows: Tensor, tokenizer: Any) -> float:
    """Of the text that `windows` hold by this tokenizer, but for each one's first token, which is given."""
    size = sum(
        len(text.encode()) for text in tokenizer.batch_decode(windows[:, 1:], clean_up_tokenization_spaces=False)
    )
    return loss / math.log(2) / size


def retokenised(windows: Tensor, tokenizer: Any, model: ReadsText) -> list[Tensor]:
    """The same texts in the model's own tokens. One that outgrows its positions goes on in another row."""
    texts, limit = tokenizer.batch_decode(windows, clean_up_tokenization_spaces=False), model.position_limit
    rows = model.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return [torch.tensor([row[start : start + limit]]) for row in rows for start in range(0, len(row) - 1, limit - 1)]


@torch.no_grad()
def total_loss(model: Model, rows: Sequence[Tensor], device: torch.device, progress: Progress, stage: str) -> float:
    """In nats. With one block on the device at a time, unless the blocks share state."""
    blocks, total = list(model.blocks.values()), 0.0
    if can_replay(model, blocks):
        with streams(model, blocks, rows, device, before_batch=progress.check_stop) as (stream,):
            for index in each_block(stream):
                progress.stage(stage, index, len(blocks))
                stream.advance()
            total = sum(float(Batch(row).loss(stream.finish(place))) for place, row in enumerate(rows))
    else:
        with whole_on(model, device):
            for place, row in enumerate(rows):
                progress.stage(stage, place, len(rows))
                total += float(Batch(row).loss(model.logits(row)))
    if not math.isfinite(total):
        raise RunError("The model's loss is not finite. Try --dtype bfloat16 or float32.")
    return total
