"""Image classifiers and backbones: calibrated on images, and scored by accuracy on held-out ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.images.loading import ImageData, Split, load_images
from prunelab.data.images.pixels import short_name
from prunelab.errors import InputError
from prunelab.evaluate.image_splits import assign_roles
from prunelab.files import Json, digest
from prunelab.hardware.devices import dtype_name, pick_dtype, storage_for
from prunelab.models.base import Model
from prunelab.models.inputs import Input
from prunelab.models.kinds.class_mapping import CHECKED_EXAMPLES, checked_pairing, match_classes
from prunelab.models.kinds.image import ImageModel, load_backbone, load_image_model, new_digits_vit
from prunelab.models.source import Source
from prunelab.progress import Progress
from prunelab.results.prune import Measurement
from prunelab.specs.catalogue import DIGITS_DATA
from prunelab.specs.jobs import PruneSpec, RecipeSettings, StudySpec, TableSettings
from prunelab.specs.recipes import Recipe
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES
from prunelab.structure.flops import flops
from prunelab.tasks.base import Outcome, Workspace
from prunelab.tasks.compared import TIMED_EXAMPLES, ComparedTask, Judged, Shown
from prunelab.tasks.image_evaluator import Images, judge
from prunelab.tasks.inspection import image_facts

DECODE_BATCH = 256
NEIGHBOURS = 10  # that vote on the class of a backbone's embedding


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


def decoded(
    split: Split, preprocess: Callable[[Sequence[Image]], Tensor], dtype: torch.dtype, progress: Progress
) -> Tensor:
    pixels = torch.empty((len(split), *preprocess(split.take(slice(1)).images()).shape[1:]), dtype=dtype)
    for start in range(0, len(split), DECODE_BATCH):
        progress.check_stop()
        part = slice(start, start + DECODE_BATCH)
        pixels[part] = preprocess(split.take(part).images())
    return pixels


def class_names(data: ImageData, split: Split) -> list[str]:
    return [data.classes[label] for label in split.labels] if data.classes else []


def shown_image(data: ImageData, split: Split, place: int) -> Shown:
    one = split.take([place])
    name = short_name(one.cells()[0], int(one.rows[0]))
    return Shown(name, next(iter(class_names(data, one)), None), one.images()[0])


class ImageTask(ComparedTask):
    rules, noun = TASK_RULES["image"], "images"
    per_example = 1  # predictions that are scored

    def __init__(
        self, workspace: Workspace, spec: StudySpec | PruneSpec, source: Source | None, development: int = 0
    ) -> None:
        assert spec.data is not None
        device, progress = workspace.device, workspace.progress
        if isinstance(spec, StudySpec):
            dtype, searches = pick_dtype(spec.dtype, device), True
        else:  # float32 also on a GPU, so that the export keeps the precision that the weights came with
            dtype = pick_dtype("float32" if spec.dtype == "auto" else spec.dtype, device)
            searches = recipes_of(spec, self.rules)[0].searches and not development
        super().__init__(workspace, source, dtype, casts=spec.dtype != "auto")
        progress.stage("Loading the model")
        self.model: ImageModel = workspace.cache.get(
            "model", (self.fingerprint, dtype, device, self.rules.name), self._load
        )
        self.model.source = source  # the cached model may have come from a copy of these files
        self.data = image_data(workspace, spec.data, spec, unlabelled=not searches)
        workspace.pin("data", spec.data, self.data.fingerprint)
        try:
            self.head_outputs, guesses = self._matched_classes(spec.model)
        except InputError:
            if searches or not self.data.labels_found_in:
                raise
            progress.note(f"The labels in {self.data.labels_found_in} are not this model's classes, and are not used.")
            self.data = self.data.without_classes()
            self.head_outputs, guesses = self._matched_classes(spec.model)
        sizes = (spec.test_size, spec.calibration_size, spec.proxy_size * searches)
        self.roles = assign_roles(self.data, self.record.get("training"), *sizes, development, progress.note)
        self._slot, self.batch_size = "held out", spec.batch_size or (64 if device.type == "cpu" else 256)
        if guesses and self._has_head_and_classes:
            self.head_outputs, guesses = self._checked_classes(guesses)
        for text in guesses:
            progress.note(text)
        self.identity = digest(self.fingerprint, self.data.fingerprint, dtype_name(dtype), sizes, spec.batch_size)
        workspace.record(dtype=dtype_name(dtype), held_out=digest(self.data.fingerprint, len(self.roles.held_out)))

    @staticmethod
    def open(source: Source) -> ImageModel:
        return load_image_model(source)

    @staticmethod
    def inspect(source: Source | None, settings: RecipeSettings) -> tuple[Model, Json]:
        model = load_image_model(source, weights=False) if source else new_digits_vit(list("0123456789"))
        return model, image_facts(model)

    def _load(self) -> ImageModel:
        model = self.open(self.source) if self.source else self.workspace.cache.given.copy()
        return model.ready(self.workspace.device, self.dtype)

    def _matched_classes(self, name: str) -> tuple[list[int], list[str]]:
        """The head's output for each class of the data, and notes on that."""
        if not self.data.classes and self.model.labels:
            return [0], ["The images have no classes, so only agreement with the dense model is measured."]
        return match_classes(self.model.labels or [], self.data.classes or ["any"], name)

    def _checked_classes(self, guesses: list[str]) -> tuple[list[int], list[str]]:
        """Test a guess at the classes' outputs against what the original model predicts."""
        images = self.roles.readability.first(self.data.train, CHECKED_EXAMPLES)
        pixels = decoded(images, self.model.preprocess, self.dtype, self.workspace.progress)
        predicted = self.outputs(self.model.logits, pixels).argmax(1).numpy()
        guess = self.head_outputs, guesses
        return checked_pairing(self.model.labels or [], self.data.classes, guess, images.labels, predicted)

    @property
    def chance(self) -> float:
        """The accuracy of always naming the commonest held-out class."""
        return float(np.bincount(self.roles.held_out.labels).max() / len(self.roles.held_out))

    @property
    def held_out(self) -> Images:
        return self._images(self._slot, self.roles.held_out)

    @property
    def calibration_images(self) -> Images:
        return self._images("calibration", self.roles.calibration)

    def proxy(self, seed: int) -> Images:
        return self._images("proxy", self.roles.proxy(seed))

    def calibration(self, name: str | None = None, samples: int | None = None) -> Calibration:
        images = (
            self._images(f"{samples} images", self.roles.for_calibration(samples))
            if samples
            else self.calibration_images
        )
        return Calibration(
            images.pixels, self.batch_size, self.batch_size, images.labels if self._has_head_and_classes else None
        )

    @property
    def _has_head_and_classes(self) -> bool:
        return bool(self.data.classes) and self.model.output == "classes"

    def _images(self, slot: str, split: Split) -> Images:
        def decode() -> Images:
            pixels = decoded(split, self.model.preprocess, self.dtype, self.workspace.progress)
            labels = torch.tensor(self.head_outputs)[torch.as_tensor(split.labels)]
            return Images(pixels.to(storage_for(pixels.nbytes, self.workspace.device)), labels)

        return self.workspace.cache.get(slot, (self.identity, split.rows.tobytes()), decode)

    @property
    def test_size(self) -> int:
        return len(self.roles.held_out)

    @property
    def proxy_size(self) -> int:
        return self.roles.proxy_size

    def hold_out_development(self) -> None:
        self.roles, self._slot = self.roles.developing(), "development"

    def held_out_inputs(self, count: int) -> Calibration:
        return Calibration(self.held_out.pixels[:count], self.batch_size)

    def shown(self, place: int) -> Shown:
        return shown_image(self.data, self.roles.held_out, place)

    def classes_held_out(self) -> list[str]:
        return class_names(self.data, self.roles.held_out)

    def judge(self, model: Model) -> Judged:
        outputs = self.outputs(model.logits, self.held_out.pixels)
        return Judged(outputs, judge(outputs, self.held_out.labels).correct if self.data.classes else None)

    def timed_batches(self, model: Model) -> list[Input]:
        return [self.held_out.pixels[: min(TIMED_EXAMPLES, self.batch_size)].to(self.workspace.device)]

    def flops(self, model: Model) -> int:
        return flops(model.module, model.traced_pass)

    def compare(self, dense: Measurement, pruned: Model, recipe: Recipe) -> Outcome:
        outcome, warnings = super().compare(dense, pruned, recipe), []
        if outcome.pruned.rate and outcome.pruned.rate.low <= self.chance + 0.01:
            is_scored = all(step.method not in ("reconstruct", "auto", "merge") for step in recipe.pruning)
            warnings.append(
                f"The pruned model is at chance. Try a lower sparsity{', or --method reconstruct' * is_scored}."
            )
        return replace(outcome, warnings=outcome.warnings + warnings)


