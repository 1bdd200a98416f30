"""Greedy, beam and nucleus decoding in lockstep, so that one forward pass a step serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from prunelab.probe.backends.tree import Node, PlainReader

Choices = list[tuple[int, float]]  # tokens with their log-probabilities, best first


@dataclass
class Path:
    """One greedy output, or one sample if it has an `rng`."""

    start: Node
    rng: np.random.Generator | None = None
    tokens: list[int] = field(default_factory=list)
    ended: bool = False

    def __post_init__(self) -> None:
        self.node = self.start

    def take(self, token: int, stops: frozenset[int]) -> None:
        self.tokens.append(token)
        self.node, self.ended = self.node.child(token), token in stops


class Beams:
    """Beam search by the rules of transformers' `generate`: length penalty 1, no early stopping."""

    def __init__(self, start: Node, width: int) -> None:
        self.start, self.width = start, width
        self.running: list[tuple[float, Node]] = [(0.0, start)]
        self.finished: list[tuple[float, Node]] = []

    @property
    def outputs(self) -> list[list[int]]:
        return [node.tokens(self.start) for _, node in self.finished]

    def step(self, choices: dict[Node, Choices], stops: frozenset[int], length: int, *, last: bool) -> None:
        moves = [(score + gain, node, token) for score, node in self.running for token, gain in choices[node]]
        moves.sort(key=lambda move: -move[0])
        ending = [
            (score / length, node.child(token)) for score, node, token in moves[: self.width] if last or token in stops
        ]
        self.finished = sorted(self.finished + ending, key=lambda each: -each[0])[: self.width]
        going = [move for move in moves if move[2] not in stops][: self.width]
        self.running = [(score, node.child(token)) for score, node, token in going]
        if len(self.finished) == self.width and going and going[0][0] / length <= self.finished[-1][0]:
            self.running = []


def decode(
    reader: PlainReader,
    paths: Sequence[Path],
    searches: Sequence[Beams],
    stops: frozenset[int],
    budget: int,
    top_p: float = 1.0,
    after_step: Callable[[], None] = lambda: None,
) -> None:
    """Advance them all until each has stopped or has `budget` tokens."""
    for length in range(1, budget + 1):
        live = [path for path in paths if not path.ended]
        beam_nodes = list(dict.fromkeys(node for search in searches for _, node in search.running))
        nodes = list(dict.fromkeys(beam_nodes + [path.node for path in live]))
        if not nodes:
            return
        log_probs, row_of = reader.log_probs(nodes), {node: row for row, node in enumerate(nodes)}
        greedy, sampled = [p for p in live if p.rng is None], [p for p in live if p.rng is not None]
        tokens = log_probs[[row_of[path.node] for path in greedy]].argmax(1).tolist() if greedy else []
        tokens += _from_nucleus(log_probs, [row_of[path.node] for path in sampled], sampled, top_p)
        for path, token in zip(greedy + sampled, tokens, strict=True):
            path.take(token, stops)
        if beam_nodes:
            best = _best_choices(log_probs[: len(beam_nodes)], stops, max(search.width for search in searches))
            choices = dict(zip(beam_nodes, best, strict=True))
            for search in searches:
                search.step(choices, stops, length, last=length == budget)
        after_step()


def _best_choices(log_probs: Tensor, stops: frozenset[int], width: int) -> list[Choices]:
    """Each row's best tokens, down far enough to hold `width` that do not stop."""
    count = 4 * width
    while True:
        top = log_probs.topk(min(count, log_probs.shape[1]))
        tokens, gains = top.indices.tolist(), top.values.tolist()
        if count >= log_probs.shape[1] or all(sum(token not in stops for token in row) >= width for row in tokens):
            return [list(zip(*pair, strict=True)) for pair in zip(tokens, gains, strict=True)]
        count *= 4


def _from_nucleus(log_probs: Tensor, rows: list[int], paths: Sequence[Path], top_p: float) -> list[int]:
    """By rejection, which needs no sort: a draw is in the nucleus if the likelier tokens hold less than top_p."""
    tokens, waiting = [0] * len(rows), list(range(len(rows)))
    while waiting:
        probabilities = log_probs[[rows[place] for place in waiting]].exp_()
        cumulative = probabilities.cumsum(1)
        uniform = torch.tensor([[paths[place].rng.random()] for place in waiting]).to(cumulative)  # type: ignore[union-attr]
        drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp_(max=log_probs.shape[1] - 1)
        likelier = probabilities.masked_fill_(probabilities <= probabilities.gather(1, drawn), 0).sum(1)
        for place, token in zip(waiting, drawn[:, 0].tolist(), strict=True):
            tokens[place] = token
        waiting = [place for place, mass in zip(waiting, likelier.tolist(), strict=True) if mass >= top_p]
    return tokens
