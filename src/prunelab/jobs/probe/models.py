"""The models of a probe, wherever they run: in this process, in a server that it starts, or behind a URL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prunelab.files import Json
from prunelab.jobs.context import Context
from prunelab.models.kinds.language import position_limit
from prunelab.probe.servers.opening import Served, describe, served_tokenizer
from prunelab.seen_data import lacks_seen_data
from prunelab.specs.choices import is_served
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.jobs import ProbeSpec
from prunelab.tasks.language import LanguageTask

ESTIMATED = "The reference's server shows no tokens, so the lengths of prompts and replies are estimated."


@dataclass(frozen=True)
class Reference:
    """The model that the others are compared with. Its tokenizer builds the prompts of all the served ones."""

    model: LanguageTask | Served
    tokenizer: Any
    context_length: int
    identity: list[Any]  # It names this model in the cells' identities.

    @property
    def record(self) -> Json:
        return self.model.record


@contextmanager
def open_reference(context: Context, spec: ProbeSpec, inputs: TaskInputs) -> Iterator[Reference]:
    if not is_served(spec.model):
        task = LanguageTask(context, inputs, context.model_source())
        yield Reference(task, task.tokenizer, position_limit(task.config), task.identity)
        return
    served = _served(context, spec, spec.model, "model")
    context.progress.stage(f"Opening {served.label}")
    # The model behind a URL can change, so no other run may reuse what it said.
    identity = [served.fingerprint, served.runtime if served.reusable else context.run.id]
    with served_tokenizer(spec.model, spec, context.progress.check_stop) as (tokenizer, length):
        if tokenizer.is_estimate:
            context.progress.note(ESTIMATED)
        yield Reference(served, tokenizer, length, identity)


def given_model(context: Context, spec: ProbeSpec, inputs: TaskInputs, number: int) -> LanguageTask | Served:
    name, role = spec.pruned_models[number], spec.pruned_role(number)
    return (
        _served(context, spec, name, role)
        if is_served(name)
        else LanguageTask(context, inputs, context.locate(name, role))
    )


def _served(context: Context, spec: ProbeSpec, name: str, role: str) -> Served:
    served = describe(name, spec)
    context.pin(role, name, served.fingerprint)
    if lacks_seen_data(served.record):
        context.progress.note(
            f"This machine has no record of the data that calibrated {served.label}. Test it on other data."
        )
    return served


def labels_of(names: Sequence[str], models: Sequence[LanguageTask | Served]) -> list[str]:
    """Return each model's own name, with as much of its path as it takes to tell them apart."""
    given = zip(names, models, strict=True)
    labels = [model.label if isinstance(model, Served) else Path(name).name for name, model in given]
    for parts in (2, 3):
        longer = ["/".join(Path(name).parts[-parts:]) for name in names]
        labels = [old if labels.count(old) == 1 else new for old, new in zip(labels, longer, strict=True)]
    taken = [*labels, "dense"]
    return [label if taken.count(label) == 1 else name for label, name in zip(labels, names, strict=True)]
