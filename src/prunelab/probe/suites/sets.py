"""One language's questions, made ready for the models that will be asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from prunelab.data.overlap import copies_notes, distinct
from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.files import digest
from prunelab.labels import in_language, set_name
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.distractors import DISTRACTORS
from prunelab.probe.suites.items import Item, by_passage, make_items
from prunelab.results.probe import AnswerRecord, ItemRow, QuestionFacts, Subject
from prunelab.specs.probing import AskingSettings

MAX_PROMPT_TOKENS = 16_384
REASONING_BUDGET = 512
BATCH_TOKENS_A_QUESTION = 256  # long passages make smaller batches, so that the cache stays the same size


@dataclass(frozen=True)
class ItemSet:
    """Shortest passage first."""

    language: str
    items: list[Item]
    lengths: list[int]  # of each prompt, in the dense model's tokens
    examples: list[Question | None]
    facts: QuestionFacts
    pool: list[Question]
    suite: str
    longest: int  # prompt with its output

    @property
    def name(self) -> str:
        return set_name(self.language, self.suite)

    @property
    def fingerprint(self) -> str:
        return digest(repr(self.items), repr(self.examples))

    def batch_end(self, start: int, size: int) -> int:
        """Where the batch ends: between two passages if it can, and before its cache grows too large."""
        boundary, rows = None, 1
        for end in range(start + 1, len(self.items)):
            if self.items[end].question.passage != self.items[end - 1].question.passage:
                boundary, rows = end, rows + 1
            if end - start >= size or (boundary == end and rows * self.lengths[end] > size * BATCH_TOKENS_A_QUESTION):
                return boundary or end
        return len(self.items)


def item_set(
    questions: QuestionSet,
    models: Sequence[tuple[Prompter, int]],
    settings: AskingSettings,
    limit: int | None,
    seed: int,
    was_calibrated_on: Callable[[Question], bool],
    note: Callable[[str], None],
) -> ItemSet | None:
    """`models` has each one's prompter and limit of positions, the dense one first. None if no question is left."""
    language, dense, reasons = questions.language, models[0][0], questions.suite == "reasoning"
    name = set_name(language, questions.suite)

    def budget(prompter: Prompter) -> int:
        return settings.max_new_tokens or (REASONING_BUDGET if reasons else prompter.budget(questions.questions))

    once = distinct(questions.questions, lambda each: each.content)
    for text in copies_notes("questions", len(questions.questions) - len(once)):
        note(in_language(name, text, ": "))
    unseen = [each for each in once if not was_calibrated_on(each)]
    if overlap := len(once) - len(unseen):
        note(in_language(name, f"{overlap} questions are left out, since their passages calibrated the pruning.", ": "))
    questions = replace(questions, questions=unseen)
    if not questions.questions:
        return None
    items = make_items(questions, limit, seed)
    if few := sum(not item.question.options and len(item.distractors) < DISTRACTORS for item in items):
        text = f"{few} questions have fewer than {DISTRACTORS + 1} options, since few answers are of their type."
        note(in_language(name, text, ": "))
    examples = examples_for(questions.questions if settings.recovery and not reasons else [], items, seed)
    fits, lengths, longest = [True] * len(items), list[int](), 0
    for prompter, positions in models:
        room = min(positions, MAX_PROMPT_TOKENS) - budget(prompter)
        for index, (item, example) in enumerate(zip(items, examples, strict=True)):
            texts = [prompter.text(item.question, item.options), prompter.text(item.question, example=example)]
            texts += [prompter.rendered(prompter.reasoning_messages(item.question))] if reasons else []
            listed, one_shot, *free = prompter.lengths(texts)
            listed = max([listed, *free])
            longest = max([longest, *(length for length in (listed, one_shot) if length < room)])
            fits[index], examples[index] = fits[index] and listed < room, example if one_shot < room else None
            lengths.append(listed)
    if not all(fits):
        note(
            in_language(
                name, f"{fits.count(False)} questions are left out, since they are too long for the model.", ": "
            )
        )
    texts = [item.question.passage or item.question.question for item in items]
    facts = QuestionFacts(
        too_long=fits.count(False),
        unanswerable=questions.unanswerable,
        token_budget=budget(dense),
        tokens_per_character=sum(dense.lengths(texts)) / sum(map(len, texts)),
    )
    order = [index for index in range(len(items)) if fits[index]]
    order.sort(key=lambda index: (len(items[index].question.passage), items[index].question.passage))
    chosen = [items[i] for i in order], [lengths[i] for i in order], [examples[i] for i in order]
    longest += max(facts.token_budget, dense.budget(questions.questions)) + 1  # the options, and a BOS
    return ItemSet(language, *chosen, facts, questions.questions, questions.suite, longest) if order else None


def examples_for(questions: Sequence[Question], items: Sequence[Item], seed: int) -> list[Question | None]:
    """A short solved question for each item: from another passage, and with another answer."""
    passages = by_passage(questions, seed)[::-1][:16]  # from the far end, which a --limit does not reach
    pool = sorted((shared[0] for shared in passages), key=lambda question: len(question.passage))

    def suits(example: Question, question: Question) -> bool:
        return example.cluster != question.cluster and not set(example.answers) & set(question.answers)

    return [next((each for each in pool if suits(each, item.question)), None) for item in items]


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
