"""What `shrink` returns, and the candidates on its frontier."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import model_validator

from prunelab.results.base import Difference, Result, Verdict, optional
from prunelab.results.prune import ClassDrop, ExportResult, GeneralText, HarmedExample, ModelFigures, Speed


class Costs(Result):
    bytes: int
    flops: int
    speedup: float | None = None  # None if it was not timed


class QuickTrial(Costs):
    """A quick estimate of a model, by the distance of its outputs from the original's."""

    role: Literal["trial"] = "trial"
    detail: list[float]  # for each example, its distance


class BlockShares(Result):
    """The shares of an original block that are left. Each is None where the block has no such part."""

    channels: float | None
    attention: float | None
    tokens: float | None
    bits: float  # of a weight, as a mean


class Candidate(Costs):
    role: Literal["point"] = "point"
    bytes_share: float
    flops_share: float
    measure: str
    quality: float  # on the development examples, as is `drop`
    drop: Difference
    most_drop: float  # The interval on the held-out examples is likely to end below this.
    collapsed: list[str] = []  # It has lost these classes.
    distance: float | None = optional()  # of its outputs from the original's
    is_draft: bool  # A quick estimate is measured after a quick refit, and its `steps` refit it in full.
    steps: list[dict[str, Any]]
    blocks: list[BlockShares | None]  # None for one that is gone


class ShrinkResult(Result):
    verdict: Verdict
    met: bool
    budget: str
    reason: str | None  # It says why the budget is not met.
    format: str
    measure: str
    examples: str  # what the data holds
    dense: ModelFigures
    pruned: ModelFigures
    dense_quality: float
    quality: float
    drop: Difference
    general: GeneralText | None = optional()
    untested_classes: list[str] = []
    test_size: int
    proxy_size: int
    speedup: float | None
    speeds: list[Speed]
    steps: list[dict[str, Any]]
    summaries: list[str]  # of the choice, and of each step
    frontier: list[Candidate]  # the largest first
    chosen: int  # its number there, from 1
    classes: list[ClassDrop]
    harmed: list[HarmedExample]
    warnings: list[str]
    out: str | None = optional()
    export: ExportResult | None = optional()
    notes: list[str] = []

    @property
    def chosen_candidate(self) -> Candidate:
        return self.frontier[self.chosen - 1]

    @property
    def candidate_labels(self) -> list[str]:
        return [f"{n} chosen" if n == self.chosen else str(n) for n in range(1, len(self.frontier) + 1)]

    @model_validator(mode="before")
    @classmethod
    def _with_verdict(cls, fields: Any) -> Any:
        """Add the verdict to a result of release 0.2, which says only whether the budget was met."""
        if isinstance(fields, dict) and "met" in fields and "verdict" not in fields:
            return fields | {"verdict": "met" if fields["met"] else "missed"}
        return fields


def largest_first(candidates: Iterable[Candidate], *, by_bytes: bool) -> list[Candidate]:
    """Sort candidates by falling size, or else by falling FLOPs."""
    return sorted(candidates, key=lambda row: (-row.bytes, -row.flops) if by_bytes else (-row.flops, -row.bytes))
