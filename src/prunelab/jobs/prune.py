"""`prune`: one pruned model, measured beside the dense one, and exported on request."""

from dataclasses import dataclass, replace
from functools import partial

from prunelab.checkpoints import Checkpoints
from prunelab.files import Json
from prunelab.jobs import exporting
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import base_source, fitted_source
from prunelab.jobs.prune_to_drop import Searched, search_to_drop
from prunelab.jobs.recipes import check_scope, read_calibration
from prunelab.jobs.shrinking import discard_points
from prunelab.models.kinds.detection import task_of
from prunelab.models.source import Source
from prunelab.recipe import run_recipe
from prunelab.report.jobs.harm import write_harm
from prunelab.results.prune import AutoChoice, Measurement, Part, PruneCell, TrialCell
from prunelab.specs.jobs import PruneSpec, ShrinkSpec
from prunelab.specs.recipes import Recipe, table_of
from prunelab.specs.steps import ChannelsSpec
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES, TaskRules
from prunelab.structure.layers import parameter_count
from prunelab.study.auto import AutoSearch, trial_label
from prunelab.tasks.base import Task
from prunelab.tasks.compared import ComparedTask
from prunelab.tasks.general_text import GeneralDistance
from prunelab.tasks.harm import harm_of
from prunelab.tasks.image import ImageTask
from prunelab.tasks.language import LanguageTask
from prunelab.tasks.table import TASKS
from prunelab.verdicts.budgets import on_classes


def run(context: Context, spec: PruneSpec) -> PruneCell:
    result = exporting.exported(context, spec, "prune", PruneCell, partial(_pruning_cell, context, spec))
    discard_points(context)
    return result


def _pruning_cell(context: Context, spec: PruneSpec) -> Cell[PruneCell]:
    task, recipe = _open(context, spec)
    scope, whole = check_scope(context, task, recipe)
    exporting.check_formats(context, spec, recipe, task.original(), scope)
    # The export's least size: how many channels will stay is not always known yet.
    kept = (
        sum(part.parameters for part in whole)
        if recipe.structures != ["weights"]
        else parameter_count(task.original().module)
    )
    read_calibration(context, task, recipe, kept * task.export_dtype.itemsize if spec.out else 0)
    method, most, choice, searched = recipe.method, recipe.max_drop, None, None
    if most is not None:
        searched = search_to_drop(context, spec, task, recipe)
        recipe, choice = searched.recipe, searched.choice
    elif recipe.searches:
        recipe, choice = _searched(context, task, recipe)
    (dense,) = context.cells.complete(
        [Cell("dense", "dense", Measurement, lambda _: task.measure_dense(recipe), reusable=False)]
    )
    pruning = Pruning(context, spec, task, recipe, dense, choice, whole, method, searched)
    return Cell(method, "prune", PruneCell, pruning.compute, reusable=False)


def rules_for(context: Context, source: Source | None, spec: PruneSpec | ShrinkSpec) -> TaskRules:
    if source:
        return TASK_RULES[task_of(source, any_head=spec.finetune is not None, has_data=bool(spec.data))]
    return TASK_RULES[context.cache.given.task if context.cache.given else "image"]


def _open(context: Context, spec: PruneSpec) -> tuple[Task, Recipe]:
    rules = rules_for(context, base := base_source(context), spec)
    (recipe,) = recipes_of(spec, rules)
    development = 0 if recipe.max_drop is None else spec.proxy_size
    return TASKS[rules.name](context, spec, fitted_source(context, base, spec), development), recipe


def _searched(context: Context, task: Task, recipe: Recipe) -> tuple[Recipe, AutoChoice]:
    step, seed = recipe.steps[0], context.spec.seed
    assert isinstance(task, ImageTask) and isinstance(step, ChannelsSpec)
    search = AutoSearch(task, step, seed)
    # Each trial has its own sparsity.
    settings = table_of(step.model_copy(update={"sparsity": None, "max_drop": None}))

    def cell(name: str, sparsity: float) -> Cell[TrialCell]:
        label = trial_label(name, sparsity)
        return Cell(
            label,
            [task.identity, label, settings, seed],
            TrialCell,
            partial(search.trial, name, sparsity),
            rekeyed=True,
        )

    chosen, choice = search.choose(
        lambda names, sparsity: context.cells.complete([cell(each, sparsity) for each in names])
    )
    return replace(recipe, steps=(chosen, *recipe.steps[1:])), choice


@dataclass(frozen=True)
class Pruning:
    context: Context
    spec: PruneSpec
    task: Task
    recipe: Recipe
    dense: Measurement
    choice: AutoChoice | None
    whole: list[Part]
    method: str
    searched: Searched | None

    def _general_distance(self) -> GeneralDistance | None:
        """A language model has no held-out data, so every one that predicts tokens is compared on general text."""
        if isinstance(self.task, LanguageTask) and self.task.original().output == "tokens":
            return GeneralDistance(self.task)
        return None

    def compute(self, checkpoints: Checkpoints) -> PruneCell:
        spec, recipe = self.spec, self.recipe
        checkpoints, sharing = (
            (self.searched.checkpoints, self.searched.sharing) if self.searched else (checkpoints, None)
        )
        general = self._general_distance()
        pruned = run_recipe(recipe, self.task, spec.seed, checkpoints, pads=spec.pad, sharing=sharing)
        outcome = self.task.compare(self.dense, pruned.model, recipe)
        if isinstance(self.task, ComparedTask):
            write_harm(self.context.run, harm_of(self.task, pruned.model))
        details: Json = {}
        for step in pruned.steps:
            details |= step.model_dump(include={"blocks", "token_growth"})
        warnings = list(outcome.warnings)
        if not self.searched and (collapse := on_classes(outcome.collapsed).reason):  # else the verdict says it
            warnings.append(collapse)
        result = PruneCell(
            structure="+".join(recipe.structures),
            method=self.method,
            sparsity=pruned.sparsity,
            dense=outcome.dense,
            pruned=outcome.pruned,
            drop=outcome.drop,
            test_size=outcome.test_size,
            auto=self.choice,
            steps=pruned.steps,
            left_whole=self.whole,
            notes=[*(note for step in pruned.steps for note in step.notes), *pruned.notes],
            warnings=warnings,
            measure=outcome.measure,
            general=general.of(pruned.model) if general else None,
            detail=outcome.per_example,
            **details,
        )
        if self.searched:
            result = self.searched.judged(result, pruned.model)
        if not spec.out:
            return result
        return exporting.write_pruned(self.context, spec, self.task, recipe, pruned.model, result, outcome.summary)
