"""The narrowest widths that a model's config can express, found by building the model from each candidate."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from prunelab.errors import RunError
from prunelab.models.base import Model
from prunelab.models.configs import Edits, Key, settings_named, shapes_of

WIDTH_KEY = re.compile("intermediate|ffn|inner|d_?ff|mlp|feed_forward|laurel_rank|^hidden_dim$")
UNSET_WIDTHS = (
    "intermediate_size",
    "ffn_dim",
    "n_inner",
    "ffn_hidden_size",
)  # None means a multiple of the hidden size


@dataclass(frozen=True)
class StockShape:
    edits: Edits  # to the config
    widths: list[int] | None  # of each of `Model.resizable` after them; None if its config needs no other widths


def stock_shape(model: Model, edits: Edits | None = None, needed: Sequence[int] | None = None) -> StockShape:
    """After these `edits`, for the widths that the model has, or else for those `needed`."""
    edits, is_plan = edits or {}, needed is not None
    built = model.built(edits)
    if not is_plan and shapes_of(built) == shapes_of(model.module):
        return StockShape(edits, None)
    needed = list(needed or (group.width for group in model.resizable))
    expected = shapes_of(built if is_plan else model.module)
    if (widths := _widths(model, built, expected, needed)) is None:
        raise RunError(f"The config of {type(model.module).__name__} does not describe this model's shapes.")
    best = StockShape(edits, widths)
    for key, value in _candidates(model, needed, widths):
        if best.widths == needed:
            break
        try:
            found = _widths(model, model.built(best.edits | {key: value}), expected, needed)
        except Exception:  # the library refuses the value, each in its own way
            continue
        if found and sum(found) < sum(best.widths or []):
            best = StockShape(best.edits | {key: value}, found)
    return best


def _widths(
    model: Model, built: nn.Module, expected: dict[str, tuple[int, ...]], needed: Sequence[int]
) -> list[int] | None:
    """None if a group is too narrow in `built`, or if anything else has another shape there."""
    theirs, groups = shapes_of(built), model.resizable
    free = model.tensor_names([each for group in groups for each in group.modules])
    if expected.keys() != theirs.keys() or any(theirs[name] != expected[name] for name in expected.keys() - free):
        return None
    widths = [replace(group, consumer=built.get_submodule(group.name)).width for group in groups]
    return widths if all(width >= need for width, need in zip(widths, needed, strict=True)) else None


def _candidates(model: Model, needed: Sequence[int], full: Sequence[int]) -> Iterator[tuple[Key, Any]]:
    groups = model.resizable
    ratio = max(need / len(group.weight) for group, need in zip(groups, needed, strict=True))
    # The libraries floor hidden size × ratio, hence the hair above it. A fused gate and up layer counts twice.
    ratios = [each if each.is_integer() else each + 1e-9 for each in (ratio, 2 * ratio)]
    if model.library == "timm":
        yield from ((("model_args", "mlp_ratio"), each) for each in ratios)
    for key, value in settings_named(model.edited_settings(), WIDTH_KEY):
        if key[-1] == "mlp_ratio" and isinstance(value, int):  # Dinov2 takes only whole multiples of the hidden size
            yield from ((key, each) for each in range(math.ceil(ratio), value))
        elif key[-1] == "mlp_ratio":
            yield key, ratios[0]
        elif isinstance(value, list) and len(value) == len(model.blocks):
            by_block = {(group.block, width): need for group, width, need in zip(groups, full, needed, strict=True)}
            yield key, [by_block.get(pair, pair[1]) for pair in zip(model.blocks.values(), value, strict=True)]
        elif type(value) is int or (value is None and key[-1] in UNSET_WIDTHS):
            # One key may size only some of the groups, such as shared experts or one tower, or twice their width.
            pairs = zip(needed, full, strict=True)
            sized = [need * (value // width) for need, width in pairs if value and value in (width, 2 * width)]
            yield from ((key, each) for each in sorted(set(sized))[-2:] or [max(needed)])
            if sized and value not in (full[0], 2 * full[0]):
                yield key, max(needed)
