"""A server with OpenAI's /completions, and as many of vLLM's additions as it turns out to have."""

from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar, Self

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.probe.servers.client import MALFORMED, MORE_CONTEXT, Client, Endpoint
from prunelab.probe.servers.dialect import (
    MIN_TOP_K,
    Dialect,
    Generated,
    Scored,
    ServerPrompt,
    TopLogProbs,
    chat_body,
    checked,
)

GREEDY = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
# vLLM takes these from the model's generation_config unless it is told otherwise. A strict server refuses them.
NO_DEFAULTS = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
AS_IDS = {"return_tokens_as_token_ids": True}
RANKED, ECHOED = {"prompt_logprobs": 1}, {"echo": True, "logprobs": 1}  # These are two ways to score a prompt.
ID_PREFIX = "token_id:"
TOP_KS = (2048, 256, 100, 20, 5)
MAX_LETTER_TOKENS = 3  # Without a template, one letter is at most a BOS, a space and itself.
TRIAL = [100, 101, 102]  # Every vocabulary has these ids.


class Completions(Dialect):
    capabilities = frozenset({"samples"})
    sampling: ClassVar[Json] = {"temperature": 1}
    takes_ids = False
    top_k = 0

    @classmethod
    async def detect(cls, client: Client, endpoint: Endpoint) -> Self | None:
        """Return the dialect if the server continues a prompt without putting a template round it."""
        for extras in (NO_DEFAULTS, {}):
            server = cls(client, endpoint, extras)
            if reply := await server._attempt("a"):
                break
        read = prompt_tokens(reply)
        if not reply or (read and read > MAX_LETTER_TOKENS):
            return None
        server.with_special_tokens = {"skip_special_tokens": False} if server.extras else {}
        if by_ids := await server._attempt(TRIAL):
            server.takes_ids = prompt_tokens(by_ids) in (None, len(TRIAL))
        if server.takes_ids:
            await server._detect_capabilities()
        return server if server.takes_ids or read else None

    async def _detect_capabilities(self) -> None:
        with suppress(*MALFORMED):
            if _ranked(await self._attempt(TRIAL, **RANKED), TRIAL, 1)[0].rank:
                self.capabilities |= {"scores", "ranks"}
        with suppress(*MALFORMED):
            _echoed(await self._attempt(TRIAL, **ECHOED), TRIAL, 1)
            self.capabilities |= {"scores"}
        for top_k in TOP_KS:
            if reply := await self._attempt(TRIAL, logprobs=top_k, **AS_IDS):
                with suppress(*MALFORMED):
                    self.top_k = min(top_k, len(_first_top(reply).tokens))  # It may list fewer without saying so.
                    self.capabilities |= {"distributions"}
                    if self.top_k >= MIN_TOP_K:
                        self.capabilities |= {"references"}
                break

    def _body(self, prompt: ServerPrompt, options: Json) -> Json:
        return {"model": self.endpoint.model, "prompt": prompt, "max_tokens": 1} | GREEDY | self.extras | options

    async def _attempt(self, prompt: ServerPrompt, **options: object) -> Json:
        reply = await self.client.attempt(self.path, self._body(prompt, options))
        return reply if reply.get("choices") else {}

    async def _post(self, prompt: ServerPrompt, options: Json) -> Json:
        reply = await self.client.request(self.path, self._body(prompt, options))
        if isinstance(prompt, list) and (read := prompt_tokens(reply)) and read < len(prompt):
            raise RunError(f"{self.client.origin} cut a prompt of {len(prompt)} tokens to {read}. {MORE_CONTEXT}")
        return reply

    async def count_tokens(self, text: str) -> int | None:
        return prompt_tokens(await self._post(text, {}))

    async def generate(self, prompt: ServerPrompt, budget: int, slot: int, options: Json) -> Generated:
        reply = await self._post(prompt, {"max_tokens": budget} | options)
        with self.client.first_choice(reply, budget) as (choice, ended):
            tokens = list(map(_token_id, choice["logprobs"]["tokens"])) if "logprobs" in options else None
            return Generated(choice["text"] or "", ended, tokens)

    async def greedy_tokens(self, prompt: list[int], budget: int, slot: int) -> Generated:
        return await self.generate(prompt, budget, slot, {"logprobs": 1} | AS_IDS)

    async def ends_turn(self, prompt: list[int], token: int, slot: int) -> bool:
        # There is room for two tokens, so that the end of the budget cannot hide the end of the turn.
        output = await self.generate(prompt, 2, slot, {"logit_bias": {str(token): 100}, "logprobs": 1} | AS_IDS)
        return output.ended and output.tokens in ([], [token])

    async def score(self, prompt: list[int], options: Sequence[list[int]], gold: int, slot: int) -> list[list[Scored]]:
        request, parse = (RANKED, _ranked) if "ranks" in self.capabilities else (ECHOED, _echoed)
        sequences = [prompt + option for option in options]
        with self.client.parsing():
            return [parse(await self._post(tokens, request), tokens, len(prompt)) for tokens in sequences]

    async def top_log_probs(self, prompt: list[int], top_k: int, slot: int) -> TopLogProbs:
        reply = await self._post(prompt, {"logprobs": top_k} | AS_IDS)
        with self.client.parsing():
            return _first_top(reply)

    async def tokenize(self, text: str, add_special: bool) -> list[int] | None:
        body = {"prompt": text, "add_special_tokens": add_special}
        return (await self.try_own_route("tokenize", body)).get("tokens") if self.takes_ids else None

    async def detokenize(self, tokens: list[int]) -> str | None:
        if not self.takes_ids:
            return None
        if (text := (await self.try_own_route("detokenize", {"tokens": tokens})).get("prompt")) is not None:
            return text
        echoed = await self._attempt(tokens, echo=True, max_tokens=0)
        with self.client.parsing():
            return (echoed["choices"][0]["text"] or None) if echoed else None

    async def apply_template(
        self, messages: list[Message], tools: Sequence[Json] = (), thinking: bool = False
    ) -> str | None:
        body = chat_body(messages, tools, thinking) | {"add_generation_prompt": messages[-1]["role"] != "assistant"}
        tokens = (await self.try_own_route("tokenize", body)).get("tokens")
        return await self.detokenize(tokens) if tokens else None


def prompt_tokens(reply: Json) -> int | None:
    usage = reply.get("usage")
    return (usage.get("prompt_tokens") or None) if isinstance(usage, dict) else None


def _token_id(name: str) -> int:
    if not name.startswith(ID_PREFIX):
        raise ValueError(name)
    return int(name.removeprefix(ID_PREFIX))


def _ranked(reply: Json, tokens: list[int], start: int) -> list[Scored]:
    positions = reply["choices"][0]["prompt_logprobs"]
    entries = [positions[index][str(tokens[index])] for index in range(start, len(tokens))]
    return [Scored(checked(entry["logprob"]), entry["rank"]) for entry in entries]


def _echoed(reply: Json, tokens: list[int], start: int) -> list[Scored]:
    values = reply["choices"][0]["logprobs"]["token_logprobs"]
    if len(values) not in (len(tokens), len(tokens) + 1):  # The one new token may be there too.
        raise ValueError(values)
    return [Scored(checked(value)) for value in values[start : len(tokens)]]


def _first_top(reply: Json) -> TopLogProbs:
    top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
    return TopLogProbs.of([(_token_id(name), value) for name, value in top.items()])
