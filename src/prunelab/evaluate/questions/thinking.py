"""Telling a reply's reasoning from its final answer, in the marks of today's thinking models."""

import re

# The start and the end of the reasoning.
MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel|>analysis", "<|end|>"),  # gpt-oss
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
)
FINAL_CHANNEL = re.compile(r"^<\|start\|>assistant<\|channel\|>final<\|message\|>")


def split_thinking(prompt: str, reply: str) -> tuple[str | None, str]:
    """Return the reasoning, or None if the reply marks none, and then the final answer.

    A template may open the reasoning itself. Reasoning that is never closed has no final answer.
    """
    for start, end in MARKS:
        if end in reply or reply.lstrip().startswith(start) or prompt.rstrip().endswith(start):
            reasoning, _, final = reply.partition(end)
            return reasoning.strip().removeprefix(start).strip(), FINAL_CHANNEL.sub("", final).strip()
    return None, reply
