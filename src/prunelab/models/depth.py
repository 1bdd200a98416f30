"""Removing whole blocks, so that the library builds the rest from the config as they were."""

import re
from collections.abc import Container, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from torch import nn

from prunelab.models.base import Model
from prunelab.models.configs import Edits, Key, settings_named, shapes_of
from prunelab.structure.layers import suppress_failure

COUNTS_BLOCKS = re.compile("layer|depth|blocks")
FOR_EACH_BLOCK = re.compile("layer|block|types|size|heads|pattern|window|ratio|theta")
NAMES_STAGES = ("stage_names", "out_features", "out_indices")  # of a backbone; its names follow from its indices
BLOCK_NUMBER = re.compile(r"(layer|block)_?(id|idx|index|number|num)$|^idx$")


class BlockRemover:
    """Finds the config's edits for a model with fewer blocks, by building the model from each candidate."""

    def __init__(self, model: Model) -> None:
        self.model, self.stacks = model, model.stacks
        self.lengths = list(map(len, self.stacks))
        names = {block: name for name, block in model.blocks.items()}
        self.paths = [names[stack[0]].rpartition(".")[0] for stack in self.stacks]

    @cached_property
    def _before(self) -> nn.Module:
        return self.model.built({})

    @cached_property
    def _settings(self) -> dict[Key, Any]:
        tables = (self.model.stock_config(), self.model.edited_settings())
        return {key: value for table in tables for key, value in settings_named(table, re.compile(""))}

    def _stacks_in(self, built: nn.Module) -> list[list[Any]]:
        return [list(built.get_submodule(path)._modules.values()) for path in self.paths]

    def _build(self, edits: Edits) -> tuple[Any, list[int]]:
        """Return the model that these edits build and the lengths of its stacks, or None and no lengths."""
        with suppress_failure():  # The library may refuse the value.
            built = self.model.built(edits)
            return built, list(map(len, self._stacks_in(built)))
        return None, []

    def _with_count(self, key: Key, kept: Sequence[int], total: int) -> Edits:
        """Return edits of this count of blocks, and of the settings beside it that have a value for each block."""
        edits: Edits = {key: len(kept)}
        for other, value in self._settings.items():
            if other[:-1] != key[:-1]:
                continue
            if (name := other[-1]) in NAMES_STAGES:
                edits[other] = _renumbered_stages(value, kept, total) if name == "out_indices" else None
            elif FOR_EACH_BLOCK.search(name) and "token" not in name:
                if isinstance(value, list) and len(value) == total:
                    edits[other] = [value[index] for index in kept]
                elif isinstance(value, str) and len(value) == total and "pattern" in name:
                    edits[other] = "".join(value[index] for index in kept)
        return edits

    @cached_property
    def _counts(self) -> Edits:
        """The settings that may count blocks. Each is written out, since one may follow another unless it is set."""
        if self.model.library == "timm":
            return {("model_args", "depth"): self.lengths[0]}
        counts = {key: value for key, value in self._settings.items() if type(value) is int and value in self.lengths}
        return {key: count for key, count in counts.items() if COUNTS_BLOCKS.search(key[-1])}

    @cached_property
    def _stack_of_count(self) -> dict[Key, int]:
        """The settings that shorten one stack alone, each with the index of that stack."""
        stacks = {}
        for key, total in self._counts.items():
            _, lengths = self._build(self._counts | self._with_count(key, range(total - 1), total))
            shorter = [index for index, length in enumerate(lengths) if length != self.lengths[index]]
            if len(shorter) == 1:
                stacks[key] = shorter[0]
        return stacks

    def _candidates(self, kept: list[list[int]]) -> list[Edits]:
        by_counts = dict(self._counts)
        for key, stack in sorted(self._stack_of_count.items(), key=lambda item: item[1]):
            if len(kept[stack]) < self.lengths[stack]:
                by_counts |= self._with_count(key, kept[stack], self.lengths[stack])
        lists = [key for key, value in self._settings.items() if value == self.lengths]
        if self.model.library == "timm":
            lists += [("model_args", "depths"), ("model_args", "layers")]
        return [by_counts, *({key: list(map(len, kept))} for key in lists)]

    def without(self, removed: Container[nn.Module]) -> tuple[Edits, nn.Module] | None:
        """Return the config's edits and the model that they build, or None if a block would not be built as it was,
        as when its position decides its window."""
        kept = [[index for index, block in enumerate(stack) if block not in removed] for stack in self.stacks]
        stacks = self._stacks_in(self._before)
        if list(map(len, stacks)) != self.lengths:
            return None
        old = [stack[index] for stack, indices in zip(stacks, kept, strict=True) for index in indices]
        for edits in self._candidates(kept):
            built, lengths = self._build(edits)
            if lengths == list(map(len, kept)):
                new = chain(*self._stacks_in(built))
                is_same = all(map(_are_alike, old, new)) and self._outside(built) == self._outside(self._before)
                if is_same and self._cache_fits(built, lengths[-1]):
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

    def _outside(self, built: nn.Module) -> dict[str, tuple[int, ...]]:
        inside = tuple(f"{path}." for path in self.paths)
        return {name: shape for name, shape in shapes_of(built).items() if not name.startswith(inside)}

    def remove(self, removed: Container[nn.Module]) -> None:
        smaller = self.without(removed)
        assert smaller is not None
        edits, built = smaller
        for path, stack, twins in zip(self.paths, self.stacks, self._stacks_in(built), strict=True):
            kept = [block for block in stack if block not in removed]
            self.model.module.get_submodule(path)._modules = {str(index): block for index, block in enumerate(kept)}
            for block, twin in zip(kept, twins, strict=True):
                for name, module in twin.named_modules():
                    numbers = {key: value for key, value in vars(module).items() if BLOCK_NUMBER.search(key)}
                    if numbers:  # They give its index in the key-value cache.
                        vars(block.get_submodule(name)).update(numbers)
        self.model.edit_config(edits)
        self.model.forget_structure()
        self.model.changed |= self.model.block_tensor_names()  # A position may hold another kind of block.


def _renumbered_stages(stages: Sequence[int] | None, kept: Sequence[int], total: int) -> list[int] | None:
    """Renumber a backbone's outputs, where stage n is the state after n blocks. `kept` are the blocks that stay."""
    if not stages:
        return None
    return sorted({sum(index < stage % (total + 1) for index in kept) for stage in stages})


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
