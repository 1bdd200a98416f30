"""What prunelab needs of a server that continues a prompt as it is given, whatever its API."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.evaluate.distributions import Distributions, TokenGaps, compare_listed
from prunelab.probe.backends.base import Capability, Reference
from prunelab.probe.servers.client import MORE_CONTEXT

Prompt = list[int] | str
LEAST_LOG_PROB = -1e30  # stands for a probability of zero, as it does in this process


class BrokenTemplateError(Exception):
    """A server's chat template fails on a plain conversation."""


@dataclass(frozen=True)
class Sampling:
    top_p: float
    seed: int


@dataclass(frozen=True)
class Generated:
    text: str
    ended: bool
    tokens: list[int] | None = None  # with the one that ended it, if the server names them all


class Scored(NamedTuple):
    log_prob: float
    rank: int | None = None  # a tie counts against it


class TopLogProbs(NamedTuple):
    """The likeliest tokens at one place, best first."""

    tokens: np.ndarray
    log_probs: np.ndarray

    @staticmethod
    def of(pairs: Sequence[tuple[int, Any]]) -> "TopLogProbs":
        log_probs = np.array([checked(value) for _, value in pairs])
        order = np.argsort(-log_probs, kind="stable")
        return TopLogProbs(np.array([token for token, _ in pairs])[order], log_probs[order])

    def gaps(self, dense: Distributions) -> TokenGaps:
        """From the dense model's distribution at the same place."""
        known = self.log_probs > LEAST_LOG_PROB  # not a probability that was rounded to zero
        tokens, log_probs = torch.from_numpy(self.tokens[known]), torch.from_numpy(self.log_probs[known])
        return compare_listed(dense, tokens[None], log_probs[None])


class Continuation(NamedTuple):
    tokens: list[int]
    ranked: bool


class Dialect(Protocol):
    """A lane sends one request at a time, so that a server can keep a cache for it."""

    capabilities: frozenset[Capability]  # given token ids
    lanes: int

    async def generate(
        self, prompt: Prompt, budget: int, lane: int, stops: str = "", sampling: Sampling | None = None
    ) -> Generated:
        """Each character of `stops` ends it."""

    async def greedy_tokens(self, prompt: list[int], budget: int, lane: int) -> tuple[list[int], bool]:
        """And whether the last of them ended the turn."""

    async def ends_turn(self, prompt: list[int], token: int, lane: int) -> bool: ...

    async def score(
        self, prompt: list[int], continuations: Sequence[Continuation], lane: int
    ) -> list[list[Scored]]: ...

    async def gaps(self, reference: Reference, lane: int) -> list[TokenGaps]:
        """One for each token of its reply."""

    async def tokenize(self, text: str, add_special: bool) -> list[int] | None:
        """None, here and below, if the server does not tell."""

    async def spell(self, tokens: list[int]) -> str | None:
        """Their text, perhaps without the special ones."""

    async def templated(self, messages: list[Message]) -> str | None:
        """The prompt that its own chat template makes. Raises BrokenTemplateError if that is seen to fail."""


def checked(log_prob: Any) -> float:
    """JSON has no NaN, so a server sends null in its place."""
    if log_prob is None or math.isnan(log_prob) or log_prob == math.inf:
        raise RunError("The served model's scores are not finite. Its weights are damaged, or overflow their type.")
    return max(log_prob, LEAST_LOG_PROB)


def require_room(ended: bool, written: int | None, budget: int) -> None:
    if not ended and written is not None and written < budget:
        raise RunError(f"The server ran out of context after {written} of {budget} new tokens. {MORE_CONTEXT}")


@contextmanager
def parsing_reply(origin: str) -> Iterator[None]:
    """A reply of another form is the server's fault, and is reported so."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RunError(
            f"{origin} sent a reply that is not in the OpenAI form ({type(error).__name__}). See the server's log."
        ) from None
