"""A spec for each step, with just the settings that it reads, and the table of steps."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from prunelab.errors import SpecError
from prunelab.formats import FORMATS, QuantScheme, format_of_type, scheme_of, type_names, types_help
from prunelab.specs import values
from prunelab.specs.choices import CHANNEL_METHODS, METHODS, OWN_ANSWERS, UNITS, WEIGHT_METHODS
from prunelab.specs.needs import Needs, only_for, only_if
from prunelab.specs.step_bases import KeepSpec, PruningSpec, StepSpec
from prunelab.specs.values import Count, Limit, Listed, Name, Share, Size, Sparsity, SpecTable, n_and_m, one_of

POLISH_STEPS = 6
Repair = Annotated[str, one_of("repair", "none", "mean", "least-squares")]
Widths = Annotated[str, one_of("widths", "uniform", "uneven")]
# These read the table of formats as they validate, so they also take an entry that was added after the import.
QuantisedType = Annotated[str, BeforeValidator(values.Named("type", type_names))]
FormatName = Annotated[str, BeforeValidator(values.Named("format", FORMATS.keys))]
MIXED = format_of_type(None)  # the format that a size or a number of bits implies

AUTO_SEARCH = Needs("method auto on an image model", step=lambda step: step.method == "auto")
UNEVEN = Needs("uneven widths", step=lambda step: step.widths != "uniform")
NO_KEEP = Needs("a sparsity in place of keep", step=lambda step: not getattr(step, "keep", None))
WEIGHTS = only_for("weights")
HESSIAN = Needs("method sparsegpt or auto", step=lambda step: step.method in ("sparsegpt", "auto"))
SPARSEGPT = Needs("method sparsegpt, or auto without its refit", step=lambda step: step.solver == "sparsegpt")
AUTO_REFIT = Needs("method auto on a language model", step=lambda step: step.method == "auto")
LOW_BITS = Needs("a type of under 8 bits", step=lambda step: step.is_coarse)


def _refuse_after_zeros(step: StepSpec, earlier: list[StepSpec]) -> None:
    if any(other.structure == "weights" for other in earlier):
        problem = f"removing {step.structure} would undo the zeros of an earlier step. Put {step.name} first."
        raise SpecError({"step": problem})


class SearchSettings(SpecTable):
    population: Annotated[int, AUTO_SEARCH] = Field(10, ge=4, le=10_000)
    """Candidates ("beetles") in each step of a search."""
    iterations: Annotated[int, AUTO_SEARCH] = Field(10, ge=1, le=100_000)
    """Steps of a search."""
    least_width: Annotated[Share, NO_KEEP, UNEVEN] = 0.05
    """Share of its channels that every block keeps when widths are uneven."""


class ChannelsSettings(SearchSettings):
    max_drop: Annotated[Limit | None, only_if(lambda job: job.rules.name == "image")] = None
    """Image classifiers: remove as many channels as lose at most this much accuracy, such as 1% for one point."""
    repair: Annotated[Repair | None, NO_KEEP, only_for("channels", "heads", "blocks", "experts")] = None
    """none, mean or least-squares; least-squares for reconstruct and auto by default."""
    widths: Annotated[Widths | None, NO_KEEP, only_for("channels", "heads")] = None
    """uniform or uneven over blocks; uneven for reconstruct and auto on image models by default."""
    round_to: Annotated[Count, NO_KEEP, only_for("channels")] = 1
    """Round the kept widths to a multiple of this."""


class ChannelsSpec(ChannelsSettings, KeepSpec):
    name = "channels"
    implementation = "prunelab.steps.structured.channels:ChannelsStep"
    candidates = "prunelab.steps.structured.candidates:channel_candidates"
    structure = "channels"
    has_checkpoint_folder = False

    method: Annotated[str, one_of("method", *CHANNEL_METHODS)] = "reconstruct"

    @property
    def reconstructs(self) -> bool:
        return self.method in ("reconstruct", "auto")

    @property
    def chosen_repair(self) -> str:
        return self.repair or ("least-squares" if self.reconstructs else "none")

    @property
    def refits(self) -> bool:
        return self.chosen_repair == "least-squares"

    @property
    def label(self) -> str:
        return "channels as listed" if self.keep else f"channels {self.method} {self.sparsity or 0:g}"

    @property
    def reads_data(self) -> bool:
        return self.method not in ("random", "magnitude") or self.chosen_repair != "none"

    def check_order(self, earlier: list[StepSpec]) -> None:
        _refuse_after_zeros(self, earlier)
        super().check_order(earlier)
        if earlier and self.method == "auto":
            raise SpecError({"method": "auto searches on the original model, so it must be the first step."})

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.sparsity is None and not self.keep) == (self.max_drop is None):
            raise SpecError({"sparsity": "give a sparsity such as 0.5, or max_drop with method auto, but not both."})
        if self.max_drop is not None and self.method != "auto":
            raise SpecError({"max_drop": "needs method auto."})
        return self


class RemovalSpec(PruningSpec):
    """A step that needs a sparsity, and no more."""

    @property
    def label(self) -> str:
        return f"{self.name} " + ("as listed" if self.sparsity is None else f"{self.method} {self.sparsity:g}")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.sparsity is None and not (isinstance(self, KeepSpec) and self.keep):
            raise SpecError({"sparsity": f"give the share of the {self.structure} to remove, such as 0.25."})
        return self


class RepairedSpec(RemovalSpec):
    repair: Annotated[Annotated[str, one_of("repair", "none", "least-squares")] | None, NO_KEEP] = None
    """none or least-squares; least-squares for reconstruct by default."""

    @property
    def refits(self) -> bool:
        return self.repair == "least-squares" if self.repair else self.method == "reconstruct"

    @property
    def reads_data(self) -> bool:
        return self.method in ("reconstruct", "reap") or self.refits

    def check_order(self, earlier: list[StepSpec]) -> None:
        if self.refits:
            _refuse_after_zeros(self, earlier)
        super().check_order(earlier)


class HeadsSpec(RepairedSpec, KeepSpec):
    name = "heads"
    implementation = "prunelab.steps.structured.heads:heads_step"
    candidates = "prunelab.steps.structured.candidates:head_candidates"
    structure = "heads"

    method: Annotated[str, one_of("method", *METHODS["heads"])] = "reconstruct"
    unit: Annotated[str, one_of("unit", *UNITS["heads"])] | None = None
    """queries or whole key-value groups, by default whichever fits the sparsity; or the channels inside every head."""
    widths: Annotated[Widths | None, NO_KEEP] = None
    """uniform or uneven over blocks; by default uniform if the stock library can then load the model."""

    def check_order(self, earlier: list[StepSpec]) -> None:
        super().check_order(earlier)
        if self.unit == "channels" and any(isinstance(step, HeadsSpec) and step.unit != "channels" for step in earlier):
            raise SpecError({"unit": "an attention that has lost heads keeps its channels. Put this step first."})

    @model_validator(mode="after")
    def _channels_are_refitted(self) -> Self:
        if self.unit == "channels" and not (self.method == "reconstruct" and self.refits):
            raise SpecError({"unit": "channels takes only method reconstruct, with its repair."})
        if self.keep and self.unit not in (None, "channels"):
            raise SpecError({"unit": "keep counts query heads, or with unit channels their sizes. Drop it."})
        return self


class BlocksSpec(RepairedSpec, KeepSpec):
    name = "blocks"
    implementation = "prunelab.steps.structured.blocks:BlocksStep"
    candidates = "prunelab.steps.structured.candidates:block_candidates"
    structure = "blocks"

    method: Annotated[str, one_of("method", *METHODS["blocks"])] = "reconstruct"
    unit: Annotated[str, one_of("unit", *UNITS["blocks"])] = "blocks"
    """blocks, or single sublayers: attention, mlp, or sublayers for either."""

    @model_validator(mode="after")
    def _keeps_whole_blocks(self) -> Self:
        if self.keep and self.unit != "blocks":
            raise SpecError({"unit": "keep lists whole blocks. Drop it."})
        return self


class ExpertsSpec(RepairedSpec):
    name = "experts"
    implementation = "prunelab.steps.structured.experts:ExpertsStep"
    candidates = "prunelab.steps.structured.candidates:expert_candidates"
    structure = "experts"

    method: Annotated[str, one_of("method", *METHODS["experts"])] = "reconstruct"


class VocabularySpec(RemovalSpec):
    name = "vocabulary"
    implementation = "prunelab.steps.vocabulary:VocabularyStep"
    candidates = "prunelab.steps.vocabulary:vocabulary_candidates"
    opt_in_risk = "the model would do worse on text unlike yours"  # which the search cannot see
    structure = "vocabulary"

    method: Annotated[str, one_of("method", *METHODS["vocabulary"])] = "frequency"


class TokensSpec(RemovalSpec, KeepSpec):
    name = "tokens"
    implementation = "prunelab.steps.tokens:TokensStep"
    candidates = "prunelab.steps.tokens:token_candidates"
    structure = "tokens"

    method: Annotated[str, one_of("method", *METHODS["tokens"])] = "merge"

    @property
    def reads_data(self) -> bool:
        return not self.keep


class UnstructuredSettings(SpecTable):
    pattern: Annotated[str, BeforeValidator(values.parse_pattern), WEIGHTS] = "unstructured"
    """unstructured, or N:M to keep N of each M weights."""
    allocation: Annotated[str, one_of("allocation", "uniform", "owl", "search"), WEIGHTS] = "uniform"
    """Sparsity over blocks: uniform, owl, or search (method auto)."""
    block_sparsity: Annotated[list[Sparsity], Listed, WEIGHTS] = Field([])
    """One sparsity for each block."""
    include: Annotated[list[Name], Listed, WEIGHTS] = Field([])
    """Prune only layers that match these patterns, such as *mlp*."""
    skip: Annotated[list[Name], Listed, WEIGHTS] = Field([])
    """Leave layers that match these patterns dense."""
    damping: Annotated[float, HESSIAN] = Field(0.01, ge=0, le=1)
    """SparseGPT's damping, as a share of the Hessian's mean diagonal."""
    polish_steps: Annotated[int, SPARSEGPT] = Field(POLISH_STEPS, ge=0, le=1000)
    """Conjugate-gradient steps on the weights that SparseGPT keeps; 0 gives the paper's method exactly."""
    refit: Annotated[bool, AUTO_REFIT] = True
    """Method auto, and --quantise: refit the weights towards the original outputs."""

    def sparsities_to_run(self, given: list[float]) -> list[float]:
        """Return the sparsities to run. A pattern or per-block list implies one, which a given one must agree with."""
        groups = n_and_m(self.pattern)
        if groups and (self.block_sparsity or self.allocation != "uniform"):
            raise SpecError({"pattern": "N:M fixes every block's sparsity. Drop the pattern or the allocation."})
        if self.block_sparsity and self.allocation != "uniform":
            raise SpecError({"allocation": "give either an allocation or block_sparsity."})
        if not groups and not self.block_sparsity:
            return given
        implied = 1 - groups[0] / groups[1] if groups else sum(self.block_sparsity) / len(self.block_sparsity)
        if any(abs(sparsity - implied) > 0.005 for sparsity in given):
            source = f"pattern {self.pattern}" if groups else "block_sparsity"
            raise SpecError({"sparsity": f"{source} means a sparsity of {implied:.3g}. Give that, or none."})
        return [round(implied, 10)]