class BackboneTask(ImageTask):
    """Where the images have classes, a held-out one gets that of its nearest calibration images."""

    rules = TASK_RULES["backbone"]

    @staticmethod
    def open(source: Source) -> ImageModel:
        return load_backbone(source)

    @staticmethod
    def inspect(source: Source | None, settings: RecipeSettings) -> tuple[Model, Json]:
        assert source is not None
        return (model := load_backbone(source, weights=False)), image_facts(model)

    def _matched_classes(self, name: str) -> tuple[list[int], list[str]]:
        note = (
            f"The model has no head, so accuracy is that of a vote among the {NEIGHBOURS} nearest calibration images."
        )
        return list(range(len(self.data.classes) or 1)), [note] * bool(self.data.classes)

    def judge(self, model: Model) -> Judged:
        outputs = self.outputs(model.logits, self.held_out.pixels)
        if not self.data.classes:
            return Judged(outputs)
        from sklearn.neighbors import KNeighborsClassifier

        known = self.calibration_images
        voters = KNeighborsClassifier(min(NEIGHBOURS, len(known)), metric="cosine", weights="distance")
        voters.fit(self.outputs(model.logits, known.pixels).numpy(), known.labels.numpy())
        return Judged(outputs, voters.predict(outputs.numpy()) == self.held_out.labels.numpy())
