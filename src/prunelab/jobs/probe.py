"""`probe`: what has a compressed model lost, on the user's own questions and prompts?"""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.probe import ProbeData, load_probe_data
from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.evaluate.prompts import Prompter, PromptSet, prompt_set
from prunelab.evaluate.splits import all_questions, was_calibrated_on
from prunelab.files import digest
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.probe_cells import Probe
from prunelab.jobs.recipes import check_scope, read_calibration
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.models.kinds.language import position_limit
from prunelab.probe.servers.opening import Served, describe
from prunelab.probe.suites.questions import ItemSet, item_row, item_set
from prunelab.probe.suites.replies import OriginalReplies
from prunelab.report.jobs.items import write_items
from prunelab.results.base import Result
from prunelab.results.probe import (
    DivergedModel,
    ItemRow,
    OriginalAnswersCell,
    ProbedModel,
    ProbeResult,
    ProbeSubject,
    PromptRow,
    PrunedAnswersCell,
    PruningSettings,
)
from prunelab.seen_data import lacks_seen_data
from prunelab.specs.choices import is_served
from prunelab.specs.inputs import TaskInputs, probe_inputs
from prunelab.specs.jobs import ProbeSpec
from prunelab.specs.resolve import recipes_of
from prunelab.tasks.language import LanguageTask
from prunelab.verdicts import divergence
from prunelab.verdicts.gate import gate
from prunelab.verdicts.illusion import classify, diagnose

MAX_CUT = 0.2  # A note says so if a larger share of the original's reasoning runs out of tokens.
MEANINGS = {
    "choice": "choice among options",
    "ranks": "the ranks of answers",
    "beams": "beam search",
    "samples": "sampling",
    "kl": "KL divergence",
    "same_top": "same top token",
}


def run(context: Context, spec: ProbeSpec) -> ProbeResult:
    context.progress.stage("Reading the data")
    data = load_probe_data(spec)
    for note in data.notes:
        context.progress.note(note)
    inputs = probe_inputs(spec, LanguageTask.rules)
    original = LanguageTask(context, inputs, context.model_source())
    given = [_given(context, spec, inputs, number) for number in range(len(spec.pruned_models))]
    tasks = [original, *(model for model in given if isinstance(model, LanguageTask))]
    seen = {mark for model in (original, *given) for mark in model.record.get("calibration_passages", [])}
    sets = _item_sets(context, spec, data, tasks, seen)
    replies = _original_replies(context, spec, data, tasks, seen)
    _require_data(context, spec, sets, replies)
    recipes = recipes_of(spec, original.rules)
    wording = {items.language: spec.prompts_for(items.language).model_dump() for items in sets}
    chat = bool(original.tokenizer.chat_template)
    context.record(dtype=dtype_name(original.dtype), prompts=wording, thinking="off", chat_template=chat)
    questions = [item.question for items in sets for item in items.items]
    original.hold_out(questions, replies.prompts.prompts if replies else [])
    for task in tasks:
        task.require_token_head("a probe")
    for recipe in {repr(recipe.outline()): recipe for recipe in recipes}.values():
        check_scope(context, original, recipe)
    for recipe in recipes:
        read_calibration(context, original, recipe)
    probe = Probe(context, spec, original, sets, replies)
    cells: list[Cell[Result]] = [*map(probe.original_cell, sets), *map(probe.pruned_cell, recipes)]
    for label, name, model in zip(_labels(spec.pruned_models, given), spec.pruned_models, given, strict=True):
        cell = probe.served_cell(label, name, model) if isinstance(model, Served) else probe.given_cell(label, model)
        cells.append(cell)
    probe.complete_original_replies()
    return _summarise(probe, context.cells.complete(cells))


def _given(context: Context, spec: ProbeSpec, inputs: TaskInputs, number: int) -> LanguageTask | Served:
    name, role = spec.pruned_models[number], spec.pruned_role(number)
    if not is_served(name):
        return LanguageTask(context, inputs, context.locate(name, role))
    served = describe(name, spec)
    context.pin(role, name, served.fingerprint)
    if lacks_seen_data(served.record):
        context.progress.note(
            f"This machine has no record of the data that calibrated {served.label}. Test it on other data."
        )
    return served


def _labels(names: Sequence[str], models: Sequence[LanguageTask | Served]) -> list[str]:
    """Return each model's own name, with as much of its path as it takes to tell them apart."""
    given = zip(names, models, strict=True)
    labels = [model.label if isinstance(model, Served) else Path(name).name for name, model in given]
    for parts in (2, 3):
        longer = ["/".join(Path(name).parts[-parts:]) for name in names]
        labels = [old if labels.count(old) == 1 else new for old, new in zip(labels, longer, strict=True)]
    taken = [*labels, "dense"]
    return [label if taken.count(label) == 1 else name for label, name in zip(labels, names, strict=True)]


def _prompters(spec: ProbeSpec, tasks: Sequence[LanguageTask], language: str) -> list[tuple[Prompter, int]]:
    """Return each model's prompter and context length."""
    return [(Prompter(task.tokenizer, spec.prompts_for(language)), position_limit(task.config)) for task in tasks]


