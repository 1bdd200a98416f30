"""Setting up a budget search for a task: its evaluation sets, its calibration, and the steps that it may use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.exports.base import PlannedChanges
from prunelab.exports.writing import export_for
from prunelab.files import digest
from prunelab.hardware.devices import dtype_name
from prunelab.recipe import check_recipe
from prunelab.shrink.costs import CostMeter
from prunelab.shrink.measure import Measurer, ModelBuilder
from prunelab.shrink.search import SearchOutcome, search
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import ShrinkSettings, Sizes
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import STEPS
from prunelab.steps.base import StepInputs
from prunelab.steps.candidates import CandidateRequest, Candidates, Effort, Phase
from prunelab.steps.structured.statistics import LayerStatistics, statistics_bytes
from prunelab.tasks.base import Task

CANDIDATE_ROUNDS, SPEED_ROUNDS = 2, 7  # of timing a candidate: as a rule, and where the budget rests on it
SHARED_BYTES = 2 << 30  # Larger layer statistics are not kept for later runs.
WRITTEN_BYTES = 100_000_000  # In a smaller model a file's header shows, so each candidate is written.


@dataclass(frozen=True)
class RunServices:
    """What a search needs of its run, besides its task's workspace."""

    run_id: str
    candidates_folder: Path
    shared_folder: Callable[[object], Path]  # It returns a folder, for an identity, that later runs reuse.
    require_room: Callable[[Recipe], None]  # It reads a recipe's calibration, and refuses if the disk is too small.
    complete_once: Callable[[object, LayerStatistics, Callable[[], None]], None]  # One worker alone does the work.


