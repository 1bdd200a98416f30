"""A probe's cells: the original on each part of the data, and each pruned model on all of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from prunelab.checkpoints import Checkpoints
from prunelab.data.chat import Message
from prunelab.evaluate.backend import Backend
from prunelab.evaluate.prompts import Prompter, prompt_difference
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.probe.models import Reference
from prunelab.labels import UNKNOWN_LANGUAGE, in_language
from prunelab.models.counts import unit_counts
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import place_model
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.servers.opening import AnyBackend, Served, serving
from prunelab.probe.suites.questions import BATCH_QUESTIONS, ItemSet, answer_questions, tally
from prunelab.probe.suites.replies import BATCH_PROMPTS, OriginalReplies, compare_replies
from prunelab.recipe import run_recipe
from prunelab.results.probe import OriginalAnswersCell, OriginalRepliesCell, PrunedAnswersCell
from prunelab.specs.jobs import ProbeSpec
from prunelab.specs.probing import AskingSettings
from prunelab.specs.recipes import Recipe
from prunelab.tasks.language import LanguageTask

REPLY_EFFORT = 2  # A free reply takes this many times the work of a question in all its formats.


@dataclass(frozen=True)
class Probe:
    context: Context
    spec: ProbeSpec
    reference: Reference
    sets: list[ItemSet]
    replies: list[OriginalReplies]  # for the prompts, and for those with tools

    def _prompter(self, tokenizer: Any) -> Prompter:
        return Prompter(tokenizer, self.spec.prompts_for(self.sets[0].language if self.sets else UNKNOWN_LANGUAGE))

    def _in_process(self, model: LanguageModel) -> InProcess:
        place_model(model, self.context.device)
        progress = self.context.progress
        backend = InProcess(model, check_stop=progress.check_stop)
        if not backend.batches_queries:
            progress.note(f"The cache of {type(model.module).__name__} cannot be branched, so the probe is slower.")
        return backend

    def _batch_size(self, backend: Backend, default: int) -> int:
        if not backend.batches_queries:
            return 1
        if not isinstance(backend, InProcess):  # A batch must keep all the server's requests in flight.
            default = max(default, 2 * self.spec.concurrency)
        return self.spec.batch_size or default

    def _ask(
        self, sets: list[ItemSet], backend: Backend, tokenizer: Any, label: str, checkpoints: Checkpoints
    ) -> dict[str, Any]:
        """Put these questions to a model, and return the fields of its cell that they fill."""
        size = self._batch_size(backend, BATCH_QUESTIONS["cpu" if self.context.device.type == "cpu" else "gpu"])
        records = {items.name: answer_questions(items, backend, tokenizer, label, size, checkpoints) for items in sets}
        return {"label": label, "tallies": {name: tally(records[name]) for name in records}, "detail": records}

    def _ask_pruned(self, backend: Backend, tokenizer: Any, label: str, checkpoints: Checkpoints) -> dict[str, Any]:
        """Put all the questions and prompts to a model, and return the fields that every pruned model's cell has."""
        fields = self._ask(self.sets, backend, tokenizer, label, checkpoints)
        size = self._batch_size(backend, BATCH_PROMPTS)
        fields["per_example"] = [
            record
            for each in self.replies
            for record in compare_replies(each, backend, tokenizer, label, size, checkpoints)
        ]
        return fields | {"role": "pruned"}

    @contextmanager
    def _serving(self, label: str, name: str, served: Served, note: Callable[[str], None]) -> Iterator[AnyBackend]:
        context = self.context
        context.cache.clear()  # The server needs the device's memory.
        context.progress.stage(f"Opening {label}")
        longest = max([items.longest for items in self.sets] + [each.prompts.longest for each in self.replies])
        prompter = self._prompter(self.reference.tokenizer)
        log = context.run.path / f"llama-server-{served.fingerprint}.log"
        with serving(
            name, self.spec, prompter, context.device, longest, log, note, context.progress.check_stop
        ) as backend:
            yield backend

    def _original_backend(self) -> AbstractContextManager[Backend]:
        if isinstance(model := self.reference.model, Served):
            return self._serving(model.label, self.spec.model, model, self.context.progress.note)
        return nullcontext(self._in_process(model.cached()))

    def original_cell(self, items: ItemSet) -> Cell[OriginalAnswersCell]:
        def compute(checkpoints: Checkpoints) -> OriginalAnswersCell:
            with self._original_backend() as backend:
                answers = self._ask([items], backend, self.reference.tokenizer, "dense", checkpoints)
            return OriginalAnswersCell(role="dense", **answers)

        identity = [self.reference.identity, _identity(items)]
        return Cell(in_language(items.name, "dense"), identity, OriginalAnswersCell, compute, len(items.items))

    def complete_original_replies(self) -> None:
        """Generate the original's replies. The pruned models' cells read them, so this must come first."""
        if not self.replies:
            return

        def compute(_: Checkpoints) -> OriginalRepliesCell:
            if incomplete := [replies for replies in self.replies if replies.missing()]:
                with self._original_backend() as backend:
                    for replies in incomplete:
                        replies.write(backend, self._batch_size(backend, BATCH_PROMPTS))
            return OriginalRepliesCell(prompts=self._prompt_count)

        cells = self.context.cells
        cell = Cell("prompts, dense", self._replies_identity, OriginalRepliesCell, compute, reusable=False)
        if cells.find(cell) and any(replies.missing() for replies in self.replies):
            cells.forget(cell)
        cells.complete([cell])

    @property
    def _prompt_count(self) -> int:
        return sum(len(replies.prompts.prompts) for replies in self.replies)

    @property
    def _replies_identity(self) -> list[object]:
        return [self.reference.identity, *(each.prompts.fingerprint for each in self.replies), *_mode(self.spec)]

    def pruned_cell(self, task: LanguageTask, recipe: Recipe) -> Cell[PrunedAnswersCell]:
        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            pruned = run_recipe(recipe, task, self.spec.seed, checkpoints)
            assert isinstance(pruned.model, LanguageModel)
            return PrunedAnswersCell(
                method=recipe.method,
                sparsity=recipe.pruning[0].target if len(recipe.pruning) == 1 else round(pruned.sparsity, 4),
                measured_sparsity=pruned.sparsity,
                blocks=next((step.blocks for step in reversed(pruned.steps) if step.blocks), []),
                steps=pruned.steps,
                notes=[note for step in pruned.steps for note in step.notes],
                **self._ask_pruned(self._in_process(pruned.model), pruned.model.tokenizer, recipe.label, checkpoints),
            )

        data = [task.calibration_for(step).fingerprint for step in recipe.steps]
        identity = [task.identity, dtype_name(task.export_dtype), recipe.tables(), data]
        return self._cell(recipe.label, identity, compute)

    def given_cell(self, label: str, task: LanguageTask) -> Cell[PrunedAnswersCell]:
        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            model = task.cached()
            share = task.record.get("sparsity")
            if share is None and not getattr(task.config, "quantization_config", None):
                left, size = unit_counts(model, "weights")
                share = (size - left) / size
            answers = self._ask_pruned(self._in_process(model), model.tokenizer, label, checkpoints)
            method = task.record.get("method", "given")
            return PrunedAnswersCell(method=method, sparsity=share, measured_sparsity=share, **answers)

        original, other = self._prompter(self.reference.tokenizer), self._prompter(task.tokenizer)
        for messages in [] if original.has_estimated_tokens else self._conversations():
            if how := prompt_difference(original, other, messages):
                self.context.progress.note(f"{label} does not get the same prompt as the original: {how}.")
                break
        return self._cell(label, task.identity, compute)

    def _conversations(self) -> list[Sequence[Message]]:
        """Return one conversation of each kind that the models will get."""
        asked = [self._prompter(self.reference.tokenizer).messages(items.items[0].question)[:1] for items in self.sets]
        prompts = [prompt for replies in self.replies for prompt in replies.prompts.prompts if not prompt.tools]
        by_roles = {tuple(turn["role"] for turn in prompt.messages): prompt.messages for prompt in prompts}
        return [*asked, *by_roles.values()]

    def served_cell(self, label: str, name: str, served: Served) -> Cell[PrunedAnswersCell]:
        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            notes: list[str] = []

            def note(text: str) -> None:  # The cell keeps its notes, for the runs that reuse it.
                if text not in notes:
                    notes.append(text)
                    self.context.progress.note(text)

            with self._serving(label, name, served, note) as backend:
                for mismatch in backend.mismatches:
                    note(f"{label}: {mismatch}. In everyday use it may answer otherwise than is measured here.")
                answers = self._ask_pruned(backend, self.reference.tokenizer, label, checkpoints)
                answers.update(mismatches=backend.mismatches, notes=notes)
            return PrunedAnswersCell(method=served.method, sparsity=None, measured_sparsity=None, **answers)

        identity = [served.fingerprint, served.runtime, self.reference.identity]  # It is sent the original's prompts.
        return replace(self._cell(label, identity, compute), reusable=served.reusable)

    def _cell(
        self, label: str, identity: object, compute: Callable[[Checkpoints], PrunedAnswersCell]
    ) -> Cell[PrunedAnswersCell]:
        whole: list[object] = [label, identity, list(map(_identity, self.sets))]
        effort = sum(len(items.items) for items in self.sets)
        if self.replies:
            whole.append(self._replies_identity)
            effort += REPLY_EFFORT * self._prompt_count
        return Cell(label, whole, PrunedAnswersCell, compute, effort)


def _identity(items: ItemSet) -> list[object]:
    settings = items.spec.model_dump(include={"seed", *AskingSettings.model_fields})
    wording = items.spec.prompts_for(items.language).model_dump()
    return [items.fingerprint, items.suite, items.facts.token_budget, wording, settings, *_mode(items.spec)]


def _mode(spec: ProbeSpec) -> list[str]:
    """Return nothing without thinking, so that the cells of stored runs keep their keys."""
    return ["thinking"] if spec.thinking else []
