"""The plain way to read a tree of tokens: a path at a time."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from prunelab.hardware.devices import upload
from prunelab.probe.backends.tree import Node

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release of transformers and by family


class PlainReader:
    """For any model, through its own cache where it has one. Slow, and the reference for the branching reader."""

    def __init__(self, module: Any) -> None:
        self.module, self.device = module, module.get_input_embeddings().weight.device
        self.tokens_read = 0
        accepted = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "past_key_values")
        self._frontier: list[tuple[Tensor, Any]] = []  # tokens, and the model's cache of them

    def read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[list[Node], Tensor]]:
        unread, self._frontier = set(wanted), []
        for place, node in enumerate([*starts, *sorted(wanted, key=lambda each: -each.position)]):
            if place < len(starts) or node in unread:
                logits, cache = self._forward(tokens := upload(node.tokens(), self.device))
                self._frontier += [(tokens, cache)] * (place < len(starts))
                if passed := [each for each in node.path() if each in unread]:
                    unread -= set(passed)
                    yield passed, logits[upload([each.position for each in passed], logits.device)]

    def start_from(self, starts: Sequence[Node]) -> None:
        paths = [upload(start.tokens(), self.device) for start in starts]
        self._frontier = [(tokens, self._forward(tokens)[1]) for tokens in paths]

    def extend(self, parents: Tensor, tokens: Tensor, live: Tensor) -> Iterator[Tensor]:
        earlier, self._frontier, rows = self._frontier, [], []
        for parent, token in zip(parents.masked_fill(~live, -1).tolist(), tokens.split(1), strict=True):
            if parent >= 0:
                whole, cache = torch.cat([earlier[parent][0], token]), earlier[parent][1]
                logits, cache = self._forward(whole if cache is None else token, copy.deepcopy(cache))
                self._frontier.append((whole, cache))
                rows.append(logits[-1].clone())
        if rows:
            yield torch.stack(rows)

    @torch.no_grad()
    def _forward(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        self.tokens_read += len(tokens)
        given = {} if cache is None else {self._cache_name: cache}
        output = self.module(input_ids=tokens[None], use_cache=True, **given)
        return output.logits[0], next((output[name] for name in CACHE_NAMES if name in output), None)
