"""Building the model of a plan, and measuring it. Each measurement is a cell, so a kill loses only the current one."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.evaluate.reference import ReferenceOutputs
from prunelab.evaluate.sets import EvaluationSet
from prunelab.exports import in_torch
from prunelab.exports.base import Export, RuntimeSetup
from prunelab.files import Json, digest, scratch_dir
from prunelab.formats import Format
from prunelab.hardware.devices import HOST
from prunelab.models.base import Model
from prunelab.models.placement import is_spread, moved_to
from prunelab.progress import Progress
from prunelab.recipe import PrunedModel, run_recipe
from prunelab.results.prune import Speed
from prunelab.results.shrink import BlockShares, Candidate, Costs, QuickTrial
from prunelab.specs.recipes import Recipe, with_float_type
from prunelab.specs.resolve import recipe_of
from prunelab.specs.shrinking import ShrinkSettings
from prunelab.specs.step_bases import StepSpec
from prunelab.stats import Interval, projected_reach
from prunelab.steps.candidates import Candidates, Effort
from prunelab.structure.cuts import Group
from prunelab.structure.tokens import patch_shares
from prunelab.tasks.base import Task

CANDIDATE_ROUNDS = 2  # A candidate is timed in this many rounds.
SPEED_ROUNDS = 7  # It gets this many where the budget rests on its speed.
STANDARD_ERRORS = 1.3  # This is the room for noise. A normal error exceeds it one time in ten.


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
            if model.is_streamed:
                model.to_host()
            on_host = nullcontext() if model.is_streamed else moved_to(model.module, HOST)
            with tempfile.TemporaryDirectory(dir=scratch_dir()) as folder, on_host:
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
        tokens = patch_shares(model.image_blocks, model.traced_pass)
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


@dataclass
class ModelBuilder:
    task: Task
    format: Format
    effort: Effort
    offers: Mapping[str, Candidates]  # by the step's name
    shared: Checkpoints  # for the original's layer statistics
    kept: Checkpoints  # for the work on fully built candidates, until the run is done
    _latest: tuple[str, PrunedModel] | None = field(default=None, init=False)

    def tables(self, specs: Sequence[StepSpec], *, is_quick: bool = False) -> list[Json]:
        """Return a plan's steps with their calibration, as a spec's `[[steps]]` lists them."""
        effort = replace(self.effort, is_quick=is_quick)
        configured = (self.offers[spec.name].configure(spec, specs, effort) for spec in specs)
        steps = with_float_type(list(filter(None, configured)), self.format)
        return _settings(steps)

    def recipe(self, tables: Sequence[Json]) -> Recipe:
        rules, inputs = self.task.rules, self.task.inputs
        size = inputs.calibration_samples if rules.calibrates_on_text else inputs.calibration_size
        return recipe_of(tables, rules, inputs.calibration, size)

    def quick(self, specs: Sequence[StepSpec]) -> PrunedModel:
        self._latest = None
        return self._run(self.tables(specs, is_quick=True), NOT_KEPT, self.task.progress.quietly())

    def full(self, tables: Sequence[Json]) -> PrunedModel:
        """Return the model with all its calibration. The latest stays in memory, and others have checkpoints."""
        key = digest(tables)
        if not self._latest or self._latest[0] != key or is_spread(self._latest[1].model):
            self._latest = None  # This frees the old model before the new one is built.
            self._latest = (key, self._run(tables, self.kept.within(key), self.task.progress))
        pruned = self._latest[1]
        if self.task.rules.calibrates_on_text:  # An evaluation may have left it on the device.
            pruned.model.to_host()
        return pruned

    def _run(self, tables: Sequence[Json], checkpoints: Checkpoints, progress: Progress) -> PrunedModel:
        recipe, seed = self.recipe(tables), self.task.inputs.seed
        return run_recipe(recipe, self.task, seed, checkpoints, shared=self.shared, progress=progress)


@dataclass
class Measurer:
    budget: ShrinkSettings
    builder: ModelBuilder
    meter: CostMeter
    development: EvaluationSet
    test_size: int
    identity: object  # all else that decides a result
    run_id: str  # It keeps a timing to its own run, since the machine may be busier or quieter in another.

    @property
    def progress(self) -> Progress:
        return self.builder.task.progress

    @cached_property
    def _references(self) -> list[ReferenceOutputs]:
        task, halves = self.builder.task, self.development.test_inputs().halves()
        return [ReferenceOutputs(task.original, half, task.device, self.progress.quietly()) for half in halves]

    def predicted_max_drop(self, loss: Interval, error: float) -> float:
        """Predict, from a loss on the development examples, where its interval on the held-out ones will end."""
        examples = self.development.test_size
        # A few examples that did not change prove little, so the error has the floor of Bonett and Price (2012).
        noise = math.hypot(error, 2**0.5 / (examples + 2)) * math.sqrt(1 + examples / self.test_size)
        return loss.mean + STANDARD_ERRORS * noise + projected_reach(loss, examples, self.test_size)

    def _timed_costs(self, pruned: PrunedModel) -> Costs:
        costs, _ = self.meter.measure(pruned, SPEED_ROUNDS if self.budget.speedup else CANDIDATE_ROUNDS)
        return costs

    def trial(self, specs: Sequence[StepSpec], *, is_timed: bool = False, half: int = 0) -> QuickTrial:
        """Measure how far a quick model lies from the original. The second `half` is for confirming the first."""

        def compute() -> QuickTrial:
            pruned = self.builder.quick(specs)
            costs = self.meter.estimate(pruned.model)
            if is_timed:
                costs = costs.model_copy(update={"speedup": self._timed_costs(pruned).speedup})
            return QuickTrial(detail=self._references[half].distances(pruned.model).tolist(), **dict(costs))

        identity = [self.identity, "trial", _settings(specs), is_timed and self.run_id, half]
        return self.builder.task.workspace.remembered("a trial", identity, QuickTrial, compute)

    def costs(self, specs: Sequence[StepSpec]) -> Costs:
        """Measure a quick model's costs alone. It is timed only for a budget of speed."""
        is_timed = bool(self.budget.speedup)

        def compute() -> Costs:
            return self.meter.measure(self.builder.quick(specs), SPEED_ROUNDS if is_timed else 0)[0]

        identity = [self.identity, "costs", _settings(specs), is_timed and self.run_id]
        return self.builder.task.workspace.remembered("a trial's costs", identity, Costs, compute)

    def quick_estimate(self, specs: Sequence[StepSpec]) -> Candidate:
        tables = self.builder.tables(specs)

        def compute() -> Candidate:
            pruned = self.builder.quick(specs)
            return self._scored(pruned, tables, self._timed_costs(pruned), is_quick=True)

        identity = [self.identity, "draft", tables, self.budget.max_drop is not None, self.run_id]
        return self.builder.task.workspace.remembered("a quick estimate", identity, Candidate, compute)

    def full(self, tables: Sequence[Json]) -> Candidate:
        """Build a candidate with all its calibration, and score it. It is timed later, if it is chosen."""

        def compute() -> Candidate:
            pruned = self.builder.full(tables)
            self.progress.stage("Trying it on the examples that guide the search")
            return self._scored(pruned, tables, self.meter.estimate(pruned.model), is_quick=False)

        identity = [self.identity, "finished, reselected", tables, self.budget.max_drop is not None]
        return self.builder.task.workspace.remembered("a finished candidate", identity, Candidate, compute)

    def _scored(self, pruned: PrunedModel, tables: Sequence[Json], costs: Costs, *, is_quick: bool) -> Candidate:
        blocks, original = self.meter.blocks_left(pruned), self.meter.original
        distance = None
        if self.budget.max_drop is not None:
            distance = float(self._references[0].distances(pruned.model).mean())
        score = self.development.score(pruned.model)
        return Candidate(
            **dict(costs),
            bytes_share=costs.bytes / original.bytes,
            flops_share=costs.flops / original.flops,
            measure=score.measure,
            quality=score.quality,
            drop=score.drop,
            most_drop=self.predicted_max_drop(score.loss, score.error),
            collapsed=[lost_class.name for lost_class in score.collapsed],
            distance=distance,
            is_draft=is_quick,
            steps=list(tables),
            blocks=blocks,
        )


def _settings(specs: Sequence[StepSpec]) -> list[Json]:
    return [{"step": spec.name} | spec.model_dump(exclude_unset=True) for spec in specs]
