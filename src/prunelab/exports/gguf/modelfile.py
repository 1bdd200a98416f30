"""Ollama's Modelfile. Ollama has its own language for chat templates, so ours is read off rendered conversations."""

import re
from typing import Any

from jinja2 import TemplateError

from prunelab.exports.gguf.tokenizer import adds

SLOT = "PRUNELABSLOT"


def modelfile(tokenizer: Any, file_name: str) -> str:
    lines = ["# Written by prunelab. Use it with: ollama create NAME -f FILE", from_line(file_name)]
    if template := go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    elif tokenizer.chat_template:
        lines.append("# The chat template is in the GGUF file, where Ollama looks for one that it knows.")
    return "\n".join(lines) + "\n"


def from_line(file_name: str) -> str:
    """Return the line that names the file. Ollama has no escapes, so a name with a quote needs triple quotes."""
    if '"' in file_name:
        return f'FROM """./{file_name}"""'
    return f'FROM "./{file_name}"' if re.search(r"\s", file_name) else f"FROM ./{file_name}"


def go_template(tokenizer: Any) -> str | None:
    """Return the template for a conversation without tools, or None if its turns do not all look alike."""
    if not (turns := _around(tokenizer, "user", "assistant", "user")) or turns[1] != turns[3]:
        return None
    opening, after_user, after_reply, _ = turns
    if (with_system := _around(tokenizer, "system", "user")) is None:  # Its text then opens the first turn.
        with_system = [opening, "\n\n"]
    if any(mark in part for part in (*turns, *with_system) for mark in ('"""', "{{", "}}")):
        return None  # The model's text would be read as Ollama's commands.
    return (
        f"{{{{ if .System }}}}{with_system[0]}{{{{ .System }}}}{with_system[1]}{{{{ else }}}}{opening}{{{{ end }}}}"
        f'{{{{ range .Messages }}}}{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{after_user}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_reply}{{{{ end }}}}{{{{ end }}}}'
    )


def _around(tokenizer: Any, *roles: str) -> list[str] | None:
    """Return what the template puts before, between and after these messages."""
    if not tokenizer.chat_template:
        return None
    try:
        text = tokenizer.apply_chat_template(
            [{"role": role, "content": SLOT} for role in roles], tokenize=False, add_generation_prompt=True
        )
    except TemplateError:
        return None
    if adds(tokenizer, tokenizer.bos_token_id, 0):  # Ollama then adds it too.
        text = text.removeprefix(tokenizer.bos_token)
    parts = text.split(SLOT)
    return parts if len(parts) == len(roles) + 1 else None
