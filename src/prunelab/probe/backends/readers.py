"""The plain reader, and the check against it that decides whether a model can take the branching one."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from prunelab.hardware.devices import free_bytes, upload
from prunelab.probe.backends.branching import BranchingReader
from prunelab.probe.backends.shapes import ExactShapes, FixedShapes, next_power
from prunelab.probe.backends.tree import Node, Reader
from prunelab.structure.layers import suppress_failure

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # It varies by family and by release of transformers.
SMALL_TREE = ([[3, 5, 7, 9, 11, 13, 2], [3, 5, 7, 4, 6, 8]], [[3, 10, 12, 14, 1, 9]])
SMALL_SHAPES = FixedShapes(call_slots=32, least_slots=32)


class PlainReader:
    """A slow reader for any model: one path at a time, through the model's own cache where it has one."""

    def __init__(self, module: Any) -> None:
        self.module, self.device = module, module.get_input_embeddings().weight.device
        self.tokens_read = 0
        accepted = inspect.signature(module.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "past_key_values")
        self._frontier: list[tuple[Tensor, Any]] = []  # Each sequence has its tokens and the model's cache of them.

    def read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[list[Node], Tensor]]:
        unread, self._frontier = set(wanted), []
        for index, end in enumerate([*starts, *sorted(wanted, key=lambda node: -node.position)]):
            if index >= len(starts) and end not in unread:
                continue
            tokens = upload(end.tokens(), self.device)
            logits, cache = self._forward(tokens)
            if index < len(starts):
                self._frontier.append((tokens, cache))
            if passed := [node for node in end.path() if node in unread]:
                unread -= set(passed)
                yield passed, logits[upload([node.position for node in passed], logits.device)]

    def start_from(self, starts: Sequence[Node]) -> None:
        paths = [upload(start.tokens(), self.device) for start in starts]
        self._frontier = [(tokens, self._forward(tokens)[1]) for tokens in paths]

    def extend(self, parents: Tensor, tokens: Tensor, live: Tensor) -> Iterator[Tensor]:
        earlier, self._frontier, rows = self._frontier, [], []
        for parent, token in zip(parents.masked_fill(~live, -1).tolist(), tokens.split(1), strict=True):
            if parent >= 0:
                sequence, cache = torch.cat([earlier[parent][0], token]), earlier[parent][1]
                logits, cache = self._forward(sequence if cache is None else token, copy.deepcopy(cache))
                self._frontier.append((sequence, cache))
                rows.append(logits[-1].clone())
        if rows:
            yield torch.stack(rows)

    @torch.no_grad()
    def _forward(self, tokens: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        self.tokens_read += len(tokens)
        options = {} if cache is None else {self._cache_name: cache}
        output = self.module(input_ids=tokens[None], use_cache=True, **options)
        return output.logits[0], next((output[name] for name in CACHE_NAMES if name in output), None)


def reader_for(module: Any) -> Reader:
    """Return the branching reader if it agrees with the model's own forward pass on a small tree, or else the plain."""
    plain = PlainReader(module)
    on_cpu = plain.device.type == "cpu"
    branching, expected = BranchingReader(module, ExactShapes() if on_cpu else SMALL_SHAPES), _on_small_tree(plain)
    tolerance = (1e-3 if module.dtype == torch.float32 else 0.1) * expected.std() * expected.numel() ** 0.5
    agrees = False
    with suppress_failure():  # The model's own code may fail on another attention.
        agrees = bool((expected - _on_small_tree(branching)).norm() <= tolerance)
    if not (agrees and _shows_its_windows(module, branching.windows_seen)):
        return plain
    return branching if on_cpu else BranchingReader(module, _shapes_within_memory(branching))


def _on_small_tree(reader: Reader) -> Tensor:
    roots = [Node(group=group) for group in range(len(SMALL_TREE))]
    ends = [root.extended(prompt) for root, prompts in zip(roots, SMALL_TREE, strict=True) for prompt in prompts]
    after = {node: row for nodes, logits in reader.read(ends, ends) for node, row in zip(nodes, logits, strict=True)}
    parents = upload(range(len(ends)), reader.device)
    further = reader.extend(parents, torch.full_like(parents, 5), parents >= 0)
    return torch.cat([torch.stack([after[end] for end in ends]), *further]).float().log_softmax(-1)


def _shows_its_windows(module: Any, windows: set[int | None]) -> bool:
    """Return whether the layers told attention of their windows. The small tree cannot show one in a mask."""
    config = module.config.get_text_config()
    default = ["sliding_attention"] if getattr(config, "sliding_window", 0) else []
    kinds = set(getattr(config, "layer_types", None) or default)
    if not windows or not kinds <= {"full_attention", "sliding_attention"}:
        return False
    return "sliding_attention" not in kinds or any(windows)


def _shapes_within_memory(tried: BranchingReader) -> FixedShapes:
    """Limit one call of attention to a quarter of the free memory, since the cache is never smaller than that."""
    cache = tried.cache
    slot_bytes = sum(each.nbytes for layer in cache.layers.values() for each in layer) // (cache.rows * cache.slots)
    affordable = next_power(2, free_bytes(tried.device) // (8 * slot_bytes))
    return FixedShapes(call_slots=min(FixedShapes.call_slots, affordable))
