"""From a job's spec to its recipes. Flat flags and keys are sugar for a list of steps."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from prunelab.errors import InputError, SpecError, unknown_name
from prunelab.specs.catalogue import METHODS, OWN_ANSWERS, QUANTISED_TYPES
from prunelab.specs.jobs import ProbeSpec, PruneSpec, Spec
from prunelab.specs.needs import unmet_needs
from prunelab.specs.probing import SUITES
from prunelab.specs.problems import problems_of
from prunelab.specs.recipes import Recipe, check_order, refuse_unused_in_all
from prunelab.specs.step_bases import PruningSpec, StepSpec
from prunelab.specs.steps import STEPS, ChannelsSpec, DistilSpec, QuantiseSpec, UnstructuredSettings, UnstructuredSpec
from prunelab.specs.tasks import TaskRules

_UNTIL_DECLARED = {key: {"weights"} for key in ("pattern", "allocation", "block_sparsity", "include", "skip")}
_UNTIL_DECLARED |= {"repair": {"channels", "heads", "blocks", "experts"}, "widths": {"channels", "heads"}}
_UNTIL_DECLARED |= {"round_to": {"channels"}}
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

    def refuse_inapplicable(self) -> None:
        """Refuse a given setting that belongs to another structure or kind of model."""
        given, target = self.spec.model_dump(exclude_defaults=True), self.rules.words
        if self.recipes:
            structures = " and ".join(self.recipes[0].structures)
            target = f"the {structures} of {target}" if structures else "a model that is not pruned"
        for key, need in unmet_needs(self.spec, "job", self):
            if need.refusal and key in given:
                flag, model = key.replace("_", "-"), self.rules.words.capitalize()
                raise InputError(need.refusal.format(flag=flag, target=target, model=model))


def recipes_of(spec: PruneSpec | ProbeSpec, rules: TaskRules) -> list[Recipe]:
    """With the defaults that depend on the kind of model filled in. A prune has one; a probe has one a cell."""
    if spec.steps:
        recipes = spec.listed_recipes()
    elif isinstance(spec, ProbeSpec):
        recipes = [_zeros(spec, method, sparsity) for method, sparsity in spec.sweep]
    else:
        recipes = [_flat(spec, rules) if spec.prunes else Recipe((), "")]
    if isinstance(spec, PruneSpec):
        recipes = [_quantised(recipes[0], spec, rules)]
    recipes = [
        replace(each, steps=tuple(_completed(step, each, spec, rules) for step in each.steps)) for each in recipes
    ]
    if spec.steps:
        for variants in zip(*(recipe.steps for recipe in recipes), strict=True):
            refuse_unused_in_all(variants)
    if isinstance(spec, PruneSpec):
        _check_keys(spec, recipes[0], rules)
    return recipes


def calibration_size(spec: PruneSpec, rules: TaskRules) -> int:
    is_default = spec.calibration_size == PruneSpec.model_fields["calibration_size"].default
    return rules.calibration_size if is_default and rules.calibration_size else spec.calibration_size


def format_of(spec: PruneSpec, recipe: Recipe) -> str:
    """All that names or implies one must agree."""
    if not (asked := list(_formats_asked(spec, recipe))):
        return "safetensors"
    (first, chosen), *others = asked
    for flag, name in others:
        if name != chosen:
            raise InputError(f"{first} is for {chosen}, but {flag} is for {name}.{_remedy(flag, chosen)}")
    return chosen


def _formats_asked(spec: PruneSpec, recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Each flag that names or implies a format, with that format."""
    if spec.export_format:
        yield f"--format {spec.export_format}", spec.export_format
    if spec.file_format:
        yield f"--out {Path(spec.out or '').name}", spec.file_format
    if step := recipe.quantising:
        yield f"--quantise {step.type}" if step.type else "--size", step.format
    if spec.onnx:
        yield "--onnx", "safetensors"


def _remedy(flag: str, chosen: str) -> str:
    if flag == "--onnx":
        return " Use --format onnx in place of --onnx."
    return f" The types of {chosen} are {', '.join(QUANTISED_TYPES[chosen])}." if chosen in QUANTISED_TYPES else ""


def _quantised(recipe: Recipe, spec: PruneSpec, rules: TaskRules) -> Recipe:
    """With the step that the flags ask for. A GGUF file is in F16 unless they ask for less."""
    step = QuantiseSpec(type=spec.quantise, size=spec.size) if spec.quantise or spec.size else None
    if step:
        step = step.model_copy(update={"refit": False} if step.is_coarse and not spec.refit else {})
        check_order(step, recipe.steps)
    steps = (*recipe.steps, *filter(None, [step]))
    require_format(name := format_of(spec, replace(recipe, steps=steps)), rules)
    if not any(isinstance(each, QuantiseSpec) for each in steps):
        if name == "compressed-tensors":
            raise InputError("compressed-tensors holds quantised weights. Add --quantise W4A16 or W8A16.")
        steps += (QuantiseSpec(type="F16"),) * (name == "gguf")
    return Recipe(steps, recipe.label or (steps[0].label if steps else "unpruned"))


