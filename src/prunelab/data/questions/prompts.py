"""Read prompts without answers from a source's records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prunelab.data import chat
from prunelab.data.chat import Message
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError, shown
from prunelab.data.overlap import normalised
from prunelab.data.questions.reading import check_layout
from prunelab.data.questions.rows import Layout, fields_of, passage_and_question, prompt_columns
from prunelab.data.questions.sources import SourcePart
from prunelab.data.tables import records as tables
from prunelab.data.tables.records import MAX_TEXT_CHARS, Record, cells_in, columns_of, plain, text_of
from prunelab.data.tool_logs import TOOL_KEYS, conversation_of, places_to_ask, tools_of
from prunelab.errors import InputError
from prunelab.files import Json, digest

IMAGE_KEYS = ("image", "images")
REPLY_DROPPED = "what follows the user's last turn is dropped, since the models write the reply"


@dataclass(frozen=True)
class Prompt:
    id: str
    messages: tuple[Message, ...]  # the last is the one to reply to
    source: str  # a short name of its file or data set
    answers: tuple[str, ...] = ()  # A right reply holds one of these. Only the built-in prompts have any.
    tools: tuple[Json, ...] = ()  # that the model may call, in OpenAI's layout

    @property
    def content(self) -> tuple[str, ...]:
        """What makes two prompts the same, whatever their case and spacing."""
        texts = tuple(normalised(message["content"]) for message in self.messages)
        return (*texts, digest(self.tools, [turn.get("tool_calls") for turn in self.messages])) if self.tools else texts

    @property
    def requests(self) -> list[str]:
        """The user's turns, by which the prompt is recognised in other text."""
        return [message["content"] for message in self.messages if message["role"] == "user"]


def holds_prompts(part: SourcePart, layout: Layout, suite: str) -> bool:
    if suite != "auto":
        return suite in ("prompts", "tools")
    if layout.has("question") and layout.has("answer"):
        return layout.has("prompt")
    if _prompt_columns(part, layout):
        return True
    # An unknown column may be the answer under another name.
    unknown = [*layout.unused, *(column for column, role in layout.guessed.items() if role == "passage")]
    return layout.has("question") and not unknown and "answer" not in part.chosen


def _prompt_columns(part: SourcePart, layout: Layout) -> list[str]:
    """Return the columns that hold prompts. A `text` beside a question is rather its passage."""
    columns = prompt_columns(columns_of(part.records), part.chosen)
    if not layout.has("question") or layout.has("prompt"):
        return columns
    if "question" in part.chosen:
        return []
    return [column for column in columns if plain(column) in (*chat.CHAT_KEYS, "prompt", "turns")]


def read_prompts(part: SourcePart, layout: Layout, suite: str, notes: Notes) -> list[Prompt]:
    """Return each record's prompt of text alone. One that lists tools also gives a prompt for each of its calls."""
    tables.refuse_if_many(notes.source, len(part.records))
    columns = columns_of(part.records)
    candidates = _prompt_columns(part, layout)
    if not candidates:  # The questions are asked, each after its passage.
        if columns and not layout.has("question"):
            remedy = "Name it with --columns prompt=NAME."
            raise InputError(f"{notes.source}, {part.records[0].location}: no prompt among {shown(columns)}. {remedy}")
        if suite == "auto":
            notes.add("there is no answer column, so the questions are asked as prompts")
        check_layout(part, layout, ["question", *part.chosen.keys() & {"passage"}], notes)
        notes.unused(column for column in columns if layout.roles.get(column) not in ("id", "passage", "question"))
    prompts = []
    id_columns = layout.named("id")
    used = set(id_columns)
    for number, record in enumerate(part.records, 1):
        with notes.reading(record.location):
            if candidates:
                messages = _conversation(record, candidates, used, notes)
            else:
                texts = passage_and_question(fields_of(record, layout))
                messages = [Message(role="user", content="\n\n".join(filter(None, texts)))]
            end = max((count for count, turn in enumerate(messages, 1) if turn["role"] == "user"), default=0)
            if not end or not messages[end - 1]["content"]:
                raise UnusableRowError("the prompt is empty", "Give it a user's message, or remove the row.")
            if sum(len(turn["content"]) for turn in messages[:end]) > MAX_TEXT_CHARS:
                raise BrokenRowError(f"the prompt is over the limit of {MAX_TEXT_CHARS:,} characters", "Shorten it.")
            name = text_of(next(cells_in([record], id_columns), ""))
            if end < len(messages):
                notes.add(REPLY_DROPPED, record.location)
            prompts.append(prompt := Prompt(name or str(number), tuple(messages[:end]), notes.name))
            if candidates and suite != "prompts":
                try:
                    prompts += _with_tools(prompt, record, candidates, used)
                except UnusableRowError as error:
                    notes.add(f"its tool calls are not tested, since {error.cause}", record.location)
    notes.refuse_if_too_few(sum(not prompt.tools for prompt in prompts))
    if candidates:
        notes.unused(columns, used)
    return prompts


def _with_tools(prompt: Prompt, record: Record, candidates: Sequence[str], used: set[str]) -> list[Prompt]:
    """Return the conversation up to each place where the log calls a tool, if the record lists its tools."""
    values = dict(record.checked())
    tool_columns = [column for column in values if plain(column) in TOOL_KEYS and values[column]]
    used.update(column for column in values if plain(column) in TOOL_KEYS)
    if not tool_columns or not (tools := tuple(tools_of(values[tool_columns[0]]))):
        return []
    column, messages = next(filter(values.get, candidates)), list(prompt.messages)
    if _holds_messages(column, values[column]):
        messages = chat.with_system(conversation_of(values[column]), tables.plain_keys(values))
    places = places_to_ask(messages)
    return [
        Prompt(f"{prompt.id}.{number}" if places[1:] else prompt.id, tuple(messages[:end]), prompt.source, tools=tools)
        for number, end in enumerate(places, 1)
    ]


def _holds_messages(column: str, value: Any) -> bool:
    return plain(column) in chat.CHAT_KEYS or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def _conversation(record: Record, candidates: Sequence[str], used: set[str], notes: Notes) -> list[Message]:
    """Return the messages in the first candidate column that the record fills. Add the columns read to `used`."""
    values = dict(record.checked())
    fields = tables.plain_keys(values)
    column = next(filter(values.get, candidates), None)
    if column is None:
        return []
    if any(fields.get(key) for key in IMAGE_KEYS):
        raise chat.not_text_error()
    name, value = plain(column), values[column]
    read: list[tuple[str, ...]] = [chat.SYSTEM_KEYS]
    if name == "turns" and isinstance(value, str) and value.startswith("["):
        value = tables.parse_cell(value, "the turns look like a list but are not JSON")
    if _holds_messages(column, value):
        messages = chat.messages_of(value, lambda text: notes.add(text, record.location))
    elif isinstance(value, list):
        if len(value) > 1:  # MT-Bench's later turns follow replies that the file does not hold
            notes.add("only the first of the user's turns is asked", record.location)
        messages = [Message(role="user", content=text_of(next(iter(value), "")))]
    elif name == "instruction":
        messages = chat.alpaca_messages(text_of(value), fields)
        read += [chat.INPUT_KEYS, chat.OUTPUT_KEYS]
    else:
        messages = [Message(role="user", content=text_of(value))]
    names = {next((key for key in keys if key in fields), None) for keys in read}
    used.update([column, *(other for other in values if plain(other) in names)])
    return chat.with_system(messages, fields)
