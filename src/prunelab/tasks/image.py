"""Image classifiers and backbones: calibrated on images, and scored by accuracy on held-out ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.images.loading import ImageData, ImageSplit, load_images
from prunelab.data.images.pixels import short_name
from prunelab.errors import InputError
from prunelab.evaluate.image_splits import split_images as assign_roles
from prunelab.evaluate.sets import Assessment
from prunelab.files import Json, digest
from prunelab.hardware.devices import dtype_name, storage_for
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.models.kinds.class_mapping import CHECKED_EXAMPLES, checked_pairing, match_classes
from prunelab.models.kinds.image import ImageModel, load_backbone, load_image_model
from prunelab.models.source import Source
from prunelab.results.prune import Measurement
from prunelab.specs.choices import DIGITS_DATA
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.recipes import Recipe
from prunelab.specs.settings import RecipeSettings, TableSettings
from prunelab.specs.tasks import TASK_RULES
from prunelab.structure.flops import flops
from prunelab.structure.layers import any_index, is_layer, parameter_bytes, parameter_count
from prunelab.tasks.base import FetchedData, Workspace
from prunelab.tasks.compared import RANKING_EXAMPLES, TIMED_EXAMPLES, ComparedTask, ExampleView, ModelResults
from prunelab.tasks.image_evaluator import LabelledImages, score_logits

DECODE_BATCH = 256
NEIGHBOURS = 10  # This many vote on the class of a backbone's embedding.


def image_data(
    workspace: Workspace, name: str, settings: TableSettings, *, whole: bool = False, unlabelled: bool = False
) -> ImageData:
    workspace.progress.stage("Reading the images")
    if name == DIGITS_DATA:
        return workspace.cache.get("digits", name, partial(load_images, name))
    pinned = workspace.pinned("data")
    data = load_images(name, settings.encoding, settings.columns, whole=whole, pinned=pinned, unlabelled=unlabelled)
    for note in data.notes:
        workspace.progress.note(note)
    return data


def fetch_images(role: str, inputs: TaskInputs, pinned: str | None, **options: bool) -> FetchedData:
    data = load_images(inputs.data, inputs.encoding, inputs.columns, pinned=pinned, **options)
    count = len(data.train) + len(data.test)
    return FetchedData(role, inputs.data, f"{count:,} images of {len(data.classes):,} classes")


class ImageDataTask(ComparedTask):
    """What the tasks share whose --data is images."""

    noun = "images"
    data: ImageData

    def split_images(self, training: Json | None) -> None:
        """Give each image its role. `training` is the model's record of the images that it was fine-tuned on."""
        inputs = self.inputs
        sizes = inputs.test_size, inputs.calibration_size, inputs.proxy_size, inputs.development_size
        self.roles = assign_roles(self.data, training, *sizes, self.note)
        self.test_split = self.roles.held_out
        self.development_split = self.roles.development

    def decoded(self, split: ImageSplit, preprocess: Callable[[Sequence[Image]], Tensor]) -> Tensor:
        shape = preprocess(split.take(slice(1)).images()).shape[1:]
        pixels = torch.empty((len(split), *shape), dtype=self.dtype)
        for start in range(0, len(split), DECODE_BATCH):
            self.progress.check_stop()
            part = slice(start, start + DECODE_BATCH)
            pixels[part] = preprocess(split.take(part).images())
        return pixels

    def true_classes(self) -> list[str]:
        return [self.data.classes[label] for label in self.test_split.labels] if self.data.classes else []

    def view(self, index: int) -> ExampleView:
        example = self.test_split.take([index])
        gold = self.data.classes[example.labels[0]] if self.data.classes else None
        name = short_name(example.cells()[0], int(example.rows[0]))
        return ExampleView(name, gold, example.images()[0])


