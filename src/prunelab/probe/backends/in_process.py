"""A transformers model in this process, read through a tree of shared tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import get_args

import torch
from torch import Tensor

from prunelab.evaluate.backend import Capability, Completion, Decoding, Query, ReferenceReply, Reply, TeacherForced
from prunelab.evaluate.prompts import Prompter, end_tokens, stop_tokens
from prunelab.files import seed_from
from prunelab.models.kinds.language import LanguageModel
from prunelab.probe.backends.decoding import decode
from prunelab.probe.backends.readers import BranchingReader, reader_for
from prunelab.probe.backends.scoring import OptionScorer
from prunelab.probe.backends.teacher_forcing import TeacherForcing
from prunelab.probe.backends.tree import Node, Reader

QUESTIONS_PER_TREE = 16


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
