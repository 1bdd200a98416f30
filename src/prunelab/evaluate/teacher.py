"""The original model as a teacher: its outputs for each example, and a student's loss against them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunelab.calibration.batches import Calibration, decoder_tokens
from prunelab.calibration.block_loop import outputs_of
from prunelab.calibration.gradients import row_parts, summed_in_parts
from prunelab.evaluate.kl import top_k_kl
from prunelab.hardware.devices import upload
from prunelab.models.base import Model
from prunelab.models.inputs import Input, batches_by_shape, stack_examples
from prunelab.models.tokenizer.mapping import TokenMapping
from prunelab.progress import Progress
from prunelab.structure.layers import forward_hooks, is_layer

ANSWER_WEIGHT = 16.0
LIKELIEST = 32  # This many tokens or classes are kept of each prediction, and all others count as one.
STAGE = "Reading the original's predictions"


@dataclass(frozen=True)
class TeacherExample:
    """An example or a batch, and the teacher's outputs for it.

    `targets` has `likeliest`, `probabilities` and `weights` of a prediction, and `vector`: an embedding, or what a
    classifier's head reads.
    """

    inputs: Input
    targets: dict[str, Tensor]


@contextmanager
def _head_inputs(model: Model) -> Iterator[list[Tensor]]:
    """Collect what a classifier's head reads in each forward pass. For any other model the list stays empty."""
    features: list[Tensor] = []
    head = list(filter(is_layer, model.module.modules()))[-1:] if model.output == "classes" else []
    with forward_hooks(head, lambda _, args: features.append(args[0].flatten(1)), before=True):
        yield features


def top_k_targets(logits: Tensor) -> dict[str, Tensor]:
    """Return the likeliest tokens or classes at each position, and their probabilities."""
    rows = logits.flatten(0, -2)
    count = min(LIKELIEST, logits.shape[-1] - 1)
    parts = [rows[part].float().softmax(-1).topk(count) for part in row_parts(len(rows))]
    shape = (*logits.shape[:-1], count)
    probabilities, likeliest = (torch.cat(column).cpu().view(shape) for column in zip(*parts, strict=True))
    return {"likeliest": likeliest, "probabilities": probabilities}


@torch.no_grad()
def teacher_examples(
    model: Model, calibration: Calibration, size: int, device: torch.device, progress: Progress, stage: str = STAGE
) -> list[TeacherExample]:
    outputs = outputs_of(model, calibration.input_batches(size), device, progress, stage)
    examples = {}
    with _head_inputs(model) as features:
        for indices, output in zip(calibration.batch_indices(size), outputs, strict=True):
            batch = {"vector": output.float().cpu()} if model.output == "vector" else top_k_targets(output)
            if features:
                batch["vector"] = features.pop().float().cpu()
            del output
            for row, index in enumerate(indices):
                targets = {name: tensor[row] for name, tensor in batch.items()}
                if model.output == "tokens":
                    targets["weights"] = calibration.position_weights(index, ANSWER_WEIGHT)
                examples[index] = TeacherExample(calibration.example(index), targets)
    return [examples[index] for index in sorted(examples)]


def retokenised_example(example: TeacherExample, spelling: TokenMapping) -> TeacherExample:
    """Retokenise an example for a smaller vocabulary. In place of a lost token, the student is to write its pieces."""
    given, targets = example.inputs, example.targets
    inputs = spelling.row(given)[0][: spelling.limit] if isinstance(given, Tensor) else spelling.example(given)
    if "weights" not in targets:
        return TeacherExample(inputs, targets)
    tokens, origins = (row[: len(decoder_tokens(inputs))] for row in spelling.row(decoder_tokens(given)))
    likeliest = spelling.first(targets["likeliest"].clamp(max=len(spelling.lengths) - 1))[origins]
    # Tokens that now begin alike pool their probability in the first of them.
    firsts = (likeliest[:, :, None] == likeliest[:, None, :]).byte().argmax(-1)
    probabilities = torch.zeros(likeliest.shape).scatter_add_(1, firsts, targets["probabilities"][origins])
    inside = (origins[:-1] == origins[1:]).nonzero()[:, 0]
    likeliest[inside, 0] = tokens[inside + 1]
    probabilities[inside] = torch.eye(likeliest.shape[1])[0]
    origins[inside] = (origins[inside] - 1).clamp(min=0)  # A piece weighs as much as predicting its token did.
    weights = targets["weights"][origins]
    return TeacherExample(inputs, {"likeliest": likeliest, "probabilities": probabilities, "weights": weights})


def batched(examples: Sequence[TeacherExample], size: int) -> list[TeacherExample]:
    """Join examples into batches. Only rows of next-token predictions are padded, on the right and with no weight."""
    padded = partial(pad_sequence, batch_first=True)

    def joined(indices: Sequence[int]) -> TeacherExample:
        members = [examples[index] for index in indices]
        inputs: Any = [member.inputs for member in members]
        targets = {name: padded([member.targets[name] for member in members]) for name in members[0].targets}
        return TeacherExample(padded(inputs) if isinstance(inputs[0], Tensor) else stack_examples(inputs), targets)

    if isinstance(examples[0].inputs, Tensor) and "weights" in examples[0].targets:
        return [joined(indices.tolist()) for indices in torch.arange(len(examples)).split(size)]
    named = [{"inputs": item.inputs} if isinstance(item.inputs, Tensor) else item.inputs for item in examples]
    return list(map(joined, batches_by_shape(named, size)))


def distillation_loss(model: Model, batch: TeacherExample) -> Tensor:
    """Return the distillation loss: the KL divergence, and the relative error of an embedding or a head's input."""
    with _head_inputs(model) as features:
        output = model.logits(batch.inputs)
    if model.output == "vector":
        return _relative_error(output, batch.targets["vector"])
    loss = weighted_kl(output, batch.targets)
    return loss + _relative_error(features[-1], batch.targets["vector"]) if features else loss


def _relative_error(output: Tensor, target: Tensor) -> Tensor:
    target = upload(target, output.device)
    return (output.float() - target).square().mean() / target.square().mean().clamp(min=1e-30)


def weighted_kl(logits: Tensor, targets: dict[str, Tensor]) -> Tensor:
    """Return the KL divergence from the teacher's predictions, as a weighted mean over the positions."""
    weights = targets.get("weights", torch.ones(logits.shape[:-1])).flatten()
    probabilities, likeliest = (
        upload(targets[name].flatten(0, -2), logits.device) for name in ("probabilities", "likeliest")
    )
    shares = upload(weights / weights.sum(), logits.device)

    def summed_kl(rows: Tensor, part: slice) -> Tensor:
        log_probs = rows.log_softmax(-1).gather(-1, likeliest[part])
        return (top_k_kl(probabilities[part], log_probs) * shares[part]).sum()

    return summed_in_parts(logits, summed_kl)
