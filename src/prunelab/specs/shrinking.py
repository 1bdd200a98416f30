"""A shrink's settings as those of a prune, and the defaults that depend on its model, data and device."""

from collections.abc import Sequence
from dataclasses import dataclass

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.specs.budgets import BudgetSettings
from prunelab.specs.catalogue import BUILT_IN, OWN_ANSWERS
from prunelab.specs.idle import may_be_table
from prunelab.specs.jobs import Job, PruneSpec, ReadingSettings, ShrinkSpec, Spec
from prunelab.specs.load import load_spec
from prunelab.specs.recipes import Recipe
from prunelab.specs.sugar import recipes_of, require_format
from prunelab.specs.tasks import TaskRules

TEXT_WINDOW = 512
GPU_FACTOR = 4  # times the CPU's calibration of a language model
QUANTISING = 512  # images or texts
# By what the data holds: examples that are held out, that guide the search, that calibrate, and that calibrate a draft.
USUAL = {
    "examples": (2000, 500, 2048, 128),
    "recordings": (200, 64, 128, 16),
    "questions": (300, 120, 64, 8),
    "prompts": (64, 32, 128, 12),
}
WINDOWS = 64, 6


@dataclass(frozen=True)
class Sizes:
    test: int
    development: int
    calibration: int
    draft: int
    quantising: int
    distil: int


def sizes_for(spec: ShrinkSpec, holds: str, *, on_gpu: bool = False) -> Sizes:
    """`holds` is a key of USUAL."""
    test, development, calibration, draft = USUAL[holds]
    test, development = spec.test_size or test, spec.proxy_size or development * (1 if spec.max_drop is None else 2)
    if holds in ("examples", "recordings"):
        calibration = spec.calibration_size or calibration
        return Sizes(
            test, development, calibration, min(draft, calibration), min(QUANTISING, calibration), 4 * calibration
        )
    if spec.calibration not in (None, OWN_ANSWERS) or not spec.data:
        calibration, draft = WINDOWS
    calibration = spec.calibration_samples or calibration * (GPU_FACTOR if on_gpu else 1)
    return Sizes(
        test, development, calibration, min(draft, calibration), calibration, calibration + -(-calibration // 8)
    )


def as_prune(spec: ShrinkSpec, rules: TaskRules, sizes: Sizes, positions: int = TEXT_WINDOW) -> PruneSpec:
    """To open its task with, and to run steps by. Its own step stands for those that the search will choose.
    `positions` is the most tokens that a language model reads."""
    require_format(spec.format, rules)
    shared = {*Job.model_fields, *ReadingSettings.model_fields, "data", "finetune", "batch_size", "overwrite"}
    fields: Json = spec.model_dump(include=shared) | {"test_size": sizes.test}
    fields |= {"steps": [{"step": "channels", "sparsity": 0.5}], "out": spec.out}
    fields |= {"export_format": spec.format} if spec.out else {}
    if not rules.calibrates_on_text:
        if spec.calibration and not rules.reads_tables:
            raise InputError(f"{rules.words.capitalize()} is calibrated on its --data. Drop --calibration.")
        fields |= {"calibration_size": sizes.draft} | ({"calibration": spec.calibration} if spec.calibration else {})
        return PruneSpec.model_validate(fields)
    calibration = spec.calibration or (OWN_ANSWERS if spec.data else PruneSpec.model_fields["calibration"].default)
    window = spec.window or (None if calibration == OWN_ANSWERS else min(TEXT_WINDOW, positions))
    fields |= {"calibration": calibration, "calibration_samples": sizes.calibration, "window": window}
    return PruneSpec.model_validate(fields | {"data": None, "calibration_questions": [spec.data or BUILT_IN]})


def recipe_of(base: PruneSpec, rules: TaskRules, steps: Sequence[Json]) -> Recipe:
    if not steps:
        return Recipe((), "unpruned")
    return recipes_of(base.model_copy(update={"steps": list(steps), "out": None, "export_format": None}), rules)[0]


def ignored_keys(spec: ShrinkSpec, rules: TaskRules) -> set[str]:
    keys = {"calibration_size"} if rules.calibrates_on_text else {"calibration_samples", "window", "answer_key"}
    keys |= (
        {"encoding", "columns"} if rules.data == "images" and not (spec.calibration or may_be_table(spec)) else set()
    )
    keys |= {"distil_epochs"} if spec.use and "distil" not in spec.use else set()
    keys |= {"overwrite"} if not spec.out else set()
    keys |= {"use", "stock", "population", "iterations", "distil_epochs"} if spec.steps else set()
    return keys


def point_spec(spec: ShrinkSpec, steps: Sequence[Json], out: str, *, overwrite: bool = False) -> Spec:
    """That exports one point of this shrink's frontier, and tests it on the same held-out examples."""
    searching = {*BudgetSettings.model_fields, "population", "iterations", "distil_epochs"}
    fields = spec.model_dump(exclude=searching) | {"export_format": spec.format, "steps": list(steps)}
    return load_spec(fields, out=out, overwrite=overwrite)
