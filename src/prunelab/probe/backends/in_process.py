"""A transformers model in this process, read through a tree of shared tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prunelab.evaluate.backend import Capability, Completion, Decoding, Query, ReferenceReply, Reply, TeacherForced
from prunelab.evaluate.kl import SampledDistributions, TokenDivergence, sample_distributions, sampled_kl
from prunelab.evaluate.prompts import Prompter, end_tokens, stop_tokens
from prunelab.files import seed_from
from prunelab.hardware.devices import HOST, upload
from prunelab.models.kinds.language import LanguageModel
from prunelab.probe.backends.decoding import NO_TOKEN, ROWS_AT_A_TIME, decode, require_finite
from prunelab.probe.backends.readers import BranchingReader, reader_for
from prunelab.probe.backends.scoring import OptionScorer
from prunelab.probe.backends.tree import Node, Reader

CPU_ROWS = 16  # This many rows of logits stay in the processor's cache.
Choose = Callable[[Tensor, Tensor, int], Tensor]  # It picks tokens from logits, their sequences' indices and the step.
QUESTIONS_PER_TREE = 16


@dataclass(frozen=True)
class TeacherForcing:
    reader: Reader
    ends: Sequence[int]
    budget: int
    after_step: Callable[[], None]

    def generate_reference(self, prompts: Sequence[list[int]], reads_again: bool) -> list[ReferenceReply]:
        """Reply greedily. With `reads_again`, a pass like `teacher_force`'s gives the distributions, to round alike."""
        draws = [np.random.default_rng(seed_from(prompt)).random(self.budget, np.float32) for prompt in prompts]
        offsets = upload(np.stack(draws), self.reader.device)
        positions, parts = list[Tensor](), list[SampledDistributions]()

        def choose(logits: Tensor, indices: Tensor, step: int) -> Tensor:
            positions.append(indices * self.budget + step)
            parts.append(sample_distributions(logits, offsets[indices, step]))
            return parts[-1].tokens[:, 0].long()

        starts = [Node(group=index).extended(prompt) for index, prompt in enumerate(prompts)]
        chosen = _likeliest if reads_again else choose
        first = offsets.new_zeros(len(prompts), dtype=torch.long)
        for indices, logits in self._read(starts, starts):
            first[indices] = chosen(logits, indices, 0)
        replies = self._generate(first, [self.budget] * len(prompts), chosen)
        lengths = list(map(len, replies))
        if reads_again:
            used = torch.cat([row[:length] for row, length in zip(offsets, lengths, strict=True)])
            for indices, logits in self._read(_paths(prompts, replies), []):
                positions.append(indices)
                parts.append(sample_distributions(logits, used[indices]))
        whole = SampledDistributions.joined(parts).rows(torch.cat(positions).argsort())
        require_finite(whole.tail.isfinite())
        split = zip(*(each.to(HOST).split(lengths) for each in whole), strict=True)
        return [
            ReferenceReply(prompt, reply, SampledDistributions(*rows))
            for prompt, reply, rows in zip(prompts, replies, split, strict=True)
        ]

    def teacher_force(self, references: Sequence[ReferenceReply]) -> list[TeacherForced]:
        nodes = _paths([each.prompt for each in references], [each.reply for each in references])
        lengths = [len(reference.reply) for reference in references]
        columns = (column.split(lengths) for column in self._gaps(nodes, references))
        gaps = [TokenDivergence(*rows) for rows in zip(*columns, strict=True)]
        # A model's own greedy reply is the reference up to its first other top token, and goes on alone from there.
        shared = [int(each.same_top.long().cumprod(0).sum()) for each in gaps]
        replies = [reference.reply[:count] for reference, count in zip(references, shared, strict=True)]
        if departing := [index for index, length in enumerate(lengths) if shared[index] < length]:
            firsts = [0, *accumulate(lengths)]
            self.reader.start_from([nodes[firsts[index] + shared[index]] for index in departing])
            tokens = upload([int(gaps[index].top[shared[index]]) for index in departing], self.reader.device)
            rests = self._generate(tokens, [self.budget - shared[index] for index in departing], _likeliest)
            for index, rest in zip(departing, rests, strict=True):
                replies[index] += rest
        return [TeacherForced(each, reply, reply[-1] in self.ends) for each, reply in zip(gaps, replies, strict=True)]

    def _gaps(self, nodes: Sequence[Node], references: Sequence[ReferenceReply]) -> TokenDivergence:
        original = SampledDistributions.joined([reference.distributions for reference in references])
        width = int(original.tokens.max()) + 1  # Models with one vocabulary may pad it to different sizes.
        original = SampledDistributions(*(upload(column, self.reader.device) for column in original))
        positions, parts = [], []
        for indices, logits in self._read(nodes, []):
            if logits.shape[1] < width:
                logits = functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
            positions.append(indices)
            parts.append(sampled_kl(original.rows(indices), logits))
        order = torch.cat(positions).argsort()
        gaps = TokenDivergence(*(torch.cat(each)[order].to(HOST) for each in zip(*parts, strict=True)))
        require_finite(gaps.kl.isfinite())
        return gaps

    @property
    def _rows(self) -> int:
        return CPU_ROWS if self.reader.device.type == "cpu" else ROWS_AT_A_TIME

    def _read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, in parts, the indices of the `wanted` nodes and the logits after them."""
        index_of = {node: index for index, node in enumerate(wanted)}
        for nodes, logits in self.reader.read(wanted, starts):
            if nodes:
                indices = upload([index_of[node] for node in nodes], self.reader.device)
                yield from zip(indices.split(self._rows), logits.to(indices.device).split(self._rows), strict=True)
            self.after_step()

    def _generate(self, tokens: Tensor, budgets: Sequence[int], choose: Choose) -> list[list[int]]:
        """Generate from the reader's frontier and these first tokens, until each output ends or uses up its budget."""
        device = self.reader.device
        ends, limits = upload(np.array(self.ends, int), device), upload(budgets, device)
        outputs, indices = (
            tokens.new_full((len(budgets), max(budgets)), NO_TOKEN),
            torch.arange(len(budgets), device=device),
        )
        is_finite = torch.ones((), dtype=torch.bool, device=device)
        for step in range(max(budgets)):
            outputs[indices, step] = tokens
            live = (tokens[:, None] != ends).all(1) & (limits[indices] > step + 1)
            parents, parts, done = (~live).int().argsort(stable=True), [], 0
            for each in self.reader.extend(parents, tokens[parents], live[parents]):
                for logits in each.to(device).split(self._rows):
                    is_finite &= logits.amax(1).isfinite().all()
                    parts.append(choose(logits, indices[parents[done : done + len(logits)]], step + 1))
                    done += len(logits)
            if not parts:
                break
            tokens, indices = torch.cat(parts), indices[parents[:done]]
            self.after_step()
        require_finite(is_finite)
        return [[token for token in row if token != NO_TOKEN] for row in outputs.tolist()]


