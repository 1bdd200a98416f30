"""`finetune`: fit a pretrained image model to the user's classes. Other jobs can have it done first."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prunelab.checkpoints import Checkpoints
from prunelab.data.images.loading import ImageData, ImageScreener, ImageSplit
from prunelab.errors import InputError
from prunelab.evaluate.image_splits import training_images, training_record, unseen_test_images
from prunelab.exports.base import export
from prunelab.exports.side_files import copy_side_files
from prunelab.files import Json, cache_dir, digest
from prunelab.formats import DEFAULT_FORMAT
from prunelab.hardware.devices import HOST, dtype_name, pick_dtype, retry_on_oom
from prunelab.jobs import exporting
from prunelab.jobs.cells import Cell
from prunelab.jobs.context import Context, package_versions
from prunelab.models.kinds.image import ImageModel, load_image_model, new_digits_vit, with_head
from prunelab.models.source import Source, fetch_side_files, locate
from prunelab.models.training import TrainingBatches, train
from prunelab.progress import Progress
from prunelab.report.card import write_card
from prunelab.results.base import Milestone, Rate
from prunelab.results.jobs import FinetuneResult
from prunelab.runs.destination import Destination
from prunelab.runs.storage import record_use
from prunelab.specs.choices import DIGITS_DATA, DIGITS_MODEL
from prunelab.specs.jobs import FinetuneSpec, PruneSpec, ShrinkSpec, StudySpec
from prunelab.specs.settings import Training
from prunelab.stats import rate
from prunelab.tasks.image import image_data
from prunelab.tasks.image_evaluator import score_logits

MEMORY_REMEDY = "Use a smaller --image-size or model."
DIGITS_TRAINING = Training(train_size=900, epochs=30, learning_rate=3e-3, head_learning_rate=3e-3)


def run(context: Context, spec: FinetuneSpec) -> FinetuneResult:
    return exporting.exported(context, spec, FinetuneResult, partial(_fitting_cell, context, spec))


def _fitting_cell(context: Context, spec: FinetuneSpec) -> Cell[FinetuneResult]:
    source = context.model_source()
    data = image_data(context, spec.data, spec, whole=True)
    context.pin("data", spec.data, data.fingerprint)
    note = context.progress.note
    earlier = source.record.get("training") if source else None
    held_out = unseen_test_images(data, earlier, spec.test_size, ImageScreener(note), note).take(slice(spec.test_size))

    def compute(checkpoints: Checkpoints) -> FinetuneResult:
        model, training = _fit(context, source, data, spec, spec.seed, checkpoints)
        accuracy = _accuracy(model, held_out, spec.batch_size, context.progress)
        with Destination(Path(spec.out), context.run.id).drafting() as draft:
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
    record_use(context.run, folder)  # This keeps `rm` and `clean` from deleting it.

    def compute(checkpoints: Checkpoints) -> Milestone:
        # The seed is always 0, since --seed changes the search, not the model under study.
        model, training = _fit(context, base, data, settings, 0, checkpoints)
        destination = Destination(folder, context.run.id)
        with destination.drafting() as draft:
            _save(model, base, draft, {"training": training, "run": key})
        if folder.exists():  # Another run was quicker.
            destination.discard()
        else:
            destination.publish()
        return Milestone(role="finetune")

    if not folder.exists():
        context.cells.complete([Cell("fine-tune", ["finetune", key], Milestone, compute, reusable=False)])
    source = locate(str(folder), revision=context.pinned("fine-tuned model"))
    context.pin("fine-tuned model", str(folder), source.fingerprint)
    return source


def _load_batch(model: ImageModel, split: ImageSplit, indices: np.ndarray) -> tuple[Tensor, Tensor]:
    part = split.take(indices)
    return model.preprocess(part.images()), torch.as_tensor(part.labels)


def _fit(
    context: Context, source: Source | None, data: ImageData, settings: Training, seed: int, checkpoints: Checkpoints
) -> tuple[ImageModel, Json]:
    """Return the fitted model, and the record of the images that it has now seen."""
    images = training_images(data, settings.train_size)
    progress = context.progress
    given = context.cache.given
    images = ImageScreener(progress.note).first(images, len(images))
    if not len(images):
        raise InputError(f"None of the training images in {data.name} can be read. Save them again as JPEG or PNG.")
    if settings.train_size and len(images) < settings.train_size:
        progress.note(f"The data has only {len(images)} training images.")
    dtype = pick_dtype(context.spec.dtype, context.device)
    context.record(dtype=dtype_name(dtype))

    def attempt(micro_batch: int) -> ImageModel:
        progress.stage("Loading the model")
        base = load_image_model(source, any_head=True) if source else given and given.copy()
        if base and base.unused:
            parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in base.unused))
            progress.note(f"A classifier has no place for {len(base.unused)} of the model's tensors, in {parts}.")
        torch.manual_seed(seed)
        model = with_head(base or new_digits_vit(data.classes), data.classes, settings.image_size)
        model.ready(context.device, torch.float32)
        batches = TrainingBatches(partial(_load_batch, model, images), len(images), settings.batch_size, seed)
        for step, steps, loss in train(model, batches, settings, dtype, checkpoints, micro_batch):
            if step % max(1, steps // 100) == 0:
                progress.loss(step, loss)
            progress.stage("Fine-tuning", step, steps)
        return model

    model = retry_on_oom(attempt, settings.batch_size, progress.note, MEMORY_REMEDY)
    return model, training_record(data, images, source.record.get("training") if source else None)


def _accuracy(model: ImageModel, images: ImageSplit, batch_size: int, progress: Progress) -> Rate:
    @torch.no_grad()
    def attempt(size: int) -> Rate:
        right = 0
        for start in range(0, len(images), size):
            progress.stage("Testing", start, len(images))
            indices = np.arange(start, min(start + size, len(images)))
            pixels, labels = _load_batch(model, images, indices)
            right += int(score_logits(model.logits(pixels), labels).correct.sum())
        return rate(right, len(images))

    return retry_on_oom(attempt, batch_size, progress.note, MEMORY_REMEDY)


def _save(model: ImageModel, base: Source | None, draft: Path, record: Json) -> None:
    model.module.to(HOST)
    export(model, [DEFAULT_FORMAT], draft, model.dtype, record | {"versions": package_versions()})
    if base:
        fetch_side_files(base)
        copy_side_files(base, draft, replace=False)
