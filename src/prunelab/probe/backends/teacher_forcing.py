"""Generate the original's replies with their distributions, and teacher-force another model along them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prunelab.evaluate.backend import ReferenceReply, TeacherForced
from prunelab.evaluate.kl import SampledDistributions, TokenDivergence, sample_distributions, sampled_kl
from prunelab.files import seed_from
from prunelab.hardware.devices import HOST, upload
from prunelab.probe.backends.decoding import NO_TOKEN, ROWS_AT_A_TIME, require_finite
from prunelab.probe.backends.tree import Node, Reader

CPU_ROWS = 16  # This many rows of logits stay in the processor's cache.
Choose = Callable[[Tensor, Tensor, int], Tensor]  # It picks tokens from logits, their sequences' indices and the step.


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
