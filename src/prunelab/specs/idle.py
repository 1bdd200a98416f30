"""Find the flags and flat keys that would change nothing, and refuse them unless they are harmless."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from prunelab.errors import InputError, SpecError
from prunelab.specs.catalogue import DIGITS_MODEL, IN_MEMORY, OWN_ANSWERS, is_served
from prunelab.specs.jobs import (
    FinetuneSpec,
    Job,
    ProbeSpec,
    PruneSpec,
    RecipeSettings,
    ShrinkSpec,
    Spec,
    StudySpec,
    TextSettings,
)
from prunelab.specs.probing import ServerSettings
from prunelab.specs.recipes import Recipe
from prunelab.specs.steps import ChannelsSettings, DistilSpec, UnstructuredSettings
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES, TaskRules

Needs = dict[str, str]  # by key, what it would take for the setting to have an effect

SUITES = ("answers", "reasoning")
SHORT_ANSWER_KEYS = ("beams", "samples", "top_p")
QUESTION_KEYS = (*SHORT_ANSWER_KEYS, "choice_score", "demotion_rank", "language", "prompts")
SLURM_KEYS = tuple(key for key in Job.model_fields if key.startswith("slurm_"))
# With nothing to replace, decode or ask, the run is still exactly the one that the user described.
HARMLESS_KEYS = ("overwrite", "encoding", *ServerSettings.model_fields)
# These are harmless in a run that calibrates on nothing, so that one command line can compare magnitude with Wanda.
CALIBRATION_KEYS = ("calibration", "calibration_samples", "calibration_order", "window")


def refuse_idle_keys(spec: Spec, rules: TaskRules | None = None, suites: Container[str] = SUITES) -> None:
    """Without `rules`, only what would do nothing with any model is refused."""
    refuse(idle_keys(spec, rules, suites))


def refuse(needs: Needs) -> None:
    if needs:
        raise SpecError({key: f"would do nothing: it needs {need}. Drop it." for key, need in needs.items()})


def idle_keys(spec: Spec, rules: TaskRules | None = None, suites: Container[str] = SUITES) -> Needs:
    """Return the settings that were given, would do nothing, and are not harmless."""
    rules = TASK_RULES["language"] if isinstance(spec, ProbeSpec) else rules
    recipes = recipes_of(spec, rules) if rules and isinstance(spec, PruneSpec | ProbeSpec) else []
    harmless = set(HARMLESS_KEYS)
    if rules and isinstance(spec, PruneSpec | ProbeSpec) and not _reads_calibration(recipes):
        harmless |= set(CALIBRATION_KEYS)
    if any("calibration" in table for table in getattr(spec, "steps", [])):
        harmless.add("calibration")  # the job's is then only a default, which the user chose to replace
    needs = needs_of(spec, recipes, rules, suites)
    given = spec.model_dump(include=needs.keys() - harmless, exclude_defaults=True)
    return {key: needs[key] for key in given} | dict(_unused_repairs(spec, recipes))


def idle_with_any_model(spec: Spec) -> set[str]:
    """Return the idle keys that every kind of model which could run this spec has in common."""
    found = []
    for rules in TASK_RULES.values() if isinstance(spec, PruneSpec | ShrinkSpec) else [None]:
        with suppress(InputError):  # this kind of model cannot run the spec
            found.append(set(idle_keys(spec, rules)))
    return set.intersection(*found) if found else set()


def needs_of(
    spec: Spec, recipes: Sequence[Recipe] = (), rules: TaskRules | None = None, suites: Container[str] = SUITES
) -> Needs:
    """Return every setting that would do nothing, given or not. `suites` are those of a probe's questions."""
    needs = _of_any_job(spec)
    if isinstance(spec, PruneSpec | ProbeSpec) and rules:
        needs |= _of_steps(recipes) | _of_data(spec, recipes, rules)
    if isinstance(spec, ShrinkSpec) and rules:
        needs |= _of_shrinks_data(spec, rules)
    if isinstance(spec, ProbeSpec) and rules:
        needs |= _unless(any(suite in suites for suite in SUITES), "questions with answers", *QUESTION_KEYS)
        needs |= _unless("answers" in suites, "questions with short answers", *SHORT_ANSWER_KEYS)
    if isinstance(spec, ProbeSpec) and spec.pruned:
        needs |= {
            key: "--method, since --pruned is probed as it is" for key in needs if key in RecipeSettings.model_fields
        }
    return needs


def _reads_calibration(recipes: Sequence[Recipe]) -> bool:
    return any(step.reads_data for recipe in recipes for step in recipe.steps)


def _unused_repairs(spec: Spec, recipes: Sequence[Recipe]) -> Iterator[tuple[str, str]]:
    for recipe in recipes:
        if recipe.max_drop is not None and not getattr(recipe.steps[0], "refits", True):
            key = "steps.1.repair" if getattr(spec, "steps", None) else "repair"
            yield key, "a sparsity, since the search for --max-drop always repairs by least squares"


