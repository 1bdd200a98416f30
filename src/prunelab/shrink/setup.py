"""Setting up a budget search for a task: its evaluation sets, its calibration, and the steps that it may use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.exports.base import PlannedChanges
from prunelab.exports.formats import export_for
from prunelab.files import Json, digest
from prunelab.hardware.devices import dtype_name
from prunelab.recipe import check_recipe
from prunelab.shrink.building import Builder, Effort
from prunelab.shrink.choices import Choices
from prunelab.shrink.meter import Meter
from prunelab.shrink.points import Points
from prunelab.shrink.search import Found, search
from prunelab.specs.recipes import Recipe
from prunelab.specs.shrinking import SearchSettings, Sizes
from prunelab.specs.sugar import recipe_of
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.statistics import LayerStatistics, survey_bytes
from prunelab.tasks.base import Task

ORDER = ("vocabulary", "channels", "heads", "blocks", "experts", "tokens", "quantise")
RANKED = ("channels", "heads", "blocks")
POINT_ROUNDS, SPEED_ROUNDS = 2, 7  # of timing a candidate: as a rule, and where the budget rests on it
SHARED_BYTES = 2 << 30  # Larger layer statistics are not kept for later runs.
WRITTEN_BYTES = 100_000_000  # In a smaller model a file's header shows, so each candidate is written.
WORTH_DISTILLING = 0.1  # of the cost, saved by pruning


@dataclass(frozen=True)
class RunServices:
    """What a search needs of its run, besides its task's workspace."""

    run_id: str
    candidates_folder: Path
    shared_folder: Callable[[object], Path]  # It returns a folder, for an identity, that later runs reuse.
    require_room: Callable[[Recipe], None]  # It reads a recipe's calibration, and refuses if the disk is too small.
    complete_once: Callable[[object, LayerStatistics, Callable[[], None]], None]  # One worker alone does the work.


