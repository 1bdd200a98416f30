"""What a model costs: its file's bytes, its FLOPs, and its speed in the runtime that will serve it."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from prunelab.exports import in_torch
from prunelab.exports.base import Export, RuntimeSetup
from prunelab.files import scratch_dir
from prunelab.hardware.devices import HOST
from prunelab.models.base import Model
from prunelab.models.placement import moved_to
from prunelab.recipe import PrunedModel
from prunelab.results.prune import Speed
from prunelab.results.shrink import BlockShares, Costs
from prunelab.steps.tokens import patch_shares
from prunelab.structure.cuts import Group
from prunelab.tasks.base import Task


@dataclass
class CostMeter:
    task: Task
    export: Export
    noun: str  # for the examples that are timed
    always_writes: bool  # A folder is otherwise not written, and its tensors' bytes stand for its size.

    @cached_property
    def original(self) -> Costs:
        return self.estimate(self.task.original())

    def estimate(self, model: Model) -> Costs:
        """Return the model's costs without writing or timing it."""
        return Costs(bytes=self.task.bytes_of(model), flops=self.task.flops(model))

    def measure(self, pruned: PrunedModel, rounds: int, *, repeats_noisy: bool = False) -> tuple[Costs, list[Speed]]:
        """Return the model's costs, with its speeds if there are any `rounds` of timing."""
        task, model, export = self.task, pruned.model, self.export
        costs = self.estimate(model)
        speeds: list[Speed] = []
        setup = RuntimeSetup(task.device, task.progress.quietly(), task.timed_batches, rounds, repeats_noisy)
        if rounds and export.format.timing == "model":
            speeds = in_torch.speeds(task.original(), model, setup, self.noun)
        if export.format.timing != "model" or self.always_writes:
            with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder, moved_to(model.module, HOST):
                path = Path(folder, export.format.file_name)
                export.write(model, path, task.export_dtype, {})
                costs = costs.model_copy(update={"bytes": export.weight_bytes(path)})
                if rounds and export.format.timing == "file":
                    speeds = export.speeds(task.original, model, path, setup)
        return costs.model_copy(update={"speedup": speedup_of(speeds, pruned)}), speeds

    def blocks_left(self, pruned: PrunedModel) -> list[BlockShares | None]:
        """Return what is left of each block of the original model, or None for one that is gone."""
        original, model = self.task.original(), pruned.model
        removed = {name for step in pruned.steps for name in step.removed or ()}
        left: dict[str, BlockShares | None] = dict.fromkeys(original.blocks)
        kept = [(name, block) for name, block in original.blocks.items() if name not in removed]
        tokens = patch_shares(model)
        for (old_name, old), (name, block) in zip(kept, model.blocks.items(), strict=False):
            channels = _share(_weights_in(block, model.resizable), _weights_in(old, original.resizable))
            attention = _share(_weights_in(block, model.heads), _weights_in(old, original.heads))
            bits = self._mean_bits(model, name)
            left[old_name] = BlockShares(channels=channels, attention=attention, tokens=tokens.get(block), bits=bits)
        return list(left.values())

    def _mean_bits(self, model: Model, block: str) -> float:
        if weights := [weight for name, weight in model.quantised.items() if name.startswith(f"{block}.")]:
            return 8 * sum(weight.nbytes for weight in weights) / sum(weight.levels.numel() for weight in weights)
        return 16 if self.export.format.float_type else 8 * self.task.export_dtype.itemsize


def _weights_in(block: nn.Module, groups: Sequence[Group]) -> int:
    return sum(group.weight.numel() for group in groups if group.block is block)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def speedup_of(speeds: Sequence[Speed], pruned: PrunedModel) -> float | None:
    """Return the speed-up that a budget is judged on. For a language model it is that of generation."""
    if not speeds:
        return None
    # With fewer tokens to choose from, the same text takes more of them.
    growth = sum(step.token_growth or 0 for step in pruned.steps) if "tokens" in speeds[-1].of else 0
    return speeds[-1].speedup / (1 + growth)


def max_bytes(size: float, original: Costs) -> int:
    """Return a budget of size in bytes. Up to 1, it is a share of the original's."""
    return int(size if size > 1 else size * original.bytes)
