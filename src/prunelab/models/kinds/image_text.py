"""Models that embed images and texts in one space, such as CLIP and SigLIP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor, nn

from prunelab.models.inputs import Input
from prunelab.models.kinds.towers import EXAMPLE_TEXT, Towers


@dataclass(eq=False)
class ImageTextModel(Towers):
    task = "image_text"
    output = "vector"
    processor_class = "AutoImageProcessor"

    @property
    def image_blocks(self) -> list[nn.Module]:
        return [block for name, block in self.blocks.items() if "vision" in name]

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return self.processor(list(images), return_tensors="pt")["pixel_values"]

    def tokens(self, texts: Sequence[str]) -> Tensor:
        """Tokenise the texts, padded to the full length as SigLIP was trained. CLIP does not look past a text's end."""
        options = {"padding": "max_length", "truncation": True, "max_length": self.position_limit}
        return self.tokenizer(list(texts), return_tensors="pt", **options)["input_ids"]

    @cached_property
    def example(self) -> Input:
        shape = self.pixels([Image.new("RGB", (64, 64))]).shape
        pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": pixels, "input_ids": self.tokens([EXAMPLE_TEXT])}

    def embeddings(self, inputs: Input) -> tuple[Tensor, Tensor]:
        """Return the unit-length embeddings of the images and of the texts, which need not be as many."""
        output = self.module(**self.given(inputs))
        return output.image_embeds, output.text_embeds

    def logits(self, inputs: Input) -> Tensor:
        return torch.cat(self.embeddings(inputs), -1)
