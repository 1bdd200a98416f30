"""`prune`: one pruned model, measured beside the original, and exported on request."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from prunelab.checkpoints import Checkpoints
from prunelab.evaluate.sets import Assessment
from prunelab.exports.base import export_for
from prunelab.files import Json, digest
from prunelab.jobs import exporting
from prunelab.jobs.cells import Cell
from prunelab.jobs.compression import BudgetSearch, assess_final_model, open_task
from prunelab.jobs.context import Context
from prunelab.jobs.recipes import check_scope, read_calibration
from prunelab.recipe import PrunedModel, run_recipe
from prunelab.report.card import card_facts, pruning_summary, write_card
from prunelab.results.prune import AutoChoice, Measurement, PruneCell, TrialCell, TypeResult
from prunelab.shrink.verdict import choice_of, with_verdict
from prunelab.specs.jobs import PruneSpec
from prunelab.specs.recipes import Recipe, table_of
from prunelab.specs.resolve import format_of, recipes_of
from prunelab.specs.shrinking import ShrinkSettings
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import ChannelsSpec
from prunelab.structure.layers import parameter_count
from prunelab.study.auto import AutoSearch, trial_label
from prunelab.tasks.base import Task
from prunelab.tasks.image import ImageTask
from prunelab.verdicts.limits import on_classes


def run(context: Context, spec: PruneSpec) -> PruneCell:
    return exporting.exported(context, spec, PruneCell, partial(_pruning_cell, context, spec))


def _pruning_cell(context: Context, spec: PruneSpec) -> Cell[PruneCell]:
    task = open_task(context, spec)
    target = export_for(format_of(spec, recipes_of(spec, task.rules)[0]))
    multiple = target.rules_for(task.original()).width_multiple if target.format.needs_quantising else 1
    recipe, *others = recipes_of(spec, task.rules, multiple)
    for each in (*others, recipe):
        scope, left_whole = check_scope(context, task, each)
    exporting.check_formats(context, spec, recipe, task.original(), scope)
    # How many channels will stay is not always known yet, so the disk is checked for the export's smallest size.
    kept = sum(part.parameters for part in left_whole)
    if recipe.structures == ["weights"]:
        kept = parameter_count(task.original().module)
    for each in (*others, recipe):
        read_calibration(context, task, each, kept * task.export_dtype.itemsize if spec.out else 0)

    method = recipe.method
    search = choice = shared = searched_checkpoints = None
    step = next(iter(recipe.steps), None)
    if isinstance(step, ChannelsSpec) and step.method == "auto":
        if step.max_drop is None:
            chosen, choice = _choose_method(context, task, step)
        else:
            search = BudgetSearch(context, task, ShrinkSettings.of_channels(step))
            outcome = search.run()
            builder = search.builder
            (chosen,) = builder.recipe(outcome.chosen.steps).steps
            choice = choice_of(outcome, step.max_drop)
            # The search's checkpoints hold the refit of the channels that it chose.
            searched_checkpoints = builder.kept.within(digest(outcome.chosen.steps))
            shared = builder.shared
        recipe = replace(recipe, steps=(chosen, *recipe.steps[1:]))
    measuring = Cell("original", "dense", Measurement, lambda _: task.measure_original(recipe), reusable=False)
    (original,) = context.cells.complete([measuring])

    def one_model(recipe: Recipe, checkpoints: Checkpoints, draft: Callable[[], Path | None]) -> tuple[PruneCell, str]:
        """Return the result, and a sentence on the model's quality."""
        build = cache(lambda: run_recipe(recipe, task, spec.seed, checkpoints, pads=spec.pad, shared=shared))
        assessment, general = assess_final_model(context, task, search, original, recipe, build)
        fields = {
            "method": method,
            "auto": choice,
            "left_whole": left_whole,
            "general": general,
        }
        result = _result(recipe, build(), assessment, fields)
        score = assessment.score
        if score and search:
            result = with_verdict(result, search.spec.max_drop, search.held_out, score)
        elif score and (collapse := on_classes(score.collapsed).reason):
            result = result.model_copy(update={"warnings": [*result.warnings, collapse]})
        if folder := draft():
            result = exporting.with_export(context, spec, task, recipe, build(), result, folder)
        return result, assessment.summary

    def compute(checkpoints: Checkpoints) -> PruneCell:
        with ExitStack() as stack:
            draft = cache(lambda: stack.enter_context(exporting.drafting(context, spec)))
            made = [one_model(each, searched_checkpoints or checkpoints, draft) for each in (recipe, *others)]
            result, quality = made[0]
            result = _joined(spec.types, [each for each, _ in made]) if others else result
            if (folder := draft()) and result.export:
                facts = card_facts(result, exporting.inherited_metadata(task))
                write_card(folder, spec, pruning_summary(result, quality), result.export.loading, facts=facts)
        return result

    return Cell(method, "prune", PruneCell, compute, reusable=False)


def _joined(types: Sequence[str], results: Sequence[PruneCell]) -> PruneCell:
    """Return the first type's result, with the figures of all the types, and with all their notes and warnings."""
    by_type, warnings = [], []
    for name, each in zip(types, results, strict=True):
        figures: Json = {"bytes": each.pruned.bytes, "perplexity": each.pruned.perplexity, "general": each.general}
        by_type.append(TypeResult(type=name, step=each.steps[-1], export=each.export, **figures))
        warnings += [f"{name}: {warning}" for warning in each.warnings]
    notes = list(dict.fromkeys(note for each in results for note in each.notes))
    return results[0].model_copy(update={"by_type": by_type, "warnings": warnings, "notes": notes})


def _choose_method(context: Context, task: Task, step: ChannelsSpec) -> tuple[StepSpec, AutoChoice]:
    assert isinstance(task, ImageTask)  # The spec's checks refuse method auto for any other kind.
    search = AutoSearch(task, step, task.inputs.seed)
    settings = table_of(step.model_copy(update={"sparsity": None, "max_drop": None}))  # Each trial has its own.

    def cell(name: str, sparsity: float) -> Cell[TrialCell]:
        label = trial_label(name, sparsity)
        identity = [task.identity, label, settings, task.inputs.seed]
        return Cell(label, identity, TrialCell, partial(search.trial, name, sparsity), rekeyed=True)

    return search.choose(lambda names, sparsity: context.cells.complete([cell(name, sparsity) for name in names]))


def _result(recipe: Recipe, pruned: PrunedModel, assessment: Assessment, fields: Json) -> PruneCell:
    for step in pruned.steps:
        fields = fields | step.model_dump(include={"blocks", "token_growth"})
    if assessment.score:
        fields = fields | {"drop": assessment.score.drop, "measure": assessment.score.measure}
    return PruneCell(
        structure="+".join(recipe.structures),
        sparsity=pruned.sparsity,
        dense=assessment.dense,
        pruned=assessment.pruned,
        test_size=assessment.test_size,
        steps=pruned.steps,
        notes=[*(note for step in pruned.steps for note in step.notes), *pruned.notes],
        warnings=assessment.warnings,
        detail=assessment.pruned.per_example,
        **fields,
    )
