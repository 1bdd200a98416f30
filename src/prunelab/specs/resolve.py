"""Turn a job's flags into recipes of steps, and fill in the defaults that depend on the kind of model."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.files import Json
from prunelab.formats import BESIDE_DEFAULT, DEFAULT_FORMAT, FORMATS, either, formats_for
from prunelab.specs.choices import BROAD_TEXT, METHODS, OWN_ANSWERS, PRUNING_TEXT, USUAL_TEXT
from prunelab.specs.jobs import ProbeSpec, PruneSpec, Spec
from prunelab.specs.needs import unmet_needs, unused_in_step
from prunelab.specs.probing import SUITES
from prunelab.specs.quantising import QuantiseSpec
from prunelab.specs.recipes import Recipe, check_order, listed_recipes, refuse_unused_in_all, with_float_type
from prunelab.specs.step_bases import PruningSpec, StepSpec
from prunelab.specs.steps import STEPS, ChannelsSpec, DistilSpec, UnstructuredSpec
from prunelab.specs.tasks import TaskRules
from prunelab.specs.values import validated

DISTIL_FACTOR = 8  # times the calibration's images or texts


@dataclass(frozen=True)
class ResolvedJob:
    """A job once its kind of model is known, which is what `Needs(job=...)` is given."""

    spec: Spec
    rules: TaskRules
    recipes: Sequence[Recipe] = ()  # none for a job that lists no steps of its own
    suites: Container[str] = SUITES  # those of a probe's questions

    @property
    def steps(self) -> list[StepSpec]:
        return [step for recipe in self.recipes for step in recipe.steps]

    @property
    def structures(self) -> set[str]:
        return {step.structure for step in self.steps if step.structure}

    @property
    def calibrations(self) -> set[str]:
        """The names of the data that its steps calibrate on."""
        return {step.calibration for step in self.steps if step.calibration}

    @property
    def is_language(self) -> bool:
        return self.rules.calibrates_on_text

    def check_settings(self) -> None:
        """Refuse a given setting that belongs to another structure or kind of model, and missing data."""
        given, target = self.spec.model_dump(exclude_defaults=True), self.rules.words
        model = self.rules.words.capitalize()
        if self.recipes:
            structures = " and ".join(self.recipes[0].structures)
            target = f"the {structures} of {target}" if structures else "a model that is not pruned"
        for key, need in unmet_needs(self.spec, "job", self):
            if need.refusal and key in given:
                raise InputError(need.refusal.format(flag=key.replace("_", "-"), target=target, model=model))
        if not self.spec.data and not self.is_language:
            raise InputError(f"{model} needs --data: {self.rules.data} to calibrate and test it on.")


def recipes_of(spec: PruneSpec | ProbeSpec, rules: TaskRules, width_multiple: int = 1) -> list[Recipe]:
    """Return a probe's recipe for each cell, or a prune's for each type. It has one unless it names several types.

    `width_multiple` is what the format wants of this model's widths, if it is to be quantised.
    """
    if isinstance(spec, ProbeSpec):
        swept = (_flagged_recipe(spec, UnstructuredSpec, method, sparsity) for method, sparsity in spec.sweep)
        recipes, size = spec.listed_recipes() if spec.steps else list(swept), spec.calibration_samples
    else:
        flagged = _flagged_prune(spec, rules) if spec.prunes and not spec.steps else Recipe((), "")
        pruning = spec.listed_recipes()[0] if spec.steps else flagged
        types: Sequence[str | None] = [*spec.types] or [None]
        recipes = _knowing_each_other([_with_quantise(pruning, spec, name, rules) for name in types])
        size = spec.calibration_samples if rules.calibrates_on_text else calibration_size(spec, rules)
    recipes = [_with_defaults(recipe, rules, spec.calibration, size, width_multiple) for recipe in recipes]
    if spec.steps:
        _refuse_unused(recipes)
    if isinstance(spec, ProbeSpec):
        return recipes
    _check_keys(spec, recipes, rules)
    return _knowing_each_other(recipes)


def _knowing_each_other(recipes: list[Recipe]) -> list[Recipe]:
    all_types = tuple(filter(None, (recipe.quantising for recipe in recipes))) if len(recipes) > 1 else ()
    return [replace(recipe, all_types=all_types) for recipe in recipes]


def recipe_of(tables: Sequence[Json], rules: TaskRules, calibration: str, size: int) -> Recipe:
    """Return the recipe that `tables` list. `calibration` and `size` serve the steps that set none of their own."""
    if not tables:
        return Recipe((), "unpruned")
    recipe = _with_defaults(listed_recipes(tables, [], sweeps=False)[0], rules, calibration, size)
    _refuse_unused([recipe])
    return recipe


def _refuse_unused(recipes: Sequence[Recipe]) -> None:
    for variants in zip(*(recipe.steps for recipe in recipes), strict=True):
        refuse_unused_in_all(variants)


def calibration_size(spec: PruneSpec, rules: TaskRules) -> int:
    is_default = spec.calibration_size == PruneSpec.model_fields["calibration_size"].default
    return rules.calibration_size if is_default and rules.calibration_size else spec.calibration_size


def format_of(spec: PruneSpec, recipe: Recipe) -> str:
    """Return the export's format. All the flags that name or imply one must agree."""
    by_flag = {f"--format {spec.export_format}": spec.export_format}
    by_flag[f"--out {Path(spec.out or '').name}"] = spec.file_format
    if step := recipe.quantising:
        by_flag[f"--quantise {step.type}" if step.type else "--size"] = step.format
    if spec.onnx:
        by_flag["--onnx"] = DEFAULT_FORMAT
    asked = [(flag, name) for flag, name in by_flag.items() if name]
    first_flag, chosen = asked[0] if asked else ("", DEFAULT_FORMAT)
    for flag, name in asked:
        if name != chosen:
            raise InputError(f"{first_flag} is for {chosen}, but {flag} is for {name}.{_remedy(flag, chosen)}")
    return chosen


