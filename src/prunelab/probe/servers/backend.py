"""The backend for a server that continues the original model's own prompt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from prunelab.evaluate.divergence import Distributions, TokenGaps
from prunelab.files import Json, seed_from
from prunelab.probe.backends.base import Completion, Decoding, Followed, OptionScores, Query, Reference, Reply
from prunelab.probe.backends.scoring import gold_ranks, scoring_start
from prunelab.probe.prompts import ENDS_OF_ANSWER, Prompter, end_of_answer
from prunelab.probe.servers.vocabulary import ServerVocabulary

SEEDS = 2**31  # Every server takes a seed below this. llama.cpp reads 2**32 - 1 as "random".


class ServerBackend:
    batches_queries = True

    def __init__(self, vocabulary: ServerVocabulary, mismatches: list[str]) -> None:
        self.vocabulary, self.dialect, self.mismatches = vocabulary, vocabulary.dialect, mismatches
        self.client, self.capabilities = self.dialect.client, self.dialect.capabilities
        if not vocabulary.is_shared:
            self.capabilities -= {"distributions"}
        if not vocabulary.has_tokens:
            self.capabilities -= {"scores", "ranks"}

    def answer(
        self,
        queries: Sequence[Query],
        prompter: Prompter,
        decoding: Decoding,
        after_step: Callable[[], None] = lambda: None,
    ) -> list[Reply]:
        async def answer_group(group: list[Query], slot: int) -> list[Reply]:
            return [await self._answer(query, prompter, decoding, slot) for query in group]

        groups = self.client.map(answer_group, _groups(queries, self.dialect.slots), self.dialect.slots, after_step)
        return [reply for group in groups for reply in group]

    async def _answer(self, query: Query, prompter: Prompter, decoding: Decoding, slot: int) -> Reply:
        async def generate(prompt: list[int] | str, options: Json) -> Completion:
            stops = {} if decoding.free else {"stop": list(ENDS_OF_ANSWER)}
            output = await self.dialect.generate(prompt, decoding.budget, slot, stops | options)
            has_our_tokens = output.tokens is not None and self.vocabulary.is_shared
            text = prompter.decode_whole(output.tokens or []) if has_our_tokens else output.text
            return Completion(text, output.ended) if decoding.free else short_answer(text, output.ended)

        prompt = await self.vocabulary.prompt(query.prompt)
        greedy, sampling = await generate(prompt, {}), self.dialect.sampling | {"top_p": decoding.top_p}
        seeds = [seed_from(decoding.seed, query.id, sample) % SEEDS for sample in range(decoding.samples)]
        samples = [(await generate(prompt, sampling | {"seed": seed})).text for seed in seeds]
        scores = await self._score(query, prompter, slot) if query.options and "scores" in self.capabilities else None
        # The second prompt comes last, since it takes the first one's place in the cache.
        listed = await generate(await self.vocabulary.prompt(query.listed), {}) if query.listed else None
        return Reply(greedy, listed, scores, samples=samples)

    async def _score(self, query: Query, prompter: Prompter, slot: int) -> OptionScores:
        prompt = await self.vocabulary.encode(query.prompt)
        joined = [await self.vocabulary.encode(prompter.joined(query.prompt, option)) for option in query.options]
        fork, gold = scoring_start(prompt, joined), joined[query.gold]
        rows = await self.dialect.score(prompt[:fork], [tokens[fork:] for tokens in joined], query.gold, slot)
        sums, lengths = [sum(token.log_prob for token in row) for row in rows], list(map(len, rows))
        start = scoring_start(prompt, [gold])
        answer = rows[query.gold][start - fork :]
        ranks = [token.rank for token in answer if token.rank is not None]
        if len(ranks) < len(answer):
            return OptionScores(sums, lengths, None)
        first_token = await self.vocabulary.decode(gold[start])
        return OptionScores(sums, lengths, gold_ranks(first_token, ranks, [token.log_prob for token in answer]))

    def teacher_force(
        self, references: Sequence[Reference], budget: int, after_step: Callable[[], None] = lambda: None
    ) -> list[Followed]:
        async def force_one(reference: Reference, slot: int) -> Followed:
            on_host = Distributions(*(column.cpu() for column in reference.distributions))
            by_position = await self.dialect.divergences(replace(reference, distributions=on_host), slot)
            gaps = TokenGaps(*map(torch.cat, zip(*by_position, strict=True)))
            prompt, reply = reference.prompt, list(reference.reply)
            if departures := (~gaps.same_top).nonzero().flatten().tolist():
                reply = [*reply[: departures[0]], int(gaps.top[departures[0]])]
            # The server is asked, because a file that names the wrong end token really does run on.
            ended = await self.dialect.ends_turn(prompt + reply[:-1], reply[-1], slot)
            if ended or len(reply) >= budget:
                return Followed(gaps, reply, ended)
            rest = await self.dialect.greedy_tokens(prompt + reply, budget - len(reply), slot)
            return Followed(gaps, reply + (rest.tokens or []), rest.ended)

        return self.client.map(force_one, references, self.dialect.slots, after_step)


def short_answer(text: str, ended: bool, ends: str = ENDS_OF_ANSWER) -> Completion:
    end = end_of_answer(text, ends)
    return Completion(text[:end].strip(), ended or end is not None)


def _groups(queries: Sequence[Query], slots: int) -> list[list[Query]]:
    """Group neighbours on one passage, so that they share a slot's cache, unless that would leave other slots idle."""
    groups = []
    for passage, neighbours in groupby(queries, key=lambda query: query.passage):
        members, size = list(neighbours), math.ceil(len(queries) / slots) if passage else 1
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    return groups