class ImageTask(ImageDataTask):
    rules = TASK_RULES["image"]
    open: ClassVar[Callable[..., ImageModel]] = staticmethod(load_image_model)
    usual_batch: ClassVar[dict[str, int]] = {"cpu": 64, "gpu": 256}
    per_example = 1  # A study scores this many predictions for each example.
    model: ImageModel

    @classmethod
    def describe(cls, model: ImageModel, settings: RecipeSettings) -> Json:
        model.require_channels()
        groups = model.groups
        size = parameter_bytes(model.module)
        touched = {module for group in groups for module in (*group.producers, group.consumer)}
        layers = {name: module for name, module in model.module.named_modules() if is_layer(module)}
        others = [any_index(name) for name, layer in layers.items() if layer not in touched]
        widths = Counter((any_index(group.name), group.width) for group in groups)
        return {
            "structure": "channels",
            "blocks": len({group.block for group in groups}),
            "prunable_parameters": sum(map(parameter_count, {module for group in groups for module in group.modules})),
            "pruned": [f"{count} × {width} input channels of {name}" for (name, width), count in widths.items()],
            "left_dense": [f"{name}: attention, residual stream or head" for name in dict.fromkeys(others)],
            "memory": {"weights": size, "fine-tuning": 4 * size, "1,000 images": 1000 * model.example.nbytes},
        }

    @classmethod
    def fetch_data(cls, inputs: TaskInputs, source: Source | None, pinned: str | None) -> Iterator[FetchedData]:
        yield fetch_images("images", inputs, pinned, unlabelled=not inputs.proxy_size)

    @classmethod
    def fetch_code(cls, source: Source) -> None:
        load_image_model(source, weights=False, any_head=True)

    def read_data(self) -> None:
        inputs = self.inputs
        needs_labels = bool(self.inputs.proxy_size)
        self.data = image_data(self.workspace, inputs.data, inputs, unlabelled=not needs_labels)
        self.workspace.pin("data", inputs.data, self.data.fingerprint)
        try:
            self.head_outputs, notes = self._matched_classes()
        except InputError:
            if needs_labels or not self.data.labels_found_in:
                raise
            self.note(f"The labels in {self.data.labels_found_in} are not this model's classes, and are not used.")
            self.data = self.data.without_classes()
            self.head_outputs, notes = self._matched_classes()
        self.split_images(self.record.get("training"))
        self.proxy_size = self.roles.proxy_size
        if notes and self._has_head_and_classes:
            self.head_outputs, notes = self._checked_classes(notes)
        for note in notes:
            self.note(note)
        sizes = (inputs.test_size, inputs.calibration_size, inputs.proxy_size)
        dtype = dtype_name(self.dtype)
        self.identity = digest(self.fingerprint, self.data.fingerprint, dtype, sizes, inputs.batch_size)
        self.workspace.record(held_out=digest(self.data.fingerprint, self.test_size))

    def _matched_classes(self) -> tuple[list[int], list[str]]:
        """Return the head's output for each class of the data, and notes on what was guessed."""
        if not self.data.classes and self.model.labels:
            return [0], ["The images have no classes, so only agreement with the original model is measured."]
        return match_classes(self.model.labels or [], self.data.classes or ["any"], self.inputs.model)

    def _checked_classes(self, notes: list[str]) -> tuple[list[int], list[str]]:
        """Test a guess at the classes' outputs against what the original model predicts."""
        images = self.roles.screener.first(self.data.train, CHECKED_EXAMPLES)
        pixels = self.decoded(images, self.model.preprocess)
        predicted = self.outputs(self.model.logits, pixels).argmax(1).numpy()
        guess = self.head_outputs, notes
        return checked_pairing(self.model.labels or [], self.data.classes, guess, images.labels, predicted)

    @property
    def _has_head_and_classes(self) -> bool:
        return bool(self.data.classes) and self.model.output == "classes"

    @property
    def chance(self) -> float:
        """The accuracy of always naming the commonest held-out class."""
        return float(np.bincount(self.test_split.labels).max() / self.test_size)

    def _images(self, slot: str, split: ImageSplit) -> LabelledImages:
        def decode() -> LabelledImages:
            pixels = self.decoded(split, self.model.preprocess)
            labels = torch.tensor(self.head_outputs)[torch.as_tensor(split.labels)]
            return LabelledImages(pixels.to(storage_for(pixels.nbytes, self.device)), labels)

        return self.workspace.cache.get(slot, (self.identity, split.rows.tobytes()), decode)

    @property
    def held_out(self) -> LabelledImages:
        return self._images("development" if self.test_split is self.development_split else "held out", self.test_split)

    @property
    def calibration_images(self) -> LabelledImages:
        return self._images("calibration", self.roles.calibration)

    def proxy(self, seed: int) -> LabelledImages:
        return self._images("proxy", self.roles.proxy(seed))

    def calibration(self, name: str | None = None, samples: int | None = None) -> Calibration:
        if samples:
            images = self._images(f"{samples} images", self.roles.for_calibration(samples))
        else:
            images = self.calibration_images
        labels = images.labels if self._has_head_and_classes else None
        return Calibration(images.pixels, self.batch.size, self.batch.size, labels)

    def test_inputs(self) -> Calibration:
        return Calibration(self.held_out.pixels[:RANKING_EXAMPLES], self.batch.size)

    def evaluate(self, model: Model) -> ModelResults:
        outputs = self.outputs(model.logits, self.held_out.pixels)
        return ModelResults(outputs, score_logits(outputs, self.held_out.labels).correct if self.data.classes else None)

    def timed_batches(self, model: Model) -> list[Input]:
        return [self.held_out.pixels[: min(TIMED_EXAMPLES, self.batch.size)].to(self.device)]

    def flops(self, model: Model) -> int:
        return flops(model.module, model.traced_pass)

    def compare(self, original: Measurement, pruned: Model, recipe: Recipe) -> Assessment:
        assessment = super().compare(original, pruned, recipe)
        if not assessment.pruned.rate or assessment.pruned.rate.low > self.chance + 0.01:
            return assessment
        remedy = "Try a lower sparsity"
        if all(step.method not in ("reconstruct", "auto", "merge") for step in recipe.pruning):
            remedy += ", or --method reconstruct"
        return replace(assessment, warnings=[*assessment.warnings, f"The pruned model is at chance. {remedy}."])


class BackboneTask(ImageTask):
    """Where the images have classes, a held-out one gets that of its nearest calibration images."""

    rules = TASK_RULES["backbone"]
    open = staticmethod(load_backbone)

    @classmethod
    def fetch_code(cls, source: Source) -> None:
        load_backbone(source, weights=False)

    def _matched_classes(self) -> tuple[list[int], list[str]]:
        if not self.data.classes:
            return [0], []
        vote = f"a vote among the {NEIGHBOURS} nearest calibration images"
        return list(range(len(self.data.classes))), [f"The model has no head, so accuracy is that of {vote}."]

    def evaluate(self, model: Model) -> ModelResults:
        outputs = self.outputs(model.logits, self.held_out.pixels)
        if not self.data.classes:
            return ModelResults(outputs)
        from sklearn.neighbors import KNeighborsClassifier

        known = self.calibration_images
        voters = KNeighborsClassifier(min(NEIGHBOURS, len(known)), metric="cosine", weights="distance")
        voters.fit(self.outputs(model.logits, known.pixels).numpy(), known.labels.numpy())
        return ModelResults(outputs, voters.predict(outputs.numpy()) == self.held_out.labels.numpy())