def _likeliest(logits: Tensor, indices: Tensor, step: int) -> Tensor:
    return logits.argmax(1)


def _paths(prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[Node]:
    """Return the node before each token of each reply."""
    ends = [Node(group=index).extended(each + replies[index][:-1]) for index, each in enumerate(prompts)]
    return [node for end, prompt in zip(ends, prompts, strict=True) for node in end.path()[len(prompt) - 1 :]]


class InProcess:
    capabilities: frozenset[Capability] = frozenset(get_args(Capability))

    def __init__(self, model: LanguageModel, reader: Reader | None = None) -> None:
        self.model, self.reader = model, reader or reader_for(model.module)
        self.ends = end_tokens(model.tokenizer, model.module)

    @cached_property
    def stops(self) -> frozenset[int]:
        return frozenset(stop_tokens(self.model.tokenizer, self.model.module))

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
        """Answer queries that are alike: all have options or none, and all have a second prompt or none."""
        starts = [
            root.extended(tokens)
            for root, query in zip(_roots(queries), queries, strict=True)
            for tokens in prompter.encode([query.prompt, query.listed] if query.listed else [query.prompt])
        ]
        stride = len(starts) // len(queries)
        scorer = OptionScorer(queries, starts[::stride], prompter)
        seeds = {
            stride * index: [seed_from(decoding.seed, query.id, sample) for sample in range(decoding.samples)]
            for index, query in enumerate(queries)
        }
        stops, text = (frozenset(self.ends), prompter.decode_whole) if decoding.free else (self.stops, prompter.decode)
        outputs = decode(self.reader, self._read(starts, scorer, after_step), stops, decoding, seeds, after_step)
        completions = [Completion(text(tokens), tokens[-1] in stops) for tokens in outputs.greedy]
        scores = scorer.scores()
        return [
            Reply(
                completions[stride * index],
                completions[stride * index + 1] if query.listed else None,
                scores[index] if scores else None,
                [prompter.decode(tokens) for tokens in outputs.beams[index]],
                [prompter.decode(tokens) for tokens in outputs.samples[index]],
            )
            for index, query in enumerate(queries)
        ]

    def generate_reference(
        self, prompts: Sequence[list[int]], budget: int, after_step: Callable[[], None] = lambda: None
    ) -> list[ReferenceReply]:
        # In 16 bits, reading a reply rounds otherwise than writing it, and a model would diverge from itself.
        reads_again = self.model.module.dtype != torch.float32
        return TeacherForcing(self.reader, self.ends, budget, after_step).generate_reference(prompts, reads_again)

    def teacher_force(
        self, references: Sequence[ReferenceReply], budget: int, after_step: Callable[[], None] = lambda: None
    ) -> list[TeacherForced]:
        return TeacherForcing(self.reader, self.ends, budget, after_step).teacher_force(references)

    def _read(self, starts: Sequence[Node], scorer: OptionScorer, after_step: Callable[[], None]) -> Tensor:
        """Read the prompts and score their options, and return the logits after each start."""
        after: dict[Node, Tensor] = {}
        is_start = set(starts)
        for nodes, logits in self.reader.read(list(dict.fromkeys([*starts, *scorer.children])), starts):
            scorer.take(nodes, logits)
            after |= {node: logits[row].clone() for row, node in enumerate(nodes) if node in is_start}
            after_step()
        return torch.stack([after[start] for start in starts])


def _roots(queries: Sequence[Query]) -> list[Node]:
    """Return the root of each query's tree. Neighbours on one passage share a tree."""
    roots: list[Node] = []
    for _, members in groupby(queries, key=lambda query: query.passage):
        for index, _ in enumerate(members):
            if index % QUESTIONS_PER_TREE == 0:
                root = Node(group=roots[-1].group + 1 if roots else 0)
            roots.append(root)
    return roots
