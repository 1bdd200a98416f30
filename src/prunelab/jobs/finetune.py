"""`finetune`: fit a pretrained image model to the user's classes."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prunelab.channels.evaluator import judge
from prunelab.data.images import ImageData, Split, load_images
from prunelab.data.roles import training_images
from prunelab.errors import InputError
from prunelab.files import Json, cache_dir, digest
from prunelab.jobs.context import Cell, Context, package_versions
from prunelab.models import export
from prunelab.models.devices import HOST, dtype_name, halving, pick_dtype
from prunelab.models.image import ImageModel, load_image_model, new_digits_vit, refitted
from prunelab.models.source import Source, locate
from prunelab.models.training import Batches, train
from prunelab.specs.catalogue import DIGITS_DATA, DIGITS_MODEL
from prunelab.specs.jobs import FinetuneSpec, Training
from prunelab.specs.load import to_toml
from prunelab.stats import rate

DIGITS_TRAINING = Training(train_size=900, epochs=30, learning_rate=3e-3, head_learning_rate=3e-3)
MEMORY_REMEDY = "Use a smaller --image-size or model."


def run(context: Context, spec: FinetuneSpec) -> Json:
    out = Path(spec.out)
    export.check_destination(out, context.run.id, overwrite=spec.overwrite)
    source = None if spec.model == DIGITS_MODEL or context.shelf.given else context.locate(spec.model)
    context.progress("Reading the images")
    data = load_images(spec.data, whole=True)
    context.pin("data", spec.data, data.fingerprint)

    def compute(checkpoints: Path) -> Json:
        model, record = _fit(context, source, data, spec, spec.seed, checkpoints)
        context.progress("Testing")
        held_out = data.test.take(slice(spec.test_size))
        accuracy = halving(partial(_accuracy, context, model, held_out), spec.batch_size, context.note, MEMORY_REMEDY)
        with export.exporting(out, context.run.id, overwrite=spec.overwrite) as draft:
            _save(model, draft, record | {"run": context.run.id})
            summary = f"Fine-tuned to an accuracy of {accuracy['rate']:.3f} on {len(held_out)} held-out images."
            loader = "timm" if model.processor is None else "transformers"
            export.write_card(draft, spec.model, summary, to_toml(spec, complete=False), f"It opens with {loader}.")
        interval = [accuracy["low"], accuracy["high"]]
        sizes = {"train_size": record["training"]["train_size"], "test_size": len(held_out)}
        return {"accuracy": accuracy["rate"], "interval": interval, "classes": data.classes, "out": spec.out} | sizes

    return context.complete([Cell("fine-tune", "finetune", compute, reusable=False)])[0]


def fitted_source(context: Context, name: str, data_name: str, settings: Training | None) -> Source:
    """The model that a study or prune works on: as named, or fine-tuned first and cached."""
    if settings is None and name != DIGITS_MODEL:
        return context.locate(name)
    base = None if name == DIGITS_MODEL else context.locate(name)
    data_name, settings = (data_name, settings) if settings else (DIGITS_DATA, DIGITS_TRAINING)
    data = image_data(context, data_name, whole=True)
    key = digest(base and base.fingerprint, data.fingerprint, settings.model_dump(), context.spec.dtype)
    folder = cache_dir() / "models" / f"{Path(name).name}-{key}"

    def compute(checkpoints: Path) -> Json:
        # Seed 0 always: --seed changes the search, not the model under study.
        model, record = _fit(context, base, data, settings, 0, checkpoints)
        if not folder.exists():  # another run may have been quicker
            with export.exporting(folder, key, overwrite=False) as draft:
                _save(model, draft, record | {"run": key})
        return {"role": "finetune"}

    if not folder.exists():
        context.complete([Cell("fine-tune", ["finetune", key], compute, reusable=False)])
    source = locate(str(folder))
    context.pin("fine-tuned model", str(folder), source.fingerprint)
    return source


def image_data(context: Context, name: str, *, whole: bool = False) -> ImageData:
    context.progress("Reading the images")
    if name == DIGITS_DATA:
        return context.shelf.get("digits", name, partial(load_images, name))
    return load_images(name, whole=whole)


def _load_batch(model: ImageModel, split: Split, places: np.ndarray) -> tuple[Tensor, Tensor]:
    part = split.take(places)
    return model.preprocess(part.images()), torch.as_tensor(part.labels)


def _fit(
    context: Context, source: Source | None, data: ImageData, settings: Training, seed: int, checkpoints: Path
) -> tuple[ImageModel, Json]:
    if source and source.record.get("needs_load_pruned"):
        raise InputError(f"{source.name} has widths that its config cannot express. Fine-tune before you prune.")
    images, dtype = training_images(data, settings.train_size), pick_dtype(context.spec.dtype, context.device)
    if settings.train_size and len(images) < settings.train_size:
        context.note(f"The data has only {len(images)} training images.")
    context.record(dtype=dtype_name(dtype))

    def attempt(micro_batch: int) -> ImageModel:
        context.progress("Loading the model")
        base = load_image_model(source) if source else context.shelf.given and context.shelf.given.copy()
        torch.manual_seed(seed)
        model = refitted(base or new_digits_vit(data.classes), data.classes, settings.image_size)
        model.ready(context.device, torch.float32)
        batches = Batches(partial(_load_batch, model, images), len(images), settings.batch_size, seed)
        for step, steps, loss in train(model, batches, settings, dtype, checkpoints / "state.safetensors", micro_batch):
            if step % max(1, steps // 100) == 0:
                context.emit("loss", step=step, loss=loss)
            context.progress("Fine-tuning", step, steps)
        return model

    model = halving(attempt, settings.batch_size, context.note, MEMORY_REMEDY)
    earlier = source.record.get("training", {}) if source else {}
    seen = max(len(images), earlier["train_size"] if earlier.get("data_fingerprint") == data.fingerprint else 0)
    return model, {"training": {"data_fingerprint": data.fingerprint, "train_size": seen}}


@torch.no_grad()
def _accuracy(context: Context, model: ImageModel, images: Split, batch_size: int) -> Json:
    right = 0
    for start in range(0, len(images), batch_size):
        context.progress("Testing", start, len(images))
        pixels, labels = _load_batch(model, images, np.arange(start, min(start + batch_size, len(images))))
        right += int(judge(model.logits(pixels), labels).correct.sum())
    return rate(right, len(images))


def _save(model: ImageModel, folder: Path, record: Json) -> None:
    model.module.to(HOST)
    model.save(folder)
    export.write_record(folder, record | {"versions": package_versions()})
    load_image_model(locate(str(folder)))  # a folder that does not open must not be reported as saved
