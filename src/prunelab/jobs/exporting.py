"""The way of a job's model into the user's folder: a checked draft, published once its result is saved."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from prunelab.checkpoints import Checkpoints
from prunelab.exports.base import ROUNDS, PlannedChanges, RuntimeSetup
from prunelab.exports.formats import EXPORTS, export, weight_bytes
from prunelab.files import RECORD, Json, read_json
from prunelab.hardware.devices import HOST
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context, package_versions
from prunelab.models.base import Model
from prunelab.report.card import RUNTIME_ADVICE, loading_advice, pruning_summary, write_card
from prunelab.results.base import optional
from prunelab.results.finetune import FinetuneResult
from prunelab.results.prune import ExportResult, PruneCell, Published
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.destination import Destination
from prunelab.runs.single_file import SingleFile
from prunelab.specs.jobs import FinetuneSpec, PruneSpec, ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.sugar import format_of
from prunelab.steps.base import Scope
from prunelab.tasks.base import Task

R = TypeVar("R", PruneCell, FinetuneResult, ShrinkResult)
Exporting = PruneSpec | FinetuneSpec | ShrinkSpec


class PublishedAt(Published):
    out: str | None = optional()  # where the model went, if not to --out
    notes: tuple[str, ...] = ()


def destination_of(context: Context, spec: Exporting) -> Destination:
    assert spec.out is not None
    kind = SingleFile if not isinstance(spec, FinetuneSpec) and spec.file_format else Destination
    return kind(Path(spec.out), context.run.id, spec.overwrite)


def drafting(context: Context, spec: Exporting) -> AbstractContextManager[Path | None]:
    return destination_of(context, spec).drafting() if spec.out else nullcontext()


def exported(context: Context, spec: Exporting, identity: str, kind: type[R], prepare: Callable[[], Cell[R]]) -> R:
    """The result of the cell that `prepare` makes, whose `identity` is known beforehand, with its draft published."""
    if not spec.out:
        return context.cells.complete([prepare()])[0]
    destination, cells = destination_of(context, spec), context.cells

    # Looked for before the model is opened, since publishing may have begun to replace that very model.
    stored = Cell(identity, identity, kind, lambda checkpoints: prepare().compute(checkpoints), reusable=False)
    result = cells.find(stored)

    def publish(_: Checkpoints) -> PublishedAt:
        if getattr(result, "met", None) is not False:
            return PublishedAt(notes=tuple(destination.publish()))
        path, notes = destination.publish_without_replacing()
        if path == destination.out:
            return PublishedAt(notes=tuple(notes))
        note = f"The budget is not met, so {spec.out} is left as it was. The nearest model is in {path}."
        return PublishedAt(out=str(path), notes=(note,))

    publishing = Cell("export", "publish", PublishedAt, publish, reusable=False)
    if result is not None and not destination.is_written and cells.find(publishing) is None:
        cells.forget(stored)  # its draft has been deleted
        result = None
    if result is None:
        destination.check()
        if Path(spec.model) == destination.out:
            context.progress.announce(
                f"The export will replace the source model in {spec.out}, unless it fails its check or a budget. "
                "Stop the run to keep the source."
            )
        cell = prepare()

        def with_notes_and_warnings(checkpoints: Checkpoints) -> R:
            """An attempt that only publishes will not come across them again."""
            computed, said = cell.compute(checkpoints), context.progress
            notes, warnings = said.notes + computed.notes, said.warnings + computed.warnings
            return computed.model_copy(update={"notes": notes, "warnings": warnings})

        (result,) = cells.complete([replace(cell, compute=with_notes_and_warnings)])
    (published,) = cells.complete([publishing])
    for note in published.notes:
        context.progress.note(note)
    return result.model_copy(update={"out": published.out}) if published.out else result


def _formats(spec: PruneSpec, recipe: Recipe) -> list[str]:
    return [format_of(spec, recipe), *["onnx"] * spec.onnx] if spec.out else []


def check_formats(context: Context, spec: PruneSpec, recipe: Recipe, model: Model, scope: Scope) -> None:
    planned, formats = (
        PlannedChanges(scope.tensors, recipe.structures, scope.is_stock or spec.pad),
        _formats(spec, recipe),
    )
    for name in formats:
        for note in EXPORTS[name].check(model, planned):
            context.progress.note(note)
    if "safetensors" in formats:
        how = (
            f"stock {model.library}"
            if planned.is_stock
            else f"prunelab.load_pruned, and is unlikely to with stock {model.library}"
        )
        context.progress.note(f"The export will open with {how}.")


def write(
    context: Context,
    spec: PruneSpec,
    task: Task,
    recipe: Recipe,
    model: Model,
    draft: Path,
    record: Json,
    rounds: int = ROUNDS,
) -> ExportResult:
    """Checked, and timed in so many `rounds`. `record` says what was done to the model."""
    context.progress.stage("Exporting")
    # What the dense model's own record says of seen data stays true of the pruned one.
    seen = [passage for step in recipe.steps if step.calibration for passage in task.calibration_for(step).passages]
    record = record | {
        "run": context.run.id,
        "versions": package_versions(),
        "training": task.record.get("training", {}),
        "calibration_passages": list(dict.fromkeys(task.record.get("calibration_passages", []) + seen)),
    }
    formats, file_name = _formats(spec, recipe), Path(spec.out or "").name if spec.file_format else None
    setting, chosen = RuntimeSetup(context.device, context.progress, task.timed_batches, rounds), EXPORTS[formats[-1]]
    model.module.to(HOST)
    check = export(model, formats, draft, task.export_dtype, record, setting, file_name)
    saved, path = read_json(draft / RECORD), draft / (file_name or chosen.FILE)
    return ExportResult(
        bytes=weight_bytes(formats[0], draft, file_name),
        stock=not saved.get("needs_load_pruned"),
        loading=loading_advice(model.library, saved) if formats[0] == "safetensors" else RUNTIME_ADVICE[formats[0]],
        format=formats[0],
        checked=check.runtime is not None,
        check=check,
        speeds=chosen.speeds(task.original, model, path, setting) or None,
    )


def write_pruned(
    context: Context, spec: PruneSpec, task: Task, recipe: Recipe, model: Model, result: PruneCell, quality: str
) -> PruneCell:
    """Returns the result with its export."""
    with destination_of(context, spec).drafting() as draft:
        record = result.model_dump(include={"structure", "sparsity", "method"})
        written = write(context, spec, task, recipe, model, draft, record)
        is_folder, notes = written.format == "safetensors", written.check.notes if written.check else []
        pruned = result.pruned if is_folder else result.pruned.model_copy(update={"bytes": written.bytes})
        result = result.model_copy(
            update={"out": spec.out, "export": written, "pruned": pruned, "notes": result.notes + notes}
        )
        write_card(draft, spec, pruning_summary(result, quality), written.loading)
    return result
