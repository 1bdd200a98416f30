"""Perplexity as the pruning papers compute it: whole windows that do not overlap, each read from scratch."""

import math

import torch
from torch import Tensor

from prunelab.calibration.batches import Batch
from prunelab.calibration.streams import can_replay, each_block, streams
from prunelab.errors import RunError
from prunelab.models.base import Model
from prunelab.models.placement import whole_on
from prunelab.progress import SILENT, Progress


@torch.no_grad()
def perplexity(
    model: Model, windows: Tensor, device: torch.device, progress: Progress = SILENT, stage: str = ""
) -> float:
    """With one block on the device at a time, unless the blocks share state."""
    blocks, rows, total = list(model.blocks.values()), windows.split(1), 0.0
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
    return math.exp(min(total / windows[:, 1:].numel(), 700))
