"""Sample one language's questions, put them to a model in every format, and grade the answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prunelab.checkpoints import Checkpoints
from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.evaluate.backend import Backend, Decoding, OptionScores, Query, Reply
from prunelab.evaluate.generation import chat_query, generate_in_batches, short_answer_query
from prunelab.evaluate.prompts import REASONING_BUDGET, Prompter, room_for_prompt, thinking_budget
from prunelab.evaluate.questions.grading import (
    grade_after_thinking,
    grade_choice,
    grade_reasoning,
    grade_recovery,
    grade_short_answer,
)
from prunelab.evaluate.questions.items import DISTRACTORS, Item, make_items
from prunelab.evaluate.splits import shuffled_passages, was_calibrated_on, without_repeats
from prunelab.files import digest
from prunelab.labels import in_language, set_name
from prunelab.results.probe import (
    ANSWER_FORMATS,
    AnswerRecord,
    ItemRow,
    OpenAnswer,
    ProbeSubject,
    PromptedAnswer,
    QuestionFacts,
)
from prunelab.specs.jobs import ProbeSpec

BATCH_QUESTIONS = {"cpu": 48, "gpu": 128}
BATCH_TOKENS_PER_QUESTION = 256  # Long passages make smaller batches, so that the KV cache stays the same size.
USUAL_SHARE_OF_THINKING = 4  # A batch is sized for reasoning that takes one part in so many of its budget.
STORED_CHARACTERS = 1200  # of a long-context prompt, which its seed makes again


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
    spec: ProbeSpec  # This is the probe's spec for this language.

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
    spec: ProbeSpec,
    calibration_marks: Collection[str],
    note: Callable[[str], None],
) -> ItemSet | None:
    """Sample the questions that fit all `models`, if any. Each is a prompter and context length, the original first."""
    original = models[0][0]
    is_long = questions.suite == "context"
    if is_long:  # These ask for a few digits, and more tries would each read the whole passage again.
        spec = spec.model_copy(update={"recovery": False, "thinking": False, "max_new_tokens": None})
    is_reasoning = questions.suite == "reasoning" or spec.thinking

    def report(text: str) -> None:
        note(in_language(set_name(questions.language, questions.suite), text, ": "))

    def budget(prompter: Prompter) -> int:
        if spec.thinking:
            return spec.max_new_tokens or thinking_budget(models)
        return spec.max_new_tokens or (REASONING_BUDGET if is_reasoning else prompter.budget(pool))

    unique = without_repeats(questions.questions, "questions", report)
    pool = [question for question in unique if not was_calibrated_on(question, calibration_marks)]
    if overlap := len(unique) - len(pool):
        report(f"{overlap} questions are left out, since their passages calibrated the pruning.")
    if not pool:
        return None
    items = make_items(replace(questions, questions=pool), spec.limit, spec.seed)
    if few := sum(not item.question.options and len(item.distractors) < DISTRACTORS for item in items):
        report(f"{few} questions have fewer than {DISTRACTORS + 1} options, since few answers are of their type.")
    examples = examples_for(pool if spec.recovery and not is_reasoning else [], items, spec.seed)
    too_long, longest = set(), 0
    lengths: dict[int, int] = {}
    for prompter, context in models:
        room = context - budget(prompter) if is_long else room_for_prompt(context, budget(prompter))
        for index, item in enumerate(items):
            texts = [prompter.text(item.question, example=examples[index]), prompter.text(item.question, item.options)]
            if is_reasoning:
                texts.append(
                    replace(prompter, thinking=spec.thinking).rendered(prompter.reasoning_messages(item.question))
                )
            one_shot, *required = prompter.lengths(texts)
            length = max(required)
            lengths.setdefault(index, length)  # The original's tokens count.
            if length >= room:
                too_long.add(index)
            if one_shot >= room:
                examples[index] = None
            longest = max([longest, *(size for size in (length, one_shot) if size < room)])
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
    reasoning = facts.token_budget // USUAL_SHARE_OF_THINKING if spec.thinking else 0
    chosen = [items[i] for i in order], [lengths[i] + reasoning for i in order], [examples[i] for i in order]
    longest += max(facts.token_budget, original.budget(pool)) + 1  # An option or an output follows, and a BOS leads.
    return ItemSet(questions.language, *chosen, facts, pool, questions.suite, longest, spec) if order else None


def examples_for(questions: Sequence[Question], items: Sequence[Item], seed: int) -> list[Question | None]:
    """Return a short solved question for each item, from another passage and with another answer."""
    passages = shuffled_passages(questions, seed)[::-1][:16]  # A --limit does not reach the last passages.
    pool = sorted((group[0] for group in passages), key=lambda question: len(question.passage))

    def suits(example: Question, question: Question) -> bool:
        return example.cluster != question.cluster and not set(example.answers) & set(question.answers)

    return [next((example for example in pool if suits(example, item.question)), None) for item in items]


def item_row(
    subject: ProbeSubject, item: Item, dense: AnswerRecord, pruned: AnswerRecord, outcome: str, fate: str | None
) -> ItemRow:
    question = item.question
    return ItemRow(
        **dict(subject),
        id=question.id,
        source=question.source,
        passage=_around_answer(question) if question.suite == "context" else question.passage,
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


def _around_answer(question: Question) -> str:
    start = max(0, question.passage.index(question.answers[0]) - STORED_CHARACTERS // 2)
    return f"… {question.passage[start : start + STORED_CHARACTERS]} …"


@dataclass(frozen=True)
class QuestionRunner:
    backend: Backend
    prompter: Prompter
    decoding: Decoding  # If it has beams, recovery of each answer is tried too.
    per_token: bool = True
    reasoning_budget: int | None = None  # If it is given, the open answer comes after free reasoning.
    thinking: bool = False  # whether that reasoning is in the chat template's thinking mode

    def ask(self, items: Sequence[Item], examples: Sequence[Question | None] = ()) -> list[AnswerRecord]:
        """Return a record for each item. Items on one passage should be neighbours."""
        if self.reasoning_budget is None:
            return self._ask_directly(items, examples)
        prompter = replace(self.prompter, thinking=self.thinking)
        queries = [chat_query(prompter, item.question.id, prompter.reasoning_messages(item.question)) for item in items]
        replies = self.backend.answer(queries, prompter, Decoding(self.reasoning_budget, free=True))

        def graded(item: Item, query: Query, reply: Reply) -> OpenAnswer:
            if not self.thinking:
                return grade_reasoning(item, reply.greedy)
            return grade_after_thinking(item, query.prompt, reply.greedy, lambda text: prompter.lengths([text])[0])

        # The formats that offer options ask for the answer at once.
        return [
            record.model_copy(update={"prompt": query.prompt, "open": graded(item, query, reply)})
            for item, query, reply, record in zip(items, queries, replies, self._ask_directly(items, ()), strict=True)
        ]

    def _ask_directly(self, items: Sequence[Item], examples: Sequence[Question | None]) -> list[AnswerRecord]:
        queries = [self.query(item) for item in items]
        beams = self.decoding.beams if "beams" in self.backend.capabilities else 0
        samples = self.decoding.samples if "samples" in self.backend.capabilities else 0
        replies = self._answer(queries, replace(self.decoding, beams=beams, samples=samples))
        one_shots = self._one_shot(items, examples) if self.decoding.beams else [None] * len(items)
        blind_scores = self._without_passages(items)
        records = []
        for item, query, reply, one_shot, blind in zip(items, queries, replies, one_shots, blind_scores, strict=True):
            assert reply.listed and query.listed
            listed = grade_short_answer(item, reply.listed)
            picks_gold = listed.right and not listed.says_distractor
            stored = slice(-STORED_CHARACTERS if item.question.suite == "context" else 0, None)
            record = AnswerRecord(
                id=item.question.id,
                prompt=query.prompt[stored],
                open=grade_short_answer(item, reply.greedy),
                prompted=PromptedAnswer(text=listed.text, right=picks_gold, prompt=query.listed[stored]),
                choice=grade_choice(item, reply.scores, self.per_token) if reply.scores else None,
                blind=grade_choice(item, blind, self.per_token) if blind else None,
                gold=reply.scores.gold if reply.scores else None,
                recovery=grade_recovery(item, reply.beams, reply.samples, one_shot) if self.decoding.beams else None,
            )
            records.append(record)
        return records

    def query(self, item: Item) -> Query:
        return replace(
            short_answer_query(self.prompter, item.question),
            options=item.options if "scores" in self.backend.capabilities else (),
            gold=item.gold,
            listed=self.prompter.text(item.question, item.options),
            messages=self.prompter.messages(item.question),
            listed_messages=self.prompter.messages(item.question, item.options),
        )

    def _answer(self, queries: Sequence[Query], decoding: Decoding) -> list[Reply]:
        return self.backend.answer(queries, self.prompter, decoding) if queries else []

    def _without_passages(self, items: Sequence[Item]) -> list[OptionScores | None]:
        """Score each question's options with its passage withheld, which shows how far guessing goes."""
        if "scores" not in self.backend.capabilities:
            return [None] * len(items)
        queries = [
            Query(item.question.id, "", self.prompter.text(replace(item.question, passage="")), item.options, item.gold)
            for item in items
            if item.question.passage
        ]
        replies = iter(self._answer(queries, Decoding(1)))
        return [next(replies).scores if item.question.passage else None for item in items]

    def _one_shot(self, items: Sequence[Item], examples: Sequence[Question | None]) -> list[str | None]:
        pairs = [(item.question, example) for item, example in zip(items, examples, strict=True) if example]
        text, messages = self.prompter.text, self.prompter.messages
        queries = [
            Query(question.id, question.passage, text(question, (), example), messages=messages(question, (), example))
            for question, example in pairs
        ]
        replies = iter(self._answer(queries, Decoding(self.decoding.budget)))
        return [next(replies).greedy.text if example else None for example in examples]


