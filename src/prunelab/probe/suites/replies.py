"""Prompts without answers: the original replies once, and other models are measured against its replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.prompts import Prompt
from prunelab.errors import RunError
from prunelab.evaluate.backend import Backend, Decoding, ReferenceReply
from prunelab.evaluate.generation import chat_query, generate_in_batches
from prunelab.evaluate.kl import SampledDistributions
from prunelab.evaluate.prompts import Prompter, PromptSet, common_length
from prunelab.evaluate.questions.grading import is_looping
from prunelab.files import digest
from prunelab.hardware.devices import release_memory
from prunelab.probe.backends.in_process import InProcess
from prunelab.results.probe import ForcedReply, FreeReply, ReplyRecord

MEMORY_REMEDY = "Use shorter prompts, fewer --max-new-tokens or a smaller model."
# The nodes of a batch's tree point at each other, so only the garbage collector frees them.
_reply_in_batches = partial(generate_in_batches, remedy=MEMORY_REMEDY, after_batch=lambda _: release_memory())


@dataclass(frozen=True)
class OriginalReplies:
    """The original's replies in a file each, so that only a batch is ever in memory and other runs can share them."""

    prompts: PromptSet
    prompter: Prompter
    files: Checkpoints

    def missing(self) -> list[int]:
        return [index for index, prompt in enumerate(self.prompts.prompts) if self._load(prompt) is None]

    def write(self, backend: InProcess, batch_size: int) -> None:
        """Generate and store the replies that are missing."""
        progress, missing = self.files.progress, self.prompts.subset(self.missing())

        def generate(batch: slice) -> list[list[int]]:
            prompts = [self.prompter.tokens_of(prompt.messages) for prompt in missing.prompts[batch]]
            for reference in backend.generate_reference(prompts, missing.budget, progress.check_stop):
                facts = {"reply": reference.reply, "ended": reference.reply[-1] in backend.ends}
                self.files.save_tensors(digest(reference.prompt), reference.distributions._asdict(), facts)
            return prompts

        count, stage = len(missing.prompts), "Replying: dense"
        skipped = len(self.prompts.prompts) - count
        _reply_in_batches(generate, count, batch_size, progress, stage, batch_end=missing.batch_end, skipped=skipped)

    def read(self, prompt: Prompt) -> tuple[ReferenceReply, FreeReply]:
        if (stored := self._load(prompt)) is None:
            raise RunError(f"The original model's reply to prompt {prompt.id} has gone from {self.files.folder}.")
        return stored

    def _load(self, prompt: Prompt) -> tuple[ReferenceReply, FreeReply] | None:
        tokens = self.prompter.tokens_of(prompt.messages)
        if (saved := self.files.load_tensors(digest(tokens))) is None:
            return None
        tensors, facts = saved
        reply = _free_reply(self.prompter.decode_whole(facts["reply"]), facts["ended"])
        return ReferenceReply(tokens, facts["reply"], SampledDistributions(**tensors)), reply


@dataclass(frozen=True)
class ReplyComparer:
    """Compares one model's replies with the original's."""

    original: OriginalReplies
    backend: Backend
    prompter: Prompter
    shares_tokens: bool  # Distributions can be compared only over the same vocabulary.

    def compare_all(self, label: str, checkpoints: Checkpoints, batch_size: int) -> list[ReplyRecord]:
        prompts = self.original.prompts
        compare = self._compare_distributions if self.shares_tokens else self._compare_texts

        def generate(batch: slice) -> list[ReplyRecord]:
            return compare(prompts.prompts[batch])

        return _reply_in_batches(
            generate,
            len(prompts.prompts),
            batch_size,
            checkpoints.progress,
            f"Replying: {label}",
            batch_end=prompts.batch_end,
            checkpoints=checkpoints,
            saved_as=list[ReplyRecord],
        )

    def _compare_distributions(self, prompts: Sequence[Prompt]) -> list[ReplyRecord]:
        stored, records = [self.original.read(prompt) for prompt in prompts], []
        references = [
            replace(reference, prompt=self.prompter.tokens_of(prompt.messages))
            for (reference, _), prompt in zip(stored, prompts, strict=True)
        ]
        budget, check_stop = self.original.prompts.budget, self.original.files.progress.check_stop
        outputs = self.backend.teacher_force(references, budget, check_stop)
        for (reference, original), output in zip(stored, outputs, strict=True):
            along = ForcedReply(
                kl=[float(f"{kl:.5g}") for kl in output.gaps.kl.tolist()],
                same_top=int(output.gaps.same_top.sum()),
                variance=float(output.gaps.variance.sum()),
                unseen=float(output.gaps.unseen.sum()),
            )
            pruned = _free_reply(self.prompter.decode_whole(output.reply), output.ended)
            departs = None if reference.reply == output.reply else common_length([reference.reply, output.reply])
            records.append(ReplyRecord(dense=original, pruned=pruned, departs=departs, along=along))
        return records

    def _compare_texts(self, prompts: Sequence[Prompt]) -> list[ReplyRecord]:
        """Compare the replies as texts, and count where they part in the original's tokens."""
        queries = [chat_query(self.prompter, prompt.id, prompt.messages) for prompt in prompts]
        decoding, records = Decoding(self.original.prompts.budget, free=True), []
        replies = self.backend.answer(queries, self.prompter, decoding, self.original.files.progress.check_stop)
        for prompt, reply in zip(prompts, replies, strict=True):
            original, pruned = self.original.read(prompt)[1], _free_reply(reply.greedy.text, reply.greedy.ended)
            pair = sorted((original, pruned), key=lambda side: len(side.text.strip()))
            shorter, longer = (side.text.strip() for side in pair)
            # Another tokenizer's budget cuts the same words elsewhere.
            is_cut_short = bool(shorter) and not pair[0].ended and longer.startswith(shorter)
            is_same = shorter == longer or is_cut_short
            departs = None if is_same else common_length(self.original.prompter.encode_plain([shorter, longer]))
            records.append(ReplyRecord(dense=original, pruned=pruned, departs=departs, along=None))
        return records


def _free_reply(text: str, ended: bool) -> FreeReply:
    return FreeReply(text=text, ended=ended, loops=not ended and is_looping(text))
