"""Prompts without answers, made ready for the models that will reply."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jinja2

from prunelab.data.overlap import copies_notes, distinct
from prunelab.data.questions.prompts import Prompt
from prunelab.files import digest, seed_from
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.sets import MAX_PROMPT_TOKENS

USUAL_BUDGET = 128
BATCH_TOKENS_A_PROMPT = 512  # long prompts make smaller batches, so that the cache stays the same size
NAMED = 3  # of the prompts that are left out


@dataclass(frozen=True)
class PromptSet:
    """Shortest first."""

    prompts: list[Prompt]
    lengths: list[int]  # in the dense model's tokens
    budget: int
    left_out: int = 0  # prompts that are too long, or that the chat template refuses

    @property
    def fingerprint(self) -> str:
        return digest([(each.id, each.messages) for each in self.prompts], self.budget)

    @property
    def longest(self) -> int:
        return self.lengths[-1] + self.budget

    def batches(self, numbers: Sequence[int], size: int) -> Iterator[list[int]]:
        batch: list[int] = []
        for number in numbers:
            tokens = (len(batch) + 1) * (self.lengths[number] + self.budget)
            if batch and (len(batch) == size or tokens > size * BATCH_TOKENS_A_PROMPT):
                yield batch
                batch = []
            batch.append(number)
        if batch:
            yield batch


def prompt_set(
    prompts: Sequence[Prompt],
    models: Sequence[tuple[Prompter, int]],
    budget: int | None,
    limit: int | None,
    seed: int,
    note: Callable[[str], None],
) -> PromptSet | None:
    """`models` has each one's prompter and limit of positions, the dense one first. None if no prompt is left."""
    budget, kept, left_out = budget or USUAL_BUDGET, list[tuple[int, Prompt]](), dict[str, list[str]]()
    once = distinct(prompts, lambda each: each.content)  # A repeat gets the same reply, so it is no more evidence.
    for text in copies_notes("prompts", len(prompts) - len(once)):
        note(text)
    for prompt in sorted(once, key=lambda each: seed_from(seed, each.messages))[:limit]:
        try:
            lengths = [len(prompter.tokens_of(prompt.messages)) for prompter, _ in models]
        except jinja2.TemplateError as error:
            left_out.setdefault(f"the chat template refuses them ({error})", []).append(prompt.id)
            continue
        if all(n + budget <= min(most, MAX_PROMPT_TOKENS) for n, (_, most) in zip(lengths, models, strict=True)):
            kept.append((lengths[0], prompt))
        else:
            left_out.setdefault(f"they leave the model no room for {budget} new tokens", []).append(prompt.id)
    for reason, names in left_out.items():
        named = ", ".join(names[:NAMED]) + (", …" if len(names) > NAMED else "")
        note(f"{len(names)} prompts are left out, since {reason}: {named}.")
    kept.sort(key=lambda pair: pair[0])
    if not kept:
        return None
    unusable = sum(map(len, left_out.values()))
    return PromptSet([prompt for _, prompt in kept], [length for length, _ in kept], budget, unusable)
