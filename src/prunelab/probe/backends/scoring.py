"""The log-probabilities of given continuations, gathered on the device as the reader passes them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from prunelab.evaluate.backend import OptionScores, Query
from prunelab.evaluate.prompts import Prompter, common_length
from prunelab.hardware.devices import upload
from prunelab.probe.backends.decoding import ROWS_AT_A_TIME, require_finite
from prunelab.probe.backends.tree import Node
from prunelab.results.probe import GoldRanks


class OptionScorer:
    def __init__(self, queries: Sequence[Query], starts: Sequence[Node], prompter: Prompter) -> None:
        self.prompter = prompter
        self.options: list[list[list[Node]]] = []
        self.answers: list[list[Node]] = []  # These are the gold option's tokens after the prompt.
        for query, start in zip(queries, starts, strict=True):
            if query.options:
                self._add(query, start)
        self.children: dict[Node, list[Node]] = {}  # They are listed by the node whose logits score them.
        for node in dict.fromkeys(node for paths in self.options for option in paths for node in option):
            assert node.parent is not None
            self.children.setdefault(node.parent, []).append(node)
        self._ranked = {node for answer in self.answers for node in answer}
        self._log_probs: list[tuple[list[Node], Tensor]] = []
        self._ranks: list[tuple[list[Node], Tensor]] = []

    def _add(self, query: Query, start: Node) -> None:
        prompt = start.tokens()
        sequences = self.prompter.encode([self.prompter.joined(query.prompt, option) for option in query.options])
        fork = start.path()[scoring_start(prompt, sequences) - 1]
        self.options.append([fork.extended(sequence[fork.position + 1 :]).path(fork) for sequence in sequences])
        answer_start = scoring_start(prompt, [sequences[query.gold]]) - fork.position - 1
        self.answers.append(self.options[-1][query.gold][answer_start:])

    def take(self, parents: Sequence[Node], logits: Tensor) -> None:
        """Score the options' tokens that follow these nodes, given the logits after them."""
        for start in range(0, len(parents), ROWS_AT_A_TIME):
            part = slice(start, start + ROWS_AT_A_TIME)
            pairs = [(row, child) for row, node in enumerate(parents[part]) for child in self.children.get(node, [])]
            if not pairs:
                continue
            pairs.sort(key=lambda pair: pair[1] not in self._ranked)
            nodes = [child for _, child in pairs]
            ranked = sum(child in self._ranked for _, child in pairs)
            rows, tokens = upload([(row, child.token) for row, child in pairs], logits.device).T
            table = logits[part].float().log_softmax(-1)
            scored = table[rows, tokens]
            self._log_probs.append((nodes, scored.clamp(min=-1e30)))
            # A tie counts against the answer, so that a flat distribution does not rank everything first.
            ranks = (table[rows[:ranked]] >= scored[:ranked, None]).count_nonzero(1)
            self._ranks.append((nodes[:ranked], ranks))

    def scores(self) -> list[OptionScores]:
        if not self.options:
            return []
        require_finite(torch.cat([values for _, values in self._log_probs]).isfinite())
        log_prob = _on_host(self._log_probs)
        rank = _on_host(self._ranks)
        scores = []
        for paths, answer in zip(self.options, self.answers, strict=True):
            first_token = self.prompter.tokenizer.decode([answer[0].token])
            gold = gold_ranks(first_token, [int(rank[node]) for node in answer], [log_prob[node] for node in answer])
            sums = [sum(log_prob[node] for node in path) for path in paths]
            scores.append(OptionScores(sums, [len(path) for path in paths], gold))
        return scores


def scoring_start(prompt: list[int], sequences: Sequence[list[int]]) -> int:
    """Return where the first option departs from the prompt, which is before its end if a token spans the join."""
    return min(common_length([prompt, *sequences]), min(map(len, sequences)) - 1)


def gold_ranks(first_token: str, ranks: Sequence[int], log_probs: Sequence[float]) -> GoldRanks:
    """Summarise the rank and log-probability of each token of the right answer."""
    return GoldRanks(
        first_token=first_token,
        first_rank=ranks[0],
        first_probability=float(np.exp(log_probs[0])),
        parting_rank=next((rank for rank in ranks if rank > 1), 1),
        worst_rank=max(ranks),
        log_probability=sum(log_probs),
    )


def _on_host(parts: Sequence[tuple[list[Node], Tensor]]) -> dict[Node, float]:
    nodes = (node for scored, _ in parts for node in scored)
    return dict(zip(nodes, torch.cat([values for _, values in parts]).tolist(), strict=True))