class UnstructuredSpec(UnstructuredSettings, PruningSpec):
    name = "zeros"
    implementation = "prunelab.steps.unstructured:UnstructuredStep"
    structure = "weights"
    has_checkpoint_folder = False

    method: Annotated[str, one_of("method", *WEIGHT_METHODS)] = "sparsegpt"

    @property
    def target(self) -> float | None:
        return next(iter(self.sparsities_to_run([] if self.sparsity is None else [self.sparsity])), None)

    @property
    def solver(self) -> str:
        """The solver is magnitude, wanda, sparsegpt, or refit, which is SparseGPT towards the original's outputs."""
        if self.method != "auto":
            return self.method
        return "refit" if self.refit else "sparsegpt"

    @property
    def label(self) -> str:
        return f"{self.method} {self.target:g}" if self.pattern == "unstructured" else f"{self.method} {self.pattern}"

    @property
    def reads_data(self) -> bool:
        return self.method != "magnitude" or self.allocation != "uniform"

    @property
    def usual_calibration(self) -> str | None:
        return OWN_ANSWERS if self.method == "auto" else None

    def check_order(self, earlier: list[StepSpec]) -> None:
        if self.block_sparsity and any(step.structure == "blocks" for step in earlier):
            raise SpecError({"block_sparsity": "an earlier step decides which blocks stay. Give one sparsity for all."})

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.target is None:
            raise SpecError({"sparsity": "give a sparsity such as 0.5, or a pattern such as 2:4."})
        return self


