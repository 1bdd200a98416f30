"""Free replies in this process: the dense model's with its distributions, and another's along and beyond them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prunelab.evaluate.divergence import Distributions, TokenGaps, compare, summarise
from prunelab.files import seed_from
from prunelab.hardware.devices import HOST, upload
from prunelab.probe.backends.base import Followed, Reference
from prunelab.probe.backends.decoding import NO_TOKEN, ROWS_AT_A_TIME, require_finite
from prunelab.probe.backends.tree import Node, Reader

CPU_ROWS = 16  # of logits at a time, which then stay in the processor's cache
Choose = Callable[[Tensor, Tensor, int], Tensor]  # the next tokens, from logits, their sequences' numbers and the step


@dataclass(frozen=True)
class FreeReplies:
    reader: Reader
    ends: Sequence[int]
    budget: int
    after_step: Callable[[], None]

    def generate_reference(self, prompts: Sequence[list[int]], *, reads_again: bool) -> list[Reference]:
        """With `reads_again`, the distributions come from a pass like `follow`'s, so that they round as its own do."""
        device, draws = self.reader.device, [np.random.default_rng(seed_from(each)) for each in prompts]
        offsets = upload(np.stack([each.random(self.budget, np.float32) for each in draws]), device)
        places, parts = list[Tensor](), list[Distributions]()

        def choose(logits: Tensor, numbers: Tensor, step: int) -> Tensor:
            places.append(numbers * self.budget + step)
            parts.append(summarise(logits, offsets[numbers, step]))
            return parts[-1].tokens[:, 0].long()

        starts = [Node(group=number).extended(prompt) for number, prompt in enumerate(prompts)]
        chosen, first = _likeliest if reads_again else choose, offsets.new_zeros(len(prompts), dtype=torch.long)
        for numbers, logits in self._read(starts, starts):
            first[numbers] = chosen(logits, numbers, 0)
        replies = self._go_on(first, [self.budget] * len(prompts), chosen)
        lengths = list(map(len, replies))
        if reads_again:
            own = torch.cat([row[:length] for row, length in zip(offsets, lengths, strict=True)])
            for numbers, logits in self._read(_paths(prompts, replies), []):
                places.append(numbers)
                parts.append(summarise(logits, own[numbers]))
        whole = Distributions.joined(parts).rows(torch.cat(places).argsort())
        require_finite(whole.tail.isfinite())
        split = zip(*(each.to(HOST).split(lengths) for each in whole), strict=True)
        return [
            Reference(prompt, reply, Distributions(*rows))
            for prompt, reply, rows in zip(prompts, replies, split, strict=True)
        ]

    def teacher_force(self, references: Sequence[Reference]) -> list[Followed]:
        nodes = _paths([each.prompt for each in references], [each.reply for each in references])
        gaps, followed, first = self._gaps(nodes, references), [], 0
        starts, tokens, rooms = [], [], []
        for reference in references:
            own = TokenGaps(*(each[first : first + len(reference.reply)] for each in gaps))
            shared = int(own.same_top.long().cumprod(0).sum())
            followed.append((own, reference.reply[:shared], shared < len(reference.reply)))
            if shared < len(reference.reply):
                starts.append(nodes[first + shared])
                tokens.append(int(own.top[shared]))
                rooms.append(self.budget - shared)
            first += len(reference.reply)
        if starts:
            self.reader.start_from(starts)
        rests = iter(self._go_on(upload(tokens, self.reader.device), rooms, _likeliest) if starts else [])
        replies = [shared + (next(rests) if departs else []) for _, shared, departs in followed]
        return [Followed(own, each, each[-1] in self.ends) for (own, _, _), each in zip(followed, replies, strict=True)]

    def _gaps(self, nodes: Sequence[Node], references: Sequence[Reference]) -> TokenGaps:
        dense = Distributions.joined([each.distributions for each in references])
        # Models with one vocabulary may pad it to different sizes.
        width, dense = int(dense.tokens.max()) + 1, Distributions(*(upload(each, self.reader.device) for each in dense))
        places, parts = [], []
        for numbers, logits in self._read(nodes, []):
            if logits.shape[1] < width:
                logits = functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
            places.append(numbers)
            parts.append(compare(dense.rows(numbers), logits))
        order = torch.cat(places).argsort()
        gaps = TokenGaps(*(torch.cat(each)[order].to(HOST) for each in zip(*parts, strict=True)))
        require_finite(gaps.kl.isfinite())
        return gaps

    @property
    def _rows(self) -> int:
        return CPU_ROWS if self.reader.device.type == "cpu" else ROWS_AT_A_TIME

    def _read(self, wanted: Sequence[Node], starts: Sequence[Node]) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the `wanted` nodes' numbers, and the logits after them."""
        numbers = {node: number for number, node in enumerate(wanted)}
        for nodes, logits in self.reader.read(wanted, starts):
            if nodes:
                own = upload([numbers[node] for node in nodes], self.reader.device)
                yield from zip(own.split(self._rows), logits.to(own.device).split(self._rows), strict=True)
            self.after_step()

    def _go_on(self, tokens: Tensor, rooms: Sequence[int], choose: Choose) -> list[list[int]]:
        """From the reader's frontier and these first tokens, until each output ends or fills its room."""
        device = self.reader.device
        ends, room = upload(np.array(self.ends, int), device), upload(rooms, device)
        outputs, numbers = tokens.new_full((len(rooms), max(rooms)), NO_TOKEN), torch.arange(len(rooms), device=device)
        is_finite = torch.ones((), dtype=torch.bool, device=device)
        for step in range(max(rooms)):
            outputs[numbers, step] = tokens
            live = (tokens[:, None] != ends).all(1) & (room[numbers] > step + 1)
            parents, parts, done = (~live).int().argsort(stable=True), [], 0
            for each in self.reader.extend(parents, tokens[parents], live[parents]):
                for logits in each.to(device).split(self._rows):
                    is_finite &= logits.amax(1).isfinite().all()
                    parts.append(choose(logits, numbers[parents[done : done + len(logits)]], step + 1))
                    done += len(logits)
            if not parts:
                break
            tokens, numbers = torch.cat(parts), numbers[parents[:done]]
            self.after_step()
        require_finite(is_finite)
        return [[token for token in row if token != NO_TOKEN] for row in outputs.tolist()]


def _likeliest(logits: Tensor, numbers: Tensor, step: int) -> Tensor:
    return logits.argmax(1)


def _paths(prompts: Sequence[list[int]], replies: Sequence[list[int]]) -> list[Node]:
    """The node before each token of each reply."""
    ends = [Node(group=number).extended(each + replies[number][:-1]) for number, each in enumerate(prompts)]
    return [node for end, prompt in zip(ends, prompts, strict=True) for node in end.path()[len(prompt) - 1 :]]
