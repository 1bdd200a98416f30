"""`probe`: what has a compressed model lost, on the user's own questions and prompts?"""

from collections.abc import Sequence
from typing import Any

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.planted import QUESTION, QUESTIONS, planted_questions
from prunelab.data.questions.probe import ProbeData, load_probe_data
from prunelab.data.questions.prompts import Prompt
from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.evaluate.prompt_sets import prompt_set
from prunelab.evaluate.prompts import Prompter
from prunelab.evaluate.splits import all_questions, was_calibrated_on
from prunelab.files import digest
from prunelab.hardware.devices import dtype_name
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context
from prunelab.jobs.probe.cells import Probe
from prunelab.jobs.probe.models import Reference, given_model, labels_of, open_reference
from prunelab.jobs.probe.summary import summarise
from prunelab.jobs.recipes import check_scope, read_calibration
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.models.kinds.language import position_limit
from prunelab.probe.servers.opening import Served
from prunelab.probe.suites.questions import ItemSet, item_set
from prunelab.probe.suites.replies import OriginalReplies
from prunelab.results.base import Result
from prunelab.results.probe import (
    ProbeResult,
)
from prunelab.specs.inputs import probe_inputs
from prunelab.specs.jobs import ProbeSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.resolve import recipes_of
from prunelab.tasks.language import LanguageTask

Models = list[tuple[Any, int]]  # each one's tokenizer and context length, the reference first
CONTEXT_MARGIN = 48  # tokens for the options and the answer


def run(context: Context, spec: ProbeSpec) -> ProbeResult:
    context.progress.stage("Reading the data")
    data = load_probe_data(spec)
    for note in data.notes:
        context.progress.note(note)
    inputs = probe_inputs(spec, LanguageTask.rules)
    with open_reference(context, spec, inputs) as reference:
        given = [given_model(context, spec, inputs, number) for number in range(len(spec.pruned_models))]
        return _probe(context, spec, data, reference, given)


def _probe(
    context: Context, spec: ProbeSpec, data: ProbeData, reference: Reference, given: Sequence[LanguageTask | Served]
) -> ProbeResult:
    models: Models = [(reference.tokenizer, reference.context_length)]
    models += [(task.tokenizer, position_limit(task.config)) for task in given if isinstance(task, LanguageTask)]
    seen = {mark for model in (reference.model, *given) for mark in model.record.get("calibration_passages", [])}
    sets = _item_sets(context, spec, data, models, seen)
    suites = (
        _original_replies(context, spec, each, reference, models, seen) for each in (data.prompts, data.tool_prompts)
    )
    replies = list(filter(None, suites))
    _require_data(context, spec, sets, replies)
    wording = {items.language: spec.prompts_for(items.language).model_dump() for items in sets}
    thinking, is_chat = "on" if spec.thinking else "off", bool(reference.tokenizer.chat_template)
    context.record(prompts=wording, thinking=thinking, chat_template=is_chat)
    for task in (reference.model, *given):
        if isinstance(task, LanguageTask):
            task.require_token_head("a probe")
    probe = Probe(context, spec, reference, sets, replies)
    cells: list[Cell[Result]] = [*map(probe.original_cell, sets)]
    if isinstance(original := reference.model, LanguageTask):
        cells += [probe.pruned_cell(original, recipe) for recipe in _checked_recipes(probe, original)]
    for label, name, model in zip(labels_of(spec.pruned_models, given), spec.pruned_models, given, strict=True):
        cell = probe.served_cell(label, name, model) if isinstance(model, Served) else probe.given_cell(label, model)
        cells.append(cell)
    probe.complete_original_replies()
    return summarise(probe, context.cells.complete(cells))


def _checked_recipes(probe: Probe, original: LanguageTask) -> list[Recipe]:
    """Return the recipes of the models that the probe prunes itself, with their calibration read."""
    context, recipes = probe.context, recipes_of(probe.spec, original.rules)
    context.record(dtype=dtype_name(original.dtype))
    questions = [item.question for items in probe.sets if items.suite != "context" for item in items.items]
    original.hold_out(questions, [prompt for replies in probe.replies for prompt in replies.prompts.prompts])
    for recipe in {repr(recipe.outline()): recipe for recipe in recipes}.values():
        check_scope(context, original, recipe)
    for recipe in recipes:
        read_calibration(context, original, recipe)
    return recipes


