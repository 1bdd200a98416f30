"""Ollama's Modelfile: the file, its chat template and its sampling."""

import re
from typing import Any

from prunelab.exports.gguf.go_template import go_template

# These families write tool calls in a syntax that Ollama's templates cannot read back, so it has code for each. That is
# used if the chat template has the family's mark.
BUILT_IN_RENDERERS = {"qwen3_5": ("qwen3.5", "<parameter="), "gemma4": ("gemma4", "<|tool_call>")}


def modelfile(model: Any, tokenizer: Any, file_name: str) -> str:
    """`model` is the transformers module."""
    lines = ["# Written by prunelab. Use it with: ollama create NAME -f FILE", from_line(file_name)]
    own = (entry for family, entry in BUILT_IN_RENDERERS.items() if model.config.model_type.startswith(family))
    if renderer := next((name for name, mark in own if mark in str(tokenizer.chat_template)), None):
        lines += [f"RENDERER {renderer}", f"PARSER {renderer}"]
    elif template := go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    elif tokenizer.chat_template:
        lines.append("# The chat template is in the GGUF file, where Ollama looks for one that it knows.")
    return "\n".join([*lines, *_parameters(getattr(model, "generation_config", None))]) + "\n"


def from_line(file_name: str) -> str:
    """Return the line that names the file. Ollama has no escapes, so a name with a quote needs triple quotes."""
    if '"' in file_name:
        return f'FROM """./{file_name}"""'
    return f'FROM "./{file_name}"' if re.search(r"\s", file_name) else f"FROM ./{file_name}"


def _parameters(generation: Any) -> list[str]:
    """Return the model's own sampling. Ollama would otherwise penalise repeats, which changes even greedy replies."""
    values = {"repeat_penalty": getattr(generation, "repetition_penalty", None) or 1}
    if getattr(generation, "do_sample", False):
        values |= {key: getattr(generation, key, None) for key in ("temperature", "top_k", "top_p", "min_p")}
    return [f"PARAMETER {key} {value}" for key, value in values.items() if isinstance(value, int | float)]
