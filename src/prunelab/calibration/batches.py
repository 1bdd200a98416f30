"""The data that a step calibrates on: images, windows of text or chat, or a model's own answers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from prunelab.files import digest
from prunelab.models.devices import upload
from prunelab.models.gradients import summed_in_parts

ANSWER_WEIGHT = 4.0  # of a position that predicts an answer's token, against any other
PROXY_ROWS = 8
NO_TARGET = -100  # cross_entropy passes over it
BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}


def windows_a_batch(hardware: str, window: int) -> int:
    return max(1, BATCH_TOKENS[hardware] // window)


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor | None = None  # None for tokens, which are their own labels

    def loss(self, logits: Tensor) -> Tensor:
        """Summed over the batch."""
        if self.labels is not None:
            return functional.cross_entropy(logits.float(), upload(self.labels, logits.device), reduction="sum")
        targets = upload(functional.pad(self.inputs[:, 1:], (0, 1), value=NO_TARGET).flatten(), logits.device)
        return summed_in_parts(
            logits, lambda rows, part: functional.cross_entropy(rows, targets[part], reduction="sum")
        )


@dataclass(frozen=True)
class Calibration:
    inputs: Tensor  # an image or a row of tokens each
    batch_size: int = 1  # for one block at a time
    gradient_batch_size: int = 1  # for the whole model and its gradients
    labels: Tensor | None = None
    lengths: Tensor | None = None  # where rows are conversations: shortest first, padded on the right
    is_answer: Tensor | None = None
    passages: tuple[str, ...] = ()  # that the conversations are about, so that no probe asks about them

    @property
    def fingerprint(self) -> str:
        marks = [None if each is None else each.tolist() for each in (self.lengths, self.is_answer)]
        return digest(self.inputs.tolist(), marks)

    def limited(self, batch_size: int) -> "Calibration":
        return replace(self, batch_size=min(self.batch_size, batch_size))

    def batches(self, size: int) -> list[Batch]:
        """Free of padding, so that no statistic depends on `size`: conversations go one by one."""
        if self.lengths is not None:
            return [Batch(row[None, :length]) for row, length in zip(self.inputs, self.lengths.tolist(), strict=True)]
        parts = [slice(start, start + size) for start in range(0, len(self.inputs), size)]
        return [Batch(self.inputs[part], None if self.labels is None else self.labels[part]) for part in parts]

    def plain(self, size: int) -> list[Tensor]:
        return [batch.inputs for batch in self.batches(size)]

    def weighted(self, size: int, answer_weight: float = ANSWER_WEIGHT) -> tuple[list[Tensor], list[Tensor]]:
        """Batches of tokens, and a weight for each position. Padding has none."""
        if self.lengths is None or self.is_answer is None:
            return self.plain(size), list(torch.ones(self.inputs.shape).split(size))
        weights = 1 + (answer_weight - 1) * self.is_answer.roll(-1, 1)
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
