"""Find each column's role, and read a record's question, answers and options as they are written."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.tables import records as tables
from prunelab.data.tables.records import MAX_TEXT_CHARS, Record, columns_named, parse_cell, plain, plain_keys, text_of

USUAL_NAMES = {
    "id": ("id", "qid", "questionid"),
    "passage": ("passage", "context", "paragraph"),
    "question": ("question", "questions", "query", "questiontext"),
    "answer": ("answer", "answers", "gold", "goldanswer", "correctanswer", "answertext", "answerkey"),
    "options": ("options", "choices", "candidates", "distractors"),
    "language": ("language", "lang"),
    "impossible": ("isimpossible",),
}
# Names that can also mean something else. The first that is there takes a role that no usual name has.
OTHER_NAMES = {
    "question": ("questionstem", "stem", "goal", "ctx", "problem"),
    "answer": ("bestanswer", "rightanswer", "finalanswer", "correctanswers", "solution"),
    "options": ("endings", "answerchoices", "answeroptions", "incorrectanswers", "wronganswers", "distractor"),
    "passage": ("text", "ctx", "story", "article"),
}
KEY_NAMES = ("answerkey", "answerindex", "answeridx", "correctindex", "correctoption", "correct", "label", "key")
PROMPT_NAMES = ("messages", "conversations", "conversation", "prompt", "prompts", "instruction", "turns", "text")
WRONG = r"distractor|(?:wrong|incorrect)(?:answer|option)?"
ONE_OPTION = re.compile(rf"(|option|opt|op|choice|answer|ans|alternative|ending|sol|solution|{WRONG})([a-z]|\d\d?)")
JSON_CELL = re.compile(r"""\[\s*(["{'].*)?\]|\{\s*["']text.*\}""", re.DOTALL)
# An answer object's texts are under the first of these groups that it has.
ANSWER_FIELDS = (("text",), ("value", "aliases"), ("answer", "answers", "spans"))
WITHHELD = "<unk>"  # TriviaQA's test answers on the hub
LETTERED = re.compile(r"\(?([A-Za-z])(?:\)\s*|[.:]\s+)(\S.*)", re.DOTALL)
AnswerOptions = tuple[list[str], list[str]]  # texts, and their own labels if they have any


@dataclass(frozen=True)
class Layout:
    """The role of each column in a table of questions."""

    roles: dict[str, str]  # by column; "option" is one option a column
    guessed: dict[str, str]  # the roles that were given by one of the OTHER_NAMES
    unused: list[str]

    def has(self, role: str) -> bool:
        return role in self.roles.values()

    def named(self, role: str) -> list[str]:
        return [column for column in self.roles if self.roles[column] == role]

    @property
    def has_options(self) -> bool:
        return self.has("options") or self.has("option")

    @property
    def has_only_wrong_options(self) -> bool:
        columns = self.named("options") or self.named("option")
        return self.has_options and all(re.match(WRONG, plain(column)) for column in columns)

    @property
    def has_key_column(self) -> bool:
        return bool(columns_named(self.named("answer"), KEY_NAMES))

    @property
    def counts_from_zero(self) -> bool:
        """Whether this is MMLU, HellaSwag or PIQA."""
        names = set(map(plain, [*self.roles, *self.unused]))
        layouts = ({"subject", "choices", "answer"}, {"ctx", "endings", "label"}, {"goal", "sol1", "sol2", "label"})
        return any(map(names.issuperset, layouts))


def usual_role(column: str, chosen: Mapping[str, str]) -> str | None:
    name = plain(column)
    given = [role for role, wanted in chosen.items() if plain(wanted) == name]
    usual = [role for role, names in USUAL_NAMES.items() if name in names and role not in chosen]
    return next(iter(given + usual), None)


def layout_of(columns: Sequence[str], chosen: Mapping[str, str]) -> Layout:
    """Give each column its role: by what --columns has `chosen`, by a usual name, or else by a guess."""
    roles = {column: role for column in columns if (role := usual_role(column, chosen))}
    free = [column for column in columns if column not in roles]
    if "options" not in chosen:
        roles |= dict.fromkeys(_option_columns(free), "option")
    elif "options" not in roles.values():
        names = chosen["options"].split("+")
        if len(named := columns_named(free, map(plain, names))) >= len(names):
            roles |= dict.fromkeys(named, "option")
    guessed: dict[str, str] = {}

    def guess(role: str, names: Sequence[str]) -> None:
        named = [column for column in columns_named(columns, names) if column not in roles]
        if named and role not in chosen and role not in roles.values():
            roles[named[0]] = guessed[named[0]] = role

    guess("question", OTHER_NAMES["question"])
    if "answer" in roles.values():
        guess("question", ("prompt", "instruction", "input"))
    if "option" not in roles.values():
        guess("options", OTHER_NAMES["options"])
    if {"options", "option"} & set(roles.values()):
        guess("answer", KEY_NAMES)
    elif "passage" in roles.values():
        guess("answer", ["label"])  # SuperGLUE's BoolQ
    guess("answer", OTHER_NAMES["answer"])
    guess("passage", OTHER_NAMES["passage"])
    return Layout(roles, guessed, [column for column in columns if column not in roles])


def option_label(column: str) -> str:
    """Return the `b` of `Option B`, or the `2` of `choice2`."""
    match = ONE_OPTION.fullmatch(plain(column))
    return match[2] if match else plain(column)


def _option_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that count up from A, 0 or 1 under one stem. A lone `x` or `answer2` is something else."""
    by_stem: dict[str, dict[str, str]] = {}
    for column in columns:
        if match := ONE_OPTION.fullmatch(plain(column)):
            by_stem.setdefault(match[1], {})[column] = match[2]
    options = set()
    for stem, labels in by_stem.items():
        if re.fullmatch(f"option|choice|{WRONG}", stem):
            options |= {column for column, label in labels.items() if label <= "h"}  # not the s of a plural
        first = 0 if "0" in labels.values() else 1
        for series in (list(ascii_lowercase), [str(number) for number in range(first, 100)]):
            run = list(takewhile(set(labels.values()).__contains__, series))
            options |= {column for column, label in labels.items() if len(run) >= 2 and label in run}
    return [column for column in columns if column in options]


def prompt_columns(columns: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    """Return the columns that could hold a prompt, the likeliest first."""
    return columns_named(columns, [plain(chosen["prompt"])] if "prompt" in chosen else PROMPT_NAMES)


@dataclass(frozen=True, slots=True)
class Row:
    location: str
    id: str
    passage: str
    question: str
    language: str
    answers: tuple[str, ...]
    answer_value: Any  # This is the file's own value, since a number or a boolean says more than its text
    options: tuple[str, ...]  # An empty one keeps its position, since keys count it.
    labels: tuple[str, ...] = ()
    quoted_options: bool = False  # a list of texts, in a format that has numbers too

    @property
    def is_open(self) -> bool:
        """Whether it has an answer and no options."""
        return bool(self.answers) and not any(self.options)


def without_nesting(record: Record) -> Record:
    """Lift out the stem and the choices that ARC and CommonsenseQA keep inside `question`."""
    pairs: list[tuple[str, Any]] = []
    for column, value in record.pairs:
        if isinstance(value, dict) and plain(column) == "question" and "stem" in map(plain, value):
            pairs += [(column if plain(key) == "stem" else key, field) for key, field in value.items()]
        else:
            pairs.append((column, value))
    return Record(record.location, pairs, record.fault)


def fields_of(record: Record, layout: Layout) -> dict[str, Any]:
    """Return the record's value for each role, but for options that have a column each."""
    fields: dict[str, Any] = {}
    for column, value in record.checked():
        role = layout.roles.get(column)
        if role in fields and fields[role] != value and role != "id":
            raise BrokenRowError(f"two columns could be the {role}", f"Choose one with --columns {role}={column}.")
        if role and role != "option":
            fields.setdefault(role, value)
    return fields


def passage_and_question(fields: dict[str, Any]) -> tuple[str, str]:
    passage = text_of(fields.get("passage"))
    question = text_of(fields.get("question"))
    if not question:
        raise UnusableRowError("the question is empty", "Fill it in, or remove the row.")
    if len(passage) + len(question) > MAX_TEXT_CHARS:
        raise BrokenRowError(f"the passage is over the limit of {MAX_TEXT_CHARS:,} characters", "Split it.")
    return passage, question


def read_rows(records: Sequence[Record], layout: Layout, notes: Notes) -> list[Row]:
    cells = tables.cells_in(records, layout.named("options"))
    has_separators = any(isinstance(cell, str) and re.search("[|;\n]", cell) for cell in cells)
    rows = []
    for number, record in enumerate(records, 1):
        with notes.reading(record.location):
            fields = fields_of(record, layout)
            passage, question = passage_and_question(fields)
            value, listed = fields.get("answer"), fields.get("options")
            is_impossible = str(fields.get("impossible")).casefold() == "true"
            answers = () if is_impossible else tuple(dict.fromkeys(_texts(value, notes)))
            options, labels = _listed_options(listed, answers, has_separators, notes)
            if not any(options):  # Each option may have a column of its own.
                single = [pair for pair in record.pairs if layout.roles.get(pair[0]) == "option"]
                options = [text_of(cell) for _, cell in single]
                labels = [option_label(name) for name, _ in single]
            is_quoted = isinstance(listed, list) and all(type(option) is str for option in listed)
            choices = tuple(_without_letters(options, notes)), tuple(labels), is_quoted
            name = text_of(fields.get("id")) or str(number)
            language = text_of(fields.get("language"))
            rows.append(Row(record.location, name, passage, question, language, answers, value, *choices))
    return rows


def _parsed(value: Any) -> Any:
    """Return the JSON in a table's cell, or else the value as it is."""
    is_json = isinstance(value, str) and JSON_CELL.fullmatch(value.strip())
    return parse_cell(value, "a cell looks like a list but is not JSON") if is_json else value


def _texts(value: Any, notes: Notes) -> list[str]:
    """Return the answers in a text, a list of them, either of SQuAD's forms, or TriviaQA's value and aliases."""
    texts, waiting = [], [value]
    while waiting:
        answer = _parsed(waiting.pop())
        if isinstance(answer, dict):
            answer = _answer_fields(answer, notes)
        if isinstance(answer, list):
            waiting += reversed(answer)
        elif text := text_of(answer):
            texts.append(text)
    return texts


def _answer_fields(value: dict[str, Any], notes: Notes) -> list[Any]:
    fields = plain_keys(value)
    for names in ANSWER_FIELDS:
        if answers := [fields[name] for name in names if name in fields]:
            return [answer for answer in answers if answer != WITHHELD]
    if len(value) > 1:
        notes.add("an answer is an object with no text or value, so each of its fields is taken as a right answer")
    return list(value.values())


def _listed_options(value: Any, answers: Sequence[str], has_separators: bool, notes: Notes) -> AnswerOptions:
    """Return the options in one cell. `has_separators` says whether the column has any but the comma."""
    if isinstance(value, str) and re.fullmatch(r'\[[-\d.,\s]+\]|\{\s*".*\}', value.strip(), re.DOTALL):
        value = parse_cell(value, "the options look like JSON but are not", "Separate them with |.")
    value = _parsed(value)
    if isinstance(value, dict):
        fields = plain_keys(value)
        if "text" not in fields:
            return list(map(text_of, value.values())), list(map(option_label, value))
        texts, labels = (fields.get(key) or [] for key in ("text", "label"))
        if isinstance(texts, list) and isinstance(labels, list):
            return list(map(text_of, texts)), [plain(text_of(label)) for label in labels]
        value = texts
    if isinstance(value, list):
        labels = [option.get("label") for option in value if isinstance(option, dict)]
        return list(map(_one_option, value)), [plain(text_of(label)) for label in labels]
    return _split(text_of(value), answers, has_separators, notes), []


def _one_option(value: Any) -> str:
    fields = plain_keys(value) if isinstance(value, dict) else {}
    return text_of(tables.first_field(fields, ("text", "value", "option", "choice"), value))


def _split(cell: str, answers: Sequence[str], has_separators: bool, notes: Notes) -> list[str]:
    separator = next((mark for mark in "|;\n" if mark in cell), "|" if has_separators else ",")
    options = [option.strip() for option in cell.split(separator)]
    if separator == "," and len(options) > 1:
        if not set(answers) & set(options):
            raise BrokenRowError("commas may separate the options or belong to one", "Separate them with |.")
        notes.add("options are split at commas, since the answer is then one of them")
    return options


def _without_letters(options: list[str], notes: Notes) -> list[str]:
    """Strip the letters of `A) Rome`, `B) Oslo`. No model would say one unasked, and the options get another order."""
    matches = list(filter(None, map(LETTERED.fullmatch, options)))
    if len(options) < 2 or "".join(match[1] for match in matches).casefold() != ascii_lowercase[: len(options)]:
        return options
    notes.add("the letters before the options are removed")
    return [match[2] for match in matches]
