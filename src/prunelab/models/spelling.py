"""How a model that has lost tokens spells those of the model that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor


@dataclass(frozen=True)
class Spelling:
    pieces: Tensor  # the new ids of all old tokens, one after another
    lengths: Tensor  # for each old id
    kept: Tensor  # the old id of each new one
    limit: int  # the most tokens that the model reads

    @staticmethod
    def of(pieces: Sequence[Sequence[int]], kept: Tensor, limit: int) -> "Spelling":
        return Spelling(torch.tensor(list(chain(*pieces))), torch.tensor(list(map(len, pieces))), kept, limit)

    @cached_property
    def _starts(self) -> Tensor:
        return self.lengths.cumsum(0) - self.lengths

    def first(self, tokens: Tensor) -> Tensor:
        return self.pieces[self._starts[tokens]]

    def row(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The new tokens, and for each the place of the old one that it is a piece of."""
        lengths = self.lengths[tokens]
        origins = torch.arange(len(tokens)).repeat_interleave(lengths)
        within = torch.arange(len(origins)) - (lengths.cumsum(0) - lengths)[origins]
        return self.pieces[self._starts[tokens][origins] + within], origins

    def example(self, example: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of a model that takes several tensors. A text that grows past the limit keeps its closing token."""
        spelled = dict(example)
        for name in example.keys() & {"input_ids", "decoder_input_ids"}:
            tokens, origins = (torch.cat([each[:-1][: self.limit - 1], each[-1:]]) for each in self.row(example[name]))
            spelled[name] = tokens
            if name == "input_ids" and "token_type_ids" in example:
                spelled["token_type_ids"] = example["token_type_ids"][origins]
        return spelled

    def then(self, later: "Spelling") -> "Spelling":
        pieces, origins = later.row(self.pieces)
        owners = torch.arange(len(self.lengths)).repeat_interleave(self.lengths)
        return Spelling(
            pieces, owners[origins].bincount(minlength=len(self.lengths)), self.kept[later.kept], self.limit
        )
