"""Prompts without answers: the original replies once, and other models are measured against its replies."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.prompts import Prompt
from prunelab.errors import RunError
from prunelab.evaluate.backend import PARSED_CALL, Backend, Completion, Decoding, ReferenceReply
from prunelab.evaluate.generation import chat_query, generate_in_batches
from prunelab.evaluate.kl import SampledDistributions
from prunelab.evaluate.prompt_sets import PromptSet
from prunelab.evaluate.prompts import Prompter, common_length
from prunelab.evaluate.questions.grading import grade_reply, is_looping
from prunelab.evaluate.questions.tool_calls import opening_tag
from prunelab.files import Json, digest
from prunelab.probe.servers.tokenizer import have_one_vocabulary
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

    def write(self, backend: Backend, batch_size: int) -> None:
        """Generate and store the replies that are missing. A server may give only their text."""
        progress, missing = self.files.progress, self.prompts.subset(self.missing())

        def generate(batch: slice) -> list[Prompt]:
            prompts = missing.prompts[batch]
            if "references" not in backend.capabilities:
                for prompt, reply in zip(
                    prompts, _replies_to(prompts, backend, self.prompter, missing.budget), strict=True
                ):
                    self.files.save_tensors(self._name(prompt), {}, asdict(reply))
                return prompts
            tokens = [self.prompter.tokens_of(prompt.messages, prompt.tools) for prompt in prompts]
            for prompt, reference in zip(prompts, backend.generate_reference(tokens, missing.budget), strict=True):
                facts = {"reply": reference.reply, "ended": reference.ended}
                self.files.save_tensors(self._name(prompt), reference.distributions._asdict(), facts)
            return prompts

        count, stage = len(missing.prompts), _stage(self.prompts, "dense")
        skipped = len(self.prompts.prompts) - count
        _reply_in_batches(generate, count, batch_size, progress, stage, batch_end=missing.batch_end, skipped=skipped)

    def read(self, prompt: Prompt) -> tuple[ReferenceReply | None, FreeReply]:
        """Return the reply with its distributions, if they were kept, and as text."""
        if (saved := self._load(prompt)) is None:
            raise RunError(f"The original model's reply to prompt {prompt.id} has gone from {self.files.folder}.")
        tensors, facts = saved
        if not tensors:
            return None, _free_reply(**facts)
        tokens = self.prompter.tokens_of(prompt.messages, prompt.tools)
        reference = ReferenceReply(tokens, facts["reply"], SampledDistributions(**tensors))
        return reference, _free_reply(self.prompter.decode_whole(facts["reply"]), facts["ended"])

    def _name(self, prompt: Prompt) -> str:
        return digest(self.prompter.tokens_of(prompt.messages, prompt.tools), *prompt.tools)

    def _load(self, prompt: Prompt) -> tuple[dict[str, Tensor], Json] | None:
        return self.files.load_tensors(self._name(prompt))


def _stage(prompts: PromptSet, label: str) -> str:
    return f"{'Calling tools' if prompts.suite == 'tools' else 'Replying'}: {label}"


def _replies_to(prompts: Sequence[Prompt], backend: Backend, prompter: Prompter, budget: int) -> list[Completion]:
    queries = [chat_query(prompter, prompt.id, prompt.messages, prompt.tools) for prompt in prompts]
    return [reply.greedy for reply in backend.answer(queries, prompter, Decoding(budget, free=True))]


def compare_replies(
    original: OriginalReplies, backend: Backend, tokenizer: Any, label: str, batch_size: int, checkpoints: Checkpoints
) -> list[ReplyRecord]:
    """Compare one model's replies with the original's. Distributions can be compared only over one vocabulary."""
    prompts = original.prompts
    prompter = replace(original.prompter, tokenizer=tokenizer)
    has_distributions = "distributions" in backend.capabilities and original.read(prompts.prompts[0])[0]
    is_comparable = has_distributions and have_one_vocabulary(original.prompter.tokenizer, tokenizer)
    compare = _compare_distributions if is_comparable else _compare_texts

    def generate(batch: slice) -> list[ReplyRecord]:
        records = compare(prompts.prompts[batch], original, backend, prompter)
        return [
            _graded(*pair, original.prompter, prompter) for pair in zip(records, prompts.prompts[batch], strict=True)
        ]

    return _reply_in_batches(
        generate,
        len(prompts.prompts),
        batch_size,
        checkpoints.progress,
        _stage(prompts, label),
        batch_end=prompts.batch_end,
        checkpoints=checkpoints.within("replies" if prompts.suite == "prompts" else prompts.suite),
        saved_as=list[ReplyRecord],
    )


def _graded(record: ReplyRecord, prompt: Prompt, original: Prompter, other: Prompter) -> ReplyRecord:
    dense, pruned = grade_reply(record.dense, prompt, original), grade_reply(record.pruned, prompt, other)
    if dense.calls and pruned.calls and PARSED_CALL not in dense.text + pruned.text:
        tag = opening_tag(dense.answer or dense.text, dense.calls[0].name)
        if tag and tag not in pruned.text:
            pruned = pruned.model_copy(update={"calls": []})
    return record.model_copy(update={"dense": dense, "pruned": pruned})


def _compare_distributions(
    prompts: Sequence[Prompt], original: OriginalReplies, backend: Backend, prompter: Prompter
) -> list[ReplyRecord]:
    stored = [(reference, reply) for reference, reply in map(original.read, prompts) if reference]
    references = [
        replace(reference, prompt=prompter.tokens_of(prompt.messages, prompt.tools))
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
    replies = _replies_to(prompts, backend, prompter, original.prompts.budget)
    records = []
    for prompt, reply in zip(prompts, replies, strict=True):
        _, expected = original.read(prompt)
        pruned = _free_reply(reply.text, reply.ended)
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
