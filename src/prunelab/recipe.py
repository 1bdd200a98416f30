"""Checking a recipe against a model, and then running its steps in order."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prunelab.calibration.batches import Calibration, calibration_of_first
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.exports.safetensors.shapes import pad
from prunelab.files import Json
from prunelab.hardware.devices import retry_on_oom
from prunelab.hardware.disk_tensors import loaded, parts_of
from prunelab.models.base import Model
from prunelab.models.counts import COUNTED, unit_counts
from prunelab.progress import Progress
from prunelab.ranks import ALONE, Ranks
from prunelab.results.prune import StepResult
from prunelab.solvers.masks import cast_keeping_nonzeros
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import STEPS
from prunelab.steps.base import Scope, Step, StepInputs, step_for
from prunelab.structure.tokens import merging_disabled
from prunelab.tasks.base import Task

MEMORY_REMEDY = "Use a smaller --window, or --dtype bfloat16."


@dataclass(frozen=True)
class PrunedModel:
    """The model that a recipe made, and what each step reported."""

    model: Model
    steps: list[StepResult]
    structure: str | None  # the last that a step removed, in whose units the sparsity is counted
    original_units: int
    notes: list[str]

    @property
    def sparsity(self) -> float:
        """The share of the original's units that is gone."""
        if self.structure in COUNTED:  # Other steps also take channels and weights, so these are counted anew.
            return (self.original_units - unit_counts(self.model, self.structure)[0]) / self.original_units
        return 1 - math.prod(1 - (step.sparsity or 0) for step in self.steps if step.step == self.structure)


@dataclass(frozen=True)
class RecipeRun:
    """A recipe with all that its steps are given."""

    recipe: Recipe
    task: Task
    calibration_for: Callable[[StepSpec], Calibration]
    progress: Progress
    seed: int = 0
    checkpoints: Checkpoints = NOT_KEPT
    shared: Checkpoints | None = None
    pads: bool = False
    ranks: Ranks = ALONE

    def steps(self, model: Model, batch_size: int | None = None) -> list[Step[Any]]:
        def calibration(spec: StepSpec) -> Calibration:
            data = self.calibration_for(spec)
            data = data.spelled(model.spelling) if model.spelling else data
            return data.with_max_batch(batch_size) if batch_size else data

        def seen_by(specs: Sequence[StepSpec]) -> list[Calibration]:
            return [self.calibration_for(spec) for spec in specs if spec.reads_data and not spec.counts_all_text]

        def read_by(specs: Sequence[StepSpec]) -> list[Calibration]:
            return [calibration(spec) for spec in specs if spec.reads_data]

        steps, specs = [], self.recipe.steps
        checkpoints = replace(self.checkpoints, ranks=self.ranks)
        for index, spec in enumerate(specs):
            earlier = specs[:index]
            inputs = StepInputs(
                calibration=partial(calibration, spec),
                device=self.task.workspace.device,
                precision=self.task.export_dtype,
                seed=self.seed,
                progress=self.progress,
                checkpoints=_checkpoints_of(spec, earlier, checkpoints),
                earlier_calibrations=partial(seen_by, earlier),
                later_calibrations=partial(read_by, specs[index + 1 :]),
                keeps_zeros=any(other.structure == "weights" for other in earlier),
                shared=replace(self.shared, ranks=self.ranks) if self.shared else checkpoints.within("dense"),
                together=[other for other in specs if other.is_joint],
                all_types=self.recipe.all_types,
                is_written=self.task.inputs.is_written,
                ranks=self.ranks,
            )
            steps.append(step_for(spec, inputs))
        return steps

    def attempt(self, batch_size: int | None = None) -> PrunedModel:
        model, dtype = self.task.editable_copy(), self.task.export_dtype
        steps = self.steps(model, batch_size)
        structure = self.recipe.structures[-1] if self.recipe.structures else None
        units = unit_counts(model, structure)[1] if structure in COUNTED else 0
        scopes, results, notes = _scopes(steps, model), [], []
        _round_to_export(model, model.changed, dtype)  # An adapter may have changed these.
        for step in steps:
            step.prepare(model)
        for step, scope in zip(steps, scopes, strict=True):
            if self.pads and step.fixes_shapes:
                notes = pad(model, dtype)
            with _token_merging_for(step, model):
                results.append(step.apply(model, scope.tensors))
            model.changed |= scope.tensors
            _round_to_export(model, scope.tensors, dtype)
        if self.pads and not any(step.fixes_shapes for step in steps):
            notes = pad(model, dtype)
        return PrunedModel(model, results, structure, units, notes)

    def request(self) -> Json:
        """Return what `join_recipe` needs to do the same on another rank."""
        folders = [checkpoints and checkpoints.folder for checkpoints in (self.checkpoints, self.shared)]
        return {
            "steps": [[spec.name, spec.model_dump(mode="json", exclude_unset=True)] for spec in self.recipe.steps],
            "all_types": [spec.model_dump(mode="json", exclude_unset=True) for spec in self.recipe.all_types],
            "seed": self.seed,
            "pads": self.pads,
            "folders": [folder and str(folder) for folder in folders],
        }

    def with_ranks(self, ranks: Ranks) -> "RecipeRun":
        """Hand the first rank's calibration to the others, which so read no data and generate no answers."""
        by_step = {
            id(spec): calibration_of_first(self.calibration_for(spec) if ranks.is_first else None, ranks)
            for spec in self.recipe.steps
        }
        return replace(self, calibration_for=lambda spec: by_step[id(spec)], ranks=ranks)


