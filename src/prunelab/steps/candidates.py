"""What a step offers to the budget search: its candidates, and what the search must know about them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prunelab.checkpoints import Checkpoints
from prunelab.exports.base import ExportRules
from prunelab.models.base import Model
from prunelab.specs.shrinking import ShrinkSettings, Sizes
from prunelab.specs.step_bases import StepSpec

SHARES = np.arange(2, 92, 2) / 100  # the usual sparsities to offer


class Phase(IntEnum):
    """Where a step stands in a recipe. Within a phase, steps keep the order of their table."""

    BEFORE_CUTS = 0
    JOINT_CUTS = 1  # These count the original model's units, and are made in one pass.
    PRUNING = 2
    LATE_PRUNING = 3
    RECOVERY = 4  # Such a step saves nothing, and wins back quality.
    QUANTISATION = 5


@dataclass(frozen=True)
class CandidateRequest:
    """What a step is told when it is asked for candidates. It raises InputError if the model or format rule it out."""

    model: Model
    settings: ShrinkSettings
    rules: ExportRules
    needs_stock_shapes: bool  # whether the model's config must be able to express the result
    # Joint cuts are asked twice: to see cheaply whether they fit, and then with the original's saved layer statistics.
    statistics: Checkpoints | None = None


@dataclass(frozen=True)
class Effort:
    """How much calibration the steps of one recipe read."""

    sizes: Sizes
    calibration: str | None
    is_quick: bool = False  # whether the recipe is built only for a quick estimate

    def with_calibration(self, spec: StepSpec, samples: int | None, **settings: object) -> StepSpec:
        """Return the step with the search's calibration, this many samples of it, and these settings."""
        settings |= {"calibration": self.calibration, "samples": samples}
        return spec.model_copy(update={key: value for key, value in settings.items() if value is not None})


def with_usual_calibration(spec: StepSpec, recipe: Sequence[StepSpec], effort: Effort) -> StepSpec:
    return effort.with_calibration(spec, effort.sizes.quick if effort.is_quick else effort.sizes.calibration)


class StepCandidate(NamedTuple):
    """One setting of a step. Its figures may be in any unit, since trials of the step set their scales."""

    spec: StepSpec
    amount: float  # What the step saves grows in proportion to this.
    loss: float  # as predicted


@dataclass(frozen=True)
class Candidates:
    """A step's settings from the lightest to the deepest. Level n takes the nth, and level 0 leaves the step out."""

    items: Sequence[StepCandidate]
    phase: Phase = Phase.PRUNING
    # It completes a candidate for its place in a recipe, or returns None to leave it out of that recipe.
    configure: Callable[[Any, Sequence[StepSpec], Effort], StepSpec | None] = with_usual_calibration
    is_required: bool = False  # whether every recipe must have it
    scales_the_rest: bool = False  # whether it saves a share of what the other steps leave, rather than of the whole
    is_recoverable: bool = True  # whether a recovery step wins back much of what it loses
    has_quick_trials: bool = False  # whether trying it takes no pass through the calibration
    trial_depths: tuple[float, ...] = ()  # the shares of its deepest amount at which to try it, if not the usual ones
    # It returns the candidates with their losses weighed by depth. Above 0, early layers give up more.
    tilted: Callable[[float], "Candidates"] | None = None
    # It returns a candidate that also spends the bytes that are left under a limit.
    fill_size: Callable[[Any, int], StepSpec] = lambda spec, max_bytes: spec

    @property
    def lightest(self) -> StepSpec:
        return self.items[0].spec

    @cached_property
    def amounts(self) -> np.ndarray:
        return np.array([0.0, *(item.amount for item in self.items)])

    @cached_property
    def losses(self) -> np.ndarray:
        return np.maximum.accumulate([0.0, *(item.loss for item in self.items)])

    def level_near(self, depth: float) -> int:
        """Return the level that takes about this share of the deepest one's amount."""
        return 1 + int(np.abs(self.amounts[1:] - depth * self.amounts[-1]).argmin())
