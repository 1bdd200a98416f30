"""Checking a recipe against a model, and then running its steps in order."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from prunelab.calibration.batches import Calibration
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.exports.safetensors.shapes import pad
from prunelab.hardware.devices import retry_on_oom
from prunelab.models.base import Model
from prunelab.models.counts import COUNTED, unit_counts
from prunelab.progress import Progress
from prunelab.results.prune import StepResult
from prunelab.solvers.masks import cast_keeping_nonzeros
from prunelab.specs.recipes import Recipe
from prunelab.specs.step_bases import StepSpec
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


def _steps(
    recipe: Recipe,
    task: Task,
    model: Model,
    seed: int = 0,
    checkpoints: Checkpoints = NOT_KEPT,
    batch_size: int | None = None,
    shared: Checkpoints | None = None,
    progress: Progress | None = None,
) -> list[Step[Any]]:
    def calibration(spec: StepSpec) -> Calibration:
        data = task.calibration_for(spec)
        data = data.spelled(model.spelling) if model.spelling else data
        return data.with_max_batch(batch_size) if batch_size else data

    def seen_by(specs: Sequence[StepSpec]) -> list[Calibration]:
        return [task.calibration_for(spec) for spec in specs if spec.reads_data and not spec.counts_all_text]

    def read_by(specs: Sequence[StepSpec]) -> list[Calibration]:
        return [calibration(spec) for spec in specs if spec.reads_data]

    steps = []
    for index, spec in enumerate(recipe.steps):
        earlier = recipe.steps[:index]
        inputs = StepInputs(
            calibration=partial(calibration, spec),
            device=task.workspace.device,
            precision=task.export_dtype,
            seed=seed,
            progress=progress or task.workspace.progress,
            checkpoints=_checkpoints_of(spec, earlier, checkpoints),
            earlier_calibrations=partial(seen_by, earlier),
            later_calibrations=partial(read_by, recipe.steps[index + 1 :]),
            keeps_zeros=any(other.structure == "weights" for other in earlier),
            shared=shared or checkpoints.within("dense"),
            together=[other for other in recipe.steps if other.is_joint],
        )
        steps.append(step_for(spec, inputs))
    return steps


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

    def attempt(batch_size: int) -> PrunedModel:
        model, dtype = task.editable_copy(), task.export_dtype
        steps = _steps(recipe, task, model, seed, checkpoints, batch_size, shared, progress)
        structure = recipe.structures[-1] if recipe.structures else None
        units = unit_counts(model, structure)[1] if structure in COUNTED else 0
        scopes, results, notes = _scopes(steps, model), [], []
        _round_to_export(model, model.changed, dtype)  # An adapter may have changed these.
        for step in steps:
            step.prepare(model)
        for step, scope in zip(steps, scopes, strict=True):
            if pads and step.fixes_shapes:
                notes = pad(model, dtype)
            with _token_merging_for(step, model):
                results.append(step.apply(model, scope.tensors))
            model.changed |= scope.tensors
            _round_to_export(model, scope.tensors, dtype)
        if pads and not any(step.fixes_shapes for step in steps):
            notes = pad(model, dtype)
        return PrunedModel(model, results, structure, units, notes)

    largest = max((task.calibration_for(step).batch_size for step in recipe.steps), default=1)
    return retry_on_oom(attempt, largest, task.workspace.progress.note, MEMORY_REMEDY)


@torch.no_grad()
def _round_to_export(model: Model, names: set[str], dtype: torch.dtype) -> None:
    """Round these tensors to the export's dtype, so that what is measured is what is exported."""
    state = model.module.state_dict()
    quantised = {state[name].data_ptr() for name in model.quantised}  # A tied head has two names, but one address.
    for tensor in [state[name] for name in names & state.keys()]:
        if tensor.data_ptr() not in quantised and tensor.is_floating_point() and tensor.dtype != dtype:
            tensor.copy_(cast_keeping_nonzeros(tensor, dtype))
