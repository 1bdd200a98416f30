"""From questions to the items of a probe: a sample of whole passages, each question with four options."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import regex

from prunelab.data.questions import Question, QuestionSet
from prunelab.errors import InputError
from prunelab.files import seed_from
from prunelab.probe.suites.matching import UNSPACED, contains, overlaps

OPTIONS = 4
MAX_OTHER_ANSWERS = 2000
WORD = regex.compile(rf"(?V1)[[{UNSPACED}]&&\p{{L}}]\p{{M}}*|[\w--[{UNSPACED}]]+(?:[.,'’-][\w--[{UNSPACED}]]+)*")


@dataclass(frozen=True)
class Item:
    question: Question
    options: tuple[str, ...]
    gold: int  # its place among the options

    @property
    def distractors(self) -> list[str]:
        return [option for place, option in enumerate(self.options) if place != self.gold]

    @property
    def shortcut(self) -> float:
        """The chance of winning by picking, unread, an option that occurs in the passage."""
        question = self.question
        occurring = [contains(question.passage, option, question.language) for option in self.options]
        return occurring[self.gold] / sum(occurring) if any(occurring) else 1 / OPTIONS


def by_passage(questions: Sequence[Question], seed: int) -> list[list[Question]]:
    """In an order that depends on the seed and not on the file's. Translations with the same ids share it."""
    passages: dict[str, list[Question]] = {}
    for question in questions:
        passages.setdefault(question.cluster, []).append(question)
    return sorted(passages.values(), key=lambda shared: seed_from(seed, min(question.id for question in shared)))


def make_items(questions: QuestionSet, limit: int | None, seed: int) -> list[Item]:
    """The last passage is cut short if that is what it takes to meet the limit."""
    passages = by_passage(questions.questions, seed)
    other_answers = [question.answers[0] for shared in passages for question in shared][:MAX_OTHER_ANSWERS]
    pairs = ((question, shared) for shared in passages for question in shared)
    return [_with_options(question, shared, other_answers, seed) for question, shared in islice(pairs, limit)]


def _with_options(question: Question, neighbours: Sequence[Question], other_answers: list[str], seed: int) -> Item:
    rng, gold = random.Random(seed_from(seed, question.question, question.answers)), question.answers[0]
    nearby = [each.answers[0] for each in neighbours if each.passage]
    candidates = chain(
        question.options,
        _alike_first(nearby, gold, rng),
        _spans_like(gold, question.passage, rng),
        _alike_first(other_answers, gold, rng),
    )
    chosen: list[str] = []
    for candidate in candidates:
        if not any(overlaps(candidate, other, question.language) for other in (*question.answers, *chosen)):
            chosen.append(candidate)
        if len(chosen) == OPTIONS - 1:
            rng.shuffle(chosen)
            chosen.insert(place := rng.randrange(OPTIONS), gold)
            return Item(question, tuple(chosen), place)
    raise InputError(
        f"Question {question.id} needs {OPTIONS - 1} wrong options, and only {len(chosen)} could be found. "
        "Give it options or a passage, or add questions with other answers."
    )


def _kind(text: str) -> tuple[bool, bool]:
    return any(character.isdigit() for character in text), text[:1].isupper()


def _alike_first(texts: Sequence[str], gold: str, rng: random.Random) -> Iterator[str]:
    yield from sorted(rng.sample(texts, len(texts)), key=lambda text: _kind(text) != _kind(gold))


def _spans_like(gold: str, passage: str, rng: random.Random) -> Iterator[str]:
    words, length = list(WORD.finditer(passage)), max(1, len(WORD.findall(gold)))
    spans = [passage[first.start() : last.end()] for first, last in zip(words, words[length - 1 :], strict=False)]

    def unlikeness(span: str) -> tuple[bool, bool, bool]:
        straddles = bool(regex.search(r"[\n\p{Sentence_Terminal},;:()\"]\s|[。，、（）]", span))
        return straddles, _kind(span) != _kind(gold), not 0.5 <= len(span) / len(gold) <= 2

    yield from sorted(rng.sample(spans, len(spans)), key=unlikeness)
