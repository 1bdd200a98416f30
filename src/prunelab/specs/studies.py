"""The settings of a study, and what each selection problem takes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prunelab.errors import SpecError
from prunelab.specs import values
from prunelab.specs.choices import CHANNEL_SCORERS, PAPER_GRID
from prunelab.specs.needs import Needs
from prunelab.specs.steps import Repair, SearchSettings
from prunelab.specs.values import Count, Distinct, Limit, Listed, Share, Window, one_of


@dataclass(frozen=True)
class SelectionProblem:
    data: tuple[str, ...]  # what its models read
    scorers: tuple[str, ...]
    usual: str  # the scorer that papers usually compare with


SELECTION_PROBLEMS = {
    "channels": SelectionProblem(("images",), tuple(CHANNEL_SCORERS), "taylor"),
    "heads": SelectionProblem(("images", "text"), ("random", "magnitude", "taylor"), "taylor"),
    "tokens": SelectionProblem(("images",), ("random", "magnitude", "attention"), "attention"),
    "cache": SelectionProblem(("text",), ("random", "magnitude", "attention", "recent"), "attention"),
    "experts": SelectionProblem(("text",), ("random", "magnitude", "frequency", "reap"), "reap"),
}
SCORERS = list(dict.fromkeys(name for problem in SELECTION_PROBLEMS.values() for name in problem.scorers))
WINDOW_TOKENS, PROMPT_TOKENS = 64, 256  # by default
AFTER_PROMPT = 16  # tokens that are scored against what is left of its cache
MIN_WINDOWS = 2  # in each split, since an interval needs two
DEFAULT_FEATURES = ["V1a", "RandomSpline", "V1b", "A5", "Noise"]
FeatureName = Annotated[str, BeforeValidator(values.parse_feature)]
Baseline = Annotated[str, one_of("baseline", *SCORERS)]
Control = Annotated[str, one_of("control", "random-search", "equal-weights")]


def units_of(structure: str) -> str:
    return "positions" if structure == "cache" else structure


class FusionSettings(SearchSettings):
    """All that decides how a study fits one feature class."""

    least_width: Annotated[Share, Needs("--weights per-block", spec=lambda spec: spec.weights == "per-block")] = 0.05
    """Share of its channels that every block keeps when widths are uneven."""
    signal: Annotated[str, one_of("signal", *(name for name in SCORERS if name != "random"))] = "magnitude"
    """What ranks the units: magnitude, or another of the structure's baselines."""
    weights: Annotated[str, one_of("weights", "shared", "per-block")] = "shared"
    """The features' weights: shared by all blocks, or per-block, so that blocks may keep different shares."""
    racing: bool = False
    """Drop a candidate as soon as it clearly trails. That is faster, and can hide an escape of a few points."""


class StudySettings(FusionSettings):
    structure: Annotated[str, one_of("structure", *SELECTION_PROBLEMS)] = "channels"
    """What is selected: channels, heads, tokens (of a ViT), cache (positions in the KV cache) or experts."""
    features: Annotated[list[FeatureName], Listed, Distinct] = Field(DEFAULT_FEATURES, min_length=1)
    """Shapes that a search adds to the ranking, to beat the plateau; or your own, as module:function."""
    sparsity: Annotated[list[float] | Literal["auto"], BeforeValidator(values.parse_grid)] = Field(list(PAPER_GRID))
    """Shares of the units to remove, or auto to find where the plateau falls."""
    seeds: Count = 3
    """Searches for each class and sparsity."""
    repair: Repair = "none"
    """For channels: none, mean or least-squares."""
    calibration_size: Count = 256
    """Images, or windows of text, for scorers and repair."""
    baselines: Annotated[list[Baseline], Listed, Distinct] = Field(list(CHANNEL_SCORERS))
    """Plain scorers to run beside the classes; for other structures, all of their own."""
    controls: Annotated[list[Control], Listed, Distinct] = Field([])
    """Also fit each class by random-search, equal-weights or both."""
    mechanism: bool = False
    """For channels: measure the Taylor terms of each mask and the Hessian's leading eigenvalues."""
    margin: Limit = 0.01
    """The smallest difference in accuracy that matters."""
    level: float = Field(0.05, gt=0, lt=0.5)
    """Error rate of the tests."""
    batch_size: Count | None = None
    """Images or windows a forward pass."""
    window: Window = None
    """Tokens a window of text: by default 64, or for the cache a prompt of 256."""

    @model_validator(mode="before")
    @classmethod
    def _with_default_baselines(cls, given: Any) -> Any:
        problem = SELECTION_PROBLEMS.get(str(given.get("structure")).strip().casefold())
        return {"baselines": list(problem.scorers)} | given if problem else given

    @model_validator(mode="after")
    def _suits_the_structure(self) -> Self:
        scorers = SELECTION_PROBLEMS[self.structure].scorers
        for key, names in (("signal", [self.signal]), ("baselines", self.baselines)):
            if wrong := [name for name in names if name not in scorers]:
                raise SpecError({key: f"{wrong[0]} does not rank {self.structure}. Choose from: {', '.join(scorers)}."})
        given = self.model_dump(include={"repair", "mechanism"}, exclude_defaults=True)
        if given and self.structure != "channels":
            raise SpecError(dict.fromkeys(given, f"it is for channels, not {self.structure}. Drop it."))
        return self

    @property
    def window_tokens(self) -> int:
        return self.window or (PROMPT_TOKENS if self.structure == "cache" else WINDOW_TOKENS)

    @property
    def scored_tokens(self) -> int:
        """How many tokens of each window are scored."""
        return AFTER_PROMPT if self.structure == "cache" else self.window_tokens

    @property
    def tokens_read(self) -> int:
        return self.window_tokens + (AFTER_PROMPT if self.structure == "cache" else 0)
