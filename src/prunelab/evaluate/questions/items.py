"""Questions with the options among which a model chooses, in a sample of whole passages."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice

import regex

from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.errors import InputError
from prunelab.evaluate.questions.matching import (
    ORDINAL_VALUES,
    UNSPACED,
    contains,
    counting_words,
    find_number_words,
    ordinal,
    overlaps,
)
from prunelab.evaluate.splits import shuffled_passages
from prunelab.files import seed_from

LAST_NUMBER = re.compile(r"(.*?)(\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.(\d{1,30}))?(\D*)", re.DOTALL)
NEARBY = 9  # Made-up numbers come from a range of this many, which holds the gold answer.
MAX_CHARS = 200
DISTRACTORS = 3  # A question without options of its own gets this many, if they can be found.
MAX_OTHER_WORDS = 3  # An answer with more words beside a number or a date is a phrase that happens to hold one.
WORD = regex.compile(rf"(?V1)[[{UNSPACED}]&&\p{{L}}]\p{{M}}*|[\w--[{UNSPACED}]]+(?:[.,'’-][\w--[{UNSPACED}]]+)*")
CALENDAR = {
    "month": "January February March April May June July August September October November December",
    "weekday": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
}
# A quantity is not inside a word such as "x86" or "CO2". The first alternative that matches names the type.
QUANTITY = regex.compile(
    rf"(?V1)(?<![\w--[{UNSPACED}]]|\d[.,])(?:"
    # A month beside another capitalised word is part of a name.
    rf"(?<!\p{{Lu}}\p{{Ll}}+ )(?P<month>{CALENDAR['month'].replace(' ', '|')})\b(?! \p{{Lu}})"
    rf"|(?P<weekday>{CALENDAR['weekday'].replace(' ', '|')})(?=s?\b)"
    r"|(?P<year>1\d{3}|20\d\d)(?![.,]?\d)"
    r"|(?P<ordinal>\d{1,9}(?:st|nd|rd|th))\b"
    r"|(?P<number>\d+(?:[.,]\d+)*))"
)
ARTICLE = regex.compile(r"(?i)^(?:the|an?) ")
# A name is a run of capitalised words, which does not begin a sentence unless it has several.
NAME = regex.compile(
    r"\b(?!The |An? |In |On |At )\p{Lu}[\w'’-]+(?: \p{Lu}[\w'’-]+)+|(?<=[\p{Ll}\d,;] )\p{Lu}[\w'’-]+(?! \p{Lu})\b"
)
BREAK = regex.compile(r"[\n\p{Sentence_Terminal},;:()\"]\s|[。，、（）]")
FUNCTION_WORDS = (
    "and|or|but|that|which|who|is|are|was|were|be|been|has|have|had|of|to|in|on|at|by|for|from|with|as|it|they|not"
)
# No answer is likely to begin or end with these English words.
FRAGMENT = regex.compile(rf"(?i)^(?:{FUNCTION_WORDS})\b|\b(?:{FUNCTION_WORDS}|the|an?|its|his|her|their|this)$")
MAX_OTHER_ANSWERS = 2000
CROWDED_SAMPLE = 50  # A passage with more than MAX_OTHER_ANSWERS answers offers this many of them.


@dataclass(frozen=True)
class WrittenNumber:
    """A number as it is written: `$1,250.50` is 125050 with two decimals."""

    before: str  # This includes the sign.
    digits: int
    decimals: int
    grouped: bool
    after: str

    @property
    def shape(self) -> tuple[str, int, int, str]:
        return self.before, len(str(self.digits)), self.decimals, self.after

    def __str__(self) -> str:
        whole, part = divmod(self.digits, 10**self.decimals)
        decimals = f".{part:0{self.decimals}}" if self.decimals else ""
        return self.before + format(whole, "," if self.grouped else "") + decimals + self.after


@lru_cache(maxsize=4096)
def _parse_number(text: str) -> WrittenNumber | None:
    if len(text) > MAX_CHARS or not (match := LAST_NUMBER.fullmatch(text)):
        return None
    before, whole, part, after = match.groups("")
    return WrittenNumber(before, int(whole.replace(",", "") + part), len(part), "," in whole, after)


def numbers_like(answers: Sequence[str], others: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Yield other answers of the gold's shape and then numbers near it, all in its format and none of its value."""
    gold = _parse_number(answers[0])
    if gold is None:
        return
    taken = {number.digits for number in map(_parse_number, answers) if number}
    alike = [number.digits for number in map(_parse_number, others) if number and number.shape == gold.shape]
    rng.shuffle(alike)
    for digits in chain(alike, _nearby(gold.digits, rng)):
        if digits not in taken:
            taken.add(digits)
            yield str(replace(gold, digits=digits))


def _nearby(digits: int, rng: random.Random) -> Iterator[int]:
    """Yield numbers as round and long as the gold. It lies anywhere among them, so the middle is no better a guess."""
    kept = str(digits).rstrip("0")
    step = 10 ** (len(str(digits)) - len(kept)) if kept else 1
    centre = digits // step
    lowest = 10 ** max(0, len(kept) - 1)
    start = max(lowest, min(centre - rng.randrange(NEARBY), 10 * lowest - NEARBY))
    yield from (step * multiple for multiple in rng.sample(range(start, start + NEARBY), NEARBY))


@dataclass(frozen=True)
class Quantity:
    """A number, a year, a month or a weekday within a text."""

    type: str
    text: str
    start: int

    @property
    def is_in_words(self) -> bool:
        return self.text[0].isalpha()


