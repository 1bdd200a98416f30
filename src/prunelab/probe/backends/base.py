"""The seam between what is asked and who answers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from prunelab.probe.prompts import Prompter
from prunelab.results.probe import GoldRanks


@dataclass(frozen=True)
class Decoding:
    budget: int
    seed: int = 0
    beams: int = 0
    samples: int = 0
    top_p: float = 0.95


@dataclass(frozen=True)
class Query:
    """A prompt to continue greedily. Neighbours that share a `passage` are read together."""

    id: str  # seeds its samples
    passage: str
    prompt: str
    options: Sequence[str] = ()  # continuations to score
    gold: int = 0  # the option whose tokens are also ranked
    listed: str | None = None  # a second prompt, which lists the options


@dataclass(frozen=True)
class Completion:
    text: str
    ended: bool  # by itself, within the budget


@dataclass(frozen=True)
class OptionScores:
    sums: list[float]  # of each option's log-probabilities
    lengths: list[int]
    gold: GoldRanks


@dataclass(frozen=True)
class Reply:
    greedy: Completion
    listed: Completion | None = None
    scores: OptionScores | None = None
    beams: list[str] = field(default_factory=list)  # best first
    samples: list[str] = field(default_factory=list)


class Backend(Protocol):
    @property
    def batches_queries(self) -> bool:
        """Whether several queries in one call are cheaper than one by one."""

    def answer(
        self, queries: Sequence[Query], prompter: Prompter, decoding: Decoding, after_step: Callable[[], None] = ...
    ) -> list[Reply]:
        """Scoring and generating are one call, so that a passage is read once for both."""
