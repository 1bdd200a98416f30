"""Checking a recipe against a model, and then running its steps in order."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from prunelab.calibration.batches import Calibration
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.exports.padding import pad
from prunelab.hardware.devices import retry_on_oom
from prunelab.models.base import Model
from prunelab.models.structures import STRUCTURES
from prunelab.progress import Progress
from prunelab.results.prune import StepResult
from prunelab.solvers.masks import rounded
from prunelab.specs.recipes import Recipe
from prunelab.specs.step_bases import PlannedSpec, StepSpec
from prunelab.specs.steps import DistilSpec, QuantiseSpec
from prunelab.steps.base import Scope, Step, StepInputs
from prunelab.steps.structured.planned import PlannedStep
from prunelab.structure.tokens import merging_lifted
from prunelab.tasks.base import Task

MEMORY_REMEDY = "Use a smaller --window, or --dtype bfloat16."
SHARE_A_FOLDER = ("channels", "zeros", "distil")  # of checkpoints, where stopped runs of format 1 have theirs


@dataclass(frozen=True)
class Pruned:
    model: Model
    steps: list[StepResult]
    structure: str | None  # the last that a step removed, in whose units the sparsity is counted
    dense_units: int
    notes: list[str]

    @property
    def sparsity(self) -> float:
        """The share of the dense model's units that is gone. Channels and weights also go with other steps, so they
        are counted on the model as it is now."""
        if self.structure in STRUCTURES:
            return (self.dense_units - STRUCTURES[self.structure].count(self.model)[0]) / self.dense_units
        return 1 - math.prod(1 - (step.sparsity or 0) for step in self.steps if step.step == self.structure)


@dataclass(frozen=True)
class Sharing:
    """For one of many recipes on the same model and calibration."""

    files: Checkpoints  # for what they learn of the dense model
    progress: Progress


def _steps(
    recipe: Recipe,
    task: Task,
    model: Model,
    seed: int,
    checkpoints: Checkpoints,
    batch_size: int | None,
    sharing: Sharing | None = None,
) -> list[Step[Any]]:
    def calibration(spec: StepSpec) -> Calibration:
        data = task.calibration_for(spec)
        data = data.spelled(model.spelling) if model.spelling else data
        return data.limited(batch_size) if batch_size else data

    def seen_by(specs: Sequence[StepSpec]) -> list[Calibration]:
        return [task.calibration_for(spec) for spec in specs if spec.reads_data and not spec.counts_all_text]

    def read_by(specs: Sequence[StepSpec]) -> list[Calibration]:
        return [calibration(spec) for spec in specs if spec.reads_data]

    steps, seen, workspace = [], Counter[str](), task.workspace
    sharing = sharing or Sharing(checkpoints.within("dense"), workspace.progress)
    together = [spec for spec in recipe.steps if isinstance(spec, PlannedSpec) and spec.is_joint]
    for place, spec in enumerate(recipe.steps):
        seen[spec.name] += 1
        own = checkpoints if seen[spec.name] == 1 else checkpoints.within(f"{spec.name}-{seen[spec.name]}")
        own = own if spec.name in SHARE_A_FOLDER else checkpoints.within(f"step-{place + 1}")
        inputs = StepInputs(
            calibration=partial(calibration, spec),
            device=workspace.device,
            precision=task.export_dtype,
            seed=seed,
            progress=sharing.progress,
            checkpoints=own,
            seen=partial(seen_by, recipe.steps[:place]),
            later=partial(read_by, recipe.steps[place + 1 :]),
            keeps_zeros=any(each.structure == "weights" for each in recipe.steps[:place]),
            shared=sharing.files,
            together=together,
        )
        kind: type[Step[Any]] = PlannedStep if spec.is_joint else resolve_name(spec.implementation)
        steps.append(kind(spec, inputs))
    return steps


def _merging_for(step: Step[Any], model: Model) -> AbstractContextManager[None]:
    """Only distillation works on merged tokens."""
    return nullcontext() if isinstance(step.spec, DistilSpec) else merging_lifted(lambda: model.image_blocks)


def _scopes(steps: list[Step[Any]], model: Model) -> list[Scope]:
    scopes: list[Scope] = []
    for step in steps:
        with _merging_for(step, model):
            scopes.append(step.check(model, {name for scope in scopes for name in scope.tensors}))
    return scopes


def check_recipe(recipe: Recipe, task: Task) -> Scope:
    """Refuse what a step cannot handle, before any of them works. Returns what they will do together."""
    task.check(model := task.original())
    scopes = _scopes(_steps(recipe, task, model, 0, NOT_KEPT, None), model)
    tensors = {name for each in scopes for name in each.tensors}
    notes = [note for each in scopes for note in each.notes]
    return Scope(tensors, notes, all(scope.is_stock for scope in scopes) and not task.record.get("needs_load_pruned"))


def memory_needed(recipe: Recipe, task: Task) -> dict[str, int]:
    """Bytes by purpose: of disk for all steps, else for the step that needs most. It reads their calibration."""
    for spec in recipe.steps:
        task.calibration_for(spec)
    needed, steps = Counter[str](), _steps(recipe, task, model := task.original(), 0, NOT_KEPT, None)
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
    sharing: Sharing | None = None,
) -> Pruned:
    """If memory runs out, it starts again from the checkpoints with half the batch. `pads` is --pad."""

    def attempt(batch_size: int) -> Pruned:
        steps = _steps(recipe, task, model := task.editable_copy(), seed, checkpoints, batch_size, sharing)
        structure = recipe.structures[-1] if recipe.structures else None
        units = STRUCTURES[structure].count(model)[1] if structure in STRUCTURES else 0
        scopes, results = _scopes(steps, model), []
        _round(model, model.changed, task.export_dtype)  # what an adapter added
        for step in steps:
            step.prepare(model)
        notes = []
        for step, scope in zip(steps, scopes, strict=True):
            if pads and isinstance(step.spec, QuantiseSpec):  # after which no shape may change
                notes = pad(model, task.export_dtype)
            with _merging_for(step, model):
                results.append(step.apply(model, scope.tensors))
            model.changed |= scope.tensors
            _round(model, scope.tensors, task.export_dtype)
        if pads and not recipe.quantising:
            notes = pad(model, task.export_dtype)
        return Pruned(model, results, structure, units, notes)

    largest = max((task.calibration_for(step).batch_size for step in recipe.steps), default=1)
    return retry_on_oom(attempt, largest, task.workspace.progress.note, MEMORY_REMEDY)


@torch.no_grad()
def _round(model: Model, names: set[str], dtype: torch.dtype) -> None:
    """What is measured must be what is exported."""
    state = model.module.state_dict()
    on_a_grid = {state[name].data_ptr() for name in model.quantised}  # under any name, as a tied head has two
    for name, tensor in state.items():
        if (
            name in names
            and tensor.data_ptr() not in on_a_grid
            and tensor.is_floating_point()
            and tensor.dtype != dtype
        ):
            tensor.copy_(rounded(tensor, dtype))
