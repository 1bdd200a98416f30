"""Check a spec against the model's config and tokenizer, before any weights are downloaded or loaded.

A run, `--dry-run` and `fetch` all begin here, so they refuse the same things.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from prunelab.data.questions.probe import load_sources, settings_of
from prunelab.errors import InputError
from prunelab.estimates.footprint import footprint_of, require_fit, workload_for
from prunelab.estimates.workload import Workload
from prunelab.exports.base import PlannedChanges, export_for
from prunelab.formats import BESIDE_DEFAULT, DEFAULT_FORMAT
from prunelab.hardware.devices import pick_device
from prunelab.jobs.context import Context
from prunelab.models.embedder_files import read_embedder_settings
from prunelab.models.kinds import language
from prunelab.models.kinds.detection import kind_of, task_of
from prunelab.models.loading import require_unquantised_config
from prunelab.models.source import Source, locate
from prunelab.results.machine import Footprint
from prunelab.specs.choices import DIGITS_MODEL, is_served
from prunelab.specs.inputs import inputs_of, shrink_inputs
from prunelab.specs.jobs import FinetuneSpec, ProbeSpec, PruneSpec, ShrinkSpec, Spec, StudySpec
from prunelab.specs.probing import SUITES
from prunelab.specs.recipes import Recipe
from prunelab.specs.resolve import format_of, recipes_of
from prunelab.specs.shrinking import sizes_for
from prunelab.specs.steps import STEPS
from prunelab.specs.tasks import TASK_RULES, TaskRules
from prunelab.specs.unused import QUESTION_KEYS, refuse_unused_keys
from prunelab.tasks.table import task_class


def check_run(context: Context) -> None:
    """Check a run that has not read any input yet. One that has begun goes on as it was accepted."""
    run, given = context.run, context.cache.given
    if run.pinned:
        return
    rules = check_model(context.spec, given.task if given else None)
    # A run that was stopped while it waited may come from a release that accepted its idle settings.
    if not any(run.path.glob("attempts/*/stop")):
        check_settings(context.spec, rules)
    if not given:
        check_fit(context.spec, rules, context.device, run.path.parent)


def check_spec(spec: Spec, *, downloads_data: bool = True) -> TaskRules:
    rules = check_model(spec)
    check_settings(spec, rules, downloads_data=downloads_data)
    return rules


def check_fit(spec: Spec, rules: TaskRules, device: torch.device, runs: Path) -> Workload | None:
    """Refuse a job that this machine is too small for. Return its workload, if it is of a kind that is estimated."""
    if is_served(spec.model):
        return None
    source = _without_weights(spec, spec.model, spec.revision) if rules.name == "language" else None
    if work := workload_for(spec, source, device):
        require_fit(work, runs, getattr(spec, "out", None))
    return work


def checked_footprint(spec: Spec, rules: TaskRules, runs: Path) -> Footprint | None:
    """Return what a dry run shows. A job for Slurm, or for a card that is not here, runs on another machine."""
    if spec.slurm or rules.name != "language":
        return None
    try:
        device = pick_device(spec.device.partition(",")[0])
    except InputError:
        return None
    work = check_fit(spec, rules, device, runs)
    return footprint_of(work) if work else None


def check_model(spec: Spec, task_in_memory: str | None = None) -> TaskRules:
    """Refuse a model that the job cannot take or export as asked. Return the rules of its kind."""
    is_remote = isinstance(spec, ProbeSpec) and is_served(spec.model)
    has_files = not task_in_memory and spec.model != DIGITS_MODEL and not is_remote
    source = _without_weights(spec, spec.model, spec.revision) if has_files else None
    rules = task_class(spec, source, task_in_memory).rules
    if source and rules.name == "embedder" and source.embedder_folder:
        read_embedder_settings(source.embedder_folder)
    if source and not isinstance(spec, ProbeSpec):
        require_unquantised_config(source)
    match spec:
        case FinetuneSpec():
            _require_task(spec.model, rules, ("image", "backbone"), "`finetune` fits image models")
        case StudySpec():
            takes = "`study` takes image models and language models"
            _require_task(spec.model, rules, ("image", "backbone", "language"), takes)
            spec.check_model(reads_text=rules.name == "language")
        case ProbeSpec():
            _check_probe(spec, source, rules)
        case PruneSpec():
            recipe, *_ = recipes_of(spec, rules)
            _check_recipes(spec, source, rules, [recipe], format_of(spec, recipe) if spec.out else None)
        case ShrinkSpec():
            # This refuses missing data, and the keys of another kind of model.
            shrink_inputs(spec, rules, sizes_for(spec, "examples"))
            for structure in filter(None, (STEPS[name].structure for name in spec.named_steps)):
                if structure not in rules.structures:
                    raise InputError(f"{rules.words.capitalize()} has no {structure} to remove. Drop it from --use.")
            _check_recipes(spec, source, rules, [], spec.format)
    return rules


def check_settings(spec: Spec, rules: TaskRules, *, downloads_data: bool = True) -> None:
    """Refuse the settings that would do nothing with this kind of model, or with a probe's data."""
    suites = set(SUITES)
    if isinstance(spec, ProbeSpec) and spec.model_dump(include=set(QUESTION_KEYS), exclude_defaults=True):
        data = load_sources(spec.data, replace(settings_of(spec), download=downloads_data))
        if not data.not_cached:  # A dry run downloads no data, and says that it has not seen such a source.
            suites = {questions.suite for questions in data.questions} | ({"context"} if spec.context else set())
    refuse_unused_keys(spec, rules, suites)