class BudgetSearch:
    def __init__(self, task: Task, spec: SearchSettings, run: RunServices) -> None:
        self.task = task
        self.spec = spec
        self.run = run
        self.progress = task.progress
        self._source = next(iter(task.inputs.calibration_sources), None)
        self._distils = "distil" in spec.steps_to_use
        task.check(task.original())
        self._export = export_for(spec.format)
        if spec.speedup:
            self._export.require_timing()
        self.names = [] if spec.steps else self._usable()
        self.development, self.held_out = task.evaluation_sets(spec.max_drop)
        self.sizes = self._available_sizes()

    def _available_sizes(self) -> Sizes:
        """Lower the calibration's sizes to the data that there is."""
        sizes = self.task.inputs.search_sizes
        assert sizes is not None
        count = len(self.task.calibration(self._source, sizes.calibration).inputs)
        if count >= sizes.calibration:
            return sizes
        self.progress.note(f"Only {count:,} examples are left to calibrate on. More would keep more quality.")
        if self._distils:  # A tenth stays new to distillation, which tests itself on that.
            count -= count // 10
        count = max(1, count)
        return replace(sizes, calibration=count, draft=min(sizes.draft, count), quantising=min(sizes.quantising, count))

    @cached_property
    def _is_stock(self) -> bool:
        rules = self._export.rules_for(self.task.original())
        # A language model's folder must open in the libraries that serve it.
        must_open = rules.uneven_needs_prunelab and self.task.rules.calibrates_on_text
        return self.spec.stock or bool(rules.stock_only) or must_open

    def _choices(self, survey: LayerStatistics | None = None) -> Choices:
        return Choices(self.task.original(), self.spec.format, self._is_stock, self.spec, survey, self.spec.limits)

    def _usable(self) -> list[str]:
        """Return the steps that fit the model and the format. One that the user named must fit."""
        spec, rules = self.spec, self.task.rules
        for note in self._export.check(self.task.original(), PlannedChanges()):
            self.progress.note(note)
        names = []
        for name in (each for each in ORDER if each in spec.steps_to_use):
            try:
                if name not in (*rules.structures, "quantise"):
                    raise InputError(f"{rules.words.capitalize()} has no {name} to remove.")
                self._choices().ladder(name)
                self._export.rules_for(self.task.original()).require(PlannedChanges(structures=[name]))
                names.append(name)
            except InputError as error:
                if name in spec.named_steps:
                    raise _does_not_fit(name, error) from error
        if self._export.format.needs_quantising and "quantise" not in names:
            raise InputError(f"{spec.format} holds quantised weights. Add quantise to --use.")
        return names

    @cached_property
    def _identity(self) -> list[object]:
        """The identity of the layer statistics: the model, and what it is calibrated on."""
        calibration = self.task.calibration(self._source, self.sizes.calibration)
        dtypes = [dtype_name(dtype) for dtype in (self.task.dtype, self.task.export_dtype)]
        return [self.task.fingerprint, dtypes, digest(calibration.checksums()), calibration.batch_size]

    @cached_property
    def points(self) -> Points:
        spec, task, inputs = self.spec, self.task, self.task.inputs
        kept = Checkpoints(self.run.candidates_folder, self.progress)
        shared = Checkpoints(self.run.shared_folder(["survey", self._identity]), self.progress)
        shared = shared if survey_bytes(task.original()) < SHARED_BYTES else kept.within("dense")
        size = inputs.calibration_samples if task.rules.calibrates_on_text else inputs.calibration_size
        to_recipe = partial(recipe_of, rules=task.rules, calibration=inputs.calibration, size=size)
        effort = Effort(self.sizes, spec.distil_epochs, self._source)
        builder = Builder(task, to_recipe, effort, spec.format, inputs.seed, shared, kept)
        writes_folders = bool(spec.size) or task.bytes_of(task.original()) < WRITTEN_BYTES
        meter = Meter(task, spec.format, self.held_out.noun, writes_folders)
        data = [task.workspace.pinned(role) for role in ("data", "prompts", "questions")]
        columns = {} if spec.limits else inputs.columns  # Stopped runs of `prune --max-drop` have none in their keys.
        tested = [data, inputs.seed, self.development.size, self.held_out.size, columns, spec.max_drop]
        identity = [self._identity, self.sizes.draft, self.sizes.quantising, spec.format, tested, bool(spec.size)]
        rounds = SPEED_ROUNDS if spec.speedup else POINT_ROUNDS
        has_limit = spec.max_drop is not None
        return Points(
            builder, meter, self.development, self.held_out.size, identity, self.run.run_id, rounds, has_limit
        )

    def search(self) -> Found:
        spec = self.spec
        lightest = {name: self._choices().ladder(name).tables[0] for name in self.names}
        if not (names := [name for name in self.names if self._runs(name, [lightest[name]])]):
            raise InputError(
                f"No step that {'--use names' if spec.limits_steps else 'prunelab has'} can shrink this model."
            )
        distils = (
            self._distils and names != ["quantise"] and self._runs("distil", [lightest[names[0]], {"step": "distil"}])
        )
        for name in [name for name in names if name in RANKED][:1]:  # which needs most memory and disk
            builder = self.points.builder
            self.run.require_room(builder.recipe_of(builder.steps([lightest[name]])))
        choices = self._choices(self._survey() if set(names) & set(RANKED) else None)
        ladders = [choices.ladder(name) for name in names]
        # An MoE layer's channels are cut by a step of their own, which must follow the planned ones.
        ladders.sort(key=lambda each: each.name == "quantise" or (each.name in RANKED and "keep" not in each.tables[0]))
        is_demanded = self._export.format.always_quantises or (spec.flops and "quantise" in spec.use)
        distils_from = math.inf if not distils else -math.inf if "distil" in spec.use else WORTH_DISTILLING
        return search(spec, ladders, {"quantise": 1} if is_demanded else {}, self.points, distils_from)

    def _runs(self, name: str, tables: Sequence[Json]) -> bool:
        builder = self.points.builder
        try:
            for note in check_recipe(builder.recipe_of(builder.steps(tables)), self.task).notes:
                self.progress.note(note)
        except InputError as error:
            if name in self.spec.named_steps:
                raise _does_not_fit(name, error) from error
            self.progress.note(f"Step {name} is left out. {error}")
            return False
        return True

    def _survey(self) -> LayerStatistics:
        statistics = LayerStatistics(self.points.builder.shared)

        def gather() -> None:
            calibration = partial(self.task.calibration, self._source, self.sizes.calibration)
            statistics.complete(self.task.original(), StepInputs(calibration, self.task.device, progress=self.progress))

        self.run.complete_once(["survey", self._identity], statistics, gather)
        return statistics


def _does_not_fit(step: str, cause: InputError) -> InputError:
    return InputError(f"--use {step} does not fit. {cause}")
