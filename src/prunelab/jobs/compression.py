"""What `prune` and `shrink` share: opening the task, starting a budget search, and testing the final model."""

import shutil
from collections.abc import Callable
from functools import partial

from prunelab.checkpoints import Checkpoints
from prunelab.evaluate.sets import Assessment
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import base_source, fitted_source
from prunelab.jobs.recipes import read_calibration
from prunelab.recipe import PrunedModel
from prunelab.report.jobs.items import write_harm
from prunelab.results.prune import GeneralText, Measurement
from prunelab.results.shrink import Surveyed
from prunelab.shrink.setup import BudgetSearch, RunServices
from prunelab.shrink.verdict import too_few_warning
from prunelab.specs.jobs import PruneSpec, ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import ShrinkSettings
from prunelab.steps.structured.statistics import LayerStatistics
from prunelab.tasks.base import Task
from prunelab.tasks.table import task_class, task_inputs

CANDIDATES_FOLDER = "checkpoints/points"


def open_task(context: Context, spec: PruneSpec | ShrinkSpec) -> Task:
    base, given = base_source(context), context.cache.given
    kind = task_class(spec, base, given.task if given else None)
    inputs = task_inputs(spec, kind, on_gpu=context.device.type != "cpu")
    return kind(context, inputs, fitted_source(context, base, spec))


def budget_search(context: Context, task: Task, settings: ShrinkSettings) -> BudgetSearch:
    def complete_once(identity: object, statistics: LayerStatistics, gather: Callable[[], None]) -> None:
        def compute(_: Checkpoints) -> Surveyed:
            gather()
            return Surveyed()

        cell = Cell("the original model", identity, Surveyed, compute, reusable=False)
        if context.cells.find(cell) and not statistics.is_complete:
            context.cells.forget(cell)
        context.cells.complete([cell])

    folder = context.run.path / CANDIDATES_FOLDER
    require_room = partial(read_calibration, context, task)
    services = RunServices(context.run.id, folder, context.cells.shared_folder, require_room, complete_once)
    search = BudgetSearch(task, settings, services)
    if warning := too_few_warning(search):
        context.progress.announce(warning)
    return search


def discard_candidates(context: Context) -> None:
    """Delete the candidates' checkpoints. They outlive their cells, since the chosen one is built again from them."""
    shutil.rmtree(context.run.path / CANDIDATES_FOLDER, ignore_errors=True)


def assess_final_model(
    context: Context,
    task: Task,
    search: BudgetSearch | None,
    original: Measurement,
    recipe: Recipe,
    build: Callable[[], PrunedModel],
) -> tuple[Assessment, GeneralText | None]:
    """Test the model that `build` returns on the held-out examples and on general text, and save its worst examples.

    `build` is called for each test, since the first may leave the model spread over devices.
    """
    drift_of = task.general_text_drift()
    assess = search.held_out.assess if search else task.compare
    assessment = assess(original, build().model, recipe)
    if assessment.harm:
        write_harm(context.run, assessment.harm)
    return assessment, drift_of(build().model)
