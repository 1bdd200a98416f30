"""CLIP and its kin: both towers are calibrated, and scored by naming the classes that they were never fitted to."""

import re
from functools import cached_property
from itertools import cycle, islice
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.images.loading import Split
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.evaluate.image_splits import assign_roles
from prunelab.models.inputs import Input
from prunelab.models.kinds.image_text import ImageTextModel
from prunelab.specs.jobs import IMAGE_ROLES
from prunelab.specs.sugar import calibration_size
from prunelab.specs.tasks import TASK_RULES
from prunelab.tasks.compared import TIMED_EXAMPLES, Judged, Shown
from prunelab.tasks.image import class_names, decoded, image_data, shown_image
from prunelab.tasks.image_evaluator import judge
from prunelab.tasks.towers import TowersTask

PROMPT = "a photo of a {}."
HELD_OUT_SENTENCES = 16  # of the built-in text, where the images have no classes to name


class ImageTextTask(TowersTask):
    rules, model_class, noun = TASK_RULES["image_text"], ImageTextModel, "images"
    usual_batch: ClassVar[dict[str, int]] = {"cpu": 16, "gpu": 64}

    def read_data(self) -> None:
        columns = {role: name for role, name in self.spec.columns.items() if role in IMAGE_ROLES}
        settings = self.spec.model_copy(update={"columns": columns})  # the others are those of its calibration
        self.data = image_data(self.workspace, self.data_name, settings, unlabelled=True)
        self.workspace.pin("data", self.data_name, self.data.fingerprint)
        sizes = self.spec.test_size, calibration_size(self.spec, self.rules), 0, self.development_size
        self.roles = assign_roles(self.data, None, *sizes, self.workspace.progress.note)
        self.sentences = re.split(r"(?<=[.?!])\s+", BUILT_IN_TEXT.read_text(encoding="utf-8").strip())
        self.prompts = [PROMPT.format(name.replace("_", " ")) for name in self.data.classes]

    def _pixels(self, split: Split) -> Tensor:
        return decoded(split, self.model.pixels, self.dtype, self.workspace.progress)

    def read_calibration(self, name: str | None, count: int) -> tuple[list[dict[str, Tensor]], None]:
        if name:
            texts = [each.text for each in self.other_texts(name, "label")]
        else:
            texts = [*self.prompts, *self.sentences[HELD_OUT_SENTENCES:]]
            self.workspace.progress.note(
                f"The text tower is calibrated on {'the class names and ' * bool(self.prompts)}a built-in text. "
                "Give --calibration a file of your own captions or queries."
            )
        pixels = self._pixels(self.roles.for_calibration(count))
        tokens = self.model.tokens(list(islice(cycle(texts), len(pixels))))
        return [{"pixel_values": image, "input_ids": text} for image, text in zip(pixels, tokens, strict=True)], None

    @cached_property
    def _held_out(self) -> tuple[Tensor, Tensor]:
        return self._pixels(self.roles.held_out), self.model.tokens(self.prompts or self.sentences[:HELD_OUT_SENTENCES])

    @property
    def test_size(self) -> int:
        return len(self.roles.held_out)

    def hold_out_development(self) -> None:
        self.roles = self.roles.developing()

    def held_out_inputs(self, count: int) -> Calibration:
        pixels, tokens = self._held_out
        pairs = zip(pixels[:count], cycle(tokens), strict=False)
        return Calibration([{"pixel_values": image, "input_ids": text} for image, text in pairs], self.batch_size)

    def shown(self, place: int) -> Shown:
        return shown_image(self.data, self.roles.held_out, place)

    def classes_held_out(self) -> list[str]:
        return class_names(self.data, self.roles.held_out)

    def timed_batches(self, model: ImageTextModel) -> list[Input]:
        """An image and a text each."""
        pixels, tokens = self._held_out
        pixels = pixels[: min(TIMED_EXAMPLES, self.batch_size)]
        return [{"pixel_values": pixels, "input_ids": tokens[torch.arange(len(pixels)) % len(tokens)]}]

    def judge(self, model: ImageTextModel) -> Judged:
        pixels, tokens = self._held_out
        images = self.outputs(
            lambda batch: model.embeddings({"pixel_values": batch, "input_ids": tokens[:1]})[0], pixels
        )
        texts = self.outputs(
            lambda batch: model.embeddings({"pixel_values": pixels[:1], "input_ids": batch})[1], tokens
        )
        labels = torch.as_tensor(self.roles.held_out.labels)
        return Judged((images, texts), judge(images @ texts.T, labels).correct if self.prompts else None)

    def agreements(self, dense: tuple[Tensor, Tensor], pruned: tuple[Tensor, Tensor]) -> tuple[str, np.ndarray]:
        """The images', lowered to the texts' mean if that tower changed more."""
        (name, images), (_, texts) = (TowersTask.agreements(self, *pair) for pair in zip(dense, pruned, strict=True))
        return name, images - max(0, images.mean() - texts.mean())