def _remedy(flag: str, chosen: str) -> str:
    if flag == "--onnx":
        return f" Use --format {BESIDE_DEFAULT} in place of --onnx."
    types = FORMATS[chosen].types
    return f" The types of {chosen} are {', '.join(types)}." if types else ""


def require_format(name: str, rules: TaskRules) -> None:
    allowed = formats_for(rules.name)
    if name != DEFAULT_FORMAT and FORMATS[name] not in allowed:
        choices = [f"{entry.name} ({', '.join(entry.types)})" for entry in allowed] + [DEFAULT_FORMAT]
        raise InputError(f"{rules.words.capitalize()} cannot go into {name}. Use {' or '.join(choices)}.")


def _flagged_quantise(spec: PruneSpec, type_name: str | None) -> QuantiseSpec:
    step = QuantiseSpec(type=type_name, size=spec.size)
    given = {"refit": None if spec.refit else False, "skip": spec.skip or None, "embedding_type": spec.embedding_type}
    unused = unused_in_step(step)  # Of several types, a flag may be meant for only some.
    return step.model_copy(
        update={key: value for key, value in given.items() if value is not None and key not in unused}
    )


def _with_quantise(recipe: Recipe, spec: PruneSpec, type_name: str | None, rules: TaskRules) -> Recipe:
    """Add the `quantise` step that the flags ask for, or else the one to the format's float type if it has one."""
    steps = list(recipe.steps)
    if spec.quantise or spec.size:
        step = _flagged_quantise(spec, type_name)
        check_order(step, steps)
        steps.append(step)
    recipe = replace(recipe, steps=tuple(steps))
    chosen = FORMATS[format_of(spec, recipe)]
    require_format(chosen.name, rules)
    if chosen.needs_quantising and not recipe.quantising:
        raise InputError(f"{chosen.name} holds quantised weights. Add --quantise {either(reversed(chosen.types))}.")
    steps = with_float_type(steps, chosen)
    return Recipe(tuple(steps), recipe.label or (steps[0].label if steps else "unpruned"))


def _flagged_prune(spec: PruneSpec, rules: TaskRules) -> Recipe:
    """Return the recipe for --structure and --method, or for their defaults with this kind of model."""
    structure = spec.structure or rules.structures[0]
    if spec.max_drop is not None and (structure, rules.name) != ("channels", "image"):
        raise InputError("Here --max-drop takes an image classifier's channels. For all else, use `prunelab shrink`.")
    if structure not in rules.structures:
        raise InputError(f"{_is_pruned_by(rules)} Drop --structure {structure}.")
    methods = list(METHODS[structure])
    if structure == "channels" and rules.name != "image":
        methods.remove("auto")
    method = spec.method or ("auto" if spec.max_drop is not None else methods[0])
    if method not in methods:
        others = [other for other in rules.structures if method in METHODS[other] and other != structure]
        hint = f" Or add --structure {others[0]}." if others else ""
        raise InputError(f"For the {structure} of {rules.words}: {unknown_name('method', method, methods)}{hint}")
    kind = UnstructuredSpec if structure == "weights" else STEPS[structure]
    return _flagged_recipe(spec, kind, method, spec.target)


