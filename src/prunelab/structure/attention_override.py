"""Putting a function in place of a transformers model's attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from prunelab.structure.layers import overridden

NAME = "prunelab"
# From a layer, its queries, keys and values as (batch, heads, tokens, size), and its options, to (batch, tokens, heads,
# size). It gets no mask.
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

_current: ContextVar[Attend] = ContextVar("attention")


@contextmanager
def custom_attention(module: Any, attend: Attend) -> Iterator[None]:
    from transformers import AttentionInterface

    AttentionInterface.register(NAME, _attend)
    outer = _current.set(attend)
    try:
        with overridden(module.config, "_attn_implementation", NAME):
            yield
    finally:
        _current.reset(outer)


def _attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    return _current.get()(layer, query, key, value, options), None
