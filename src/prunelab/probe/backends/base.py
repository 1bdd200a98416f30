"""The seam between what is asked and who answers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from prunelab.data.chat import Message
from prunelab.evaluate.divergence import Distributions, TokenGaps
from prunelab.probe.prompts import Prompter
from prunelab.results.probe import GoldRanks

# Beyond greedy text, which every backend gives.
Capability = Literal[
    "scores",  # the log-probability of a given continuation
    "ranks",  # of a given token, among all
    "beams",
    "samples",
    "distributions",  # the likeliest tokens at each place of a given reply, in the dense model's vocabulary
]


@dataclass(frozen=True)
class Decoding:
    budget: int
    seed: int = 0
    beams: int = 0
    samples: int = 0
    top_p: float = 0.95
    free: bool = False  # only the end of the model's turn stops it, not a quote or a line end


@dataclass(frozen=True)
class Query:
    """A prompt to continue greedily. Neighbours that share a `passage` are read together."""

    id: str  # seeds its samples
    passage: str
    prompt: str
    options: Sequence[str] = ()  # continuations to score
    gold: int = 0  # the option whose tokens are also ranked
    listed: str | None = None  # a second prompt, which lists the options
    # Both prompts before the template, for a server that applies its own. A last assistant's turn is a begun reply.
    messages: Sequence[Message] = ()
    listed_messages: Sequence[Message] = ()


@dataclass(frozen=True)
class Completion:
    text: str
    ended: bool  # by itself, within the budget


@dataclass(frozen=True)
class OptionScores:
    sums: list[float]  # of each option's log-probabilities
    lengths: list[int]
    gold: GoldRanks | None


@dataclass(frozen=True)
class Reply:
    greedy: Completion
    listed: Completion | None = None
    scores: OptionScores | None = None
    beams: list[str] = field(default_factory=list)  # best first
    samples: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Reference:
    """The dense model's greedy reply to a prompt."""

    prompt: list[int]
    reply: list[int]  # with the token that ended it, if one did
    distributions: Distributions  # before each token of the reply


@dataclass(frozen=True)
class Followed:
    gaps: TokenGaps  # at each token of the reference
    # The model's own greedy reply, with the token that ended it: the reference's, up to the first other top token.
    reply: list[int]
    ended: bool


class Backend(Protocol):
    @property
    def capabilities(self) -> frozenset[Capability]:
        """It is never asked for anything else. Options that it cannot score are left unscored."""

    @property
    def batches_queries(self) -> bool:
        """Whether several queries in one call are cheaper than one by one."""

    def answer(
        self, queries: Sequence[Query], prompter: Prompter, decoding: Decoding, after_step: Callable[[], None] = ...
    ) -> list[Reply]:
        """Scoring and generating are one call, so that a passage is read once for both."""

    def teacher_force(
        self, references: Sequence[Reference], budget: int, after_step: Callable[[], None] = ...
    ) -> list[Followed]:
        """Read each reference, then go on alone from where it first departs, to `budget` tokens in all."""
