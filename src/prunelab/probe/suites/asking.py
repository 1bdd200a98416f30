"""Asking one model whole sets of items, a batch at a time. Each batch is saved as it is done."""

from collections.abc import Sequence
from functools import partial

import torch

from prunelab.checkpoints import Checkpoints
from prunelab.files import digest
from prunelab.models.devices import halving, release_memory
from prunelab.models.language import LanguageModel
from prunelab.models.placement import place
from prunelab.probe.backends.base import Decoding
from prunelab.probe.backends.table import backend_for
from prunelab.probe.prompts import Prompter
from prunelab.probe.suites.sets import ItemSet
from prunelab.probe.suites.short_answers import Asker
from prunelab.results.probe import FORMATS, Record
from prunelab.specs.catalogue import in_language
from prunelab.specs.jobs import ProbeSpec

BATCH_QUESTIONS = {"cpu": 48, "gpu": 128}
MEMORY_REMEDY = "Use --no-recovery, shorter passages or a smaller model."


def ask_sets(
    model: LanguageModel,
    device: torch.device,
    label: str,
    sets: Sequence[ItemSet],
    spec: ProbeSpec,
    checkpoints: Checkpoints,
) -> tuple[dict[str, list[Record]], dict[str, dict[str, float]]]:
    """The records and their tally, by language."""
    place(model, device)
    backend, progress, records = backend_for(model), checkpoints.progress, {}
    if not backend.batches_queries:
        progress.note(f"The cache of {type(model.module).__name__} cannot be branched, so the probe is slower.")
    usual = spec.batch_size or BATCH_QUESTIONS["cpu" if device.type == "cpu" else "gpu"]
    for items in sets:
        prompter = Prompter(model.tokenizer, spec.prompts_for(items.language))
        tries = (spec.beams, spec.samples) if spec.recovery else (0, 0)
        decoding = Decoding(spec.max_new_tokens or prompter.budget(items.pool), spec.seed, *tries, spec.top_p)
        asker = Asker(backend, prompter, decoding, spec.choice_score == "mean", progress.check_stop)
        work = partial(_ask_set, asker, items, label, checkpoints.within(f"answers-{digest(items.language)}"))
        records[items.language] = halving(work, usual if backend.batches_queries else 1, progress.note, MEMORY_REMEDY)
    return records, {language: {"items": len(each)} | _accuracies(each) for language, each in records.items()}


def _ask_set(asker: Asker, items: ItemSet, label: str, checkpoints: Checkpoints, batch_size: int) -> list[Record]:
    records: list[Record] = []
    while (start := len(records)) < len(items.items):
        checkpoints.progress.stage(f"Asking: {in_language(items.language, label)}", start, len(items.items))
        part = slice(start, items.batch_end(start, batch_size))
        records += checkpoints.remembered(
            str(start), list[Record], partial(asker.ask, items.items[part], items.examples[part])
        )
        release_memory()  # the tree's nodes point at each other
        right = _accuracies(records)
        checkpoints.progress.emit({
            "event": "tally", "model": label, "language": items.language, "items": len(records),
            "open": right["open"], "prompted": right["prompted"], "choice": right["choice"],
        })  # fmt: skip
    return records


def _accuracies(records: Sequence[Record]) -> dict[str, float]:
    return {form: sum(each.is_right(form) for each in records) / len(records) for form in FORMATS}
