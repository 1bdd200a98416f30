"""What the dense model gives for each example, and how far a pruned model is from that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunelab.calibration.batches import Calibration, predicting
from prunelab.calibration.gradients import row_parts, summed_in_parts
from prunelab.calibration.streams import outputs_of
from prunelab.hardware.devices import upload
from prunelab.models.base import Model
from prunelab.models.inputs import Input, same_shapes, stacked
from prunelab.models.spelling import Spelling
from prunelab.progress import Progress
from prunelab.structure.layers import is_layer

ANSWER_WEIGHT = 16.0
LIKELIEST = 32  # tokens or classes kept of each dense prediction; all others count as one
STAGE = "Reading the dense predictions"


@dataclass(frozen=True)
class TeacherExample:
    """An example or a batch, and the dense model's outputs for it.

    `targets` has `likeliest`, `probabilities` and `weights` of a prediction, and `vector`: an embedding, or what a
    classifier's head reads.
    """

    inputs: Input
    targets: dict[str, Tensor]


@contextmanager
def _head_inputs(model: Model) -> Iterator[list[Tensor]]:
    read: list[Tensor] = []
    if model.output != "classes":
        yield read
        return
    head = list(filter(is_layer, model.module.modules()))[-1]
    with head.register_forward_pre_hook(lambda _, args: read.append(args[0].flatten(1))):
        yield read


def prediction(logits: Tensor) -> dict[str, Tensor]:
    rows, count = logits.flatten(0, -2), min(LIKELIEST, logits.shape[-1] - 1)
    parts = [rows[part].float().softmax(-1).topk(count) for part in row_parts(len(rows))]
    probabilities, likeliest = (
        torch.cat(each).cpu().view(*logits.shape[:-1], count) for each in zip(*parts, strict=True)
    )
    return {"likeliest": likeliest, "probabilities": probabilities}


@torch.no_grad()
def teacher_examples(
    model: Model, calibration: Calibration, size: int, device: torch.device, progress: Progress
) -> list[TeacherExample]:
    places, examples = calibration.places(size), {}
    with _head_inputs(model) as read:
        for own, output in zip(
            places, outputs_of(model, calibration.plain(size), device, progress, STAGE), strict=True
        ):
            targets = {"vector": output.float().cpu()} if model.output == "vector" else prediction(output)
            targets |= {"vector": read.pop().float().cpu()} if read else {}
            del output
            for row, place in enumerate(own):
                examples[place] = TeacherExample(
                    calibration.example(place), {name: each[row] for name, each in targets.items()}
                )
                if model.output == "tokens":
                    examples[place].targets["weights"] = calibration.position_weights(place, ANSWER_WEIGHT)
    return [examples[place] for place in sorted(examples)]


def spelled(example: TeacherExample, spelling: Spelling) -> TeacherExample:
    """For a student that has lost tokens. Where the teacher would say one of them, it is to say that one's pieces."""
    given, targets = example.inputs, example.targets
    inputs = spelling.row(given)[0][: spelling.limit] if isinstance(given, Tensor) else spelling.example(given)
    if "weights" not in targets:
        return TeacherExample(inputs, targets)
    tokens, origins = (each[: len(predicting(inputs))] for each in spelling.row(predicting(given)))
    likeliest = spelling.first(targets["likeliest"].clamp(max=len(spelling.lengths) - 1))[origins]
    # Tokens that now begin alike pool their probability in the first of them.
    firsts = (likeliest[:, :, None] == likeliest[:, None, :]).byte().argmax(-1)
    probabilities = torch.zeros(likeliest.shape).scatter_add_(1, firsts, targets["probabilities"][origins])
    inside = (origins[:-1] == origins[1:]).nonzero()[:, 0]
    likeliest[inside, 0], probabilities[inside] = tokens[inside + 1], torch.eye(likeliest.shape[1])[0]
    origins[inside] = (origins[inside] - 1).clamp(min=0)  # it weighs as much as predicting that token did
    return TeacherExample(
        inputs, {"likeliest": likeliest, "probabilities": probabilities, "weights": targets["weights"][origins]}
    )


def batched(examples: Sequence[TeacherExample], size: int) -> list[TeacherExample]:
    """Only rows of next-token predictions are padded, on the right and with no weight."""

    def joined(places: Sequence[int]) -> TeacherExample:
        own = [examples[place] for place in places]
        inputs: Any = [each.inputs for each in own]
        targets = {name: _padded([each.targets[name] for each in own]) for name in own[0].targets}
        return TeacherExample(_padded(inputs) if isinstance(inputs[0], Tensor) else stacked(inputs), targets)

    if isinstance(examples[0].inputs, Tensor) and "weights" in examples[0].targets:
        return [joined(each.tolist()) for each in torch.arange(len(examples)).split(size)]
    named = [{"inputs": each.inputs} if isinstance(each.inputs, Tensor) else each.inputs for each in examples]
    return list(map(joined, same_shapes(named, size)))


def _padded(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)


def loss_of(model: Model, batch: TeacherExample) -> Tensor:
    with _head_inputs(model) as read:
        output = model.logits(batch.inputs)
    if model.output == "vector":
        return relative_error(output, batch.targets["vector"])
    loss = divergence(output, batch.targets)
    return loss + relative_error(read[-1], batch.targets["vector"]) if read else loss


def relative_error(given: Tensor, wanted: Tensor) -> Tensor:
    wanted = upload(wanted, given.device)
    return (given.float() - wanted).square().mean() / wanted.square().mean().clamp(min=1e-30)


def divergence(logits: Tensor, targets: dict[str, Tensor]) -> Tensor:
    """Kullback-Leibler, from the dense prediction, as a weighted mean over the positions."""
    weights = targets.get("weights", torch.ones(logits.shape[:-1])).flatten()
    probabilities, likeliest = (
        upload(targets[name].flatten(0, -2), logits.device) for name in ("probabilities", "likeliest")
    )
    shares = upload(weights / weights.sum(), logits.device)

    def of_rows(rows: Tensor, part: slice) -> Tensor:
        dense, logs = probabilities[part], rows.log_softmax(-1).gather(-1, likeliest[part])
        dense_rest, rest = ((1 - each.sum(-1)).clamp(min=1e-6) for each in (dense, logs.exp() * (dense > 0)))
        each = (dense.xlogy(dense) - dense * logs).sum(-1) + dense_rest * (dense_rest / rest).log()
        return (each * shares[part]).sum()

    return summed_in_parts(logits, of_rows)
