"""The two backends for a server: one that sends it the original's own prompts, and one that can only send chats."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Self

import torch

from prunelab.data.chat import Message
from prunelab.errors import RunError
from prunelab.evaluate.backend import (
    PARSED_CALL,
    Capability,
    Completion,
    Decoding,
    OptionScores,
    Query,
    ReferenceReply,
    Reply,
    TeacherForced,
)
from prunelab.evaluate.kl import SampledDistributions, TokenDivergence
from prunelab.evaluate.prompts import ENDS_OF_ANSWER, Prompter, end_of_answer
from prunelab.files import Json, seed_from
from prunelab.probe.backends.scoring import gold_ranks, scoring_start
from prunelab.probe.servers.client import Client, Endpoint
from prunelab.probe.servers.completions import GREEDY, NO_DEFAULTS, prompt_tokens
from prunelab.probe.servers.dialect import chat_body
from prunelab.probe.servers.vocabulary import ServerVocabulary

MAX_REREAD_CHARACTERS = 6000  # To read a longer passage in several slots would cost more than idle ones do.
SEEDS = 2**31  # Every server takes a seed below this. llama.cpp reads 2**32 - 1 as "random".
# Each server has its own names for these. A strict one refuses them, and is then asked with fewer.
NO_PENALTY = NO_DEFAULTS | {"repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0, "mirostat": 0}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
EXTRAS: tuple[Json, ...] = (NO_PENALTY | NO_THINKING | {"reasoning_effort": "none"}, NO_PENALTY | NO_THINKING, {})
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
QUESTION: Message = {"role": "user", "content": "a"}
PREFILL: Message = {"role": "assistant", "content": "a a a a"}
PREFILL_TOKENS = (3, 4)  # It is 3 if the template's last space joins the first letter. A closed turn would add more.


class ServerBackend:
    batches_queries = True

    def __init__(self, vocabulary: ServerVocabulary, mismatches: list[str]) -> None:
        self.vocabulary, self.dialect, self.mismatches = vocabulary, vocabulary.dialect, mismatches
        self.client, self.capabilities = self.dialect.client, self.dialect.capabilities
        if not vocabulary.is_shared:
            self.capabilities -= {"distributions", "references"}
        if not vocabulary.has_tokens:
            self.capabilities -= {"scores", "ranks"}

    def answer(self, queries: Sequence[Query], prompter: Prompter, decoding: Decoding) -> list[Reply]:
        async def answer_group(group: list[Query], slot: int) -> list[Reply]:
            return [await self._answer(query, prompter, decoding, slot) for query in group]

        groups = self.client.map(answer_group, _groups(queries, self.dialect.slots), self.dialect.slots)
        return [reply for group in groups for reply in group]

    async def _answer(self, query: Query, prompter: Prompter, decoding: Decoding, slot: int) -> Reply:
        async def generate(prompt: list[int] | str, options: Json) -> Completion:
            own = {} if decoding.free else {"stop": list(ENDS_OF_ANSWER)}
            own |= self.dialect.with_special_tokens if prompter.keeps_special_tokens else {}
            output = await self.dialect.generate(prompt, decoding.budget, slot, own | options)
            text = output.text
            if output.tokens is not None and self.vocabulary.is_shared:
                text = prompter.decode_whole(output.tokens)
            elif output.tokens and prompter.keeps_special_tokens:
                text = await self.dialect.detokenize(output.tokens[: -1 if output.ended else None]) or text
            return Completion(text, output.ended) if decoding.free else short_answer(text, output.ended)

        prompt = await self.vocabulary.prompt(query.prompt)
        greedy = await generate(prompt, {})
        sampling = self.dialect.sampling | {"top_p": decoding.top_p}
        seeds = [seed_from(decoding.seed, query.id, sample) % SEEDS for sample in range(decoding.samples)]
        samples = [(await generate(prompt, sampling | {"seed": seed})).text for seed in seeds]
        scores = await self._score(query, prompter, slot) if query.options and "scores" in self.capabilities else None
        # The second prompt comes last, since it takes the first one's place in the cache.
        listed = await generate(await self.vocabulary.prompt(query.listed), {}) if query.listed else None
        return Reply(greedy, listed, scores, samples=samples)

    async def _score(self, query: Query, prompter: Prompter, slot: int) -> OptionScores:
        prompt = await self.vocabulary.encode(query.prompt)
        joined = [await self.vocabulary.encode(prompter.joined(query.prompt, option)) for option in query.options]
        fork = scoring_start(prompt, joined)
        gold = joined[query.gold]
        rows = await self.dialect.score(prompt[:fork], [tokens[fork:] for tokens in joined], query.gold, slot)
        sums = [sum(token.log_prob for token in row) for row in rows]
        lengths = list(map(len, rows))
        start = scoring_start(prompt, [gold])
        answer = rows[query.gold][start - fork :]
        ranks = [token.rank for token in answer if token.rank is not None]
        if len(ranks) < len(answer):
            return OptionScores(sums, lengths, None)
        first_token = await self.vocabulary.decode(gold[start])
        return OptionScores(sums, lengths, gold_ranks(first_token, ranks, [token.log_prob for token in answer]))

    def generate_reference(self, prompts: Sequence[list[int]], budget: int) -> list[ReferenceReply]:
        async def generate_one(prompt: list[int], slot: int) -> ReferenceReply:
            output = await self.dialect.greedy_tokens(prompt, budget, slot)
            reply = output.tokens or []
            rows = [await self.dialect.distribution_after(prompt + reply[:index], slot) for index in range(len(reply))]
            return ReferenceReply(prompt, reply, SampledDistributions.joined(rows), output.ended)

        return self.client.map(generate_one, prompts, self.dialect.slots)

    def teacher_force(self, references: Sequence[ReferenceReply], budget: int) -> list[TeacherForced]:
        async def force_one(reference: ReferenceReply, slot: int) -> TeacherForced:
            on_host = SampledDistributions(*(column.cpu() for column in reference.distributions))
            by_position = await self.dialect.divergences(replace(reference, distributions=on_host), slot)
            divergence = TokenDivergence(*map(torch.cat, zip(*by_position, strict=True)))
            prompt, reply = reference.prompt, list(reference.reply)
            if departures := (~divergence.same_top).nonzero().flatten().tolist():
                reply = [*reply[: departures[0]], int(divergence.top[departures[0]])]
            # The server is asked, because a file that names the wrong end token really does run on.
            ended = await self.dialect.ends_turn(prompt + reply[:-1], reply[-1], slot)
            if ended or len(reply) >= budget:
                return TeacherForced(divergence, reply, ended)
            rest = await self.dialect.greedy_tokens(prompt + reply, budget - len(reply), slot)
            return TeacherForced(divergence, reply + (rest.tokens or []), rest.ended)

        return self.client.map(force_one, references, self.dialect.slots)


def _call_as_text(call: Json) -> str:
    """Write a call that the server has parsed, so that it is read like one in any other reply."""
    return PARSED_CALL + json.dumps({key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False)


def short_answer(text: str, ended: bool, ends: str = ENDS_OF_ANSWER) -> Completion:
    end = end_of_answer(text, ends)
    return Completion(text[:end].strip(), ended or end is not None)


def _groups(queries: Sequence[Query], slots: int) -> list[list[Query]]:
    """Group neighbours on one passage, so that they share a slot's cache, unless that would leave other slots idle."""
    groups = []
    for passage, neighbours in groupby(queries, key=lambda query: query.passage):
        members = list(neighbours)
        size = math.ceil(len(queries) / slots) if passage else 1
        size = len(members) if len(passage) > MAX_REREAD_CHARACTERS else size
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    return groups


