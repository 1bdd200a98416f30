"""What `summary` and `compare` return: runs side by side, small enough to keep with a paper."""

from prunelab.labels import in_language
from prunelab.results.base import ClusteredDifference, Difference, EmptyRate, Rate, Result
from prunelab.results.probe import NoPassageAccuracy
from prunelab.results.prune import PruneResult
from prunelab.results.study import Claim, Mechanism, StudyVerdict


class StudySummary(Result):
    model: str
    structure: str
    signal: str
    widths: list[int]
    dense_accuracy: float
    chance: float
    test_size: int
    seeds: int
    sparsities: list[float]
    baselines: dict[str, list[float]]  # each scorer's accuracy at each sparsity
    mechanism: Mechanism | None
    verdict: StudyVerdict

    @property
    def title(self) -> str:
        # What follows the dot in a timm name tells only how it was trained.
        return f"{self.structure} of {self.model.partition('.')[0] if '_' in self.model else self.model}"


class ProbeSummary(Result):
    """One pruned model in one language."""

    model: str
    parameters: int | None
    language: str
    label: str
    method: str
    items: int
    dense: dict[str, float]  # accuracy by format, and by each way of recovering
    pruned: dict[str, float]
    drops: dict[str, ClusteredDifference]
    delta_pr: ClusteredDifference | None
    dissociation: Rate | EmptyRate
    guessing_dissociation: float | None  # with the passage withheld if `blind` was measured, and else at random
    blind: NoPassageAccuracy = NoPassageAccuracy()
    first_ranks: dict[str, float | None]  # medians, of choice-only answers and of those that the original missed
    recovered: Rate | EmptyRate  # of the choice-only answers, by the oracle
    finding: str

    @property
    def title(self) -> str:
        return f"{self.model}, {in_language(self.language, self.label)}"


class PruneSummary(PruneResult):
    model: str


class Summary(Result):
    studies: list[StudySummary] = []
    probes: list[ProbeSummary] = []
    prunes: list[PruneSummary] = []
    claims: list[Claim] = []  # of the benchmark illusion; each study has its own
    notes: list[str] = []


class ComparedFigure(Result):
    what: str
    a: int | float
    b: int | float
    paired: Difference | ClusteredDifference | None


class Comparison(Result):
    a: str
    b: str
    kind: str
    differences: list[ComparedFigure]
    settings: dict[str, tuple[str, str]] = {}  # those that differ, as they are typed
    warnings: list[str]
