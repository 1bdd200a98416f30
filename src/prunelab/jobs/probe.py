"""`probe`: can the pruned model still say the answers, or only pick them?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions import load_questions
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.recipes import announce, read_calibration
from prunelab.models.devices import dtype_name
from prunelab.models.language import LanguageModel, position_limit
from prunelab.models.structures import STRUCTURES
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.asking import ask_sets
from prunelab.probe.suites.sets import ItemSet, item_row, item_set
from prunelab.recipes.run import run_recipe
from prunelab.report.items import write_items
from prunelab.results.probe import DenseAnswersCell, ProbedModel, ProbeResult, PrunedAnswersCell, Subject
from prunelab.specs.idle import idle_warnings
from prunelab.specs.jobs import AskingSettings, ProbeSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.sugar import recipes_of
from prunelab.tasks.language import LanguageTask
from prunelab.verdicts.illusion import classify, diagnose, gate


def run(context: Context, spec: ProbeSpec) -> ProbeResult:
    context.progress.stage("Reading the questions")
    questions = load_questions(spec.data, language=spec.language, encoding=spec.encoding, columns=spec.columns)
    dense = LanguageTask(context, spec, context.model_source())
    given = LanguageTask(context, spec, context.locate(spec.pruned, "pruned model")) if spec.pruned else None
    tasks, sets = [dense, given] if given else [dense], list[ItemSet]()
    seen = {each for task in tasks for each in task.record.get("calibration_passages", [])}
    for each in questions:
        models = [
            (Prompter(task.tokenizer, spec.prompts_for(each.language)), position_limit(task.config)) for task in tasks
        ]
        sets += filter(None, [item_set(each, models, spec, spec.limit, spec.seed, seen, context.progress.note)])
    if not sets:
        raise InputError("No question is left to ask: " + " ".join(context.progress.notes))
    context.pin("questions", ", ".join(spec.data), digest([each.fingerprint for each in sets]))
    wording = {each.language: spec.prompts_for(each.language).model_dump() for each in sets}
    chat = bool(dense.tokenizer.chat_template)
    context.record(dtype=dtype_name(dense.dtype), prompts=wording, thinking="off", chat_template=chat)
    dense.probed_passages = {item.question.cluster for each in sets for item in each.items}
    openings = [text for prompter, _ in models if (text := prompter.opening)]
    probe, recipes = Probe(context, spec, sets, openings), recipes_of(spec, dense.rules)
    for task in tasks:
        task.require_token_head("a probe")
    for recipe in {repr(each.outline()): each for each in recipes}.values():
        announce(context, dense, recipe)
    for recipe in recipes:
        read_calibration(context, dense, recipe)
    for warning in idle_warnings(spec, recipes, dense.rules):
        context.progress.note(warning)
    pruned_cells = [probe.given_cell(given)] if given else [probe.pruned_cell(dense, recipe) for recipe in recipes]
    cells: list[Cell[DenseAnswersCell | PrunedAnswersCell]] = [
        *(probe.dense_cell(dense, each) for each in sets),
        *pruned_cells,
    ]
    answers = context.cells.complete(cells)
    context.progress.stage("Weighing the answers")
    return probe.summary(answers[: len(sets)], [each for each in answers if isinstance(each, PrunedAnswersCell)])


@dataclass(frozen=True)
class Probe:
    context: Context
    spec: ProbeSpec
    sets: list[ItemSet]
    openings: list[str]  # which earlier releases left out of a prompt, so that their answers must not be mixed in

    def _identity(self, items: ItemSet) -> list[object]:
        settings = self.spec.model_dump(include={"seed", *AskingSettings.model_fields})
        return [
            items.fingerprint,
            items.facts.token_budget,
            self.spec.prompts_for(items.language).model_dump(),
            settings,
            *self.openings,
        ]

    def _ask(
        self, model: LanguageModel, label: str, sets: Sequence[ItemSet], checkpoints: Checkpoints
    ) -> dict[str, Any]:
        """The fields that both kinds of cell have."""
        records, tallies = ask_sets(model, self.context.device, label, sets, self.spec, checkpoints)
        return {"label": label, "tallies": tallies, "detail": records}

    def dense_cell(self, task: LanguageTask, items: ItemSet) -> Cell[DenseAnswersCell]:
        def compute(checkpoints: Checkpoints) -> DenseAnswersCell:
            return DenseAnswersCell(role="dense", **self._ask(task.cached(), "dense", [items], checkpoints))

        identity = [task.identity, self._identity(items)]
        return Cell(f"dense  {items.language}", identity, DenseAnswersCell, compute, len(items.items))

    def pruned_cell(self, task: LanguageTask, recipe: Recipe) -> Cell[PrunedAnswersCell]:
        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            pruned = run_recipe(recipe, task, self.spec.seed, checkpoints)
            assert isinstance(pruned.model, LanguageModel)
            return PrunedAnswersCell(
                role="pruned",
                method=recipe.method,
                sparsity=recipe.pruning[0].target if len(recipe.pruning) == 1 else round(pruned.sparsity, 4),
                measured_sparsity=pruned.sparsity,
                blocks=next((step.blocks for step in reversed(pruned.steps) if step.blocks), []),
                steps=pruned.steps,
                notes=[note for step in pruned.steps for note in step.notes],
                **self._ask(pruned.model, recipe.label, self.sets, checkpoints),
            )

        data = [task.calibration(step.calibration).fingerprint for step in recipe.steps]
        identity = [task.identity, dtype_name(task.export_dtype), recipe.tables(), data]
        return self._cell(recipe.label, identity, compute, rekeyed=not self.openings)

    def given_cell(self, task: LanguageTask) -> Cell[PrunedAnswersCell]:
        def compute(checkpoints: Checkpoints) -> PrunedAnswersCell:
            model, share = task.cached(), task.record.get("sparsity")
            if share is None and not getattr(model.module, "is_quantized", False):
                left, size = STRUCTURES["weights"].count(model)
                share = (size - left) / size
            answers, method = self._ask(model, label, self.sets, checkpoints), task.record.get("method", "given")
            return PrunedAnswersCell(role="pruned", method=method, sparsity=share, measured_sparsity=share, **answers)

        label = Path(self.spec.pruned or "").name
        return self._cell(label, task.identity, compute)

    def _cell(
        self,
        label: str,
        identity: object,
        compute: Callable[[Checkpoints], PrunedAnswersCell],
        *,
        rekeyed: bool = False,
    ) -> Cell[PrunedAnswersCell]:
        identity, effort = (
            [label, identity, list(map(self._identity, self.sets))],
            sum(len(each.items) for each in self.sets),
        )
        return Cell(label, identity, PrunedAnswersCell, compute, effort, rekeyed=rekeyed)

    def summary(
        self, dense: Sequence[DenseAnswersCell | PrunedAnswersCell], pruned: Sequence[PrunedAnswersCell]
    ) -> ProbeResult:
        results, all_rows, spec = [], [], self.spec
        for items, before in zip(self.sets, dense, strict=True):
            for after in pruned:
                subject = Subject(
                    language=items.language, label=after.label, method=after.method, sparsity=after.sparsity
                )
                triples = zip(items.items, before.detail[items.language], after.detail[items.language], strict=True)
                rows = [item_row(subject, item, a, b, *classify(a, b, spec.demotion_rank)) for item, a, b in triples]
                pruning = after.model_dump(include={"measured_sparsity", "blocks", "steps"})
                results.append(ProbedModel(**dict(diagnose(rows)), **dict(items.facts), **pruning))
                all_rows += rows
        write_items(self.context.run, all_rows)
        notes = [note for each in pruned for note in each.notes]
        return ProbeResult(results=results, gate=gate(results, spec.max_dissociation, spec.max_open_drop), notes=notes)
