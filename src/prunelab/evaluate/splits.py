"""Split texts, recordings, questions or prompts into held-out, development and calibration examples.

No two parts share any content. Stored runs and exports rely on the split that each seed gives, so it must not change.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from prunelab.data.audio.loading import Recording
from prunelab.data.overlap import copies_notes, distinct, is_marked
from prunelab.data.questions.probe import ProbeData
from prunelab.data.questions.prompts import Prompt
from prunelab.data.questions.reading import Question
from prunelab.data.strata import with_rare_classes_first, with_rare_classes_last
from prunelab.data.text.examples import Example
from prunelab.errors import InputError
from prunelab.files import digest, seed_from

MAX_HELD_OUT_SHARE = 0.6  # This is a share of the passages or prompts that do not calibrate.
QUESTIONS_PER_PASSAGE = 6  # A calibration row has at most this many.

T = TypeVar("T")
E = TypeVar("E", bound=Example | Recording)
Asked = TypeVar("Asked", Prompt, Question)
Passages = list[list[Question]]  # Each inner list holds the questions on one passage.


@dataclass(frozen=True)
class DataSplit(Generic[T]):
    held_out: list[T]
    spare: list[T]  # These may calibrate, and are in a fixed random order.
    development: list[T]
    notes: list[str]


def shuffled(examples: Sequence[T]) -> list[T]:
    """Return the examples in one fixed random order, whatever the run's seed."""
    return [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]


def shuffled_prompts(prompts: Sequence[Prompt], seed: int) -> list[Prompt]:
    """Return the prompts in an order that depends on the seed alone. Tests take the first, and calibration the last."""
    return sorted(prompts, key=lambda prompt: seed_from(seed, prompt.messages))


def shuffled_passages(questions: Sequence[Question], seed: int) -> Passages:
    """Group questions by passage, and order those like prompts. Translations with the same ids get the same order."""
    passages: dict[str, list[Question]] = {}
    for question in questions:
        passages.setdefault(question.cluster, []).append(question)
    return sorted(passages.values(), key=lambda group: seed_from(seed, min(question.id for question in group)))


def split_examples(
    train: Sequence[E], test: Sequence[E], test_size: int, *, spares_some: bool, development: int = 0
) -> DataSplit[E]:
    """Split distinct examples so that the held-out and development sets each hold every class.

    The model may have been trained on `train`, so its copies leave the test. Without a training split, at most half
    of the examples are held out if some must be spare. Up to half of the spare ones are for `development`, or all of
    them if none is needed to calibrate on.
    """
    total = len(train) + len(test)
    train, test = (distinct(shuffled(split), lambda example: example.content) for split in (train, test))
    trained_on = {example.content for example in train}
    unseen = [example for example in test if example.content not in trained_on]
    notes = copies_notes("examples", total - len(train) - len(test), len(test) - len(unseen), len(unseen))
    is_shared = (spares_some or development) and not train
    count = min(test_size, math.ceil(len(unseen) / 2) if is_shared else len(unseen))
    unseen = [unseen[index] for index in with_rare_classes_first(_strata(unseen), count)]
    spare = train or unseen[count:]
    development_size = min(development, len(spare) // 2 if spares_some else len(spare))
    if development and not development_size:
        raise InputError(
            "The data has too few distinct examples to both guide the search and test its result. Give more examples."
        )
    spare = [spare[index] for index in with_rare_classes_last(_strata(spare), development_size)]
    start = len(spare) - development_size
    return DataSplit(unseen[:count], spare[:start], spare[start:], notes)


def _strata(examples: Sequence[E]) -> np.ndarray:
    """Return the label by which each example is sampled: the rarest of its own, or "" if it has none."""
    counts = Counter(label for example in examples for label in example.labels)
    return np.array([min(example.labels, key=counts.__getitem__, default="") for example in examples], str)


def split_groups(
    groups: list[list[T]], test_size: int, development_size: int, *, calibrates: bool
) -> tuple[list[list[T]], list[list[T]]]:
    """Return the first whole groups as held out, and the next for development. Half are left if they must calibrate."""
    if len(groups) < (3 if calibrates else 2):
        more = ", and more to calibrate on" if calibrates else ""
        raise InputError(
            f"The data has {len(groups)} usable prompts or passages. It takes some to guide the search, others to test "
            f"it{more}. Give more."
        )
    available = max(2, len(groups) // 2) if calibrates else len(groups)
    sizes = [len(group) for group in groups]

    def groups_needed(start: int, examples: int, limit: int) -> int:
        needed = 1 + int(np.searchsorted(np.cumsum(sizes[start:]), examples))
        return max(1, min(limit, needed))

    held_out = groups_needed(0, test_size, min(available - 1, round(MAX_HELD_OUT_SHARE * available)))
    development = groups_needed(held_out, development_size, available - held_out)
    return groups[:held_out], groups[held_out : held_out + development]


def calibration_passages(
    data: ProbeData, count: int, seed: int, held_out: Container[str], note: Callable[[str], None]
) -> Passages:
    """Return the questions on `count` passages whose clusters are not `held_out`. `note` gets the reader's notes."""
    if not data.questions:
        raise InputError(
            "The model's own answers need questions. Give --calibration-questions, such as xquad:en or a file."
        )
    for text in data.notes:
        note(text)
    for name in dict.fromkeys(prompt.source for prompt in data.prompts):
        note(f"{name}: its prompts do not calibrate the pruning, which takes questions with answers.")
    free = [question for question in all_questions(data) if question.cluster not in held_out]
    if not free:
        raise InputError(
            "Every passage is probed, so none is left to calibrate on. Give --limit or --calibration-questions."
        )
    # A probe's --limit takes the first passages, so a later probe loses few questions to the last ones.
    return [group[:QUESTIONS_PER_PASSAGE] for group in shuffled_passages(free, seed)[-count:]]


def all_questions(data: ProbeData) -> list[Question]:
    return [question for question_set in data.questions for question in question_set.questions]


def without_repeats(items: Sequence[Asked], noun: str, note: Callable[[str], None]) -> list[Asked]:
    """Drop repeated questions or prompts, which get the same output and so are no more evidence."""
    unique = distinct(items, lambda item: item.content)
    for text in copies_notes(noun, len(items) - len(unique)):
        note(text)
    return unique


def prompt_mark(prompt: Prompt) -> str:
    """Return the hash by which an export records a prompt that calibrated it."""
    return digest(prompt.messages)


def was_calibrated_on(item: Prompt | Question, marks: Collection[str]) -> bool:
    """Return whether a prompt or a question's passage is among the `calibration_passages` of an export's record."""
    if not marks:
        return False
    if isinstance(item, Question):
        return item.cluster in marks or is_marked(item.passage or item.question, marks)
    return prompt_mark(item) in marks or is_marked(max(item.requests, key=len), marks)
