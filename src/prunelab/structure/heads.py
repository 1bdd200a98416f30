"""Attention heads: which rows of which tensors each one owns, and cutting them out."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunelab.hardware.devices import upload
from prunelab.structure.cuts import ABSENT, Changes, Cut, Group, resized
from prunelab.structure.layers import is_transposed, weight_of

PRUNED_HEADS = "pruned_heads"  # the attribute of an output projection that holds its `HeadLayout`, once some are cut
KV_NAME = re.compile("kv|key_value")
ALL_HEADS_SIZE = re.compile("all_head|(inner|attn|embed|q|kv)_?(dim|size)|split_size|hidden_size|^dim$")
# Some attentions take their count of heads from the config as they run. T5's are given one bias for all blocks.
Quirk = Literal["plain", "reads the config", "shares a bias"]


@dataclass(frozen=True)
class HeadRows:
    """Which head reads which row, along one axis of a tensor."""

    module: str  # within the attention
    name: str
    axis: int
    read: Tensor  # (heads, rows) of booleans

    def of(self, heads: Tensor) -> Tensor:
        """Return a mask of the rows that stay with these heads."""
        return self.read[heads].any(0) | ~self.read.any(0)


@dataclass(frozen=True)
class HeadLayout:
    """An attention as its config builds it, and the heads that it has left."""

    size: int  # of a head, in the output projection's inputs
    kv_group_ids: Tensor  # for each head, the index of its key-value group
    rows: tuple[HeadRows, ...]
    attention: str  # within the block: the module that holds all of it
    mixer: str  # within the attention: the module that calls the projections of queries, keys and values
    output_count: int  # the length of the mixer's tuple of outputs, or 0 for a tensor
    attributes: dict[str, dict[str, int]]  # by module, except the layers: its integer attributes, such as num_heads
    kept: Tensor
    quirk: Quirk = "plain"

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of query heads and of key-value heads."""
        return len(self.kept), len(self.kv_group_ids[self.kept].unique())

    @property
    def whole(self) -> "HeadLayout":
        return replace(self, kept=torch.arange(len(self.kv_group_ids)))


