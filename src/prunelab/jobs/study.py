"""`study`: do any feature classes escape the selection plateau?"""

from typing import Literal

from prunelab.checkpoints import Checkpoints
from prunelab.errors import SpecError
from prunelab.features import kappa_of, reference_indicators
from prunelab.files import digest
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import base_source, fitted_source
from prunelab.labels import removed
from prunelab.results.study import (
    DenseCell,
    FeatureCell,
    GridCell,
    MaskTerms,
    Mechanism,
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
from prunelab.study.experiment import OPTIMIZERS, Experiment, problem_of
from prunelab.study.mechanism import Expansions
from prunelab.study.problems import StudyTask
from prunelab.tasks.image import ImageTask
from prunelab.tasks.next_token import NextTokenTask
from prunelab.tasks.table import task_class
from prunelab.verdicts.plateau import study_verdict


def run(context: Context, spec: StudySpec) -> StudyResult:
    study = Study(context, spec)
    grid = spec.sparsity if isinstance(spec.sparsity, list) else study.automatic_grid()
    study.check(grid)
    cells = context.cells.complete(study.plan(grid))
    task = study.task
    scorers = [cell for cell in cells if isinstance(cell, ScorerCell)]
    features = [cell for cell in cells if isinstance(cell, FeatureCell)]
    plateau = [cell for cell in scorers if cell.role == "plateau"]
    searched = [cell for cell in features if cell.optimizer == "dbo"]
    masks = [cell for cell in searched if cell.seed == spec.seed and cell.kappa != 0]
    mechanism = study.mechanism([*plateau, *masks]) if spec.mechanism else None
    context.progress.stage("Weighing the claims")
    return StudyResult(
        dense_accuracy=cells[0].accuracy,
        chance=task.chance,
        test_size=task.test_size,
        proxy_size=task.proxy_size,
        structure=spec.structure,
        per_example=task.per_example,
        parameters=parameter_count(task.model.module),
        widths=study.experiment.widths,
        sparsities=grid,
        cells=[*searched],
        plateau=[*plateau],
        baselines=[cell for cell in scorers if cell.role == "baseline"],
        controls=[cell for cell in features if cell.optimizer != "dbo"],
        mechanism=mechanism,
        verdict=study_verdict(cells, task.chance, spec, mechanism, study.experiment.widths, task.per_example),
    )


def _task_for(context: Context, spec: StudySpec) -> StudyTask:
    source, given = base_source(context), context.cache.given
    reads_text = task_class(spec, source, given.task if given else None).rules.calibrates_on_text
    spec.check_model(reads_text=reads_text)
    if reads_text:
        return NextTokenTask(context, spec, source)
    return ImageTask(context, study_inputs(spec), fitted_source(context, source, spec))


class Study:
    def __init__(self, context: Context, spec: StudySpec) -> None:
        self.context, self.spec = context, spec
        self.shapes = {name: digest(reference_indicators(name).tolist()) for name in spec.features}
        self.task = task = _task_for(context, spec)
        self.settings = FusionSettings(**spec.model_dump(include=set(FusionSettings.model_fields)))
        self.experiment = Experiment(problem_of(task, spec), self.settings)
        self.identity = [task.identity, spec.repair if spec.structure == "channels" else spec.structure]

    def check(self, grid: list[float]) -> None:
        experiment = self.experiment
        if too_high := [sparsity for sparsity in grid if not experiment.keeps_enough(sparsity)]:
            min_units, width = experiment.problem.min_units, max(experiment.widths)
            remedy = f"Give {int(100 * (1 - min_units / width)) / 100:g} or less."
            problem = f"{too_high[0]:g} leaves under {min_units} of {width} {self.spec.structure}, which a token needs."
            raise SpecError({"sparsity": f"{problem} {remedy}"})

    def plan(self, grid: list[float]) -> list[Cell[StudyCell]]:
        spec = self.spec
        seeds = range(spec.seed, spec.seed + spec.seeds)
        cells: list[Cell[StudyCell]] = [
            Cell("dense", [self.task.identity, "dense"], DenseCell, lambda _: self.experiment.original())
        ]
        cells += [self._scorer_cell("plateau", spec.signal, sparsity, 0) for sparsity in grid]
        for optimizer in ("dbo", *spec.controls):
            cells += [
                self._feature_cell(feature, sparsity, seed, optimizer)
                for seed in seeds
                for sparsity in grid
                for feature in spec.features
            ]
        return cells + [
            self._scorer_cell("baseline", name, sparsity, seed)
            for sparsity in grid
            for name in spec.baselines
            for seed in (seeds if name == "random" else [0])
        ]

    def _scorer_cell(
        self, role: Literal["plateau", "baseline"], name: str, sparsity: float, seed: int
    ) -> Cell[ScorerCell]:
        def compute(_: Checkpoints) -> ScorerCell:
            self.context.progress.stage(label)
            return self.experiment.scorer(role, name, sparsity, seed)

        label = f"{'plateau' if role == 'plateau' else name}, {removed(sparsity)}"
        return Cell(label, [self.identity, role, name, sparsity, seed], ScorerCell, compute)

    def _feature_cell(self, feature: str, sparsity: float, seed: int, optimizer: str) -> Cell[FeatureCell]:
        def compute(checkpoints: Checkpoints) -> FeatureCell:
            self.context.progress.stage(label)
            return self.experiment.feature(feature, sparsity, seed, optimizer, label, checkpoints)

        spec = self.spec
        searches = kappa_of(feature) != 0 and optimizer in OPTIMIZERS
        label = f"{feature}, {removed(sparsity)}, seed {seed}"
        if optimizer != "dbo":
            label += f", {optimizer}"
        identity = [self.identity, self.settings.model_dump(), feature, self.shapes[feature], sparsity, seed, optimizer]
        candidates = spec.population * (spec.iterations + 1) / 3 if searches else 1
        return Cell(label, identity, FeatureCell, compute, 1 + candidates * spec.proxy_size / self.task.test_size)

    def automatic_grid(self) -> list[float]:
        return self.context.remembered(
            "sparsity grid", [self.identity, "grid", self.spec.signal], GridCell, self.experiment.grid
        ).grid

    def mechanism(self, masks: list[ScorerCell | FeatureCell]) -> Mechanism:
        assert isinstance(self.task, ImageTask)
        expansions = Expansions(self.task)
        identity = [self.task.identity, "mechanism"]
        spectrum = self.context.remembered("Hessian", [*identity, "spectrum"], SpectrumCell, expansions.spectrum)

        def cell(mask: ScorerCell | FeatureCell) -> Cell[TaylorTerms]:
            return Cell(
                "Taylor terms",
                [*identity, mask.selection_hash],
                TaylorTerms,
                lambda _: expansions.terms(mask.detail, spectrum),
            )

        rows = zip(self.context.cells.complete(list(map(cell, masks))), masks, strict=True)
        return Mechanism(
            eigenvalues=spectrum.eigenvalues,
            images=len(expansions.images),
            masks=[MaskTerms(**dict(terms), feature=curve_name(mask), sparsity=mask.sparsity) for terms, mask in rows],
        )
