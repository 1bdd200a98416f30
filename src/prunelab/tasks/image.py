"""Image classifiers: calibrated on images, and scored by accuracy on held-out ones."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from prunelab.calibration.batches import Calibration
from prunelab.data.images import ImageData, Split, load_images
from prunelab.data.roles import assign_roles
from prunelab.files import Json, digest
from prunelab.models.base import Model
from prunelab.models.classes import match_classes
from prunelab.models.devices import HOST, dtype_name, halving, pick_dtype, storage_for
from prunelab.models.image import ImageModel, load_image_model, new_digits_vit
from prunelab.models.latency import flops, milliseconds_in_turns
from prunelab.models.layers import parameter_count
from prunelab.models.source import Source
from prunelab.results.bits import pack, unpack
from prunelab.results.prune import Correct, Figures, Measurement
from prunelab.specs.catalogue import DIGITS_DATA
from prunelab.specs.jobs import PruneSpec, RecipeSettings, StudySpec
from prunelab.specs.recipes import Recipe
from prunelab.specs.steps import ChannelsSpec
from prunelab.specs.sugar import recipes_of
from prunelab.specs.tasks import TASK_RULES
from prunelab.stats import crossed_effect, rate
from prunelab.tasks.base import Outcome, Task, Workspace
from prunelab.tasks.evaluator import Candidate, Evaluator, Images, PerImage
from prunelab.tasks.inspection import image_facts

T = TypeVar("T")
DECODE_BATCH = 256
LATENCY_BATCH = 32
MEMORY_REMEDY = "Use fewer images or a smaller model, or --dtype bfloat16."


def image_data(workspace: Workspace, name: str, *, whole: bool = False) -> ImageData:
    workspace.progress.stage("Reading the images")
    if name == DIGITS_DATA:
        return workspace.cache.get("digits", name, partial(load_images, name))
    return load_images(name, whole=whole, pinned=workspace.pinned("data"))


class ImageTask(Task):
    rules = TASK_RULES["image"]

    def __init__(self, workspace: Workspace, spec: StudySpec | PruneSpec, source: Source | None) -> None:
        assert spec.data is not None
        device, progress = workspace.device, workspace.progress
        if isinstance(spec, StudySpec):
            dtype, searches = pick_dtype(spec.dtype, device), True
        else:  # float32 also on a GPU, so that the export keeps the precision that the weights came with
            dtype = pick_dtype("float32" if spec.dtype == "auto" else spec.dtype, device)
            searches = recipes_of(spec, self.rules)[0].searches
        super().__init__(workspace, source, dtype, casts=spec.dtype != "auto")
        progress.stage("Loading the model")
        self.model: ImageModel = workspace.cache.get("model", (self.fingerprint, dtype, device), self._load)
        self.model.source = source  # the cached model may have come from a copy of these files
        self.data = image_data(workspace, spec.data)
        workspace.pin("data", spec.data, self.data.fingerprint)
        self.outputs, guesses = match_classes(self.model.labels or [], self.data.classes, spec.model)
        sizes = (spec.test_size, spec.calibration_size, spec.proxy_size * searches)
        self.roles = assign_roles(self.data, self.record.get("training"), *sizes)
        for text in guesses + self.roles.notes:
            progress.note(text)
        self.identity = digest(self.fingerprint, self.data.fingerprint, dtype_name(dtype), sizes, spec.batch_size)
        workspace.record(dtype=dtype_name(dtype), held_out=digest(self.data.fingerprint, len(self.roles.held_out)))
        self.batch_size = spec.batch_size or (64 if device.type == "cpu" else 256)

    @staticmethod
    def open(source: Source) -> ImageModel:
        return load_image_model(source)

    @staticmethod
    def inspect(source: Source | None, settings: RecipeSettings) -> tuple[Model, Json]:
        model = load_image_model(source, weights=False) if source else new_digits_vit(list("0123456789"))
        return model, image_facts(model)

    def _load(self) -> ImageModel:
        model = load_image_model(self.source) if self.source else self.workspace.cache.given.copy()
        return model.ready(self.workspace.device, self.dtype)

    def dense(self) -> ImageModel:
        return self.model

    def own(self) -> ImageModel:
        return self.model.copy()

    @property
    def chance(self) -> float:
        """The accuracy of always naming the commonest held-out class."""
        return float(np.bincount(self.roles.held_out.labels).max() / len(self.roles.held_out))

    @property
    def held_out(self) -> Images:
        return self._images("held out", self.roles.held_out)

    @property
    def calibration_images(self) -> Images:
        return self._images("calibration", self.roles.calibration)

    def proxy(self, seed: int) -> Images:
        return self._images("proxy", self.roles.proxy(seed))

    def calibration(self, name: str | None = None) -> Calibration:
        images = self.calibration_images
        return Calibration(images.pixels, self.batch_size, self.batch_size, images.labels)

    def _images(self, slot: str, split: Split) -> Images:
        def decode() -> Images:
            pixels = torch.empty((len(split), *self.model.example.shape[1:]), dtype=self.dtype, device=HOST)
            for start in range(0, len(split), DECODE_BATCH):
                self.workspace.progress.check_stop()
                part = slice(start, start + DECODE_BATCH)
                pixels[part] = self.model.preprocess(split.take(part).images())
            labels = torch.tensor(self.outputs)[torch.as_tensor(split.labels)]
            return Images(pixels.to(storage_for(pixels.nbytes, self.workspace.device)), labels)

        return self.workspace.cache.get(slot, (self.identity, split.rows.tobytes()), decode)

    def within_memory(self, work: Callable[[int], T]) -> T:
        """`work(batch size)`; a batch that proved too large stays halved."""

        def remembering(size: int) -> T:
            self.batch_size = size
            return work(size)

        return halving(remembering, self.batch_size, self.workspace.progress.note, MEMORY_REMEDY)

    def score(self, candidate: Candidate, images: Images, model: Model | None = None) -> PerImage:
        """Of the dense model under the candidate's cuts, unless another `model` is given."""
        tick = self.workspace.progress.check_stop
        return self.within_memory(lambda size: Evaluator(model or self.model, images, size).score(candidate, tick))

    def measure_dense(self, recipe: Recipe) -> Measurement:
        self.workspace.progress.stage("Testing the dense model")
        return self._measure(self.model)

    def _measure(self, model: Model) -> Measurement:
        correct, count = self.score([], self.held_out, model).correct, parameter_count(model.module)
        return Measurement(
            accuracy=float(correct.mean()),
            rate=rate(int(correct.sum()), len(correct)),
            parameters=count,
            bytes=count * self.export_dtype.itemsize,
            flops=flops(model.module, partial(model.logits, model.example)),
            latency_ms=None,
            latency_of="",
            widths=[group.width for group in model.groups],
            per_example=Correct(correct=pack(correct)),
        )

    def compare(self, dense: Measurement, pruned: Model, recipe: Recipe) -> Outcome:
        self.workspace.progress.stage("Testing")
        device, measured = self.workspace.device, self._measure(pruned)
        pixels = self.held_out.pixels[: min(LATENCY_BATCH, self.batch_size)].to(device)
        times = milliseconds_in_turns(
            [(each.module, partial(each.logits, pixels)) for each in (self.model, pruned)], device
        )
        sides: list[Figures] = [
            side.model_copy(update={"latency_ms": time, "latency_of": f"{len(pixels)} images"})
            for side, time in zip((dense, measured), times, strict=True)
        ]
        assert dense.per_example and measured.per_example and measured.rate
        before, after = unpack(dense.per_example.correct), unpack(measured.per_example.correct)
        drop, notes = crossed_effect((before.astype(float) - after)[None]).summary(0.05), []
        if measured.rate.low <= self.chance + 0.01:
            reconstructed = any(isinstance(step, ChannelsSpec) and step.reconstructs for step in recipe.steps)
            other_method = "" if reconstructed else ", or --method reconstruct"
            notes.append(f"The pruned model is at chance. Try a lower sparsity{other_method}.")
        if (most := getattr(recipe.steps[0], "max_drop", None)) is not None and drop.mean > most:
            notes.append(
                f"On held-out images the drop is {drop.mean:.3f}, above --max-drop. Try a larger --proxy-size."
            )
        summary = f"Accuracy {before.mean():.3f} → {after.mean():.3f}."
        return Outcome(sides[0], sides[1], summary, notes, drop, len(after), measured.per_example)
