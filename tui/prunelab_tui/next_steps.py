"""What can follow a job: the export of its models and reports, and the jobs that go on from its result."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from textual.app import App

from prunelab.errors import InputError
from prunelab.files import Json, user_path
from prunelab.formats import DEFAULT_FORMAT, FORMATS, format_of_type
from prunelab.report import formats as reports
from prunelab.report.jobs.shrink import gain_and_loss
from prunelab.report.text import without_interval
from prunelab.results.jobs import FinetuneResult, JobResult
from prunelab.results.prune import PruneResult
from prunelab.results.shrink import Candidate, ShrinkResult
from prunelab.runs.folder import Run
from prunelab.specs import settings
from prunelab.specs.choices import BUILT_IN, OWN_ANSWERS, is_served
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ShrinkSpec, Spec, StudySpec
from prunelab.specs.load import derived_spec
from prunelab.specs.resolve import recipes_of
from prunelab.specs.settings import Job
from prunelab.specs.shrinking import candidate_spec
from prunelab.specs.steps import SearchSettings
from prunelab.specs.tasks import TASK_RULES
from prunelab.specs.values import SpecTable
from prunelab_tui.dialogs import Ask, notify, pick

EXPORT, REPORT = "export", "report"


@dataclass(frozen=True)
class NextStep:
    about: str
    values: Json | None = None  # of the job that it sets the bench to


@dataclass(frozen=True)
class ModelExport:
    label: str
    spec_for: Callable[[str], Spec]  # It takes the path to export to.
    format: str = DEFAULT_FORMAT


def model_exports(spec: Spec, candidate: Candidate | None = None, run: Run | None = None) -> list[ModelExport]:
    """Return an export for each model that a job makes, or for one candidate of a shrink's `run`."""
    match spec:
        case ShrinkSpec() if candidate and run:
            label = without_interval(gain_and_loss(candidate))
            return [ModelExport(label, partial(candidate_spec, spec, run.provenance, candidate.steps), spec.format)]
        case ShrinkSpec():
            return [ModelExport(f"the best that is {spec.budget_words}", _with_out(spec.model_dump()), spec.format)]
        case PruneSpec():
            parts = [spec.structure, spec.method, spec.target, spec.quantise, *(step["step"] for step in spec.steps)]
            label = " ".join(str(part) for part in parts if part is not None)
            implied = (
                format_of_type(next(iter(spec.types), None)).name if spec.quantise or spec.size else DEFAULT_FORMAT
            )
            return [ModelExport(label, _with_out(spec.model_dump()), spec.export_format or spec.file_format or implied)]
        case StudySpec() if spec.structure == "channels" and spec.sparsity != "auto":
            shared = _settings(spec, Job, settings.TableSettings, settings.ImageSettings, SearchSettings)
            shared |= {"kind": "prune", "data": spec.data, "method": "auto"}
            return [ModelExport(f"channels auto {s:g}", _with_out(shared | {"sparsity": s})) for s in spec.sparsity]
        case ProbeSpec() if not spec.pruned:
            return _probe_exports(spec)
    return []


def _settings(spec: Spec, *tables: type[SpecTable]) -> Json:
    return spec.model_dump(include={key for table in tables for key in table.model_fields})


def _with_out(values: Json) -> Callable[[str], Spec]:
    return lambda out: derived_spec(values, out=out)


def _probe_exports(spec: ProbeSpec) -> list[ModelExport]:
    as_typed: list[Json]
    if spec.steps:
        as_typed = [{"steps": recipe.tables()} for recipe in spec.listed_recipes()]
    else:
        as_typed = [{"method": method, "sparsity": sparsity} for method, sparsity in spec.sweep]
    shared = _settings(spec, Job, settings.RecipeSettings) | {"kind": "prune"}
    exports = []
    for recipe, values in zip(recipes_of(spec, TASK_RULES["language"]), as_typed, strict=True):
        if any(step.calibration == OWN_ANSWERS for step in recipe.steps):
            values["calibration_questions"] = spec.calibration_questions or spec.data
        form = recipe.quantising.format if recipe.quantising else DEFAULT_FORMAT
        exports.append(ModelExport(recipe.label, _with_out(shared | values), form))
    return exports


def next_steps(spec: Spec, result: JobResult) -> dict[str, NextStep]:
    shared_keys = {"model", "data", "finetune", "device", *settings.TableSettings.model_fields}
    shared = spec.model_dump(include=shared_keys, exclude_none=True)
    if isinstance(result, FinetuneResult):
        shared["model"] = result.out
    steps: dict[str, NextStep] = {}
    if isinstance(result, FinetuneResult) or (isinstance(spec, StudySpec) and spec.structure == "channels"):
        steps["shrink this"] = NextStep("meet a budget", shared | {"kind": "shrink", "max_drop": 0.02})
        by_hand = {"kind": "prune", "method": "reconstruct", "sparsity": 0.5}
        steps["prune this"] = NextStep("choose the method and share yourself", shared | by_hand)
    if isinstance(spec, ProbeSpec) and not is_served(spec.model):
        shrink = {"kind": "shrink", "data": spec.data[0], "size": 0.7}
        steps["shrink this"] = NextStep("meet a budget, judged on this data", shared | shrink)
    if probe := _probe_values(spec, result):
        steps["probe this"] = NextStep("see what it lost on your questions or prompts", shared | probe)
    if model_exports(spec):
        steps[EXPORT] = NextStep("save the model")
    return steps | {REPORT: NextStep("write one page with the figures")}


def _probe_values(spec: Spec, result: JobResult) -> Json | None:
    is_language_prune = isinstance(result, PruneResult) and result.test_size is None
    is_language_shrink = isinstance(result, ShrinkResult) and result.examples in ("questions", "prompts")
    if not (is_language_prune or is_language_shrink):
        return None
    probe = {"kind": "probe", "data": [spec.data or BUILT_IN]}
    if out := getattr(result, "out", None):
        return probe | {"pruned": out}
    if not isinstance(spec, PruneSpec):
        return None  # A shrink's model must be exported first.
    recipe, *_ = recipes_of(spec, TASK_RULES["language"])
    return probe | _settings(spec, settings.TextSettings) | {"steps": recipe.tables()}


async def ask_export(app: App[Any], models: list[ModelExport], whose: str, finished: Run | None) -> Spec | None:
    """Ask what to export. Write it if it is a report of `finished`, and for a model return the spec that exports it."""
    by_name = {f"model: {model.label}": model for model in models}
    offers = dict.fromkeys(by_name, whose) | (reports.REPORT_FORMATS if finished else {})
    if not offers:
        raise InputError("This job makes no model to export, and no finished run is in view.")
    about = "What should be saved?" + (f" The reports are of run {finished.id}." if finished else "")
    chosen = next(iter(offers)) if len(offers) == 1 else await pick(app, "export", about, offers)
    if model := by_name.get(chosen or ""):
        about = f"The {chosen}, {whose}. Give a new file or folder; it is built and tested first."
        usual_out = f"small{FORMATS[model.format].ending}"
        out = await app.push_screen_wait(Ask("export to", about, usual_out, check=model.spec_for))
        return model.spec_for(out) if out else None
    if chosen and finished:
        await save_report(app, finished, chosen)
    return None


async def save_report(app: App[Any], run: Run, form: str) -> None:
    about = f"The {form} report of run {run.id}. Give a new file."
    if out := await app.push_screen_wait(Ask("export to", about, f"prunelab-{run.id}.{form}")):
        files = await asyncio.to_thread(reports.write_report, run, user_path(out), form)
        notify(app, f"Wrote {', '.join(str(path.absolute()) for path in files)}")
