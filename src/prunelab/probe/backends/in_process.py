"""A transformers model in this process, read through a tree of shared tokens."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch

from prunelab.files import seed_from
from prunelab.models.language import LanguageModel
from prunelab.probe.backends.base import Completion, Decoding, OptionScores, Query, Reply
from prunelab.probe.backends.branching import BranchingReader, reader_for
from prunelab.probe.backends.decoding import Beams, Path, decode
from prunelab.probe.backends.tree import Node, PlainReader
from prunelab.probe.prompts import Prompter, common_length, stop_tokens
from prunelab.results.probe import GoldRanks

SCORED_AT_A_TIME = 256
QUESTIONS_A_ROW = 16


class InProcess:
    def __init__(self, model: LanguageModel, reader: PlainReader | None = None) -> None:
        self.reader = reader or reader_for(model.module)
        self.stops = frozenset(stop_tokens(model.tokenizer, model.module))

    @property
    def batches_queries(self) -> bool:
        return isinstance(self.reader, BranchingReader)

    def answer(
        self,
        queries: Sequence[Query],
        prompter: Prompter,
        decoding: Decoding,
        after_step: Callable[[], None] = lambda: None,
    ) -> list[Reply]:
        """The queries of one call are alike: all have options or none, and a second prompt or none."""
        rows, starts = self.begin(queries, prompter.encode([query.prompt for query in queries]))
        listed = [query.listed for query in queries if query.listed]
        shown = [self.reader.node(*pair) for pair in zip(rows, prompter.encode(listed), strict=True)] if listed else []
        scores = []
        if queries[0].options:
            with self.reader.scratch([node.parent for node in starts + shown if node.parent]):
                scores = self._score(queries, prompter, rows, starts, after_step)
        greedy, prompted = [Path(start) for start in starts], [Path(start) for start in shown]
        searches = [Beams(start, decoding.beams) for start in starts] if decoding.beams else []
        samples = [
            [Path(start, np.random.default_rng(seed_from(decoding.seed, each.id, n))) for n in range(decoding.samples)]
            for start, each in zip(starts, queries, strict=True)
        ]
        paths = [*greedy, *prompted, *(path for each in samples for path in each)]
        decode(self.reader, paths, searches, self.stops, decoding.budget, decoding.top_p, after_step)

        def said(path: Path) -> Completion:
            return Completion(prompter.decode(path.tokens), path.ended)

        return [
            Reply(
                said(greedy[place]),
                said(prompted[place]) if prompted else None,
                scores[place] if scores else None,
                [prompter.decode(tokens) for tokens in searches[place].outputs] if searches else [],
                [prompter.decode(path.tokens) for path in samples[place]],
            )
            for place in range(len(queries))
        ]

    def begin(self, queries: Sequence[Query], prompts: Sequence[list[int]]) -> tuple[list[int], list[Node]]:
        """Start a new tree. Returns each prompt's row of the cache, and its last token."""
        groups: list[list[list[int]]] = []
        for _, members in groupby(zip(queries, prompts, strict=True), key=lambda pair: pair[0].passage):
            shared = [prompt for _, prompt in members]
            groups += [shared[start : start + QUESTIONS_A_ROW] for start in range(0, len(shared), QUESTIONS_A_ROW)]
        self.reader.begin(groups)
        rows = [row for row, group in enumerate(groups) for _ in group]
        return rows, [self.reader.node(row, prompt) for row, prompt in zip(rows, prompts, strict=True)]

    def _score(
        self,
        queries: Sequence[Query],
        prompter: Prompter,
        rows: Sequence[int],
        starts: Sequence[Node],
        after_step: Callable[[], None],
    ) -> list[OptionScores]:
        options: list[list[list[Node]]] = []
        answers: list[list[Node]] = []
        for query, row, start in zip(queries, rows, starts, strict=True):
            prompt = start.tokens()
            wholes = prompter.encode([prompter.joined(query.prompt, each) for each in query.options])
            # If a token spans the join, all options are scored from where the first of them parts from the prompt.
            fork = self.reader.node(row, prompt[: min(common_length([prompt, *wholes]), min(map(len, wholes)) - 1)])
            options.append([fork.extended(whole[fork.position + 1 :]).path(fork) for whole in wholes])
            own_start = common_length([prompt, wholes[query.gold]]) - fork.position - 1
            answers.append(options[-1][query.gold][own_start:] or options[-1][query.gold][-1:])
        log_prob, rank = self._token_scores(
            [node for each in options for option in each for node in option], answers, after_step
        )
        scores = []
        for paths, answer in zip(options, answers, strict=True):
            ranks = [rank[node] for node in answer]
            gold = GoldRanks(
                first_token=prompter.tokenizer.decode([answer[0].token]),
                first_rank=ranks[0],
                first_probability=float(np.exp(log_prob[answer[0]])),
                parting_rank=next((each for each in ranks if each > 1), 1),
                worst_rank=max(ranks),
                log_probability=sum(log_prob[node] for node in answer),
            )
            sums = [sum(log_prob[node] for node in path) for path in paths]
            scores.append(OptionScores(sums, [len(path) for path in paths], gold))
        return scores

    def _token_scores(
        self, nodes: list[Node], answers: list[list[Node]], after_step: Callable[[], None]
    ) -> tuple[dict[Node, float], dict[Node, int]]:
        """Each node's log-probability after its parent, and the ranks of the answers' nodes."""
        children: dict[Node, list[Node]] = {}
        for node in dict.fromkeys(nodes):
            assert node.parent is not None
            children.setdefault(node.parent, []).append(node)
        parents, ranked = list(children), {node for answer in answers for node in answer}
        log_prob: dict[Node, float] = {}
        rank: dict[Node, int] = {}
        for start in range(0, len(parents), SCORED_AT_A_TIME):
            part = parents[start : start + SCORED_AT_A_TIME]
            table = self.reader.log_probs(part)
            cells = [(row, child) for row, parent in enumerate(part) for child in children[parent]]
            values = table[[row for row, _ in cells], [child.token for _, child in cells]].clamp(min=-1e30)
            log_prob |= dict(zip((child for _, child in cells), values.tolist(), strict=True))
            golden = [(row, child) for row, child in cells if child in ranked]
            # A tie counts against the answer, so that a flat distribution does not rank everything first.
            counts = [(table[row] >= table[row, child.token]).count_nonzero() for row, child in golden]
            rank |= dict(
                zip((child for _, child in golden), torch.stack(counts).tolist() if counts else [], strict=True)
            )
            after_step()
        return log_prob, rank
