"""The built-in general prompts. Each area is a source of its own, so that results show it apart."""

from pathlib import Path

from prunelab.data.chat import Message
from prunelab.data.questions.prompts import Prompt
from prunelab.files import read_json
from prunelab.specs.choices import GENERAL_PROMPTS

FILE = Path(__file__).parents[1] / "builtin" / "prompts.json"
TOOL_AREA = "tool calls"


def general_prompts() -> list[Prompt]:
    contents, prompts = read_json(FILE), []
    tools = {tool["function"]["name"]: tool for tool in contents["tools"]}
    for area, rows in (contents["areas"] | {TOOL_AREA: contents[TOOL_AREA]}).items():
        for number, (text, *rest) in enumerate(rows, 1):
            answers, offered = ((), tuple(tools[name] for name in rest)) if area == TOOL_AREA else (tuple(rest), ())
            messages = (Message(role="user", content=text),)
            prompts.append(Prompt(f"{area} {number}", messages, f"{GENERAL_PROMPTS}: {area}", answers, offered))
    return prompts
