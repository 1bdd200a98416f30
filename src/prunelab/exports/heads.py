"""Whether a model's config can express fewer or smaller heads, found by building the model from it."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from prunelab.models.base import Model
from prunelab.models.configs import Edits, settings_named, shapes_of
from prunelab.structure.heads import OF_KEYS, HeadGroup
from prunelab.structure.layers import weight_of

COUNTS_HEADS = re.compile(r"^(n|num)_(attention_|query_|key_value_|kv_)?heads?$")


def head_edits(model: Model, kept: Sequence[Tensor] | None = None) -> Edits | None:
    """For the heads that each attention has left, or would with `kept`. None if no config builds them."""
    is_narrow = bool(model.narrow_heads)
    if not kept and not model.cut_heads and not is_narrow:  # which spares the search for heads
        return {}
    groups = model.heads
    kept = kept or [torch.arange(group.width) for group in groups]
    counts = {(_counts(group, each), group.found.whole.counts) for group, each in zip(groups, kept, strict=True)}
    if all(new == old for new, old in counts) and not is_narrow:
        return {}
    if len(counts) > 1 or model.library == "timm" or groups[0].found.quirk == "shares a bias":
        return None  # a config has one count for all, and timm's decides the heads' size too
    ((new, old),) = counts
    names = {module: name for name, module in model.module.named_modules()}
    wanted = shapes_of(model.built({})) | {
        f"{names[module]}.{name}": shape
        for group, each in zip(groups, kept, strict=True)
        for (module, name), shape in group.shapes(each).items()
    }
    found = dict(settings_named(model.edited_settings(), COUNTS_HEADS))
    for table in dict.fromkeys(key[:-1] for key in found):
        sides = {key: int(bool(OF_KEYS.search(key[-1]))) for key in found if key[:-1] == table}
        edits: Edits = {key: new[side] for key, side in sides.items() if found[key] == old[side]}
        for candidate in (edits, edits | {(*table, "head_dim"): groups[0].found.size}):
            try:
                if shapes_of(model.built(candidate)) == wanted:
                    return candidate
            except Exception:  # the library refuses the value, each in its own way
                continue
    return None


def expresses_head_size(model: Model, size: int) -> bool:
    """Whether one key of its config gives all its heads that size."""
    tables = {key[:-1] for key, _ in settings_named(model.edited_settings(), COUNTS_HEADS)}
    if model.library == "timm" or len(tables) != 1:
        return False
    try:
        built = model.built({(*tables.pop(), "head_dim"): size})
    except Exception:  # the library refuses the value, each in its own way
        return False
    return all(weight_of(built.get_submodule(group.name)).shape[1] == group.width * size for group in model.heads)


def _counts(group: HeadGroup, kept: Tensor) -> tuple[int, int]:
    return len(kept), len(group.families[kept].unique())
