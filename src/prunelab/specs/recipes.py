"""A recipe is a list of steps. This reads `[[steps]]`, where a probe may give any setting as a list to sweep."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, get_origin

from prunelab.errors import SpecError, unknown_name
from prunelab.files import Json
from prunelab.formats import Format
from prunelab.specs.needs import refuse_unused, unused_in_step
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.step_bases import PruningSpec, StepSpec
from prunelab.specs.steps import STEPS, ChannelsSpec
from prunelab.specs.values import as_list, validated

MAX_RECIPES = 10_000
NAMED_BY_LABEL = ("method", "sparsity")
SETS_SPARSITY = ("sparsity", "block_sparsity", "max_drop", "keep")
SweptValues = dict[str, list[Any]]  # by key, the values to try


@dataclass(frozen=True)
class Recipe:
    steps: tuple[StepSpec, ...]
    label: str
    all_types: tuple[QuantiseSpec, ...] = ()  # if the run makes several files: its own last step, and the other files'

    @property
    def pruning(self) -> list[PruningSpec]:
        return [step for step in self.steps if isinstance(step, PruningSpec)]

    @property
    def method(self) -> str:
        return "+".join(step.method for step in self.pruning) or self.label

    @property
    def structures(self) -> list[str]:
        return list(dict.fromkeys(step.structure for step in self.steps if step.structure))

    @property
    def quantising(self) -> QuantiseSpec | None:
        return next((step for step in self.steps if isinstance(step, QuantiseSpec)), None)

    @property
    def searches(self) -> bool:
        """Whether its first step must be searched for, on proxy images."""
        return any(isinstance(step, ChannelsSpec) and step.method == "auto" for step in self.steps[:1])

    @property
    def max_drop(self) -> float | None:
        return next((step.max_drop for step in self.steps[:1] if isinstance(step, ChannelsSpec)), None)

    def outline(self) -> list[Json]:
        """Return its tables without their sparsities, which decide nothing about what it can handle."""
        return [{key: value for key, value in table.items() if key != "sparsity"} for table in self.tables()]

    def tables(self) -> list[Json]:
        return [table_of(step) for step in self.steps]


def with_float_type(steps: Sequence[StepSpec], target: Format) -> list[StepSpec]:
    """Return the steps, ending in the format's type for "not quantised" if it has one and none of them quantises."""
    if target.float_type and not any(isinstance(step, QuantiseSpec) for step in steps):
        return [*steps, QuantiseSpec(type=target.float_type)]
    return list(steps)


def table_of(step: StepSpec) -> Json:
    """Return the step as `[[steps]]` would list it, with every setting that has an effect."""
    return {"step": step.name} | step.model_dump(exclude=set(unused_in_step(step)), exclude_none=True)


def listed_recipes(tables: Sequence[Json], sparsities: Sequence[float], *, sweeps: bool) -> list[Recipe]:
    """Return a recipe for each combination of the swept values. `sparsities` serve the steps that set none."""
    choices = []
    for number, table in enumerate(tables, 1):
        with _in_step(number):
            choices.append(_choices(table, sweeps=sweeps))
    takes_sparsity = [_takes_sparsity(kind, options) for kind, options in choices]
    if sparsities and not any(takes_sparsity):
        raise SpecError({"sparsity": "every step sets its own, so this one would do nothing. Drop it."})
    count = math.prod(len(swept) for _, options in choices for swept in options.values()) * max(1, len(sparsities))
    if count > MAX_RECIPES:
        raise SpecError({"steps": f"{count:,} combinations are over the limit of {MAX_RECIPES:,}. Split the run."})
    recipes: dict[str, Recipe] = {}
    for shared in [{"sparsity": [sparsity]} for sparsity in sparsities] or [{}]:
        variants = []
        for index, (kind, options) in enumerate(choices):
            with _in_step(index + 1):
                variants.append(_variants(kind, options | shared if takes_sparsity[index] else options))
        for combination in product(*variants):
            steps, labels = zip(*combination, strict=True)
            for index, step in enumerate(steps):
                with _in_step(index + 1):
                    check_order(step, steps[:index])
            label = " + ".join(labels)
            recipes[label] = Recipe(steps, label)
    return list(recipes.values())


def check_order(step: StepSpec, earlier: Sequence[StepSpec]) -> None:
    if any(isinstance(other, QuantiseSpec) for other in earlier):
        problem = f"{step.name} would move the quantised weights off their grid. Quantise once, and last."
        raise SpecError({"step": problem})
    step.check_order(list(earlier))


@contextmanager
def _in_step(number: int) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError({f"steps.{number}.{key}": text for key, text in error.problems.items()}) from None


def _choices(table: Json, *, sweeps: bool) -> tuple[type[StepSpec], SweptValues]:
    """Return the step's kind, and the values to try for each of its settings."""
    if "step" not in table:
        raise SpecError({"step": f"missing. Write one of {', '.join(STEPS)}."})
    if (kind := STEPS.get(str(table["step"]).strip().casefold())) is None:
        raise SpecError({"step": unknown_name("step", str(table["step"]), STEPS)})
    options = {}
    for key, value in table.items():
        if key == "step":
            continue
        if key not in kind.model_fields:
            raise SpecError({key: f"step {kind.name} has an " + unknown_name("key", key, kind.model_fields)})
        is_swept = isinstance(value, list) and get_origin(kind.model_fields[key].annotation) is not list
        options[key] = as_list(value) if is_swept or key in NAMED_BY_LABEL else [value]
        if not options[key] or (len(options[key]) > 1 and not sweeps):
            raise SpecError({key: "give one value. Only `probe` sweeps a list."})
    return kind, options


def _takes_sparsity(kind: type[StepSpec], options: SweptValues) -> bool:
    has_pattern = any(":" in str(pattern) for pattern in options.get("pattern", []))
    return issubclass(kind, PruningSpec) and not has_pattern and not any(key in options for key in SETS_SPARSITY)


def _variants(kind: type[StepSpec], options: SweptValues) -> list[tuple[StepSpec, str]]:
    """Return the step for each combination of its options, with a label that tells it from the others."""
    steps = [validated(kind, dict(zip(options, chosen, strict=True))) for chosen in product(*options.values())]
    refuse_unused_in_all(steps)
    swept = [key for key, choices in options.items() if len(choices) > 1 and key not in NAMED_BY_LABEL]
    labelled = []
    for step in steps:
        settings = [f"{key}={getattr(step, key)}" for key in swept if key not in unused_in_step(step)]
        labelled.append((step, " ".join([step.label, *settings])))
    return labelled


def refuse_unused_in_all(variants: Sequence[StepSpec]) -> None:
    """Refuse a setting that was given to a step, and has no effect in any of the step's swept variants."""
    first, *others = map(unused_in_step, variants)
    keys = variants[0].model_fields_set.intersection(*others)
    refuse_unused({key: need for key, need in first.items() if key in keys})
