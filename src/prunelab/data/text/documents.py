"""Read the text in a user's file or folder, or in one record of a data set."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from prunelab.data import chat
from prunelab.data.folders import files_under, note_skipped, readable_files
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.overlap import HeldOutTexts
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, splits_named, usual_name
from prunelab.data.tables.reader import JSON_ENDINGS, TABLE_ENDINGS, WORKBOOK_ENDINGS, file_records
from prunelab.data.tables.records import Record, ending_of, first_field, plain_keys, text_of, whole_characters
from prunelab.data.tables.separated import header_naming
from prunelab.errors import InputError, shortened
from prunelab.files import read_text, refuse_if_large

MAX_TEXT_MIB = 1024
RECORDS = (".parquet", *JSON_ENDINGS)
ENDINGS = (".txt", ".text", ".md", ".rst", ".tex", ".raw", *RECORDS)
DESCRIPTIONS = ("readme.md", "readme.txt", "license.txt", "dataset_info.json", "dataset_infos.json")
TEXT_KEYS = ("text", "content", "document")
ALSO_TESTED = "left out of calibration as part of the test"
CONTENT_KEYS = (*TEXT_KEYS, *chat.CHAT_KEYS, "instruction")
USED_KEYS = (*CONTENT_KEYS, *chat.SYSTEM_KEYS, *chat.INPUT_KEYS, *chat.OUTPUT_KEYS)


def text_files(path: Path, held_out: bool, notes: Notes) -> list[Path]:
    """Return the files to read. Of a folder that has a training and a test split, only the wanted one is read."""
    if not path.is_dir():
        return [path]
    readable = readable_files(files_under(path, notes), lambda file: ending_of(file) in ENDINGS, path, notes)
    if any(ending_of(file) in RECORDS for file in readable):
        cards = [file for file in readable if file.name.casefold() in DESCRIPTIONS]
        note_skipped(cards, "they describe the data set", path, notes)
        readable = [file for file in readable if file not in cards]
    files = {str(file.relative_to(path)): file for file in readable}
    if not files:
        raise notes.refusal(f"{path} holds no text files ({', '.join(ENDINGS)}).")
    train, test = splits_named(files, TRAIN_NAMES), splits_named(files, TEST_NAMES)
    if train and test and 2 * len(train + test) >= len(files):  # and not just two chapters among many
        split = usual_name((test if held_out else train)[0])
        others = [file for name, file in files.items() if usual_name(name) != split]
        note_skipped(others, f"they are not of the {split} split", path, notes)
        readable = [file for name, file in files.items() if usual_name(name) == split]
    refuse_if_large(path, sum(file.stat().st_size for file in readable), MAX_TEXT_MIB)
    return readable


def file_text(path: Path, tokenizer: Any, encoding: str, notes: Notes, tested: HeldOutTexts | None = None) -> str:
    """Return a file's text. Its records are joined by blank lines, without those that hold a `tested` text."""
    ending, records = ending_of(path), None
    if ending in WORKBOOK_ENDINGS:
        raise InputError(f"{path} is a workbook, and not text. Save its text as a .txt file or as JSON Lines.")
    if ending in RECORDS:
        records = file_records(path, encoding, [], notes, MAX_TEXT_MIB, _json_records)
    elif ending in TABLE_ENDINGS:
        records = file_records(path, encoding, [header_naming(set(CONTENT_KEYS))], notes)
    if records is None:
        if ending in TABLE_ENDINGS:
            notes.add("no column is called text, so it is read whole, with its header and its separators")
        return read_text(path, MAX_TEXT_MIB, encoding)
    inner = Notes(str(path))
    texts = [document(record, tokenizer, inner, tested) for record in records]
    inner.refuse_if_too_few(len(texts) - inner.unusable_rows)
    notes.include(inner)
    return "\n\n".join(text for text in texts if text is not None)


def _json_records(location: str, value: Any) -> list[Record]:
    if isinstance(value, BrokenRowError):
        return [Record(location, [], value)]
    fields = value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}
    return [Record(location, list(fields.items()))]


def document(record: Record, tokenizer: Any, notes: Notes, tested: HeldOutTexts | None) -> str | None:
    """Return a record's text, or None if it is set aside: for a fault, or since it holds a `tested` text."""
    row = record.location
    with notes.reading(row):
        content = _content(plain_keys(dict(record.checked())), lambda text: notes.add(text, row))
        text = content if isinstance(content, str) else _rendered(content, tokenizer, f"{notes.source}, {row}")
        turns = [content] if isinstance(content, str) else [message["content"] for message in content]
        if not tested or not any(map(tested.found_in, turns)):
            return whole_characters(text)
        notes.add(ALSO_TESTED, row)
    return None


def _rendered(messages: list[Any], tokenizer: Any, location: str) -> str:
    if not tokenizer.chat_template:
        raise InputError(f"{location} holds chat messages, but the model has no chat template. Give plain text.")
    if not messages:
        raise UnusableRowError("the conversation is empty", "Give it messages, or remove it.")
    # Templates take a tool call's arguments as an object, except for a few that join the logged string to their text.
    if (parsed := list(map(chat.with_parsed_arguments, messages))) != messages:
        with suppress(TemplateError, TypeError):
            return tokenizer.apply_chat_template(parsed, tokenize=False)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except (TemplateError, TypeError) as error:  # many refuse a system message, or turns that do not alternate
        cause = f"the model's chat template refuses it ({shortened(str(error)).rstrip('.')})"
        raise BrokenRowError(cause, "Mend its messages, or give plain text.") from None


def _content(fields: dict[str, Any], note: Callable[[str], None]) -> str | list[Any]:
    """Return a record's text, or its messages. The `fields` have plain names."""
    if (messages := fields.get("messages")) is not None:
        is_native = chat.has_template_layout(messages)  # the template may know tools and other roles
        return list(map(chat.for_template, messages)) if is_native else chat.messages_of(messages, note)
    if isinstance(text := first_field(fields, TEXT_KEYS), str):
        return text
    if messages := next((fields[key] for key in chat.CHAT_KEYS if fields.get(key)), None):
        return chat.with_system(chat.messages_of(messages, note), fields)
    if "instruction" in fields:
        return chat.with_system(chat.alpaca_messages(text_of(fields["instruction"]), fields), fields)
    raise BrokenRowError("it holds no text", 'Give {"text": ...}, {"messages": [...]}, ShareGPT or Alpaca.')
