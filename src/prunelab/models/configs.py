"""Searching and editing a model's config.json, which may nest other configs."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from prunelab.files import Json

Key = tuple[str, ...]  # a path into nested configs
Edits = dict[Key, Any]


def edited_config(config: Json, edits: Edits) -> Json:
    patched = copy.deepcopy(config)
    for key, value in edits.items():
        table = patched
        for name in key[:-1]:
            table = table.setdefault(name, {})
        table[key[-1]] = value
    return patched


def settings_named(table: Json, pattern: re.Pattern[str], under: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and str(name).endswith("config"):
            yield from settings_named(value, pattern, (*under, name))
        elif pattern.search(str(name)):
            yield (*under, name), value


def shapes_of(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in module.named_parameters(remove_duplicate=False)}