class ChatBackend:
    """A server that puts its own template round every prompt. It gives text, and nothing else."""

    capabilities: frozenset[Capability] = frozenset()
    batches_queries = True

    def __init__(self, client: Client, endpoint: Endpoint, extras: Json, note: Callable[[str], None]) -> None:
        self.client = client
        self.path = f"{endpoint.api}/chat/completions"
        self.note = note
        self.common = {"model": endpoint.model, "max_tokens": 1} | GREEDY | extras
        self.prefill_options: Json | None = None  # These make the server continue a prefilled reply.
        self.mismatches: list[str] = []

    @classmethod
    async def detect(cls, client: Client, endpoint: Endpoint, prompter: Prompter, note: Callable[[str], None]) -> Self:
        for extras in EXTRAS:
            server = cls(client, endpoint, extras, note)
            if await client.attempt(server.path, server.common | {"messages": [QUESTION]}):
                break
        read = await server.count_tokens(QUESTION["content"])  # If it took none of them, this raises with its reason.
        if read:
            for options in ({}, CONTINUE):
                reply = await client.attempt(server.path, server.common | {"messages": [QUESTION, PREFILL]} | options)
                if (prompt_tokens(reply) or 0) - read in PREFILL_TOKENS:
                    server.prefill_options = options
                    break
        expected = len(prompter.encode([prompter.conversation([QUESTION["content"]])])[0])
        # Its count of tokens is all that it shows of its template, and may leave out a BOS.
        if read and prompter.tokenizer.chat_template and abs(read - expected) > 1:
            server.mismatches.append(
                f"its chat template makes a one-word chat {read} tokens long, and the original's makes it {expected}"
            )
        prefill = "It continues a prefilled reply."
        if server.prefill_options is None:
            prefill = "It was not seen to continue a prefilled reply, so it writes each reply from the start."
        note(
            "The server puts its own chat template round each prompt, and may keep a repetition penalty of "
            f"its own. {prefill} Only its text can be measured."
        )
        return server

    async def count_tokens(self, text: str) -> int | None:
        body = self.common | {"messages": [{"role": "user", "content": text}]}
        return prompt_tokens(await self.client.request(self.path, body))

    def answer(self, queries: Sequence[Query], prompter: Prompter, decoding: Decoding) -> list[Reply]:
        async def answer_one(query: Query, slot: int) -> Reply:
            greedy = await self._generate(query.messages, prompter, decoding, query.tools)
            listed = await self._generate(query.listed_messages, prompter, decoding) if query.listed else None
            return Reply(greedy, listed)

        return self.client.map(answer_one, queries, self.client.settings.concurrency)

    async def _generate(
        self, messages: Sequence[Message], prompter: Prompter, decoding: Decoding, tools: Sequence[Json] = ()
    ) -> Completion:
        if not messages:
            raise RunError(f"{self.client.origin} takes only chats, and this prompt is not one. Use another server.")
        prefill = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
        options: Json = {"messages": list(messages), "max_tokens": decoding.budget}
        is_continued = bool(prefill) and self.prefill_options is not None
        if is_continued:
            options |= self.prefill_options or {}
        elif messages[-1]["role"] == "assistant":  # The model needs room to write the prefill itself.
            options = {"messages": list(messages[:-1]), "max_tokens": decoding.budget + prompter.lengths([prefill])[0]}
        body = self.common | options
        if tools or prompter.thinking:
            chat = chat_body(messages, tools, prompter.thinking)
            body |= {key: value for key, value in chat.items() if key == "tools" or key in body}
        if prompter.thinking:
            body.pop("reasoning_effort", None)
        reply = await self.client.request(self.path, body)
        with self.client.first_choice(reply, options["max_tokens"]) as (choice, ended):
            message = choice["message"]
            text = (message["content"] or "") + "".join(map(_call_as_text, message.get("tool_calls") or []))
            thought = message.get("reasoning") or message.get("reasoning_content")
        if thought and prompter.thinking:
            text = f"<think>{thought}</think>{text}" if text or ended else f"<think>{thought}"
        elif thought:
            self.note("The served model thinks before it answers, which uses up its tokens. Turn that off there.")
        if prefill and text.lstrip().startswith(prefill):
            text = text.lstrip().removeprefix(prefill)
        elif prefill and not is_continued and not decoding.free:  # No quote is open, so a quote does not end it.
            return short_answer(text.lstrip(), ended, "\n")
        return Completion(text, ended) if decoding.free else short_answer(text, ended)

    def generate_reference(self, prompts: Sequence[list[int]], budget: int) -> list[ReferenceReply]:
        raise NotImplementedError("A chat server gives no distributions.")

    def teacher_force(self, references: Sequence[ReferenceReply], budget: int) -> list[TeacherForced]:
        raise NotImplementedError("A chat server gives no distributions.")
