"""The text in a user's file or folder, or in one record of a data set."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from prunelab.data import chat
from prunelab.data.folders import files_under, note_other_endings, note_skipped
from prunelab.data.notes import BrokenRowError, Notes, UnusableRowError
from prunelab.data.records import (
    JSON_ENDINGS,
    ending_of,
    json_values,
    parquet_records,
    plain,
    read_unpacked,
    refuse_if_large,
    text_of,
    whole_characters,
)
from prunelab.data.splits import TEST_NAMES, TRAIN_NAMES, among
from prunelab.errors import InputError

MAX_TEXT_MIB = 1024
ENDINGS = (".txt", ".text", ".md", ".rst", ".tex", ".raw", ".parquet", *JSON_ENDINGS)
TEXT_KEYS = ("text", "content", "document")
KEPT_KEYS = (*TEXT_KEYS, *chat.CHAT_KEYS, "instruction", *chat.SYSTEM_KEYS, *chat.INPUT_KEYS, *chat.OUTPUT_KEYS)


def text_files(path: Path, held_out: bool, notes: Notes) -> list[Path]:
    """Of a folder that has both a training and a test split, those of the one that is wanted."""
    if not path.is_dir():
        return [path]
    everything = files_under(path, notes)
    note_other_endings([each for each in everything if ending_of(each) not in ENDINGS], path, notes)
    files = {str(each.relative_to(path)): each for each in everything if ending_of(each) in ENDINGS}
    if not files:
        raise InputError(" ".join([f"{path} holds no text files ({', '.join(ENDINGS)}).", *notes.sentences()]))
    train, test = among(files, TRAIN_NAMES), among(files, TEST_NAMES)
    is_split = train and test and 2 * len(train + test) >= len(files)  # and not just two chapters among many
    wanted = set((test if held_out else train) if is_split else files)
    others = [file for name, file in files.items() if name not in wanted]
    note_skipped(others, f"they are not of the {'test' if held_out else 'training'} split", path, notes)
    chosen = [file for name, file in files.items() if name in wanted]
    refuse_if_large(path, sum(each.stat().st_size for each in chosen), MAX_TEXT_MIB)
    return chosen


def file_text(path: Path, tokenizer: Any, encoding: str) -> str:
    """A file's records are joined by blank lines."""
    values: list[tuple[str, Any]]
    if (ending := ending_of(path)) == ".parquet":
        values = [(each.row, dict(each.pairs)) for each in parquet_records(path)]
    elif ending in JSON_ENDINGS:
        values = json_values(read_unpacked(path, MAX_TEXT_MIB, encoding), path)
    else:
        return read_unpacked(path, MAX_TEXT_MIB, encoding)
    return "\n\n".join(document(record, tokenizer, f"{path}, {row}") for row, record in values)


def document(record: Any, tokenizer: Any, place: str) -> str:
    try:
        if isinstance(content := _content(record), str):
            return whole_characters(content)
        if not tokenizer.chat_template:
            raise InputError(f"{place} holds chat messages, but the model has no chat template. Give plain text.")
        return whole_characters(tokenizer.apply_chat_template(content, tokenize=False))
    except UnusableRowError as error:
        raise InputError(f"{place}: {error}") from None


def _content(record: Any) -> str | list[Any]:
    """A record's text, or its messages."""
    if isinstance(record, UnusableRowError):
        raise record
    if isinstance(record, str):
        return record
    fields = {plain(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    if (messages := record if isinstance(record, list) else fields.get("messages")) is not None:
        return _messages(messages)
    if isinstance(text := next((fields[key] for key in TEXT_KEYS if key in fields), None), str):
        return text
    if messages := next((fields[key] for key in chat.CHAT_KEYS if fields.get(key)), None):
        return chat.with_system(chat.messages_of(messages), fields)
    if "instruction" in fields:
        return chat.with_system(chat.alpaca_messages(text_of(fields["instruction"]), fields), fields)
    raise BrokenRowError("it holds no text", 'Give {"text": ...}, {"messages": [...]}, ShareGPT or Alpaca.')


def _messages(value: Any) -> list[Any]:
    """Those with a role and a content go to the template as they are, since it may know tools and other roles."""
    if not isinstance(value, list) or not all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in value):
        return chat.messages_of(value)
    if any(isinstance(each["content"], list) for each in value):
        with suppress(UnusableRowError):  # most templates would write a list of parts as Python does
            return chat.messages_of(value)
    return value
