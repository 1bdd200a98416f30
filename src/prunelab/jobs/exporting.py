"""The way of a job's model into the user's folder: a checked draft, published once its result is saved."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from prunelab.checkpoints import Checkpoints
from prunelab.exports.formats import EXPORTS, export
from prunelab.exports.heads import head_edits
from prunelab.exports.widths import stock_shape
from prunelab.files import RECORD, Json, read_json
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context, package_versions
from prunelab.models.base import Model
from prunelab.models.cuts import apply_cuts, install, resizing
from prunelab.models.devices import HOST
from prunelab.models.head_sizes import FULL_SIZE, found_again
from prunelab.report.card import loading_advice, pruning_summary, write_card
from prunelab.results.finetune import FinetuneResult
from prunelab.results.prune import ExportResult, PruneCell, PruneResult, Published
from prunelab.runs.destination import Destination
from prunelab.solvers.masks import rounded
from prunelab.specs.jobs import FinetuneSpec, PruneSpec
from prunelab.specs.recipes import Recipe
from prunelab.steps.base import Scope
from prunelab.tasks.base import Task

R = TypeVar("R", PruneCell, FinetuneResult)


def destination_of(context: Context, spec: PruneSpec | FinetuneSpec) -> Destination:
    assert spec.out is not None
    return Destination(Path(spec.out), context.run.id, spec.overwrite)


def exported(
    context: Context, spec: PruneSpec | FinetuneSpec, identity: str, kind: type[R], prepare: Callable[[], Cell[R]]
) -> R:
    """The result of the cell that `prepare` makes, whose `identity` is known beforehand, with its draft published."""
    if not spec.out:
        return context.cells.complete([prepare()])[0]
    destination, cells = destination_of(context, spec), context.cells

    def publish(_: Checkpoints) -> Published:
        for note in destination.publish():
            context.progress.note(note)
        return Published()

    # Looked for before the model is opened, since publishing may have begun to replace that very model.
    stored = Cell(identity, identity, kind, lambda checkpoints: prepare().compute(checkpoints), reusable=False)
    publishing = Cell("export", "publish", Published, publish, reusable=False)
    result = cells.find(stored)
    if result is not None and not destination.is_written and cells.find(publishing) is None:
        cells.forget(stored)  # its draft has been deleted
        result = None
    if result is None:
        destination.check()
        if Path(spec.model) == destination.out:
            context.progress.note(f"The export will replace the source model in {spec.out}. Stop the run to keep it.")
        cell = prepare()

        def with_notes(checkpoints: Checkpoints) -> R:
            """An attempt that only publishes will not come across them again."""
            computed = cell.compute(checkpoints)
            return computed.model_copy(update={"notes": context.progress.notes + computed.notes})

        (result,) = cells.complete([replace(cell, compute=with_notes)])
    cells.complete([publishing])
    return result


def _formats(spec: PruneSpec) -> list[str]:
    return ["safetensors", *["onnx"] * spec.onnx] if spec.out else []


def check_formats(context: Context, spec: PruneSpec, model: Model, scope: Scope) -> None:
    for name in _formats(spec):
        for note in EXPORTS[name].check(model, scope.tensors):
            context.progress.note(note)
    if spec.out:
        how = (
            f"stock {model.library}"
            if scope.is_stock or spec.pad
            else f"prunelab.load_pruned, and is unlikely to with stock {model.library}"
        )
        context.progress.note(f"The export will open with {how}.")


def pad(model: Model, dtype: torch.dtype) -> list[str]:
    """Add heads and channels of zeros up to what the config can express. Returns a note if any were needed."""
    notes = []
    if (edits := head_edits(model)) is None:
        notes.append("--pad put zeros in place of what the heads lost, so that saves nothing. The figures count them.")
        for group in model.cut_heads:
            install(group.restored())
        if narrow := model.narrow_heads:
            for group in narrow:
                projections, full = found_again(group, model.traced_pass), getattr(group.consumer, FULL_SIZE)
                install([(layer, name, rounded(each, dtype)) for layer, name, each in projections.scaled_for(full)])
                install(projections.resized(full))
            model.changed |= model.tensor_names([module for group in narrow for module in group.modules])
            model.forget_structure()
    own = [group.width for group in model.resizable]
    if (stock := stock_shape(model, edits).widths or own) != own:
        apply_cuts(model.resizable, resizing(model.resizable, stock))
        added = sum(stock) - sum(own)
        notes.append(f"--pad added {added:,} channels of zeros to the {sum(own):,} kept. The figures count them.")
    return notes


def write_pruned(
    context: Context, spec: PruneSpec, task: Task, recipe: Recipe, model: Model, result: PruneResult, quality: str
) -> ExportResult:
    context.progress.stage("Exporting")
    # What the dense model's own record says of seen data stays true of the pruned one.
    seen = [passage for step in recipe.steps if step.calibration for passage in task.calibration_for(step).passages]
    record: Json = {
        "structure": result.structure,
        "sparsity": result.sparsity,
        "method": result.method,
        "run": context.run.id,
        "versions": package_versions(),
        "training": task.record.get("training", {}),
        "calibration_passages": list(dict.fromkeys(task.record.get("calibration_passages", []) + seen)),
    }
    model.module.to(HOST)
    with destination_of(context, spec).drafting() as draft:
        export(model, _formats(spec), draft, task.export_dtype, record)
        saved = read_json(draft / RECORD)
        loading = loading_advice(model.library, saved)
        write_card(draft, spec, pruning_summary(result, quality), loading)
        size = sum(path.stat().st_size for path in draft.glob("*.safetensors"))
    return ExportResult(bytes=size, stock=not saved["needs_load_pruned"], loading=loading)