class BudgetSearch:
    def __init__(self, task: Task, spec: ShrinkSettings, run: RunServices) -> None:
        self.task = task
        self.spec = spec
        self.run = run
        self._source = next(iter(task.inputs.calibration_sources), None)
        task.check(task.original())
        self._export = export_for(spec.format)
        if spec.speedup:
            self._export.require_timing()
        self._offers = {} if spec.steps else self._usable_offers()
        self.development, self.held_out = task.evaluation_sets(spec.max_drop)
        self.sizes = self._available_sizes()

    def _available_sizes(self) -> Sizes:
        """Lower the calibration's sizes to the data that there is."""
        sizes = self.task.inputs.search_sizes
        assert sizes is not None
        count = len(self.task.calibration(self._source, sizes.calibration).inputs)
        if count >= sizes.calibration:
            return sizes
        self.task.progress.note(f"Only {count:,} examples are left to calibrate on. More would keep more quality.")
        if self.spec.steps or any(offer.phase is Phase.RECOVERY for offer in self._offers.values()):
            count -= count // 10  # A tenth stays new to the recovery, which tests itself on that.
        count = max(1, count)
        return replace(sizes, calibration=count, draft=min(sizes.draft, count), quantising=min(sizes.quantising, count))

    def _offer(self, name: str, statistics: Checkpoints | None = None) -> Candidates:
        """Return a step's candidates, or refuse the step for this model and format."""
        step, model, task_rules = STEPS[name], self.task.original(), self.task.rules
        if step.structure and step.structure not in task_rules.structures:
            raise InputError(f"{task_rules.words.capitalize()} has no {step.structure} to remove.")
        rules = self._export.rules_for(model)
        # A language model's folder must open in the libraries that serve it.
        must_open = rules.uneven_needs_prunelab and task_rules.calibrates_on_text
        is_stock = self.spec.stock or bool(rules.stock_only) or must_open
        offer = resolve_name(str(step.candidates))(CandidateRequest(model, self.spec, rules, is_stock, statistics))
        if not offer.items:
            shape = " in a shape that the stock library can load" if is_stock else ""
            raise InputError(f"{type(model.module).__name__} has no {name} that can go{shape}.")
        rules.require(PlannedChanges(structures=[step.structure] if step.structure else []))
        return offer

    def _usable_offers(self) -> dict[str, Candidates]:
        """Return the offers of the steps that fit the model and the format, in the order of a recipe."""
        for note in self._export.check(self.task.original(), PlannedChanges()):
            self.task.progress.note(note)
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

    @cached_property
    def _identity(self) -> list[object]:
        """The identity of the layer statistics: the model, and what it is calibrated on."""
        calibration = self.task.calibration(self._source, self.sizes.calibration)
        dtypes = [dtype_name(dtype) for dtype in (self.task.dtype, self.task.export_dtype)]
        return [self.task.fingerprint, dtypes, digest(calibration.checksums()), calibration.batch_size]

    @cached_property
    def builder(self) -> ModelBuilder:
        task = self.task
        kept = Checkpoints(self.run.candidates_folder, task.progress)
        shared = Checkpoints(self.run.shared_folder(["survey", self._identity]), task.progress)
        if statistics_bytes(task.original()) >= SHARED_BYTES:
            shared = kept.within("dense")
        return ModelBuilder(task, self._export.format, Effort(self.sizes, self._source), self._offers, shared, kept)

    @cached_property
    def meter(self) -> CostMeter:
        always_writes = bool(self.spec.size) or self.task.bytes_of(self.task.original()) < WRITTEN_BYTES
        return CostMeter(self.task, self._export.format, self.held_out.noun, always_writes)

    @cached_property
    def measurer(self) -> Measurer:
        spec, inputs, test_size = self.spec, self.task.inputs, self.held_out.size
        data = [self.task.workspace.pinned(role) for role in ("data", "prompts", "questions")]
        columns = {} if spec.limits else inputs.columns  # Stopped runs of `prune --max-drop` have none in their keys.
        tested = [data, inputs.seed, self.development.size, test_size, columns, spec.max_drop]
        identity = [self._identity, self.sizes.draft, self.sizes.quantising, spec.format, tested, bool(spec.size)]
        rounds = SPEED_ROUNDS if spec.speedup else CANDIDATE_ROUNDS
        has_limit = spec.max_drop is not None
        return Measurer(
            self.builder, self.meter, self.development, test_size, identity, self.run.run_id, rounds, has_limit
        )

    def search(self) -> SearchOutcome:
        offers = [offer for offer in self._offers.values() if offer.phase is not Phase.RECOVERY]
        offers = [offer for offer in offers if self._passes_checks([offer.lightest])]
        if not offers:
            allowed = "--use names" if self.spec.limits_steps else "prunelab has"
            raise InputError(f"No step that {allowed} can shrink this model.")
        first = offers[0]
        for recovery in (offer for offer in self._offers.values() if offer.phase is Phase.RECOVERY):
            if first.phase < Phase.RECOVERY and self._passes_checks([first.lightest, recovery.lightest]):
                offers.append(recovery)
        joint_cuts = [offer for offer in offers if offer.phase is Phase.JOINT_CUTS]
        self.run.require_room(self._recipe([(joint_cuts or offers)[0].lightest]))  # Those need most memory and disk.
        if joint_cuts:
            self._gather_layer_statistics()
            for index, offer in enumerate(offers):
                if offer.phase is Phase.JOINT_CUTS:
                    offers[index] = self._offer(offer.lightest.name, self.builder.shared)
        return search(self.spec, offers, self.measurer)

    def _recipe(self, specs: Sequence[StepSpec]) -> Recipe:
        return self.builder.recipe(self.builder.tables(specs))

    def _passes_checks(self, specs: Sequence[StepSpec]) -> bool:
        """Return whether the last of these steps can run after the others, and say why if it cannot."""
        try:
            for note in check_recipe(self._recipe(specs), self.task).notes:
                self.task.progress.note(note)
        except InputError as error:
            self._refuse_if_named(specs[-1].name, error)
            self.task.progress.note(f"Step {specs[-1].name} is left out. {error}")
            return False
        return True

    def _gather_layer_statistics(self) -> None:
        task, statistics = self.task, LayerStatistics(self.builder.shared)
        calibration = partial(task.calibration, self._source, self.sizes.calibration)
        inputs = StepInputs(calibration, task.device, progress=task.progress)
        gather = partial(statistics.complete, task.original(), inputs)
        self.run.complete_once(["survey", self._identity], statistics, gather)
