"""What `probe` returns, from one answer up to the gate."""

from typing import Literal

from prunelab.results.base import ClusteredDifference, EmptyRate, Rate, Result, optional
from prunelab.results.prune import BlockError, StepResult

FORMATS = ("open", "prompted", "choice")


class OpenAnswer(Result):
    text: str
    right: bool
    exact: bool
    f1: float
    cut: bool
    says_distractor: bool


class PromptedAnswer(Result):
    text: str
    right: bool
    prompt: str


class Choice(Result):
    scores: list[float]
    sums: list[float]
    right: bool


class GoldRanks(Result):
    first_token: str
    first_rank: int
    first_probability: float
    parting_rank: int
    worst_rank: int
    log_probability: float


class Recovery(Result):
    beams: list[str]
    samples: list[str]
    example: str | None
    right: dict[str, bool | None]  # by way of recovering


class Record(Result):
    """One model on one question."""

    id: str
    prompt: str
    open: OpenAnswer
    prompted: PromptedAnswer
    choice: Choice
    gold: GoldRanks
    recovery: Recovery | None = optional()

    def is_right(self, form: str) -> bool:
        return {"open": self.open.right, "prompted": self.prompted.right, "choice": self.choice.right}[form]


class Answered(Result):
    """The records of one model. `tallies` has each language's count and its accuracy in each format."""

    role: Literal["dense", "pruned"]
    label: str
    tallies: dict[str, dict[str, int | float]]


class PrunedAnswered(Answered):
    method: str
    sparsity: float | None
    measured_sparsity: float | None
    blocks: list[BlockError] = []
    steps: list[StepResult] = []
    notes: list[str] = []


class DenseAnswersCell(Answered):
    detail: dict[str, list[Record]]


class PrunedAnswersCell(PrunedAnswered):
    detail: dict[str, list[Record]]


class Subject(Result):
    """Which pruned model was asked, and in which language."""

    language: str
    label: str
    method: str
    sparsity: float | None


class ItemRow(Subject):
    """A line of items.jsonl."""

    id: str
    passage: str
    question: str
    answers: list[str]
    options: list[str]
    gold: int
    shortcut: float
    cluster: str
    outcome: str
    fate: str | None
    dense: Record
    pruned: Record


class Accuracies(Result):
    open: float
    prompted: float
    choice: float
    exact: float
    cut: float
    says_distractor: float
    f1: float
    rates: dict[str, Rate]


class RankMedians(Result):
    first_rank: int | float | None
    first_probability: float | None
    parting_rank: int | float | None
    worst_rank: int | float | None
    log_probability: float | None
    histogram: dict[str, int]


class Ranks(Result):
    total: int
    dense: RankMedians
    pruned: RankMedians


class RecoveryRates(Result):
    dense: dict[str, Rate | EmptyRate]
    pruned: dict[str, Rate | EmptyRate]
    choice_only: dict[str, Rate | EmptyRate]
    oracle_drop: ClusteredDifference


class QuestionFacts(Result):
    too_long: int
    unanswerable: int
    token_budget: int
    tokens_per_character: float


class Diagnosis(Subject):
    items: int
    dense: Accuracies
    pruned: Accuracies
    paired: int
    kept: int
    choice_only: int
    open_only: int
    lost: int
    dissociation: float | None
    guessing_dissociation: float | None
    rates: dict[str, Rate | EmptyRate]
    drops: dict[str, ClusteredDifference]
    delta_pr: ClusteredDifference
    support_gradient: bool
    demoted: int
    erased: int
    ranks: dict[str, Ranks]
    first_token_uninformative: bool
    shortcut: float
    recovery: RecoveryRates | None
    finding: str = ""
    verdict: str = ""


class ProbedModel(QuestionFacts, Diagnosis):
    measured_sparsity: float | None
    blocks: list[BlockError]
    steps: list[StepResult] = []


class Gate(Result):
    passed: bool
    failures: list[str]
    lost: int
    paired: int


class ProbeResult(Result):
    results: list[ProbedModel]
    gate: Gate | None
    notes: list[str] = []
