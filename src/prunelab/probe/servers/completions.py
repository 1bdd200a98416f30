"""A server with OpenAI's /completions, and as many of vLLM's additions as it turns out to have."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.evaluate.distributions import TokenGaps
from prunelab.files import Json
from prunelab.probe.backends.base import Capability, Reference
from prunelab.probe.servers.address import Endpoint
from prunelab.probe.servers.client import MORE_CONTEXT, Client
from prunelab.probe.servers.dialect import (
    Continuation,
    Generated,
    Prompt,
    Sampling,
    Scored,
    TopLogProbs,
    checked,
    parsing_reply,
    require_room,
)

GREEDY = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
# vLLM takes these from the model's generation_config unless it is told otherwise. A strict server refuses them.
NO_DEFAULTS = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
AS_IDS = {"return_tokens_as_token_ids": True}
ID_PREFIX = "token_id:"
WIDTHS = (2048, 256, 100, 20, 5)
BARE_LETTER = 3  # tokens at most: a BOS, a space and the letter
TRIAL = [100, 101, 102]  # ids that every vocabulary has


class Completions:
    def __init__(self, client: Client, endpoint: Endpoint, extras: Json) -> None:
        self.client, self.endpoint, self.extras = client, endpoint, extras
        self.path, self.lanes, self.listed = f"{endpoint.api}/completions", client.settings.concurrency, 0
        self.capabilities: frozenset[Capability] = frozenset({"samples"})
        self.takes_ids = False

    @classmethod
    async def found(cls, client: Client, endpoint: Endpoint) -> Self | None:
        """If the server continues a prompt without putting a template round it."""
        for extras in (NO_DEFAULTS, {}):
            server = cls(client, endpoint, extras)
            if reply := await server._attempt("a"):
                break
        else:
            return None
        if (read := prompt_tokens(reply)) is not None and read > BARE_LETTER:
            return None
        if by_ids := await server._attempt(TRIAL):
            server.takes_ids = prompt_tokens(by_ids) in (None, len(TRIAL))
        if server.takes_ids:
            await server._try_scores()
        return server if server.takes_ids or read is not None else None

    async def _try_scores(self) -> None:
        unreadable = suppress(LookupError, TypeError, ValueError, AttributeError)
        ranked = await self._attempt(TRIAL, {"prompt_logprobs": 1})
        with unreadable:
            if _ranked(ranked or {}, TRIAL, 1)[0].rank:
                self.capabilities |= {"scores", "ranks"}
        echoed = await self._attempt(TRIAL, {"echo": True, "logprobs": 1})
        with unreadable:
            _echoed(echoed or {}, TRIAL, 1)
            self.capabilities |= {"scores"}
        for width in WIDTHS:
            if listed := await self._attempt(TRIAL, {"echo": True, "logprobs": width} | AS_IDS):
                with unreadable:
                    # A server may cut a listing without saying so.
                    self.listed = min(width, *(len(each.tokens) for each in _listings(listed, TRIAL, 1)))
                    self.capabilities |= {"distributions"}
                break

    def _body(self, prompt: Prompt, options: Json | None) -> Json:
        return (
            {"model": self.endpoint.model, "prompt": prompt, "max_tokens": 1} | GREEDY | self.extras | (options or {})
        )

    async def _attempt(self, prompt: Prompt, options: Json | None = None) -> Json | None:
        reply = await self.client.attempt(self.path, self._body(prompt, options))
        return reply if reply and reply.get("choices") else None

    async def _post(self, prompt: Prompt, options: Json) -> Json:
        reply = await self.client.post(self.path, self._body(prompt, options))
        if isinstance(prompt, list) and (read := prompt_tokens(reply)) and read < len(prompt):
            raise RunError(f"{self.client.origin} cut a prompt of {len(prompt)} tokens to {read}. {MORE_CONTEXT}")
        return reply

    async def count(self, text: str) -> int | None:
        return prompt_tokens(await self._post(text, {}))

    async def _generate(self, prompt: Prompt, budget: int, options: Json) -> Generated:
        reply = await self._post(prompt, {"max_tokens": budget} | options)
        with parsing_reply(self.client.origin):
            choice = reply["choices"][0]
            ended = choice["finish_reason"] != "length"
            require_room(ended, (reply.get("usage") or {}).get("completion_tokens"), budget)
            tokens = list(map(_id, choice["logprobs"]["tokens"])) if "logprobs" in options else None
            return Generated(choice["text"] or "", ended, tokens)

    async def generate(
        self, prompt: Prompt, budget: int, lane: int, stops: str = "", sampling: Sampling | None = None
    ) -> Generated:
        options: Json = {"stop": list(stops)} if stops else {}
        if sampling:
            options |= {"temperature": 1, "top_p": sampling.top_p, "seed": sampling.seed}
        return await self._generate(prompt, budget, options)

    async def greedy_tokens(self, prompt: list[int], budget: int, lane: int) -> tuple[list[int], bool]:
        said = await self._generate(prompt, budget, {"logprobs": 1} | AS_IDS)
        return said.tokens or [], said.ended

    async def ends_turn(self, prompt: list[int], token: int, lane: int) -> bool:
        # With room for two tokens, so that the end of the budget cannot hide the end of the turn.
        said = await self._generate(prompt, 2, {"logit_bias": {str(token): 100}, "logprobs": 1} | AS_IDS)
        return said.ended and said.tokens in ([], [token])

    async def score(self, prompt: list[int], continuations: Sequence[Continuation], lane: int) -> list[list[Scored]]:
        has_ranks, scores = "ranks" in self.capabilities, []
        for tokens, _ in continuations:
            whole = prompt + tokens
            reply = await self._post(whole, {"prompt_logprobs": 1} if has_ranks else {"echo": True, "logprobs": 1})
            with parsing_reply(self.client.origin):
                scores.append((_ranked if has_ranks else _echoed)(reply, whole, len(prompt)))
        return scores

    async def gaps(self, reference: Reference, lane: int) -> list[TokenGaps]:
        whole = reference.prompt + reference.reply
        echoed = await self._post(whole, {"echo": True, "logprobs": self.listed} | AS_IDS)
        with parsing_reply(self.client.origin):
            listings = _listings(echoed, whole, len(reference.prompt))
        return [each.gaps(reference.distributions.rows(slice(at, at + 1))) for at, each in enumerate(listings)]

    async def _own_route(self, route: str, body: Json) -> Json:
        return await self.client.attempt(f"{self.endpoint.root}/{route}", {"model": self.endpoint.model} | body) or {}

    async def tokenize(self, text: str, add_special: bool) -> list[int] | None:
        if not self.takes_ids:
            return None
        return (await self._own_route("tokenize", {"prompt": text, "add_special_tokens": add_special})).get("tokens")

    async def spell(self, tokens: list[int]) -> str | None:
        if not self.takes_ids:
            return None
        if (text := (await self._own_route("detokenize", {"tokens": tokens})).get("prompt")) is not None:
            return text
        echoed = await self._attempt(tokens, {"echo": True, "max_tokens": 0})
        with parsing_reply(self.client.origin):
            return echoed["choices"][0]["text"] or None if echoed else None

    async def templated(self, messages: list[Message]) -> str | None:
        body = {"messages": messages, "add_generation_prompt": True, "chat_template_kwargs": {"enable_thinking": False}}
        tokens = (await self._own_route("tokenize", body)).get("tokens")
        return await self.spell(tokens) if tokens else None


def prompt_tokens(reply: Json) -> int | None:
    usage = reply.get("usage")
    return usage.get("prompt_tokens") or None if isinstance(usage, dict) else None


def _id(name: str) -> int:
    if not name.startswith(ID_PREFIX):
        raise ValueError(name)
    return int(name.removeprefix(ID_PREFIX))


def _ranked(reply: Json, whole: list[int], start: int) -> list[Scored]:
    places = reply["choices"][0]["prompt_logprobs"]
    own = [places[place][str(whole[place])] for place in range(start, len(whole))]
    return [Scored(checked(each["logprob"]), each["rank"]) for each in own]


def _of_prompt(reply: Json, field: str, whole: list[int], start: int) -> list:
    values = reply["choices"][0]["logprobs"][field]
    if len(values) not in (len(whole), len(whole) + 1):  # with or without the one new token
        raise ValueError(field)
    return values[start : len(whole)]


def _echoed(reply: Json, whole: list[int], start: int) -> list[Scored]:
    return [Scored(checked(each)) for each in _of_prompt(reply, "token_logprobs", whole, start)]


def _listings(reply: Json, whole: list[int], start: int) -> list[TopLogProbs]:
    places = _of_prompt(reply, "top_logprobs", whole, start)
    return [TopLogProbs.of([(_id(name), value) for name, value in place.items()]) for place in places]
