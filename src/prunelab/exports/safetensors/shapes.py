"""Which widths and heads a model's config can express, found by building the model from each candidate edit."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prunelab.errors import RunError
from prunelab.models.base import Model
from prunelab.models.configs import Edits, Key, settings_named, shapes_of
from prunelab.solvers.masks import cast_keeping_nonzeros
from prunelab.structure.cuts import apply_cuts, install, resizing
from prunelab.structure.head_sizes import FULL_SIZE, require_projections
from prunelab.structure.heads import KV_NAME
from prunelab.structure.layers import suppress_failure, weight_of

WIDTH_KEY = re.compile("intermediate|ffn|inner|d_?ff|mlp|feed_forward|laurel_rank|^hidden_dim$")
HEAD_COUNT_KEY = re.compile(r"^(n|num)_(attention_|query_|key_value_|kv_)?heads?$")
# For these keys, None means a multiple of the hidden size.
UNSET_WIDTHS = ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size")


class StockShape(NamedTuple):
    edits: Edits  # to the config
    widths: list[int] | None  # of each of `Model.resizable` after them; None if its config needs no other widths


def _built(model: Model, edits: Edits) -> nn.Module | None:
    with suppress_failure():  # Each family refuses a value in its own way.
        return model.built(edits)
    return None


def stock_shape(model: Model, edits: Edits | None = None, needed: Sequence[int] | None = None) -> StockShape:
    """Return the narrowest stock shape, after `edits`, that holds the `needed` widths, or else the model's own."""
    edits, is_plan = edits or {}, needed is not None
    built = model.built(edits)
    if not is_plan and shapes_of(built) == shapes_of(model.module):
        return StockShape(edits, None)
    needed = list(needed or (group.width for group in model.resizable))
    expected = shapes_of(built if is_plan else model.module)
    if (full := _widths(model, built, expected, needed)) is None:
        raise RunError(f"The config of {type(model.module).__name__} does not describe this model's shapes.")
    best = full
    for key, value in _width_edits(model, needed, full):
        if best == needed:
            break
        widths = _widths(model, _built(model, edits | {key: value}), expected, needed)
        if widths and sum(widths) < sum(best):
            edits, best = edits | {key: value}, widths
    return StockShape(edits, best)


def _widths(
    model: Model, built: nn.Module | None, expected: dict[str, tuple[int, ...]], needed: Sequence[int]
) -> list[int] | None:
    """Return the widths in `built`, or None if one is too narrow or if anything else has another shape there."""
    if built is None:
        return None
    shapes, groups = shapes_of(built), model.resizable
    free = model.tensor_names([module for group in groups for module in group.modules])
    fixed = expected.keys() - free
    if expected.keys() != shapes.keys() or any(shapes[name] != expected[name] for name in fixed):
        return None
    widths = [replace(group, consumer=built.get_submodule(group.name)).width for group in groups]
    return widths if all(width >= need for width, need in zip(widths, needed, strict=True)) else None


