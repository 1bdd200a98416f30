"""CLIP and its kin: both towers are calibrated, and scored by zero-shot classification."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import cycle, islice
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.batches import Calibration
from prunelab.data.text.windows import BUILT_IN_TEXT
from prunelab.models.inputs import Input
from prunelab.models.kinds.encoders import ImageTextModel
from prunelab.models.source import Source
from prunelab.specs.inputs import TaskInputs
from prunelab.specs.settings import IMAGE_ROLES
from prunelab.specs.tasks import TASK_RULES
from prunelab.tasks.base import FetchedData
from prunelab.tasks.compared import RANKING_EXAMPLES, TIMED_EXAMPLES, ModelResults
from prunelab.tasks.image import ImageDataTask, fetch_images, image_data
from prunelab.tasks.image_evaluator import score_logits
from prunelab.tasks.multi_input import Features, MultiInputTask

PROMPT = "a photo of a {}."
HELD_OUT_SENTENCES = 16  # This many built-in sentences test the text tower, if there are no class names.


def _with_image_columns(inputs: TaskInputs) -> TaskInputs:
    columns = {role: name for role, name in inputs.columns.items() if role in IMAGE_ROLES}
    return inputs.model_copy(update={"columns": columns})


class ImageTextTask(ImageDataTask, MultiInputTask):
    rules = TASK_RULES["image_text"]
    open = ImageTextModel.load
    usual_batch: ClassVar[dict[str, int]] = {"cpu": 16, "gpu": 64}

    @classmethod
    def fetch_data(cls, inputs: TaskInputs, source: Source | None, pinned: str | None) -> Iterator[FetchedData]:
        yield fetch_images("images", _with_image_columns(inputs), pinned, unlabelled=True)
        yield from super().fetch_data(inputs, source, pinned)

    @classmethod
    def text_columns(cls, inputs: TaskInputs, name: str) -> dict[str, str]:
        return {role: column for role, column in inputs.columns.items() if role not in IMAGE_ROLES}

    def read_data(self) -> None:
        self.data = image_data(self.workspace, self.inputs.data, _with_image_columns(self.inputs), unlabelled=True)
        self.workspace.pin("data", self.inputs.data, self.data.fingerprint)
        self.split_images(None)
        self.sentences = re.split(r"(?<=[.?!])\s+", BUILT_IN_TEXT.read_text(encoding="utf-8").strip())
        self.prompts = [PROMPT.format(name.replace("_", " ")) for name in self.data.classes]

    def read_calibration(self, name: str | None, count: int) -> tuple[list[Features], None]:
        if name:
            texts = [example.text for example in self.calibration_texts(name)]
        else:
            texts = [*self.prompts, *self.sentences[HELD_OUT_SENTENCES:]]
            used = "the class names and a built-in text" if self.prompts else "a built-in text"
            self.note(
                f"The text tower is calibrated on {used}. Give --calibration a file of your own captions or queries."
            )
        pixels = self.decoded(self.roles.for_calibration(count), self.model.pixels)
        captions = list(islice(cycle(texts), len(pixels)))
        return _pairs(pixels, self.model.tokens(captions)), None

    @cached_property
    def _pixels_and_tokens(self) -> tuple[Tensor, Tensor]:
        texts = self.prompts or self.sentences[:HELD_OUT_SENTENCES]
        return self.decoded(self.test_split, self.model.pixels), self.model.tokens(texts)

    def test_inputs(self) -> Calibration:
        pixels, tokens = self._pixels_and_tokens
        return Calibration(_pairs(pixels[:RANKING_EXAMPLES], tokens), self.batch.size)

    def timed_batches(self, model: ImageTextModel) -> list[Input]:
        pixels, tokens = self._pixels_and_tokens
        pixels = pixels[: min(TIMED_EXAMPLES, self.batch.size)]
        return [{"pixel_values": pixels, "input_ids": tokens[torch.arange(len(pixels)) % len(tokens)]}]

    def evaluate(self, model: ImageTextModel) -> ModelResults:
        def embed(pixels: Input, tokens: Input) -> tuple[Tensor, Tensor]:
            return model.embeddings({"pixel_values": pixels, "input_ids": tokens})

        pixels, tokens = self._pixels_and_tokens
        images = self.outputs(lambda batch: embed(batch, tokens[:1])[0], pixels)
        texts = self.outputs(lambda batch: embed(pixels[:1], batch)[1], tokens)
        labels = torch.as_tensor(self.test_split.labels)
        return ModelResults((images, texts), score_logits(images @ texts.T, labels).correct if self.prompts else None)

    def agreements(self, original: tuple[Tensor, Tensor], pruned: tuple[Tensor, Tensor]) -> tuple[str, np.ndarray]:
        """Return the images' agreements, lowered to the texts' mean if that tower changed more."""
        name, images = super().agreements(original[0], pruned[0])
        _, texts = super().agreements(original[1], pruned[1])
        return name, images - max(0, images.mean() - texts.mean())


def _pairs(pixels: Tensor, tokens: Tensor) -> list[Features]:
    return [{"pixel_values": image, "input_ids": text} for image, text in zip(pixels, cycle(tokens), strict=False)]