class DistilSpec(StepSpec):
    name = "distil"
    implementation = "prunelab.steps.distil:DistilStep"
    candidates = "prunelab.steps.distil:distil_candidates"
    has_checkpoint_folder = False

    epochs: int = Field(2, ge=1, le=1000)
    """Passes of gradient descent, at most."""
    trains: Annotated[str, one_of("trains", "changed", "blocks")] | None = None
    """The matrices that earlier steps changed, or those and all the blocks' tensors; changed after zeros by default."""
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    """The peak rate, as a share of each tensor's root mean square."""

    def check_order(self, earlier: list[StepSpec]) -> None:
        if not earlier:
            problem = "distil wins back what earlier steps lost. Put a step such as channels before it."
            raise SpecError({"step": problem})


class QuantiseSpec(StepSpec):
    name = "quantise"
    implementation = "prunelab.steps.quantise:QuantiseStep"
    candidates = "prunelab.steps.quantise:quantise_candidates"

    type: QuantisedType | None = Field(default=None, description=f"In the runtime's own name: {types_help()}")
    size: Size | None = None
    """In place of a type: the most that the file may take, such as 80MB or 35%. Each tensor gets its own type."""
    bits: float | None = Field(default=None, ge=MIXED.bits_range[0], le=MIXED.bits_range[1])
    """In place of a size: the mean bits of a weight."""
    quick: Annotated[bool, LOW_BITS] = Field(default=False, exclude_if=lambda value: not value)
    """Try few scales, and refit nothing: for a first look."""
    refit: Annotated[bool | None, LOW_BITS] = None
    """Let each layer make up for what the earlier ones lost, in twice the time. On by default for most types."""

    @property
    def format(self) -> str:
        return format_of_type(self.type).name

    @property
    def scheme(self) -> QuantScheme | None:
        """The scheme of its type. It is None for a float type, and where each tensor gets a type of its own."""
        return scheme_of(self.type)

    @property
    def is_float(self) -> bool:
        """Whether its type is the one that stands for "not quantised"."""
        return self.type is not None and self.scheme is None

    @property
    def is_coarse(self) -> bool:
        """Whether weights may get under 8 bits."""
        return self.scheme.bits < 8 if self.scheme else not self.is_float

    @property
    def refits(self) -> bool:
        by_default = not self.quick and (self.scheme is None or self.scheme.refits)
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


STEPS: dict[str, type[StepSpec]] = {
    step.name: step
    for step in (
        ChannelsSpec,
        HeadsSpec,
        BlocksSpec,
        VocabularySpec,
        ExpertsSpec,
        TokensSpec,
        UnstructuredSpec,
        DistilSpec,
        QuantiseSpec,
    )
}