def _without_weights(spec: Spec, name: str, revision: str | None = None) -> Source:
    return locate(name, revision=revision, trust_remote_code=spec.trust_remote_code, weights=False)


def _require_task(name: str, rules: TaskRules, tasks: Sequence[str], remedy: str) -> None:
    if rules.name not in tasks:
        raise InputError(f"{name} is {rules.words}, and {remedy}. Use `shrink` or `prune` for it.")


def _check_probe(spec: ProbeSpec, source: Source | None, rules: TaskRules) -> None:
    takes = "`probe` asks language models"
    _require_task(spec.model, rules, ("language",), takes)
    pruned = [_without_weights(spec, name) for name in spec.pruned_models if not is_served(name)]
    for model in filter(None, [source, *pruned]):
        _require_task(model.name, TASK_RULES[task_of(model)], ("language",), takes)
        if kind_of(model).has_other_head:
            language.load_skeleton(model).require_token_head("a probe")
    _check_recipes(spec, source, rules, recipes_of(spec, rules), None)


def _check_recipes(
    spec: Spec, source: Source | None, rules: TaskRules, recipes: Sequence[Recipe], format_name: str | None
) -> None:
    """Refuse what the model's config rules out. `format_name` is that of the export, if there is one."""
    if format_name:
        export_for(BESIDE_DEFAULT if getattr(spec, "onnx", False) else format_name).require_setup(spec.dtype)
    if source is None or rules.name != "language":
        return
    structures = list(dict.fromkeys(structure for recipe in recipes for structure in recipe.structures))
    if "experts" in structures and not language.load_skeleton(source).moe_layers:
        raise InputError(
            f"{source.name} has no mixture of experts in a form that can be cut. Try --structure channels."
        )
    if format_name and format_name != DEFAULT_FORMAT:
        # Without its source, the model is checked for what its shapes tell, and no weight file is looked for.
        skeleton = replace(language.load_skeleton(source), tokenizer=language.load_tokenizer(source), source=None)
        skeleton.template = inputs_of(spec).template
        export_for(format_name).check(skeleton, PlannedChanges(structures=structures))
    for step in filter(None, (recipe.quantising for recipe in recipes)):
        export = export_for(step.format)
        config = language.load_config(source)
        if (step.type or export.format.schemes[0].name) not in export.rules(config).types:
            raise InputError(export.format.odd_rows(step.type, source.name, config.get_text_config().hidden_size))