def _item_sets(
    context: Context, spec: ProbeSpec, data: ProbeData, tasks: Sequence[LanguageTask], seen: set[str]
) -> list[ItemSet]:
    note = context.progress.note
    languages = dict.fromkeys(questions.language for questions in data.questions)
    if absent := [code for code in spec.recovery_languages if code not in languages]:
        raise SpecError({"recovery_languages": unknown_name("language", absent[0], languages)})
    sets = []
    for questions in data.questions:
        prompters = _prompters(spec, tasks, questions.language)
        if items := item_set(questions, prompters, spec.for_language(questions.language), seen, note):
            sets.append(items)
    if sets:
        context.pin("question set", ", ".join(spec.data), digest([items.fingerprint for items in sets]))
    asked = {item.question.source for items in sets for item in items.items}
    for source in sorted({question.source for question in all_questions(data)} - asked):
        note(f"No question of {source} is asked.")
    return sets


def _original_replies(
    context: Context, spec: ProbeSpec, data: ProbeData, tasks: Sequence[LanguageTask], seen: set[str]
) -> OriginalReplies | None:
    prompters, progress = _prompters(spec, tasks, UNKNOWN_LANGUAGE), context.progress
    unseen = [prompt for prompt in data.prompts if not was_calibrated_on(prompt, seen)]
    if overlap := len(data.prompts) - len(unseen):
        progress.note(f"{overlap} prompts are left out, since they calibrated the pruning.")
    prompts = prompt_set(unseen, prompters, spec.max_new_tokens, spec.limit, spec.seed, progress.note)
    if prompts is None:
        return None
    context.pin("prompts", ", ".join(spec.data), prompts.fingerprint)
    for source in sorted({prompt.source for prompt in data.prompts} - {prompt.source for prompt in prompts.prompts}):
        progress.note(f"No prompt of {source} is asked.")
    folder = context.cells.shared_folder(["replies", tasks[0].identity, prompts.budget])
    return OriginalReplies(prompts, prompters[0][0], Checkpoints(folder, progress))


def _require_data(context: Context, spec: ProbeSpec, sets: Sequence[ItemSet], replies: OriginalReplies | None) -> None:
    if not sets and not replies:
        raise InputError(f"Nothing is left to ask. {' '.join(context.progress.notes)} Give other --data.")
    if spec.gates_prompts and not replies:
        raise InputError(
            "--max-kl and --min-same-top need prompts. Give some, or ask these questions with --suite prompts."
        )
    if spec.gates_questions and not sets:
        raise InputError(
            "--max-dissociation and --max-open-drop need questions with answers. For prompts, use --max-kl."
        )


def _summarise(probe: Probe, cells: Sequence[Result]) -> ProbeResult:
    """Write the rows of items.jsonl, and return the result."""
    probe.context.progress.stage("Summarising the answers")
    original = [cell for cell in cells if isinstance(cell, OriginalAnswersCell)]
    pruned = [cell for cell in cells if isinstance(cell, PrunedAnswersCell)]
    parts: list[tuple[ProbedModel | DivergedModel, Sequence[ItemRow | PromptRow]]] = [
        _on_questions(items, before, after, probe.spec.demotion_rank)
        for items, before in zip(probe.sets, original, strict=True)
        for after in pruned
    ]
    if probe.replies:
        parts += [_on_prompts(probe.replies.prompts, after) for after in pruned]
    write_items(probe.context.run, [row for _, rows in parts for row in rows])
    results = [result for result, _ in parts]
    notes = [note for cell in pruned for note in cell.notes]
    for cell in pruned:
        missing = [MEANINGS[name] for result in results if result.label == cell.label for name in result.not_measured]
        if names := ", ".join(dict.fromkeys(missing)):
            notes.append(f"{cell.label} cannot give these, so they are left empty: {names}.")
    for result in results:
        if isinstance(result, ProbedModel) and result.suite == "reasoning" and result.dense.cut > MAX_CUT:
            cut = f"{result.dense.cut:.0%} of the original's outputs were cut at {result.token_budget} tokens"
            probe.context.progress.note(f"{result.data_name}: {cut}. A larger --max-new-tokens may raise its score.")
    parameters = probe.original.parameters
    return ProbeResult(results=results, gate=gate(results, probe.spec), parameters=parameters, notes=notes)


def _subject(cell: PrunedAnswersCell, language: str, suite: str) -> ProbeSubject:
    return ProbeSubject(language=language, label=cell.label, method=cell.method, sparsity=cell.sparsity, suite=suite)


def _on_questions(
    items: ItemSet, before: OriginalAnswersCell, after: PrunedAnswersCell, demotion_rank: int
) -> tuple[ProbedModel, list[ItemRow]]:
    subject = _subject(after, items.language, items.suite)
    triples = zip(items.items, before.detail[items.name], after.detail[items.name], strict=True)
    rows = [item_row(subject, item, a, b, *classify(a, b, demotion_rank)) for item, a, b in triples]
    pruning = after.model_dump(include=set(PruningSettings.model_fields))
    return ProbedModel(**dict(diagnose(rows)), **dict(items.facts), **pruning), rows


def _on_prompts(prompts: PromptSet, after: PrunedAnswersCell) -> tuple[DivergedModel, list[PromptRow]]:
    subject = _subject(after, UNKNOWN_LANGUAGE, "prompts")
    rows = [
        PromptRow(**dict(subject), **dict(record), **asdict(prompt))
        for prompt, record in zip(prompts.prompts, after.per_example, strict=True)
    ]
    figures = divergence.divergence_of(rows)
    result = DivergedModel(
        **dict(subject),
        **after.model_dump(include=set(PruningSettings.model_fields)),
        items=len(rows),
        left_out=prompts.left_out,
        token_budget=prompts.budget,
        divergence=figures,
        by_source=divergence.by_source(rows, figures),
        not_measured=[name for name in ("kl", "same_top") if getattr(figures, name) is None],
        verdict=divergence.verdict(figures),
    )
    return result, rows
