"""What the export key offers: the reports of a run, and each model that is in view."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from prunelab.report.jobs.shrink import gain_and_loss
from prunelab.report.text import without_interval
from prunelab.results.shrink import Point
from prunelab.runs.folder import Run
from prunelab.specs.catalogue import OWN_ANSWERS, SINGLE_FILES, format_of_type
from prunelab.specs.jobs import (
    ImageSettings,
    Job,
    ProbeSpec,
    PruneSpec,
    RecipeSettings,
    ShrinkSpec,
    Spec,
    StudySpec,
    TableSettings,
)
from prunelab.specs.load import derived_spec
from prunelab.specs.shrinking import point_spec
from prunelab.specs.steps import SearchSettings
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES
from prunelab.specs.values import SpecTable

REPORTS = {
    "html": "the report: one page with figures",
    "md": "the report as Markdown",
    "csv": "a row for each result or question",
    "json": "the result with its provenance",
    "png": "the figures",
    "pdf": "the figures, for a paper",
}


@dataclass(frozen=True)
class ModelExport:
    label: str
    spec_for: Callable[[str], Spec]  # from where it goes
    format: str = "safetensors"

    @property
    def usual_out(self) -> str:
        return "small" + next((ending for ending, name in SINGLE_FILES.items() if name == self.format), "")


def model_exports(spec: Spec, point: Point | None = None, run: Run | None = None) -> list[ModelExport]:
    """Return one for each model that the job makes. `point` is the one in hand of a shrink's `run`."""
    match spec:
        case ShrinkSpec() if point and run:
            label = without_interval(gain_and_loss(point.speedup, point.bytes_share, point.drop))
            return [ModelExport(label, partial(point_spec, spec, run.provenance, point.steps), spec.format)]
        case ShrinkSpec():
            return [ModelExport(f"the best that is {spec.budget_words}", partial(_with_out, spec), spec.format)]
        case PruneSpec():
            parts = [spec.structure, spec.method, spec.target, spec.quantise, *(step["step"] for step in spec.steps)]
            label = " ".join(str(each) for each in parts if each is not None)
            return [ModelExport(label, partial(_with_out, spec), _format_of(spec))]
        case StudySpec() if spec.structure == "channels" and spec.sparsity != "auto":
            return [ModelExport(f"channels auto {each:g}", partial(_of_study, spec, each)) for each in spec.sparsity]
        case ProbeSpec() if not spec.pruned:
            return _of_probe(spec)
    return []


def _with_out(spec: Spec, out: str) -> Spec:
    return derived_spec(spec.model_dump(), out=out)


def _format_of(spec: PruneSpec) -> str:
    implied = format_of_type(spec.quantise) if spec.quantise or spec.size else "safetensors"
    return spec.export_format or spec.file_format or implied


def _shared(spec: Spec, *tables: type[SpecTable]) -> dict[str, object]:
    return spec.model_dump(include={key for table in (Job, *tables) for key in table.model_fields})


def _of_study(spec: StudySpec, sparsity: float, out: str) -> Spec:
    shared = _shared(spec, TableSettings, ImageSettings, SearchSettings)
    return derived_spec(shared, kind="prune", data=spec.data, method="auto", sparsity=sparsity, out=out)


def _of_probe(spec: ProbeSpec) -> list[ModelExport]:
    def prune(settings: dict[str, object], out: str) -> Spec:
        return derived_spec(_shared(spec, RecipeSettings) | settings, kind="prune", out=out)

    typed: list[dict[str, object]]
    if spec.steps:
        typed = [{"steps": each.tables()} for each in spec.listed_recipes()]
    else:
        typed = [{"method": method, "sparsity": sparsity} for method, sparsity in spec.sweep]
    exports = []
    for place, recipe in enumerate(recipes_of(spec, TASK_RULES["language"])):
        settings = typed[place]
        if any(step.calibration == OWN_ANSWERS for step in recipe.steps):
            settings["calibration_questions"] = spec.calibration_questions or spec.data
        form = recipe.quantising.format if recipe.quantising else "safetensors"
        exports.append(ModelExport(recipe.label, partial(prune, settings), form))
    return exports
