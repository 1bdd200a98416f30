"""How a field declares that its setting has an effect only sometimes. Commands, `[[steps]]` and the bench read it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from prunelab.errors import SpecError
from prunelab.formats import BESIDE_DEFAULT, FORMATS, format_of_type, formats_for
from prunelab.specs.choices import BROAD_TEXT, DIGITS_MODEL, IN_MEMORY, OWN_ANSWERS, PRUNING_TEXT, USUAL_TEXT
from prunelab.specs.tasks import IN_BLOCKS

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
    return {key: need.what for key, need in unmet_needs(step, "step", step)}


def refuse_unused(needs: Mapping[str, str]) -> None:
    if needs:
        raise SpecError({key: f"would do nothing: it needs {need}. Drop it." for key, need in needs.items()})


def only_if(condition: Condition, kinds: tuple[str, ...] = ("prune",)) -> Needs:
    """Declare a flag that belongs to some structures or kinds of model, and is an error with any other."""
    return Needs("another structure or kind of model", job=condition, kinds=kinds, refusal=DOES_NOT_APPLY)


def only_for(*structures: str) -> Needs:
    """Declare a flag of `prune` that is an error unless one of these structures is pruned."""
    return only_if(lambda job: job.structures.intersection(structures))


def _may_be_table(spec: Any) -> bool:
    """Return whether the data may be a table: a file, or one that lists the images of a folder."""
    return isinstance(spec.data, str) and Path(spec.data).is_absolute() and not spec.data.endswith(".parquet")


def _may_read_table(job: Any) -> bool:
    reads_texts = job.rules.reads_tables and job.spec.calibration
    return job.rules.data != "images" or reads_texts or _may_be_table(job.spec)


def _reads_its_calibration(job: Any) -> bool:
    name = job.spec.calibration
    return not job.calibrations.isdisjoint((BROAD_TEXT, PRUNING_TEXT) if name == USUAL_TEXT else (name,))


def _takes_template(spec: Any) -> bool:
    name = spec.export_format or spec.file_format
    if spec.kind == "prune" and (spec.quantise or spec.size or spec.steps):
        name = name or format_of_type(next(iter(spec.types), None)).name
    return bool(name) and FORMATS[name].takes_template


def _is_from_hub(spec: Any) -> bool:
    return spec.model not in (DIGITS_MODEL, IN_MEMORY) and not Path(spec.model).is_absolute()


# The needs of the fields in jobs.py follow. First come those that the spec alone decides.
SLURM = Needs("--slurm", spec=lambda spec: spec.slurm)
OUT = Needs("--out", spec=lambda spec: spec.out)
TYPE_FOR_EACH_TENSOR = Needs(
    "--size, or a preset as --quantise",
    spec=lambda spec: spec.size or not set(spec.types).isdisjoint(format_of_type(None).presets),
)
TAKES_TEMPLATE = Needs("a GGUF export", spec=_takes_template)
PERPLEXITY = Needs("--perplexity", spec=lambda spec: spec.perplexity)
HUB_MODEL = Needs("a model from the hub", spec=_is_from_hub)
OWN_FILE = Needs("a table or other file of your own as --data", spec=_may_be_table, kinds=("finetune", "study"))
DISTIL_IN_USE = Needs("distil in --use", spec=lambda spec: "distil" in spec.steps_to_use)

# These depend on the kind of model.
LANGUAGE_MODEL = Needs("a language model", job=lambda job: job.is_language)
OTHER_MODEL = Needs("a model that takes --data", job=lambda job: not job.is_language)
OTHER_MODEL_TO_SHRINK = replace(OTHER_MODEL, what="another kind of model; a language model has --calibration-samples")
TEXT_MODEL = Needs("a model that reads text", job=lambda job: job.is_language or job.rules.reads_tables)
IMAGE_TABLE = Needs("a table of images as --data", job=_may_read_table, kinds=("prune", "shrink"))
MIXED_TYPES = Needs("a language model", job=lambda job: any(entry.mixes_types for entry in formats_for(job.rules.name)))
ONLY_LANGUAGE = only_if(lambda job: job.is_language)
ONLY_IMAGES = only_if(lambda job: job.rules.name == "image", kinds=())
ONLY_TEXT = replace(TEXT_MODEL, refusal="{model} is calibrated on its --data. Drop --calibration.")
ONLY_WITH_SECOND_FORMAT = only_if(lambda job: FORMATS[BESIDE_DEFAULT] in formats_for(job.rules.name))

# These depend on the steps.
DISTIL_STEP = Needs("--distil-epochs", job=lambda job: any(step.name == "distil" for step in job.steps))
PRUNING_TO_DISTIL = replace(DISTIL_STEP, what="a method")
AUTO_SEARCH = Needs("method auto", job=lambda job: job.recipes[0].searches)
ONLY_WITH_WIDTHS = only_if(lambda job: job.structures.intersection(IN_BLOCKS) or job.recipes[0].quantising)

# These depend on what the steps of a language model calibrate on.
CALIBRATED = Needs("a method that reads data", job=lambda job: job.calibrations)
CALIBRATED_PROBE = replace(CALIBRATED, kinds=("probe",))
CALIBRATED_ON_TEXT = Needs("a method that calibrates on text", job=lambda job: job.calibrations - {OWN_ANSWERS})
CALIBRATED_ON_IT = Needs(
    CALIBRATED_ON_TEXT.what,
    job=lambda job: not job.is_language or _reads_its_calibration(job),
)
CALIBRATED_ON_ANSWERS = Needs(
    "method auto or --calibration answers",
    job=lambda job: not job.is_language or OWN_ANSWERS in job.calibrations,
)
QUESTIONS_TO_READ = replace(CALIBRATED_ON_ANSWERS, kinds=("prune",))
TEXT_TO_READ = Needs(
    "a method that reads data, or --perplexity",
    job=lambda job: not job.is_language or job.calibrations or job.spec.perplexity,
    kinds=("prune",),
)
NO_OTHER_QUESTIONS = Needs(
    "no --calibration-questions, which take its place",
    job=lambda job: not job.is_language or not job.spec.calibration_questions,
)
# One command line can then compare magnitude, which calibrates on nothing, with Wanda.
HARMLESS_UNCALIBRATED = Harmless(lambda job: not any(step.reads_data for step in job.steps))
# The job's calibration is then only a default, which the user chose to replace. Saved specs name the usual text.
HARMLESS_REPLACED = Harmless(
    lambda job: job.spec.calibration == PRUNING_TEXT or any("calibration" in table for table in job.spec.steps)
)
