"""The protocol of an inference backend: a model in this process, or a server."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from prunelab.data.chat import Message
from prunelab.evaluate.kl import SampledDistributions, TokenDivergence
from prunelab.evaluate.prompts import Prompter
from prunelab.files import Json
from prunelab.results.probe import GoldRanks

# Every backend gives greedy text. With "scores" it also gives the log-probability of a continuation, with "ranks" the
# rank of a token, and with "distributions" the likeliest tokens along a reply, in the original's vocabulary. With
# "references" it gives enough of those for other models to be measured against it.
Capability = Literal["scores", "ranks", "beams", "samples", "distributions", "references"]
# In a reply's text, this stands before each tool call that a server has parsed by itself.
PARSED_CALL = "<parsed_tool_call>"


@dataclass(frozen=True)
class Decoding:
    budget: int  # At most this many new tokens are generated.
    seed: int = 0
    beams: int = 0
    samples: int = 0
    top_p: float = 0.95
    free: bool = False  # If so, only the end of the model's turn stops it, and not a quote or a line end.


@dataclass(frozen=True)
class Query:
    """A prompt to continue greedily. Neighbours that share a `passage` are read together."""

    id: str  # It seeds the samples.
    passage: str
    prompt: str
    options: Sequence[str] = ()  # These continuations are scored.
    gold: int = 0  # The tokens of this option are also ranked.
    listed: str | None = None  # This second prompt lists the options.
    # These are both prompts for a server that applies its own template. A last assistant's turn is a prefilled reply.
    messages: Sequence[Message] = ()
    listed_messages: Sequence[Message] = ()
    tools: Sequence[Json] = ()


@dataclass(frozen=True)
class Completion:
    text: str
    ended: bool  # It stopped by itself, within the budget.


@dataclass(frozen=True)
class OptionScores:
    sums: list[float]  # Each option's log-probabilities are summed.
    lengths: list[int]
    gold: GoldRanks | None


@dataclass(frozen=True)
class Reply:
    greedy: Completion
    listed: Completion | None = None
    scores: OptionScores | None = None
    beams: list[str] = field(default_factory=list)  # The best comes first.
    samples: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ReferenceReply:
    """The original's greedy reply to a prompt, with any end token, and its distribution before each token."""

    prompt: list[int]
    reply: list[int]
    distributions: SampledDistributions
    ended: bool = False  # It stopped by itself, within the budget.


@dataclass(frozen=True)
class TeacherForced:
    """Another model's divergence at each token of a reference, and its own greedy reply with any end token."""

    divergence: TokenDivergence
    reply: list[int]
    ended: bool


class Backend(Protocol):
    @property
    def capabilities(self) -> frozenset[Capability]:
        """What it can give. It is never asked for anything else, and leaves options that it cannot score unscored."""

    @property
    def batches_queries(self) -> bool:
        """Whether several queries in one call are cheaper than one by one."""

    def answer(self, queries: Sequence[Query], prompter: Prompter, decoding: Decoding) -> list[Reply]:
        """Score and generate in one call, so that a passage is read once for both."""

    def generate_reference(self, prompts: Sequence[list[int]], budget: int) -> list[ReferenceReply]:
        """Reply greedily, and keep a sample of the distribution before each token."""

    def teacher_force(self, references: Sequence[ReferenceReply], budget: int) -> list[TeacherForced]:
        """Read each reference, then go on alone from where it first departs, to `budget` tokens in all."""
