"""Choosing the reader that suits a model and its device."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from prunelab.hardware.devices import free_bytes, is_out_of_memory, upload
from prunelab.probe.backends.branching import BranchingReader
from prunelab.probe.backends.plain import PlainReader
from prunelab.probe.backends.shapes import ExactShapes, FixedShapes, next_power
from prunelab.probe.backends.tree import Node, Reader

SMALL_TREE = ([[3, 5, 7, 9, 11, 13, 2], [3, 5, 7, 4, 6, 8]], [[3, 10, 12, 14, 1, 9]])
SMALL_SHAPES = FixedShapes(call_slots=32, least_slots=32)


def reader_for(module: Any) -> Reader:
    """The branching reader if, on a small tree, it agrees with this model's own forward pass; else the plain one."""
    plain = PlainReader(module)
    on_cpu = plain.device.type == "cpu"
    branching, expected = BranchingReader(module, ExactShapes() if on_cpu else SMALL_SHAPES), _on_small_tree(plain)
    try:
        got = _on_small_tree(branching)
    except Exception as error:  # whatever the model's own code makes of another attention
        if is_out_of_memory(error):
            raise
        return plain
    tolerance = (1e-3 if module.dtype == torch.float32 else 0.1) * expected.std() * expected.numel() ** 0.5
    if not _shows_its_windows(module, branching.windows_seen) or not (expected - got).norm() <= tolerance:
        return plain
    return branching if on_cpu else BranchingReader(module, _shapes_within_memory(branching))


def _on_small_tree(reader: Reader) -> Tensor:
    roots = [Node(group=group) for group in range(len(SMALL_TREE))]
    ends = [root.extended(prompt) for root, prompts in zip(roots, SMALL_TREE, strict=True) for prompt in prompts]
    after = {node: row for nodes, logits in reader.read(ends, ends) for node, row in zip(nodes, logits, strict=True)}
    each = upload(range(len(ends)), reader.device)
    further = reader.extend(each, torch.full_like(each, 5), each >= 0)
    return torch.cat([torch.stack([after[end] for end in ends]), *further]).float().log_softmax(-1)


def _shows_its_windows(module: Any, windows: set[int | None]) -> bool:
    """False also for a window that lives in the model's mask alone, where the small tree cannot show it."""
    config = module.config.get_text_config()
    slides = bool(getattr(config, "sliding_window", 0))
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"] * slides)
    if not windows or not kinds <= {"full_attention", "sliding_attention"}:
        return False
    return "sliding_attention" not in kinds or any(windows)


def _shapes_within_memory(tried: BranchingReader) -> FixedShapes:
    """The cache is never smaller than one call of attention, so that takes a quarter of the free memory at most."""
    cache, usual = tried.cache, FixedShapes()
    slot_bytes = sum(each.nbytes for layer in cache.layers.values() for each in layer) // (cache.rows * cache.slots)
    return replace(usual, call_slots=min(usual.call_slots, next_power(2, free_bytes(tried.device) // (8 * slot_bytes))))
