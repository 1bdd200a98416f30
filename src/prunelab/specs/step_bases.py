"""The bases of the steps' specs: for every step, for one that prunes, and for one that may list what stays."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from prunelab.errors import SpecError
from prunelab.specs.choices import METHODS
from prunelab.specs.needs import Needs
from prunelab.specs.values import Count, Listed, Name, Sparsity, SpecTable

READS_DATA = Needs("a method that reads data", step=lambda step: step.reads_data)
JOINT = Needs("keep, for channels, heads or blocks", step=lambda step: step.is_joint)
NOT_QUICK = Needs("a pass through the pruned model, which quick leaves out", step=lambda step: not step.quick)


class StepSpec(SpecTable):
    name: ClassVar[str]
    implementation: ClassVar[str]  # "module:class". It is imported on demand, so that a spec loads without torch.
    candidates: ClassVar[str | None] = None  # "module:function" that offers `Candidates`, if `shrink` may use the step
    opt_in_risk: ClassVar[str | None] = None  # If `shrink` uses it only when asked to, this says what it may cost.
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
        """Whether it is cut and refitted in one pass with its neighbours."""
        return False

    @property
    def reads_data(self) -> bool:
        return True

    @property
    def usual_calibration(self) -> str | None:
        """The data that it reads in place of the job's calibration, unless it names its own."""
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


class KeepSpec(PruningSpec):
    """A step that may list what stays, as `shrink` writes it."""

    keep: Annotated[list[Annotated[int, Field(ge=0)]], Listed] = Field([], exclude_if=lambda value: not value)
    """In place of a sparsity: how many units each layer keeps, or which blocks stay."""
    quick: Annotated[bool, JOINT] = Field(default=False, exclude_if=lambda value: not value)
    """With keep: fit each layer by itself, with no pass through the pruned model."""
    reselect: Annotated[bool, NOT_QUICK, JOINT] = Field(default=True, exclude_if=bool)
    """With keep: select the units on the pruned activations. False takes the original's ranking, which is quicker."""

    @property
    def uses_original_ranking(self) -> bool:
        return self.is_joint and (self.quick or not self.reselect)

    @property
    def is_joint(self) -> bool:
        return bool(self.keep) and self.structure != "tokens"

    def check_order(self, earlier: list[StepSpec]) -> None:
        if not self.is_joint:
            return
        neighbours = [step for step in earlier if isinstance(step, KeepSpec) and step.is_joint]
        is_apart = neighbours and not earlier[-1].is_joint
        if is_apart or any(step.structure != "vocabulary" for step in earlier if not step.is_joint):
            raise SpecError({"keep": "it counts the original's units. Put such steps first, or after vocabulary."})
        if any(step.name == self.name or _refit_settings(step) != _refit_settings(self) for step in neighbours):
            raise SpecError({"keep": "such steps share one repair: each comes once, with the same calibration."})

    @model_validator(mode="after")
    def _keeps_by_its_usual_method(self) -> Self:
        if self.keep and (self.sparsity is not None or self.method != next(iter(METHODS[self.name]))):
            raise SpecError({"keep": "it takes the place of a sparsity and a method. Drop those."})
        return self


def _refit_settings(step: KeepSpec) -> tuple[object, ...]:
    return step.calibration, step.samples, step.quick, step.reselect
