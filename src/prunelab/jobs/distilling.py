"""An optional last step of `auto`: the pruned model learns the dense one's predictions on its own answers."""

from pathlib import Path

import psutil
import torch

from prunelab.errors import InputError
from prunelab.jobs.context import Context
from prunelab.jobs.own_answers import OwnAnswers
from prunelab.models.devices import free_bytes
from prunelab.models.language import LanguageModel, visiting
from prunelab.weights.distil import Lesson, distil, lesson_from
from prunelab.weights.driver import each_block, streams
from prunelab.weights.matrices import Coverage

CONVERSATIONS_A_STEP = 2  # not the batch size, which differs between devices and would change the result
ANSWER_WEIGHT = 16.0


def check_room(needed: int, device: torch.device) -> None:
    free = free_bytes(device) if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"Method auto's distillation needs {needed / 2**30:.1f} GiB on {device}, where {free / 2**30:.1f} are "
            "free. Use --distil-epochs 0 to prune one block at a time without it."
        )


def lessons_of(context: Context, dense: LanguageModel, answers: OwnAnswers) -> list[Lesson]:
    batches, weights = answers.batches(CONVERSATIONS_A_STEP, ANSWER_WEIGHT)
    with streams(dense, batches, context.device, before_batch=context.check_stop) as (stream,):
        for index, _ in each_block(dense, context.device):
            context.progress("Reading the dense predictions", index, len(dense.blocks))
            stream.advance()
        return [lesson_from(stream.finish(place), batches[place], weights[place]) for place in range(len(stream))]


def teach(
    context: Context, pruned: LanguageModel, coverage: Coverage, lessons: list[Lesson], epochs: int, checkpoints: Path
) -> None:
    checkpoint = checkpoints / "distillation.safetensors"
    with visiting(pruned.module, context.device):
        for step, steps, loss in distil(pruned, coverage, lessons, epochs, context.spec.seed, checkpoint):
            context.emit("loss", step=step, loss=loss)
            context.progress("Distilling", step, steps)
