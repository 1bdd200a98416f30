"""`probe`: what has a compressed model lost, on the user's own questions and prompts?"""

from collections.abc import Sequence
from pathlib import Path

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.probe import ProbeData, load_probe_data
from prunelab.data.questions.reading import QuestionSet
from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.evaluate.splits import all_questions, was_calibrated_on
from prunelab.files import digest
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.probe_cells import Probe
from prunelab.jobs.probe_summary import summary
from prunelab.jobs.recipes import check_scope, read_calibration
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.models.kinds.language import position_limit
from prunelab.probe.prompts import Prompter
from prunelab.probe.servers.opening import Served, describe
from prunelab.probe.suites.prompt_sets import prompt_set
from prunelab.probe.suites.replies import DenseReplies
from prunelab.probe.suites.sets import ItemSet, item_set
from prunelab.results.base import Result
from prunelab.results.probe import DenseAnswersCell, ProbeResult, PrunedAnswersCell
from prunelab.seen_data import lacks_seen_data
from prunelab.specs.catalogue import is_served
from prunelab.specs.jobs import ProbeSpec
from prunelab.specs.sugar import recipes_of
from prunelab.tasks.language import LanguageTask


def run(context: Context, spec: ProbeSpec) -> ProbeResult:
    context.progress.stage("Reading the data")
    data = load_probe_data(spec)
    for note in data.notes:
        context.progress.note(note)
    dense = LanguageTask(context, spec, context.model_source())
    given = [_given(context, spec, number) for number in range(len(spec.pruned_models))]
    tasks = [dense, *(each for each in given if isinstance(each, LanguageTask))]
    seen = {mark for model in (dense, *given) for mark in model.record.get("calibration_passages", [])}
    sets, replies = _item_sets(context, spec, data, tasks, seen), _dense_replies(context, spec, data, tasks, seen)
    _require_data(context, spec, sets, replies)
    probe, recipes = Probe(context, spec, tasks, sets, replies), recipes_of(spec, dense.rules)
    wording = {each.language: spec.prompts_for(each.language).model_dump() for each in sets}
    chat = bool(dense.tokenizer.chat_template)
    context.record(dtype=dtype_name(dense.dtype), prompts=wording, thinking="off", chat_template=chat)
    dense.hold_out([item.question for each in sets for item in each.items], replies.prompts.prompts if replies else [])
    for task in tasks:
        task.require_token_head("a probe")
    for recipe in {repr(each.outline()): each for each in recipes}.values():
        check_scope(context, dense, recipe)
    for recipe in recipes:
        read_calibration(context, dense, recipe)
    cells: list[Cell[Result]] = [*map(probe.dense_cell, sets), *map(probe.pruned_cell, recipes)]
    for label, name, each in zip(_labels(spec.pruned_models, given), spec.pruned_models, given, strict=True):
        cells.append(
            probe.given_cell(label, each) if isinstance(each, LanguageTask) else probe.served_cell(label, name, each)
        )
    probe.complete_dense_replies()
    answers = context.cells.complete(cells)
    context.progress.stage("Weighing the answers")
    before = [each for each in answers if isinstance(each, DenseAnswersCell)]
    return summary(probe, before, [each for each in answers if isinstance(each, PrunedAnswersCell)])


def _given(context: Context, spec: ProbeSpec, number: int) -> LanguageTask | Served:
    name, role = spec.pruned_models[number], spec.pruned_role(number)
    if not is_served(name):
        return LanguageTask(context, spec, context.locate(name, role))
    served = describe(name, spec)
    context.pin(role, name, served.fingerprint)
    if lacks_seen_data(served.record):
        context.progress.note(
            f"This machine has no record of the data that calibrated {served.label}. Test it on other data."
        )
    return served


def _labels(names: Sequence[str], given: Sequence[LanguageTask | Served]) -> list[str]:
    """Each model's own name, or as it was given where two share one."""
    short = [
        each.label if isinstance(each, Served) else Path(name).name for name, each in zip(names, given, strict=True)
    ]
    for parts in (2, 3):
        longer = ["/".join(Path(name).parts[-parts:]) for name in names]
        short = [label if short.count(label) == 1 else other for label, other in zip(short, longer, strict=True)]
    return [
        label if short.count(label) == 1 and label != "dense" else name
        for label, name in zip(short, names, strict=True)
    ]


def _prompters(spec: ProbeSpec, tasks: Sequence[LanguageTask], language: str) -> list[tuple[Prompter, int]]:
    """Each model's, with its limit of positions."""
    return [(Prompter(task.tokenizer, spec.prompts_for(language)), position_limit(task.config)) for task in tasks]


def _item_sets(
    context: Context, spec: ProbeSpec, data: ProbeData, tasks: Sequence[LanguageTask], seen: set[str]
) -> list[ItemSet]:
    note = context.progress.note
    languages = dict.fromkeys(each.language for each in data.questions)
    if absent := [each for each in spec.recovery_languages if each not in languages]:
        raise SpecError({"recovery_languages": unknown_name("language", absent[0], languages)})

    def made(questions: QuestionSet) -> ItemSet | None:
        prompters, settings = _prompters(spec, tasks, questions.language), spec.for_language(questions.language)
        return item_set(questions, prompters, settings, spec.limit, spec.seed, seen, note)

    if sets := list(filter(None, map(made, data.questions))):
        context.pin("question set", ", ".join(spec.data), digest([each.fingerprint for each in sets]))
    asked = {item.question.source for each in sets for item in each.items}
    for source in sorted({question.source for question in all_questions(data)} - asked):
        note(f"No question of {source} is asked.")
    return sets


def _dense_replies(
    context: Context, spec: ProbeSpec, data: ProbeData, tasks: Sequence[LanguageTask], seen: set[str]
) -> DenseReplies | None:
    prompters, progress = _prompters(spec, tasks, UNKNOWN_LANGUAGE), context.progress
    unseen = [each for each in data.prompts if not was_calibrated_on(each, seen)]
    if overlap := len(data.prompts) - len(unseen):
        progress.note(f"{overlap} prompts are left out, since they calibrated the pruning.")
    prompts = prompt_set(unseen, prompters, spec.max_new_tokens, spec.limit, spec.seed, progress.note)
    if prompts is None:
        return None
    context.pin("prompts", ", ".join(spec.data), prompts.fingerprint)
    for source in sorted({each.source for each in data.prompts} - {each.source for each in prompts.prompts}):
        progress.note(f"No prompt of {source} is asked.")
    folder = context.cells.shared_folder(["replies", tasks[0].identity, prompts.budget])
    return DenseReplies(prompts, prompters[0][0], Checkpoints(folder, progress))


def _require_data(context: Context, spec: ProbeSpec, sets: Sequence[ItemSet], replies: DenseReplies | None) -> None:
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
