"""`finetune`: fit a pretrained image model to the user's classes. Other jobs can have it done first."""

from functools import partial
from pathlib import Path

from prunelab.checkpoints import Checkpoints
from prunelab.data.images.loading import ImageScreener
from prunelab.evaluate.image_splits import unseen_test_images
from prunelab.exports.side_files import copy_side_files
from prunelab.exports.writing import export
from prunelab.files import Json, cache_dir, digest
from prunelab.formats import DEFAULT_FORMAT
from prunelab.hardware.devices import HOST, pick_dtype
from prunelab.jobs import exporting
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context, package_versions
from prunelab.models.kinds.image import ImageModel
from prunelab.models.source import Source, fetch_side_files, locate
from prunelab.report.card import write_card
from prunelab.results.jobs import CachedFinetune, FinetuneResult
from prunelab.runs.destination import Destination
from prunelab.specs.choices import DIGITS_DATA, DIGITS_MODEL
from prunelab.specs.jobs import FinetuneSpec, PruneSpec, ShrinkSpec, StudySpec, Training
from prunelab.tasks.finetuning import accuracy_of, fit
from prunelab.tasks.image import image_data

DIGITS_TRAINING = Training(train_size=900, epochs=30, learning_rate=3e-3, head_learning_rate=3e-3)


def run(context: Context, spec: FinetuneSpec) -> FinetuneResult:
    return exporting.exported(context, spec, "finetune", FinetuneResult, partial(_fitting_cell, context, spec))


def _fitting_cell(context: Context, spec: FinetuneSpec) -> Cell[FinetuneResult]:
    source = base_source(context)
    data = image_data(context, spec.data, spec, whole=True)
    context.pin("data", spec.data, data.fingerprint)
    note = context.progress.note
    earlier = source.record.get("training") if source else None
    held_out = unseen_test_images(data, earlier, spec.test_size, ImageScreener(note), note).take(slice(spec.test_size))

    def compute(checkpoints: Checkpoints) -> FinetuneResult:
        dtype = pick_dtype(spec.dtype, context.device)
        model, training = fit(context, source, data, spec, dtype, spec.seed, checkpoints)
        accuracy = accuracy_of(model, held_out, spec.batch_size, context.progress)
        with exporting.destination_of(context, spec).drafting() as draft:
            _save(model, source, draft, {"training": training, "run": context.run.id})
            summary = f"Fine-tuned to an accuracy of {accuracy.rate:.3f} on {len(held_out)} held-out images."
            write_card(draft, spec, summary, f"It opens with {model.library}.")
        return FinetuneResult(
            accuracy=accuracy.rate,
            interval=[accuracy.low, accuracy.high],
            classes=data.classes,
            out=spec.out,
            train_size=training["train_size"],
            test_size=len(held_out),
        )

    return Cell("fine-tune", "finetune", FinetuneResult, compute, reusable=False)


def base_source(context: Context) -> Source | None:
    """Return the spec's source. A model in memory has none, nor has the digits model, which is trained on the spot."""
    return None if context.spec.model == DIGITS_MODEL else context.model_source()


def fitted_source(context: Context, base: Source | None, spec: StudySpec | PruneSpec | ShrinkSpec) -> Source | None:
    """Return the model that a job works on: `base`, or that model fine-tuned first and cached."""
    if spec.finetune is None and spec.model != DIGITS_MODEL:
        return base
    data_name = (spec.data or "") if spec.finetune else DIGITS_DATA
    settings = spec.finetune or DIGITS_TRAINING
    data = image_data(context, data_name, spec, whole=True)
    given = context.cache.given
    fingerprint = given.fingerprint() if given else base and base.fingerprint
    key = digest(fingerprint, data.fingerprint, settings.model_dump(), spec.dtype)
    folder = cache_dir() / "models" / f"{Path(spec.model).name}-{key}"
    context.uses(folder)

    def compute(checkpoints: Checkpoints) -> CachedFinetune:
        # The seed is always 0, since --seed changes the search, not the model under study.
        model, training = fit(context, base, data, settings, pick_dtype(spec.dtype, context.device), 0, checkpoints)
        destination = Destination(folder, context.run.id)
        with destination.drafting() as draft:
            _save(model, base, draft, {"training": training, "run": key})
        if folder.exists():  # Another run was quicker.
            destination.discard()
        else:
            destination.publish()
        return CachedFinetune()

    if not folder.exists():
        context.cells.complete([Cell("fine-tune", ["finetune", key], CachedFinetune, compute, reusable=False)])
    source = locate(str(folder), revision=context.pinned("fine-tuned model"))
    context.pin("fine-tuned model", str(folder), source.fingerprint)
    return source


def _save(model: ImageModel, base: Source | None, draft: Path, record: Json) -> None:
    model.module.to(HOST)
    export(model, [DEFAULT_FORMAT], draft, model.dtype, record | {"versions": package_versions()})
    if base:
        fetch_side_files(base)
        copy_side_files(base, draft, replace=False)
