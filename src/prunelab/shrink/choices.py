"""The ladders that a model and its format allow."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from torch import nn

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.models.base import Model, ReadsText
from prunelab.models.depth import Depth
from prunelab.shrink.ladders import Ladder, LayerOptions, even_counts, even_ladder, ladder_of, uneven_ladder
from prunelab.specs.budgets import BudgetSettings
from prunelab.specs.step_bases import PlannedSpec
from prunelab.specs.steps import STEPS, ChannelsSpec
from prunelab.steps.structured.blocks import expressible
from prunelab.steps.structured.head_channels import narrowable, sizes_of
from prunelab.steps.structured.planned import channel_groups, head_counts, head_groups, loads_as_stock
from prunelab.steps.structured.statistics import LayerStatistics, rows_read
from prunelab.steps.tokens import schedule, share_gone, token_counts
from prunelab.steps.vocabulary import removable_share
from prunelab.structure.cuts import Group

ROW_MULTIPLE = {"gguf": 32, "compressed-tensors": 128}
KERNEL_MULTIPLE = 16  # of a width, or less in a narrow layer
GROUPED_MULTIPLE = 8  # of an expert's width, which torch's grouped products need
MOST_WIDTHS = 96  # of a layer
MERGING_TILT = 2.0  # late blocks merge more than early ones
SHARES = np.arange(2, 92, 2) / 100
MOST_BLOCKS = 0.75
GGUF_BITS = np.arange(84, 44, -1) / 10
# Only the shape of a curve: trials set its scale.
TOKENS_POWER, VOCABULARY_POWER, EXPERTS_POWER = 3.0, 1.5, 2.0


@dataclass(frozen=True)
class Choices:
    """Without a `survey` the losses are zero, which still shows what can be done. Each method raises InputError where
    the model or the format rules its ladder out."""

    model: Model
    format: str
    is_stock: bool  # whether the config must be able to express the shapes
    budget: BudgetSettings
    survey: LayerStatistics | None = None
    limits: ChannelsSpec | None = None  # of `prune --max-drop`

    def ladder(self, name: str) -> Ladder:
        builders = {
            "channels": self._channels,
            "heads": self._heads,
            "blocks": self._blocks,
            "tokens": self._tokens,
            "vocabulary": self._vocabulary,
            "experts": self._experts,
            "quantise": self._quantise,
        }
        if not (found := builders[name]()).tables:
            why = " in a shape that the stock library can load" * self.is_stock
            raise InputError(f"{type(self.model.module).__name__} has no {name} that can go{why}.")
        return found

    @cached_property
    def _rows(self) -> dict[nn.Module, int]:
        return rows_read(self.model)

    def _price(self, group: Group) -> float:
        weights = sum(each.numel() for module in group.modules for each in module.parameters(recurse=False))
        return weights * (1 if self.budget.size else self._rows[group.consumer])

    def _ranked(self, name: str, options: Sequence[tuple[Group, Sequence[int]]], settings: Json) -> Ladder:
        key = "size_losses" if settings else "losses"
        layers = [
            LayerOptions(
                counts,
                self._price(group) / counts[0],
                self.survey.of(group)[key].numpy() if self.survey else np.zeros(counts[0] + 1),
            )
            for group, counts in options
        ]
        if not layers or not (self.is_stock or (self.limits and self.limits.widths == "uniform")):
            return uneven_ladder(name, layers, settings)

        def is_stock(keep: list[int]) -> bool:
            spec = STEPS[name].model_validate(settings | {"keep": keep})
            assert isinstance(spec, PlannedSpec)
            return loads_as_stock(self.model, spec)

        keeps = even_counts([counts for _, counts in options])
        # Each try builds the model, and a config that takes two widths in a row takes any.
        takes_any = not self.is_stock or (name == "channels" and all(map(is_stock, keeps[:2])))
        return even_ladder(name, layers, keeps if takes_any else [each for each in keeps if is_stock(each)], settings)

    def _channels(self) -> Ladder:
        if self.model.moe_layers and not channel_groups(self.model):
            width, multiple = self.model.moe_layers[0].width, ROW_MULTIPLE.get(self.format, GROUPED_MULTIPLE)
            kept = np.arange(multiple, width, multiple * -(-width // multiple // 16))[::-1]
            ladder = self._by_share("channels", 1 - kept / width)
            return replace(ladder, tables=[table | {"round_to": multiple} for table in ladder.tables])

        def counts(width: int, fewest: int) -> list[int]:
            multiple = ROW_MULTIPLE.get(self.format) or min(KERNEL_MULTIPLE, 2 ** int(math.log2(max(1, width // 32))))
            if self.limits:
                multiple = self.limits.round_to if self.limits.round_to > 1 else multiple
                fewest = max(fewest, math.ceil(self.limits.least_width * width))
            multiple *= 2 ** math.ceil(math.log2(max(1, width / multiple / MOST_WIDTHS)))
            return [width, *(count for count in range(multiple, width, multiple)[::-1] if count >= fewest)]

        groups = channel_groups(self.model)
        return self._ranked("channels", [(each, counts(each.width, each.min_width)) for each in groups], {})

    def _heads(self) -> Ladder:
        """Narrower heads lose less than fewer ones, where the model allows them."""
        groups, multiple = head_groups(self.model), ROW_MULTIPLE.get(self.format, 1)
        if self.format not in ROW_MULTIPLE and len(narrow := narrowable(self.model)) >= len(groups):
            found = self._ranked("heads", [(each.group, sizes_of(each)) for each in narrow], {"unit": "channels"})
            if found.tables:
                return found
        options = [
            (group, [n for n in head_counts(group)[::-1] if n == group.width or n * group.found.size % multiple == 0])
            for group in groups
        ]
        return self._ranked("heads", options, {})

    def _blocks(self) -> Ladder:
        blocks, depth = list(self.model.blocks.values()), Depth(self.model)
        firsts = {stack[0] for stack in self.model.stacks}
        losses = dict(zip(blocks, self.survey.block_losses if self.survey else [0.0] * len(blocks), strict=True))
        order = sorted(
            (each for each in blocks[::-1] if each not in firsts and losses[each] < math.inf), key=losses.__getitem__
        )

        def rungs() -> Iterator[tuple[Json, float, float]]:
            for count in range(1, 1 + (int(MOST_BLOCKS * len(blocks)) if self.survey else 1)):
                if len(removed := expressible(depth, order, count)) < count:
                    return
                keep = [number for number, block in enumerate(blocks) if block not in removed]
                yield {"keep": keep}, count, sum(losses[each] for each in removed)

        return ladder_of("blocks", list(rungs()))

    def _tokens(self) -> Ladder:
        """Each step has a count for every dense block, and `without_blocks` drops those that are gone."""
        if self.is_stock:
            raise InputError("No stock library merges tokens.")
        (patches, _), blocks = token_counts(self.model), len(self.model.image_blocks)
        schedules = {tuple(schedule(patches, blocks, share, MERGING_TILT)) for share in SHARES}
        rungs = [
            ({"keep": list(accumulate(counts[:-1], int.__sub__, initial=patches))}, share, share**TOKENS_POWER)
            for share, counts in sorted((share_gone(list(each), patches), each) for each in schedules)
            if share
        ]
        return ladder_of("tokens", rungs)

    def _vocabulary(self) -> Ladder:
        assert isinstance(self.model, ReadsText)
        shares = SHARES[removable_share(self.model) > SHARES + 0.01]
        return self._by_share("vocabulary", shares, lambda share: (-math.log1p(-share)) ** VOCABULARY_POWER)

    def _experts(self) -> Ladder:
        if not (mixtures := self.model.moe_layers):
            return ladder_of("experts", [])
        config, count = self.model.module.config.get_text_config(), mixtures[0].count
        routed, groups = getattr(config, "num_experts_per_tok", 2), getattr(config, "n_group", None) or 1
        stride = groups * -(-count // groups // 32)
        return self._by_share("experts", np.arange(stride, count - max(routed, 2 * groups) + 1, stride) / count)

    @staticmethod
    def _by_share(
        name: str, shares: np.ndarray, loss: Callable[[float], float] = lambda share: share**EXPERTS_POWER
    ) -> Ladder:
        return ladder_of(name, [({"sparsity": round(share, 6)}, share, loss(share)) for share in shares.tolist()])

    def _quantise(self) -> Ladder:
        # Speed follows a type's kernel rather than its bits, so only whole types can be timed and ranked.
        fewer: list[tuple[Json, float]] = [({"bits": bits}, bits) for bits in GGUF_BITS.tolist()]
        types: dict[str, list[tuple[Json, float]]] = {
            "gguf": [({"type": "Q8_0"}, 8.5), *([({"type": "Q4_0"}, 4.5)] if self.budget.speedup else fewer)],
            "compressed-tensors": [({"type": "W8A16"}, 8), ({"type": "W4A16"}, 4.125)],
            "onnx": [({"type": "int8"}, 8)],
        }
        if self.format not in types:
            raise InputError("safetensors holds no quantised weights. Give another --format.")
        return ladder_of("quantise", [(table, 16 - bits, 4.0**-bits) for table, bits in types[self.format]])


def without_blocks(tables: Sequence[Json], model: Model) -> list[Json]:
    """The steps as they can follow each other: tokens merge in the blocks that stay, by at most half in each."""
    stay: list[int] = next((table["keep"] for table in tables if table["step"] == "blocks"), [])
    blocks = list(model.blocks.values())

    def thinned(keep: list[int]) -> list[int]:
        own = [count for count, block in zip(keep, model.image_blocks, strict=True) if blocks.index(block) in stay]
        return list(accumulate(own, lambda before, count: max(count, (before + 1) // 2)))

    return [each | {"keep": thinned(each["keep"])} if stay and each["step"] == "tokens" else each for each in tables]
