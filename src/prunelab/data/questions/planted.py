"""Long passages with facts planted at several depths, and a question on each fact.

The facts are random, so no model can know them. They all have one form, and more of them are planted than are asked
for, so the model must find the right one and not just any number (as in RULER, Hsieh et al., 2024).
"""

import random
from collections.abc import Callable
from itertools import product

from prunelab.data.questions.reading import Question, QuestionSet
from prunelab.files import seed_from

DEPTHS = (0.05, 0.25, 0.5, 0.75, 0.95)
QUESTIONS = 50  # by default
DECOYS = 5
FACT, QUESTION = "The door code of the {} depot is {}.", "What is the door code of the {} depot?"
PLACES = (
    ["Amber", "Birch", "Cedar", "Copper", "Fern", "Granite", "Hazel", "Ivory", "Maple", "Silver", "Slate", "Willow"],
    ["Bay", "Bridge", "Creek", "Field", "Harbour", "Hill", "Lake", "Meadow", "Ridge", "Valley"],
)
# A sentence of filler takes one of each.
FILLER = (
    ("On Monday", "Before dawn", "Later that week", "After the storm", "At noon", "In early spring", "Towards evening"),
    ("the night crew", "a new driver", "the manager", "an inspector", "the mechanic", "two trainees", "the clerk"),
    ("counted", "moved", "cleaned", "labelled", "weighed", "repaired", "signed for", "photographed", "looked for"),
    ("the empty crates", "a load of timber", "the spare tyres", "some sacks of flour", "the old pumps", "a blue van"),
    ("near the gate", "behind the office", "in the yard", "beside the canal", "under the crane", "at the loading bay"),
    (".", ", and then went home.", ", as was usual.", ", which took all day.", ", though it was raining.", ".\n"),
)
MIN_TOKENS_PER_SENTENCE = 8


def planted_questions(tokens: int, count: int, seed: int, length_of: Callable[[str], int]) -> QuestionSet:
    """Return at least `count` questions, on passages of at most so many `tokens`. The source of each is its depth."""
    questions = []
    for number in range(-(-count // len(DEPTHS))):
        rng = random.Random(seed_from(seed, "context", number))
        names = rng.sample(list(map(" ".join, product(*PLACES))), len(DEPTHS) + DECOYS)
        codes = list(map(str, rng.sample(range(10_000, 100_000), len(names))))
        depths = [*DEPTHS, *(rng.random() for _ in range(DECOYS))]
        facts = sorted(zip(depths, map(FACT.format, names, codes), strict=True), reverse=True)
        filler = [_sentence(rng) for _ in range(tokens // MIN_TOKENS_PER_SENTENCE)]
        while (length := length_of(passage := _passage(filler, facts))) > tokens and filler:
            del filler[len(filler) * tokens // length :]
        for depth, name, code in zip(DEPTHS, names, codes, strict=False):
            options = (code, *rng.sample([other for other in codes if other != code], 3))
            where = f"depth {depth:3.0%}"
            asked = (f"{number + 1}, {where}", passage, QUESTION.format(name), (code,), options, "en", where, "context")
            questions.append(Question(*asked))
    return QuestionSet("en", questions, 0, "context")


def _sentence(rng: random.Random) -> str:
    *words, ending = map(rng.choice, FILLER)
    return " ".join(words) + ending


def _passage(filler: list[str], facts: list[tuple[float, str]]) -> str:
    """`facts` come deepest first, so that placing one does not move the next one's place."""
    sentences = list(filler)
    for depth, fact in facts:
        sentences.insert(round(depth * len(filler)), fact)
    return " ".join(sentences).replace("\n ", "\n").strip()
