"""Reading each passage once.

Each passage has one row of a key-value cache. Its questions, options, beams and samples are all appended to that
row, and a mask lets each token see only its own ancestors. So no cache is ever copied or reordered. Tokens go through
the linear layers packed end to end, and are padded only inside attention.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.models.devices import is_out_of_memory
from prunelab.probe.backends.tree import Node, PlainReader, checked_log_probs
from prunelab.probe.prompts import common_length

ATTENTION = "prunelab_tree"
PASS_TOKENS = {"cpu": 768, "gpu": 8192}
CPU_BAND_TOKENS = 96
_reader: ContextVar["BranchingReader"] = ContextVar("reader")


@dataclass
class Band:
    """Neighbouring tokens of a forward pass that go through attention in one call."""

    tokens: slice  # of the pass
    rows: slice  # of the cache
    row: Tensor  # of each token, within `rows`
    column: Tensor  # among its row's tokens in this band
    slot: Tensor
    visible: Tensor  # (rows, columns, slots)
    masks: dict[Any, Tensor] = field(default_factory=dict)


class BranchingReader(PlainReader):
    def __init__(self, module: Any) -> None:
        from transformers import AttentionInterface

        super().__init__(module)
        AttentionInterface.register(ATTENTION, _attend)
        self.pass_tokens = PASS_TOKENS["cpu" if self.device.type == "cpu" else "gpu"]
        self.pads = self.device.type != "cpu"
        self.windows_seen: set[int | None] = set()
        self._cache: dict[nn.Module, list[Tensor]] = {}
        self._slots: list[list[Node]] = []
        self._trunks: list[Node] = []
        self._bands: list[Band] = []
        self._capacity = 0

    def begin(self, groups: Sequence[Sequence[Sequence[int]]]) -> None:
        prompts = [prompt for group in groups for prompt in group]
        # What all prompts begin with is read once and copied. The ends stay apart: their logits are needed.
        shared = max(0, min(common_length(prompts), min(map(len, prompts)) - 4))
        self._cache, self._slots = {}, [[] for _ in groups]
        self._capacity = max(
            len(group[0]) + sum(len(p) - common_length([p, group[0]]) for p in group) for group in groups
        )
        self._trunks = [Node(row=row).extended(prompts[0][:shared]) for row in range(len(groups))]
        self._read([self._trunks[0]], [])
        for row, trunk in enumerate(self._trunks[1:], 1):
            self._slots[row] = trunk.path()
            for node, twin in zip(self._slots[row], self._slots[0], strict=True):
                node.visible = twin.visible
        for tensors in self._cache.values():
            for tensor in tensors:
                tensor[1:, :, :shared] = tensor[:1, :, :shared]

    def node(self, group: int, tokens: Sequence[int]) -> Node:
        trunk = self._trunks[group]
        root = trunk.path()[0].parent if trunk.parent else trunk
        assert root is not None
        return root.extended(tokens)

    @contextmanager
    def scratch(self, keep: Sequence[Node]) -> Iterator[None]:
        self._read(keep, [])
        marks = [len(slots) for slots in self._slots]
        yield
        for slots, mark in zip(self._slots, marks, strict=True):
            for node in slots[mark:]:
                node.visible = None
            del slots[mark:]

    def log_probs(self, nodes: Sequence[Node]) -> Tensor:
        return checked_log_probs(self._read(nodes, nodes))

    @torch.no_grad()
    def _read(self, nodes: Sequence[Node], wanted: Sequence[Node]) -> Tensor:
        """Bring the nodes and their ancestors into the cache; returns the logits after the `wanted` ones."""
        pending: dict[Node, None] = dict.fromkeys(wanted)  # one that was read before is read again for its logits
        for start in nodes:
            node = start if start not in pending else start.parent
            while node is not None and node.visible is None and node not in pending:
                pending[node] = None
                node = node.parent
        order, asked = sorted(pending, key=lambda each: (each.row, each.position)), set(wanted)
        parts = [order[start : start + self.pass_tokens] for start in range(0, len(order), self.pass_tokens)]
        logits = [self._forward(part, [place for place, each in enumerate(part) if each in asked]) for part in parts]
        if not wanted:
            return torch.empty(0)
        place_of = {node: place for place, node in enumerate(each for each in order if each in asked)}
        return (logits[0] if len(logits) == 1 else torch.cat(logits))[[place_of[node] for node in wanted]]

    def _forward(self, nodes: list[Node], keep: list[int]) -> Tensor:
        self._bands = [self._lay_out(nodes, part) for part in self._band_slices(nodes)]
        self.tokens_read += len(nodes)
        tokens, positions = torch.tensor(
            [[[n.token for n in nodes]], [[n.position for n in nodes]]], device=self.device
        )
        config, token = self.module.config, _reader.set(self)
        usual, config._attn_implementation = config._attn_implementation, ATTENTION
        try:
            places = torch.tensor(keep or [0], device=self.device)
            logits = self.module(
                input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=places
            ).logits
        finally:
            config._attn_implementation = usual
            _reader.reset(token)
        return logits[0, : len(keep)]

    def _band_slices(self, nodes: list[Node]) -> list[slice]:
        """A GPU pays for each call, so it takes one padded band. A CPU pays for padding, so it takes many."""
        if self.pads:
            return [slice(0, len(nodes))]
        edges = [0, *(place for place in range(1, len(nodes)) if nodes[place].row != nodes[place - 1].row), len(nodes)]
        starts = [start for first, end in pairwise(edges) for start in range(first, end, CPU_BAND_TOKENS)]
        return [slice(*pair) for pair in pairwise([*starts, len(nodes)])]

    def _lay_out(self, whole_pass: list[Node], part: slice) -> Band:
        nodes = whole_pass[part]
        rows = slice(nodes[0].row, nodes[-1].row + 1)
        before = [len(slots) for slots in self._slots]
        places, sights = [], []
        for node in nodes:
            slots = self._slots[node.row]
            assert node.parent is not None and node.parent.visible is not None
            places.append((node.row - rows.start, len(slots) - before[node.row], len(slots)))
            sights.append(node.parent.visible | 1 << len(slots))
            # A second reading must not take the place of the first, which may outlive it.
            slots.append(node if node.visible is None else Node(node.parent, node.token, node.row))
            slots[-1].visible = sights[-1]
        row, column, slot = np.array(places).T
        length = max(len(slots) for slots in self._slots[rows])
        packed = np.frombuffer(b"".join(each.to_bytes(-(-length // 8), "little") for each in sights), np.uint8)
        visible = np.zeros((rows.stop - rows.start, column.max() + 1, length), bool)
        visible[..., 0] = True  # padding must see something, or it turns into NaN
        visible[row, column] = np.unpackbits(packed.reshape(len(nodes), -1), axis=1, count=length, bitorder="little")
        here = partial(torch.as_tensor, device=self.device)
        return Band(part, rows, here(row), here(column), here(slot), here(visible))

    def _mask(self, band: Band, window: int | None, heads_per_key: int, like: Tensor) -> Tensor:
        key = (window, heads_per_key, like.device)
        if key not in band.masks:
            visible, length = band.visible, band.visible.shape[-1]
            if window is not None:
                keys = [([node.position for node in slots] + [0] * length)[:length] for slots in self._slots[band.rows]]
                positions = torch.tensor(keys, device=self.device, dtype=torch.int32)
                queries = positions.new_zeros(visible.shape[:2])
                queries[band.row, band.column] = positions[band.row, band.slot]
                visible = visible & (queries[..., None] - window < positions[:, None])
            mask = torch.zeros_like(visible, dtype=like.dtype).masked_fill_(~visible, -torch.inf)
            band.masks[key] = mask.repeat(1, heads_per_key, 1)[:, None].to(like.device)
        return band.masks[key]

    def _cache_of(self, layer: nn.Module, fresh: Sequence[Tensor]) -> list[Tensor]:
        """The layer's keys and values, with room for this pass."""
        length, old = max(map(len, self._slots)), self._cache.get(layer)
        if old is None or old[0].shape[2] < length:
            size = max(length, self._capacity) * 3 // 2 + 64
            # Padded bands read unused slots, which must not be NaN. The CPU never does, and so never touches them.
            make = Tensor.new_zeros if self.pads else Tensor.new_empty
            self._cache[layer] = [make(each, (len(self._slots), each.shape[1], size, each.shape[3])) for each in fresh]
            for grown, earlier in zip(self._cache[layer], old or [], strict=False):
                grown[:, :, : earlier.shape[2]] = earlier
        return self._cache[layer]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("s_aux") is not None:
            raise NotImplementedError("attention sinks")
        window, cap = options.get("sliding_window"), options.get("softcap")
        self.windows_seen.add(window)
        heads, key_heads, scale = query.shape[1], key.shape[1], options.get("scaling") or query.shape[-1] ** -0.5
        cache, outputs = self._cache_of(layer, (key, value)), []
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        for band in self._bands:
            rows, columns, length = band.visible.shape
            row, column, slot = (each.to(query.device) for each in (band.row, band.column, band.slot))
            keys, values = (each[band.rows, :, :length] for each in cache)
            keys[row, :, slot], values[row, :, slot] = key[band.tokens], value[band.tokens]
            padded = query.new_zeros(rows, heads, columns, query.shape[-1])
            padded[row, :, column] = query[band.tokens]
            # Query heads that share a key head are laid end to end, so that keys need no repeating.
            padded = padded.view(rows, key_heads, -1, query.shape[-1])
            mask = self._mask(band, window, heads // key_heads, query)
            if cap:
                scores = cap * torch.tanh(padded @ keys.mT * scale / cap) + mask
                output = scores.float().softmax(-1).to(values.dtype) @ values
            else:
                output = functional.scaled_dot_product_attention(padded, keys, values, mask, scale=scale)
            outputs.append(output.reshape(rows, heads, columns, -1)[row, :, column])
        return torch.cat(outputs)[None]


def _attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    return _reader.get().attend(layer, query, key, value, options), None


def reader_for(module: Any) -> PlainReader:
    """The branching reader if, on a small tree, it agrees with this model's own forward pass; else the plain one."""
    plain, branching = PlainReader(module), BranchingReader(module)
    config, answers = module.config.get_text_config(), []
    prompts = [[[3, 5, 7, 9, 11, 13, 2], [3, 5, 7, 4, 6, 8]], [[3, 10, 12, 14, 1, 9]]]
    for reader in (plain, branching):
        try:
            reader.begin(prompts)
            ends = [reader.node(group, prompt) for group, members in enumerate(prompts) for prompt in members]
            answers.append(torch.cat([reader.log_probs(ends), reader.log_probs([end.child(5) for end in ends])]))
        except Exception as error:
            if reader is plain or is_out_of_memory(error):
                raise
            return plain
    kinds = set(
        getattr(config, "layer_types", None) or ["sliding_attention"] * bool(getattr(config, "sliding_window", 0))
    )
    if not kinds <= {"full_attention", "sliding_attention"} or not branching.windows_seen:
        return plain
    if "sliding_attention" in kinds and not any(branching.windows_seen):
        return plain  # its window lives in the mask alone, where the small tree cannot show it
    tolerance = 1e-3 if module.dtype == torch.float32 else 0.1
    return (
        branching
        if (answers[0] - answers[1]).norm() <= tolerance * answers[0].std() * answers[0].numel() ** 0.5
        else plain
    )
