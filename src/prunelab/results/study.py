"""What `study` returns, and the cells that it is made from."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal

from pydantic import model_validator

from prunelab.results.base import Difference, Result, optional
from prunelab.results.prune import PackedCorrect

NOT_TESTED = "not tested"
UNTESTED_FIGURE = re.compile(r"needs |measured for|per-block|no sparsity has|\d+ units are too few")


class MaskDetail(PackedCorrect):
    kept: str  # packed: whether each unit was kept


class SelectionScore(Result):
    """A selection of units on the held-out examples."""

    accuracy: float
    selection_hash: str
    widths: list[int]


class MeasuredSelection(SelectionScore):
    detail: MaskDetail


class ScorerSummary(SelectionScore):
    role: Literal["plateau", "baseline"]
    method: str
    sparsity: float
    seed: int


class FeatureSummary(SelectionScore):
    role: Literal["feature"] = "feature"
    feature: str
    kappa: int | None
    sparsity: float
    seed: int
    optimizer: str
    measured_kappa: int
    weights: list[float]
    curve: list[float] | None = optional()
    distinct_candidates: int | None = optional()
    images_scored: int | None = optional()
    proxy_accuracy: float


class ScorerCell(ScorerSummary):
    detail: MaskDetail


class FeatureCell(FeatureSummary):
    detail: MaskDetail


class OriginalCell(Result):
    role: Literal["dense"] = "dense"
    accuracy: float
    detail: PackedCorrect


StudyCell = OriginalCell | ScorerCell | FeatureCell


def curve_name(cell: StudyCell) -> str:
    """Return the curve that a cell lies on: dense, plateau, a scorer or a feature class."""
    if isinstance(cell, FeatureCell):
        return cell.feature
    return cell.method if isinstance(cell, ScorerCell) and cell.role == "baseline" else cell.role


class GridCell(Result):
    role: Literal["grid"] = "grid"
    grid: list[float]


class Eigenvectors(Result):
    vectors: list[list[float]]


class SpectrumCell(Result):
    role: Literal["spectrum"] = "spectrum"
    eigenvalues: list[float]
    detail: Eigenvectors


class TaylorTerms(Result):
    role: Literal["terms"] = "terms"
    loss_change: float
    first_order: float
    second_order: float
    higher_orders: float
    low_rank_second_order: float


class MaskTerms(TaylorTerms):
    feature: str
    sparsity: float


class Mechanism(Result):
    eigenvalues: list[float]
    images: int
    masks: list[MaskTerms]


class ClassRow(Result):
    feature: str
    kappa: int | None
    sparsity: float
    accuracy: float
    escape: Difference
    finding: str
    over_noise: Difference | None
    over_controls: dict[str, Difference]
    proxy_accuracy: float
    proxy_gap: float
    seed_agreement: float | None
    too_few_units: bool = False  # in most layers, for the shape that gives the class its κ


class SparsityRow(Result):
    sparsity: float
    plateau: float
    interval: list[float]
    flags: list[str]
    informative: bool
    predicted_kappa: int
    measured_kappa: int | None
    ruled_out: list[int]
    seed_agreement: float | None


class Claim(Result):
    number: int
    claim: str
    outcome: str
    figure: str
    tested: bool = True  # False if the run lacks what the claim is about; its outcome is then inconclusive

    @model_validator(mode="before")
    @classmethod
    def _as_earlier_releases_stored_it(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {"tested": not UNTESTED_FIGURE.match(str(fields.get("figure")))} | fields

    @property
    def verdict(self) -> str:
        return self.outcome if self.tested else NOT_TESTED


def claims_sentence(claims: Sequence[Claim]) -> str:
    counts = Counter(claim.verdict for claim in claims)
    kinds = [kind for kind in ("supported", "contradicted", "inconclusive", NOT_TESTED) if counts[kind]]
    return f"Of the paper's {len(claims)} claims: {', '.join(f'{counts[kind]} {kind}' for kind in kinds)}."


class StudyVerdict(Result):
    summary: list[str]
    sparsities: list[SparsityRow]
    classes: list[ClassRow]
    claims: list[Claim]

    @property
    def informative_sparsities(self) -> list[float]:
        return [row.sparsity for row in self.sparsities if row.informative]

    @property
    def by_feature(self) -> dict[str, list[ClassRow]]:
        names = dict.fromkeys(row.feature for row in self.classes)
        return {name: [row for row in self.classes if row.feature == name] for name in names}


class StudyResult(Result):
    dense_accuracy: float
    chance: float
    test_size: int
    proxy_size: int
    parameters: int
    structure: str = "channels"
    per_example: int = 1  # predictions: 1 of an image, and several of a window of text
    widths: list[int]
    sparsities: list[float]
    cells: list[FeatureSummary]
    plateau: list[ScorerSummary]
    baselines: list[ScorerSummary]
    controls: list[FeatureSummary]
    mechanism: Mechanism | None
    verdict: StudyVerdict
    warnings: list[str] = []
    notes: list[str] = []

    @property
    def baseline_accuracies(self) -> dict[str, list[float]]:
        """Each plain scorer's accuracy at each sparsity, as a mean over the seeds."""
        return {
            name: [
                fmean(cell.accuracy for cell in self.baselines if (cell.method, cell.sparsity) == (name, sparsity))
                for sparsity in self.sparsities
            ]
            for name in dict.fromkeys(cell.method for cell in self.baselines)
        }
