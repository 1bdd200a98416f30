"""Two models timed in transformers or timm, as they run without prunelab."""

from collections.abc import Sequence
from functools import partial

import torch

from prunelab.exports.base import Rates, RuntimeSetup, in_turns, rate_of
from prunelab.hardware.devices import synchronize
from prunelab.hardware.timing import stock_kernels
from prunelab.models.base import Model
from prunelab.models.inputs import Input, example_count
from prunelab.models.kinds.language import LanguageModel
from prunelab.models.placement import fits_on, visiting
from prunelab.results.prune import Speed

READ, WRITTEN = 128, 8  # tokens that are timed


@torch.no_grad()
def speeds(dense: Model, pruned: Model, setting: RuntimeSetup, counted: str = "examples") -> list[Speed]:
    sides = (dense, pruned)
    if isinstance(dense, LanguageModel) and not all(fits_on(each.module, setting.device) for each in sides):
        setting.progress.note(f"The model does not fit {setting.device} whole, so the export was not timed.")
        return []
    before, after = (
        partial(_token_rates, each, setting.device)
        if isinstance(each, LanguageModel)
        else partial(_example_rates, each, setting.batches(each), setting.device, counted)
        for each in sides
    )
    return in_turns(before, after, setting)


def _example_rates(model: Model, batches: Sequence[Input], device: torch.device, counted: str) -> Rates:
    def read() -> None:
        for batch in batches:
            model.logits(batch)
        synchronize(device)

    with visiting(model.module, device), stock_kernels(model.module):
        return {counted: rate_of(sum(map(example_count, batches)), read)}


def _token_rates(model: LanguageModel, device: torch.device) -> Rates:
    tokens = (torch.arange(min(READ, model.position_limit - WRITTEN)) % len(model.tokenizer))[None]

    def read() -> None:
        model.logits(tokens)
        synchronize(device)

    def write() -> None:
        start = tokens[:, 3:4].to(device)
        options = {"min_new_tokens": WRITTEN, "max_new_tokens": WRITTEN, "do_sample": False, "pad_token_id": 0}
        model.module.generate(start, attention_mask=torch.ones_like(start), **options)
        synchronize(device)

    with visiting(model.module, device), stock_kernels(model.module):
        rates = {"tokens read": rate_of(tokens.numel(), read)}
        return rates | ({"tokens written": rate_of(WRITTEN, write)} if model.module.can_generate() else {})
