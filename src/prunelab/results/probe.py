"""What `probe` returns, from one answer up to the gate."""

from statistics import fmean
from typing import Any, Literal

from prunelab.labels import UNKNOWN_LANGUAGE, in_language, set_name
from prunelab.results.base import ClusteredDifference, EmptyRate, Rate, Result, Verdict, optional
from prunelab.results.chat import PairedShare, ThinkingFigures, ToolCall, ToolCallFigures, call_outcome
from prunelab.results.prune import BlockError, StepResult

ANSWER_FORMATS = ("open", "prompted", "choice")


class FreeReply(Result):
    text: str
    ended: bool  # whether it ended by itself, within the budget of tokens
    loops: bool
    right: bool | None = optional()  # if the prompt has a known answer
    calls: list[ToolCall] | None = optional()  # if it offers tools
    # With thinking: the tokens of the reasoning, and what follows it. A reply that marks none is all reasoning.
    reasoning_tokens: int | None = optional()
    answer: str | None = optional()


class ForcedReply(Result):
    """The pruned model's predictions when it is teacher-forced on the original model's reply."""

    kl: list[float]  # at each token
    same_top: int
    variance: float  # of the sum of `kl`, from storing a sample of each distribution's tail
    unseen: float  # the original's probability that a server's lists left out, summed over the tokens

    @property
    def mean_kl(self) -> float:
        return fmean(self.kl)


class ReplyRecord(Result):
    dense: FreeReply
    pruned: FreeReply
    departs: int | None  # after this many equal tokens; None if the replies are the same
    along: ForcedReply | None

    @property
    def outcome(self) -> str:
        if self.dense.calls is not None:
            return call_outcome(self.dense.calls, self.pruned.calls or [], is_same_text=self.departs is None)
        if self.departs is None:
            return "same"
        if self.dense.right and not self.pruned.right:
            return "now wrong"
        return "loops" if self.pruned.loops else "departs"

    @property
    def mean_kl(self) -> float | None:
        return self.along.mean_kl if self.along else None


class Divergence(Result):
    """None stands for what could not be measured, and in `first_divergence` for replies that are all the same."""

    prompts: int
    tokens: int | None  # in the original's replies that were read
    kl: float | None
    kl_p99: float | None
    kl_error: float | None  # three standard errors of `kl`, from how the original's distributions are stored
    kl_at_least: float | None  # in place of `kl`, where a server lists too few tokens
    unseen: float | None
    same_top: float | None
    same_reply: float
    first_divergence: float | None  # the median of `departs`
    looping: float
    unended: float
    dense_looping: float
    dense_unended: float
    intervals: dict[str, tuple[float, float]]  # 95%, over prompts


class OpenAnswer(Result):
    text: str
    right: bool
    exact: bool
    f1: float
    cut: bool
    says_distractor: bool
    # In reasoning: what was taken from the text, and whether it is the gold number in another form, as 18.00 is 18.
    answer: str | None = optional()
    written_otherwise: bool | None = optional()  # Only release 0.2 stored this, for 18.00 that it took as not 18.
    reasoning_tokens: int | None = optional()  # with thinking, as is the next
    loops: bool | None = optional()

    @property
    def ended(self) -> bool:
        return not self.cut


class PromptedAnswer(Result):
    text: str
    right: bool
    prompt: str


class MultipleChoiceAnswer(Result):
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


class AnswerRecord(Result):
    """One model on one question. None stands for what its backend cannot measure."""

    id: str
    prompt: str
    open: OpenAnswer
    prompted: PromptedAnswer
    choice: MultipleChoiceAnswer | None
    gold: GoldRanks | None
    recovery: Recovery | None = optional()
    blind: MultipleChoiceAnswer | None = optional()  # its choice with the passage withheld, if the question has one

    def is_right(self, form: str) -> bool | None:
        answer = getattr(self, form)
        return answer and answer.right


class AnswerTallies(Result):
    """The records of one model. `tallies` has each language's count and its accuracy in each format."""

    role: Literal["dense", "pruned"]
    label: str
    tallies: dict[str, dict[str, int | float]]


class PruningSettings(Result):
    measured_sparsity: float | None
    blocks: list[BlockError] = []
    steps: list[StepResult] = []
    mismatches: list[str] = []  # how a served model's chat template or tokenizer differs from the original's


class PrunedTallies(PruningSettings, AnswerTallies):
    method: str
    sparsity: float | None
    notes: list[str] = []


class OriginalAnswersCell(AnswerTallies):
    detail: dict[str, list[AnswerRecord]]


class OriginalRepliesCell(Result):
    """The count of the original model's replies, which are themselves in files of their own."""

    prompts: int


class PrunedAnswersCell(PrunedTallies):
    detail: dict[str, list[AnswerRecord]]
    per_example: list[ReplyRecord] = []  # for the prompts without answers


