"""What `prune` and each of its steps return, and the examples that the smaller model gets wrong."""

from typing import Any, Literal

from prunelab.results.base import Difference, Rate, Result, Verdict, optional

# The keys of `ModelFigures` that score a model against labels, each with its name.
MEASURES = {
    "accuracy": "accuracy",
    "f1": "F1",
    "spearman": "Spearman's ρ",
    "chrf": "chrF",
    "word_error_rate": "word error rate",
    "character_error_rate": "character error rate",
}
ERROR_RATES = ("word_error_rate", "character_error_rate")  # For these, lower is better.
AGREEMENTS = {  # by `agreement_of`
    "same class": "same answer as the original",
    "same labels": "same labels as the original",
    "same next token": "same next token as the original",
    "cosine": "cosine to the original",
    "correlation": "correlation with the original",
    "chrF": "chrF against the original",
}


class ModelFigures(Result):
    """One model's size, speed and quality."""

    accuracy: float | None = optional()
    rate: Rate | None = optional()
    perplexity: float | None = optional()
    bits_per_byte: float | None = optional()
    f1: float | None = optional()
    spearman: float | None = optional()
    chrf: float | None = optional()
    word_error_rate: float | None = optional()
    character_error_rate: float | None = optional()
    agreement: float | None = optional()  # with the original model: as `agreement_of` says
    agreement_of: str | None = optional()
    kl: float | None = optional()
    looping: float | None = optional()  # the share of its replies that end in a loop
    parameters: int
    bytes: int
    flops: int | None = optional()
    latency_ms: float | None
    latency_of: str
    latency_is_noisy: bool | None = optional()
    sparse_kernel_latency_ms: float | None = optional()
    widths: list[int] | None = optional()
    heads: list[int] | None = optional()


class GeneralText(Result):
    """A language model beside the original on the built-in sample of general text."""

    kl: float
    same_top: float


class PackedCorrect(Result):
    correct: str  # packed: whether each held-out example was right


class Measurement(ModelFigures):
    per_example: PackedCorrect | None = optional()


class BlockError(Result):
    sparsity: float
    error: float


class StepResult(Result):
    step: str
    settings: dict[str, Any]
    summary: str
    # Only some steps report what follows.
    repair: str | None = optional()
    pattern: str | None = optional()
    zeros: int | None = optional()
    block_weights: int | None = optional()
    blocks: list[BlockError] | None = optional()
    left_dense: list[str] | None = optional()
    removed: list[str] | None = optional()
    token_growth: float | None = optional()
    development_loss: list[float] | None = optional()  # of distillation: at the start, and after each epoch
    sparsity: float | None = optional()
    types: dict[str, str] | None = optional()  # of each tensor that was quantised
    notes: list[str] = []


class WholePart(Result):
    """A part of the model that no step changed."""

    name: str
    parameters: int
    share: float


class MethodTrial(Result):
    trial: str
    proxy_accuracy: float
    widths: list[int]


class TrialDetail(Result):
    probabilities: list[float]  # of each proxy image's true class
    kept: list[list[int]] | None = optional()


class TrialCell(MethodTrial):
    role: Literal["trial"] = "trial"
    sparsity: float
    detail: TrialDetail


class AutoChoice(Result):
    chose: str
    reason: str
    trials: list[MethodTrial]


class OwnAnswers(Result):
    role: Literal["answers"] = "answers"
    detail: list[str]
    ended: list[bool] | None = optional()  # of free replies


class RuntimeCheck(Result):
    """An export in its runtime, beside the model in memory."""

    runtime: str | None  # None if that is not installed, so that nothing was checked
    kl: float | None = optional()
    relative_error: float | None = optional()
    same_tokens: bool | None = optional()
    notes: list[str] = []


class Speed(Result):
    of: str  # what `dense` and `pruned` count in a second
    dense: float
    pruned: float
    speedup: float
    low: float
    high: float


class ExportResult(Result):
    file: str | None = optional()  # the name of the file to open, unless the format is a folder
    bytes: int
    stock: bool
    loading: str
    format: str | None = optional()
    checked: bool | None = optional()
    check: RuntimeCheck | None = optional()
    speeds: list[Speed] | None = optional()


class TypeResult(Result):
    """One of several types that a run has made."""

    type: str
    bytes: int
    general: GeneralText | None = optional()
    perplexity: float | None = optional()
    step: StepResult
    export: ExportResult | None = optional()


class PruneResult(Result):
    structure: str
    method: str
    sparsity: float
    dense: ModelFigures
    pruned: ModelFigures
    drop: Difference | None = optional()
    test_size: int | None = optional()
    measure: str | None = optional()  # The result is judged by this, which is agreement if the labels cannot tell.
    verdict: Verdict | None = optional()  # Only --max-drop has a verdict.
    met: bool | None = optional()
    reason: str | None = optional()
    untested_classes: list[str] | None = optional()
    general: GeneralText | None = optional()
    token_growth: float | None = optional()
    blocks: list[BlockError] | None = optional()  # These are from the last step that reports them.
    auto: AutoChoice | None = None
    steps: list[StepResult] = []
    left_whole: list[WholePart] = []
    out: str | None = optional()
    export: ExportResult | None = optional()
    by_type: list[TypeResult] | None = optional()  # if there are several; all else is of the first
    warnings: list[str] = []
    notes: list[str] = []


class PruneCell(PruneResult):
    detail: PackedCorrect | None = optional()


class ClassDrop(Result):
    name: str
    count: int
    dense: float
    pruned: float


class HarmedExample(Result):
    """A held-out example that suffered."""

    example: str
    gold: str | None = None
    dense: str
    pruned: str
    thumbnail: str | None = optional()  # a JPEG, in base 64


class Harm(Result):
    """What a smaller model broke, the worst first."""

    noun: str  # for the examples
    classes: list[ClassDrop] = []
    examples: list[HarmedExample]
    total: int | None  # This many suffered, of which `examples` may be only the worst. None if that is not known.
