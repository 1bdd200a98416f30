"""Checking a recipe against a model, and then running its steps in order."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch

from prunelab.calibration.batches import Calibration
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.models.base import Model
from prunelab.models.devices import halving
from prunelab.models.structures import STRUCTURES
from prunelab.results.prune import StepResult
from prunelab.solvers.masks import rounded
from prunelab.specs.recipes import Recipe
from prunelab.steps.base import Inputs, Scope, Step
from prunelab.tasks.base import Task

MEMORY_REMEDY = "Use a smaller --window, or --dtype bfloat16."


@dataclass(frozen=True)
class Pruned:
    model: Model
    steps: list[StepResult]
    structure: str | None  # the last that a step removed, in whose units the sparsity is counted
    dense_units: int

    @property
    def sparsity(self) -> float:
        """Measured on the model as it is now: the share of the dense model's units that is gone."""
        if not self.structure:
            return 0.0
        return (self.dense_units - STRUCTURES[self.structure].count(self.model)[0]) / self.dense_units


def _steps(recipe: Recipe, task: Task, seed: int, checkpoints: Checkpoints, batch_size: int | None) -> list[Step[Any]]:
    def calibration(name: str | None) -> Calibration:
        return task.calibration(name).limited(batch_size) if batch_size else task.calibration(name)

    steps, seen, workspace = [], Counter[str](), task.workspace
    for spec in recipe.steps:
        seen[spec.name] += 1
        own = checkpoints if seen[spec.name] == 1 else checkpoints.within(f"{spec.name}-{seen[spec.name]}")
        data: Callable[[], Calibration] = partial(calibration, spec.calibration)
        inputs = Inputs(data, workspace.device, task.export_dtype, seed, workspace.progress, own)
        steps.append(import_module(f"prunelab.steps.{spec.name}").STEP(spec, inputs))
    return steps


def _scopes(steps: list[Step[Any]], model: Model) -> list[Scope]:
    scopes: list[Scope] = []
    for step in steps:
        scopes.append(step.check(model, {name for scope in scopes for name in scope.tensors}))
    return scopes


def check_recipe(recipe: Recipe, task: Task) -> Scope:
    """Refuse what a step cannot handle, before any of them works. Returns what they will do together."""
    task.check(model := task.dense())
    scopes = _scopes(_steps(recipe, task, 0, NOT_KEPT, None), model)
    return Scope({name for scope in scopes for name in scope.tensors}, [note for each in scopes for note in each.notes])


def memory_needed(recipe: Recipe, task: Task) -> dict[str, int]:
    """Bytes by purpose: of disk for all steps, else for the step that needs most. It reads their calibration."""
    needed, steps = Counter[str](), _steps(recipe, task, 0, NOT_KEPT, None)
    for step in steps:
        step.inputs.calibration()
    for step, scope in zip(steps, _scopes(steps, task.dense()), strict=True):
        for purpose, size in step.memory(task.dense(), scope.tensors).items():
            needed[purpose] = needed[purpose] + size if purpose == "disk" else max(needed[purpose], size)
    return dict(needed)


def run_recipe(recipe: Recipe, task: Task, seed: int, checkpoints: Checkpoints) -> Pruned:
    """If memory runs out, it starts again from the checkpoints with half the batch."""

    def attempt(batch_size: int) -> Pruned:
        model, steps = task.own(), _steps(recipe, task, seed, checkpoints, batch_size)
        structure = recipe.structures[-1] if recipe.structures else None
        units, scopes, results = STRUCTURES[structure].count(model)[1] if structure else 0, _scopes(steps, model), []
        _round(model, model.changed, task.export_dtype)  # what an adapter added
        for step in steps:
            step.prepare(model)
        for step, scope in zip(steps, scopes, strict=True):
            results.append(step.apply(model, scope.tensors))
            model.changed |= scope.tensors
            _round(model, scope.tensors, task.export_dtype)
        return Pruned(model, results, structure, units)

    largest = max(task.calibration(step.calibration).batch_size for step in recipe.steps)
    return halving(attempt, largest, task.workspace.progress.note, MEMORY_REMEDY)


@torch.no_grad()
def _round(model: Model, names: set[str], dtype: torch.dtype) -> None:
    """What is measured must be what is exported."""
    for name, tensor in model.module.state_dict().items():
        if name in names and tensor.is_floating_point() and tensor.dtype != dtype:
            tensor.copy_(rounded(tensor, dtype))
