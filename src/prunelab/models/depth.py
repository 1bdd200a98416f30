"""Removing whole blocks, so that the library builds the rest from the config as they were."""

import re
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

from torch import nn

from prunelab.models.base import Model
from prunelab.models.configs import Edits, Key, settings_named, shapes_of
from prunelab.structure.layers import suppress_failure

COUNTS_BLOCKS = re.compile("layer|depth|blocks")
FOR_EACH_BLOCK = re.compile("layer|block|types|size|heads|pattern|window|ratio|theta")
NAMES_STAGES = ("stage_names", "out_features", "out_indices")  # of a backbone; its names follow from its indices
BLOCK_NUMBER = re.compile(r"(layer|block)_?(id|idx|index|number|num)$|^idx$")
TIMM_LISTS = ("depths", "layers")


class Depth:
    """Finds the config's edits for a model with fewer blocks, by building the model from each candidate."""

    def __init__(self, model: Model) -> None:
        self.model, self.stacks = model, model.stacks
        names = {block: name for name, block in model.blocks.items()}
        self.paths = [names[stack[0]].rpartition(".")[0] for stack in self.stacks]

    @cached_property
    def _before(self) -> nn.Module:
        return self.model.built({})

    @cached_property
    def _settings(self) -> dict[Key, Any]:
        tables = (self.model.stock_config(), self.model.edited_settings())
        return {key: value for table in tables for key, value in settings_named(table, re.compile(""))}

    def _lengths(self, built: nn.Module) -> list[int]:
        return [len(built.get_submodule(path)._modules) for path in self.paths]

    def _try(self, edits: Edits) -> nn.Module | None:
        with suppress_failure():  # The library may refuse the value.
            built = self.model.built(edits)
            self._lengths(built)
            return built
        return None

    def _with_count(self, key: Key, places: Sequence[int], total: int) -> Edits:
        """Return edits of this count of blocks, and of the settings beside it that have a value for each block."""
        edits: Edits = {key: len(places)}
        for other, value in self._settings.items():
            if other[:-1] != key[:-1]:
                continue
            if (name := other[-1]) in NAMES_STAGES:
                edits[other] = _following(value, places, total) if name == "out_indices" else None
            elif FOR_EACH_BLOCK.search(name) and "token" not in name:
                if isinstance(value, list) and len(value) == total:
                    edits[other] = [value[place] for place in places]
                elif isinstance(value, str) and len(value) == total and "pattern" in name:
                    edits[other] = "".join(value[place] for place in places)
        return edits

    @cached_property
    def _counts(self) -> Edits:
        """The settings that may count blocks. Each is written out, since one may follow another unless it is set."""
        lengths = list(map(len, self.stacks))
        if self.model.library == "timm":
            return {("model_args", "depth"): lengths[0]}
        settings = self._settings.items()
        return {key: n for key, n in settings if COUNTS_BLOCKS.search(key[-1]) and type(n) is int and n in lengths}

    @cached_property
    def _count_keys(self) -> list[list[Key]]:
        """The settings that shorten each stack alone."""
        keys: list[list[Key]] = [[] for _ in self.stacks]
        for key, total in self._counts.items():
            if built := self._try(self._counts | self._with_count(key, range(total - 1), total)):
                lengths = zip(self._lengths(built), self.stacks, strict=True)
                shorter = [place for place, (length, stack) in enumerate(lengths) if length != len(stack)]
                if len(shorter) == 1:
                    keys[shorter[0]].append(key)
        return keys

    def _candidates(self, kept: list[list[int]]) -> list[Edits]:
        by_counts = dict(self._counts)
        for keys, places, stack in zip(self._count_keys, kept, self.stacks, strict=True):
            for key in keys if len(places) < len(stack) else []:
                by_counts |= self._with_count(key, places, len(stack))
        lists = [key for key, value in self._settings.items() if value == list(map(len, self.stacks))]
        lists += [("model_args", name) for name in TIMM_LISTS if self.model.library == "timm"]
        return [by_counts, *({key: list(map(len, kept))} for key in lists)]

    def without(self, removed: Container[nn.Module]) -> tuple[Edits, nn.Module] | None:
        """Return the config's edits and the model that they build, or None if a block would not be built as it was,
        as when its place decides its window."""
        kept = [[place for place, block in enumerate(stack) if block not in removed] for stack in self.stacks]
        if self._lengths(self._before) != list(map(len, self.stacks)):
            return None
        for edits in self._candidates(kept):
            if (built := self._try(edits)) and self._lengths(built) == list(map(len, kept)):
                stacks = [self._blocks(self._before, path) for path in self.paths]
                old = [stack[place] for stack, places in zip(stacks, kept, strict=True) for place in places]
                new = [block for path in self.paths for block in self._blocks(built, path)]
                is_same = all(map(_are_alike, old, new)) and self._outside(built) == self._outside(self._before)
                if is_same and self._cache_fits(built, len(kept[-1])):
                    return self._agreeing(edits, built), built
        return None

    def _cache_fits(self, built: Any, decoder_blocks: int) -> bool:
        """Return whether the key-value cache has room for the decoder. transformers sizes T5's by the encoder."""
        is_decoder = self.model.has_towers and self.model.output == "tokens"
        return not is_decoder or built.config.get_text_config(decoder=True).num_hidden_layers >= decoder_blocks

    def _agreeing(self, edits: Edits, built: Any) -> Edits:
        """Give two names that mean one count the same value: the one that the library took."""
        taken = dict(settings_named(built.config.to_dict(), COUNTS_BLOCKS)) if self.model.library != "timm" else {}
        return {key: taken.get(key, value) if key in self._counts else value for key, value in edits.items()}

    @staticmethod
    def _blocks(module: nn.Module, path: str) -> list[nn.Module]:
        return list(module.get_submodule(path).children())

    def _outside(self, built: nn.Module) -> dict[str, tuple[int, ...]]:
        inside = tuple(f"{path}." for path in self.paths)
        return {name: shape for name, shape in shapes_of(built).items() if not name.startswith(inside)}

    def remove(self, removed: Container[nn.Module]) -> None:
        smaller = self.without(removed)
        assert smaller is not None
        edits, built = smaller
        for path, stack in zip(self.paths, self.stacks, strict=True):
            holder, kept = self.model.module.get_submodule(path), [block for block in stack if block not in removed]
            holder._modules = {str(place): block for place, block in enumerate(kept)}
            for block, twin in zip(kept, self._blocks(built, path), strict=True):
                for name, module in twin.named_modules():
                    numbers = {key: value for key, value in vars(module).items() if BLOCK_NUMBER.search(key)}
                    if numbers:  # They give its place in the key-value cache.
                        vars(block.get_submodule(name)).update(numbers)
        self.model.edit_config(edits)
        self.model.forget_structure()
        self.model.changed |= self.model.block_tensor_names()  # A place may hold another kind of block.


def _following(stages: Sequence[int] | None, places: Sequence[int], total: int) -> list[int] | None:
    """Renumber a backbone's outputs, where stage n is the state after n blocks. `places` are the blocks that stay."""
    if not stages:
        return None
    return sorted({sum(place < stage % (total + 1) for place in places) for stage in stages})


def _are_alike(old: nn.Module, new: nn.Module) -> bool:
    return shapes_of(old) == shapes_of(new) and _plain_attributes(old) == _plain_attributes(new)


def _plain_attributes(block: nn.Module) -> dict[tuple[str, str], Any]:
    """Return the attributes that can change what a block computes. Dropout grows with depth, but only in training."""
    return {
        (path, name): value
        for path, module in block.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | tuple)
        and "drop" not in f"{path}.{name}"
        and not BLOCK_NUMBER.search(name)
    }
