"""What `prune` and `shrink` share: opening the task, setting up a budget search, and testing the final model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.evaluate.sets import Assessment
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.files import digest
from prunelab.formats import DEFAULT_FORMAT
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.finetune import fitted_source
from prunelab.jobs.recipes import read_calibration
from prunelab.recipe import PrunedModel, check_recipe
from prunelab.report.jobs.items import write_harm
from prunelab.results.base import Milestone
from prunelab.results.prune import GeneralText, Measurement
from prunelab.shrink.measure import CostMeter, Measurer, ModelBuilder
from prunelab.shrink.search import SearchOutcome, search
from prunelab.shrink.verdict import too_few_warning
from prunelab.specs.jobs import PruneSpec, ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import ShrinkSettings, Sizes
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import STEPS
from prunelab.steps.base import StepInputs
from prunelab.steps.candidates import CandidateRequest, Candidates, Effort, Phase
from prunelab.steps.structured.statistics import LayerStatistics, statistics_bytes
from prunelab.tasks.base import Task
from prunelab.tasks.table import task_class, task_inputs

CANDIDATES_FOLDER = "checkpoints/points"  # These outlive their cells, since the chosen one is built again from them.
MAX_SHARED_BYTES = 2 << 30  # Larger layer statistics are not kept for later runs.
MAX_WRITTEN_BYTES = 100_000_000  # In a smaller model a file's header shows, so each candidate is written.


def open_task(context: Context, spec: PruneSpec | ShrinkSpec) -> Task:
    base, given = context.model_source(), context.cache.given
    kind = task_class(spec, base, given.task if given else None)
    inputs = task_inputs(spec, kind, on_gpu=context.device.type != "cpu")
    return kind(context, inputs, fitted_source(context, base, spec))


class BudgetSearch:
    """A budget search for a task, with its evaluation sets, its calibration, and the steps that it may use."""

    def __init__(self, context: Context, task: Task, spec: ShrinkSettings) -> None:
        self.context = context
        self.task = task
        self.spec = spec
        task.check(task.original())
        self._export = export_for(spec.format)
        if spec.speedup:
            self._export.require_timing()
        self._offers = {} if spec.steps else self._usable_offers()
        self.development, self.held_out = task.evaluation_sets(spec.max_drop)
        source = next(iter(task.inputs.calibration_sources), None)
        sizes = self._available_sizes(source)
        if warning := too_few_warning(spec, self.held_out):
            context.progress.announce(warning)

        self._calibration = partial(task.calibration, source, sizes.calibration)
        calibration = self._calibration()
        dtypes = [dtype_name(task.dtype), dtype_name(task.export_dtype)]
        # This identifies the layer statistics: the model, and what it is calibrated on.
        self._identity = [task.fingerprint, dtypes, digest(calibration.checksums()), calibration.batch_size]
        self.builder = self._builder(Effort(sizes, source))
        always_writes = bool(spec.size) or task.bytes_of(task.original()) < MAX_WRITTEN_BYTES
        self.meter = CostMeter(task, self._export, self.held_out.noun, always_writes)
        self.measurer = self._measurer(sizes)

    def _available_sizes(self, source: str | None) -> Sizes:
        """Lower the calibration's sizes to the data that there is."""
        sizes = self.task.inputs.search_sizes
        assert sizes is not None
        count = len(self.task.calibration(source, sizes.calibration).inputs)
        if count >= sizes.calibration:
            return sizes
        self.task.note(f"Only {count:,} examples are left to calibrate on. More would keep more quality.")
        if self.spec.steps or any(offer.phase is Phase.RECOVERY for offer in self._offers.values()):
            count -= count // 10  # A tenth stays new to the recovery, which tests itself on that.
        count = max(1, count)
        return replace(sizes, calibration=count, quick=min(sizes.quick, count), quantising=min(sizes.quantising, count))

    def _offer(self, name: str, statistics: Checkpoints | None = None) -> Candidates:
        """Return a step's candidates, or refuse the step for this model and format."""
        step = STEPS[name]
        model, task_rules = self.task.original(), self.task.rules
        if step.structure and step.structure not in task_rules.structures:
            raise InputError(f"{task_rules.words.capitalize()} has no {step.structure} to remove.")
        rules = self._export.rules_for(model)
        # A language model's folder must open in the libraries that serve it.
        must_open = self.spec.format == DEFAULT_FORMAT and task_rules.calibrates_on_text
        is_stock = self.spec.stock or bool(rules.stock_only) or must_open
        offer = resolve_name(str(step.candidates))(CandidateRequest(model, self.spec, rules, is_stock, statistics))
        if not offer.items:
            shape = " in a shape that the stock library can load" if is_stock else ""
            raise InputError(f"{type(model.module).__name__} has no {name} that can go{shape}.")
        rules.require(PlannedChanges(structures=[step.structure] if step.structure else []))
        return offer

    def _usable_offers(self) -> dict[str, Candidates]:
        """Return the offers of the steps that fit the model and the format, in the order of a recipe."""
        for note in self._export.check(self.task.original(), PlannedChanges(), self.context.progress):
            self.task.note(note)
        offers = {}
        for name in self.spec.steps_to_use:
            try:
                offers[name] = self._offer(name)
            except InputError as error:
                self._refuse_if_named(name, error)
        quantises = any(offer.phase is Phase.QUANTISATION for offer in offers.values())
        if self._export.format.needs_quantising and not quantises:
            raise InputError(f"{self.spec.format} holds quantised weights. Add quantise to --use.")
        return dict(sorted(offers.items(), key=lambda item: item[1].phase))

    def _refuse_if_named(self, name: str, cause: InputError) -> None:
        if name in self.spec.named_steps:
            raise InputError(f"--use {name} does not fit. {cause}") from cause

    def _builder(self, effort: Effort) -> ModelBuilder:
        context = self.context
        kept = Checkpoints(context.run.path / CANDIDATES_FOLDER, context.progress)
        shared = Checkpoints(context.cells.shared_folder(["survey", self._identity]), context.progress)
        if statistics_bytes(self.task.original()) >= MAX_SHARED_BYTES:
            shared = kept.within("dense")
        return ModelBuilder(self.task, self._export.format, effort, self._offers, shared, kept)

    def _measurer(self, sizes: Sizes) -> Measurer:
        spec, inputs, test_size = self.spec, self.task.inputs, self.held_out.test_size
        data = [self.context.pinned(role) for role in ("data", "prompts", "questions")]
        columns = {} if spec.limits else inputs.columns  # Stopped runs of `prune --max-drop` have none in their keys.
        tested = [data, inputs.seed, self.development.test_size, test_size, columns, spec.max_drop]
        identity = [self._identity, sizes.quick, sizes.quantising, spec.format, tested, bool(spec.size)]
        return Measurer(spec, self.builder, self.meter, self.development, test_size, identity, self.context.run.id)

    def run(self) -> SearchOutcome:
        saving = [offer for offer in self._offers.values() if offer.phase is not Phase.RECOVERY]
        offers = [offer for offer in saving if self._passes_checks(offer.lightest)]
        if not offers:
            allowed = "--use names" if self.spec.limits_steps else "prunelab has"
            raise InputError(f"No step that {allowed} can shrink this model.")
        first = offers[0]
        for recovery in (offer for offer in self._offers.values() if offer.phase is Phase.RECOVERY):
            if first.phase < Phase.RECOVERY and self._passes_checks(first.lightest, recovery.lightest):
                offers.append(recovery)
        joint_cuts = [offer for offer in offers if offer.phase is Phase.JOINT_CUTS]
        costliest = (joint_cuts or offers)[0]  # Joint cuts need the most memory and disk.
        read_calibration(self.context, self.task, self._recipe([costliest.lightest]))
        if joint_cuts:
            self._gather_layer_statistics()
            for index, offer in enumerate(offers):
                if offer.phase is Phase.JOINT_CUTS:
                    offers[index] = self._offer(offer.lightest.name, self.builder.shared)
        return search(offers, self.measurer)

    def _recipe(self, specs: Sequence[StepSpec]) -> Recipe:
        return self.builder.recipe(self.builder.tables(specs))

    def _passes_checks(self, *specs: StepSpec) -> bool:
        """Return whether the last of these steps can run after the others, and say why if it cannot."""
        try:
            for note in check_recipe(self._recipe(specs), self.task).notes:
                self.task.note(note)
        except InputError as error:
            self._refuse_if_named(specs[-1].name, error)
            self.task.note(f"Step {specs[-1].name} is left out. {error}")
            return False
        return True

    def _gather_layer_statistics(self) -> None:
        """Gather them in a cell, so that one worker alone does the work."""
        task, cells = self.task, self.context.cells
        statistics = LayerStatistics(self.builder.shared)

        def compute(_: Checkpoints) -> Milestone:
            statistics.complete(task.original(), StepInputs(self._calibration, task.device, progress=task.progress))
            return Milestone(role="surveyed")

        cell = Cell("the original model", ["survey", self._identity], Milestone, compute, reusable=False)
        if cells.find(cell) and not statistics.is_complete:
            cells.forget(cell)
        cells.complete([cell])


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
    held_out = search.held_out if search else task
    assessment = held_out.compare(original, build().model, recipe)
    if assessment.harm:
        write_harm(context.run, assessment.harm)
    return assessment, drift_of(build().model)
