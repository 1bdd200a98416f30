"""Read conversations in OpenAI's, ShareGPT's and Alpaca's layouts."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

from prunelab.data.notes import BrokenRowError, UnusableRowError
from prunelab.data.tables.records import first_field, parse_cell, plain, plain_keys, text_of

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
}
TOOL_ROLES = ("tool", "function", "functioncall", "observation", "ipython")
CHAT_KEYS = ("messages", "conversations", "conversation")
SYSTEM_KEYS = ("system", "systemprompt")
INPUT_KEYS = ("input", "context")
OUTPUT_KEYS = ("output", "response", "completion")
TEXT_PARTS = ("text", "input_text", "output_text")
TOOL_PARTS = ("tool_use", "tool_result")
TOOLS_LEFT_OUT = "tool calls and their results are left out of the conversation as a prompt, and its text is kept"


class Message(TypedDict):
    role: str
    content: str
    # These two are in OpenAI's layout, and only in the conversations that test tool calls.
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]


def turns_of(value: Any) -> list[dict[str, Any]]:
    """Return the turns of a conversation, with plain keys. A cell holds them as JSON."""
    if isinstance(value, str):
        value = parse_cell(value or "[]", "the messages are not JSON", "Give a list, with double quotes.")
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):  # the hub's layout
        value = [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=False)]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise _no_message_error()
    return list(map(plain_keys, value))


def messages_of(value: Any, note: Callable[[str], None]) -> list[Message]:
    """Return the turns of text, from `role` and `content` or ShareGPT's `from` and `value`. Tool calls are left out."""
    messages, follows_tool = list[Message](), False
    for turn in turns_of(value):
        message, has_tool = text_message(turn)
        if has_tool:
            note(TOOLS_LEFT_OUT)
        if message and follows_tool and messages and messages[-1]["role"] == message["role"]:
            messages[-1]["content"] += "\n\n" + message["content"]  # many templates need the roles to alternate
        elif message:
            messages.append(message)
        follows_tool = has_tool
    return messages


def has_template_layout(value: Any) -> bool:
    """Return whether these are messages in OpenAI's layout, which a chat template takes with its tool calls."""
    return isinstance(value, list) and all(
        isinstance(turn, dict)
        and "role" in turn
        and ("content" in turn or turn.get("tool_calls"))
        and not any(map(_is_tool_part, _parts(turn.get("content"))))
        for turn in value
    )


def for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a logged message with its content as one text. A template would print a null or a list as Python does."""
    content = message.get("content")
    fields = {key: value for key, value in message.items() if value is not None}
    return fields | {"content": content if isinstance(content, str) else _joined(_parts(content))}


def with_parsed_arguments(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return the message with each tool call's arguments as an object, which a log holds as a JSON string."""

    def parsed(call: Any) -> Any:
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(parsed, calls))} if isinstance(calls, list) else dict(message)


def _no_message_error() -> BrokenRowError:
    return BrokenRowError('each message needs a "role" and a "content"', 'ShareGPT\'s "from" and "value" do too.')


def text_message(fields: Mapping[str, Any]) -> tuple[Message | None, bool]:
    """Return the message's text if it has any besides a tool's, and whether it holds a tool call or result."""
    role = plain(text_of(fields.get("role") or fields.get("from")))
    if role in TOOL_ROLES:
        return None, True
    parts = _parts(fields.get("content") or fields.get("value"))
    has_tool = bool(fields.get("toolcalls") or fields.get("functioncall")) or any(map(_is_tool_part, parts))
    if not role or not (has_tool or fields.keys() & {"content", "value"}):
        raise _no_message_error()
    if role not in ROLES:
        raise UnusableRowError("a message has an unknown role", "Use system, user and assistant.")
    if fields.get("images"):
        raise not_text_error()
    text = _joined([part for part in parts if not _is_tool_part(part)])
    return (Message(role=ROLES[role], content=text) if text or not has_tool else None), has_tool


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _is_tool_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TOOL_PARTS


def _joined(parts: list[Any]) -> str:
    texts = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") not in TEXT_PARTS:
            raise not_text_error()
        value = part.get("text") if isinstance(part, dict) else part
        text = text_of(value)
        texts.append(str(value) if text and isinstance(value, str) else text)  # Indented code keeps its spaces.
    return "\n".join(texts)


def not_text_error() -> UnusableRowError:
    return UnusableRowError("it holds an image or another part that is not text", "Give conversations of text alone.")


def alpaca_messages(instruction: str, fields: Mapping[str, Any]) -> list[Message]:
    """Return an Alpaca record as a request, and a reply if it has an output. The `fields` have plain names."""
    request = "\n\n".join(filter(None, [instruction, text_of(first_field(fields, INPUT_KEYS))]))
    messages = [Message(role="user", content=request)]
    if output := text_of(first_field(fields, OUTPUT_KEYS)):
        messages.append(Message(role="assistant", content=output))
    return messages


def with_system(messages: list[Message], fields: Mapping[str, Any]) -> list[Message]:
    """Put the text of a `system` column first, unless the messages have a system prompt already."""
    system = text_of(first_field(fields, SYSTEM_KEYS))
    if not system or any(message["role"] == "system" for message in messages):
        return messages
    return [Message(role="system", content=system), *messages]
