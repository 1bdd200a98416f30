"""From a job's spec to its recipes. Flat flags and keys are sugar for a list of steps."""

from dataclasses import replace

from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.specs.catalogue import CHANNEL_METHODS, OWN_ANSWERS, WEIGHT_METHODS
from prunelab.specs.jobs import ProbeSpec, PruneSpec
from prunelab.specs.recipes import Recipe, refuse_idle
from prunelab.specs.steps import ChannelsSettings, ChannelsSpec, DistilSpec, StepSpec, ZerosSettings, ZerosSpec
from prunelab.specs.tasks import TASK_RULES, TaskRules

# Refused with the other structure. Any other idle setting is only warned of, since released scripts must run on.
OWN_KEYS = {
    "weights": ("pattern", "allocation", "block_sparsity", "include", "skip"),
    "channels": ("repair", "widths", "round_to", "pad"),
}


def recipes_of(spec: PruneSpec | ProbeSpec, rules: TaskRules) -> list[Recipe]:
    """With the defaults that depend on the kind of model filled in. A prune has one; a probe has one a cell."""
    if spec.steps:
        recipes = spec.listed_recipes()
    elif isinstance(spec, ProbeSpec):
        recipes = [_zeros(spec, method, sparsity) for method, sparsity in spec.sweep]
    else:
        recipes = [_flat(spec, rules)]
    recipes = [replace(each, steps=tuple(_completed(step, spec, rules) for step in each.steps)) for each in recipes]
    if spec.steps:
        for variants in zip(*(recipe.steps for recipe in recipes), strict=True):
            refuse_idle(variants)
    if isinstance(spec, PruneSpec):
        _check_keys(spec, recipes[0], rules)
    return recipes


def _flat(spec: PruneSpec, rules: TaskRules) -> Recipe:
    assert spec.method is not None
    structure = spec.structure or rules.structures[0]
    if structure not in rules.structures:
        raise InputError(
            f"{rules.words.capitalize()} is pruned by {rules.structures[0]}. Drop --structure {structure}."
        )
    methods = list(WEIGHT_METHODS if structure == "weights" else CHANNEL_METHODS)
    if structure == "channels" and rules.calibrates_on_text:
        methods.remove("auto")
    if spec.method not in methods:
        other = " Or add --structure channels." if structure == "weights" else ""
        raise InputError(f"For the {structure} of {rules.words}: {unknown_name('method', spec.method, methods)}{other}")
    if structure == "weights":
        return _zeros(spec, spec.method, spec.target or 0.0)
    settings = spec.model_dump(include=set(ChannelsSettings.model_fields))
    step = ChannelsSpec(method=spec.method, sparsity=spec.target, **settings)
    return Recipe((step,), step.label)


def _zeros(spec: PruneSpec | ProbeSpec, method: str, sparsity: float) -> Recipe:
    step = ZerosSpec(method=method, sparsity=sparsity, **spec.model_dump(include=set(ZerosSettings.model_fields)))
    distils = method == "auto" and spec.distil_epochs
    return Recipe(
        (step, DistilSpec(epochs=spec.distil_epochs, calibration=OWN_ANSWERS)) if distils else (step,), step.label
    )


def _completed(step: StepSpec, spec: PruneSpec | ProbeSpec, rules: TaskRules) -> StepSpec:
    filled: dict[str, str] = {}
    if rules.name not in step.tasks:
        raise InputError(f"Step {step.name} does not take {rules.words}, which is pruned by {rules.structures[0]}.")
    if isinstance(step, ChannelsSpec):
        if step.method == "auto" and rules.calibrates_on_text:
            raise InputError(f"Method auto of step channels compares accuracy on images, and this is {rules.words}.")
        usual = rules.reconstructed_widths if step.reconstructs else "uniform"
        filled |= {"widths": step.widths or usual, "repair": step.chosen_repair}
    if not rules.calibrates_on_text:
        if step.calibration:
            raise SpecError({"calibration": f"{rules.words} is calibrated on its data. Drop it from step {step.name}."})
    elif step.reads_data:
        filled["calibration"] = step.calibration or step.usual_calibration or spec.calibration
    return step.model_copy(update=filled)


def _check_keys(spec: PruneSpec, recipe: Recipe, rules: TaskRules) -> None:
    foreign = [key for other in TASK_RULES.values() if other != rules for key in other.own_keys]
    foreign += [key for structure, keys in OWN_KEYS.items() if structure not in recipe.structures for key in keys]
    given = spec.model_dump(exclude_defaults=True)
    if spec.data and rules.calibrates_on_text and all(step.calibration != OWN_ANSWERS for step in recipe.steps):
        raise InputError("A language model is calibrated on --calibration text, not on --data.")
    if unused := [key for key in foreign if key in given]:
        what = f"the {' and '.join(recipe.structures)} of {rules.words}"
        raise InputError(f"--{unused[0].replace('_', '-')} does not apply to {what}. Drop it.")
    if not spec.data and not rules.calibrates_on_text:
        raise InputError("An image model needs --data: images to calibrate and test it on.")
