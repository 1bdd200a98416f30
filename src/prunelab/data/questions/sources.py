"""Read the records of a --data entry, whether it is a file, a hub id or a set known by name."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from prunelab.data import hub
from prunelab.data.notes import BrokenRowError, Notes
from prunelab.data.questions.rows import layout_of, prompt_columns, usual_role
from prunelab.data.tables import records as tables
from prunelab.data.tables.reader import TABLE_ENDINGS, WORKBOOK_ENDINGS, file_records, line_records
from prunelab.data.tables.records import MAX_FILE_MIB, Record, columns_of, ending_of, plain
from prunelab.data.tables.separated import header_where, without_header
from prunelab.errors import InputError, unknown_name
from prunelab.files import read_text
from prunelab.specs.choices import BUILT_IN, GENERAL_PROMPTS, LANGUAGES, QUESTION_SETS

BUILT_IN_QUESTIONS = Path(__file__).parents[1] / "builtin" / "questions.json"
CODES = {name: code for code, name in LANGUAGES.items()} | {code: code for code in LANGUAGES}
OTHER_SCRIPTS = ("ar", "bn", "el", "hi", "ko", "ru", "te", "th", "zh")
MAX_NESTING = 8


@dataclass(frozen=True)
class ReadSettings:
    language: str | None = None
    encoding: str = "utf-8"
    columns: Mapping[str, str] = field(default_factory=dict)
    answer_key: str = "auto"
    suite: str = "auto"
    download: bool = True


@dataclass(frozen=True)
class SourcePart:
    """A source's records: all of them, or those of one language."""

    records: list[Record]
    chosen: Mapping[str, str]  # the column that --columns names for each role
    language: str | None
    file: Path | None = None  # whose name may tell the language


def language_code(language: str) -> str:
    return CODES.get(language.casefold(), language.casefold())


def is_file(source: str) -> bool:
    return source not in (BUILT_IN, GENERAL_PROMPTS) and (Path(source).is_absolute() or Path(source).is_file())


def source_names(sources: Sequence[str]) -> list[str]:
    """Return a distinct short name for each source: a file's name, with as much of its path as tells it apart."""
    paths = [Path(name).relative_to(Path(name).anchor).parts if is_file(name) else (name,) for name in sources]
    names, seen = [], Counter[str]()
    for path in paths:
        others = [other for other in paths if other != path]
        depth = next((n for n in range(1, len(path)) if all(other[-n:] != path[-n:] for other in others)), len(path))
        name = "/".join(path[-depth:])
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def language_in_name(path: Path, texts: Sequence[str], notes: Notes) -> str | None:
    """Return the language that ends `xquad.de.json` or `quiz_german.csv`, but not `with_id.csv` or `say_hi.csv`."""
    stem = Path(path.name.casefold().removesuffix(".gz")).stem
    *before, word = re.split(r"[^a-z]+", stem)
    if not before or word not in CODES:
        return None
    if stem.endswith(f".{word}") or set(before) & set(QUESTION_SETS):
        return CODES[word]
    if word == "id" or (word in OTHER_SCRIPTS and all(map(str.isascii, texts))):
        notes.add(f"the {word!r} in its name is not taken for a language; --language sets one")
        return None
    notes.add(f"taken to be in {LANGUAGES[CODES[word]].title()}, by its name; --language sets another")
    return CODES[word]


def parts_of(source: str, settings: ReadSettings, notes: Notes) -> list[SourcePart]:
    language = settings.language and language_code(settings.language)
    if source == BUILT_IN:
        return [SourcePart(_file_records(BUILT_IN_QUESTIONS, "utf-8", {}, notes), {}, "en")]
    if is_file(source):
        path = Path(source)
        records = _file_records(path, settings.encoding, settings.columns, notes)
        return [SourcePart(_with_labels(records, path, settings, notes), settings.columns, language, path)]
    name, _, listed = source.partition(":")
    if (known := name.casefold()) not in QUESTION_SETS:
        if listed and "/" not in name:
            raise InputError(unknown_name("question set", known, QUESTION_SETS))
        return [SourcePart(_hub_records(name, listed or None, settings, notes), settings.columns, language)]
    codes = [language_code(code.strip()) for code in (listed or "en").split(",")]
    if unknown := [code for code in codes if code not in QUESTION_SETS[known]]:
        raise InputError(f"{known} has no language {unknown[0]!r}. It has {', '.join(QUESTION_SETS[known])}.")
    if known == "xquad":
        return [SourcePart(_hub_records("google/xquad", f"xquad.{code}", settings), {}, code) for code in codes]
    records = _hub_records("google-research-datasets/tydiqa", "secondary_task", settings)
    return [
        SourcePart([row for row in records if dict(row.pairs)["id"].startswith(f"{LANGUAGES[code]}-")], {}, code)
        for code in codes
    ]


