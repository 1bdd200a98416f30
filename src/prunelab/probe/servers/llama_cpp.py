"""llama.cpp's server, through its own routes or through the OpenAI ones alone.

It gives no probabilities for a prompt, so a continuation is read one token a request, on the slot's cache. The token
is forced by a bias, which leaves the reported probabilities raw. A token grammar does the same in one request, but
cannot take every token.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from prunelab.data.chat import Message
from prunelab.evaluate.distributions import Distributions, TokenGaps
from prunelab.files import Json
from prunelab.probe.backends.base import Capability, Reference
from prunelab.probe.servers.address import Endpoint
from prunelab.probe.servers.client import Client, RefusedError, is_transient
from prunelab.probe.servers.dialect import (
    BrokenTemplateError,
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

# A listing to compare grows with the dense model's tail. Most places need few tokens, and a few need thousands.
FEWEST, PER_TAIL, MOST = 256, 50_000, 16_384
UNSEEN = 0.02  # of the dense model's probability; a listing that misses more is asked for again at its widest
WIDTHS = (256, 8192, 1 << 20)  # of listings that look for one token; the last is any whole vocabulary
FORCE = 1e4
LETTER = "a"  # a whole character in every vocabulary, to force where the token that is written does not matter
# Naming the samplers turns off all the others, whatever the server was started with.
PLAIN = {"mirostat": 0, "ignore_eos": False, "backend_sampling": False, "post_sampling_probs": False, "min_keep": 0}
GREEDY = {"samplers": ["top_k"], "top_k": 1}
# The server parses even a plain completion, and fails on the broken UTF-8 that a damaged model writes.
NO_PARSING = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}
TEMPLATE_FAILURES = (400, 500)  # HTTP statuses
FIELDS = ["content", "tokens", "stop_type", "tokens_predicted", "completion_probabilities"]


@dataclass(frozen=True)
class _Output:
    generated: Generated
    places: list[Json]  # none for a token that ends inside a character


class LlamaCpp:
    capabilities: frozenset[Capability] = frozenset({"scores", "ranks", "samples", "distributions"})

    def __init__(self, client: Client, endpoint: Endpoint, extras: Json) -> None:
        self.client, self.endpoint, self.extras = client, endpoint, extras
        self.is_native, self.has_slots, self.lanes = False, False, client.settings.concurrency
        self._pieces: dict[int, str] = {}

    @classmethod
    async def found(cls, client: Client, endpoint: Endpoint) -> Self | None:
        """If the server forces a token, and reports its probability all the same."""
        for extras in (NO_PARSING, {}):
            server = cls(client, endpoint, extras)
            trial = server._body(LETTER, 1, 0, {"n_probs": 1, "logit_bias": [[LETTER, FORCE]]})
            if reply := await client.attempt(f"{endpoint.api}/completions", trial):
                break
        try:
            place = (reply or {})["choices"][0]["logprobs"]["content"][0]
            if place["token"].strip() != LETTER or "id" not in place["top_logprobs"][0]:
                return None
        except (LookupError, TypeError):
            return None
        checked(place["logprob"])
        native = await client.attempt(f"{endpoint.root}/completion", trial | {"return_tokens": True})
        server.is_native = bool(native and native.get("tokens"))
        if slots := (await client.attempt(f"{endpoint.root}/props") or {}).get("total_slots"):
            # Two lanes in one slot would wipe each other's cache at every token.
            server.has_slots, server.lanes = True, min(server.lanes, slots)
        return server

    def _body(self, prompt: Prompt, budget: int, lane: int, options: Json) -> Json:
        body = {"model": self.endpoint.model, "prompt": prompt, "max_tokens": budget, "cache_prompt": True}
        slot = {"id_slot": lane} if self.has_slots else {}
        return body | slot | self.extras | PLAIN | GREEDY | {"n_probs": 0} | options

    async def _complete(self, prompt: Prompt, budget: int, lane: int, options: Json) -> _Output:
        body = self._body(prompt, budget, lane, options)
        if self.is_native:
            body |= {"return_tokens": True, "response_fields": FIELDS}
            reply = await self.client.post(f"{self.endpoint.root}/completion", body)
            with parsing_reply(self.client.origin):
                generated = Generated(reply["content"], reply["stop_type"] in ("eos", "word"), reply["tokens"])
                places, written = reply.get("completion_probabilities", []), reply["tokens_predicted"]
        else:
            reply = await self.client.post(f"{self.endpoint.api}/completions", body)
            with parsing_reply(self.client.origin):
                choice, written = reply["choices"][0], reply["usage"]["completion_tokens"]
                places = (choice["logprobs"] or {}).get("content", [])
                tokens = [place["id"] for place in places] if len(places) == written else None
                generated = Generated(choice["text"], choice["finish_reason"] == "stop", tokens)
        require_room(generated.ended, written, budget)
        return _Output(generated, places)

    async def generate(
        self, prompt: Prompt, budget: int, lane: int, stops: str = "", sampling: Sampling | None = None
    ) -> Generated:
        options: Json = {"stop": list(stops)}
        if sampling:
            options |= {"samplers": ["top_p"], "top_p": sampling.top_p, "seed": sampling.seed}
        return (await self._complete(prompt, budget, lane, options)).generated

    async def greedy_tokens(self, prompt: list[int], budget: int, lane: int) -> tuple[list[int], bool]:
        said = (await self._complete(prompt, budget, lane, {"n_probs": int(not self.is_native)})).generated
        if said.tokens is not None:
            return said.tokens, said.ended
        tokens: list[int] = []  # the OpenAI route left out the parts of a character
        while len(tokens) < budget:
            step = await self._complete(prompt + tokens, 1, lane, {"n_probs": 1})
            tokens += step.generated.tokens or [int((await self.listing(prompt + tokens, 1, lane)).tokens[0])]
            if step.generated.ended:
                return tokens, True
        return tokens, False

    async def _forced(self, prompt: Prompt, token: int | str, width: int, lane: int) -> _Output:
        return await self._complete(prompt, 1, lane, {"n_probs": width, "logit_bias": [[token, FORCE]]})

    async def ends_turn(self, prompt: list[int], token: int, lane: int) -> bool:
        return (await self._forced(prompt, token, 0, lane)).generated.ended

    async def listing(self, prompt: list[int], width: int, lane: int) -> TopLogProbs:
        output = await self._forced(prompt, LETTER, width, lane)
        with parsing_reply(self.client.origin):
            return _listing_of(output.places[0])

    async def gaps(self, reference: Reference, lane: int) -> list[TokenGaps]:
        prompt, reply, rows = reference.prompt, reference.reply, reference.distributions.rows
        return [await self._gaps_at(prompt + reply[:at], rows(slice(at, at + 1)), lane) for at in range(len(reply))]

    async def _gaps_at(self, prompt: list[int], dense: Distributions, lane: int) -> TokenGaps:
        for width in sorted({min(MOST, FEWEST + int(PER_TAIL * dense.tail.item())), MOST}):
            gaps = (await self.listing(prompt, width, lane)).gaps(dense)
            if gaps.unseen.item() <= UNSEEN:
                break
        return gaps

    async def score(self, prompt: list[int], continuations: Sequence[Continuation], lane: int) -> list[list[Scored]]:
        seen: dict[tuple[int, ...], TopLogProbs] = {}  # options that begin alike share requests
        scores = []
        for tokens, ranked in continuations:
            row = []
            for place, token in enumerate(tokens):
                before = tuple(tokens[:place])
                scored = _find(seen[before], token, ranked, WIDTHS[0]) if before in seen else None
                if not scored:
                    scored, listing = await self._score(prompt + tokens[:place], token, ranked, lane)
                    seen.setdefault(before, listing)
                row.append(scored)
            scores.append(row)
        return scores

    async def _score(self, prompt: list[int], token: int, ranked: bool, lane: int) -> tuple[Scored, TopLogProbs]:
        if not ranked and (places := (await self._forced(prompt, token, WIDTHS[0], lane)).places):
            with parsing_reply(self.client.origin):
                if places[0]["id"] == token:
                    return Scored(checked(places[0]["logprob"])), _listing_of(places[0])
        # A rank, or a token that ends inside a character, can only be read from a listing that reaches it.
        for width in WIDTHS:
            listing = await self.listing(prompt, width, lane)
            if scored := _find(listing, token, ranked, width):
                return scored, listing
        raise RefusedError(f"{self.client.origin} has no token {token}. Check that it still serves this model.", 200)

    async def tokenize(self, text: str, add_special: bool) -> list[int] | None:
        body = {"model": self.endpoint.model, "content": text, "add_special": add_special, "parse_special": True}
        return (await self.client.attempt(f"{self.endpoint.root}/tokenize", body) or {}).get("tokens")

    async def spell(self, tokens: list[int]) -> str | None:
        if self.is_native:
            body = {"model": self.endpoint.model, "tokens": tokens}
            # It fails on a token that it does not have.
            return (await self.client.attempt(f"{self.endpoint.root}/detokenize", body) or {}).get("content", "")
        if not self._pieces:
            output = await self._forced(LETTER, LETTER, WIDTHS[-1], 0)
            with parsing_reply(self.client.origin):
                self._pieces = {each["id"]: each["token"] for each in output.places[0]["top_logprobs"]}
        return "".join(self._pieces.get(token, "\ufffd") for token in tokens)

    async def templated(self, messages: list[Message]) -> str | None:
        body = {"model": self.endpoint.model, "messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
        try:
            return (await self.client.request(f"{self.endpoint.root}/apply-template", body, 0)).get("prompt")
        except RefusedError as error:
            if self.is_native and error.status in TEMPLATE_FAILURES:
                raise BrokenTemplateError(str(error).rstrip(".")) from None
            if is_transient(error.status) and error.status != 500:
                raise
            return None  # A proxy may hide the route.


def _listing_of(place: Json) -> TopLogProbs:
    return TopLogProbs.of([(each["id"], each["logprob"]) for each in place["top_logprobs"]])


def _find(listing: TopLogProbs, token: int, ranked: bool, width: int) -> Scored | None:
    """A rank is sure only if the listing goes on past the token's ties, or is the whole vocabulary."""
    own = listing.log_probs[listing.tokens == token]
    if not len(own) or (ranked and own[0] == listing.log_probs[-1] and len(listing.tokens) >= width):
        return None
    return Scored(float(own[0]), int((listing.log_probs >= own[0]).sum()) if ranked else None)