def require_format(name: str, rules: TaskRules) -> None:
    if name not in ("safetensors", *rules.formats):
        others = [f"{each} ({', '.join(QUANTISED_TYPES[each])})" for each in rules.formats]
        raise InputError(
            f"{rules.words.capitalize()} cannot go into {name}. Use {' or '.join([*others, 'safetensors'])}."
        )


def _flat(spec: PruneSpec, rules: TaskRules) -> Recipe:
    structure = spec.structure or rules.structures[0]
    if spec.max_drop is not None and (structure, rules.name) != ("channels", "image"):
        raise InputError("Here --max-drop takes an image classifier's channels. For all else, use `prunelab shrink`.")
    if structure not in rules.structures:
        raise InputError(f"{_is_pruned_by(rules)} Drop --structure {structure}.")
    methods = [
        each for each in METHODS[structure] if (structure, each) != ("channels", "auto") or rules.name == "image"
    ]
    if (method := spec.method or ("auto" if spec.max_drop is not None else methods[0])) not in methods:
        others = [each for each in rules.structures if method in METHODS[each] and each != structure]
        hint = f" Or add --structure {others[0]}." if others else ""
        raise InputError(f"For the {structure} of {rules.words}: {unknown_name('method', method, methods)}{hint}")
    if structure == "weights":
        return _zeros(spec, method, spec.target or 0.0)
    kind = STEPS[structure]
    settings = spec.model_dump(include=set(kind.model_fields) - {"calibration"}, exclude_none=True)
    try:
        return _distilled(kind.model_validate(settings | {"method": method, "sparsity": spec.target}), spec)
    except ValidationError as error:
        raise SpecError(problems_of(error, kind, {})) from None


def _is_pruned_by(rules: TaskRules) -> str:
    return f"{rules.words.capitalize()} is pruned by {', '.join(rules.structures[:-1])} or {rules.structures[-1]}."


def _zeros(spec: PruneSpec | ProbeSpec, method: str, sparsity: float) -> Recipe:
    settings = spec.model_dump(include=set(UnstructuredSettings.model_fields))
    return _distilled(UnstructuredSpec(method=method, sparsity=sparsity, **settings), spec)


def _distilled(step: StepSpec, spec: PruneSpec | ProbeSpec) -> Recipe:
    if not spec.distil_epochs:
        return Recipe((step,), step.label)
    distil = DistilSpec(epochs=spec.distil_epochs, calibration=step.usual_calibration, samples=spec.distil_samples)
    return Recipe((step, distil), step.label)


def _completed(step: StepSpec, recipe: Recipe, spec: PruneSpec | ProbeSpec, rules: TaskRules) -> StepSpec:
    filled: dict[str, object] = {}
    if isinstance(step, PruningSpec) and step.structure not in rules.structures:
        raise InputError(f"Step {step.name} does not take {rules.words}. {_is_pruned_by(rules)}")
    if isinstance(step, ChannelsSpec) and not step.keep:
        if step.method == "auto" and rules.name != "image":
            raise InputError(f"Method auto of step channels compares accuracy on images, and this is {rules.words}.")
        usual = rules.reconstructed_widths if step.reconstructs else "uniform"
        filled |= {"widths": step.widths or usual, "repair": step.chosen_repair}
        if recipe.quantising and step.round_to == 1:
            filled["round_to"] = recipe.quantising.width_multiple
    if isinstance(step, QuantiseSpec):
        require_format(step.format, rules)
    if isinstance(step, DistilSpec):
        filled["trains"] = step.trains or ("changed" if "weights" in recipe.structures else "blocks")
        if isinstance(spec, PruneSpec) and not rules.calibrates_on_text:
            filled["samples"] = step.samples or DISTIL_FACTOR * calibration_size(spec, rules)
        else:  # some more than the other steps read, for its development split
            filled["samples"] = step.samples or spec.calibration_samples + -(-spec.calibration_samples // 8)
    if rules.calibrates_on_text:
        if step.reads_data:
            filled["calibration"] = step.calibration or step.usual_calibration or spec.calibration
    elif rules.reads_tables:
        if step.reads_data and spec.calibration != PruneSpec.model_fields["calibration"].default:
            filled["calibration"] = step.calibration or spec.calibration
    elif step.calibration:
        raise SpecError({"calibration": f"{rules.words} is calibrated on its data. Drop it from step {step.name}."})
    return step.model_copy(update=filled)


def _check_keys(spec: PruneSpec, recipe: Recipe, rules: TaskRules) -> None:
    job = ResolvedJob(spec, rules, [recipe])
    if spec.data and job.is_language and OWN_ANSWERS not in job.calibrations:
        raise InputError("A language model is calibrated on --calibration text, not on --data.")
    job.refuse_inapplicable()
    if spec.max_drop is not None and rules.name != "image":  # until declared
        raise InputError(f"--max-drop does not apply to {rules.words}. Drop it.")
    for key, structures in _UNTIL_DECLARED.items():
        if not job.structures & structures and spec.model_dump(include={key}, exclude_defaults=True):
            raise InputError(f"--{key.replace('_', '-')} does not apply to {rules.words}. Drop it.")
    if not spec.data and not rules.calibrates_on_text:
        raise InputError(f"{rules.words.capitalize()} needs --data: {rules.data} to calibrate and test it on.")
    if spec.pad and "tokens" in recipe.structures:
        raise InputError("--pad is for stock loading, which no model with merged tokens has. Drop it.")