def _hub_records(name: str, config: str | None, settings: ReadSettings, notes: Notes | None = None) -> list[Record]:
    def load() -> dict[str, Any]:
        splits = hub.load_splits(name, config)
        split = hub.preferred_split(splits, ["validation", "test"])
        return {split: splits[split]}

    ((split, rows),) = hub.cached_splits(name, ["questions", config], load, settings.download).items()
    if notes and split != "asked":  # The first release cached any split under that name.
        notes.add(f"its split {split} is read")
    if not layout_of(rows.column_names, settings.columns).has("answer"):
        tables.refuse_if_many(name, len(rows))
    return tables.labelled_records(rows, hub.declared_classes(rows))


def _file_records(path: Path, encoding: str, columns: Mapping[str, str], notes: Notes) -> list[Record]:
    def has_usual_names(row: list[str]) -> bool:
        return {"question", "answer"} <= {usual_role(cell, columns) for cell in row}

    def has_other_names(row: list[str]) -> bool:
        return {"question", "answer"} <= set(layout_of(row, columns).roles.values())

    def has_something_to_ask(row: list[str]) -> bool:
        return bool(prompt_columns(row, columns)) or layout_of(row, columns).has("question")

    ending = ending_of(path)
    names_a_column = "prompt" in columns or "question" in columns
    is_table = ending in TABLE_ENDINGS + WORKBOOK_ENDINGS or (names_a_column and ending != ".txt")
    headers = [header_where(has_usual_names), without_header, header_where(has_other_names)]
    if is_table or "prompt" in columns:  # In other files, a line that holds the word "text" is a prompt like any other.
        headers.append(header_where(has_something_to_ask, widest=True))
    if (records := file_records(path, encoding, headers, notes, MAX_FILE_MIB, _json_records)) is not None:
        return records
    if is_table:
        raise InputError(
            f"{path}, line 1: found no header with a question and an answer column, or with a prompt column. "
            "Name yours with --columns question=NAME,answer=NAME or --columns prompt=NAME."
        )
    notes.add("each line is taken as a prompt")
    return line_records(path, encoding, columns.get("prompt", "prompt"))


def _json_records(row: str, value: Any, outer: Sequence[tuple[str, Any]] = (), depth: int = 0) -> Iterator[Record]:
    """Yield the records in a JSON value. SQuAD nests its questions, and each inherits its passage and language."""
    if isinstance(value, BrokenRowError):
        yield Record(row, [], value)
    elif isinstance(value, str | list):
        yield Record(row, [*outer, ("prompt" if isinstance(value, str) else "messages", value)])
    elif not isinstance(value, dict) or depth > MAX_NESTING:
        yield Record(row, [], BrokenRowError("it is no record", "Give an object with a question or a prompt."))
    else:
        answered = any(usual_role(key, {}) == "answer" for key in value)
        holders = ("data", "paragraphs", "qas", *(() if answered else ("questions", "prompts")))
        nested = [key for key in value if plain(key) in holders and isinstance(value[key], list)]
        if not nested:
            yield Record(row, [*outer, *value.items()])
        inherited = [*outer, *(pair for pair in value.items() if usual_role(pair[0], {}) in ("passage", "language"))]
        for key in nested:
            for number, member in enumerate(value[key]):
                location = f"{key}[{number}]" if row == "record 1" else f"{row}, {key}[{number}]"
                yield from _json_records(location, member, inherited, depth + 1)


def _with_labels(records: list[Record], path: Path, settings: ReadSettings, notes: Notes) -> list[Record]:
    """Add the answers from a file beside this one, as PIQA keeps those to `valid.jsonl` in `valid-labels.lst`."""
    layout = layout_of(columns_of(records), settings.columns)
    if layout.has("answer") or not layout.has_options or settings.suite == "prompts":
        return records
    beside = path.with_name(f"{Path(path.name.removesuffix('.gz')).stem}-labels.lst")
    if not beside.is_file():
        if {"goal", "sol1", "sol2"} <= set(map(plain, layout.roles)):
            raise InputError(f"{path} has no answers. Put {beside.name} beside it, or give --suite prompts.")
        return records
    labels = read_text(beside, MAX_FILE_MIB, settings.encoding).split()
    if len(labels) != len(records):
        raise InputError(
            f"{beside} has {len(labels):,} labels for the {len(records):,} rows of {path.name}. Give one for each row."
        )
    notes.add(f"its answers are read from {beside.name}")
    return [replace(row, pairs=[*row.pairs, ("label", label)]) for row, label in zip(records, labels, strict=True)]
