"""llama.cpp's server, through its own routes or through the OpenAI ones alone.

It gives no probabilities for a prompt, so a continuation is read one token a request, on the slot's cache. The token
is forced by a bias, which leaves the reported probabilities raw. A token grammar does the same in one request, but
cannot take every token.
"""

import json
from collections.abc import Sequence
from typing import ClassVar, Self

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.files import Json
from prunelab.probe.servers.client import BrokenTemplateError, Client, Endpoint, RefusedError, require_room
from prunelab.probe.servers.dialect import Dialect, Generated, Scored, ServerPrompt, TopLogProbs, chat_body, checked

SEARCH_TOP_KS = (256, 8192, 1 << 20)  # One token is looked for in these. The last holds any whole vocabulary.
FORCING_BIAS = 1e4
LETTER = "a"  # It is a whole character in every vocabulary, and is forced where the written token does not matter.
# Naming the samplers turns off all the others, whatever the server was started with.
PLAIN = {"mirostat": 0, "ignore_eos": False, "backend_sampling": False, "post_sampling_probs": False, "min_keep": 0}
GREEDY = {"samplers": ["top_k"], "top_k": 1}
# The server parses even a plain completion, and fails on the broken UTF-8 that a damaged model writes.
NO_PARSING = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}
FIELDS = ["content", "tokens", "stop_type", "tokens_predicted", "completion_probabilities"]


