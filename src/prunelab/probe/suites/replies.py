"""Prompts without answers: the original replies once, and other models are measured against its replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.prompts import Prompt
from prunelab.errors import RunError
from prunelab.evaluate.backend import Backend, Decoding, ReferenceReply
from prunelab.evaluate.generation import chat_query, generate_in_batches
from prunelab.evaluate.kl import SampledDistributions
from prunelab.evaluate.prompts import Prompter, PromptSet, common_length
from prunelab.evaluate.questions.grading import is_looping
from prunelab.files import digest
from prunelab.probe.backends.in_process import InProcess
from prunelab.results.probe import ForcedReply, FreeReply, ReplyRecord

BATCH_PROMPTS = 128
MEMORY_REMEDY = "Use shorter prompts, fewer --max-new-tokens or a smaller model."
_reply_in_batches = partial(generate_in_batches, remedy=MEMORY_REMEDY)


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
            for reference in backend.generate_reference(prompts, missing.budget):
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


def compare_replies(
    original: OriginalReplies, backend: Backend, tokenizer: Any, label: str, batch_size: int, checkpoints: Checkpoints
) -> list[ReplyRecord]:
    """Compare one model's replies with the original's. Distributions can be compared only over one vocabulary."""
    prompts = original.prompts
    prompter = Prompter(tokenizer, original.prompter.wording)
    shares_tokens = tokenizer.get_vocab() == original.prompter.tokenizer.get_vocab()
    compare = _compare_distributions if shares_tokens and "distributions" in backend.capabilities else _compare_texts

    def generate(batch: slice) -> list[ReplyRecord]:
        return compare(prompts.prompts[batch], original, backend, prompter)

    return _reply_in_batches(
        generate,
        len(prompts.prompts),
        batch_size,
        checkpoints.progress,
        f"Replying: {label}",
        batch_end=prompts.batch_end,
        checkpoints=checkpoints.within("replies"),
        saved_as=list[ReplyRecord],
    )


def _compare_distributions(
    prompts: Sequence[Prompt], original: OriginalReplies, backend: Backend, prompter: Prompter
) -> list[ReplyRecord]:
    stored = [original.read(prompt) for prompt in prompts]
    references = [
        replace(reference, prompt=prompter.tokens_of(prompt.messages))
        for (reference, _), prompt in zip(stored, prompts, strict=True)
    ]
    outputs = backend.teacher_force(references, original.prompts.budget)
    records = []
    for (reference, expected), output in zip(stored, outputs, strict=True):
        along = ForcedReply(
            kl=[float(f"{kl:.5g}") for kl in output.divergence.kl.tolist()],
            same_top=int(output.divergence.same_top.sum()),
            variance=float(output.divergence.variance.sum()),
            unseen=float(output.divergence.unseen.sum()),
        )
        pruned = _free_reply(prompter.decode_whole(output.reply), output.ended)
        departs = None if reference.reply == output.reply else common_length([reference.reply, output.reply])
        records.append(ReplyRecord(dense=expected, pruned=pruned, departs=departs, along=along))
    return records


def _compare_texts(
    prompts: Sequence[Prompt], original: OriginalReplies, backend: Backend, prompter: Prompter
) -> list[ReplyRecord]:
    """Compare the replies as texts, and count where they part in the original's tokens."""
    queries = [chat_query(prompter, prompt.id, prompt.messages) for prompt in prompts]
    replies = backend.answer(queries, prompter, Decoding(original.prompts.budget, free=True))
    records = []
    for prompt, reply in zip(prompts, replies, strict=True):
        _, expected = original.read(prompt)
        pruned = _free_reply(reply.greedy.text, reply.greedy.ended)
        pair = sorted((expected, pruned), key=lambda side: len(side.text.strip()))
        shorter, longer = (side.text.strip() for side in pair)
        # Another tokenizer's budget cuts the same words elsewhere.
        is_cut_short = bool(shorter) and not pair[0].ended and longer.startswith(shorter)
        is_same = shorter == longer or is_cut_short
        departs = None if is_same else common_length(original.prompter.encode_plain([shorter, longer]))
        records.append(ReplyRecord(dense=expected, pruned=pruned, departs=departs, along=None))
    return records


def _free_reply(text: str, ended: bool) -> FreeReply:
    return FreeReply(text=text, ended=ended, loops=not ended and is_looping(text))