def _width_edits(model: Model, needed: Sequence[int], full: Sequence[int]) -> Iterator[tuple[Key, Any]]:
    groups = model.resizable
    ratio = max(need / len(group.weight) for group, need in zip(groups, needed, strict=True))
    # The libraries floor hidden size × ratio, hence the hair above it. A fused gate and up layer counts twice.
    ratios = [exact if exact.is_integer() else exact + 1e-9 for exact in (ratio, 2 * ratio)]
    if model.library == "timm":
        yield from ((("model_args", "mlp_ratio"), value) for value in ratios)
    for key, value in settings_named(model.edited_settings(), WIDTH_KEY):
        if key[-1] == "mlp_ratio" and isinstance(value, int):  # Dinov2 takes only whole multiples of the hidden size.
            yield from ((key, whole) for whole in range(math.ceil(ratio), value))
        elif key[-1] == "mlp_ratio":
            yield key, ratios[0]
        elif isinstance(value, list) and len(value) == len(model.blocks):
            by_block = {(group.block, width): need for group, width, need in zip(groups, full, needed, strict=True)}
            yield key, [by_block.get(pair, pair[1]) for pair in zip(model.blocks.values(), value, strict=True)]
        elif type(value) is int or (value is None and key[-1] in UNSET_WIDTHS):
            # One key may size only some of the groups, such as shared experts or one tower, or twice their width.
            pairs = zip(needed, full, strict=True)
            sized = [need * (value // width) for need, width in pairs if value and value in (width, 2 * width)]
            yield from ((key, width) for width in sorted(set(sized))[-2:] or [max(needed)])
            if sized and value not in (full[0], 2 * full[0]):
                yield key, max(needed)


def head_edits(model: Model, kept: Sequence[Tensor] | None = None) -> Edits | None:
    """Return the edits for the heads that are left, or that would be with `kept`. None means that no config can."""
    is_narrow = bool(model.narrow_heads)
    if not kept and not model.cut_heads and not is_narrow:  # This spares the search for heads.
        return {}
    groups = model.heads
    pairs = list(zip(groups, kept or [torch.arange(group.width) for group in groups], strict=True))
    # Each count is of query heads, and of key-value heads.
    counts = {
        ((len(heads), len(group.kv_group_ids[heads].unique())), group.layout.whole.counts) for group, heads in pairs
    }
    if all(new == old for new, old in counts) and not is_narrow:
        return {}
    if len(counts) > 1 or model.library == "timm" or groups[0].layout.quirk == "shares a bias":
        return None  # A config has one count for all blocks, and timm's decides the heads' size too.
    ((new, old),) = counts
    names = {module: name for name, module in model.module.named_modules()}
    wanted = shapes_of(model.built({})) | {
        f"{names[module]}.{name}": shape
        for group, heads in pairs
        for (module, name), shape in group.shapes(heads).items()
    }
    settings = dict(settings_named(model.edited_settings(), HEAD_COUNT_KEY))
    for table in dict.fromkeys(key[:-1] for key in settings):
        sides = {key: 1 if KV_NAME.search(key[-1]) else 0 for key in settings if key[:-1] == table}
        edits: Edits = {key: new[side] for key, side in sides.items() if settings[key] == old[side]}
        for candidate in (edits, edits | {(*table, "head_dim"): groups[0].layout.size}):
            if (built := _built(model, candidate)) is not None and shapes_of(built) == wanted:
                return candidate
    return None


def expresses_head_size(model: Model, size: int) -> bool:
    """Return whether one key of the model's config gives all its heads that size."""
    tables = {key[:-1] for key, _ in settings_named(model.edited_settings(), HEAD_COUNT_KEY)}
    if model.library == "timm" or len(tables) != 1:
        return False
    if (built := _built(model, {(*tables.pop(), "head_dim"): size})) is None:
        return False
    return all(weight_of(built.get_submodule(group.name)).shape[1] == group.width * size for group in model.heads)


def pad(model: Model, dtype: torch.dtype) -> list[str]:
    """Add heads and channels of zeros up to what the config can express, for --pad. Return notes on any."""
    notes = []
    if (edits := head_edits(model)) is None:
        notes.append(
            "--pad put zeros in place of what the heads lost, so pruning them saves nothing. "
            "The figures count those zeros."
        )
        for group in model.cut_heads:
            install(group.restored())
        if narrow := model.narrow_heads:
            for group in narrow:
                projections = require_projections(group, model.traced_pass)
                full = getattr(group.consumer, FULL_SIZE)
                scaled = projections.scaled_for(full)
                install([(layer, name, cast_keeping_nonzeros(value, dtype)) for layer, name, value in scaled])
                install(projections.resized(full))
            model.changed |= model.tensor_names([module for group in narrow for module in group.modules])
            model.forget_structure()
    widths = [group.width for group in model.resizable]
    if (stock := stock_shape(model, edits).widths or widths) != widths:
        apply_cuts(model.resizable, resizing(model.resizable, stock))
        added = sum(stock) - sum(widths)
        notes.append(f"--pad added {added:,} channels of zeros to the {sum(widths):,} kept. The figures count them.")
    return notes
