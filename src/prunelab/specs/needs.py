"""How a field declares that its setting has an effect only sometimes. Commands, `[[steps]]` and the bench read it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from prunelab.errors import SpecError

Condition = Callable[[Any], object]
DOES_NOT_APPLY = "--{flag} does not apply to {target}. Drop it."


@dataclass(frozen=True)
class Needs:
    """What a setting needs to have an effect. It goes in the field's `Annotated`, with one of three conditions.

    If several needs of a field are not met, the last one is reported.
    """

    what: str  # completes "it needs ..."
    step: Condition | None = None  # is given the spec of a step that has the field
    spec: Condition | None = None  # is given the job's spec
    job: Condition | None = None  # is given a `ResolvedJob`, and so waits until the kind of model is known
    kinds: tuple[str, ...] = ()  # the kinds of job that it is for; all by default
    # With this message, a given value is an error in every run. Without it, only a new run refuses the value, and a
    # spec that is derived from another one drops it.
    refusal: str = ""


@dataclass(frozen=True)
class Harmless:
    """Marks a setting that is accepted when it has no effect, since the run is still the one that was described."""

    when: Condition = lambda job: True  # is given a `ResolvedJob`


def unmet_needs(table: BaseModel, level: Literal["step", "spec", "job"], subject: Any) -> Iterator[tuple[str, Needs]]:
    """Yield each key of `table` with each of its needs at this level that `subject` does not meet."""
    for key, field in type(table).model_fields.items():
        for need in field.metadata:
            if not isinstance(need, Needs) or (need.kinds and getattr(table, "kind", None) not in need.kinds):
                continue
            condition = getattr(need, level)
            if condition and not condition(subject):
                yield key, need


def unused_in_step(step: BaseModel) -> dict[str, str]:
    """Return what each setting of a step would need, for those that have no effect."""
    declared = {key: need.what for key, need in unmet_needs(step, "step", step)}
    return declared | getattr(step, "idle", dict)()


def refuse_unused(needs: Mapping[str, str]) -> None:
    if needs:
        raise SpecError({key: f"would do nothing: it needs {need}. Drop it." for key, need in needs.items()})


def only_if(condition: Condition, kinds: tuple[str, ...] = ("prune",)) -> Needs:
    """Declare a flag that belongs to some structures or kinds of model, and is an error with any other."""
    return Needs("another structure or kind of model", job=condition, kinds=kinds, refusal=DOES_NOT_APPLY)


def only_for(*structures: str) -> Needs:
    """Declare a flag of `prune` that is an error unless one of these structures is pruned."""
    return only_if(lambda job: job.structures.intersection(structures))
