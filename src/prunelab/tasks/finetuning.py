"""Fitting an image model to labelled images."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from prunelab.checkpoints import Checkpoints
from prunelab.data.images.loading import ImageData, ImageScreener, ImageSplit
from prunelab.errors import InputError
from prunelab.evaluate.image_splits import training_images, training_record
from prunelab.files import Json
from prunelab.hardware.devices import dtype_name, retry_on_oom
from prunelab.models.kinds.image import ImageModel, load_image_model, new_digits_vit, with_head
from prunelab.models.source import Source
from prunelab.models.training import TrainingBatches, train
from prunelab.progress import Progress
from prunelab.results.base import Rate
from prunelab.specs.jobs import Training
from prunelab.stats import rate
from prunelab.tasks.base import Workspace
from prunelab.tasks.image_evaluator import score_logits

MEMORY_REMEDY = "Use a smaller --image-size or model."


def _load_batch(model: ImageModel, split: ImageSplit, indices: np.ndarray) -> tuple[Tensor, Tensor]:
    part = split.take(indices)
    return model.preprocess(part.images()), torch.as_tensor(part.labels)


def fit(
    workspace: Workspace,
    source: Source | None,
    data: ImageData,
    settings: Training,
    dtype: torch.dtype,
    seed: int,
    checkpoints: Checkpoints,
) -> tuple[ImageModel, Json]:
    """Return the fitted model, and the record of the images that it has now seen."""
    images = training_images(data, settings.train_size)
    progress = workspace.progress
    given = workspace.cache.given
    images = ImageScreener(progress.note).first(images, len(images))
    if not len(images):
        raise InputError(f"None of the training images in {data.name} can be read. Save them again as JPEG or PNG.")
    if settings.train_size and len(images) < settings.train_size:
        progress.note(f"The data has only {len(images)} training images.")
    workspace.record(dtype=dtype_name(dtype))

    def attempt(micro_batch: int) -> ImageModel:
        progress.stage("Loading the model")
        base = load_image_model(source, any_head=True) if source else given and given.copy()
        if base and base.unused:
            parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in base.unused))
            progress.note(f"A classifier has no place for {len(base.unused)} of the model's tensors, in {parts}.")
        torch.manual_seed(seed)
        model = with_head(base or new_digits_vit(data.classes), data.classes, settings.image_size)
        model.ready(workspace.device, torch.float32)
        batches = TrainingBatches(partial(_load_batch, model, images), len(images), settings.batch_size, seed)
        for step, steps, loss in train(model, batches, settings, dtype, checkpoints, micro_batch):
            if step % max(1, steps // 100) == 0:
                progress.loss(step, loss)
            progress.stage("Fine-tuning", step, steps)
        return model

    model = retry_on_oom(attempt, settings.batch_size, progress.note, MEMORY_REMEDY)
    return model, training_record(data, images, source.record.get("training") if source else None)


def accuracy_of(model: ImageModel, images: ImageSplit, batch_size: int, progress: Progress) -> Rate:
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
