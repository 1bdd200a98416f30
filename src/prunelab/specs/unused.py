"""Find the settings of a job that would have no effect, from what their fields declare (see needs.py)."""

from collections.abc import Container
from contextlib import suppress

from prunelab.errors import InputError
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ShrinkSpec, Spec
from prunelab.specs.needs import Harmless, refuse_unused, unmet_needs, unused_in_step
from prunelab.specs.probing import SHORT_ANSWERS, SUITES, WITH_ANSWERS
from prunelab.specs.resolve import ResolvedJob, recipes_of
from prunelab.specs.settings import RecipeSettings
from prunelab.specs.steps import ChannelsSettings, UnstructuredSettings
from prunelab.specs.tasks import TASK_RULES, TaskRules

QUESTION_KEYS = [
    key
    for key, field in ProbeSpec.model_fields.items()
    if WITH_ANSWERS in field.metadata or SHORT_ANSWERS in field.metadata
]


def refuse_unused_keys(spec: Spec, rules: TaskRules | None = None, suites: Container[str] = SUITES) -> None:
    refuse_unused(unused_keys(spec, rules, suites))


def unused_keys(spec: Spec, rules: TaskRules | None = None, suites: Container[str] = SUITES) -> dict[str, str]:
    """Return what each setting needs, for those that were given, have no effect, and are not harmless.

    Without `rules`, the kind of model is unknown, so only what the spec alone decides is found.
    """
    job = _resolved(spec, TASK_RULES["language"] if isinstance(spec, ProbeSpec) else rules, suites)
    needs = _needs(spec, job)
    given = spec.model_dump(include=set(needs), exclude_defaults=True)
    unused = {key: needs[key] for key in given if not _is_harmless(spec, key, job)}
    for recipe in job.recipes if job else ():
        if recipe.max_drop is not None and not getattr(recipe.steps[0], "refits", True):
            key = "steps.1.repair" if getattr(spec, "steps", None) else "repair"
            unused[key] = "a sparsity, since the search for --max-drop always repairs by least squares"
    return unused


def unused_with_any_model(spec: Spec) -> set[str]:
    """Return the unused keys that every kind of model which could run this spec has in common."""
    by_kind = []
    for rules in TASK_RULES.values() if isinstance(spec, PruneSpec | ShrinkSpec) else [None]:
        with suppress(InputError):  # This kind of model cannot run the spec.
            by_kind.append(set(unused_keys(spec, rules)))
    return set.intersection(*by_kind) if by_kind else set()


def needs_of(spec: Spec, rules: TaskRules | None = None) -> dict[str, str]:
    """Return what each setting needs, for all that would have no effect or be an error, given or not."""
    job = _resolved(spec, rules, SUITES)
    errors = {key: need.what for key, need in unmet_needs(spec, "job", job) if need.refusal} if job else {}
    return _needs(spec, job) | errors


def _resolved(spec: Spec, rules: TaskRules | None, suites: Container[str]) -> ResolvedJob | None:
    if rules is None:
        return None
    return ResolvedJob(spec, rules, recipes_of(spec, rules) if isinstance(spec, PruneSpec | ProbeSpec) else [], suites)


def _needs(spec: Spec, job: ResolvedJob | None) -> dict[str, str]:
    needs = {key: need.what for key, need in unmet_needs(spec, "spec", spec)}
    if job:
        needs |= {key: need.what for key, need in unmet_needs(spec, "job", job) if not need.refusal}
    if job and isinstance(spec, RecipeSettings):
        needs |= _unused_by_steps(job)
    if isinstance(spec, ProbeSpec) and spec.pruned:
        of_recipes = needs.keys() & RecipeSettings.model_fields.keys()
        needs |= dict.fromkeys(of_recipes, "--method, since --pruned is probed as it is")
    return needs


def _unused_by_steps(job: ResolvedJob) -> dict[str, str]:
    """Return the needs of the flat keys that are handed on to steps, for those that no step reads."""
    needs = dict.fromkeys(UnstructuredSettings.model_fields, "a language model's weights")
    needs |= dict.fromkeys(ChannelsSettings.model_fields, "channels to remove")
    for step in job.steps:
        unused = unused_in_step(step)
        for key in needs.keys() & type(step).model_fields.keys():
            if key in unused:
                needs[key] = unused[key]
            else:
                del needs[key]
    return needs


def _is_harmless(spec: Spec, key: str, job: ResolvedJob | None) -> bool:
    return any(isinstance(mark, Harmless) and mark.when(job) for mark in type(spec).model_fields[key].metadata)
