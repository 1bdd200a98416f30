"""The mapping from the original vocabulary to a cut one, in which a removed token becomes several smaller ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor


@dataclass(frozen=True)
class TokenMapping:
    pieces: Tensor  # the new ids of all old tokens, one after another
    lengths: Tensor  # the number of pieces of each old token
    kept: Tensor  # the old id of each new one
    limit: int  # the maximum number of tokens in one input

    @staticmethod
    def of(pieces: Sequence[Sequence[int]], kept: Tensor, limit: int) -> "TokenMapping":
        lengths = torch.tensor(list(map(len, pieces)))
        return TokenMapping(torch.tensor(list(chain(*pieces))), lengths, kept, limit)

    @cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def first(self, tokens: Tensor) -> Tensor:
        """Return the first piece of each old token."""
        return self.pieces[self._starts[tokens]]

    def row(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new tokens of a text, and for each the index of the old token that it is a piece of."""
        lengths = self.lengths[tokens]
        origins = torch.arange(len(tokens)).repeat_interleave(lengths)
        within = torch.arange(len(origins)) - (lengths.cumsum(0) - lengths)[origins]
        return self.pieces[self._starts[tokens][origins] + within], origins

    def example(self, example: dict[str, Tensor]) -> dict[str, Tensor]:
        """Retokenise an example of named tensors. A text that grows past the limit keeps its closing token."""
        spelled = dict(example)
        for name in example.keys() & {"input_ids", "decoder_input_ids"}:
            tokens, origins = map(self._truncated, self.row(example[name]))
            spelled[name] = tokens
            if name == "input_ids" and "token_type_ids" in example:
                spelled["token_type_ids"] = example["token_type_ids"][origins]
        return spelled

    def _truncated(self, row: Tensor) -> Tensor:
        return row if len(row) <= self.limit else torch.cat([row[: self.limit - 1], row[-1:]])

    def then(self, later: "TokenMapping") -> "TokenMapping":
        """Compose this mapping with that of a later cut."""
        pieces, origins = later.row(self.pieces)
        owners = torch.arange(len(self.lengths)).repeat_interleave(self.lengths)
        lengths = owners[origins].bincount(minlength=len(self.lengths))
        return TokenMapping(pieces, lengths, self.kept[later.kept], self.limit)
