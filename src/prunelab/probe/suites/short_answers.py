"""Put a batch of questions to one model in every format, and grade its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from prunelab.data.questions.reading import Question
from prunelab.evaluate.generation import chat_query, short_answer_query
from prunelab.evaluate.questions.grading import grade_choice, grade_reasoning, grade_recovery, grade_short_answer
from prunelab.probe.backends.base import Backend, Decoding, Query, Reply
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.items import Item
from prunelab.results.probe import AnswerRecord, PromptedAnswer


@dataclass(frozen=True)
class Asker:
    backend: Backend
    prompter: Prompter
    decoding: Decoding  # If it has beams, recovery of each answer is tried too.
    per_token: bool = True
    after_step: Callable[[], None] = lambda: None
    reasoning_budget: int | None = None  # If it is given, the open answer comes after free reasoning.

    def ask(self, items: Sequence[Item], examples: Sequence[Question | None] = ()) -> list[AnswerRecord]:
        """Return a record for each item. Items on one passage should be neighbours."""
        if self.reasoning_budget is None:
            return self._ask_directly(items, examples)
        prompter = self.prompter
        queries = [chat_query(prompter, item.question.id, prompter.reasoning_messages(item.question)) for item in items]
        replies = self._answer(queries, Decoding(self.reasoning_budget, free=True))
        # The formats that offer options ask for the answer at once.
        return [
            record.model_copy(update={"prompt": query.prompt, "open": grade_reasoning(item, reply.greedy)})
            for item, query, reply, record in zip(items, queries, replies, self._ask_directly(items, ()), strict=True)
        ]

    def _ask_directly(self, items: Sequence[Item], examples: Sequence[Question | None]) -> list[AnswerRecord]:
        queries = [self.query(item) for item in items]
        beams = self.decoding.beams if "beams" in self.backend.capabilities else 0
        samples = self.decoding.samples if "samples" in self.backend.capabilities else 0
        replies = self._answer(queries, replace(self.decoding, beams=beams, samples=samples))
        one_shot = self._one_shot(items, examples) if self.decoding.beams else [None] * len(items)
        blind = self._without_passages(items)
        return [self._record(*row) for row in zip(items, queries, replies, one_shot, blind, strict=True)]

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
        return self.backend.answer(queries, self.prompter, decoding, self.after_step) if queries else []

    def _without_passages(self, items: Sequence[Item]) -> list[Reply | None]:
        """Score each question's options with its passage withheld, which shows how far guessing goes."""
        if "scores" not in self.backend.capabilities:
            return [None] * len(items)
        queries = [
            Query(item.question.id, "", self.prompter.text(replace(item.question, passage="")), item.options, item.gold)
            for item in items
            if item.question.passage
        ]
        replies = iter(self._answer(queries, Decoding(1)))
        return [next(replies) if item.question.passage else None for item in items]

    def _one_shot(self, items: Sequence[Item], examples: Sequence[Question | None]) -> list[str | None]:
        pairs = [(item.question, example) for item, example in zip(items, examples, strict=True) if example]
        text, messages = self.prompter.text, self.prompter.messages
        queries = [
            Query(question.id, question.passage, text(question, (), example), messages=messages(question, (), example))
            for question, example in pairs
        ]
        replies = iter(self._answer(queries, Decoding(self.decoding.budget)))
        return [next(replies).greedy.text if example else None for example in examples]

    def _record(
        self, item: Item, query: Query, reply: Reply, one_shot: str | None, blind: Reply | None
    ) -> AnswerRecord:
        assert reply.listed and query.listed
        listed = grade_short_answer(item, reply.listed)
        picks_gold = listed.right and not listed.says_distractor
        return AnswerRecord(
            id=item.question.id,
            prompt=query.prompt,
            open=grade_short_answer(item, reply.greedy),
            prompted=PromptedAnswer(text=listed.text, right=picks_gold, prompt=query.listed),
            choice=grade_choice(item, reply.scores, self.per_token) if reply.scores else None,
            blind=grade_choice(item, blind.scores, self.per_token) if blind and blind.scores else None,
            gold=reply.scores.gold if reply.scores else None,
            recovery=grade_recovery(item, reply.beams, reply.samples, one_shot) if self.decoding.beams else None,
        )
