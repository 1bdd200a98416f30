"""What a task is opened with. Each job builds this record from its own spec, so no task knows which job it serves."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from prunelab.formats import FORMATS
from prunelab.specs.choices import BROAD_TEXT, BUILT_IN, OWN_ANSWERS, PRUNING_TEXT
from prunelab.specs.jobs import FinetuneSpec, ProbeSpec, PruneSpec, ShrinkSpec, Spec, StudySpec
from prunelab.specs.probing import Prompts
from prunelab.specs.recipes import Recipe
from prunelab.specs.resolve import ResolvedJob, calibration_size, recipes_of, require_format
from prunelab.specs.settings import TextSettings
from prunelab.specs.shrinking import TEXT_WINDOW, Sizes, example_sizes
from prunelab.specs.steps import DistilSpec
from prunelab.specs.tasks import TaskRules


class CalibrationRequest(NamedTuple):
    """Calibration data that some step will ask for."""

    source: str | None  # None stands for the job's --data.
    samples: int | None = None  # None stands for the job's usual number.
    reads_all: bool = False  # A vocabulary is chosen on all of the text.


class TaskInputs(TextSettings):
    """A field means what the spec key of that name means."""

    model: str
    seed: int
    dtype: str
    stream: str = "never"
    template: Path | None = None
    is_written: bool = True  # If not, quantising need not know the layout of the model's file.
    needs_whole_model: bool = False  # to be trained or timed, so that `auto` streams only a model that cannot be held
    data: str = ""  # A language model reads `calibration_questions` instead.
    batch_size: int | None = None
    test_size: int = 0
    calibration_size: int = 0
    proxy_size: int = 0  # It is 0 unless a study or method auto scores candidates on labelled images.
    search_sizes: Sizes | None = None  # Only a task that serves a budget search has them.
    calibration_requests: list[CalibrationRequest] = Field([])
    is_exported: bool = True  # If so, --dtype auto keeps float32 also on a GPU.
    max_default_window: int | None = None
    perplexity: str | None = None
    perplexity_windows: int | None = None
    prompts: dict[str, Prompts] = Field({})
    calibrates_on_prompts: bool = True  # If not, the model's own answers must be to questions.

    @property
    def development_size(self) -> int:
        return self.search_sizes.development if self.search_sizes else 0

    @property
    def calibration_sources(self) -> list[str]:
        """The calibration data that the steps name, besides --data."""
        return list(dict.fromkeys(request.source for request in self.calibration_requests if request.source))

    @property
    def calibrates_on_data(self) -> bool:
        return any(request.source is None for request in self.calibration_requests)

    def prompts_for(self, language: str) -> Prompts:
        return self.prompts.get(language) or self.prompts.get("default") or Prompts()


def finetunes(spec: Spec) -> bool:
    return isinstance(spec, FinetuneSpec) or getattr(spec, "finetune", None) is not None


def inputs_of(spec: Spec, **overrides: Any) -> TaskInputs:
    """Return the inputs that `spec` sets under the same names, with `overrides` in their place."""
    shared = {key: value for key, value in spec if key in TaskInputs.model_fields and value is not None}
    return TaskInputs(**shared | overrides)


def prune_inputs(spec: PruneSpec, rules: TaskRules) -> TaskInputs:
    recipe, *_ = recipes = recipes_of(spec, rules)
    sizes = None
    if recipe.max_drop is not None:
        sizes = example_sizes(spec.test_size, spec.proxy_size, recipe.steps[0].samples or spec.calibration_size)
    return inputs_of(
        spec,
        calibration_questions=spec.calibration_questions or spec.data or [],
        calibration_size=calibration_size(spec, rules),
        proxy_size=spec.proxy_size if recipe.searches and not sizes else 0,
        search_sizes=sizes,
        needs_whole_model=any(isinstance(step, DistilSpec) for step in recipe.steps),
        calibration_requests=_requests(recipes),
        is_written=bool(spec.out),
    )


def probe_inputs(spec: ProbeSpec, rules: TaskRules) -> TaskInputs:
    return inputs_of(
        spec,
        data="",
        batch_size=None,  # A probe's own batch size counts questions, not windows.
        calibration_questions=spec.calibration_questions or spec.data,
        calibration_requests=_requests(recipes_of(spec, rules)),
        calibrates_on_prompts=False,
        is_written=False,
    )


def study_inputs(spec: StudySpec) -> TaskInputs:
    return inputs_of(spec, is_exported=False)


def shrink_inputs(spec: ShrinkSpec, rules: TaskRules, sizes: Sizes) -> TaskInputs:
    """Return a shrink's inputs, or refuse a spec that does not suit this kind of model."""
    require_format(spec.format, rules)
    ResolvedJob(spec, rules).check_settings()
    source = spec.calibration
    overrides: dict[str, Any] = {"test_size": sizes.test, "search_sizes": sizes, "proxy_size": 0}
    asked = [*spec.named_steps, *(table.get("step") for table in spec.steps)]
    overrides["needs_whole_model"] = bool(spec.speedup) or DistilSpec.name in asked
    if rules.calibrates_on_text:
        usual = BROAD_TEXT if FORMATS[spec.format].schemes else PRUNING_TEXT
        source = source or (OWN_ANSWERS if spec.data else usual)
        overrides |= {
            "calibration": source,
            "calibration_samples": sizes.calibration,
            "calibration_questions": spec.data or BUILT_IN,
            "max_default_window": None if source == OWN_ANSWERS else TEXT_WINDOW,
        }
    requests = [CalibrationRequest(source, reads_all=True)]
    requests += [CalibrationRequest(source, count) for count in (sizes.quick, sizes.calibration, sizes.distil)]
    return inputs_of(spec, calibration_size=sizes.quick, calibration_requests=requests, **overrides)


def _requests(recipes: list[Recipe]) -> list[CalibrationRequest]:
    steps = [step for recipe in recipes for step in recipe.steps if step.reads_data]
    return [CalibrationRequest(step.calibration, step.samples, step.counts_all_text) for step in steps]
