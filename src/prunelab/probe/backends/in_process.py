"""A transformers model in this process, read through a tree of shared tokens."""

from collections.abc import Callable, Iterator, Sequence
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
from prunelab.probe.backends.decoding import NO_TOKEN, ROWS_AT_A_TIME, decode, require_finite, without_padding
from prunelab.probe.backends.readers import BranchingReader, reader_for
from prunelab.probe.backends.scoring import OptionScorer
from prunelab.probe.backends.tree import Node, Reader

CPU_ROWS = 16  # This many rows of logits stay in the processor's cache.
QUESTIONS_PER_TREE = 16
Choose = Callable[[Tensor, Tensor, int], Tensor]  # It picks tokens from logits, their sequences' indices and the step.


class InProcess:
    """The backend for a loaded model. It calls `check_stop` after each forward pass."""

    capabilities: frozenset[Capability] = frozenset(get_args(Capability))

    def __init__(
        self, model: LanguageModel, reader: Reader | None = None, check_stop: Callable[[], None] = lambda: None
    ) -> None:
        self.model, self.check_stop = model, check_stop
        self.reader = reader or reader_for(model.module)
        self.device = self.reader.device
        self.ends = end_tokens(model.tokenizer, model.module)
        self.batches_queries = isinstance(self.reader, BranchingReader)
        self._rows = CPU_ROWS if self.device.type == "cpu" else ROWS_AT_A_TIME

    @cached_property
    def stops(self) -> frozenset[int]:
        return frozenset(stop_tokens(self.model.tokenizer, self.model.module))

    def answer(self, queries: Sequence[Query], prompter: Prompter, decoding: Decoding) -> list[Reply]:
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
        stops = frozenset(self.ends) if decoding.free else self.stops
        text = prompter.decode_whole if decoding.free else prompter.decode
        outputs = decode(self.reader, self._read_prompts(starts, scorer), stops, decoding, seeds, self.check_stop)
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

    def _read_prompts(self, starts: Sequence[Node], scorer: OptionScorer) -> Tensor:
        """Read the prompts and score their options, and return the logits after each start."""
        after: dict[Node, Tensor] = {}
        is_start = set(starts)
        for nodes, logits in self.reader.read(list(dict.fromkeys([*starts, *scorer.children])), starts):
            scorer.take(nodes, logits)
            after |= {node: logits[row].clone() for row, node in enumerate(nodes) if node in is_start}
            self.check_stop()
        return torch.stack([after[start] for start in starts])

    def generate_reference(self, prompts: Sequence[list[int]], budget: int) -> list[ReferenceReply]:
        """Reply greedily, and keep a sample of the distribution before each token."""
        # In 16 bits, reading a reply rounds otherwise than writing it, and a model would diverge from itself.
        # So the distributions then come from a second pass, which is like `teacher_force`'s.
        reads_again = self.model.module.dtype != torch.float32
        draws = [np.random.default_rng(seed_from(prompt)).random(budget, np.float32) for prompt in prompts]
        offsets = upload(np.stack(draws), self.device)
        positions, parts = list[Tensor](), list[SampledDistributions]()

        def likeliest_and_sample(logits: Tensor, indices: Tensor, step: int) -> Tensor:
            positions.append(indices * budget + step)
            parts.append(sample_distributions(logits, offsets[indices, step]))
            return parts[-1].tokens[:, 0].long()

        starts = [Node(group=index).extended(prompt) for index, prompt in enumerate(prompts)]
        choose = _likeliest if reads_again else likeliest_and_sample
        first = offsets.new_zeros(len(prompts), dtype=torch.long)
        for indices, logits in self._read(starts, starts):
            first[indices] = choose(logits, indices, 0)
        replies = self._generate(first, [budget] * len(prompts), choose)
        lengths = list(map(len, replies))
        if reads_again:
            used = torch.cat([row[:length] for row, length in zip(offsets, lengths, strict=True)])
            for indices, logits in self._read(_paths(prompts, replies), []):
                positions.append(indices)
                parts.append(sample_distributions(logits, used[indices]))
        whole = SampledDistributions.joined(parts).rows(torch.cat(positions).argsort())
        require_finite(whole.tail.isfinite())
        by_reply = map(SampledDistributions, *(column.to(HOST).split(lengths) for column in whole))
        return list(map(ReferenceReply, prompts, replies, by_reply, (reply[-1] in self.ends for reply in replies)))

    def teacher_force(self, references: Sequence[ReferenceReply], budget: int) -> list[TeacherForced]:
        replies = [reference.reply for reference in references]
        nodes = _paths([reference.prompt for reference in references], replies)
        lengths = list(map(len, replies))
        columns = (column.split(lengths) for column in self._divergence(nodes, references))
        divergences = list(map(TokenDivergence, *columns))
        # A model's own greedy reply is the reference up to its first other top token, and goes on alone from there.
        shared = [int(divergence.same_top.long().cumprod(0).sum()) for divergence in divergences]
        replies = [reply[:count] for reply, count in zip(replies, shared, strict=True)]
        if departing := [index for index, length in enumerate(lengths) if shared[index] < length]:
            firsts = [0, *accumulate(lengths)]
            self.reader.start_from([nodes[firsts[index] + shared[index]] for index in departing])
            tokens = upload([int(divergences[index].top[shared[index]]) for index in departing], self.device)
            rests = self._generate(tokens, [budget - shared[index] for index in departing], _likeliest)
            for index, rest in zip(departing, rests, strict=True):
                replies[index] += rest
        ended = [reply[-1] in self.ends for reply in replies]
        return list(map(TeacherForced, divergences, replies, ended))

    def _divergence(self, nodes: Sequence[Node], references: Sequence[ReferenceReply]) -> TokenDivergence:
        original = SampledDistributions.joined([reference.distributions for reference in references])
        width = int(original.tokens.max()) + 1  # Models with one vocabulary may pad it to different sizes.
        original = SampledDistributions(*(upload(column, self.device) for column in original))
        positions, parts = [], []
        for indices, logits in self._read(nodes, []):
            if logits.shape[1] < width:
                logits = functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
            positions.append(indices)
            parts.append(sampled_kl(original.rows(indices), logits))
        order = torch.cat(positions).argsort()
        divergence = TokenDivergence(*(torch.cat(column)[order].to(HOST) for column in zip(*parts, strict=True)))
        require_finite(divergence.kl.isfinite())
        return divergence

    def _read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, in parts, the indices of the `wanted` nodes and the logits after them."""
        index_of = {node: index for index, node in enumerate(wanted)}
        for nodes, logits in self.reader.read(wanted, starts):
            if nodes:
                indices = upload([index_of[node] for node in nodes], self.device)
                yield from zip(indices.split(self._rows), logits.to(self.device).split(self._rows), strict=True)
            self.check_stop()

    def _generate(self, tokens: Tensor, budgets: Sequence[int], choose: Choose) -> list[list[int]]:
        """Generate from the reader's frontier and these first tokens, until each output ends or uses up its budget."""
        ends = upload(np.array(self.ends, int), self.device)
        limits = upload(budgets, self.device)
        outputs = tokens.new_full((len(budgets), max(budgets)), NO_TOKEN)
        indices = torch.arange(len(budgets), device=self.device)
        is_finite = torch.ones((), dtype=torch.bool, device=self.device)
        for step in range(max(budgets)):
            outputs[indices, step] = tokens
            live = (tokens[:, None] != ends).all(1) & (limits[indices] > step + 1)
            parents = (~live).int().argsort(stable=True)
            parts, done = [], 0
            for of_pass in self.reader.extend(parents, tokens[parents], live[parents]):
                for logits in of_pass.to(self.device).split(self._rows):
                    is_finite &= logits.amax(1).isfinite().all()
                    parts.append(choose(logits, indices[parents[done : done + len(logits)]], step + 1))
                    done += len(logits)
            if not parts:
                break
            tokens, indices = torch.cat(parts), indices[parents[:done]]
            self.check_stop()
        require_finite(is_finite)
        return without_padding(outputs.tolist())


def _likeliest(logits: Tensor, indices: Tensor, step: int) -> Tensor:
    return logits.argmax(1)


def _paths(prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[Node]:
    """Return the node before each token of each reply."""
    ends = [Node(group=index).extended(prompt + replies[index][:-1]) for index, prompt in enumerate(prompts)]
    return [node for end, prompt in zip(ends, prompts, strict=True) for node in end.path()[len(prompt) - 1 :]]


def _roots(queries: Sequence[Query]) -> list[Node]:
    """Return the root of each query's tree. Neighbours on one passage share a tree."""
    roots: list[Node] = []
    for _, members in groupby(queries, key=lambda query: query.passage):
        for index, _ in enumerate(members):
            if index % QUESTIONS_PER_TREE == 0:
                root = Node(group=roots[-1].group + 1 if roots else 0)
            roots.append(root)
    return roots
