"""The narrowest widths that a model's config can express, found by building the model from each candidate."""

import copy
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from prunelab.errors import RunError
from prunelab.files import Json, read_json, write_json
from prunelab.models.base import Model
from prunelab.models.layers import weight_of

WIDTH_KEY = re.compile("intermediate|ffn|inner|d_?ff|mlp|feed_forward|laurel_rank")
UNSET_WIDTHS = (
    "intermediate_size",
    "ffn_dim",
    "n_inner",
    "ffn_hidden_size",
)  # None means a multiple of the hidden size
Key = tuple[str, ...]  # a path into nested configs


@dataclass(frozen=True)
class StockShape:
    edits: dict[Key, Any]  # to the config
    widths: list[int] | None  # of each group after them; None if the model has the shapes that it came with


def stock_shape(model: Model) -> StockShape:
    config = model.source.config if model.source else _own_config(model)
    built = _built(model, config)
    if _shapes(built) == _shapes(model.module):
        return StockShape({}, None)
    if (widths := _widths(model, built)) is None:
        raise RunError(f"The config of {type(model.module).__name__} does not describe this model's shapes.")
    best, full = StockShape({}, widths), widths
    for key, value in _candidates(model, full):
        try:
            found = _widths(model, _built(model, edited(config, best.edits | {key: value})))
        except Exception:  # the library refuses the value, each in its own way
            continue
        if found and sum(found) < sum(widths):
            best, widths = StockShape(best.edits | {key: value}, found), found
        if widths == [group.width for group in model.groups]:
            break
    return best


def _own_config(model: Model) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        model.save_config(Path(folder))
        return read_json(Path(folder, "config.json"))


def _built(model: Model, config: Json) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config, allow_nan=True)
        return model.built_from(Path(folder))


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in module.named_parameters(remove_duplicate=False)}


def _widths(model: Model, built: nn.Module) -> list[int] | None:
    """None if a group is too narrow in `built`, or if anything else has another shape there."""
    ours, theirs = _shapes(model.module), _shapes(built)
    free = model.tensor_names([each for group in model.groups for each in group.modules])
    if ours.keys() != theirs.keys() or any(theirs[name] != shape for name, shape in ours.items() if name not in free):
        return None
    widths = [weight_of(built.get_submodule(group.name)).shape[1] for group in model.groups]
    return widths if all(width >= group.width for width, group in zip(widths, model.groups, strict=True)) else None


def edited(config: Json, edits: dict[Key, Any]) -> Json:
    patched = copy.deepcopy(config)
    for key, value in edits.items():
        table = patched
        for name in key[:-1]:
            table = table.setdefault(name, {})
        table[key[-1]] = value
    return patched


def _settings(table: Json, under: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and str(name).endswith("config"):
            yield from _settings(value, (*under, name))
        elif WIDTH_KEY.search(str(name)):
            yield (*under, name), value


def _candidates(model: Model, full: Sequence[int]) -> Iterator[tuple[Key, Any]]:
    needed = [group.width for group in model.groups]
    ratio = max(group.width / len(weight_of(group.consumer)) for group in model.groups)
    # The libraries floor hidden size × ratio, hence the hair above it. A fused gate and up layer counts twice.
    ratios = [each if each.is_integer() else each + 1e-9 for each in (ratio, 2 * ratio)]
    if model.library == "timm":
        yield from ((("model_args", "mlp_ratio"), each) for each in ratios)
    for key, value in _settings(model.settings()):
        if key[-1] == "mlp_ratio" and isinstance(value, int):  # Dinov2 takes only whole multiples of the hidden size
            yield from ((key, each) for each in range(math.ceil(ratio), value))
        elif key[-1] == "mlp_ratio":
            yield key, ratios[0]
        elif isinstance(value, list) and len(value) == len(model.blocks):
            by_block = {(group.block, width): group.width for group, width in zip(model.groups, full, strict=True)}
            yield key, [by_block.get(pair, pair[1]) for pair in zip(model.blocks.values(), value, strict=True)]
        elif type(value) is int or (value is None and key[-1] in UNSET_WIDTHS):
            # One key may size only some of the groups, such as shared experts, or twice their width.
            sized = [
                (need, value // width)
                for need, width in zip(needed, full, strict=True)
                if value and value in (width, 2 * width)
            ]
            yield key, max((need * factor for need, factor in sized), default=max(needed))
            if sized and value not in (full[0], 2 * full[0]):
                yield key, max(needed)
