"""Two models timed in transformers or timm, as they run without prunelab."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from prunelab.exports.base import RuntimeSetup
from prunelab.hardware.timing import Rates, rate_of, stock_kernels
from prunelab.models.base import Model
from prunelab.models.inputs import Input, example_count
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import fits_on, moved_to, why_not_whole
from prunelab.results.prune import Speed

PROMPT_TOKENS, NEW_TOKENS = 128, 8


@torch.no_grad()
def speeds(original: Model, pruned: Model, setup: RuntimeSetup, counted: str = "examples") -> list[Speed]:
    sides = original, pruned
    if isinstance(original, LanguageModel) and not all(fits_on(model.module, setup.device) for model in sides):
        setup.progress.note(f"The model {why_not_whole(original, setup.device)}, so the export was not timed.")
        return []

    def rates(model: Model) -> Rates:
        with moved_to(model.module, setup.device), stock_kernels(model.module):
            if isinstance(model, LanguageModel):
                return _token_rates(model, setup.device)
            return example_rates(counted, model.logits, batches[model], setup.device)

    batches = {model: setup.batches(model) for model in sides if not isinstance(model, LanguageModel)}
    return setup.compare(partial(rates, original), partial(rates, pruned))


def example_rates(
    counted: str, run: Callable[[Input], object], batches: Sequence[Input], device: torch.device
) -> Rates:
    return {counted: rate_of(sum(map(example_count, batches)), lambda: list(map(run, batches)), device)}


def _token_rates(model: LanguageModel, device: torch.device) -> Rates:
    tokens = (torch.arange(min(PROMPT_TOKENS, model.position_limit - NEW_TOKENS)) % len(model.tokenizer))[None]

    def generate() -> None:
        start = tokens[:, 3:4].to(device)
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        model.module.generate(start, attention_mask=torch.ones_like(start), **options)

    rates = {"tokens read": rate_of(tokens.numel(), partial(model.logits, tokens), device)}
    if model.module.can_generate():
        rates["tokens written"] = rate_of(NEW_TOKENS, generate, device)
    return rates
