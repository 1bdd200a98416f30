"""Questions with gold answers, from a source's records."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from prunelab.data.notes import NAMED_COLUMNS, Notes, listed
from prunelab.data.overlap import normalised
from prunelab.data.questions.columns import Layout, layout_of, prompt_columns
from prunelab.data.questions.golds import refuse_stray_keys, with_final_answers, with_yes_no
from prunelab.data.questions.keys import is_key, resolve_keys
from prunelab.data.questions.rows import read_rows, without_nesting
from prunelab.data.questions.sources import (
    ReadSettings,
    SourcePart,
    language_code,
    language_in_name,
    parts_of,
    source_names,
)
from prunelab.data.tables.records import Record, columns_of, plain
from prunelab.errors import InputError
from prunelab.files import digest
from prunelab.labels import UNKNOWN_LANGUAGE
from prunelab.specs.catalogue import LANGUAGES


@dataclass(frozen=True)
class Question:
    id: str
    passage: str
    question: str
    answers: tuple[str, ...]  # none if it is unanswerable
    options: tuple[str, ...] = ()
    language: str = UNKNOWN_LANGUAGE
    # Not in the repr, which is part of stored runs' fingerprints.
    source: str = field(default="", repr=False)  # a short name of its file or data set
    suite: str = field(default="answers", repr=False)  # or "reasoning"

    @property
    def cluster(self) -> str:
        """The same for questions on one passage."""
        return _cluster(self.passage or self.question)

    @property
    def content(self) -> tuple[str, ...]:
        """Return what makes two questions the same, whatever their case, spacing and order of options."""
        return normalised(self.passage), normalised(self.question), *sorted(map(normalised, self.options))


@lru_cache(maxsize=1024)
def _cluster(text: str) -> str:
    return digest(text)


@dataclass(frozen=True)
class QuestionSet:
    language: str
    questions: list[Question]
    unanswerable: int
    suite: str = "answers"


def load_questions(
    sources: Sequence[str],
    *,
    language: str | None = None,
    encoding: str = "utf-8",
    columns: Mapping[str, str] | None = None,
    answer_key: str = "auto",
) -> list[QuestionSet]:
    """A set for each language and suite, whatever sources its questions came from. Prompts are refused."""
    settings, questions = ReadSettings(language, encoding, columns or {}, answer_key), []
    for source, name in zip(sources, source_names(sources), strict=True):
        notes = Notes(source, name)
        for part in parts_of(source, settings, notes):
            questions += read_questions(*with_layout(part), settings, notes)
    return question_sets(questions)


def question_sets(questions: Iterable[Question]) -> list[QuestionSet]:
    """Ids are made unique within a language."""
    taken: dict[str, set[str]] = {}
    sets: dict[tuple[str, str], list[Question]] = {}
    unanswerable = Counter[tuple[str, str]]()
    for question in questions:
        ids, key = taken.setdefault(question.language, set()), (question.language, question.suite)
        ids.add(name := free_id(question.id, ids, len(ids) + 1))
        answerable = sets.setdefault(key, [])
        if question.answers:
            answerable.append(question if name == question.id else replace(question, id=name))
        else:
            unanswerable[key] += 1
    return [QuestionSet(key[0], each, unanswerable[key], key[1]) for key, each in sets.items() if each]


def free_id(name: str, taken: Container[str], number: int) -> str:
    free = name
    while free in taken:
        free, number = f"{name}#{number}", number + 1
    return free


def with_layout(part: SourcePart) -> tuple[SourcePart, Layout]:
    records = list(map(without_nesting, part.records))
    layout = layout_of(columns := columns_of(records), part.columns)
    if misnamed := _misnamed(records, layout):
        rest = layout_of([each for each in columns if each not in misnamed], part.columns)
        layout = replace(rest, unused=[*rest.unused, *misnamed])
    return replace(part, records=records), layout


def _misnamed(records: Sequence[Record], layout: Layout) -> list[str]:
    """Columns whose values show that they are not what their names suggest."""

    def values(columns: Container[str]) -> Iterator[Any]:
        return (value for each in records for column, value in each.pairs if column in columns)

    passages = [column for column, role in layout.guessed.items() if role == "passage"]
    misnamed = passages if passages and any(isinstance(each, list | dict) for each in values(passages)) else []
    # Beside an `answer` that is no key, `answer1` and `answer2` may be further right ones.
    numbered = [each for each in layout.named("option") if re.fullmatch(r"answer\d+", plain(each))]
    answers = [each for each in layout.named("answer") if plain(each) in ("answer", "answers")]
    if numbered and answers and not any(is_key(str(each)) for each in values(answers)):
        return misnamed + numbered
    return misnamed


def note_layout(layout: Layout, notes: Notes) -> None:
    if layout.guessed:
        notes.add(
            "taken by their names: " + ", ".join(f"{each} as the {role}" for each, role in layout.guessed.items())
        )


def refuse_missing_columns(part: SourcePart, layout: Layout, wanted: Iterable[str], notes: Notes) -> None:
    columns = columns_of(part.records)
    if not columns:
        for record in part.records:
            with notes.reading(record.row):
                record.checked()
        notes.refuse_if_too_few(0)
        raise InputError(f"{notes.source} holds no question and no prompt. Add some, or give another file.")
    for role in wanted:
        if role != "prompt" and not (layout.has_options if role == "options" else layout.has(role)):
            flags = f"--columns {role}=NAME"
            if role == "answer":
                flags += ", or give --suite prompts to ask the questions without answers"
            elif role == "question":
                has_prompts = prompt_columns(columns, part.columns)
                flags += ". Prompts have no answers to judge" if has_prompts else ", or --columns prompt=NAME"
            raise InputError(
                f"{notes.source}, {part.records[0].row}: no {role} among {listed(columns, NAMED_COLUMNS)}. "
                f"Name it with {flags}."
            )


def read_questions(part: SourcePart, layout: Layout, settings: ReadSettings, notes: Notes) -> list[Question]:
    """With those that have no answer, which sets count."""
    refuse_missing_columns(part, layout, ["question", "answer", *part.columns], notes)
    note_layout(layout, notes)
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
    said = [row.language or _language_in_id(row.id) or part.language for row, _ in suited]
    named = None
    if part.file and not all(said):
        named = language_in_name(part.file, [row.passage[:200] + row.question for row, _ in suited], notes)
    questions, seen, has_passages = [], set(), any(row.passage for row, _ in suited)
    for (row, suite), language in zip(suited, said, strict=True):
        code, options = language_code(language or named or UNKNOWN_LANGUAGE), tuple(filter(None, row.options))
        if not row.answers:
            notes.add("set aside, since there is no answer", row.place)
        elif (code, row.id) in seen:
            notes.add("an id that repeats gets a number after it", row.place)
        if row.answers and has_passages and not row.passage:
            notes.add("asked without a passage, though other rows have one", row.place)
        seen.add((code, row.id))
        questions.append(Question(row.id, row.passage, row.question, row.answers, options, code, notes.name, suite))
    return questions


def _language_in_id(name: str) -> str | None:
    """TyDiQA's ids begin with it."""
    prefix = name.partition("-")[0]
    return prefix if prefix in LANGUAGES.values() else None
