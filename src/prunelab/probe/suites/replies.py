"""Prompts without answers: the dense model replies once, and other models are measured against its replies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.prompts import Prompt
from prunelab.errors import RunError
from prunelab.evaluate.distributions import Distributions
from prunelab.files import digest
from prunelab.hardware.devices import release_memory
from prunelab.probe.backends.base import Backend, Decoding, Query, Reference
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.prompts import Prompter, common_length
from prunelab.probe.suites.prompt_sets import PromptSet
from prunelab.results.divergence import AlongReply, FreeReply, ReplyRecord

LOOP_REPEATS = 3
LOOP_CHARACTERS = 40


@dataclass(frozen=True)
class DenseReplies:
    """A file for each prompt, so that only a batch is ever in memory, and another run finds the ones that it shares."""

    prompts: PromptSet
    prompter: Prompter
    files: Checkpoints

    def missing(self) -> list[int]:
        return [number for number, prompt in enumerate(self.prompts.prompts) if self._find(prompt) is None]

    def write(self, backend: InProcess, batch_size: int) -> None:
        progress, waiting = self.files.progress, self.missing()
        done = len(self.prompts.prompts) - len(waiting)
        for batch in self.prompts.batches(waiting, batch_size):
            progress.stage("Replying: dense", done, len(self.prompts.prompts))
            prompts = [self.prompter.tokens_of(self.prompts.prompts[number].messages) for number in batch]
            for each in backend.generate_reference(prompts, self.prompts.budget, progress.check_stop):
                facts = {"reply": each.reply, "ended": each.reply[-1] in backend.ends}
                self.files.save_tensors(digest(each.prompt), each.distributions._asdict(), facts)
            done += len(batch)
            release_memory()  # the tree's nodes point at each other

    def read(self, prompt: Prompt) -> tuple[Reference, FreeReply]:
        if (found := self._find(prompt)) is None:
            raise RunError(f"The dense model's reply to prompt {prompt.id} has gone from {self.files.folder}.")
        return found

    def _find(self, prompt: Prompt) -> tuple[Reference, FreeReply] | None:
        if (saved := self.files.load_tensors(digest(tokens := self.prompter.tokens_of(prompt.messages)))) is None:
            return None
        tensors, facts = saved
        said = _said(self.prompter.decode_whole(facts["reply"]), facts["ended"])
        return Reference(tokens, facts["reply"], Distributions(**tensors)), said


@dataclass(frozen=True)
class Follower:
    dense: DenseReplies
    backend: Backend
    prompter: Prompter
    shares_tokens: bool  # with the dense model, so that their distributions can be compared

    def follow_all(self, label: str, checkpoints: Checkpoints, batch_size: int) -> list[ReplyRecord]:
        """Each batch is saved as it is done."""
        prompts, records = self.dense.prompts, list[ReplyRecord]()
        while (start := len(records)) < len(prompts.prompts):
            checkpoints.progress.stage(f"Replying: {label}", start, len(prompts.prompts))
            numbers = next(prompts.batches(range(start, len(prompts.prompts)), batch_size))
            work = partial(self._along if self.shares_tokens else self._alone, [prompts.prompts[n] for n in numbers])
            records += checkpoints.remembered(str(start), list[ReplyRecord], work)
            release_memory()
        return records

    def _along(self, prompts: Sequence[Prompt]) -> list[ReplyRecord]:
        dense, records = list(map(self.dense.read, prompts)), []
        references = [
            replace(reference, prompt=self.prompter.tokens_of(prompt.messages))
            for (reference, _), prompt in zip(dense, prompts, strict=True)
        ]
        followed = self.backend.teacher_force(
            references, self.dense.prompts.budget, self.dense.files.progress.check_stop
        )
        for (reference, said), own in zip(dense, followed, strict=True):
            gaps = own.gaps
            along = AlongReply(
                kl=[float(f"{each:.5g}") for each in gaps.kl.tolist()],
                same_top=int(gaps.same_top.sum()),
                variance=float(gaps.variance.sum()),
                unseen=float(gaps.unseen.sum()),
            )
            pruned = _said(self.prompter.decode_whole(own.reply), own.ended)
            records.append(
                ReplyRecord(dense=said, pruned=pruned, departs=_departs(reference.reply, own.reply), along=along)
            )
        return records

    def _alone(self, prompts: Sequence[Prompt]) -> list[ReplyRecord]:
        """By the texts alone, which the dense model's tokenizer counts."""
        queries = [
            Query(each.id, each.id, self.prompter.rendered(each.messages), messages=each.messages) for each in prompts
        ]
        decoding, records = Decoding(self.dense.prompts.budget, free=True), []
        replies = self.backend.answer(queries, self.prompter, decoding, self.dense.files.progress.check_stop)
        for prompt, reply in zip(prompts, replies, strict=True):
            said, pruned = self.dense.read(prompt)[1], _said(reply.greedy.text, reply.greedy.ended)
            pair = sorted((said, pruned), key=lambda each: len(each.text.strip()))
            shorter, longer = (each.text.strip() for each in pair)
            # Another tokenizer's budget cuts the same words elsewhere.
            is_same = longer.startswith(shorter) and (shorter == longer or (bool(shorter) and not pair[0].ended))
            departs = None if is_same else common_length(self.dense.prompter.encode_plain([shorter, longer]))
            records.append(ReplyRecord(dense=said, pruned=pruned, departs=departs, along=None))
        return records


def _departs(dense: list[int], own: list[int]) -> int | None:
    return None if dense == own else common_length([dense, own])


def _said(text: str, ended: bool) -> FreeReply:
    return FreeReply(text=text, ended=ended, loops=not ended and loops(text))


def loops(text: str) -> bool:
    """Whether it ends in one stretch said over and over. Numbers are alike, so that a list of equal points counts."""
    text = re.sub(r"\d+", "0", text.rstrip("\ufffd"))
    for period in range(1, len(text) // LOOP_REPEATS + 1):
        span = max(LOOP_REPEATS * period, LOOP_CHARACTERS)
        if span <= len(text) and text[-span:-period] == text[period - span :]:
            return True
    return False
