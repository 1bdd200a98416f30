"""Prompts without answers, from a source's records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prunelab.data import chat
from prunelab.data.chat import Message
from prunelab.data.notes import NAMED_COLUMNS, BrokenRowError, Notes, UnusableRowError, listed
from prunelab.data.overlap import normalised
from prunelab.data.questions.columns import Layout, prompt_columns
from prunelab.data.questions.reading import note_layout, refuse_missing_columns
from prunelab.data.questions.rows import fields_of, passage_and_question
from prunelab.data.questions.sources import SourcePart
from prunelab.data.tables.records import MAX_TEXT_CHARS, Record, columns_of, parse_json, plain, refuse_if_many, text_of
from prunelab.errors import InputError

IMAGE_KEYS = ("image", "images")


@dataclass(frozen=True)
class Prompt:
    id: str
    messages: tuple[Message, ...]  # the last is the one to reply to
    source: str  # a short name of its file or data set

    @property
    def content(self) -> tuple[str, ...]:
        """Return what makes two prompts the same, whatever their case and spacing."""
        return tuple(normalised(each["content"]) for each in self.messages)

    @property
    def requests(self) -> list[str]:
        """Return the user's turns, by which the prompt is recognised in other text."""
        return [each["content"] for each in self.messages if each["role"] == "user"]


def holds_prompts(part: SourcePart, layout: Layout, suite: str) -> bool:
    if suite != "auto":
        return suite == "prompts"
    if layout.has("question") and layout.has("answer"):
        return layout.has("prompt")
    if _own_columns(part, layout):
        return True
    # An unknown column may be the answer under another name.
    unknown = [*layout.unused, *(column for column, role in layout.guessed.items() if role == "passage")]
    return layout.has("question") and not unknown and "answer" not in part.columns


def _own_columns(part: SourcePart, layout: Layout) -> list[str]:
    """The columns that hold prompts. A `text` beside a question is rather its passage."""
    found = prompt_columns(columns_of(part.records), part.columns)
    if not layout.has("question") or layout.has("prompt"):
        return found
    is_named = "question" in part.columns
    return [] if is_named else [each for each in found if plain(each) in (*chat.CHAT_KEYS, "prompt", "turns")]


def read_prompts(part: SourcePart, layout: Layout, suite: str, notes: Notes) -> list[Prompt]:
    refuse_if_many(notes.source, len(part.records))
    columns = columns_of(part.records)
    if own := _own_columns(part, layout):
        used = set(layout.named("id"))
        prompts = _prompts(part.records, layout, lambda record: _conversation(record, own, used, notes), notes)
        notes.unused([each for each in columns if each not in used])
        return prompts
    if columns and not layout.has("question"):
        raise InputError(
            f"{notes.source}, {part.records[0].row}: no prompt among {listed(columns, NAMED_COLUMNS)}. "
            "Name it with --columns prompt=NAME."
        )
    refuse_missing_columns(part, layout, ["question", *part.columns.keys() & {"passage"}], notes)
    if suite == "auto":
        notes.add("there is no answer column, so the questions are asked as prompts")
    note_layout(layout, notes)
    notes.unused([each for each in columns if layout.roles.get(each) not in ("id", "passage", "question")])

    def asked(record: Record) -> list[Message]:
        texts = passage_and_question(fields_of(record, layout))
        return [Message(role="user", content="\n\n".join(filter(None, texts)))]

    return _prompts(part.records, layout, asked, notes)


def _prompts(
    records: Sequence[Record], layout: Layout, messages_of: Callable[[Record], list[Message]], notes: Notes
) -> list[Prompt]:
    prompts = []
    for number, record in enumerate(records, 1):
        with notes.reading(record.row):
            messages = messages_of(record)
            end = max((place for place, each in enumerate(messages, 1) if each["role"] == "user"), default=0)
            if not end or not messages[end - 1]["content"]:
                raise UnusableRowError("the prompt is empty", "Give it a user's message, or remove the row.")
            if sum(len(each["content"]) for each in messages[:end]) > MAX_TEXT_CHARS:
                raise BrokenRowError(f"the prompt is over the limit of {MAX_TEXT_CHARS:,} characters", "Shorten it.")
            name = next((text_of(value) for column, value in record.pairs if layout.roles.get(column) == "id"), "")
            if end < len(messages):
                notes.add("what follows the user's last turn is dropped, since the models write the reply", record.row)
            prompts.append(Prompt(name or str(number), tuple(messages[:end]), notes.name))
    notes.refuse_if_too_few(len(prompts))
    return prompts


def _conversation(record: Record, own: Sequence[str], used: set[str], notes: Notes) -> list[Message]:
    """From the first of the columns `own` that this record fills. Those that it reads are added to `used`."""
    values = dict(record.checked())
    fields = {plain(column): value for column, value in values.items()}
    column = next((each for each in own if values.get(each)), None)
    if column is None:
        return []
    if any(fields.get(key) for key in IMAGE_KEYS):
        raise chat.not_text()
    name, value = plain(column), values[column]
    read: list[tuple[str, ...]] = [chat.SYSTEM_KEYS]
    if name == "turns" and isinstance(value, str):
        value = _listed(value)
    if name in chat.CHAT_KEYS or (isinstance(value, list) and value and isinstance(value[0], dict)):
        messages = chat.messages_of(value, lambda text: notes.add(text, record.row))
    elif isinstance(value, list):
        if len(value) > 1:  # MT-Bench's later turns follow replies that the file does not hold
            notes.add("only the first of the user's turns is asked", record.row)
        messages = [Message(role="user", content=text_of(next(iter(value), "")))]
    elif name == "instruction":
        messages, read = chat.alpaca_messages(text_of(value), fields), [*read, chat.INPUT_KEYS, chat.OUTPUT_KEYS]
    else:
        messages = [Message(role="user", content=text_of(value))]
    names = {next((key for key in keys if key in fields), None) for keys in read}
    used.update([column, *(each for each in values if plain(each) in names)])
    return chat.with_system(messages, fields)


def _listed(cell: str) -> Any:
    try:
        return parse_json(cell) if cell.startswith("[") else cell
    except ValueError:
        raise BrokenRowError("the turns look like a list but are not JSON", "Use double quotes.") from None
