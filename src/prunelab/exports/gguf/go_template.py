"""A chat template in Go's template language, which is Ollama's. It is read off conversations that Jinja has rendered.

Each text of such a conversation is a marker. What stands between two markers is what the template writes between two
turns of those roles, and the Go template writes the same.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from prunelab.evaluate.prompts import thinking_options
from prunelab.exports.gguf.tokenizer import adds
from prunelab.files import Json

SLOT = "PRUNELABSLOT"
SYSTEM, USER, ASSISTANT = ({"role": role, "content": SLOT} for role in ("system", "user", "assistant"))
ARGUMENTS = {"PRUNELABKEY": "PRUNELABVALUE"}
CALLS = [{"id": f"call0000{n}", "type": "function", "function": {"name": SLOT, "arguments": ARGUMENTS}} for n in (1, 2)]
CALLING = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULTS = [{"role": "tool", "content": SLOT, "tool_call_id": call["id"]} for call in CALLS]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}}
TOOL: Json = {"type": "function", "function": {"name": "c", "description": "d", "parameters": SCHEMA}}
USUAL_THINKING = ("<think>\n", "\n</think>\n\n")


class Unreadable(Exception):
    """The template refuses a conversation, or does not write its texts once each and as they are."""


def go_template(tokenizer: Any) -> str | None:
    """Return the template, or None if there is none or if its turns do not all look alike."""
    if not tokenizer.chat_template:
        return None
    try:
        with_thinking, without = (_ModeReader(tokenizer, thinking).template() for thinking in (True, False))
    except Unreadable:
        return None
    if with_thinking == without:
        return without
    return f"{{{{ if and .IsThinkSet .Think }}}}{with_thinking}{{{{ else }}}}{without}{{{{ end }}}}"


def _if(condition: str, text: str, otherwise: str = "") -> str:
    return f"{{{{ if {condition} }}}}{text}{{{{ else }}}}{otherwise}{{{{ end }}}}" if text != otherwise else text


def _by_previous(texts: dict[str, str]) -> str:
    """Write the text for the kind of turn that came before."""
    return "".join(_if(f'eq $previous "{previous}"', text) for previous, text in texts.items())


@dataclass(frozen=True)
class _ToolTexts:
    opening: str  # of a conversation that offers tools
    calls: str  # of an assistant's turn
    before_result: dict[str, str]  # by the kind of turn before it
    result_to_assistant: str
    to_user: dict[str, str]


@dataclass(frozen=True)
class _ModeReader:
    """Reads the template with its thinking on or off."""

    tokenizer: Any
    thinking: bool

    def around(self, *messages: Json, tools: Sequence[Json] = (), slots: int | None = None) -> list[str]:
        """Return what the template writes before, between and after the markers."""
        options = {"add_generation_prompt": messages[-1]["role"] != "assistant"} | thinking_options(self.thinking)
        try:
            text = self.tokenizer.apply_chat_template(list(messages), list(tools) or None, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            raise Unreadable from error
        if adds(self.tokenizer, self.tokenizer.bos_token_id, 0):  # Ollama then adds it too.
            text = text.removeprefix(self.tokenizer.bos_token)
        for value in (TOOL, ARGUMENTS):
            text = text.replace(json.dumps(value), SLOT)
        parts = text.split(SLOT)
        # Such text would be read as the end of the Modelfile's string, or as Go's own commands.
        is_unsafe = any('"""' in part or "{{" in part or part.endswith("{") for part in parts) or text.endswith('"')
        if is_unsafe or len(parts) != 1 + (slots or len(messages)):
            raise Unreadable
        return parts

    def template(self) -> str:
        opening, to_assistant, to_user, to_reply = self.around(USER, ASSISTANT, USER)
        if self.around(USER, ASSISTANT, USER, ASSISTANT, USER)[1:] != [to_assistant, to_user] * 2 + [to_reply]:
            raise Unreadable
        try:
            before_system, after_system, _ = self.around(SYSTEM, USER)
        except Unreadable:  # Its text then opens the first turn.
            before_system, after_system = opening, "\n\n"
        opening = _if(".System", f"{before_system}{{{{ .System }}}}{after_system}", opening)
        to_users, to_assistants = {"user": "\n\n", "assistant": to_user}, {"user": to_assistant}
        to_replies, calls, results = {"user": to_reply}, "", ""
        if tools := self._tool_texts(to_assistant):
            opening, calls = _if(".Tools", tools.opening, opening), tools.calls
            results = _by_previous(tools.before_result) + '{{ .Content }}{{ $previous = "tool" }}'
            to_users |= tools.to_user
            to_assistants["tool"] = tools.result_to_assistant
            to_replies["tool"] = self.around(USER, CALLING, *RESULTS, tools=[TOOL], slots=8)[-1]
        user = _by_previous(to_users) + '{{ .Content }}{{ $previous = "user" }}'
        assistant = _by_previous(to_assistants) + self._reasoning(to_assistant, to_reply)
        assistant += '{{ .Content }}{{ $previous = "assistant" }}' + calls
        turns = {"user": user, "assistant": assistant, "tool": results}
        # Nothing follows a last turn of the assistant's, so that a reply which has been begun goes on.
        return (
            '{{ $previous := "" }}{{ $question := 0 }}'
            '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $question = $i }}{{ end }}{{ end }}'
            f"{opening}{{{{ range $i, $_ := .Messages }}}}"
            + "".join(_if(f'eq .Role "{role}"', text) for role, text in turns.items())
            + "{{ end }}"
            + _by_previous(to_replies)
        )

    def _reasoning(self, to_assistant: str, to_reply: str) -> str:
        """Return what comes before an assistant's words. Ollama learns the marks of the reasoning from this."""
        begun = to_reply.removeprefix(to_assistant) if to_reply.startswith(to_assistant) and not self.thinking else ""
        last = _if("eq (len (slice $.Messages $i)) 1", begun)
        try:
            _, start, end, _ = self.around(USER, ASSISTANT | {"reasoning_content": SLOT}, slots=3)
            start = start.removeprefix(to_assistant)
        except Unreadable:
            if "</think>" not in str(self.tokenizer.chat_template):
                return last
            start, end = USUAL_THINKING
        # Templates keep the reasoning only for the turns since the user's last.
        return _if("and .Thinking (gt $i $question)", f"{start}{{{{ .Thinking }}}}{end}", last)

    def _tool_texts(self, to_assistant: str) -> _ToolTexts | None:
        """Return None unless the template lists tools at its start, and writes them and their calls in JSON."""
        try:
            plain = self.around(USER, tools=[TOOL, TOOL], slots=3)
            with_system = self.around(SYSTEM, USER, tools=[TOOL, TOOL], slots=4)
            parts = self.around(USER, CALLING, *RESULTS, ASSISTANT, USER, tools=[TOOL], slots=10)
            after_text = self.around(USER, CALLING | {"content": SLOT}, *RESULTS, tools=[TOOL], slots=9)[3]
            to_user = {
                "calls": self.around(USER, CALLING, USER, tools=[TOOL], slots=7)[-2],
                "tool": self.around(USER, CALLING, *RESULTS, USER, tools=[TOOL], slots=9)[-2],
            }
        except Unreadable:
            return None
        to_name, to_arguments, to_next, _, to_result, between_results, to_assistant_again = parts[2:9]
        start = to_name.removeprefix(to_assistant)
        # Tools that are listed in the last turn, or before the system prompt, would have moved these texts.
        if start == to_name or not after_text.endswith(start) or with_system[2:] != plain[1:]:
            return None
        tools = f"{{{{ range $i, $tool := .Tools }}}}{_if('$i', plain[1])}{{{{ json $tool }}}}{{{{ end }}}}{plain[2]}"
        gap = _if("$text", after_text.removesuffix(start))
        # Ollama finds a reply's calls by the first text under `if .ToolCalls`.
        calls = (
            f"{{{{ $text := .Content }}}}{{{{ with .ToolCalls }}}}{gap}{{{{ end }}}}"
            f"{{{{ if .ToolCalls }}}}{start}{{{{ range $n, $call := .ToolCalls }}}}{_if('$n', to_next)}"
            f"{{{{ $call.Function.Name }}}}{to_arguments}{{{{ json $call.Function.Arguments }}}}{{{{ end }}}}"
            '{{ $previous = "calls" }}{{ end }}'
        )
        opening = _if(".System", f"{with_system[0]}{{{{ .System }}}}{with_system[1]}", plain[0]) + tools
        return _ToolTexts(opening, calls, {"calls": to_result, "tool": between_results}, to_assistant_again, to_user)
