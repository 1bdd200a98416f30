"""Reasoning: the model writes freely, and its last number or marked answer is judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import regex

from prunelab.data.questions.reading import Question
from prunelab.probe.backends.base import Completion, Decoding, Query
from prunelab.probe.suites import matching
from prunelab.probe.suites.items import Item
from prunelab.probe.suites.number_words import in_digits
from prunelab.probe.suites.short_answers import Asker
from prunelab.results.probe import AnswerRecord, OpenAnswer

# The pattern of lm-eval's flexible extraction for GSM8K.
NUMBER = regex.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")
PLAIN_NUMBER = regex.compile(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)")
# `####` before anything but a number is a heading.
MARK = regex.compile(r"(?m)\\boxed(\{(?P<answer>(?:[^{}]++|(?1))*)\})|#### *(?P<answer>-?\$?[0-9][0-9.,]*) *$")


@dataclass(frozen=True)
class ReasoningAsker:
    direct: Asker  # for the formats that offer options, which ask for the answer at once
    budget: int

    def ask(self, items: Sequence[Item], examples: Sequence[Question | None] = ()) -> list[AnswerRecord]:
        direct, prompter = self.direct, self.direct.prompter
        chats = [(item.question.id, prompter.reasoning_messages(item.question)) for item in items]
        # Each is its own passage: long outputs that shared a row of the cache would all be read for every token.
        queries = [Query(name, name, prompter.rendered(messages), messages=messages) for name, messages in chats]
        replies = direct.backend.answer(queries, prompter, Decoding(self.budget, free=True), direct.after_step)
        return [
            record.model_copy(update={"prompt": query.prompt, "open": mark(item, reply.greedy)})
            for item, query, reply, record in zip(items, queries, replies, direct.ask(items), strict=True)
        ]


def mark(item: Item, said: Completion) -> OpenAnswer:
    """An output ends at its last marked answer, as a short one ends at its quote."""
    question, last = item.question, next(reversed(list(MARK.finditer(said.text))), None)
    text = said.text[: last.end() if last else None].strip()
    if is_numeric := bool(PLAIN_NUMBER.fullmatch(_bare(question.answers[0]))):
        # Words count only where there are no digits, since "one" is often no number.
        numbers = NUMBER.findall(text if regex.search("[0-9]", text) else in_digits(text, question.language))
        answer = next(reversed(numbers), "")
    else:
        answer = last.captures("answer")[-1] if last else text.rpartition("\n")[2]

    def gives(answers: Sequence[str]) -> bool:
        if is_numeric or last:
            given, *wanted = (_value(in_digits(each, question.language)) for each in (answer, *answers))
            return given in wanted
        return matching.says_any(answer, answers, question.language)

    right = gives(question.answers)
    return OpenAnswer(
        text=text,
        answer=answer,
        right=right,
        exact=right,
        f1=float(right),
        cut=not said.ended,
        says_distractor=gives(item.distractors),
    )


def _value(answer: str) -> Decimal | str:
    """Return a number by its value, so that 18.00 equals 18."""
    return Decimal(bare) if PLAIN_NUMBER.fullmatch(bare := _bare(answer)) else bare


def _bare(answer: str) -> str:
    return regex.sub(r"[,$\s]", "", answer).removesuffix(".").casefold()
