"""Merging a ViT's tokens as its blocks go (ToMe: Bolya et al., 2023)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from prunelab.structure.layers import forward_hooks


@dataclass
class Merger:
    """What the blocks of one model share during a forward pass."""

    counts: list[int]  # of tokens that go after each block
    prefix: int  # class and register tokens, which stay
    sizes: dict[int, Tensor] = field(default_factory=dict)  # before each block: how many patches a token stands for
    places: dict[int, Tensor] = field(default_factory=dict)  # and where each of the first block's tokens now is

    def __deepcopy__(self, memo: dict[int, Any]) -> "Merger":
        return Merger(list(self.counts), self.prefix)


class WeightedAttention(TorchFunctionMode):
    """Attention in which a token draws as much as the patches that it stands for would. It records its inputs."""

    def __init__(self, sizes: Tensor | None) -> None:
        super().__init__()
        self.sizes, self.qkv = sizes, list[Tensor]()  # queries, keys and values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            self.qkv += [tensor.detach() for tensor in args[:3]]
            if self.sizes is not None:
                bias = self.sizes.log()[:, None, None].to(args[0].dtype)
                mask = kwargs.get("attn_mask")
                kwargs = kwargs | {"attn_mask": bias if mask is None else mask + bias}
        return func(*args, **kwargs)


def _merging_forward(merger: Merger, index: int, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    is_merged = any(merger.counts[:index])
    sizes, places = (merger.sizes.get(index), merger.places.get(index)) if is_merged else (None, None)
    if sizes is not None and torch.compiler.is_compiling():
        args = tuple(map(_unless_mask, args))
        kwargs = {name: _unless_mask(value) for name, value in kwargs.items()}
    with WeightedAttention(sizes) as attention:
        output = type(block).forward(block, *args, **kwargs)
    hidden = output[0] if isinstance(output, tuple) else output
    if count := merger.counts[index]:
        sizes = torch.ones_like(hidden[..., 0], dtype=torch.float32) if sizes is None else sizes
        features, importance = hidden.detach(), sizes
        if attention.qkv:  # A block may have lost its attention.
            features, importance = _as_attention_sees(attention.qkv, sizes, merger.prefix)
        hidden, sizes, moves = merged(hidden, sizes, features, importance, count, merger.prefix)
        places = moves if places is None else moves.gather(1, places)
    if sizes is not None and places is not None:
        merger.sizes[index + 1], merger.places[index + 1] = sizes, places
        if index == len(merger.counts) - 1:  # A pooling or per-patch head needs a token for each patch.
            hidden = _tokens_at(hidden, places)
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def _unless_mask(argument: Any) -> Any:
    """Drop the mask that transformers gives a traced block. It hides nothing, and is sized for the unmerged tokens."""
    return None if isinstance(argument, Tensor) and argument.dim() == 4 else argument


def _as_attention_sees(qkv: list[Tensor], sizes: Tensor, prefix: int) -> tuple[Tensor, Tensor]:
    """Return each token's keys and values, and the geometric mean of its size and the class token's attention."""
    queries, keys, values = qkv[:3]
    features = torch.cat([keys, values], 1).transpose(1, 2).flatten(2)
    if not prefix:
        return features, sizes
    products = (queries[:, :, :1] @ keys.mT)[:, :, 0]
    scores = products.float() * keys.shape[-1] ** -0.5
    attention = (scores + sizes.log()[:, None]).softmax(-1).mean(1)
    return features, (attention * sizes + 1e-12).sqrt()


def merged(
    hidden: Tensor, sizes: Tensor, features: Tensor, importance: Tensor, count: int, prefix: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge the `count` cheapest pairs, and return the new tokens, their sizes, and each old token's new place.

    Every other token looks for its cheapest partner among the rest. A pair costs the cosine distance of its features,
    weighted by importance as in Ward's clustering.
    """
    features, length = functional.normalize(features.float(), dim=-1), hidden.shape[1]
    distances = 1 - features[:, prefix::2] @ features[:, prefix + 1 :: 2].mT
    inverse = 1 / importance
    pair_inverses = inverse[:, prefix::2, None] + inverse[:, None, prefix + 1 :: 2]
    costs, partners = (distances / pair_inverses).min(-1)
    chosen = costs.topk(count, largest=False).indices
    leaving = prefix + 2 * chosen
    joined = prefix + 1 + 2 * partners.gather(1, chosen)
    stays = torch.ones_like(sizes, dtype=torch.long).scatter(1, leaving, torch.zeros_like(leaving))
    staying = (stays * torch.arange(length, 0, -1, device=stays.device)).topk(length - count).indices
    moves = stays.cumsum(1) - 1
    targets = moves.gather(1, joined)
    moves = moves.scatter(1, leaving, targets)
    totals = torch.zeros_like(sizes[:, : length - count]).scatter_add(1, moves, sizes)
    shares = (sizes / totals.gather(1, moves)).to(hidden.dtype)
    kept, added = (_tokens_at(hidden, part) * shares.gather(1, part)[..., None] for part in (staying, leaving))
    lands = targets[:, None] == torch.arange(length - count, device=targets.device)[:, None]
    return kept + lands.to(added.dtype) @ added, totals, moves


def _tokens_at(hidden: Tensor, places: Tensor) -> Tensor:
    """Gather whole rows at a time, since onnxruntime's `gather` and `scatter` move one number after another."""
    starts = torch.arange(hidden.shape[0], device=hidden.device)[:, None] * hidden.shape[1]
    return functional.embedding(places + starts, hidden.flatten(0, 1))


def merger_of(blocks: Sequence[nn.Module]) -> Merger | None:
    forward = blocks[0].__dict__.get("forward") if blocks else None
    return forward.args[0] if isinstance(forward, partial) and forward.func is _merging_forward else None


@torch.no_grad()
def patch_shares(blocks: Sequence[nn.Module], run: Callable[[], object]) -> dict[nn.Module, float]:
    """Return the share of the patches that each block sees in `run`. It is empty if the blocks merge no tokens."""
    if not (merger := merger_of(blocks)):
        return {}
    seen: list[int] = []
    with forward_hooks(blocks, lambda _, args: seen.append(args[0].shape[1] - merger.prefix), before=True):
        run()
    return {block: count / seen[0] for block, count in zip(blocks, seen, strict=False)}


def set_merging(blocks: Sequence[nn.Module], counts: Sequence[int], prefix: int) -> None:
    """Merge so many tokens after each block. Counts of zero switch merging off."""
    merger = Merger(list(counts), prefix)
    for index, block in enumerate(blocks):
        block.__dict__.pop("forward", None)
        if any(counts):
            block.__dict__["forward"] = partial(_merging_forward, merger, index, block)


@contextmanager
def merging_disabled(blocks_of: Callable[[], Sequence[nn.Module]]) -> Iterator[None]:
    """Switch merging off, for work that compares two models' tokens. `blocks_of()` may give fewer blocks afterwards."""
    blocks = blocks_of()
    if (merger := merger_of(blocks)) is None:
        yield
        return
    counts = dict(zip(blocks, merger.counts, strict=True))
    set_merging(blocks, [], 0)
    try:
        yield
    finally:
        if merger_of(blocks := blocks_of()) is None:
            set_merging(blocks, [counts[block] for block in blocks], merger.prefix)
