"""Greedy, beam and nucleus decoding in lockstep, so that one forward pass a step serves them all.

Tokens, stop flags and beams stay on the device. The host learns only how many sequences go on.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import RunError
from prunelab.evaluate.backend import Decoding
from prunelab.hardware.devices import upload
from prunelab.probe.backends.tree import Reader

ROWS_AT_A_TIME = 128  # Logits are copied in float32, so many rows at a time.
NO_TOKEN = -1


class NextTokens(NamedTuple):
    """What may follow each sequence of the frontier."""

    is_finite: Tensor
    greedy: Tensor
    drawn: Tensor  # It has a column for each sample of its prompt.
    best_log_probs: Tensor  # These are the log-probabilities of as many tokens as there are beams.
    best_tokens: Tensor
    continuing_log_probs: Tensor  # These are the same among the tokens that do not stop.
    continuing_tokens: Tensor


class Paths:
    """Outputs that take one token a step: (prompts, paths of each)."""

    def __init__(self, starts: Tensor, count: int, budget: int) -> None:
        self.parent = starts[:, None].repeat(1, count)  # This is each path's index in the frontier.
        self.live = torch.ones_like(self.parent, dtype=torch.bool)
        self.tokens = starts.new_full((len(starts), count, budget), NO_TOKEN)

    def take(self, tokens: Tensor, is_stop: Tensor, step: int) -> None:
        """Extend each live path by its parent's token. `tokens` has a column for each path of a prompt."""
        taken = tokens.gather(0, self.parent)
        self.tokens[..., step] = taken.masked_fill(~self.live, NO_TOKEN)
        self.live &= ~is_stop[taken]


