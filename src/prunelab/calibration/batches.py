"""The data that a step calibrates on: images, windows of text or chat, or a model's own answers."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from prunelab.calibration.gradients import summed_in_parts
from prunelab.files import digest
from prunelab.hardware.devices import upload
from prunelab.models.inputs import Input, same_shapes, stacked, tensors_of
from prunelab.models.spelling import Spelling

ANSWER_WEIGHT = 4.0  # of a position that predicts an answer's token, against any other
PROXY_ROWS = 8
NO_TARGET = -100  # cross_entropy passes over it
BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}


def windows_a_batch(hardware: str, window: int) -> int:
    return max(1, BATCH_TOKENS[hardware] // window)


def predicting(inputs: Input) -> Tensor:
    """The tokens after each of which the model predicts the next."""
    return inputs if isinstance(inputs, Tensor) else inputs["decoder_input_ids"]


@dataclass(frozen=True)
class Batch:
    inputs: Input
    labels: Tensor | None = None  # None for tokens, which are their own labels

    def loss(self, logits: Tensor) -> Tensor:
        """Summed over the batch."""
        if self.labels is not None:
            return functional.cross_entropy(logits.float(), upload(self.labels, logits.device), reduction="sum")
        targets = upload(
            functional.pad(predicting(self.inputs)[:, 1:], (0, 1), value=NO_TARGET).flatten(), logits.device
        )
        return summed_in_parts(
            logits, lambda rows, part: functional.cross_entropy(rows, targets[part], reduction="sum")
        )


@dataclass(frozen=True)
class Calibration:
    inputs: Any  # a tensor with an image or a row of tokens each, or a list of examples, each a dict of tensors
    batch_size: int = 1  # for one block at a time
    gradient_batch_size: int = 1  # for the whole model and its gradients
    labels: Tensor | None = None
    lengths: Tensor | None = None  # where rows are conversations: shortest first, padded on the right
    is_answer: Tensor | None = None
    passages: tuple[str, ...] = ()  # that the conversations are about, so that no probe asks about them

    @staticmethod
    def of_conversations(rows: Sequence[tuple[Tensor, Tensor]], passages: tuple[str, ...]) -> "Calibration":
        """From each one's tokens, and which of them are an answer's."""
        tokens, is_answer = (pad_sequence([row[part] for row in rows], batch_first=True) for part in (0, 1))
        lengths = torch.tensor([len(row[0]) for row in rows])
        return Calibration(tokens, lengths=lengths, is_answer=is_answer, passages=passages)

    @property
    def is_token_rows(self) -> bool:
        """Whether it is a causal language model's: one tensor with a row of tokens for each example."""
        return isinstance(self.inputs, Tensor) and self.inputs.dim() == 2

    @property
    def fingerprint(self) -> str:
        marks = [None if each is None else each.tolist() for each in (self.lengths, self.is_answer)]
        return digest(self.inputs.tolist(), marks)

    def limited(self, batch_size: int) -> "Calibration":
        size, gradient_size = min(self.batch_size, batch_size), min(self.gradient_batch_size, batch_size)
        return replace(self, batch_size=size, gradient_batch_size=gradient_size)

    def halves(self) -> list["Calibration"]:
        """Every other example. A single one is in both."""
        parts = [slice(start, None, 2) for start in (0, int(len(self.inputs) > 1))]
        fields = {
            name: each
            for name in ("inputs", "labels", "lengths", "is_answer")
            if (each := getattr(self, name)) is not None
        }
        return [replace(self, **{name: each[part] for name, each in fields.items()}) for part in parts]

    def example(self, place: int) -> Input:
        return self.inputs[place] if self.lengths is None else self.inputs[place, : self.lengths[place]]

    def checksums(self) -> list[int]:
        """For each example."""
        examples = (tensors_of(self.example(place))[0] for place in range(len(self.inputs)))
        return [zlib.crc32(each.cpu().contiguous().flatten().view(torch.uint8).numpy().data) for each in examples]

    def places(self, size: int) -> list[list[int]]:
        """Of each batch's examples. It has no padding, so that no statistic depends on `size`: conversations go one
        by one, and texts by their lengths."""
        if not isinstance(self.inputs, Tensor):
            return same_shapes(self.inputs, size)
        return [each.tolist() for each in torch.arange(len(self.inputs)).split(size if self.lengths is None else 1)]

    def batches(self, size: int) -> list[Batch]:
        return [
            Batch(self._joined(each), None if self.labels is None else self.labels[each]) for each in self.places(size)
        ]

    def _joined(self, places: list[int]) -> Input:
        if not isinstance(self.inputs, Tensor):
            return stacked([self.inputs[place] for place in places])
        return self.inputs[places[0] : places[-1] + 1] if self.lengths is None else self.example(places[0])[None]

    def position_weights(self, place: int, answer_weight: float) -> Tensor:
        """For an example whose tokens the model predicts."""
        weights = torch.ones(len(predicting(self.example(place))))
        if self.is_answer is None:
            return weights
        return weights + (answer_weight - 1) * self.is_answer[place].roll(-1)[: len(weights)]

    def emphasis(self) -> list[Tensor]:
        """For each batch, how much each position's prediction counts; none where they all count alike."""
        rows = range(0 if self.is_answer is None else len(self.inputs))
        return [self.position_weights(place, ANSWER_WEIGHT)[None] for place in rows]

    def token_rows(self) -> list[Tensor]:
        examples = map(self.example, range(len(self.inputs)))
        if isinstance(self.inputs, Tensor):
            return list(examples)
        return [row for example in examples for name, row in example.items() if name.endswith("input_ids")]

    def spelled(self, spelling: Spelling) -> "Calibration":
        """For a model that has lost tokens. Windows keep their size."""
        if not isinstance(self.inputs, Tensor):
            return replace(self, inputs=[spelling.example(each) for each in self.inputs])
        rows = [spelling.row(row) for row in self.token_rows()]
        if self.is_answer is None:
            return replace(self, inputs=torch.stack([tokens[: self.inputs.shape[1]] for tokens, _ in rows]))
        marks = [each[origins[: spelling.limit]] for each, (_, origins) in zip(self.is_answer, rows, strict=True)]
        tokens = pad_sequence([tokens[: spelling.limit] for tokens, _ in rows], batch_first=True)
        lengths = torch.tensor(list(map(len, marks)))
        return replace(self, inputs=tokens, lengths=lengths, is_answer=pad_sequence(marks, batch_first=True))

    def plain(self, size: int) -> list[Input]:
        return [batch.inputs for batch in self.batches(size)]

    def weighted(self, size: int) -> tuple[list[Tensor], list[Tensor]]:
        """Batches of tokens, and a weight for each position. Padding has none."""
        if self.lengths is None or self.is_answer is None:
            return self.plain(size), list(torch.ones(self.inputs.shape).split(size))
        weights = 1 + (ANSWER_WEIGHT - 1) * self.is_answer.roll(-1, 1)
        weights = weights * (torch.arange(self.inputs.shape[1]) < self.lengths[:, None])
        ends = [int(part.max()) for part in self.lengths.split(size)]
        tokens, weighted = (
            [part[:, :end] for part, end in zip(each.split(size), ends, strict=True)] for each in (self.inputs, weights)
        )
        return tokens, weighted

    def proxy(self) -> tuple[list[Tensor], list[Tensor]]:
        """A few rows, and the tokens in them that a search should keep on top: the answers, or else all."""
        rows = self.plain(1)[:PROXY_ROWS]
        marks = (
            self.is_answer
            if self.is_answer is not None
            else (torch.arange(self.inputs.shape[1]) > 0).expand_as(self.inputs)
        )
        return rows, [marks[place : place + 1, : row.shape[1]] for place, row in enumerate(rows)]
