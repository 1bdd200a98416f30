"""What the export key offers, and the spec that exports a run's model."""

from prunelab.errors import InputError
from prunelab.specs.catalogue import OWN_ANSWERS
from prunelab.specs.jobs import ImageSettings, Job, ProbeSpec, PruneSpec, RecipeSettings, ShrinkSpec, Spec, StudySpec
from prunelab.specs.load import load_spec
from prunelab.specs.steps import SearchSettings

OFFERS = {
    "html": "report: one page with figures",
    "md": "report as Markdown",
    "csv": "a row for each cell or question",
    "json": "the result with its provenance",
    "png": "the figures",
    "pdf": "the figures, for a paper",
    "model": "prune with these settings and save the model",
}


def exporting_spec(spec: Spec, sparsity: float, out: str) -> Spec:
    """A prune that saves what `spec` looked at. From a sweep it takes the first method, at `sparsity`."""
    if isinstance(spec, PruneSpec | ShrinkSpec):
        return load_spec(spec.model_dump(), out=out)
    shared = spec.model_dump(
        include={key for table in (Job, RecipeSettings, ImageSettings, SearchSettings) for key in table.model_fields}
    )
    if isinstance(spec, StudySpec) and spec.structure != "channels":
        raise InputError(f"A study of {spec.structure} exports no model. Use prune or shrink for that.")
    if isinstance(spec, StudySpec):
        return load_spec(shared, kind="prune", data=spec.data, method="auto", sparsity=sparsity, out=out)
    if isinstance(spec, ProbeSpec) and spec.steps:
        recipes = spec.listed_recipes()
        recipe = min(
            recipes, key=lambda each: abs(next((step.target or 0 for step in each.pruning[::-1]), 0) - sparsity)
        )
        answers = any(
            OWN_ANSWERS in (step.calibration, step.usual_calibration, spec.calibration) for step in recipe.steps
        )
        questions = spec.calibration_questions or (spec.data if answers else [])
        return load_spec(shared, kind="prune", steps=recipe.tables(), calibration_questions=questions, out=out)
    if not isinstance(spec, ProbeSpec) or not spec.sweep:
        raise InputError("This job's model is already a folder, so there is nothing to export.")
    method, swept = min(spec.sweep, key=lambda pair: abs(pair[1] - sparsity))
    questions = spec.calibration_questions or (spec.data if method == "auto" else [])
    return load_spec(shared, kind="prune", method=method, sparsity=swept, calibration_questions=questions, out=out)
