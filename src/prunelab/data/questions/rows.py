"""One record as a question, its answers and its options, all as written. Keys are resolved later, by the column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.questions.columns import Layout, option_label
from prunelab.data.tables.records import MAX_TEXT_CHARS, Record, parse_json, plain, text_of

JSON_CELL = re.compile(r"""\[\s*(["{'].*)?\]|\{\s*["']text.*\}""", re.DOTALL)
# An answer object's texts are under the first of these groups that it has.
ANSWER_FIELDS = (("text",), ("value", "aliases"), ("answer", "answers", "spans"))
WITHHELD = "<unk>"  # TriviaQA's test answers on the hub
LETTERED = re.compile(r"\(?([A-Za-z])(?:\)\s*|[.:]\s+)(\S.*)", re.DOTALL)
Options = tuple[list[str], list[str]]  # texts, and their own labels if they have any


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    id: str
    passage: str
    question: str
    language: str
    answers: tuple[str, ...]
    answer_value: Any  # as the file has it, since a number or a boolean says more than its text
    options: tuple[str, ...]  # an empty one keeps its place, for keys count it
    labels: tuple[str, ...] = ()
    quoted_options: bool = False  # a list of texts, in a format that has numbers too


def without_nesting(record: Record) -> Record:
    """ARC and CommonsenseQA keep the stem and the choices inside `question`."""
    pairs: list[tuple[str, Any]] = []
    for column, value in record.pairs:
        if isinstance(value, dict) and plain(column) == "question" and "stem" in map(plain, value):
            pairs += [(column if plain(key) == "stem" else key, each) for key, each in value.items()]
        else:
            pairs.append((column, value))
    return Record(record.row, pairs, record.fault)


def fields_of(record: Record, layout: Layout) -> dict[str, Any]:
    """The value of each role."""
    fields: dict[str, Any] = {}
    for column, value in record.checked():
        role = layout.roles.get(column)
        if role in fields and fields[role] != value and role != "id":
            raise BrokenRowError(f"two columns could be the {role}", f"Choose one with --columns {role}={column}.")
        if role and role != "option":
            fields.setdefault(role, value)
    return fields


def passage_and_question(fields: dict[str, Any]) -> tuple[str, str]:
    passage, question = text_of(fields.get("passage")), text_of(fields.get("question"))
    if not question:
        raise UnusableRowError("the question is empty", "Fill it in, or remove the row.")
    if len(passage) + len(question) > MAX_TEXT_CHARS:
        raise BrokenRowError(f"the passage is over the limit of {MAX_TEXT_CHARS:,} characters", "Split it.")
    return passage, question


def read_rows(records: Sequence[Record], layout: Layout, notes: Notes) -> list[Row]:
    cells = (value for record in records for column, value in record.pairs if layout.roles.get(column) == "options")
    divided = any(isinstance(cell, str) and re.search("[|;\n]", cell) for cell in cells)
    rows = []
    for number, record in enumerate(records, 1):
        with notes.reading(record.row):
            fields = fields_of(record, layout)
            passage, question = passage_and_question(fields)
            impossible, value = str(fields.get("impossible")).casefold() == "true", fields.get("answer")
            answers = () if impossible else tuple(dict.fromkeys(_texts(value, notes)))
            options, labels = _listed_options(fields.get("options"), answers, divided, notes)
            if not any(options):
                single = [pair for pair in record.pairs if layout.roles.get(pair[0]) == "option"]
                options, labels = [text_of(each) for _, each in single], [option_label(each) for each, _ in single]
            options = _without_letters(options, notes)
            name, language = text_of(fields.get("id")) or str(number), text_of(fields.get("language"))
            listed = fields.get("options")
            quoted = isinstance(listed, list) and all(type(each) is str for each in listed)
            own = tuple(options), tuple(labels), quoted
            rows.append(Row(record.row, name, passage, question, language, answers, value, *own))
    return rows


def _parsed(value: Any) -> Any:
    """A table's cell may hold JSON."""
    if not isinstance(value, str) or not JSON_CELL.fullmatch(value.strip()):
        return value
    try:
        return parse_json(value)
    except ValueError:
        raise BrokenRowError("a cell looks like a list but is not JSON", "Use double quotes.") from None


def _texts(value: Any, notes: Notes) -> list[str]:
    """One text, a list of them, either of SQuAD's forms, or TriviaQA's value and aliases."""
    texts, waiting = [], [value]
    while waiting:
        each = _parsed(waiting.pop())
        if isinstance(each, dict):
            each = _answer_fields(each, notes)
        if isinstance(each, list):
            waiting += reversed(each)
        elif text := text_of(each):
            texts.append(text)
    return texts


def _answer_fields(value: dict[str, Any], notes: Notes) -> list[Any]:
    fields = {plain(key): each for key, each in value.items()}
    for names in ANSWER_FIELDS:
        if found := [fields[name] for name in names if name in fields]:
            return [each for each in found if each != WITHHELD]
    if len(value) > 1:
        notes.add("an answer is an object with no text or value, so each of its fields is taken as a right answer")
    return list(value.values())


def _listed_options(value: Any, answers: Sequence[str], divided: bool, notes: Notes) -> Options:
    """`divided` says whether some cell of the column has a separator other than a comma."""
    if isinstance(value, str) and re.fullmatch(r'\[[-\d.,\s]+\]|\{\s*".*\}', value.strip(), re.DOTALL):
        try:
            value = parse_json(value)
        except ValueError:
            raise BrokenRowError("the options look like JSON but are not", "Separate them with |.") from None
    value = _parsed(value)
    if isinstance(value, dict):
        fields = {plain(key): each for key, each in value.items()}
        if "text" not in fields:
            return [text_of(each) for each in value.values()], list(map(option_label, value))
        texts, labels = (fields.get(key) or [] for key in ("text", "label"))
        if isinstance(texts, list) and isinstance(labels, list):
            return list(map(text_of, texts)), [plain(text_of(each)) for each in labels]
        value = texts
    if isinstance(value, list):
        labels = [each.get("label") for each in value if isinstance(each, dict)]
        return [_one_option(each) for each in value], [plain(text_of(each)) for each in labels]
    return _split(text_of(value), answers, divided, notes), []


def _one_option(value: Any) -> str:
    if isinstance(value, dict):
        fields = {plain(key): each for key, each in value.items()}
        value = next((fields[key] for key in ("text", "value", "option", "choice") if key in fields), value)
    return text_of(value)


def _split(cell: str, answers: Sequence[str], divided: bool, notes: Notes) -> list[str]:
    separator = next((each for each in "|;\n" if each in cell), "|" if divided else ",")
    options = [each.strip() for each in cell.split(separator)]
    if separator == "," and len(options) > 1:
        if not set(answers) & set(options):
            raise BrokenRowError("commas may separate the options or belong to one", "Separate them with |.")
        notes.add("options are split at commas, since the answer is then one of them")
    return options


def _without_letters(options: list[str], notes: Notes) -> list[str]:
    """`A) Rome`, `B) Oslo`: no model would say the letter unasked, and the options get another order."""
    found = [match for each in options if (match := LETTERED.fullmatch(each))]
    if len(options) < 2 or "".join(each[1] for each in found).casefold() != ascii_lowercase[: len(options)]:
        return options
    notes.add("the letters before the options are removed")
    return [each[2] for each in found]
