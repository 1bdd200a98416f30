"""A probe's cells: the original on each part of the data, and each pruned model on all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prunelab.checkpoints import Checkpoints
from prunelab.data.chat import Message
from prunelab.evaluate.prompts import Prompter, prompt_difference
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.labels import UNKNOWN_LANGUAGE, in_language
from prunelab.models.counts import unit_counts
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import place
from prunelab.probe.backends.in_process import InProcess
from prunelab.probe.servers.opening import Served, serving
from prunelab.probe.suites.questions import ItemSet
from prunelab.probe.suites.replies import OriginalReplies
from prunelab.probe.suites.runner import ProbeRunner, accuracies
from prunelab.recipe import run_recipe
from prunelab.results.probe import AnswerRecord, DenseAnswersCell, DenseRepliesCell, PrunedAnswersCell
from prunelab.specs.jobs import ProbeSpec
from prunelab.specs.probing import AskingSettings
from prunelab.specs.recipes import Recipe
from prunelab.tasks.language import LanguageTask

REPLY_EFFORT = 2  # A free reply takes this many times the work of a question in all its formats.


@dataclass(frozen=True)
class Probe:
    context: Context
    spec: ProbeSpec
    tasks: Sequence[LanguageTask]  # The original comes first, and then the given models that load in this process.
    sets: list[ItemSet]
    replies: OriginalReplies | None

    @property
    def original(self) -> LanguageTask:
        return self.tasks[0]

    def _prompter(self, task: LanguageTask) -> Prompter:
        return Prompter(task.tokenizer, self.spec.prompts_for(self.sets[0].language if self.sets else UNKNOWN_LANGUAGE))

    def _identity(self, items: ItemSet) -> list[object]:
        settings = self.spec.for_language(items.language).model_dump(include={"seed", *AskingSettings.model_fields})
        wording = self.spec.prompts_for(items.language).model_dump()
        return [items.fingerprint, items.suite, items.facts.token_budget, wording, settings]

    def _runner(self, model: LanguageModel, label: str, checkpoints: Checkpoints) -> ProbeRunner:
        place(model, self.context.device)
        backend, name = InProcess(model), type(model.module).__name__
        if not backend.batches_queries:
            checkpoints.progress.note(f"The cache of {name} cannot be branched, so the probe is slower.")
        return ProbeRunner(backend, model.tokenizer, label, self.spec, self.context.device, checkpoints)

    def original_cell(self, items: ItemSet) -> Cell[DenseAnswersCell]:
        def compute(checkpoints: Checkpoints) -> DenseAnswersCell:
            records = {items.name: self._runner(self.original.cached(), "dense", checkpoints).answer(items)}
            return DenseAnswersCell(role="dense", label="dense", tallies=_tallies(records), detail=records)

        identity = [self.original.identity, self._identity(items)]
        return Cell(in_language(items.name, "dense"), identity, DenseAnswersCell, compute, len(items.items))

    def complete_original_replies(self) -> None:
        """Generate the original's replies. The pruned models' cells read them, so this must come first."""
        if (replies := self.replies) is None:
            return

        def compute(checkpoints: Checkpoints) -> DenseRepliesCell:
            if replies.missing():
                self._runner(self.original.cached(), "dense", checkpoints).generate_reference(replies)
            return DenseRepliesCell(prompts=len(replies.prompts.prompts))

        cells, identity = self.context.cells, [self.original.identity, replies.prompts.fingerprint]
        cell = Cell("prompts, dense", identity, DenseRepliesCell, compute, reusable=False)
        if cells.find(cell) and replies.missing():
            cells.forget(cell)
        cells.complete([cell])

    def _answers(self, runner: ProbeRunner) -> dict[str, Any]:
        """Ask the model everything, and return the fields that every pruned model's cell has."""
        records = {items.name: runner.answer(items) for items in self.sets}
        replies = runner.compare_replies(self.replies) if self.replies else []
        fields = {"tallies": _tallies(records), "detail": records, "per_example": replies}
        return {"role": "pruned", "label": runner.label} | fields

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
                **self._answers(self._runner(pruned.model, recipe.label, checkpoints)),
            )

        data = [task.calibration_for(step).fingerprint for step in recipe.steps]
        identity = [task.identity, dtype_name(task.export_dtype), recipe.tables(), data]
        return self._cell(recipe.label, identity, compute)

    def given_cell(self, label: str, task: LanguageTask) -> Cell[PrunedAnswersCell]:
        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            model, share = task.cached(), task.record.get("sparsity")
            if share is None and not getattr(model.module, "is_quantized", False):
                left, size = unit_counts(model, "weights")
                share = (size - left) / size
            answers, method = self._answers(self._runner(model, label, checkpoints)), task.record.get("method", "given")
            return PrunedAnswersCell(method=method, sparsity=share, measured_sparsity=share, **answers)

        original, other = self._prompter(self.original), self._prompter(task)
        for messages in self._conversations():
            if how := prompt_difference(original, other, messages):
                self.context.progress.note(f"{label} does not get the same prompt as the original: {how}.")
                break
        return self._cell(label, task.identity, compute)

    def _conversations(self) -> list[Sequence[Message]]:
        """Return one conversation of each kind that the models will get."""
        asked = [self._prompter(self.original).messages(each.items[0].question)[:1] for each in self.sets]
        prompts = self.replies.prompts.prompts if self.replies else []
        by_roles = {tuple(turn["role"] for turn in prompt.messages): prompt.messages for prompt in prompts}
        return [*asked, *by_roles.values()]

    def served_cell(self, label: str, name: str, served: Served) -> Cell[PrunedAnswersCell]:
        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            context, progress, notes = self.context, self.context.progress, list[str]()

            def note(text: str) -> None:  # The cell keeps its notes, for the runs that reuse it.
                notes.append(text)
                progress.note(text)

            context.cache.clear()  # The server needs the device's memory.
            progress.stage(f"Opening {label}")
            lengths = [items.longest for items in self.sets]
            longest = max([*lengths, self.replies.prompts.longest if self.replies else 0])
            prompter, log = self._prompter(self.original), context.run.path / f"llama-server-{served.fingerprint}.log"
            with serving(name, self.spec, prompter, context.device, longest, log, note, progress.check_stop) as backend:
                for mismatch in backend.mismatches:
                    note(f"{label}: {mismatch}. In everyday use it may answer otherwise than is measured here.")
                runner = ProbeRunner(backend, prompter.tokenizer, label, self.spec, context.device, checkpoints)
                answers = self._answers(runner)
                answers.update(mismatches=backend.mismatches, notes=notes)
            return PrunedAnswersCell(method=served.method, sparsity=None, measured_sparsity=None, **answers)

        identity = [served.fingerprint, served.runtime, self.original.identity]  # It is sent the original's prompts.
        return replace(self._cell(label, identity, compute), reusable=served.reusable)

    def _cell(
        self, label: str, identity: object, compute: Callable[[Checkpoints], PrunedAnswersCell]
    ) -> Cell[PrunedAnswersCell]:
        whole: list[object] = [label, identity, list(map(self._identity, self.sets))]
        effort = sum(len(each.items) for each in self.sets)
        if self.replies:
            whole.append([self.original.identity, self.replies.prompts.fingerprint])
            effort += REPLY_EFFORT * len(self.replies.prompts.prompts)
        return Cell(label, whole, PrunedAnswersCell, compute, effort)


def _tallies(records: dict[str, list[AnswerRecord]]) -> dict[str, dict[str, int | float]]:
    return {name: {"items": len(each)} | accuracies(each) for name, each in records.items()}
