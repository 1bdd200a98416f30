"""From questions to the items of a probe: a sample of whole passages, each question with its options."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.files import seed_from
from prunelab.probe.suites.distractors import distractors_for
from prunelab.probe.suites.matching import contains

MAX_OTHER_ANSWERS = 2000
CROWDED_SAMPLE = 50  # answers to choose from, on a passage that has more than MAX_OTHER_ANSWERS


@dataclass(frozen=True)
class Item:
    question: Question
    options: tuple[str, ...]
    gold: int  # its place among the options

    @property
    def distractors(self) -> list[str]:
        return [option for place, option in enumerate(self.options) if place != self.gold]

    @property
    def chance(self) -> float:
        return 1 / len(self.options)

    @property
    def shortcut(self) -> float:
        """The chance of winning by picking, unread, an option that occurs in the passage."""
        question = self.question
        occurring = [contains(question.passage, option, question.language) for option in self.options]
        return occurring[self.gold] / sum(occurring) if any(occurring) else self.chance


def by_passage(questions: Sequence[Question], seed: int) -> list[list[Question]]:
    """In an order that depends on the seed and not on the file's. Translations with the same ids share it."""
    passages: dict[str, list[Question]] = {}
    for question in questions:
        passages.setdefault(question.cluster, []).append(question)
    return sorted(passages.values(), key=lambda shared: seed_from(seed, min(question.id for question in shared)))


def make_items(questions: QuestionSet, limit: int | None, seed: int) -> list[Item]:
    """The last passage is cut short if that is what it takes to meet the limit."""
    passages = by_passage(questions.questions, seed)
    return _items(islice(chain.from_iterable(passages), limit), passages, seed)


def items_of(chosen: Iterable[Question], questions: QuestionSet, seed: int) -> list[Item]:
    """The items that `make_items` makes of some of a set's questions."""
    return _items(chosen, by_passage(questions.questions, seed), seed)


def _items(chosen: Iterable[Question], passages: list[list[Question]], seed: int) -> list[Item]:
    other_answers = [question.answers[0] for question in islice(chain.from_iterable(passages), MAX_OTHER_ANSWERS)]
    on_passage = {shared[0].cluster: [each.answers[0] for each in shared if each.passage] for shared in passages}
    return [_with_options(question, on_passage[question.cluster], other_answers, seed) for question in chosen]


def _with_options(question: Question, nearby: list[str], other_answers: list[str], seed: int) -> Item:
    rng = random.Random(seed_from(seed, question.question, question.answers))
    own = [option for option in question.options if option not in question.answers]
    if len(nearby) > MAX_OTHER_ANSWERS:
        nearby = rng.sample(nearby, CROWDED_SAMPLE)
    options = own or distractors_for(question, nearby, other_answers, rng)
    rng.shuffle(options)
    options.insert(place := rng.randrange(len(options) + 1), question.answers[0])
    return Item(question, tuple(options), place)
