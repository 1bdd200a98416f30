"""Asking one model all that a probe holds, a batch at a time. Each batch is saved as it is done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from prunelab.checkpoints import Checkpoints
from prunelab.files import digest
from prunelab.hardware.devices import release_memory, retry_on_oom
from prunelab.labels import in_language
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import place
from prunelab.probe.backends.base import Backend, Decoding
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.reasoning import ReasoningAsker
from prunelab.probe.suites.replies import DenseReplies, Follower
from prunelab.probe.suites.sets import ItemSet
from prunelab.probe.suites.short_answers import Asker
from prunelab.results.divergence import ReplyRecord
from prunelab.results.probe import FORMATS, AnswerRecord
from prunelab.specs.jobs import ProbeSpec

BATCH_QUESTIONS = {"cpu": 48, "gpu": 128}
BATCH_PROMPTS = 128
MEMORY_REMEDY = "Use --no-recovery, shorter passages or a smaller model."
PROMPTS_REMEDY = "Use shorter prompts, fewer --max-new-tokens or a smaller model."


def in_process(model: LanguageModel, device: torch.device, note: Callable[[str], None]) -> InProcess:
    place(model, device)
    if not (backend := InProcess(model)).batches_queries:
        note(f"The cache of {type(model.module).__name__} cannot be branched, so the probe is slower.")
    return backend


@dataclass(frozen=True)
class Asking:
    backend: Backend
    tokenizer: Any  # that makes its prompts
    label: str
    spec: ProbeSpec
    device: torch.device
    checkpoints: Checkpoints

    def questions(self, sets: Sequence[ItemSet]) -> dict[str, list[AnswerRecord]]:
        """By each set's name."""
        usual, note = BATCH_QUESTIONS["cpu" if self.device.type == "cpu" else "gpu"], self.checkpoints.progress.note
        return {
            each.name: retry_on_oom(partial(self._ask_set, each), self._batch_size(usual), note, MEMORY_REMEDY)
            for each in sets
        }

    def generate_reference(self, dense: DenseReplies) -> None:
        assert isinstance(self.backend, InProcess)
        work = partial(dense.write, self.backend)
        retry_on_oom(work, self._batch_size(BATCH_PROMPTS), self.checkpoints.progress.note, PROMPTS_REMEDY)

    def teacher_force(self, dense: DenseReplies) -> list[ReplyRecord]:
        shares_tokens = self.tokenizer.get_vocab() == dense.prompter.tokenizer.get_vocab()
        prompter = Prompter(self.tokenizer, dense.prompter.wording)
        follower = Follower(
            dense, self.backend, prompter, shares_tokens and "distributions" in self.backend.capabilities
        )
        work = partial(follower.follow_all, self.label, self.checkpoints.within("replies"))
        return retry_on_oom(work, self._batch_size(BATCH_PROMPTS), self.checkpoints.progress.note, PROMPTS_REMEDY)

    def _batch_size(self, usual: int) -> int:
        if not isinstance(self.backend, InProcess):  # a batch must keep all the server's requests in flight
            usual = max(usual, 2 * self.spec.concurrency)
        return self.spec.batch_size or usual if self.backend.batches_queries else 1

    def _asker(self, items: ItemSet) -> Asker | ReasoningAsker:
        spec = self.spec.for_language(items.language)
        prompter = Prompter(self.tokenizer, spec.prompts_for(items.language))
        asker = partial(
            Asker,
            self.backend,
            prompter,
            per_token=spec.choice_score == "mean",
            after_step=self.checkpoints.progress.check_stop,
        )
        if items.suite == "reasoning":
            return ReasoningAsker(asker(Decoding(prompter.budget(items.pool))), items.facts.token_budget)
        tries = (spec.beams, spec.samples) if spec.recovery else (0, 0)
        return asker(Decoding(spec.max_new_tokens or prompter.budget(items.pool), spec.seed, *tries, spec.top_p))

    def _ask_set(self, items: ItemSet, batch_size: int) -> list[AnswerRecord]:
        checkpoints = self.checkpoints.within(f"answers-{digest(items.name)}")
        asker, records = self._asker(items), list[AnswerRecord]()
        while (start := len(records)) < len(items.items):
            checkpoints.progress.stage(f"Asking: {in_language(items.name, self.label)}", start, len(items.items))
            part = slice(start, items.batch_end(start, batch_size))
            records += checkpoints.remembered(
                str(start), list[AnswerRecord], partial(asker.ask, items.items[part], items.examples[part])
            )
            release_memory()  # the tree's nodes point at each other
            right = tally(records)
            checkpoints.progress.emit({
                "event": "tally", "model": self.label, "language": items.name, "items": len(records),
                "open": right["open"], "prompted": right["prompted"], "choice": right.get("choice"),
            })  # fmt: skip
        return records


def tally(records: Sequence[AnswerRecord]) -> dict[str, float]:
    """The accuracy in each format that was measured."""
    forms = [form for form in FORMATS if records[0].is_right(form) is not None]
    return {form: sum(bool(each.is_right(form)) for each in records) / len(records) for form in forms}