def answer_questions(
    questions: ItemSet, backend: Backend, tokenizer: Any, label: str, batch_size: int, checkpoints: Checkpoints
) -> list[AnswerRecord]:
    """Put a whole set to one model. For a served model, the `tokenizer` that builds the prompts is the original's."""
    spec = questions.spec
    prompter = Prompter(tokenizer, spec.prompts_for(questions.language))
    if questions.suite == "reasoning" or spec.thinking:
        decoding = Decoding(prompter.budget(questions.pool))
        reasoning_budget = questions.facts.token_budget
    else:
        beams, samples = (spec.beams, spec.samples) if spec.recovery else (0, 0)
        budget = spec.max_new_tokens or prompter.budget(questions.pool)
        decoding = Decoding(budget, spec.seed, beams, samples, spec.top_p)
        reasoning_budget = None
    runner = QuestionRunner(backend, prompter, decoding, spec.choice_score == "mean", reasoning_budget, spec.thinking)

    def after_batch(records: list[AnswerRecord]) -> None:
        counts = tally(records)
        checkpoints.progress.emit({
            "event": "tally", "model": label, "language": questions.name, "items": len(records),
            "open": counts["open"], "prompted": counts["prompted"], "choice": counts.get("choice"),
        })  # fmt: skip

    return generate_in_batches(
        lambda batch: runner.ask(questions.items[batch], questions.examples[batch]),
        len(questions.items),
        batch_size,
        checkpoints.progress,
        f"Asking: {in_language(questions.name, label)}",
        remedy="Use --no-recovery, shorter passages or a smaller model.",
        batch_end=questions.batch_end,
        after_batch=after_batch,
        checkpoints=checkpoints.within(f"answers-{digest(questions.name)}"),
        saved_as=list[AnswerRecord],
    )


def tally(records: Sequence[AnswerRecord]) -> dict[str, int | float]:
    """Return the number of items, and the accuracy in each format that was measured."""
    formats = [name for name in ANSWER_FORMATS if records[0].is_right(name) is not None]
    accuracies = {name: sum(bool(record.is_right(name)) for record in records) / len(records) for name in formats}
    return {"items": len(records), **accuracies}