@dataclass(frozen=True, eq=False)
class HeadGroup(Group):
    """The heads that one output projection reads."""

    layout: HeadLayout

    @property
    def heads(self) -> HeadLayout:
        return getattr(self.consumer, PRUNED_HEADS, None) or self.layout.whole

    @property
    def attention(self) -> nn.Module:
        return self.block.get_submodule(self.layout.attention)

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return (*dict.fromkeys(self.attention.get_submodule(rows.module) for rows in self.layout.rows), self.consumer)

    @property
    def weight(self) -> Tensor:
        return weight_of(self.consumer).unflatten(1, (len(self.heads.kept), self.layout.size))

    @property
    def unit_norms(self) -> Tensor:
        """The norm of the weights that read each head."""
        return self.weight.float().square().sum((0, 2)).sqrt()

    @property
    def kv_group_ids(self) -> Tensor:
        """The index of the key-value group of each head that is left."""
        return self.layout.kv_group_ids[self.heads.kept]

    def changes(self, cut: Cut) -> Changes:
        """Return the cut's changes. Each key-value group that stays must keep as many heads as the others."""
        now, device = self.heads, self.weight.device
        new = replace(now, kept=now.kept[cut.kept])
        changes = Changes()
        for rows, module, tensor in self._tensors():
            chosen = rows.of(new.kept)[rows.of(now.kept)].nonzero()[:, 0]
            changes.append((module, rows.name, tensor.index_select(rows.axis, upload(chosen, device))))
        return changes + self.bias_changes(cut.shift) + self._layout_changes(new, self.weight_after(cut))

    def restored(self) -> Changes:
        """Return the changes that restore the config's shapes, with zeros where heads were."""
        now, device, changes = self.heads, self.weight.device, Changes()
        for rows, module, tensor in self._tensors():
            places = upload(rows.of(now.kept).nonzero()[:, 0], device)
            shape = resized(tensor.shape, rows.axis, rows.read.shape[1])
            changes.append((module, rows.name, tensor.new_zeros(shape).index_copy_(rows.axis, places, tensor)))
        weight = self.weight.new_zeros(len(self.weight), len(now.kv_group_ids), now.size)
        weight.index_copy_(1, upload(now.kept, device), self.weight)
        return changes + self._layout_changes(now.whole, weight)

    def shapes(self, kept: Tensor) -> dict[tuple[nn.Module, str], tuple[int, ...]]:
        """Return the shapes of the tensors that a cut to these heads would leave."""
        heads = self.heads.kept[kept]
        shapes = {
            (module, rows.name): resized(tensor.shape, rows.axis, int(rows.of(heads).sum()))
            for rows, module, tensor in self._tensors()
        }
        shape = (len(self.weight), len(kept) * self.layout.size)
        return shapes | {(self.consumer, "weight"): shape[::-1] if is_transposed(self.consumer) else shape}

    def _tensors(self) -> Iterator[tuple[HeadRows, nn.Module, Tensor]]:
        for rows in self.layout.rows:
            module = self.attention.get_submodule(rows.module)
            yield rows, module, getattr(module, rows.name).detach()

    def _layout_changes(self, new: HeadLayout, weight: Tensor) -> Changes:
        """Return the changes to the consumer's weight, and to the attention's sizes and forward pass."""
        changes, mixer = self.reading(weight.flatten(1)), self.attention.get_submodule(new.mixer)
        is_whole, whole = len(new.kept) == len(new.kv_group_ids), new.whole
        changes.append((self.consumer, PRUNED_HEADS, ABSENT if is_whole else new))
        if not len(new.kept):
            inner = self.consumer if self.consumer in set(mixer.modules()) else None
            return [*changes, (mixer, "forward", partial(_without_heads, inner, new.output_count))]
        slices_bias = new.quirk == "shares a bias" and not is_whole
        changes.append((mixer, "forward", partial(_on_own_bias, mixer, new.kept) if slices_bias else ABSENT))
        for path, attributes in new.attributes.items():
            module = self.attention.get_submodule(path)
            changes += [(module, name, size) for name, size in _sizes(attributes, whole, new).items()]
            if new.quirk == "reads the config" and (config := getattr(module, "config", None)) is not None:
                config = config.shared if isinstance(config, _OwnConfig) else config
                new_config = config if is_whole else _OwnConfig(config, _sizes(vars(config), whole, new))
                changes.append((module, "config", new_config))
        return changes


def _sizes(attributes: dict[str, Any], old: HeadLayout, new: HeadLayout) -> dict[str, int]:
    """Return the attributes that count heads, with their new values."""
    (queries, keys), (new_queries, new_keys), sizes = old.counts, new.counts, {}
    for name, value in attributes.items():
        before, after = (keys, new_keys) if KV_NAME.search(name) else (queries, new_queries)
        if type(value) is not int:
            continue
        if re.search("group|n_rep", name):
            before, after = queries // keys, new_queries // new_keys
        elif ALL_HEADS_SIZE.search(name):
            before, after = before * old.size, after * old.size
        elif "head" not in name or re.search("dim|size", name):
            continue
        if value == before:
            sizes[name] = after
    return sizes


class _OwnConfig:
    """The model's config, but for one attention's counts."""

    def __init__(self, shared: Any, counts: dict[str, int]) -> None:
        self.__dict__.update(counts, shared=shared)

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):  # These are asked of an empty instance while it is copied.
            raise AttributeError(name)
        return getattr(self.shared, name)


def _on_own_bias(mixer: nn.Module, kept: Tensor, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(type(mixer).forward).bind(mixer, *args, **kwargs)
    whole = call.arguments["position_bias"]
    call.arguments["position_bias"] = sliced = whole[:, upload(kept, whole.device)]
    outputs = type(mixer).forward(*call.args, **call.kwargs)
    return tuple(whole if output is sliced else output for output in outputs)


def _without_heads(consumer: nn.Module | None, output_count: int, *args: Any, **kwargs: Any) -> Any:
    nothing = (args[0] if args else kwargs["hidden_states"])[..., :0]
    output = nothing if consumer is None else consumer(nothing)
    return (output, *[None] * (output_count - 1)) if output_count else output