class ProbeSubject(Result):
    """Which pruned model was asked, in which language and suite."""

    language: str
    label: str
    method: str
    sparsity: float | None
    suite: str = "answers"

    @property
    def data_name(self) -> str:
        return set_name(self.language, self.suite)

    @property
    def data_label(self) -> str:
        return "questions" if self.data_name == UNKNOWN_LANGUAGE else self.data_name

    @property
    def title(self) -> str:
        return in_language(self.data_name, self.label)


class PromptRow(ReplyRecord, ProbeSubject):
    """A line of items.jsonl, for a prompt."""

    id: str
    source: str
    messages: list[dict[str, Any]]
    answers: list[str] | None = optional()
    tools: list[str] | None = optional()  # the names of those that were offered

    @property
    def prompt(self) -> str:
        return self.messages[-1]["content"]


class ItemRow(ProbeSubject):
    """A line of items.jsonl, for a question."""

    id: str
    source: str = ""
    passage: str
    question: str
    answers: list[str]
    options: list[str]
    gold: int
    shortcut: float
    cluster: str
    outcome: str
    fate: str | None
    dense: AnswerRecord
    pruned: AnswerRecord


class Accuracies(Result):
    open: float
    prompted: float
    choice: float | None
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
    oracle_drop: ClusteredDifference | None


class QuestionFacts(Result):
    too_long: int
    unanswerable: int
    token_budget: int
    tokens_per_character: float


class Flips(Result):
    right_to_wrong: int
    wrong_to_right: int


class NoPassageAccuracy(Result):
    """Multiple-choice accuracy with the passage withheld. It is None if there are no passages, or no scores."""

    dense: float | None = None
    pruned: float | None = None

    @property
    def guessing(self) -> str:
        """How the pruned model's baseline for multiple choice was found."""
        return "at random" if self.pruned is None else "without the passage"


class SourceFigures(Result):
    """The figures of the questions from one file."""

    items: int
    dense: dict[str, float | None]
    pruned: dict[str, float | None]
    drops: dict[str, ClusteredDifference]
    flips: dict[str, Flips]


class Diagnosis(ProbeSubject):
    """None stands for what needs scores or ranks that the pruned model's backend does not give."""

    items: int
    chance: float = 0.25  # of choosing the right option at random
    blind: NoPassageAccuracy = NoPassageAccuracy()
    # Multiple-choice accuracy less that of guessing, which is choosing without the passage, or at random if there is
    # none. For the "dense" and the "pruned" model, and for the pruned one on the answers that are "unsaid".
    above_guessing: dict[str, ClusteredDifference] = {}
    dense: Accuracies
    pruned: Accuracies
    flips: dict[str, Flips] = {}
    by_source: dict[str, SourceFigures] = {}
    paired: int
    kept: int | None
    choice_only: int | None
    open_only: int | None
    lost: int | None
    dissociation: float | None
    guessing_dissociation: float | None
    rates: dict[str, Rate | EmptyRate]
    drops: dict[str, ClusteredDifference]
    delta_pr: ClusteredDifference | None
    support_gradient: bool | None
    demoted: int | None
    erased: int | None
    ranks: dict[str, Ranks]
    first_token_uninformative: bool
    shortcut: float
    recovery: RecoveryRates | None
    not_measured: list[str] = []
    finding: str = ""
    verdict: str = ""


class ProbedModel(PruningSettings, QuestionFacts, Diagnosis):
    """A pruned model's result on questions."""

    thinking: ThinkingFigures | None = optional()


class DivergedModel(PruningSettings, ProbeSubject):
    """A pruned model's result on prompts without answers."""

    items: int
    left_out: int = 0  # prompts that are too long, or that the chat template refuses
    token_budget: int
    divergence: Divergence
    by_source: dict[str, Divergence]
    not_measured: list[str]
    verdict: str
    right: PairedShare | None = optional()  # of the prompts that have a known answer
    right_by_source: dict[str, PairedShare] | None = optional()
    tool_calls: ToolCallFigures | None = optional()
    thinking: ThinkingFigures | None = optional()


class Gate(Result):
    verdict: Verdict | None = None  # None only in stored results that predate it
    passed: bool
    failures: list[str]
    more_needed: int | None = None  # questions or prompts, where more of them would settle every failure


class ProbeResult(Result):
    results: list[ProbedModel | DivergedModel]
    gate: Gate | None
    parameters: int | None = None  # of the original model
    warnings: list[str] = []
    notes: list[str] = []

    @property
    def on_questions(self) -> list[ProbedModel]:
        return [model for model in self.results if isinstance(model, ProbedModel)]

    @property
    def on_prompts(self) -> list[DivergedModel]:
        return [model for model in self.results if isinstance(model, DivergedModel)]