def _steps(recipe: Recipe, task: Task, model: Model) -> list[Step[Any]]:
    return RecipeRun(recipe, task, task.calibration_for, task.workspace.progress).steps(model)


def _checkpoints_of(spec: StepSpec, earlier: Sequence[StepSpec], checkpoints: Checkpoints) -> Checkpoints:
    if spec.has_checkpoint_folder:
        return checkpoints.within(f"step-{len(earlier) + 1}")
    repeats = [other.name for other in earlier].count(spec.name)
    return checkpoints.within(f"{spec.name}-{repeats + 1}") if repeats else checkpoints


def _token_merging_for(step: Step[Any], model: Model) -> AbstractContextManager[None]:
    return nullcontext() if step.runs_on_merged_tokens else merging_disabled(lambda: model.image_blocks)


def _scopes(steps: list[Step[Any]], model: Model) -> list[Scope]:
    scopes: list[Scope] = []
    for step in steps:
        with _token_merging_for(step, model):
            scopes.append(step.check(model, {name for scope in scopes for name in scope.tensors}))
    return scopes


def check_recipe(recipe: Recipe, task: Task) -> Scope:
    """Refuse what a step cannot handle, before any of them works. Return what they will do together."""
    model = task.original()
    task.check(model)
    scopes = _scopes(_steps(recipe, task, model), model)
    tensors = {name for scope in scopes for name in scope.tensors}
    notes = [note for scope in scopes for note in scope.notes]
    return Scope(tensors, notes, all(scope.is_stock for scope in scopes) and not task.record.get("needs_load_pruned"))


def memory_needed(recipe: Recipe, task: Task) -> dict[str, int]:
    """Return bytes by purpose: the sum over the steps for the disk, and the maximum for the rest."""
    for spec in recipe.steps:  # Data that cannot be read is refused here, also where no estimate needs it.
        task.calibration_for(spec)
    model, needed = task.original(), Counter[str]()
    steps = _steps(recipe, task, model)
    for step, scope in zip(steps, _scopes(steps, model), strict=True):
        for purpose, size in step.memory(model, scope.tensors).items():
            needed[purpose] = needed[purpose] + size if purpose == "disk" else max(needed[purpose], size)
    return dict(needed)


def run_recipe(
    recipe: Recipe,
    task: Task,
    seed: int,
    checkpoints: Checkpoints,
    *,
    pads: bool = False,
    shared: Checkpoints | None = None,
    progress: Progress | None = None,
) -> PrunedModel:
    """Run the steps on a copy of the model. If memory runs out, start again from the checkpoints with half the batch.

    With `pads`, zeros fill the layers up to sizes that the model's config can express. Where many recipes have the same
    model and calibration, `shared` holds what they learn of the original, and `progress` may replace the task's.
    """
    progress = progress or task.workspace.progress
    run = RecipeRun(recipe, task, task.calibration_for, progress, seed, checkpoints, shared, pads)
    largest = max((task.calibration_for(step).batch_size for step in recipe.steps), default=1)
    reads_data = any(step.reads_data for step in recipe.steps)
    if reads_data and (ranks := task.workspace.call_ranks(run.request())).count > 1:
        return run.with_ranks(ranks).attempt()  # A rank that started again would leave the others waiting.
    return retry_on_oom(run.attempt, largest, task.workspace.progress.note, MEMORY_REMEDY)


def join_recipe(request: Json, task: Task, ranks: Ranks) -> None:
    """Do this rank's share of the recipe that the first rank runs."""
    steps = tuple(STEPS[name].model_validate(settings) for name, settings in request["steps"])
    recipe = Recipe(steps, "", tuple(map(QuantiseSpec.model_validate, request["all_types"])))
    checkpoints, shared = (folder and Checkpoints(Path(folder)) for folder in request["folders"])
    progress, seed = task.workspace.progress.quietly(), request["seed"]
    run = RecipeRun(
        recipe, task, task.calibration_for, progress, seed, checkpoints or NOT_KEPT, shared, request["pads"]
    )
    run.with_ranks(ranks).attempt()


@torch.no_grad()
def _round_to_export(model: Model, names: set[str], dtype: torch.dtype) -> None:
    """Round these tensors to the export's dtype, so that what is measured is what is exported."""
    state = model.module.state_dict()
    quantised = {state[name].data_ptr() for name in model.quantised}  # A tied head has two names, but one address.
    for tensor in [torch.atleast_1d(state[name]) for name in names & state.keys()]:
        if tensor.data_ptr() not in quantised and tensor.is_floating_point() and tensor.dtype != dtype:
            for rows in parts_of(tensor):
                values = loaded(tensor[rows])
                rounded = cast_keeping_nonzeros(values, dtype).to(tensor.dtype)
                if not torch.equal(rounded, values):  # A streamed tensor would be written to disk for nothing.
                    tensor[rows].copy_(rounded)
