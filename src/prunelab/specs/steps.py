"""A spec for each step, with just the settings that it reads, and the table of steps."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from prunelab.errors import SpecError
from prunelab.specs import values
from prunelab.specs.choices import CHANNEL_METHODS, METHODS, OWN_ANSWERS, UNITS, WEIGHT_METHODS
from prunelab.specs.needs import Needs, only_for, only_if
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.step_bases import KeepSpec, PruningSpec, StepSpec
from prunelab.specs.values import Count, Limit, Listed, Name, Share, Sparsity, SpecTable, n_and_m, one_of

POLISH_STEPS = 6
Repair = Annotated[str, one_of("repair", "none", "mean", "least-squares")]
Widths = Annotated[str, one_of("widths", "uniform", "uneven")]

AUTO_SEARCH = Needs("method auto on an image model", step=lambda step: step.method == "auto")
UNEVEN = Needs("uneven widths", step=lambda step: step.widths != "uniform")
NO_KEEP = Needs("a sparsity in place of keep", step=lambda step: not getattr(step, "keep", None))
WEIGHTS = only_for("weights")
WEIGHTS_OR_QUANTISED = only_if(lambda job: "weights" in job.structures or job.recipes[0].quantising)
HESSIAN = Needs("method sparsegpt or auto", step=lambda step: step.method in ("sparsegpt", "auto"))
SPARSEGPT = Needs("method sparsegpt, or auto without its refit", step=lambda step: step.solver == "sparsegpt")
AUTO_REFIT = Needs("method auto on a language model", step=lambda step: step.method == "auto")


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
    skip: Annotated[list[Name], Listed, WEIGHTS_OR_QUANTISED] = Field([])
    """Leave layers that match these patterns dense, and unquantised."""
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
