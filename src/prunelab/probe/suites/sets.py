"""One language's questions: made ready for the models, put to one of them in every format, and graded."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.evaluate.generation import MAX_PROMPT_TOKENS, REASONING_BUDGET
from prunelab.evaluate.questions.distractors import DISTRACTORS
from prunelab.evaluate.splits import shuffled_passages, was_calibrated_on, without_repeats
from prunelab.files import digest
from prunelab.labels import in_language, set_name
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.items import Item, make_items
from prunelab.results.probe import AnswerRecord, ItemRow, QuestionFacts, Subject
from prunelab.specs.probing import AskingSettings

BATCH_TOKENS_PER_QUESTION = 256  # Long passages make smaller batches, so that the KV cache stays the same size.


@dataclass(frozen=True)
class ItemSet:
    """Items, shortest passage first, each with its prompt's length in the original's tokens and a one-shot example."""

    language: str
    items: list[Item]
    lengths: list[int]
    examples: list[Question | None]
    facts: QuestionFacts
    pool: list[Question]  # The items were sampled from these.
    suite: str
    longest: int  # No prompt with its output has more tokens.

    @property
    def name(self) -> str:
        return set_name(self.language, self.suite)

    @property
    def fingerprint(self) -> str:
        return digest(repr(self.items), repr(self.examples))

    def batch_end(self, start: int, size: int) -> int:
        """Return where a batch ends: between two passages if it can, and before its KV cache grows too large."""
        boundary, rows = None, 1
        for end in range(start + 1, len(self.items)):
            if self.items[end].question.passage != self.items[end - 1].question.passage:
                boundary, rows = end, rows + 1
            is_too_long = boundary == end and rows * self.lengths[end] > size * BATCH_TOKENS_PER_QUESTION
            if end - start >= size or is_too_long:
                return boundary or end
        return len(self.items)


def item_set(
    questions: QuestionSet,
    models: Sequence[tuple[Prompter, int]],
    settings: AskingSettings,
    limit: int | None,
    seed: int,
    calibration_marks: Collection[str],
    note: Callable[[str], None],
) -> ItemSet | None:
    """Sample the questions that fit all `models`, if any. Each is a prompter and context length, the original first."""
    original, is_reasoning = models[0][0], questions.suite == "reasoning"

    def report(text: str) -> None:
        note(in_language(set_name(questions.language, questions.suite), text, ": "))

    def budget(prompter: Prompter) -> int:
        return settings.max_new_tokens or (REASONING_BUDGET if is_reasoning else prompter.budget(pool))

    unique = without_repeats(questions.questions, "questions", report)
    pool = [question for question in unique if not was_calibrated_on(question, calibration_marks)]
    if overlap := len(unique) - len(pool):
        report(f"{overlap} questions are left out, since their passages calibrated the pruning.")
    if not pool:
        return None
    items = make_items(replace(questions, questions=pool), limit, seed)
    if few := sum(not item.question.options and len(item.distractors) < DISTRACTORS for item in items):
        report(f"{few} questions have fewer than {DISTRACTORS + 1} options, since few answers are of their type.")
    examples = examples_for(pool if settings.recovery and not is_reasoning else [], items, seed)
    too_long, lengths, longest = set(), [], 0
    for prompter, context in models:
        room = min(context, MAX_PROMPT_TOKENS) - budget(prompter)
        for index, item in enumerate(items):
            texts = [prompter.text(item.question, example=examples[index]), prompter.text(item.question, item.options)]
            if is_reasoning:
                texts.append(prompter.rendered(prompter.reasoning_messages(item.question)))
            one_shot, *required = prompter.lengths(texts)
            lengths.append(max(required))
            if lengths[-1] >= room:
                too_long.add(index)
            if one_shot >= room:
                examples[index] = None
            longest = max([longest, *(length for length in (lengths[-1], one_shot) if length < room)])
    if too_long:
        report(f"{len(too_long)} questions are left out, since they are too long for the model.")
    texts = [item.question.passage or item.question.question for item in items]
    facts = QuestionFacts(
        too_long=len(too_long),
        unanswerable=questions.unanswerable,
        token_budget=budget(original),
        tokens_per_character=sum(original.lengths(texts)) / sum(map(len, texts)),
    )
    order = [index for index in range(len(items)) if index not in too_long]
    order.sort(key=lambda index: (len(items[index].question.passage), items[index].question.passage))
    chosen = [items[i] for i in order], [lengths[i] for i in order], [examples[i] for i in order]
    longest += max(facts.token_budget, original.budget(pool)) + 1  # An option or an output follows, and a BOS leads.
    return ItemSet(questions.language, *chosen, facts, pool, questions.suite, longest) if order else None


def examples_for(questions: Sequence[Question], items: Sequence[Item], seed: int) -> list[Question | None]:
    """Return a short solved question for each item, from another passage and with another answer."""
    passages = shuffled_passages(questions, seed)[::-1][:16]  # A --limit does not reach the last passages.
    pool = sorted((group[0] for group in passages), key=lambda question: len(question.passage))

    def suits(example: Question, question: Question) -> bool:
        return example.cluster != question.cluster and not set(example.answers) & set(question.answers)

    return [next((example for example in pool if suits(example, item.question)), None) for item in items]


def item_row(
    subject: Subject, item: Item, dense: AnswerRecord, pruned: AnswerRecord, outcome: str, fate: str | None
) -> ItemRow:
    question = item.question
    return ItemRow(
        **dict(subject),
        id=question.id,
        source=question.source,
        passage=question.passage,
        question=question.question,
        answers=list(question.answers),
        options=list(item.options),
        gold=item.gold,
        shortcut=item.shortcut,
        cluster=question.cluster,
        outcome=outcome,
        fate=fate,
        dense=dense,
        pruned=pruned,
    )
