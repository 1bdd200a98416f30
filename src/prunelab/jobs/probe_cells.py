"""A probe's cells: the original on each part of the data, and each pruned model on all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prunelab.checkpoints import Checkpoints
from prunelab.data.chat import Message
from prunelab.evaluate.backend import Backend
from prunelab.evaluate.prompts import Prompter, prompt_difference
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.labels import UNKNOWN_LANGUAGE, in_language
from prunelab.models.counts import unit_counts
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import place_model
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.servers.opening import Served, serving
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
    original: LanguageTask
    sets: list[ItemSet]
    replies: OriginalReplies | None

    def _prompter(self, task: LanguageTask) -> Prompter:
        return Prompter(task.tokenizer, self.spec.prompts_for(self.sets[0].language if self.sets else UNKNOWN_LANGUAGE))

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
        if self.replies:
            size = self._batch_size(backend, BATCH_PROMPTS)
            fields["per_example"] = compare_replies(self.replies, backend, tokenizer, label, size, checkpoints)
        return fields | {"role": "pruned"}

    def original_cell(self, items: ItemSet) -> Cell[OriginalAnswersCell]:
        def compute(checkpoints: Checkpoints) -> OriginalAnswersCell:
            model = self.original.cached()
            answers = self._ask([items], self._in_process(model), model.tokenizer, "dense", checkpoints)
            return OriginalAnswersCell(role="dense", **answers)

        identity = [self.original.identity, _identity(items)]
        return Cell(in_language(items.name, "dense"), identity, OriginalAnswersCell, compute, len(items.items))

    def complete_original_replies(self) -> None:
        """Generate the original's replies. The pruned models' cells read them, so this must come first."""
        if (replies := self.replies) is None:
            return

        def compute(_: Checkpoints) -> OriginalRepliesCell:
            if replies.missing():
                backend = self._in_process(self.original.cached())
                replies.write(backend, self._batch_size(backend, BATCH_PROMPTS))
            return OriginalRepliesCell(prompts=len(replies.prompts.prompts))

        cells = self.context.cells
        identity = [self.original.identity, replies.prompts.fingerprint]
        cell = Cell("prompts, dense", identity, OriginalRepliesCell, compute, reusable=False)
        if cells.find(cell) and replies.missing():
            cells.forget(cell)
        cells.complete([cell])

    def pruned_cell(self, recipe: Recipe) -> Cell[PrunedAnswersCell]:
        task = self.original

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

        original, other = self._prompter(self.original), self._prompter(task)
        for messages in self._conversations():
            if how := prompt_difference(original, other, messages):
                self.context.progress.note(f"{label} does not get the same prompt as the original: {how}.")
                break
        return self._cell(label, task.identity, compute)

    def _conversations(self) -> list[Sequence[Message]]:
        """Return one conversation of each kind that the models will get."""
        asked = [self._prompter(self.original).messages(items.items[0].question)[:1] for items in self.sets]
        prompts = self.replies.prompts.prompts if self.replies else []
        by_roles = {tuple(turn["role"] for turn in prompt.messages): prompt.messages for prompt in prompts}
        return [*asked, *by_roles.values()]

    def served_cell(self, label: str, name: str, served: Served) -> Cell[PrunedAnswersCell]:
        context, progress = self.context, self.context.progress

        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            notes: list[str] = []

            def note(text: str) -> None:  # The cell keeps its notes, for the runs that reuse it.
                if text not in notes:
                    notes.append(text)
                    progress.note(text)

            context.cache.clear()  # The server needs the device's memory.
            progress.stage(f"Opening {label}")
            lengths = [items.longest for items in self.sets]
            longest = max([*lengths, self.replies.prompts.longest if self.replies else 0])
            prompter = self._prompter(self.original)
            log = context.run.path / f"llama-server-{served.fingerprint}.log"
            with serving(name, self.spec, prompter, context.device, longest, log, note, progress.check_stop) as backend:
                for mismatch in backend.mismatches:
                    note(f"{label}: {mismatch}. In everyday use it may answer otherwise than is measured here.")
                answers = self._ask_pruned(backend, prompter.tokenizer, label, checkpoints)
                answers.update(mismatches=backend.mismatches, notes=notes)
            return PrunedAnswersCell(method=served.method, sparsity=None, measured_sparsity=None, **answers)

        identity = [served.fingerprint, served.runtime, self.original.identity]  # It is sent the original's prompts.
        return replace(self._cell(label, identity, compute), reusable=served.reusable)

    def _cell(
        self, label: str, identity: object, compute: Callable[[Checkpoints], PrunedAnswersCell]
    ) -> Cell[PrunedAnswersCell]:
        whole: list[object] = [label, identity, list(map(_identity, self.sets))]
        effort = sum(len(items.items) for items in self.sets)
        if self.replies:
            whole.append([self.original.identity, self.replies.prompts.fingerprint])
            effort += REPLY_EFFORT * len(self.replies.prompts.prompts)
        return Cell(label, whole, PrunedAnswersCell, compute, effort)


def _identity(items: ItemSet) -> list[object]:
    settings = items.spec.model_dump(include={"seed", *AskingSettings.model_fields})
    wording = items.spec.prompts_for(items.language).model_dump()
    return [items.fingerprint, items.suite, items.facts.token_budget, wording, settings]
