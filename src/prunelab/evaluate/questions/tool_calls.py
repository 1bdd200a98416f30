"""Reading the tool calls in a reply, in the syntaxes of today's chat templates, and checking their arguments."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from prunelab.files import Json
from prunelab.results.probe import ToolCall

UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError)
TAG = r"<[^<>\s]+>|\[[A-Z_]+\]"
# A name stands in a call if this comes before it. Each pattern is followed by the name.
BEFORE_NAME = (
    r'"(?:tool_)?name"\s*:\s*"|<function=|<(?:\S*invoke|function) name="|functions\.|call:|'
    r"(?:<[^<>\s]*(?i:tool|sep)[^<>\s]*>|\[TOOL_CALLS\])\s*"
)
XML_ARGUMENT = re.compile(
    r'<\S*param(?:eter)?(?:=| name=")(?P<key>[^">]+)"?[^>]*>\n?(?P<value>.*?)\n?</\S*param(?:eter)?>|'
    r"<arg_key>(?P<other_key>.*?)</arg_key>\s*<arg_value>(?P<other_value>.*?)</arg_value>",
    re.DOTALL,
)
XML_END = re.compile(r"</(function|\S*invoke|tool_call)>")
GEMMA_STRING = re.compile(r'<\|"\|>(.*?)<\|"\|>', re.DOTALL)
ARGUMENT_KEYS = ("arguments", "parameters")


def calls_in(text: str, tools: Sequence[Json]) -> list[ToolCall]:
    """Return the calls in a reply, in order. One whose arguments cannot be read has None for them."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    found = list(_python_calls(text)) or list(_marked_calls(text, schemas))
    return [
        ToolCall(name=name, arguments=arguments, valid=name in schemas and _suit(arguments, schemas[name]))
        for name, arguments in found
    ]


def opening_tag(text: str, name: str) -> str | None:
    """Return the tag that opens a reply's calls, if its syntax has one. A server finds no call without it."""
    match = re.search(TAG, text.partition(name)[0])
    return match[0] if match else None


def _python_calls(text: str) -> Iterator[tuple[str, Json | None]]:
    """Read `[name(key=value)]`, as Llama 3.2 and LFM2 write it."""
    bare = re.sub(r"<\|\w+\|>", "\0", text).strip("\0 \n").partition("\0")[0]
    if not (start := re.match(r"\[([\w.]+)\(", bare)):
        return
    try:
        calls: Any = ast.parse(bare, mode="eval").body
        yield from [
            (ast.unparse(call.func), {word.arg: _literal(word.value) for word in call.keywords}) for call in calls.elts
        ]
    except (*UNREADABLE, AttributeError, MemoryError):
        yield start[1], None


def _literal(node: ast.expr) -> Any:
    value = (
        json.loads(node.id.lower().replace("none", "null")) if isinstance(node, ast.Name) else ast.literal_eval(node)
    )
    return json.loads(json.dumps(value))  # A set or bytes is no argument.


def _marked_calls(text: str, schemas: Mapping[str, Json]) -> Iterator[tuple[str, Json | None]]:
    pattern, position = re.compile(rf"(?P<mark>{BEFORE_NAME})(?!functions\.|call:|function\b)(?P<name>\w[\w.-]*)"), 0
    while match := pattern.search(text, position):
        name, position = match["name"], match.end()
        arguments, end = None, position
        with suppress(*UNREADABLE):
            if match["mark"].startswith('"'):
                arguments, end = _object_around(text, match.start())
            else:
                arguments, end = _arguments_after(text, position, schemas.get(name, {}))
        # A word that only looks like a call, such as a name in some JSON, has neither a known name nor arguments.
        if name in schemas or arguments is not None:
            position = end
            yield name, arguments if isinstance(arguments, dict) else None


def _object_around(text: str, place: int) -> tuple[Any, int]:
    """Return the arguments of the JSON object that has its name here, and where that object ends."""
    for start in (index for index in range(place, -1, -1) if text[index] == "{"):
        with suppress(ValueError):
            call, end = json.JSONDecoder().raw_decode(text, start)
            if end > place:
                arguments = next((call[key] for key in ARGUMENT_KEYS if key in call), None)
                return json.loads(arguments) if isinstance(arguments, str) else arguments, end
    raise ValueError(text)


def _arguments_after(text: str, place: int, schema: Json) -> tuple[Any, int]:
    rest = text[place:]
    if re.match(r"\{(\w+:|\}<tool_call\|>)", rest):  # Gemma 4 leaves keys bare, and has a token for the quote.
        body = rest[: rest.index("<tool_call|>")]
        parts = GEMMA_STRING.split(body)
        as_json = [json.dumps(part) if n % 2 else re.sub(r"([\w-]+):", r'"\1":', part) for n, part in enumerate(parts)]
        return json.loads("".join(as_json)), place + len(body)
    opening = re.match(rf'(?:{TAG}|[\w:>"`\s])*?(?=\{{)', rest)
    if opening and not XML_ARGUMENT.match(rest.lstrip('">\n ')) and not XML_END.search(opening[0]):
        arguments, end = json.JSONDecoder().raw_decode(rest, opening.end())
        return arguments, place + end
    if not (closing := XML_END.search(rest)):
        raise ValueError(rest)
    pairs = [
        (each["key"], each["value"]) if each["key"] else (each["other_key"], each["other_value"])
        for each in XML_ARGUMENT.finditer(rest[: closing.start()])
    ]
    return {key: _typed(value, schema.get("properties", {}).get(key)) for key, value in pairs}, place + closing.end()


def _typed(text: str, schema: Any) -> Any:
    """In XML all values are text, so their types come from the schema, as they do in a server."""
    if not (isinstance(schema, dict) and schema.get("type") == "string"):
        with suppress(*UNREADABLE):
            return (
                _literal(ast.parse(text.strip(), mode="eval").body)
                if text.strip() in ("True", "False")
                else json.loads(text)
            )
    return text


def _suit(arguments: Json | None, schema: Json) -> bool:
    """Return whether the arguments follow the schema, and add none that it does not name."""
    from jsonschema import Draft202012Validator
    from referencing import Registry

    if arguments is None:
        return False
    closed = {"additionalProperties": False} if "properties" in schema else {}
    try:  # With a registry of its own, a reference is never fetched from the network.
        return Draft202012Validator(closed | schema, registry=Registry()).is_valid(arguments)
    except Exception:  # Logs have schemas with Python's names for types. Then only the required keys can be checked.
        required = schema.get("required")
        return not isinstance(required, list) or all(isinstance(key, str) and key in arguments for key in required)