def distractors_for(question: Question, nearby: Sequence[str], others: Sequence[str], rng: random.Random) -> list[str]:
    """Draw from the answers on the same passage (`nearby`), the passage itself, and the `others` of the set."""
    chosen = _first_distinct(_of_the_same_type(question, nearby, others, rng), question)
    # A few questions may share no type. The baseline without the passage then shows what the options give away.
    chosen = chosen or _first_distinct(_shuffled([*nearby, *others], rng), question)
    if not chosen:
        raise InputError(
            f"Question {question.id} needs wrong options, and none could be found. "
            "Give it options or a passage, or add questions with other answers."
        )
    return chosen


def _of_the_same_type(
    question: Question, nearby: Sequence[str], others: Sequence[str], rng: random.Random
) -> Iterator[str]:
    gold, language = question.answers[0], question.language
    wanted = answer_type(gold, language)

    def alike(texts: Sequence[str]) -> list[str]:
        typed = [text for text in texts if answer_type(text, language) == wanted]
        return sorted(_shuffled(typed, rng), key=lambda text: not 0.5 <= len(text) / len(gold) <= 2)

    if question.suite == "reasoning":
        yield from numbers_like(question.answers, others, rng)
    if quantity := _main_quantity(gold, language):
        # Only the quantity changes, so that "41 metres" is set against "12 metres", and not against "12 windows".
        before, after = gold[: quantity.start], gold[quantity.start + len(quantity.text) :]
        yield from (before + other + after for other in _other_quantities(quantity, question, others, rng))
    else:
        yield from alike(nearby)
        if wanted == "name":
            yield from alike(NAME.findall(question.passage))
        yield from alike(_spans_like(gold, question.passage))
    yield from alike(others)
    if wanted == "name" and regex.search(r"\p{Lo}", question.passage):  # Scripts without capitals do not mark names.
        yield from _shuffled(_spans_like(gold, question.passage), rng)


@lru_cache(maxsize=8192)
def answer_type(text: str, language: str) -> str:
    """Return month, weekday, year, ordinal, number, name or phrase."""
    if quantity := _main_quantity(text, language):
        return quantity.type
    return "name" if ARTICLE.sub("", text)[:1].isupper() else "phrase"


def _main_quantity(text: str, language: str) -> Quantity | None:
    """Return the quantity that an answer is about: a date's month or weekday, or else its last number."""
    quantities = _quantities(text, language)
    if not quantities or len(WORD.findall(text)) > len(quantities) + MAX_OTHER_WORDS:
        return None
    return next((quantity for quantity in quantities if quantity.type in CALENDAR), quantities[-1])


@lru_cache(maxsize=64)
def _quantities(text: str, language: str) -> list[Quantity]:
    quantities = [Quantity(str(match.lastgroup), match[0], match.start()) for match in QUANTITY.finditer(text)]
    for match in find_number_words(text, language):
        is_ordinal = match[0].casefold().rpartition("-")[2] in ORDINAL_VALUES
        quantities.append(Quantity("ordinal" if is_ordinal else "number", match[0], match.start()))
    return sorted(quantities, key=lambda quantity: quantity.start)


def _other_quantities(gold: Quantity, question: Question, others: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Yield quantities that are written like the gold one: those of the passage, and then made-up ones."""
    in_passage = [
        quantity.text
        for quantity in _quantities(question.passage, question.language)
        if (quantity.type, quantity.is_in_words) == (gold.type, gold.is_in_words)
    ]
    in_passage = sorted(_shuffled(in_passage, rng), key=lambda text: abs(len(text) - len(gold.text)) > 1)
    for text in chain(in_passage, _made_up_quantities(gold, question.language, others, rng)):
        yield text.capitalize() if gold.text[0].isupper() else text.lower()


def _made_up_quantities(gold: Quantity, language: str, others: Sequence[str], rng: random.Random) -> Iterator[str]:
    if gold.type in CALENDAR:
        yield from _shuffled(CALENDAR[gold.type].split(), rng)
    elif gold.is_in_words:
        yield from _shuffled(list(ORDINAL_VALUES)[:10] if gold.type == "ordinal" else counting_words(language), rng)
    elif gold.type == "ordinal":
        yield from (ordinal(int(number)) for number in numbers_like([gold.text[:-2]], [], rng))
    else:
        alike = [other for other in others if answer_type(other, language) == gold.type]
        yield from numbers_like([gold.text], alike, rng)


def _spans_like(gold: str, passage: str) -> list[str]:
    """Return the stretches of a passage that have as many words as the gold answer, and stay within a clause."""
    words = list(WORD.finditer(passage))
    length = max(1, len(WORD.findall(gold)))
    spans = [passage[first.start() : last.end()] for first, last in zip(words, words[length - 1 :], strict=False)]
    return [span for span in spans if not BREAK.search(span) and not FRAGMENT.search(span)]


def _shuffled(texts: Sequence[str], rng: random.Random) -> list[str]:
    return rng.sample(texts, len(texts))


def _first_distinct(candidates: Iterable[str], question: Question) -> list[str]:
    chosen: list[str] = []
    for candidate in candidates:
        if not any(_too_close(candidate, other, question.language) for other in (*question.answers, *chosen)):
            chosen.append(candidate)
        if len(chosen) == DISTRACTORS:
            break
    return chosen


def _too_close(first: str, second: str, language: str) -> bool:
    """Return whether two options overlap. So do 5 and -5 or 5/8, since a span may be the gold with a piece cut off."""
    one, other = (regex.sub("[-‐–/:]", " ", text).replace("−", "− ") for text in (first, second))
    return overlaps(first, second, language) or overlaps(one, other, language)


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
    on_passage = {group[0].cluster: [asked.answers[0] for asked in group if asked.passage] for group in passages}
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
