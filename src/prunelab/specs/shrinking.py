"""A shrink's settings as those of a prune, and the defaults that depend on its model, data and device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from prunelab.errors import InputError
from prunelab.files import Json
from prunelab.specs.catalogue import BUILT_IN, OWN_ANSWERS
from prunelab.specs.jobs import Job, PruneSpec, ReadingSettings, ShrinkSpec, Spec
from prunelab.specs.load import derived_spec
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
# To show a loss as small as --max-drop, so many examples are held out that this many of them make up that loss.
EXAMPLES_OF_A_LOSS = 12
MOST_GROWTH = 8  # But they are at most this many times the usual number.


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
    if spec.max_drop is not None:
        development *= 2
    if spec.max_drop and not spec.steps:  # An export names its shrink's sizes, so that it tests the same examples.
        test = min(max(test, math.ceil(EXAMPLES_OF_A_LOSS / spec.max_drop)), MOST_GROWTH * test)
        development = max(development, test // 2)
    test, development = spec.test_size or test, spec.proxy_size or development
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


def point_spec(spec: ShrinkSpec, provenance: Json, steps: Sequence[Json], out: str, *, overwrite: bool = False) -> Spec:
    """Return the spec that exports one candidate of a shrink: from the same inputs, and judged by the same budget."""
    fields = spec.model_dump(exclude={"use", "stock", "population", "iterations", "distil_epochs"})
    fields |= provenance.get("sizes", {}) | {"export_format": spec.format, "steps": list(steps)}
    fields["fingerprints"] = {role: each["fingerprint"] for role, each in provenance.get("inputs", {}).items()}
    return derived_spec(fields, out=out, overwrite=overwrite)
