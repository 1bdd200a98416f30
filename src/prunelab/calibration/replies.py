"""Calibration on the dense model's own replies to prompts that have no answers."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.overlap import distinct, is_marked
from prunelab.data.questions.prompts import Prompt
from prunelab.data.questions.reading import Question
from prunelab.files import digest, seed_from
from prunelab.probe.backends.base import Backend, Completion, Decoding, Query
from prunelab.probe.prompts import Prompter, common_length
from prunelab.progress import Progress


def mark_of(prompt: Prompt) -> str:
    """By which an export records the prompts that calibrated it, as it does passages."""
    return digest(prompt.messages)


def calibrated(item: Prompt | Question, marks: Collection[str]) -> bool:
    """Return whether a prompt or a question's passage is among the `calibration_passages` of an export's record."""
    if not marks:
        return False
    if isinstance(item, Question):
        return item.cluster in marks or is_marked(item.passage or item.question, marks)
    return mark_of(item) in marks or is_marked(max(item.requests, key=len), marks)


def shuffled(prompts: Sequence[Prompt], seed: int) -> list[Prompt]:
    """In the order that a probe's --limit samples from. A prompt that is repeated comes once."""
    return distinct(sorted(prompts, key=lambda each: seed_from(seed, each.messages)), lambda each: each.content)


def replies_of(
    backend: Backend, prompts: Sequence[Prompt], prompter: Prompter, budget: int, batch_size: int, progress: Progress
) -> list[Completion]:
    queries = [Query(each.id, each.id, prompter.rendered(each.messages), messages=each.messages) for each in prompts]
    said = list[Completion]()
    while part := queries[len(said) : len(said) + batch_size]:
        said += [
            each.greedy for each in backend.answer(part, prompter, Decoding(budget, free=True), progress.check_stop)
        ]
    return said


def conversations(prompter: Prompter, prompts: Sequence[Prompt], said: Sequence[Completion], limit: int) -> Calibration:
    """In the prompts' order."""
    rows = [_conversation(prompter, *pair, limit) for pair in zip(prompts, said, strict=True)]
    return Calibration.of_conversations(rows, tuple(map(mark_of, prompts)))


def _conversation(prompter: Prompter, prompt: Prompt, said: Completion, limit: int) -> tuple[Tensor, Tensor]:
    text, end = prompter.rendered(prompt.messages), prompter.tokenizer.eos_token_id
    before, after = prompter.encode([text, text + said.text])
    tokens = torch.tensor([*after, *[end] * (end is not None and (said.ended or after == before))][:limit])
    return tokens, torch.arange(len(tokens)) >= max(1, common_length([before, after]))
