"""Read a chat log with tools, in OpenAI's, Anthropic's or ShareGPT's layout, into OpenAI's."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from prunelab.data.chat import TOOL_ROLES, Message, text_message, turns_of
from prunelab.data.notes import BrokenRowError
from prunelab.data.tables.records import first_field, parse_cell, plain, text_of
from prunelab.files import Json

TOOL_KEYS = ("tools", "functions")
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")


def _parsed(value: Any, what: str) -> Any:
    return parse_cell(value, f"{what} are not JSON") if isinstance(value, str) and value.strip() else value


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object all the keys that any other has, with null in those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _functions(value: Any, what: str) -> list[Json]:
    """Return each tool's or call's own fields, which OpenAI's layout holds under `function`."""
    value = _without_nulls(_parsed(value, what)) or []
    entries = [_parsed(entry, what) for entry in (value if isinstance(value, list) else [value])]
    functions = [entry.get("function", entry) if isinstance(entry, dict) else None for entry in entries]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) and each["name"] for each in functions):
        raise BrokenRowError(f"one of {what} has no name", "Give each as an object with a name.")
    return functions  # type: ignore[return-value]


def tools_of(value: Any) -> list[Json]:
    tools = []
    for function in _functions(value, "the tools"):
        schema = _parsed(first_field(function, SCHEMA_KEYS), "a tool's parameters") or {
            "type": "object",
            "properties": {},
        }
        if not isinstance(schema, dict):
            raise BrokenRowError("a tool's parameters are no object", "Give them as a JSON Schema.")
        own = {"name": function["name"], "description": function.get("description", ""), "parameters": schema}
        tools.append({"type": "function", "function": own})
    return tools


def conversation_of(value: Any) -> list[Message]:
    """Return the messages with their calls and results. The calls get new ids, of the form that all templates take."""
    messages: list[Message] = []
    ids: dict[Any, str] = {}  # by the log's own id
    unanswered: list[str] = []
    for turn in turns_of(value):
        message, _ = text_message(turn)
        for logged_id, result in _results(turn):
            if not unanswered:
                raise BrokenRowError("a tool's result follows no call", "Add the call, or remove the result.")
            unanswered.remove(own := ids[logged_id] if ids.get(logged_id) in unanswered else unanswered[0])
            messages.append(Message(role="tool", content=result, tool_call_id=own))
        if calls := list(_calls(turn)):
            message = message or Message(role="assistant", content="")
            message["tool_calls"] = []
            unanswered = [f"call{len(messages):03}{number:02}" for number in range(len(calls))]
            for (logged_id, function), own in zip(calls, unanswered, strict=True):
                arguments = _parsed(first_field(function, ("arguments", "input", "parameters")), "a call's arguments")
                call = {"name": function["name"], "arguments": arguments or {}}
                message["tool_calls"].append({"id": own, "type": "function", "function": call})
                ids[logged_id or own] = own
        if message:
            messages.append(message)
    return messages


def _role(turn: Mapping[str, Any]) -> str:
    return plain(text_of(turn.get("role") or turn.get("from")))


def _parts(turn: Mapping[str, Any], kind: str) -> list[Json]:
    content = turn.get("content")
    return (
        [part for part in content if isinstance(part, dict) and part.get("type") == kind]
        if isinstance(content, list)
        else []
    )


def _calls(turn: Mapping[str, Any]) -> Iterator[tuple[str | None, Json]]:
    """Yield each call with the id that the log gives it."""
    logged = turn.get("toolcalls") or turn.get("functioncall") or _parts(turn, "tool_use")
    if _role(turn) == "functioncall":
        logged = first_field(turn, ("content", "value"))
    logged = _parsed(logged, "the tool calls") or []
    for entry in logged if isinstance(logged, list) else [logged]:
        for function in _functions([entry], "the tool calls"):
            yield _id(entry.get("id") if isinstance(entry, dict) else None), function


def _results(turn: Mapping[str, Any]) -> Iterator[tuple[str | None, str]]:
    """Yield each result with the id of its call."""
    if _role(turn) in TOOL_ROLES and _role(turn) != "functioncall":
        yield _id(turn.get("toolcallid")), _as_text(turn.get("content") or turn.get("value"))
    for part in _parts(turn, "tool_result"):
        yield _id(part.get("tool_use_id")), _as_text(part.get("content"))


def _id(value: Any) -> str | None:
    return None if value is None else str(value)


def _as_text(result: Any) -> str:
    if isinstance(result, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in result):
        return "\n".join(text_of(part.get("text")) for part in result)
    return (
        result
        if isinstance(result, str)
        else ""
        if result is None
        else json.dumps(result, ensure_ascii=False, default=str)
    )


def places_to_ask(messages: list[Message]) -> list[int]:
    """Return how many messages come before each of the log's calls, or in a log without one, before its last reply."""
    if calls := [index for index, message in enumerate(messages) if index and message.get("tool_calls")]:
        return calls
    return [count for count, message in enumerate(messages, 1) if message["role"] == "user"][-1:]
