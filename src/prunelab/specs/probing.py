"""The parts of a probe's spec: how it asks, how it treats a server, and what fails it."""

from string import Formatter
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from prunelab.specs.choices import is_served, is_url
from prunelab.specs.needs import Harmless, Needs
from prunelab.specs.values import Count, Limit, Name, Share, SpecTable, distinct, names_in, one_of

KEY_VARIABLE = "PRUNELAB_API_KEY"  # No other key is sent, since any URL may be given.
SUITES = ("answers", "reasoning", "context")  # those whose questions have gold answers

WITH_ANSWERS = Needs("questions with answers", job=lambda job: any(suite in job.suites for suite in SUITES))
SHORT_ANSWERS = Needs("questions with short answers", job=lambda job: "answers" in job.suites)
RECOVERY = Needs("--recovery", spec=lambda spec: spec.recovery)
SERVED = Needs("a GGUF file or a URL", spec=lambda spec: any(map(is_served, [spec.model, *spec.pruned_models])))
THINKING = Needs("--thinking", spec=lambda spec: spec.thinking)


class Prompts(SpecTable):
    """How a question is put. The passage comes first, so that the questions on it share its tokens."""

    instruction: str = "Read the passage and answer the question with a few words from it."
    """What comes before the passage."""
    closed_book_instruction: str = "Answer the question in a few words."
    """What comes before a question that has no passage."""
    passage: str = "Passage: {passage}"
    """How the passage is shown."""
    question: str = "Question: {question}"
    """How the question is shown."""
    candidates: str = "Candidates: {candidates}"
    """How the prompted format lists the options."""
    reply: str = 'The answer is "'
    """How the model's reply is begun. It ends at a quote or a line end."""
    yes_or_no: str = "Answer yes or no."
    """What follows a question whose options are yes and no."""
    reasoning: str = "Solve the problem step by step, and end with the answer."
    """What comes before a question that the model may reason about."""

    @model_validator(mode="after")
    def _has_its_slot(self) -> Self:
        for name in ("passage", "question", "candidates"):
            if {slot for _, slot, _, _ in Formatter().parse(getattr(self, name)) if slot is not None} != {name}:
                raise ValueError(f"{name} must hold {{{name}}} and no other braces.")
        return self


class AskingSettings(SpecTable):
    """All that decides what a model answers to a set of questions, but for the seed and the wording."""

    batch_size: Count | None = None
    """Questions a batch."""
    recovery: bool = True
    """Also try beams, samples and one in-context example."""
    beams: Annotated[int, RECOVERY, SHORT_ANSWERS] = Field(5, ge=2, le=100)
    """Beams in recovery."""
    samples: Annotated[int, RECOVERY, SHORT_ANSWERS] = Field(10, ge=1, le=1000)
    """Nucleus samples in recovery."""
    top_p: Annotated[float, RECOVERY, SHORT_ANSWERS] = Field(0.95, gt=0, le=1)
    """Mass of the nucleus."""
    max_new_tokens: int | None = Field(None, ge=1, le=32_768)
    """Output budget; by default 512 for reasoning, 128 for prompts, 256 with tools and 4,096 with --thinking."""
    choice_score: Annotated[str, one_of("score", "mean", "sum"), WITH_ANSWERS] = "mean"
    """An option's log-likelihood: mean per token, or sum."""


class ServerSettings(SpecTable):
    """The settings for a model behind a server. They change no answer."""

    concurrency: Annotated[int, SERVED, Harmless()] = Field(4, ge=1, le=256)
    """Requests in flight to a GGUF file's or a URL's server."""
    timeout: Annotated[float, SERVED, Harmless()] = Field(300.0, gt=0, le=86_400)
    """Seconds to wait for a server's reply."""
    retries: Annotated[int, SERVED, Harmless()] = Field(3, ge=0, le=20)
    """Further tries of a request that failed or timed out."""


class GateSettings(SpecTable):
    max_dissociation: Limit | None = None
    """Exit with 3 unless at most this share of known answers is shown to survive in multiple choice alone."""
    max_open_drop: Limit | None = None
    """Exit with 3 unless the loss of accuracy in open generation is shown to be at most this."""
    max_kl: float | None = Field(None, ge=0)
    """Prompts: exit with 3 unless the mean KL divergence is shown to be at most this."""
    min_same_top: Share | None = None
    """Prompts: exit with 3 unless the same top token is shown to come at least this often."""
    min_same_call: Share | None = None
    """Tools: exit with 3 unless the original's calls, with equal arguments, are shown to come at least this often."""
    max_unended: Annotated[Limit | None, THINKING] = None
    """Thinking: exit with 3 unless the rise in replies that loop or never end is shown to be at most this."""

    @property
    def has_gate(self) -> bool:
        return any(getattr(self, key) is not None for key in GateSettings.model_fields)

    @property
    def gates_questions(self) -> bool:
        return self.max_dissociation is not None or self.max_open_drop is not None

    @property
    def gates_prompts(self) -> bool:
        return self.max_kl is not None or self.min_same_top is not None


def check_url(url: str) -> None:
    """Refuse a URL that holds a secret, since it is stored with the run. The messages repeat none of it."""
    remedy = f"Leave it out, and put the server's key in the environment variable {KEY_VARIABLE}."
    address = url.partition("#")[0]
    if "?" in address:
        raise ValueError(f"A server's URL must not hold a query string (?...), since it is saved with runs. {remedy}")
    if "@" in address.partition("//")[2].partition("/")[0]:
        raise ValueError(f"A server's URL must not hold a user or password, since it is saved with runs. {remedy}")
    try:
        parts = urlsplit(address)
        is_valid = bool(parts.hostname) and parts.port != 0 and address.isprintable() and " " not in address
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("A server's URL needs a valid host and port, as in http://localhost:8000/v1.")


def _one_or_several(value: Any) -> Any:
    """Return a list of one name as that name, so that both ways to write it give the same spec."""
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        return value
    names = distinct(list(value))
    return names if len(names) > 1 else next(iter(names), None)


def _without_secrets(names: str | list[str] | None) -> str | list[str] | None:
    for url in filter(is_url, names_in(names)):
        check_url(url)
    return names


PrunedModels = Annotated[Name | list[Name] | None, BeforeValidator(_one_or_several), AfterValidator(_without_secrets)]
