"""Attention over a tree's cache, which stands in for a model's own during a forward pass."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.probe.backends.cache import TreeCache
from prunelab.probe.backends.shapes import Attention, ForwardPass


@dataclass
class TreeAttention:
    cache: TreeCache
    tokens: ForwardPass
    _prepared: dict[tuple[int | None, int, torch.device], Attention] = field(default_factory=dict)

    @property
    def windows(self) -> set[int | None]:
        """Those that the layers have asked for."""
        return {window for window, _, _ in self._prepared}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("s_aux") is not None:
            raise NotImplementedError("attention sinks")
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        keys, values = self.cache.store(layer, self.tokens.row, self.tokens.slot, [key, value])
        query, window = query.unflatten(1, (key.shape[1], -1)), options.get("sliding_window")
        if (kind := (window, query.shape[2], query.device)) not in self._prepared:
            self._prepared[kind] = self.cache.shapes.attention(self.tokens, self._mask(window, query), query.shape[2])
        kernel = partial(_kernel, options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"))
        return self._prepared[kind](kernel, query, keys, values).flatten(1, 2)[None]

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        visible = self.tokens.visible
        if window is not None:
            visible = visible & (self.tokens.position[:, None] - window < self.cache.positions[self.tokens.row])
        return torch.full_like(visible, -torch.inf, dtype=like.dtype).masked_fill_(visible, 0).to(like.device)


def _kernel(scale: float, cap: float | None, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = cap * torch.tanh(queries @ keys.mT * scale / cap) + mask
    return scores.float().softmax(-1).to(values.dtype) @ values
