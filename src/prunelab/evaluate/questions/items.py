"""Questions with the options among which a model chooses, in a sample of whole passages."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.evaluate.questions.distractors import distractors_for
from prunelab.evaluate.questions.matching import contains
from prunelab.evaluate.splits import shuffled_passages
from prunelab.files import seed_from

MAX_OTHER_ANSWERS = 2000
CROWDED_SAMPLE = 50  # A passage with more than MAX_OTHER_ANSWERS answers offers this many of them.


@dataclass(frozen=True)
class Item:
    # Stored runs' fingerprints hold this record's repr, so its name and fields must stay.
    question: Question
    options: tuple[str, ...]
    gold: int  # This is the index of the right option.

    @property
    def distractors(self) -> list[str]:
        return [option for index, option in enumerate(self.options) if index != self.gold]

    @property
    def chance(self) -> float:
        return 1 / len(self.options)

    @property
    def shortcut(self) -> float:
        """The chance of winning by picking, unread, an option that occurs in the passage."""
        question = self.question
        occurring = [contains(question.passage, option, question.language) for option in self.options]
        return occurring[self.gold] / sum(occurring) if any(occurring) else self.chance


def make_items(questions: QuestionSet, limit: int | None, seed: int) -> list[Item]:
    """Return a seeded sample of whole passages. The last one is cut short if that is what it takes to meet `limit`."""
    return items_of(islice(chain.from_iterable(shuffled_passages(questions.questions, seed)), limit), questions, seed)


def items_of(chosen: Iterable[Question], questions: QuestionSet, seed: int) -> list[Item]:
    """Give each of the `chosen` questions its options, which do not depend on which others are chosen."""
    passages = shuffled_passages(questions.questions, seed)
    other_answers = [question.answers[0] for question in islice(chain.from_iterable(passages), MAX_OTHER_ANSWERS)]
    on_passage = {group[0].cluster: [each.answers[0] for each in group if each.passage] for group in passages}
    return [_with_options(question, on_passage[question.cluster], other_answers, seed) for question in chosen]


def _with_options(question: Question, nearby: list[str], other_answers: list[str], seed: int) -> Item:
    rng = random.Random(seed_from(seed, question.question, question.answers))
    given = [option for option in question.options if option not in question.answers]
    if len(nearby) > MAX_OTHER_ANSWERS:
        nearby = rng.sample(nearby, CROWDED_SAMPLE)
    options = given or distractors_for(question, nearby, other_answers, rng)
    rng.shuffle(options)
    gold = rng.randrange(len(options) + 1)
    options.insert(gold, question.answers[0])
    return Item(question, tuple(options), gold)
