"""The spec of step `quantise`, and the names of types and formats that specs take."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from prunelab.errors import SpecError
from prunelab.formats import FORMATS, QuantScheme, format_of_type, scheme_of, type_names, types_help
from prunelab.specs import values
from prunelab.specs.needs import Needs
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.values import Listed, Name, Size, one_of

# These read the table of formats as they validate, so they also take an entry that was added after the import.
QuantisedType = Annotated[str, BeforeValidator(values.Named("type", type_names))]
FormatName = Annotated[str, BeforeValidator(values.Named("format", FORMATS.keys))]
MIXED = format_of_type(None)  # the format that a size or a number of bits implies
LOW_BITS = Needs("a type of under 8 bits", step=lambda step: step.is_coarse)
MIXES_TYPES = Needs("a preset, a size or bits", step=lambda step: step.mixes_types)
IS_QUANTISED = Needs("a quantised type", step=lambda step: not step.is_float)
MAY_TUNE = Needs("a type of under 8 bits, for a language model", step=lambda step: step.may_tune)


class _SeveralTypes(values.Named):
    def __call__(self, value: Any) -> str:
        """Read one or more types, and return them with commas between."""
        names = list(dict.fromkeys(map(super().__call__, values.as_list(value) or [value])))
        if len(names) > 1 and any(format_of_type(name) != MIXED for name in names):
            raise ValueError(f"only the types of {MIXED.name} can share a run. Give one type at a time.")
        return ",".join(names)


QuantisedTypes = Annotated[str, BeforeValidator(_SeveralTypes("type", type_names))]
TensorType = Annotated[str, one_of("type", *(scheme.name for scheme in MIXED.schemes))]


class QuantiseSpec(StepSpec):
    name = "quantise"
    implementation = "prunelab.steps.quantise:QuantiseStep"
    candidates = "prunelab.steps.quantise.candidates:quantise_candidates"

    type: QuantisedType | None = Field(default=None, description=f"In the runtime's own name: {types_help()}")
    size: Size | None = None
    """In place of a type: the most that the file may take, such as 80MB or 35%. Each tensor gets its own type."""
    bits: float | None = Field(default=None, ge=MIXED.bits_range[0], le=MIXED.bits_range[1])
    """In place of a size: the mean bits of a weight."""
    quick: Annotated[bool, LOW_BITS] = Field(default=False, exclude_if=lambda value: not value)
    """Try few scales, and refit nothing: for a first look."""
    refit: Annotated[bool | None, LOW_BITS] = None
    """Let each layer make up for what the earlier ones lost, in twice the time. On by default for most types."""
    tune: Annotated[bool | None, MAY_TUNE] = None
    """Tune each row's scale on the whole model's KL divergence. By default under 3.5 bits a weight."""
    skip: Annotated[list[Name], Listed, IS_QUANTISED] = Field(default=[], exclude_if=lambda value: not value)
    """Leave layers that match these patterns unquantised, such as lm_head or *layers.0.*."""
    embedding_type: Annotated[TensorType | None, MIXES_TYPES] = None
    """The type of the token embedding, in place of the one that its sensitivity would give it."""

    @property
    def format(self) -> str:
        return format_of_type(self.type).name

    @property
    def scheme(self) -> QuantScheme | None:
        """The scheme of its type. It is None for a float type, and where each tensor gets a type of its own."""
        return None if self.preset else scheme_of(self.type)

    @property
    def preset(self) -> str | None:
        return self.type if self.type in FORMATS[self.format].presets else None

    @property
    def mixes_types(self) -> bool:
        return bool(self.preset) or self.type is None

    @property
    def may_tune(self) -> bool:
        return self.is_coarse and FORMATS[self.format].mixes_types

    @property
    def is_float(self) -> bool:
        """Whether its type is the one that stands for "not quantised"."""
        return not self.mixes_types and self.scheme is None

    @property
    def is_coarse(self) -> bool:
        """Whether weights may get under 8 bits."""
        return self.scheme.bits < 8 if self.scheme else not self.is_float

    @property
    def refits(self) -> bool:
        by_default = not self.quick and (self.scheme.refits if self.scheme else not self.preset)
        return self.is_coarse and (by_default if self.refit is None else self.refit)

    @property
    def width_multiple(self) -> int:
        """What its type, or its runtime's fast kernels, want an MLP's width to be a multiple of."""
        if self.is_float:
            return 1
        return max(FORMATS[self.format].width_multiple, self.scheme.multiple if self.scheme else 1)

    @property
    def label(self) -> str:
        if self.bits:
            return f"quantise {self.bits:g} bits"
        if self.size:
            return f"quantise {self.size / 1e6:g}MB" if self.size > 1 else f"quantise {self.size:.0%}"
        return f"quantise {self.type}"

    @property
    def reads_data(self) -> bool:
        return not self.is_float

    def check_order(self, earlier: list[StepSpec]) -> None:
        if self.scheme and not self.scheme.holds_zero and any(step.structure == "weights" for step in earlier):
            usual = FORMATS[self.format].search_types
            remedy = f" Use {usual[-1]}." if usual else ""
            raise SpecError({"type": f"{self.type} has no level for zero, so it would undo the zeros.{remedy}"})

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if sum(value is not None for value in (self.type, self.size, self.bits)) != 1:
            example = MIXED.search_types[-1]
            raise SpecError({"type": f"give a type such as {example}, or a size such as 80MB, but not both."})
        return self