class Beams:
    """Beam search by the rules of transformers' `generate`: length penalty 1, no early stopping."""

    def __init__(self, starts: Tensor, width: int, budget: int) -> None:
        self.running = Paths(starts, width, budget)
        self.width = width
        self.budget = budget
        self.finished = self.running.tokens.clone()
        self.finished_scores = torch.full_like(self.running.parent, -torch.inf, dtype=torch.float32)
        self.scores = self.finished_scores.masked_fill(torch.arange(width, device=starts.device) == 0, 0)

    def step(self, options: NextTokens, is_stop: Tensor, step: int) -> None:
        running, length = self.running, step + 1
        scores, _, tokens = self._best_moves(options.best_log_probs, options.best_tokens, step)
        ending = (scores / length).masked_fill(~is_stop[tokens[..., step]] & (length < self.budget), -torch.inf)
        self.finished_scores, indices = self._best(torch.cat([self.finished_scores, ending], 1))
        self.finished = torch.cat([self.finished, tokens], 1).take_along_dim(indices[..., None], 1)
        scores, running.parent, running.tokens = self._best_moves(
            options.continuing_log_probs, options.continuing_tokens, step
        )
        cannot_improve = scores[:, :1] / length <= self.finished_scores[:, -1:]
        self.scores = scores.masked_fill(cannot_improve, -torch.inf)
        running.live = self.scores > -torch.inf

    def _best_moves(self, log_probs: Tensor, tokens: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best extensions of the beams: their scores, their parents in the frontier, and their tokens."""
        parents = self.running.parent
        scores, indices = self._best((self.scores[..., None] + log_probs[parents]).flatten(1))
        beams = indices // log_probs.shape[1]
        so_far = self.running.tokens.take_along_dim(beams[..., None], 1)
        so_far[..., step] = tokens[parents].flatten(1).gather(1, indices)
        return scores, parents.gather(1, beams), so_far

    def _best(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        ordered, indices = scores.sort(dim=1, descending=True, stable=True)
        return ordered[:, : self.width], indices[:, : self.width]

    def outputs(self) -> Tensor:
        return self.finished.masked_fill(self.finished_scores.isinf()[..., None], NO_TOKEN)


class Outputs(NamedTuple):
    """The generated tokens, including the one that stopped them."""

    greedy: list[list[int]]  # Each start has one.
    beams: list[list[list[int]]]  # Each start that has seeds has these, best first.
    samples: list[list[list[int]]]


def decode(
    reader: Reader,
    logits: Tensor,
    stops: frozenset[int],
    decoding: Decoding,
    seeds: dict[int, list[int]],
    check_stop: Callable[[], None] = lambda: None,
) -> Outputs:
    """Go on from the reader's frontier, whose `logits` these are, until each output stops or fills the budget.

    Each start gets a greedy output. Those numbered in `seeds` also get beams, and a sample for each seed.
    """
    device, budget = logits.device, decoding.budget
    starts, vocabulary = logits.shape
    is_stop = upload(np.isin(np.arange(vocabulary), list(stops)), device)
    uniforms = np.zeros((budget, starts, decoding.samples), np.float32)
    for start, sample_seeds in seeds.items():
        for sample, seed in enumerate(sample_seeds):
            uniforms[:, start, sample] = np.random.default_rng(seed).random(budget)
    draws = upload(uniforms, device)
    searched = upload(np.array(list(seeds), int), device)
    origin = torch.arange(starts, device=device)
    is_finite = torch.ones((), dtype=torch.bool, device=device)
    greedy = Paths(origin, 1, budget)
    samples = Paths(searched, decoding.samples, budget)
    beams = Beams(searched, decoding.beams, budget)
    passes = iter([logits])
    for step in range(budget):
        parts, done = [], 0
        for part in (part for whole in passes for part in whole.split(ROWS_AT_A_TIME)):
            parts.append(_next_tokens(part, is_stop, draws[step, origin[done : done + len(part)]], decoding))
            done += len(part)
        if not parts:
            break
        options = NextTokens(*(torch.cat(column) for column in zip(*parts, strict=True)))
        is_finite &= options.is_finite.all()
        greedy.take(options.greedy, is_stop, step)
        if decoding.samples:
            samples.take(options.drawn, is_stop, step)
        if decoding.beams:
            beams.step(options, is_stop, step)
        check_stop()
        parents, tokens, live = _merge([greedy, samples, beams.running], step, vocabulary)
        origin = origin[parents]
        passes = reader.extend(parents, tokens, live)
    require_finite(is_finite)
    return Outputs(
        greedy=without_padding(greedy.tokens[:, 0].tolist()),
        beams=[[path for path in without_padding(paths) if path] for paths in beams.outputs().tolist()],
        samples=[without_padding(paths) for paths in samples.tokens.tolist()],
    )


def require_finite(is_finite: Tensor) -> None:
    if not is_finite.all():
        raise RunError("The model's scores are not finite. Try --dtype bfloat16 or float32.")


def without_padding(paths: list[list[int]]) -> list[list[int]]:
    return [[token for token in path if token != NO_TOKEN] for path in paths]


def _next_tokens(logits: Tensor, is_stop: Tensor, uniforms: Tensor, decoding: Decoding) -> NextTokens:
    top, greedy = logits.max(1, keepdim=True)
    log_probs = logits.float().log_softmax(1) if decoding.beams or decoding.samples else logits
    drawn = _from_nucleus(log_probs.exp(), uniforms, decoding.top_p) if decoding.samples else greedy
    width = min(decoding.beams, logits.shape[1])
    if not width:
        return NextTokens(top.isfinite(), greedy, drawn, top, greedy, top, greedy)
    best = log_probs.topk(width)
    return NextTokens(top.isfinite(), greedy, drawn, *best, *log_probs.masked_fill_(is_stop, -torch.inf).topk(width))


def _from_nucleus(probabilities: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    """Draw a token for each uniform number. A token is in the nucleus if the likelier ones hold less than top_p."""
    last = probabilities.shape[1] - 1
    # NumPy sorts with vector instructions, many times faster than torch.
    rising = torch.from_numpy(np.sort(probabilities.numpy())) if probabilities.is_cpu else probabilities.sort().values
    below = rising.cumsum(1)
    first_kept = torch.searchsorted(below, (1 - top_p) * below[:, -1:], right=True).clamp_(max=last)
    threshold = rising.gather(1, first_kept)
    cumulative = probabilities.masked_fill_(probabilities < threshold, 0).cumsum_(1)
    return torch.searchsorted(cumulative, (1 - uniforms).clamp_(min=1e-7) * cumulative[:, -1:]).clamp_(max=last)


def _merge(all_paths: Sequence[Paths], step: int, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next frontier, where live paths with the same tokens share an entry, and point each path at it."""
    parents = torch.cat([paths.parent.flatten() for paths in all_paths])
    tokens = torch.cat([paths.tokens[..., step].flatten() for paths in all_paths])
    live = torch.cat([paths.live.flatten() for paths in all_paths])
    dead = torch.iinfo(torch.int64).max
    keys, order = (parents * vocabulary + tokens).masked_fill(~live, dead).sort()
    ranks = (keys.diff(prepend=keys[:1]) > 0).cumsum(0)
    indices = torch.empty_like(ranks).scatter_(0, order, ranks).masked_fill_(~live, 0)
    for paths, entries in zip(all_paths, indices.split([paths.parent.numel() for paths in all_paths]), strict=True):
        paths.parent = entries.view_as(paths.parent)
    distinct = torch.full_like(keys, dead).scatter_(0, ranks, keys)
    is_live = distinct < dead
    return (distinct // vocabulary).masked_fill_(~is_live, 0), distinct % vocabulary, is_live
