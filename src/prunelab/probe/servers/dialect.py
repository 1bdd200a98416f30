"""What prunelab needs of a server that continues a prompt as it is given, whatever its API."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.evaluate.backend import Capability, ReferenceReply
from prunelab.evaluate.kl import SampledDistributions, TokenDivergence, sample_listed, sampled_kl_of_listed
from prunelab.evaluate.prompts import thinking_options
from prunelab.files import Json, seed_from
from prunelab.probe.servers.client import Client, Endpoint

ServerPrompt = list[int] | str
# The top-k for a KL divergence grows with the original's tail. Most positions need few tokens, and some thousands.
MIN_TOP_K, TOP_K_PER_TAIL, MAX_TOP_K = 256, 50_000, 16_384
MAX_UNSEEN = 0.02  # A top-k that misses more of the original's probability is asked for again at its largest.
MIN_LOG_PROB = -1e30  # It stands for a probability of zero, as it does in this process.


class Generated(NamedTuple):
    text: str
    ended: bool
    tokens: list[int] | None = None  # They include the one that ended it. None if the server does not name them all.
    probabilities: Sequence[Json] = ()  # llama.cpp has an entry for each token that does not end inside a character.


class Scored(NamedTuple):
    log_prob: float
    rank: int | None = None  # A tie counts against the token.


class TopLogProbs(NamedTuple):
    """The likeliest tokens at one position, best first."""

    tokens: np.ndarray
    log_probs: np.ndarray

    @staticmethod
    def of(pairs: Sequence[tuple[int, Any]]) -> "TopLogProbs":
        log_probs = np.array([checked(value) for _, value in pairs])
        order = np.argsort(-log_probs, kind="stable")
        return TopLogProbs(np.array([token for token, _ in pairs])[order], log_probs[order])

    def divergence_from(self, original: SampledDistributions) -> TokenDivergence:
        known = self.log_probs > MIN_LOG_PROB  # The others were rounded to zero.
        tokens = torch.from_numpy(self.tokens[known])
        log_probs = torch.from_numpy(self.log_probs[known])
        return sampled_kl_of_listed(original, tokens[None], log_probs[None])


class Dialect(ABC):
    """One API for completions. Each slot sends one request at a time, so that a server can keep a KV cache for it."""

    capabilities: frozenset[Capability]  # It has these when it is given token ids.
    sampling: ClassVar[Json]  # These options turn greedy decoding into sampling.
    top_k = MAX_TOP_K  # It lists this many of the likeliest tokens at most.

    def __init__(self, client: Client, endpoint: Endpoint, extras: Json) -> None:
        self.client, self.endpoint, self.extras = client, endpoint, extras
        self.path = f"{endpoint.api}/completions"
        self.slots = client.settings.concurrency
        self.with_special_tokens: Json = {}  # These options keep such tokens in an output's text.

    async def try_own_route(self, route: str, body: Json) -> Json:
        """Call a route outside OpenAI's API. The reply is empty if the server cannot do this."""
        return await self.client.attempt(f"{self.endpoint.root}/{route}", {"model": self.endpoint.model} | body)

    @abstractmethod
    async def generate(self, prompt: ServerPrompt, budget: int, slot: int, options: Json) -> Generated:
        """Continue the prompt by at most `budget` tokens, greedily unless the options say otherwise."""

    # Each of the next four is called only on a dialect that has the capability for it.

    async def greedy_tokens(self, prompt: list[int], budget: int, slot: int) -> Generated:
        raise NotImplementedError

    async def ends_turn(self, prompt: list[int], token: int, slot: int) -> bool:
        raise NotImplementedError

    async def score(self, prompt: list[int], options: Sequence[list[int]], gold: int, slot: int) -> list[list[Scored]]:
        """Score each token of each option. Only the option numbered `gold` needs ranks."""
        raise NotImplementedError

    async def top_log_probs(self, prompt: list[int], top_k: int, slot: int) -> TopLogProbs:
        raise NotImplementedError

    async def divergences(self, reference: ReferenceReply, slot: int) -> list[TokenDivergence]:
        """Return the divergence from the original at each token of the reference's reply.

        Each token is a request of its own, on the server's cache. vLLM could list a whole reply in one, but would
        list every position of the prompt with it, twice.
        """
        divergences = []
        for index in range(len(reference.reply)):
            original = reference.distributions.rows(slice(index, index + 1))
            for top_k in sorted({min(self.top_k, MIN_TOP_K + int(TOP_K_PER_TAIL * original.tail.item())), self.top_k}):
                top = await self.top_log_probs(reference.prompt + reference.reply[:index], top_k, slot)
                divergence = top.divergence_from(original)
                if divergence.unseen.item() <= MAX_UNSEEN:
                    break
            divergences.append(divergence)
        return divergences

    async def distribution_after(self, prompt: list[int], slot: int) -> SampledDistributions:
        """Return the next token's distribution, for other models to be measured against."""
        for top_k in sorted({min(self.top_k, 2 * MIN_TOP_K), self.top_k}):
            top = await self.top_log_probs(prompt, top_k, slot)
            if np.exp(top.log_probs).sum() >= 1 - MAX_UNSEEN:
                break
        offset = np.random.default_rng(seed_from(prompt)).random()
        return sample_listed(torch.from_numpy(top.tokens), torch.from_numpy(top.log_probs), offset)

    async def tokenize(self, text: str, add_special: bool) -> list[int] | None:
        """Return the server's tokens for a text. Like the two methods below, return None if it does not tell."""
        return None

    async def detokenize(self, tokens: list[int]) -> str | None:
        """Return the text of these tokens, perhaps without the special ones."""
        return None

    @abstractmethod
    async def apply_template(
        self, messages: list[Message], tools: Sequence[Json] = (), thinking: bool = False
    ) -> str | None:
        """Return the prompt that the server's chat template makes. Raise BrokenTemplateError if it is seen to fail."""


def chat_body(messages: Sequence[Message], tools: Sequence[Json], thinking: bool) -> Json:
    """Return the part of an OpenAI request that holds a chat. There, a call's arguments are JSON in a string."""

    def as_logged(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    turns = [
        {**turn, "tool_calls": list(map(as_logged, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in messages
    ]
    return {"messages": turns, "chat_template_kwargs": thinking_options(thinking)} | (
        {"tools": list(tools)} if tools else {}
    )


def checked(log_prob: Any) -> float:
    """Return a server's log-probability as a finite number. JSON has no NaN, so a server sends null in its place."""
    if log_prob is None or math.isnan(log_prob) or log_prob == math.inf:
        raise RunError("The served model's scores are not finite. Its weights are damaged, or overflow their type.")
    return max(log_prob, MIN_LOG_PROB)
