"""Read questions with gold answers from a source's records."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from prunelab.data.notes import Notes, shown
from prunelab.data.overlap import normalised
from prunelab.data.questions import sources
from prunelab.data.questions.answers import is_key, refuse_stray_keys, resolve_keys, with_final_answers, with_yes_no
from prunelab.data.questions.rows import Layout, layout_of, prompt_columns, read_rows, without_nesting
from prunelab.data.questions.sources import ReadSettings, SourcePart
from prunelab.data.tables.records import Record, cells_in, columns_named, columns_of, plain
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.specs.choices import LANGUAGES

_cached_digest = lru_cache(maxsize=1024)(digest)  # A passage comes once for each of its questions.


@dataclass(frozen=True)
class Question:
    id: str
    passage: str
    question: str
    answers: tuple[str, ...]  # none if it is unanswerable
    options: tuple[str, ...] = ()
    language: str = UNKNOWN_LANGUAGE
    # These two are not in the repr, which is part of stored runs' fingerprints.
    source: str = field(default="", repr=False)  # a short name of its file or data set
    suite: str = field(default="answers", repr=False)  # or "reasoning"

    @property
    def cluster(self) -> str:
        """A key that the questions on one passage share."""
        return _cached_digest(self.passage or self.question)

    @property
    def content(self) -> tuple[str, ...]:
        """What makes two questions the same, whatever their case, spacing and order of options."""
        return normalised(self.passage), normalised(self.question), *sorted(map(normalised, self.options))


@dataclass(frozen=True)
class QuestionSet:
    language: str
    questions: list[Question]
    unanswerable: int
    suite: str = "answers"


def question_sets(questions: Iterable[Question]) -> list[QuestionSet]:
    """Group the questions by language and suite, and make their ids unique within each language."""
    taken: dict[str, set[str]] = {}
    sets: dict[tuple[str, str], list[Question]] = {}
    unanswerable = Counter[tuple[str, str]]()
    for question in questions:
        ids = taken.setdefault(question.language, set())
        key = (question.language, question.suite)
        name = free_id(question.id, ids)
        ids.add(name)
        answerable = sets.setdefault(key, [])
        if question.answers:
            answerable.append(question if name == question.id else replace(question, id=name))
        else:
            unanswerable[key] += 1
    return [QuestionSet(key[0], group, unanswerable[key], key[1]) for key, group in sets.items() if group]


def free_id(name: str, taken: Collection[str]) -> str:
    """Return the id, with a number after it if it is taken."""
    free, number = name, len(taken) + 1
    while free in taken:
        free, number = f"{name}#{number}", number + 1
    return free


def with_layout(part: SourcePart) -> tuple[SourcePart, Layout]:
    records = list(map(without_nesting, part.records))
    columns = columns_of(records)
    layout = layout_of(columns, part.chosen)
    if misnamed := _misnamed(records, layout):
        rest = layout_of([column for column in columns if column not in misnamed], part.chosen)
        layout = replace(rest, unused=[*rest.unused, *misnamed])
    return replace(part, records=records), layout


def _misnamed(records: Sequence[Record], layout: Layout) -> list[str]:
    """Return the columns whose values show that they are not what their names suggest."""
    passages = [column for column, role in layout.guessed.items() if role == "passage"]
    is_nested = passages and any(isinstance(cell, list | dict) for cell in cells_in(records, passages))
    misnamed = passages if is_nested else []
    # Beside an `answer` that is no key, `answer1` and `answer2` may be further right ones.
    numbered = [column for column in layout.named("option") if re.fullmatch(r"answer\d+", plain(column))]
    answers = columns_named(layout.named("answer"), ["answer", "answers"])
    if numbered and answers and not any(is_key(str(cell)) for cell in cells_in(records, answers)):
        return misnamed + numbered
    return misnamed


def check_layout(part: SourcePart, layout: Layout, wanted: Iterable[str], notes: Notes) -> None:
    """Refuse a table that lacks one of the `wanted` roles, and note the roles that were guessed."""
    columns = columns_of(part.records)
    if not columns:
        for record in part.records:
            with notes.reading(record.location):
                record.checked()
        notes.refuse_if_too_few(0, "holds no question and no prompt. Add some, or give another file.")
    for role in wanted:
        if role != "prompt" and not (layout.has_options if role == "options" else layout.has(role)):
            flags = f"--columns {role}=NAME"
            if role == "answer":
                flags += ", or give --suite prompts to ask the questions without answers"
            elif role == "question":
                has_prompts = prompt_columns(columns, part.chosen)
                flags += ". Prompts have no answers to judge" if has_prompts else ", or --columns prompt=NAME"
            first = part.records[0].location
            raise InputError(f"{notes.source}, {first}: no {role} among {shown(columns)}. Name it with {flags}.")
    if guesses := [f"{column} as the {role}" for column, role in layout.guessed.items()]:
        notes.add(f"taken by their names: {', '.join(guesses)}")


def read_questions(part: SourcePart, layout: Layout, settings: ReadSettings, notes: Notes) -> list[Question]:
    """Return the part's questions, including those with no answer, which a QuestionSet counts."""
    check_layout(part, layout, ["question", "answer", *part.chosen], notes)
    notes.unused(layout.unused)
    rows = read_rows(part.records, layout, notes)
    rows = with_yes_no(resolve_keys(rows, layout, settings.answer_key, notes), layout, notes)
    if settings.answer_key != "text":
        refuse_stray_keys(rows, layout, notes)
    suited = with_final_answers(rows, settings.suite, notes)
    notes.refuse_if_too_few(len(suited))
    if not any(row.answers for row, _ in suited):
        raise InputError(
            f"{notes.source} holds no question with an answer. Give a file or a split that has answers, "
            "or --suite prompts to ask the questions without them."
        )
    stated = [row.language or _language_in_id(row.id) or part.language for row, _ in suited]
    named = None
    if part.file and not all(stated):
        named = sources.language_in_name(part.file, [row.passage[:200] + row.question for row, _ in suited], notes)
    questions = []
    seen = set()
    has_passages = any(row.passage for row, _ in suited)
    for (row, suite), language in zip(suited, stated, strict=True):
        code = sources.language_code(language or named or UNKNOWN_LANGUAGE)
        options = tuple(filter(None, row.options))
        if not row.answers:
            notes.add("set aside, since there is no answer", row.location)
        elif (code, row.id) in seen:
            notes.add("an id that repeats gets a number after it", row.location)
        if row.answers and has_passages and not row.passage:
            notes.add("asked without a passage, though other rows have one", row.location)
        seen.add((code, row.id))
        questions.append(Question(row.id, row.passage, row.question, row.answers, options, code, notes.name, suite))
    return questions


def _language_in_id(name: str) -> str | None:
    """Return the language with which a TyDiQA id begins."""
    prefix = name.partition("-")[0]
    return prefix if prefix in LANGUAGES.values() else None