def _is_pruned_by(rules: TaskRules) -> str:
    return f"{rules.words.capitalize()} is pruned by {either(rules.structures)}."


def _flagged_recipe(spec: PruneSpec | ProbeSpec, kind: type[StepSpec], method: str, sparsity: float | None) -> Recipe:
    """Return one pruning step with the job's flags as its settings, and then distillation if they ask for it."""
    settings = spec.model_dump(include=set(kind.model_fields) - {"calibration", "samples"}, exclude_none=True)
    step = validated(kind, settings | {"method": method, "sparsity": sparsity})
    if not spec.distil_epochs:
        return Recipe((step,), step.label)
    distil = DistilSpec(epochs=spec.distil_epochs, calibration=step.usual_calibration, samples=spec.distil_samples)
    return Recipe((step, distil), step.label)


def _with_defaults(recipe: Recipe, rules: TaskRules, calibration: str, size: int, multiple: int = 1) -> Recipe:
    steps = (
        step.model_copy(update=_defaults(step, recipe, rules, calibration, size, multiple)) for step in recipe.steps
    )
    return replace(recipe, steps=tuple(steps))


def _defaults(step: StepSpec, recipe: Recipe, rules: TaskRules, calibration: str, size: int, multiple: int) -> Json:
    """Return the settings that a step gets from its job and kind of model, or refuse a step that does not suit."""
    defaults: Json = {}
    # Several types share the steps before them, which must suit them all.
    types = recipe.all_types or tuple(filter(None, [recipe.quantising]))
    if isinstance(step, PruningSpec) and step.structure not in rules.structures:
        raise InputError(f"Step {step.name} does not take {rules.words}. {_is_pruned_by(rules)}")
    if isinstance(step, ChannelsSpec) and not step.keep:
        if step.method == "auto" and rules.name != "image":
            raise InputError(f"Method auto of step channels compares accuracy on images, and this is {rules.words}.")
        widths = rules.reconstructed_widths if step.reconstructs else "uniform"
        defaults |= {"widths": step.widths or widths, "repair": step.chosen_repair}
        if types and step.round_to == 1:
            defaults["round_to"] = max(multiple, *(each.width_multiple for each in types))
    if isinstance(step, QuantiseSpec):
        require_format(step.format, rules)
    if isinstance(step, DistilSpec):
        defaults["trains"] = step.trains or ("changed" if "weights" in recipe.structures else "blocks")
        # On text, it reads an eighth more than the other steps, for its development split.
        samples = size + math.ceil(size / 8) if rules.calibrates_on_text else DISTIL_FACTOR * size
        defaults["samples"] = step.samples or samples
    if rules.calibrates_on_text:
        if step.reads_data:
            defaults["calibration"] = step.calibration or step.usual_calibration or calibration
            if defaults["calibration"] == USUAL_TEXT:
                defaults["calibration"] = BROAD_TEXT if any(each.reads_data for each in types) else PRUNING_TEXT
    elif rules.reads_tables:
        if step.reads_data and calibration not in (USUAL_TEXT, PRUNING_TEXT):
            defaults["calibration"] = step.calibration or calibration
    elif step.calibration:
        raise SpecError({"calibration": f"{rules.words} is calibrated on its data. Drop it from step {step.name}."})
    return defaults


def _check_keys(spec: PruneSpec, recipes: Sequence[Recipe], rules: TaskRules) -> None:
    job = ResolvedJob(spec, rules, recipes)
    if spec.data and job.is_language and OWN_ANSWERS not in job.calibrations:
        raise InputError("A language model is calibrated on --calibration text, not on --data.")
    job.check_settings()
    if spec.pad and "tokens" in job.structures:
        raise InputError("--pad is for stock loading, which no model with merged tokens has. Drop it.")
