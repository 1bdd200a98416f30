"""What a budget search is asked for, and how many examples it takes by default."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from prunelab.files import Json
from prunelab.formats import DEFAULT_FORMAT
from prunelab.specs.budgets import BudgetSettings
from prunelab.specs.choices import OWN_ANSWERS
from prunelab.specs.jobs import ShrinkSpec, Spec
from prunelab.specs.load import derived_spec
from prunelab.specs.steps import ChannelsSpec

TEXT_WINDOW = 512
GPU_FACTOR = 4  # times the CPU's calibration of a language model
QUANTISING_EXAMPLES = 512
# By what the data holds: how many examples are held out, guide the search, calibrate, and calibrate a quick estimate.
USUAL = {
    "examples": (2000, 500, 2048, 128),
    "recordings": (200, 64, 128, 16),
    "questions": (300, 120, 64, 8),
    "prompts": (64, 32, 128, 12),
}
USUAL_WINDOWS = 64, 6  # the last two of those, for a calibration text
# To show a loss as small as --max-drop, so many examples are held out that this many of them make up that loss.
EXAMPLES_OF_A_LOSS = 12
MAX_GROWTH = 8  # But they are at most this many times the usual number.


@dataclass(frozen=True)
class Sizes:
    """How many examples a budget search takes for each purpose."""

    test: int
    development: int
    calibration: int
    quick: int
    quantising: int
    distil: int


class ShrinkSettings(BudgetSettings):
    """A budget, with all else that a search needs besides its task. The values come from a checked spec."""

    format: str = DEFAULT_FORMAT
    population: int = ShrinkSpec.model_fields["population"].default
    iterations: int = ShrinkSpec.model_fields["iterations"].default
    distil_epochs: int = ShrinkSpec.model_fields["distil_epochs"].default
    steps: Sequence[Json] = ()  # These are built in place of a search.
    limits: ChannelsSpec | None = None  # `prune --max-drop` keeps to this step's widths and rounding.

    @classmethod
    def of_shrink(cls, spec: ShrinkSpec) -> Self:
        return cls.model_construct(format=spec.format, **dict(spec))

    @classmethod
    def of_channels(cls, step: ChannelsSpec) -> Self:
        effort = step.model_dump(include={"population", "iterations"}, exclude_defaults=True)
        return cls.model_construct(max_drop=step.max_drop, use=[step.name], limits=step, **effort)


def example_sizes(test: int, development: int, calibration: int, quick: int = USUAL["examples"][3]) -> Sizes:
    quantising = min(QUANTISING_EXAMPLES, calibration)
    return Sizes(test, development, calibration, min(quick, calibration), quantising, 4 * calibration)


def sizes_for(spec: ShrinkSpec, holds: str, *, on_gpu: bool = False) -> Sizes:
    """Return the sizes that the spec gives, and else the usual ones for what its data `holds`, a key of USUAL."""
    test, development, calibration, quick = USUAL[holds]
    if spec.max_drop is not None:
        development *= 2
    if spec.max_drop and not spec.steps:  # An export names its shrink's sizes, so that it tests the same examples.
        test = min(max(test, math.ceil(EXAMPLES_OF_A_LOSS / spec.max_drop)), MAX_GROWTH * test)
        development = max(development, test // 2)
    test, development = spec.test_size or test, spec.proxy_size or development
    if holds in ("examples", "recordings"):
        return example_sizes(test, development, spec.calibration_size or calibration, quick)
    if spec.calibration not in (None, OWN_ANSWERS) or not spec.data:
        calibration, quick = USUAL_WINDOWS
    calibration = spec.calibration_samples or calibration * (GPU_FACTOR if on_gpu else 1)
    distil = calibration + math.ceil(calibration / 8)  # Distillation tests itself on the extra ones.
    return Sizes(test, development, calibration, min(quick, calibration), calibration, distil)


def candidate_spec(
    spec: ShrinkSpec, provenance: Json, steps: Sequence[Json], out: str, *, overwrite: bool = False
) -> Spec:
    """Return the spec that exports one candidate of a shrink: from the same inputs, and judged by the same budget."""
    fields = spec.model_dump(exclude={"use", "stock", "population", "iterations", "distil_epochs"})
    fields |= provenance.get("sizes", {}) | {"export_format": spec.format, "steps": list(steps)}
    fields["fingerprints"] = {role: pin["fingerprint"] for role, pin in provenance.get("inputs", {}).items()}
    return derived_spec(fields, out=out, overwrite=overwrite)