class LlamaCpp(Dialect):
    capabilities = frozenset({"scores", "ranks", "samples", "distributions", "references"})
    sampling: ClassVar[Json] = {"samplers": ["top_p"]}
    is_native = False  # Its own routes can be reached.
    names_slots = False
    _pieces: dict[int, str] | None = None

    @classmethod
    async def detect(cls, client: Client, endpoint: Endpoint) -> Self | None:
        """Return the dialect if the server forces a token, and reports its probability all the same."""
        for extras in (NO_PARSING, {}):
            server = cls(client, endpoint, extras)
            trial = server._body(LETTER, 1, 0, {"n_probs": 1, "logit_bias": [[LETTER, FORCING_BIAS]]})
            if reply := await client.attempt(server.path, trial):
                break
        try:
            entry = reply["choices"][0]["logprobs"]["content"][0]
            if entry["token"].strip() != LETTER or "id" not in entry["top_logprobs"][0]:
                return None
        except (LookupError, TypeError):
            return None
        checked(entry["logprob"])
        native = await server.try_own_route("completion", trial | {"return_tokens": True})
        server.is_native = bool(native.get("tokens"))
        if slots := (await client.attempt(f"{endpoint.root}/props")).get("total_slots"):
            # Two of our slots in one of the server's would wipe each other's cache at every token.
            server.names_slots, server.slots = True, min(server.slots, slots)
        return server

    def _body(self, prompt: ServerPrompt, budget: int, slot: int, options: Json) -> Json:
        body = {"model": self.endpoint.model, "prompt": prompt, "max_tokens": budget, "cache_prompt": True}
        placement = {"id_slot": slot} if self.names_slots else {}
        return body | placement | self.extras | PLAIN | GREEDY | {"n_probs": 0} | options

    async def generate(self, prompt: ServerPrompt, budget: int, slot: int, options: Json) -> Generated:
        body = self._body(prompt, budget, slot, options)
        if self.is_native:
            body |= {"return_tokens": True, "response_fields": FIELDS}
            reply = await self.client.request(f"{self.endpoint.root}/completion", body)
            with self.client.parsing():
                ended = reply["stop_type"] in ("eos", "word")
                require_room(ended, reply["tokens_predicted"], budget)
                return Generated(reply["content"], ended, reply["tokens"], reply.get("completion_probabilities", []))
        reply = await self.client.request(self.path, body)
        with self.client.first_choice(reply, budget) as (choice, ended):
            entries = (choice["logprobs"] or {}).get("content", [])
            names_all = len(entries) == reply["usage"]["completion_tokens"]
            return Generated(choice["text"], ended, [entry["id"] for entry in entries] if names_all else None, entries)

    async def greedy_tokens(self, prompt: list[int], budget: int, slot: int) -> Generated:
        output = await self.generate(prompt, budget, slot, {"n_probs": int(not self.is_native)})
        if output.tokens is not None:
            return output
        tokens: list[int] = []  # The OpenAI route left out the parts of a character, so go a token at a time.
        while len(tokens) < budget:
            step = await self.generate(prompt + tokens, 1, slot, {"n_probs": 1})
            tokens += step.tokens or [int((await self.top_log_probs(prompt + tokens, 1, slot)).tokens[0])]
            if step.ended:
                break
        return Generated(output.text, step.ended, tokens)

    async def _force(self, prompt: ServerPrompt, token: int | str, top_k: int, slot: int) -> Generated:
        return await self.generate(prompt, 1, slot, {"n_probs": top_k, "logit_bias": [[token, FORCING_BIAS]]})

    async def ends_turn(self, prompt: list[int], token: int, slot: int) -> bool:
        return (await self._force(prompt, token, 0, slot)).ended

    async def top_log_probs(self, prompt: list[int], top_k: int, slot: int) -> TopLogProbs:
        output = await self._force(prompt, LETTER, top_k, slot)
        with self.client.parsing():
            return _top_of(output.probabilities[0])

    async def score(self, prompt: list[int], options: Sequence[list[int]], gold: int, slot: int) -> list[list[Scored]]:
        seen: dict[tuple[int, ...], TopLogProbs] = {}  # Options that begin alike share requests.

        async def score_token(prefix: tuple[int, ...], token: int, ranked: bool) -> Scored:
            scored = _find(seen[prefix], token, ranked, SEARCH_TOP_KS[0]) if prefix in seen else None
            if not scored:
                scored, top = await self._score([*prompt, *prefix], token, ranked, slot)
                seen.setdefault(prefix, top)
            return scored

        return [
            [await score_token(tuple(option[:index]), token, number == gold) for index, token in enumerate(option)]
            for number, option in enumerate(options)
        ]

    async def _score(self, prompt: list[int], token: int, ranked: bool, slot: int) -> tuple[Scored, TopLogProbs]:
        if not ranked:
            entries = (await self._force(prompt, token, SEARCH_TOP_KS[0], slot)).probabilities
            with self.client.parsing():
                if entries and entries[0]["id"] == token:
                    return Scored(checked(entries[0]["logprob"])), _top_of(entries[0])
        # A rank, or a token that ends inside a character, can only be read from a top-k that reaches it.
        for top_k in SEARCH_TOP_KS:
            top = await self.top_log_probs(prompt, top_k, slot)
            if scored := _find(top, token, ranked, top_k):
                return scored, top
        raise RunError(f"{self.client.origin} has no token {token}. Check that it still serves this model.")

    async def tokenize(self, text: str, add_special: bool) -> list[int] | None:
        body = {"content": text, "add_special": add_special, "parse_special": True}
        return (await self.try_own_route("tokenize", body)).get("tokens")

    async def detokenize(self, tokens: list[int]) -> str | None:
        if self.is_native:  # The route fails on a token that the model does not have.
            return (await self.try_own_route("detokenize", {"tokens": tokens})).get("content", "")
        if not self._pieces:
            output = await self._force(LETTER, LETTER, SEARCH_TOP_KS[-1], 0)
            with self.client.parsing():
                self._pieces = {entry["id"]: entry["token"] for entry in output.probabilities[0]["top_logprobs"]}
        return "".join(self._pieces.get(token, "\ufffd") for token in tokens)

    async def apply_template(
        self, messages: list[Message], tools: Sequence[Json] = (), thinking: bool = False
    ) -> str | None:
        body = {"model": self.endpoint.model} | chat_body(messages, tools, thinking)
        try:
            return (await self.client.request(f"{self.endpoint.root}/apply-template", body, 0)).get("prompt")
        except RefusedError as error:
            if self.is_native and error.status in (400, 500):
                raise BrokenTemplateError(str(error).rstrip(".")) from None
            if error.is_busy:
                raise
            return None  # A proxy may hide the route.


def _top_of(entry: Json) -> TopLogProbs:
    return TopLogProbs.of([(other["id"], other["logprob"]) for other in entry["top_logprobs"]])


def _find(top: TopLogProbs, token: int, ranked: bool, top_k: int) -> Scored | None:
    """Look a token up. Its rank is sure only if the list goes on past its ties, or is the whole vocabulary."""
    matches = top.log_probs[top.tokens == token]
    if not len(matches) or (ranked and matches[0] == top.log_probs[-1] and len(top.tokens) >= top_k):
        return None
    return Scored(float(matches[0]), int((top.log_probs >= matches[0]).sum()) if ranked else None)
