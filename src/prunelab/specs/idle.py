"""Flags and flat keys that were given but would change nothing. Released scripts must run on, so they get a warning."""

from collections.abc import Container, Sequence
from pathlib import Path

from prunelab.specs.catalogue import DIGITS_MODEL, IN_MEMORY, OWN_ANSWERS, is_served
from prunelab.specs.jobs import FinetuneSpec, Job, ProbeSpec, PruneSpec, RecipeSettings, Spec, StudySpec, TextSettings
from prunelab.specs.probing import ServerSettings
from prunelab.specs.recipes import Recipe
from prunelab.specs.steps import ChannelsSettings, DistilSpec, ZerosSettings
from prunelab.specs.tasks import TaskRules

Needs = dict[str, str]  # by key, what it would take for the setting to have an effect


def idle_warnings(
    spec: Spec, recipes: Sequence[Recipe] = (), rules: TaskRules | None = None, suites: Container[str] = ()
) -> list[str]:
    needs, flags = needs_of(spec, recipes, rules, suites), dict[str, list[str]]()
    for key, value in spec.model_dump(include=set(needs), exclude_defaults=True).items():
        flags.setdefault(needs[key], []).append(f"--{'no-' * (value is False)}{key.replace('_', '-')}")
    return [f"Ignored: {', '.join(names)}. To have an effect, that needs {need}." for need, names in flags.items()]


def needs_of(
    spec: Spec, recipes: Sequence[Recipe] = (), rules: TaskRules | None = None, suites: Container[str] = ()
) -> Needs:
    """Of every setting that would do nothing, given or not. `suites` are those of a probe's questions."""
    needs = _of_any_job(spec)
    if isinstance(spec, PruneSpec | ProbeSpec) and rules:
        needs |= _of_steps(recipes) | _of_data(spec, recipes, rules)
    if isinstance(spec, ProbeSpec) and rules:
        needs |= _unless("answers" in suites, "questions with short answers", "beams", "samples", "top_p")
        needs |= _unless(suites, "questions with answers", "choice_score", "demotion_rank", "language", "prompts")
    if isinstance(spec, ProbeSpec) and spec.pruned:
        needs |= {
            key: "--method, since --pruned is probed as it is" for key in needs if key in RecipeSettings.model_fields
        }
    return needs


def may_be_table(spec: Spec) -> bool:
    """Whether its images may be listed in a table: a file, or one inside a folder."""
    return isinstance(spec.data, str) and Path(spec.data).is_absolute() and not spec.data.endswith(".parquet")


def _unless(applies: object, need: str, *keys: str) -> Needs:
    return {} if applies else dict.fromkeys(keys, need)


def _of_any_job(spec: Spec) -> Needs:
    needs = _unless(spec.slurm, "--slurm", *(key for key in Job.model_fields if key.startswith("slurm_")))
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
        case ProbeSpec():
            needs |= _unless(spec.recovery, "--recovery", "beams", "samples", "top_p", "recovery_languages")
            needs |= _unless(
                any(map(is_served, spec.pruned_models)), "a GGUF file or URL as --pruned", *ServerSettings.model_fields
            )
    return needs


def _of_steps(recipes: Sequence[Recipe]) -> Needs:
    steps = [step for recipe in recipes for step in recipe.steps]
    needs = dict.fromkeys(ZerosSettings.model_fields, "a language model's weights")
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
