"""Put all of a probe's questions and prompts to one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from prunelab.checkpoints import Checkpoints
from prunelab.evaluate.backend import Backend, Decoding
from prunelab.evaluate.generation import generate_in_batches
from prunelab.evaluate.prompts import Prompter
from prunelab.files import digest
from prunelab.hardware.devices import release_memory
from prunelab.labels import in_language
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.suites.questions import ItemSet, QuestionRunner
from prunelab.probe.suites.replies import OriginalReplies, ReplyComparer
from prunelab.results.probe import ANSWER_FORMATS, AnswerRecord, ReplyRecord
from prunelab.specs.jobs import ProbeSpec

BATCH_QUESTIONS = {"cpu": 48, "gpu": 128}
BATCH_PROMPTS = 128


@dataclass(frozen=True)
class ProbeRunner:
    backend: Backend
    tokenizer: Any  # It builds the prompts, and for a served model it is the original's.
    label: str
    spec: ProbeSpec
    device: torch.device
    checkpoints: Checkpoints

    def generate_reference(self, original: OriginalReplies) -> None:
        assert isinstance(self.backend, InProcess)
        original.write(self.backend, self._batch_size(BATCH_PROMPTS))

    def compare_replies(self, original: OriginalReplies) -> list[ReplyRecord]:
        shares_tokens = self.tokenizer.get_vocab() == original.prompter.tokenizer.get_vocab()
        has_kl = shares_tokens and "distributions" in self.backend.capabilities
        comparer = ReplyComparer(original, self.backend, Prompter(self.tokenizer, original.prompter.wording), has_kl)
        return comparer.compare_all(self.label, self.checkpoints.within("replies"), self._batch_size(BATCH_PROMPTS))

    def answer(self, questions: ItemSet) -> list[AnswerRecord]:
        evaluator, progress = self._evaluator(questions), self.checkpoints.progress

        def after_batch(records: list[AnswerRecord]) -> None:
            release_memory()  # The tree's nodes point at each other.
            right = accuracies(records)
            progress.emit({
                "event": "tally", "model": self.label, "language": questions.name, "items": len(records),
                "open": right["open"], "prompted": right["prompted"], "choice": right.get("choice"),
            })  # fmt: skip

        return generate_in_batches(
            lambda batch: evaluator.ask(questions.items[batch], questions.examples[batch]),
            len(questions.items),
            self._batch_size(BATCH_QUESTIONS["cpu" if self.device.type == "cpu" else "gpu"]),
            progress,
            f"Asking: {in_language(questions.name, self.label)}",
            remedy="Use --no-recovery, shorter passages or a smaller model.",
            batch_end=questions.batch_end,
            after_batch=after_batch,
            checkpoints=self.checkpoints.within(f"answers-{digest(questions.name)}"),
            saved_as=list[AnswerRecord],
        )

    def _batch_size(self, default: int) -> int:
        if not self.backend.batches_queries:
            return 1
        if not isinstance(self.backend, InProcess):  # A batch must keep all the server's requests in flight.
            default = max(default, 2 * self.spec.concurrency)
        return self.spec.batch_size or default

    def _evaluator(self, questions: ItemSet) -> QuestionRunner:
        spec = self.spec.for_language(questions.language)
        prompter = Prompter(self.tokenizer, spec.prompts_for(questions.language))
        if questions.suite == "reasoning":
            decoding, reasoning_budget = Decoding(prompter.budget(questions.pool)), questions.facts.token_budget
        else:
            beams, samples = (spec.beams, spec.samples) if spec.recovery else (0, 0)
            budget = spec.max_new_tokens or prompter.budget(questions.pool)
            decoding, reasoning_budget = Decoding(budget, spec.seed, beams, samples, spec.top_p), None
        per_token, check_stop = spec.choice_score == "mean", self.checkpoints.progress.check_stop
        return QuestionRunner(self.backend, prompter, decoding, per_token, check_stop, reasoning_budget)


def accuracies(records: Sequence[AnswerRecord]) -> dict[str, float]:
    """Return the accuracy in each format that was measured."""
    formats = [name for name in ANSWER_FORMATS if records[0].is_right(name) is not None]
    return {name: sum(bool(record.is_right(name)) for record in records) / len(records) for name in formats}
