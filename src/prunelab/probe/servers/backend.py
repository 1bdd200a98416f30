"""The backend for a server that continues the dense model's own prompt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from prunelab.evaluate.distributions import Distributions, TokenGaps
from prunelab.files import seed_from
from prunelab.probe.backends.base import (
    Capability,
    Completion,
    Decoding,
    Followed,
    OptionScores,
    Query,
    Reference,
    Reply,
)
from prunelab.probe.backends.scoring import gold_ranks, scoring_start
from prunelab.probe.prompts import ENDS_OF_ANSWER, Prompter, common_length, end_of_answer
from prunelab.probe.servers.client import Client, in_lanes
from prunelab.probe.servers.dialect import Continuation, Dialect, Prompt, Sampling
from prunelab.probe.servers.vocabulary import ServerVocabulary

SEEDS = 2**31  # what every server takes; llama.cpp reads 2**32 - 1 as "random"


class ServerBackend:
    batches_queries = True

    def __init__(self, client: Client, dialect: Dialect, vocabulary: ServerVocabulary, mismatches: list[str]) -> None:
        self.client, self.dialect, self.vocabulary, self.mismatches = client, dialect, vocabulary, mismatches
        lost: set[Capability] = set() if vocabulary.is_shared else {"distributions"}
        if not vocabulary.has_tokens:
            lost |= {"scores", "ranks"}
        self.capabilities = dialect.capabilities - lost

    def answer(
        self,
        queries: Sequence[Query],
        prompter: Prompter,
        decoding: Decoding,
        after_step: Callable[[], None] = lambda: None,
    ) -> list[Reply]:
        async def answer_group(group: list[Query], lane: int) -> list[Reply]:
            return [await self._answer(query, prompter, decoding, lane) for query in group]

        work = in_lanes(_groups(queries, self.dialect.lanes), answer_group, self.dialect.lanes)
        return [reply for group in self.client.wait(work, after_step) for reply in group]

    async def _answer(self, query: Query, prompter: Prompter, decoding: Decoding, lane: int) -> Reply:
        async def say(prompt: Prompt, sampling: Sampling | None = None) -> Completion:
            stops = "" if decoding.free else ENDS_OF_ANSWER
            said = await self.dialect.generate(prompt, decoding.budget, lane, stops, sampling)
            is_ours = said.tokens is not None and self.vocabulary.is_shared
            text = prompter.decode_whole(said.tokens or []) if is_ours else said.text
            return Completion(text, said.ended) if decoding.free else short_answer(text, said.ended)

        prompt = await self.vocabulary.prompt(query.prompt, prompter)
        greedy = await say(prompt)
        seeds = [seed_from(decoding.seed, query.id, sample) % SEEDS for sample in range(decoding.samples)]
        samples = [(await say(prompt, Sampling(decoding.top_p, seed))).text for seed in seeds]
        scores = await self._score(query, prompter, lane) if query.options and "scores" in self.capabilities else None
        # Last, since it takes the first prompt's place in the cache.
        listed = await say(await self.vocabulary.prompt(query.listed, prompter)) if query.listed else None
        return Reply(greedy, listed, scores, samples=samples)

    async def _score(self, query: Query, prompter: Prompter, lane: int) -> OptionScores:
        texts = [query.prompt, *(prompter.joined(query.prompt, option) for option in query.options)]
        prompt, *wholes = await self.vocabulary.encode(texts, prompter)
        fork = scoring_start(prompt, wholes)
        has_ranks, gold = "ranks" in self.capabilities, wholes[query.gold]
        options = [Continuation(whole[fork:], has_ranks and place == query.gold) for place, whole in enumerate(wholes)]
        rows = await self.dialect.score(prompt[:fork], options, lane)
        sums, lengths = [sum(each.log_prob for each in row) for row in rows], list(map(len, rows))
        start = min(common_length([prompt, gold]), len(gold) - 1)
        answer = rows[query.gold][start - fork :]
        ranks = [each.rank for each in answer if each.rank is not None]
        if len(ranks) < len(answer):
            return OptionScores(sums, lengths, None)
        first_token = await self.vocabulary.spell(gold[start], prompter)
        return OptionScores(sums, lengths, gold_ranks(first_token, ranks, [each.log_prob for each in answer]))

    def teacher_force(
        self, references: Sequence[Reference], budget: int, after_step: Callable[[], None] = lambda: None
    ) -> list[Followed]:
        work = in_lanes(references, lambda each, lane: self._follow(each, budget, lane), self.dialect.lanes)
        return self.client.wait(work, after_step)

    async def _follow(self, reference: Reference, budget: int, lane: int) -> Followed:
        prompt, dense = reference.prompt, Distributions(*(each.cpu() for each in reference.distributions))
        places = await self.dialect.gaps(replace(reference, distributions=dense), lane)
        gaps = TokenGaps(*map(torch.cat, zip(*places, strict=True)))
        reply = list(reference.reply)
        if departures := (~gaps.same_top).nonzero().flatten().tolist():
            reply = [*reply[: departures[0]], int(gaps.top[departures[0]])]
        # The server is asked, because a file that names the wrong end token really does run on.
        ended = await self.dialect.ends_turn(prompt + reply[:-1], reply[-1], lane)
        if not ended and len(reply) < budget:
            rest, ended = await self.dialect.greedy_tokens(prompt + reply, budget - len(reply), lane)
            reply += rest
        return Followed(gaps, reply, ended)


def short_answer(text: str, ended: bool, ends: str = ENDS_OF_ANSWER) -> Completion:
    end = end_of_answer(text, ends)
    return Completion(text[:end].strip(), ended or end is not None)


def _groups(queries: Sequence[Query], lanes: int) -> list[list[Query]]:
    """Neighbours on one passage share a lane, and so its cache, unless that would leave other lanes idle."""
    groups, most = [], math.ceil(len(queries) / lanes)
    for passage, each in groupby(queries, key=lambda query: query.passage):
        members, size = list(each), most if passage else 1
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    return groups
