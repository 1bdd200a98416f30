"""The data that a step calibrates on: images, windows of text or chat, or a model's own answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from prunelab.calibration.gradients import summed_in_parts
from prunelab.checkpoints import checksum
from prunelab.files import digest
from prunelab.hardware.devices import upload
from prunelab.models.inputs import Input, batches_by_shape, stack_examples, tensors_of
from prunelab.models.tokenizer.mapping import TokenMapping
from prunelab.ranks import Ranks

ANSWER_WEIGHT = 4.0  # of a position that predicts an answer's token, against any other
NO_TARGET = -100  # cross_entropy ignores it.
BATCH_TOKENS = {"cpu": 1024, "gpu": 16384}
_padded = partial(pad_sequence, batch_first=True)


def windows_per_batch(hardware: str, window: int) -> int:
    return max(1, BATCH_TOKENS[hardware] // window)


def decoder_tokens(inputs: Input) -> Tensor:
    """Return the tokens that the decoder reads, after each of which it predicts the next."""
    return inputs if isinstance(inputs, Tensor) else inputs["decoder_input_ids"]


@dataclass(frozen=True)
class Batch:
    inputs: Input
    labels: Tensor | None = None  # None for tokens, which are their own labels

    def loss(self, logits: Tensor) -> Tensor:
        """Return the cross-entropy, summed over the batch."""
        loss = partial(functional.cross_entropy, reduction="sum")
        if self.labels is not None:
            return loss(logits.float(), upload(self.labels, logits.device))
        next_tokens = functional.pad(decoder_tokens(self.inputs)[:, 1:], (0, 1), value=NO_TARGET)
        targets = upload(next_tokens.flatten(), logits.device)
        return summed_in_parts(logits, lambda rows, part: loss(rows, targets[part]))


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
        """Build it from each conversation's tokens and the mask of its answers' tokens."""
        tokens, is_answer = (_padded([row[part] for row in rows]) for part in (0, 1))
        lengths = torch.tensor([len(row[0]) for row in rows])
        return Calibration(tokens, lengths=lengths, is_answer=is_answer, passages=passages)

    @property
    def is_token_rows(self) -> bool:
        """Whether it is a causal language model's: one tensor with a row of tokens for each example."""
        return isinstance(self.inputs, Tensor) and self.inputs.dim() == 2

    @property
    def fingerprint(self) -> str:
        masks = [None if mask is None else mask.tolist() for mask in (self.lengths, self.is_answer)]
        return digest(self.inputs.tolist(), masks)

    def with_max_batch(self, batch_size: int) -> "Calibration":
        size, gradient_size = min(self.batch_size, batch_size), min(self.gradient_batch_size, batch_size)
        return replace(self, batch_size=size, gradient_batch_size=gradient_size)

    def selected(self, indices: slice | Tensor) -> "Calibration":
        columns = {name: getattr(self, name) for name in ("inputs", "labels", "lengths", "is_answer")}
        return replace(self, **{name: column[indices] for name, column in columns.items() if column is not None})

    def sample(self, count: int, max_tokens: int) -> "Calibration":
        """Return at most so many rows of tokens, drawn at random. Windows of text are cut to `max_tokens`."""
        chosen = torch.randperm(len(self.inputs), generator=torch.Generator().manual_seed(0))[:count]
        data = self.selected(chosen)
        return replace(data, inputs=data.inputs[:, :max_tokens]) if self.lengths is None else data

    def halves(self) -> list["Calibration"]:
        """Split it into the even and the odd examples. A single example is in both."""
        return [self.selected(slice(start, None, 2)) for start in (0, min(1, len(self.inputs) - 1))]

    def example(self, index: int) -> Input:
        return self.inputs[index] if self.lengths is None else self.inputs[index, : self.lengths[index]]

    def checksums(self) -> list[int]:
        return [checksum(tensors_of(self.example(index))[0]) for index in range(len(self.inputs))]

    def batch_indices(self, size: int) -> list[list[int]]:
        """Return the indices of each batch's examples.

        No batch is padded, so that no statistic depends on `size`: conversations go one by one, and texts by length.
        """
        if not isinstance(self.inputs, Tensor):
            return batches_by_shape(self.inputs, size)
        return [part.tolist() for part in torch.arange(len(self.inputs)).split(size if self.lengths is None else 1)]

    def batches(self, size: int) -> list[Batch]:
        return [
            Batch(self._stacked(indices), None if self.labels is None else self.labels[indices])
            for indices in self.batch_indices(size)
        ]

    def input_batches(self, size: int) -> list[Input]:
        """Return the batches without their labels."""
        return [batch.inputs for batch in self.batches(size)]

    def _stacked(self, indices: list[int]) -> Input:
        if not isinstance(self.inputs, Tensor):
            return stack_examples([self.inputs[index] for index in indices])
        return self.inputs[indices[0] : indices[-1] + 1] if self.lengths is None else self.example(indices[0])[None]

    def position_weights(self, index: int, answer_weight: float) -> Tensor:
        """Return a weight for each position of an example: `answer_weight` where it predicts an answer, else 1."""
        weights = torch.ones(len(decoder_tokens(self.example(index))))
        if self.is_answer is None:
            return weights
        return weights.masked_fill(self.is_answer[index].roll(-1)[: len(weights)], answer_weight)

    def emphasis(self) -> list[Tensor]:
        """Return each batch's position weights, or none at all if every position counts alike."""
        if self.is_answer is None:
            return []
        return [self.position_weights(index, ANSWER_WEIGHT)[None] for index in range(len(self.inputs))]

    def weighted_batches(self, size: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return padded batches of tokens, and their position weights, which are 0 for the padding."""
        if self.is_answer is None:
            return self.input_batches(size), list(torch.ones(self.inputs.shape).split(size))
        rows, weights = self.token_rows(), [batch[0] for batch in self.emphasis()]
        parts = [slice(start, start + size) for start in range(0, len(rows), size)]
        return [_padded(rows[part]) for part in parts], [_padded(weights[part]) for part in parts]

    def token_rows(self) -> list[Tensor]:
        examples = map(self.example, range(len(self.inputs)))
        if isinstance(self.inputs, Tensor):
            return list(examples)
        return [row for example in examples for name, row in example.items() if name.endswith("input_ids")]

    def spelled(self, spelling: TokenMapping) -> "Calibration":
        """Return the same data in the tokens of a model whose vocabulary was pruned. Windows keep their size."""
        if not isinstance(self.inputs, Tensor):
            return replace(self, inputs=[spelling.example(example) for example in self.inputs])
        rows = [spelling.row(row) for row in self.token_rows()]
        if self.is_answer is None:
            return replace(self, inputs=torch.stack([tokens[: self.inputs.shape[1]] for tokens, _ in rows]))
        masks = [mask[origins[: spelling.limit]] for mask, (_, origins) in zip(self.is_answer, rows, strict=True)]
        tokens = _padded([tokens[: spelling.limit] for tokens, _ in rows])
        lengths = torch.tensor(list(map(len, masks)))
        return replace(self, inputs=tokens, lengths=lengths, is_answer=_padded(masks))


def calibration_of_first(calibration: Calibration | None, ranks: Ranks) -> Calibration:
    """Return the first rank's calibration of a language model, on every rank."""
    fields = vars(calibration) if calibration else {}
    tensors = ranks.tensors_from(0, {name: value for name, value in fields.items() if isinstance(value, Tensor)})
    sizes = ranks.value_from(0, {name: value for name, value in fields.items() if isinstance(value, int)})
    return calibration or Calibration(**{name: tensor.cpu() for name, tensor in tensors.items()} | sizes)
