"""Setting up the search for a budget, for `shrink` and for `prune --max-drop`."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.evaluate.scores import Score
from prunelab.exports.base import PlannedChanges
from prunelab.exports.formats import EXPORTS
from prunelab.files import Json, digest
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.recipes import read_calibration
from prunelab.probe.servers.process import find_program
from prunelab.recipe import check_recipe
from prunelab.results.shrink import Surveyed
from prunelab.shrink.building import Builder, Effort
from prunelab.shrink.choices import Choices
from prunelab.shrink.meter import Meter
from prunelab.shrink.points import Points
from prunelab.shrink.search import Found, search
from prunelab.specs.catalogue import OWN_ANSWERS
from prunelab.specs.jobs import PruneSpec, ShrinkSpec
from prunelab.specs.shrinking import Sizes, recipe_of
from prunelab.specs.steps import ChannelsSpec
from prunelab.stats import Interval, unseen_share
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.statistics import LayerStatistics, survey_bytes
from prunelab.tasks.base import Task
from prunelab.tasks.compared import ComparedTask
from prunelab.tasks.judges import ComparedJudge, Judge
from prunelab.tasks.language import LanguageTask
from prunelab.tasks.language_judges import language_judges
from prunelab.verdicts.budgets import MET, Finding, all_of, on_classes, on_loss
from prunelab.verdicts.limits import decide

ORDER = ("vocabulary", "channels", "heads", "blocks", "experts", "tokens", "quantise")
RANKED = ("channels", "heads", "blocks")
POINT_ROUNDS, SPEED_ROUNDS = 2, 7  # of timing a point, and where the budget rests on it
SHARED_BYTES = 2 << 30  # a larger survey is not kept for later runs
WRITTEN_BYTES = 100_000_000  # in a smaller model a file's header shows, so each point is written
POINTS_FOLDER = "checkpoints/points"
WORTH_DISTILLING = 0.1  # of the cost, saved by pruning


@dataclass
class Shrinking:
    context: Context
    spec: ShrinkSpec
    base: PruneSpec  # that the task was opened with
    task: Task
    sizes: Sizes
    limits: ChannelsSpec | None = None  # of `prune --max-drop`

    def __post_init__(self) -> None:
        task = self.task
        task.check(task.original())
        if self.spec.speedup and self.spec.format == "gguf":
            find_program("llama-bench")
        self.names = [] if self.spec.steps else self._usable()
        if isinstance(task, LanguageTask):
            task.require_token_head("shrink")
            judges = language_judges(
                task, self.sizes, self.spec.max_drop, calibrates=self.base.calibration == OWN_ANSWERS
            )
        else:
            assert isinstance(task, ComparedTask)
            judges = ComparedJudge(task.developing(), self.spec.max_drop), ComparedJudge(task, self.spec.max_drop)
        self.development: Judge = judges[0]
        self.held_out: Judge = judges[1]
        self._settle_calibration()

    def _settle_calibration(self) -> None:
        """With less data than is wanted, a tenth stays new to distillation, which tests itself on that."""
        sizes = self.sizes
        found = len(self.task.calibration(self._source, sizes.calibration).inputs)
        if found < sizes.calibration:
            self.context.progress.note(
                f"Only {found:,} examples are left to calibrate on. More would keep more quality."
            )
            full = max(1, found - (found // 10) * self._distils)
            self.sizes = replace(
                sizes, calibration=full, draft=min(sizes.draft, full), quantising=min(sizes.quantising, full)
            )

    @property
    def _distils(self) -> bool:
        return "distil" in self.spec.steps_to_use

    @property
    def _source(self) -> str | None:
        return self.base.calibration if self.task.rules.calibrates_on_text else self.spec.calibration

    @cached_property
    def _is_stock(self) -> bool:
        if self.spec.format != "gguf":
            return self.spec.stock or self.task.rules.calibrates_on_text
        try:
            EXPORTS["gguf"].check(self.task.original(), PlannedChanges(is_stock=False))
        except InputError:
            return True
        return self.spec.stock

    def _choices(self, survey: LayerStatistics | None = None) -> Choices:
        return Choices(self.task.original(), self.spec.format, self._is_stock, self.spec, survey, self.limits)

    def _usable(self) -> list[str]:
        """The steps that fit the model and the format. One that the user named must."""
        spec, rules = self.spec, self.task.rules
        for note in EXPORTS[spec.format].check(self.task.original(), PlannedChanges()):
            self.context.progress.note(note)
        names = []
        for name in (each for each in ORDER if each in spec.steps_to_use):
            try:
                if name not in (*rules.structures, "quantise"):
                    raise InputError(f"{rules.words.capitalize()} has no {name} to remove.")
                self._choices().ladder(name)
                if name != "quantise" and spec.format == "gguf":
                    EXPORTS["gguf"].check(self.task.original(), PlannedChanges(structures=[name]))
                names.append(name)
            except InputError as error:
                if name in spec.named_steps:
                    raise _does_not_fit(name, error) from error
        if spec.format == "compressed-tensors" and "quantise" not in names:
            raise InputError("compressed-tensors holds quantised weights. Add quantise to --use.")
        return names

    @cached_property
    def _identity(self) -> list[object]:
        """Of the survey: the model, and what it is calibrated on."""
        calibration = self.task.calibration(self._source, self.sizes.calibration)
        dtypes = [dtype_name(each) for each in (self.task.dtype, self.task.export_dtype)]
        return [self.task.fingerprint, dtypes, digest(calibration.checksums()), calibration.batch_size]

    @cached_property
    def points(self) -> Points:
        context, spec, task = self.context, self.spec, self.task
        own = Checkpoints(context.run.path / POINTS_FOLDER, context.progress)
        shared = Checkpoints(context.cells.shared_folder(["survey", self._identity]), context.progress)
        shared = shared if survey_bytes(task.original()) < SHARED_BYTES else own.within("dense")
        effort = Effort(self.sizes, spec.distil_epochs, self._source)
        builder = Builder(task, partial(recipe_of, self.base, task.rules), effort, spec.format, spec.seed, shared, own)
        data = [context.pinned(role) for role in ("data", "prompts", "questions")]
        judged = [data, spec.seed, self.development.size, self.held_out.size, self.base.columns, spec.max_drop]
        writes_folders = bool(spec.size) or task.bytes_of(task.original()) < WRITTEN_BYTES
        meter = Meter(task, spec.format, self.held_out.noun, writes_folders)
        identity = [self._identity, self.sizes.draft, self.sizes.quantising, spec.format, judged, bool(spec.size)]
        return Points(
            builder,
            meter,
            self.development,
            self.held_out.size,
            identity,
            context.run.id,
            SPEED_ROUNDS if spec.speedup else POINT_ROUNDS,
            spec.max_drop is not None,
        )

    def too_few(self) -> list[str]:
        """Return a warning if not even an unchanged model could meet the budget on the held-out examples."""
        most, judge = self.spec.max_drop, self.held_out
        if most is None or decide(Interval(0, 0, unseen_share(judge.size)), most, judge.size).verdict == "met":
            return []
        return [
            f'The verdict cannot be "met": {judge.size:,} held-out {judge.noun} are too few to show '
            f"{self.spec.budget_words}. Give more data, or a larger --test-size."
        ]

    def finding_on_quality(self, score: Score) -> Finding:
        """Return whether a model with this held-out score keeps every class, and loses no more than `max_drop`."""
        most, judge = self.spec.max_drop, self.held_out
        on_budget = MET if most is None else on_loss(score.loss, most, judge.size, judge.noun, judge.left_out)
        return all_of([on_classes(score.collapsed), on_budget])

    def search(self) -> Found:
        spec, lightest = self.spec, {name: self._choices().ladder(name).tables[0] for name in self.names}
        if not (names := [name for name in self.names if self._runs(name, [lightest[name]])]):
            raise InputError(
                f"No step that {'--use names' if spec.limits_steps else 'prunelab has'} can shrink this model."
            )
        distils = (
            self._distils and names != ["quantise"] and self._runs("distil", [lightest[names[0]], {"step": "distil"}])
        )
        for name in [name for name in names if name in RANKED][:1]:  # which needs most memory and disk
            builder = self.points.builder
            read_calibration(self.context, self.task, builder.recipe_of(builder.steps([lightest[name]])))
        choices = self._choices(self._survey() if set(names) & set(RANKED) else None)
        ladders = [choices.ladder(name) for name in names]
        # A mixture's channels are cut by a step of their own, which must follow the planned ones.
        ladders.sort(key=lambda each: each.name == "quantise" or (each.name in RANKED and "keep" not in each.tables[0]))
        is_demanded = spec.format in ("gguf", "compressed-tensors") or (spec.flops and "quantise" in spec.use)
        distils_from = math.inf if not distils else -math.inf if "distil" in spec.use else WORTH_DISTILLING
        return search(spec, ladders, {"quantise": 1} if is_demanded else {}, self.points, distils_from)

    def _runs(self, name: str, tables: Sequence[Json]) -> bool:
        builder = self.points.builder
        try:
            for note in check_recipe(builder.recipe_of(builder.steps(tables)), self.task).notes:
                self.context.progress.note(note)
        except InputError as error:
            if name in self.spec.named_steps:
                raise _does_not_fit(name, error) from error
            self.context.progress.note(f"Step {name} is left out. {error}")
            return False
        return True

    def _survey(self) -> LayerStatistics:
        context, survey = self.context, LayerStatistics(self.points.builder.shared)

        def compute(_: Checkpoints) -> Surveyed:
            calibration = partial(self.task.calibration, self._source, self.sizes.calibration)
            survey.complete(self.task.original(), StepInputs(calibration, context.device, progress=context.progress))
            return Surveyed()

        cell = Cell("the dense model", ["survey", self._identity], Surveyed, compute, reusable=False)
        if context.cells.find(cell) and not survey.is_complete:
            context.cells.forget(cell)
        context.cells.complete([cell])
        return survey


def _does_not_fit(step: str, cause: InputError) -> InputError:
    return InputError(f"--use {step} does not fit. {cause}")


def discard_points(context: Context) -> None:
    """The checkpoints of finished points outlive their cells, since the chosen one is built again from them."""
    shutil.rmtree(context.run.path / POINTS_FOLDER, ignore_errors=True)