def may_be_table(spec: Spec) -> bool:
    """Whether its images may be listed in a table: a file, or one inside a folder."""
    return isinstance(spec.data, str) and Path(spec.data).is_absolute() and not spec.data.endswith(".parquet")


def _unless(applies: object, need: str, *keys: str) -> Needs:
    return {} if applies else dict.fromkeys(keys, need)


def _of_any_job(spec: Spec) -> Needs:
    needs = _unless(spec.slurm, "--slurm", *SLURM_KEYS)
    needs |= _unless(
        spec.model not in (DIGITS_MODEL, IN_MEMORY) and not Path(spec.model).is_absolute(),
        "a model from the hub",
        "revision",
    )
    match spec:
        case FinetuneSpec():
            needs |= _unless(may_be_table(spec), "a table of images as --data", "encoding", "columns")
        case StudySpec():
            needs |= _unless(may_be_table(spec), "a file of your own as --data", "encoding", "columns")
            needs |= _unless(spec.weights == "per-block", "--weights per-block", "least_width")
        case PruneSpec():
            needs |= _unless(spec.out, "--out", "overwrite")
            needs |= _unless(spec.perplexity, "--perplexity", "perplexity_windows")
        case ShrinkSpec():
            needs |= _unless(spec.out, "--out", "overwrite")
            needs |= _unless("distil" in spec.steps_to_use, "distil in --use", "distil_epochs")
            searching = ("use", "stock", "population", "iterations", "distil_epochs")
            needs |= _unless(not spec.steps, "a search, which listed steps take the place of", *searching)
        case ProbeSpec():
            needs |= _unless(spec.recovery, "--recovery", "beams", "samples", "top_p", "recovery_languages")
            needs |= _unless(
                any(map(is_served, spec.pruned_models)), "a GGUF file or URL as --pruned", *ServerSettings.model_fields
            )
    return needs


def _of_steps(recipes: Sequence[Recipe]) -> Needs:
    steps = [step for recipe in recipes for step in recipe.steps]
    needs = dict.fromkeys(UnstructuredSettings.model_fields, "a language model's weights")
    needs |= dict.fromkeys(ChannelsSettings.model_fields, "channels to remove")
    for step in steps:
        needs |= {key: need for key, need in step.idle().items() if key in needs}
    read = {key for step in steps for key in type(step).model_fields if key not in step.idle()}
    distils = any(isinstance(step, DistilSpec) for step in steps)
    needs = {key: need for key, need in needs.items() if key not in read}
    return needs | _unless(distils, "--distil-epochs", "distil_samples") | _unless(distils, "a method", "distil_epochs")


def _of_data(spec: PruneSpec | ProbeSpec, recipes: Sequence[Recipe], rules: TaskRules) -> Needs:
    if not rules.calibrates_on_text:
        searches = any(recipe.searches for recipe in recipes)
        read = (
            {"encoding", "columns"} if rules.reads_tables or rules.data == "recordings" or may_be_table(spec) else set()
        )
        read |= {"calibration"} if rules.reads_tables else set()
        needs = dict.fromkeys(TextSettings.model_fields.keys() - read, "a language model")
        return needs | _unless(searches, "method auto", "proxy_size")
    names = {step.calibration for recipe in recipes for step in recipe.steps if step.calibration}
    text, answers = names - {OWN_ANSWERS}, OWN_ANSWERS in names
    on_text, on_answers = "a method that calibrates on text", "method auto or --calibration answers"
    needs = _unless(spec.calibration in names, on_text, "calibration")
    needs |= _unless(text, on_text, "calibration_order") | _unless(answers, on_answers, "calibration_questions")
    needs |= _unless(names, "a method that reads data", "calibration_samples")
    if isinstance(spec, ProbeSpec):
        return needs | _unless(names, "a method that reads data", "window")
    needs |= _unless(names or spec.perplexity, "a method that reads data, or --perplexity", "window", "encoding")
    needs |= _unless(answers, on_answers, "columns", "answer_key")
    needs |= _unless(not spec.calibration_questions, "no --calibration-questions, which take its place", "data")
    return needs | dict.fromkeys(("test_size", "proxy_size", "calibration_size"), "a model that takes --data")


def _of_shrinks_data(spec: ShrinkSpec, rules: TaskRules) -> Needs:
    if rules.calibrates_on_text:
        return {"calibration_size": "another kind of model; a language model has --calibration-samples"}
    needs = dict.fromkeys(("calibration_samples", "window", "answer_key"), "a language model")
    reads_tables = rules.data != "images" or spec.calibration or may_be_table(spec)
    return needs | _unless(reads_tables, "a table of images as --data", "encoding", "columns")
