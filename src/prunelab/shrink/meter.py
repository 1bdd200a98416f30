"""What a model costs: its file's bytes, its arithmetic, and its speed in the runtime that will serve it."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from prunelab.exports import in_torch
from prunelab.exports.base import RuntimeSetup
from prunelab.exports.formats import export_for
from prunelab.files import Json, scratch_dir
from prunelab.formats import FORMATS
from prunelab.hardware.devices import HOST
from prunelab.models.base import Model
from prunelab.models.placement import visiting
from prunelab.progress import Progress
from prunelab.recipe import Pruned
from prunelab.results.prune import Speed
from prunelab.results.shrink import BlockLeft, Costs
from prunelab.structure.cuts import Group
from prunelab.tasks.base import Task


@dataclass
class Meter:
    task: Task
    format: str
    noun: str
    writes_folders: bool  # to count their bytes exactly; else the tensors' will do

    @cached_property
    def dense(self) -> Costs:
        return self.rough_costs(self.task.original())

    def rough_costs(self, model: Model) -> Costs:
        """With no file."""
        return Costs(bytes=self.task.bytes_of(model), flops=self.task.flops(model))

    def costs(
        self, pruned: Pruned, rounds: int, progress: Progress, *, repeats_noisy: bool = False
    ) -> tuple[Costs, list[Speed]]:
        """Timed in so many `rounds`, if any."""
        task, model = self.task, pruned.model
        target, export = FORMATS[self.format], export_for(self.format)
        costs, speeds = self.rough_costs(model), list[Speed]()
        setting = RuntimeSetup(task.workspace.device, progress, task.timed_batches, rounds, repeats_noisy)
        if target.timing == "model" and rounds:
            speeds = in_torch.speeds(task.original(), model, setting, self.noun)
        if target.timing != "model" or self.writes_folders:
            with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder, visiting(model.module, HOST):
                export.write(model, path := Path(folder, target.file_name), task.export_dtype, {})
                costs = costs.model_copy(update={"bytes": export.weight_bytes(path)})
                if rounds and target.timing == "file":
                    speeds = export.speeds(task.original, model, path, setting)
        return costs.model_copy(update={"speedup": speedup_of(speeds, pruned)}), speeds

    @cached_property
    def _dense_blocks(self) -> list[tuple[int, int]]:
        return _sizes(self.task.original())

    def blocks_left(self, model: Model, steps: Sequence[Json]) -> list[BlockLeft | None]:
        """For each block of the dense model."""
        keep = {step["step"]: step["keep"] for step in steps if "keep" in step}
        left: list[BlockLeft | None] = [None] * len(self._dense_blocks)
        seen = dict(zip(model.image_blocks, keep.get("tokens", []), strict=False))
        stay = sorted(keep.get("blocks", range(len(left))))
        for number, (name, block), sizes in zip(stay, model.blocks.items(), _sizes(model), strict=False):
            shares = [own / full if full else None for own, full in zip(sizes, self._dense_blocks[number], strict=True)]
            tokens = seen[block] / keep["tokens"][0] if block in seen else None
            left[number] = BlockLeft(
                channels=shares[0], attention=shares[1], tokens=tokens, bits=self._bits(model, name)
            )
        return left

    def _bits(self, model: Model, block: str) -> float:
        if rounded := [each for name, each in model.quantised.items() if name.startswith(f"{block}.")]:
            return 8 * sum(each.nbytes for each in rounded) / sum(each.levels.numel() for each in rounded)
        return 16 if FORMATS[self.format].float_type else 8 * self.task.export_dtype.itemsize


def speedup_of(speeds: Sequence[Speed], pruned: Pruned) -> float | None:
    """For a language model, of writing. With fewer tokens to choose from, the same text takes more of them."""
    growth = sum(step.token_growth or 0 for step in pruned.steps) if speeds and "tokens" in speeds[-1].of else 0
    return speeds[-1].speedup / (1 + growth) if speeds else None


def _sizes(model: Model) -> list[tuple[int, int]]:
    """For each block, the weights that read its channels, and its heads."""

    def inside(groups: Sequence[Group], block: nn.Module) -> int:
        return sum(group.weight.numel() for group in groups if group.block is block)

    return [(inside(model.resizable, block), inside(model.heads, block)) for block in model.blocks.values()]
