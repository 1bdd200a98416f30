"""What a step is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import nn

from prunelab.calibration.batches import Calibration
from prunelab.calibration.memory import DecoderSizes
from prunelab.calibration.replay import CalibrationPass
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.progress import SILENT, Progress
from prunelab.ranks import ALONE, Ranks
from prunelab.results.prune import StepResult
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.recipes import table_of
from prunelab.specs.step_bases import StepSpec
from prunelab.structure.matrices import find_matrices

AnySpec = TypeVar("AnySpec", bound=StepSpec)


@dataclass(frozen=True)
class StepInputs:
    calibration: Callable[[], Calibration]  # read when first needed
    device: torch.device
    precision: torch.dtype = torch.float32  # of the export, which new weights are rounded to
    seed: int = 0
    progress: Progress = SILENT
    checkpoints: Checkpoints = NOT_KEPT
    earlier_calibrations: Callable[[], list[Calibration]] = list  # of the steps before it, in the original's tokens
    later_calibrations: Callable[[], list[Calibration]] = list  # of the steps after it
    keeps_zeros: bool = False  # whether it must keep the zeros that a step before it made
    shared: Checkpoints = NOT_KEPT  # for what it learns of the original model, which other recipes may use too
    together: Sequence[StepSpec] = ()  # the recipe's steps that are cut in one pass
    all_types: Sequence[QuantiseSpec] = ()  # of a run that makes several files, whose recipes share `checkpoints`
    is_written: bool = False  # whether the model will go into a file
    ranks: Ranks = ALONE  # Each runs the same steps on its own copy of the model.

    def pass_over(self, model: Model, batches: Sequence[Input]) -> CalibrationPass:
        """Return a pass of these batches through all of the model's blocks."""
        return CalibrationPass(
            model, list(model.blocks.values()), batches, self.device, self.progress, ranks=self.ranks
        )

    def calibration_pass(
        self, model: Model, batch_size: int | None = None, blocks: Sequence[nn.Module] = ()
    ) -> CalibrationPass:
        """Return the calibration's pass through the blocks; by default in batches that suit a backward pass."""
        calibration = self.calibration()
        data = self.pass_over(model, calibration.input_batches(batch_size or calibration.gradient_batch_size))
        return replace(data, blocks=blocks or data.blocks, emphasis=calibration.emphasis())


@dataclass(frozen=True)
class Scope:
    """What a step will do to a model, known before any work."""

    tensors: set[str]  # that it may change
    notes: list[str] = field(default_factory=list)
    is_stock: bool = True  # whether the library's config can express what it leaves


@dataclass
class Step(ABC, Generic[AnySpec]):
    runs_on_merged_tokens: ClassVar[bool] = False  # otherwise token merging is switched off while it works
    fixes_shapes: ClassVar[bool] = False  # whether no shape may change after it, so that padding must come first

    spec: AnySpec
    inputs: StepInputs

    @abstractmethod
    def check(self, model: Model, earlier: set[str]) -> Scope:
        """Refuse a model that it cannot handle. `earlier` names the tensors that the steps before it change."""

    @property
    def estimated_as(self) -> str | None:
        """The method of `DecoderSizes` that takes as much memory and time, or None if the step takes little."""
        return None

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        """Estimate the bytes that it will need, by purpose, where it can tell. Among them are `device` and `disk`."""
        return {}

    def language_memory(self, model: Model, disk: int, copies: int = 0) -> dict[str, int]:
        """Estimate the memory of the step, with `copies` more of each row.

        The device's memory is estimated only for a causal language model.
        """
        if not (calibration := self.inputs.calibration()).is_token_rows:
            return {"disk": disk}
        windows, window = calibration.inputs.shape
        shape = (windows * (1 + copies), window, calibration.batch_size)
        sizes = DecoderSizes.of(model.module, find_matrices(model.module), model.dtype.itemsize, *shape).on_device()
        return sizes | {"device": sizes[f"device, {self.estimated_as}"], "disk": disk}

    def prepare(self, original: Model) -> None:
        """Take what it needs of the original model, before any step has changed that."""
        return

    @abstractmethod
    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        """Edit the model in place. `tensors` are those of its scope."""

    def result(self, summary: str, **figures: Any) -> StepResult:
        return StepResult(step=self.spec.name, settings=table_of(self.spec), summary=summary, **figures)


def step_for(spec: StepSpec, inputs: StepInputs) -> Any:
    return resolve_name(spec.implementation)(spec, inputs)
