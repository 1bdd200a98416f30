"""Exporting a job's model: it is written to a draft and checked there, and published once the result is saved."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from prunelab.checkpoints import Checkpoints
from prunelab.exports.base import PlannedChanges, RuntimeSetup, export, export_for
from prunelab.exports.side_files import card_metadata
from prunelab.files import RECORD, Json, read_json
from prunelab.formats import BESIDE_DEFAULT, DEFAULT_FORMAT
from prunelab.hardware.timing import ROUNDS
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context, package_versions
from prunelab.models.base import Model
from prunelab.recipe import PrunedModel
from prunelab.report.card import loading_advice
from prunelab.results.base import Result, optional
from prunelab.results.jobs import FinetuneResult
from prunelab.results.prune import ExportResult, PruneCell
from prunelab.results.shrink import ShrinkResult
from prunelab.runs.destination import destination_for
from prunelab.specs.jobs import FinetuneSpec, PruneSpec, ShrinkSpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.resolve import format_of
from prunelab.steps.base import Scope
from prunelab.tasks.base import Task

R = TypeVar("R", PruneCell, FinetuneResult, ShrinkResult)
Exporting = PruneSpec | FinetuneSpec | ShrinkSpec


class Published(Result):
    role: Literal["published"] = "published"
    out: str | None = optional()  # where the model went, if not to --out
    notes: tuple[str, ...] = ()


def drafting(context: Context, spec: Exporting) -> AbstractContextManager[Path | None]:
    destination = destination_for(spec, context.run.id)
    return destination.drafting() if destination else nullcontext()


def exported(context: Context, spec: Exporting, kind: type[R], prepare: Callable[[], Cell[R]]) -> R:
    """Return the result of the cell that `prepare` makes, whose identity is the job's name. Publish its draft."""
    destination, cells = destination_for(spec, context.run.id), context.cells
    if destination is None:
        return cells.complete([prepare()])[0]

    # It is looked for before the model is opened, since publishing may have begun to replace that very model.
    stored = Cell(spec.kind, spec.kind, kind, lambda checkpoints: prepare().compute(checkpoints), reusable=False)
    result = cells.find(stored)

    def publish(_: Checkpoints) -> Published:
        if getattr(result, "met", None) is not False:
            return Published(notes=tuple(destination.publish()))
        path, notes = destination.publish_without_replacing()
        if path == destination.out:
            return Published(notes=tuple(notes))
        note = f"The budget is not met, so {spec.out} is left as it was. The nearest model is in {path}."
        return Published(out=str(path), notes=(note,))

    publishing = Cell("export", "publish", Published, publish, reusable=False)
    if result is not None and not destination.is_written and cells.find(publishing) is None:
        cells.forget(stored)  # Its draft has been deleted.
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
            """Store them with the result, since an attempt that only publishes will not come across them again."""
            computed = cell.compute(checkpoints)
            notes = context.progress.notes + computed.notes
            warnings = context.progress.warnings + computed.warnings
            return computed.model_copy(update={"notes": notes, "warnings": warnings})

        (result,) = cells.complete([replace(cell, compute=with_notes_and_warnings)])
    (published,) = cells.complete([publishing])
    for note in published.notes:
        context.progress.note(note)
    return result.model_copy(update={"out": published.out}) if published.out else result


def _formats(spec: PruneSpec | ShrinkSpec, recipe: Recipe) -> list[str]:
    if not spec.out:
        return []
    if isinstance(spec, ShrinkSpec):
        return [spec.format]
    return [format_of(spec, recipe), BESIDE_DEFAULT] if spec.onnx else [format_of(spec, recipe)]


def check_formats(context: Context, spec: PruneSpec | ShrinkSpec, recipe: Recipe, model: Model, scope: Scope) -> None:
    is_stock = scope.is_stock or (isinstance(spec, PruneSpec) and spec.pad)
    formats = _formats(spec, recipe)
    for name in formats:
        planned = PlannedChanges(scope.tensors, recipe.structures, is_stock)
        for note in export_for(name).check(model, planned, context.progress):
            context.progress.note(note)
    if DEFAULT_FORMAT in formats:
        how = "stock" if is_stock else "prunelab.load_pruned, and is unlikely to with stock"
        context.progress.note(f"The export will open with {how} {model.library}.")


def write(
    context: Context,
    spec: PruneSpec | ShrinkSpec,
    task: Task,
    recipe: Recipe,
    pruned: PrunedModel,
    draft: Path,
    method: str,
    rounds: int = ROUNDS,
) -> ExportResult:
    """Write the export, check it, and time it in so many `rounds`. `method` goes into its record."""
    context.progress.stage("Exporting")
    # What the original model's own record says of seen data stays true of the pruned one.
    seen = [passage for step in recipe.steps if step.calibration for passage in task.calibration_for(step).passages]
    record = {
        "structure": "+".join(recipe.structures),
        "method": method,
        "sparsity": pruned.sparsity,
        "run": context.run.id,
        "versions": package_versions(),
        "training": task.record.get("training", {}),
        "calibration_passages": list(dict.fromkeys(task.record.get("calibration_passages", []) + seen)),
    }
    model, formats = pruned.model, _formats(spec, recipe)
    main, last = export_for(formats[0]), export_for(formats[-1])
    usual_name = Path(spec.out or "").name if spec.file_format else last.format.file_name
    names = last.format.file_names(usual_name, [str(each.type) for each in recipe.all_types])
    number = recipe.all_types.index(recipe.quantising) if recipe.quantising in recipe.all_types else 0
    if recipe.all_types:
        record["files"] = names
    file_name = names[number] if main.format.ending else None
    setup = RuntimeSetup(context.device, context.progress, task.timed_batches, rounds)
    model.to_host()
    check = export(model, formats, draft, task.export_dtype, record, setup, file_name)
    saved = read_json(draft / RECORD)
    path = draft / (file_name or main.format.file_name)
    opened = main.format.weight_files(path)[0].name if file_name else None
    # A probe looks for the record beside the file that it is given. A single file gets it as it is published.
    if opened not in (None, names[0] if spec.file_format else usual_name):
        shutil.copyfile(draft / RECORD, draft / f"{opened}.{RECORD}")
    # Timing takes as long as a further type does, so it is done for the first alone.
    speeds = [] if number else last.speeds(task.original, model, draft / names[0], setup)
    return ExportResult(
        file=opened,
        bytes=main.weight_bytes(path),
        stock=not saved.get("needs_load_pruned"),
        loading=loading_advice(formats[0], model.library, saved),
        format=formats[0],
        checked=check.runtime is not None,
        check=check,
        speeds=speeds or None,
    )


def path_to_open(spec: PruneSpec | ShrinkSpec, export: ExportResult | None) -> str | None:
    """Return --out, or the first file if a single file has become several."""
    if spec.out and spec.file_format and export and export.file:
        return str(Path(spec.out).with_name(export.file))
    return spec.out


def with_export(
    context: Context, spec: PruneSpec, task: Task, recipe: Recipe, pruned: PrunedModel, result: PruneCell, draft: Path
) -> PruneCell:
    """Write the model into the draft, and return the result with that export."""
    written = write(context, spec, task, recipe, pruned, draft, result.method)
    notes = written.check.notes if written.check else []
    update: Json = {"out": path_to_open(spec, written), "export": written, "notes": result.notes + notes}
    if written.format != DEFAULT_FORMAT:
        update["pruned"] = result.pruned.model_copy(update={"bytes": written.bytes})
    return result.model_copy(update=update)


def inherited_metadata(task: Task) -> Json:
    """Return what an export's card takes over from its source's."""
    return card_metadata(task.source) if task.source else {}
