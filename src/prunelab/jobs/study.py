"""`study`: do any feature classes escape the selection plateau?"""

from functools import partial
from itertools import product
from typing import Literal

from prunelab.features import kappa_of, reference_indicators
from prunelab.files import digest
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import fitted_source
from prunelab.labels import removed
from prunelab.results.study import (
    FeatureCell,
    GridCell,
    MaskTerms,
    Mechanism,
    OriginalCell,
    ScorerCell,
    SpectrumCell,
    StudyCell,
    StudyResult,
    TaylorTerms,
    curve_name,
)
from prunelab.specs.inputs import study_inputs
from prunelab.specs.jobs import StudySpec
from prunelab.specs.studies import FusionSettings
from prunelab.structure.layers import parameter_count
from prunelab.study.experiment import OPTIMIZERS, Experiment
from prunelab.study.mechanism import Expansions
from prunelab.study.problems import StudyTask
from prunelab.tasks.image import ImageTask
from prunelab.tasks.next_token import NextTokenTask
from prunelab.tasks.table import task_class
from prunelab.verdicts.plateau import study_verdict


def run(context: Context, spec: StudySpec) -> StudyResult:
    # A user's own feature may be broken, which should show before the model loads.
    shapes = {name: digest(reference_indicators(name).tolist()) for name in spec.features}
    task = _task_for(context, spec)
    experiment = Experiment(task, spec)
    grid = spec.sparsity
    if not isinstance(grid, list):
        identity = [experiment.identity, "grid", spec.signal]
        grid = context.remembered("sparsity grid", identity, GridCell, experiment.grid).grid
    experiment.check(grid)
    cells = context.cells.complete(_plan(experiment, grid, shapes))
    scorers = [cell for cell in cells if isinstance(cell, ScorerCell)]
    features = [cell for cell in cells if isinstance(cell, FeatureCell)]
    plateau = [cell for cell in scorers if cell.role == "plateau"]
    searched = [cell for cell in features if cell.optimizer == "dbo"]
    masks = [cell for cell in searched if cell.seed == spec.seed and cell.kappa != 0]
    mechanism = _mechanism(context, task, [*plateau, *masks]) if spec.mechanism else None
    context.progress.stage("Weighing the claims")
    return StudyResult(
        dense_accuracy=cells[0].accuracy,
        chance=task.chance,
        test_size=task.test_size,
        proxy_size=task.proxy_size,
        structure=spec.structure,
        per_example=task.per_example,
        parameters=parameter_count(task.model.module),
        widths=experiment.widths,
        sparsities=grid,
        cells=[*searched],
        plateau=[*plateau],
        baselines=[cell for cell in scorers if cell.role == "baseline"],
        controls=[cell for cell in features if cell.optimizer != "dbo"],
        mechanism=mechanism,
        verdict=study_verdict(cells, task.chance, spec, mechanism, experiment.widths, task.per_example),
    )


def _task_for(context: Context, spec: StudySpec) -> StudyTask:
    source, given = context.model_source(), context.cache.given
    reads_text = task_class(spec, source, given.task if given else None).rules.calibrates_on_text
    spec.check_model(reads_text=reads_text)
    if reads_text:
        return NextTokenTask(context, spec, source)
    return ImageTask(context, study_inputs(spec), fitted_source(context, source, spec))


def _plan(experiment: Experiment, grid: list[float], shapes: dict[str, str]) -> list[Cell[StudyCell]]:
    """Return all the cells, the original model's first. `shapes` has a hash of each feature's indicators."""
    spec, task = experiment.spec, experiment.task
    seeds = range(spec.seed, spec.seed + spec.seeds)
    settings = spec.model_dump(include=set(FusionSettings.model_fields))

    def scorer_cell(role: Literal["plateau", "baseline"], name: str, sparsity: float, seed: int) -> Cell[StudyCell]:
        label = f"{'plateau' if role == 'plateau' else name}, {removed(sparsity)}"
        identity = [experiment.identity, role, name, sparsity, seed]
        return Cell(label, identity, ScorerCell, lambda _: experiment.scorer(role, name, sparsity, seed, label))

    def feature_cell(feature: str, sparsity: float, seed: int, optimizer: str) -> Cell[StudyCell]:
        label = f"{feature}, {removed(sparsity)}, seed {seed}"
        if optimizer != "dbo":
            label += f", {optimizer}"
        identity = [experiment.identity, settings, feature, shapes[feature], sparsity, seed, optimizer]
        compute = partial(experiment.feature, feature, sparsity, seed, optimizer, label)
        searches = kappa_of(feature) != 0 and optimizer in OPTIMIZERS
        candidates = spec.population * (spec.iterations + 1) / 3 if searches else 1
        return Cell(label, identity, FeatureCell, compute, 1 + candidates * spec.proxy_size / task.test_size)

    cells: list[Cell[StudyCell]] = [
        Cell("dense", [task.identity, "dense"], OriginalCell, lambda _: experiment.original())
    ]
    cells += [scorer_cell("plateau", spec.signal, sparsity, 0) for sparsity in grid]
    for optimizer, seed, sparsity, feature in product(("dbo", *spec.controls), seeds, grid, spec.features):
        cells.append(feature_cell(feature, sparsity, seed, optimizer))
    for sparsity, name in product(grid, spec.baselines):
        cells += [scorer_cell("baseline", name, sparsity, seed) for seed in (seeds if name == "random" else [0])]
    return cells


def _mechanism(context: Context, task: StudyTask, masks: list[ScorerCell | FeatureCell]) -> Mechanism:
    assert isinstance(task, ImageTask)
    expansions = Expansions(task)
    identity = [task.identity, "mechanism"]
    spectrum = context.remembered("Hessian", [*identity, "spectrum"], SpectrumCell, expansions.spectrum)

    def cell(mask: ScorerCell | FeatureCell) -> Cell[TaylorTerms]:
        key = [*identity, mask.selection_hash]
        return Cell("Taylor terms", key, TaylorTerms, lambda _: expansions.terms(mask.detail, spectrum))

    rows = zip(context.cells.complete(list(map(cell, masks))), masks, strict=True)
    return Mechanism(
        eigenvalues=spectrum.eigenvalues,
        images=len(expansions.images),
        masks=[MaskTerms(**dict(terms), feature=curve_name(mask), sparsity=mask.sparsity) for terms, mask in rows],
    )