def _prompters(spec: ProbeSpec, models: Models, language: str, **mode: bool) -> list[tuple[Prompter, int]]:
    return [(Prompter(tokenizer, spec.prompts_for(language), **mode), length) for tokenizer, length in models]


def _planted(spec: ProbeSpec, models: Models, tokens: int) -> QuestionSet:
    """Return questions whose prompts and answers take up to so many of the reference's tokens."""
    if tokens > (shortest := min(length for _, length in models)):
        raise SpecError({"context": f"a model reads only {shortest:,} tokens. Give that or less."})
    prompter, _ = _prompters(spec, models, "en")[0]
    (overhead,) = prompter.lengths([prompter.text(Question("", ".", QUESTION, ()))])
    room = tokens - overhead - CONTEXT_MARGIN
    return planted_questions(room, spec.limit or QUESTIONS, spec.seed, lambda text: prompter.lengths([text])[0])


def _item_sets(context: Context, spec: ProbeSpec, data: ProbeData, models: Models, seen: set[str]) -> list[ItemSet]:
    note = context.progress.note
    languages = dict.fromkeys(questions.language for questions in data.questions)
    if absent := [code for code in spec.recovery_languages if code not in languages]:
        raise SpecError({"recovery_languages": unknown_name("language", absent[0], languages)})
    sets = []
    for questions in (*data.questions, *([_planted(spec, models, spec.context)] if spec.context else [])):
        prompters = _prompters(spec, models, questions.language)
        if items := item_set(questions, prompters, spec.for_language(questions.language), seen, note):
            sets.append(items)
    if sets:
        context.pin("question set", ", ".join(spec.data), digest([items.fingerprint for items in sets]))
    asked = {item.question.source for items in sets for item in items.items}
    for source in sorted({question.source for question in all_questions(data)} - asked):
        note(f"No question of {source} is asked.")
    return sets


def _original_replies(
    context: Context, spec: ProbeSpec, offered: Sequence[Prompt], reference: Reference, models: Models, seen: set[str]
) -> OriginalReplies | None:
    """Sample the prompts of one suite: all of those `offered` have tools, or none has."""
    for_tools, progress = any(prompt.tools for prompt in offered), context.progress
    prompters = _prompters(spec, models, UNKNOWN_LANGUAGE, thinking=spec.thinking, for_tools=for_tools)
    unseen = [prompt for prompt in offered if not was_calibrated_on(prompt, seen)]
    if overlap := len(offered) - len(unseen):
        progress.note(f"{overlap} prompts are left out, since they calibrated the pruning.")
    prompts = prompt_set(unseen, prompters, spec.max_new_tokens, spec.limit, spec.seed, progress.note)
    if prompts is None:
        return None
    context.pin(prompts.suite, ", ".join(spec.data), prompts.fingerprint)
    for source in sorted({prompt.source for prompt in offered} - {prompt.source for prompt in prompts.prompts}):
        progress.note(f"No prompt of {source} is asked.")
    folder = context.cells.shared_folder(["replies", reference.identity, prompts.budget, spec.thinking])
    return OriginalReplies(prompts, prompters[0][0], Checkpoints(folder, progress))


def _require_data(
    context: Context, spec: ProbeSpec, sets: Sequence[ItemSet], replies: Sequence[OriginalReplies]
) -> None:
    suites = {each.prompts.suite for each in replies}
    has_answers = any(prompt.answers for each in replies for prompt in each.prompts.prompts)
    if "tools" not in suites and (spec.suite == "tools" or spec.min_same_call is not None):
        needs = "Tool calls need chat logs that list their tools, and a model whose chat template takes tools."
        raise InputError(" ".join([needs, *context.progress.notes]))
    if not sets and not replies:
        raise InputError(f"Nothing is left to ask. {' '.join(context.progress.notes)} Give other --data.")
    if spec.gates_prompts and "prompts" not in suites:
        raise InputError(
            "--max-kl and --min-same-top need prompts. Give some, or ask these questions with --suite prompts."
        )
    if not sets and (spec.max_dissociation is not None or (spec.gates_questions and not has_answers)):
        raise InputError(
            "--max-dissociation and --max-open-drop need questions with answers. For prompts, use --max-kl."
        )
