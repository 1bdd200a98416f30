"""Sampling the prompts of a probe that fit all of its models."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jinja2

from prunelab.data.questions.prompts import Prompt
from prunelab.evaluate.prompts import REPLY_BUDGET, TOOL_BUDGET, Prompter, room_for_prompt, thinking_budget
from prunelab.evaluate.splits import shuffled_prompts, without_repeats
from prunelab.files import digest

BATCH_TOKENS_PER_PROMPT = 512  # Long prompts make smaller batches, so that the KV cache stays the same size.
MAX_NAMED = 3  # A note names this many of the prompts that are left out.


@dataclass(frozen=True)
class PromptSet:
    """Prompts, shortest first, with their lengths in the original's tokens."""

    prompts: list[Prompt]
    lengths: list[int]
    budget: int
    left_out: int = 0  # This many are too long, or are refused by the chat template.

    @property
    def suite(self) -> str:
        return "tools" if self.prompts[0].tools else "prompts"

    @property
    def fingerprint(self) -> str:
        return digest([(prompt.id, prompt.messages, *prompt.tools) for prompt in self.prompts], self.budget)

    @property
    def longest(self) -> int:
        return self.lengths[-1] + self.budget

    def subset(self, indices: Sequence[int]) -> "PromptSet":
        return replace(self, prompts=[self.prompts[i] for i in indices], lengths=[self.lengths[i] for i in indices])

    def batch_end(self, start: int, size: int) -> int:
        for end in range(start + 1, len(self.prompts)):
            tokens = (end - start + 1) * (self.lengths[end] + self.budget)
            if end - start == size or tokens > size * BATCH_TOKENS_PER_PROMPT:
                return end
        return len(self.prompts)


def _shows_tools(prompter: Prompter, prompt: Prompt) -> bool:
    if prompter.takes_only_chats:  # Its server is given the tools, and shows no prompt.
        return True
    return prompt.tools[0]["function"]["name"] in prompter.rendered([{"role": "user", "content": "?"}], prompt.tools)


def prompt_set(
    prompts: Sequence[Prompt],
    models: Sequence[tuple[Prompter, int]],
    budget: int | None,
    limit: int | None,
    seed: int,
    note: Callable[[str], None],
) -> PromptSet | None:
    """Sample the prompts that fit all `models`, if any. Each is a prompter and a context length, the original first."""
    original = models[0][0]
    budget = budget or (
        thinking_budget(models) if original.thinking else TOOL_BUDGET if original.for_tools else REPLY_BUDGET
    )
    rooms = [room_for_prompt(context, budget) for _, context in models]
    kept = []
    left_out = defaultdict(list)
    for prompt in shuffled_prompts(without_repeats(prompts, "prompts", note), seed)[:limit]:
        try:
            lengths = [len(prompter.tokens_of(prompt.messages, prompt.tools)) for prompter, _ in models]
            if prompt.tools and not _shows_tools(original, prompt):
                left_out["the original's chat template takes no tools"].append(prompt.id)
                continue
        except (jinja2.TemplateError, TypeError) as error:  # A template may not expect the types of a tool's fields.
            left_out[f"the chat template refuses them ({error})"].append(prompt.id)
            continue
        if all(length <= room for length, room in zip(lengths, rooms, strict=True)):
            kept.append((lengths[0], prompt))
        else:
            left_out[f"they leave the model no room for {budget} new tokens"].append(prompt.id)
    for reason, names in left_out.items():
        shown = [*names[:MAX_NAMED], "…"] if len(names) > MAX_NAMED else names
        note(f"{len(names)} prompts are left out, since {reason}: {', '.join(shown)}.")
    if not kept:
        return None
    kept.sort(key=lambda pair: pair[0])
    unusable = sum(map(len, left_out.values()))
    return PromptSet([prompt for _, prompt in kept], [length for length, _ in kept], budget, unusable)
