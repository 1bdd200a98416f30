"""What the specs of all steps share, of those that prune, and of those that may list what stays."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from prunelab.errors import SpecError
from prunelab.specs.catalogue import METHODS
from prunelab.specs.needs import Needs
from prunelab.specs.values import Count, Listed, Name, Sparsity, SpecTable

READS_DATA = Needs("a method that reads data", step=lambda step: step.reads_data)
JOINT = Needs("keep, for channels, heads or blocks", step=lambda step: step.is_joint)


class StepSpec(SpecTable):
    name: ClassVar[str]
    implementation: ClassVar[str]  # "module:class". It is imported on demand, so that a spec loads without torch.
    structure: ClassVar[str | None] = None  # what it removes
    has_checkpoint_folder: ClassVar[bool] = True  # False for the steps that format 1 saved in the recipe's own folder

    calibration: Annotated[Name | None, READS_DATA] = None
    """This step's own calibration, in place of the job's."""
    samples: Annotated[Count | None, READS_DATA] = None
    """How many windows, passages, images or texts of it to read, in place of the job's number."""

    @property
    def label(self) -> str:
        return self.name

    @property
    def is_joint(self) -> bool:
        """Whether it is cut and repaired together with its neighbours, by prunelab.steps.planned."""
        return False

    @property
    def reads_data(self) -> bool:
        return True

    @property
    def usual_calibration(self) -> str | None:
        """What it reads in place of the job's calibration, unless it names its own."""
        return None

    @property
    def counts_all_text(self) -> bool:
        """Whether it reads all of its calibration, and not a sample."""
        return self.structure == "vocabulary" and not self.samples

    def check_order(self, earlier: list["StepSpec"]) -> None:
        pass


class PruningSpec(StepSpec):
    method: str
    sparsity: Sparsity | None = None
    """Share to remove, such as 0.5 or 50%."""

    @property
    def target(self) -> float | None:
        return self.sparsity


class PlannedSpec(PruningSpec):
    """A step that may list what stays, as `shrink` writes it."""

    keep: Annotated[list[Annotated[int, Field(ge=0)]], Listed] = Field([], exclude_if=lambda value: not value)
    """In place of a sparsity: how many units each layer keeps, or which blocks stay."""
    quick: Annotated[bool, JOINT] = Field(default=False, exclude_if=lambda value: not value)
    """With keep: fit each layer by itself, with no pass through the pruned model."""

    @property
    def is_joint(self) -> bool:
        return bool(self.keep) and self.structure != "tokens"

    def check_order(self, earlier: list[StepSpec]) -> None:
        before = [each for each in earlier if not each.is_joint] if self.is_joint else []
        is_apart = any(each.is_joint for each in earlier) and not earlier[-1].is_joint
        if any(each.structure != "vocabulary" for each in before) or (self.is_joint and is_apart):
            raise SpecError({"keep": "it counts the dense model's units. Put such steps first, or after vocabulary."})
        for other in (each for each in earlier if isinstance(each, PlannedSpec) and each.is_joint and self.is_joint):
            if other.name == self.name or _repair_of(other) != _repair_of(self):
                raise SpecError({"keep": "such steps share one repair: each comes once, with the same calibration."})

    @model_validator(mode="after")
    def _keeps_by_its_usual_method(self) -> Self:
        if self.keep and (self.sparsity is not None or self.method != next(iter(METHODS[self.name]))):
            raise SpecError({"keep": "it takes the place of a sparsity and a method. Drop those."})
        return self


def _repair_of(step: PlannedSpec) -> tuple[object, ...]:
    return step.calibration, step.samples, step.quick
