"""Encoders: text classifiers, sentence embedders, and models like CLIP that embed both images and texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from tokenizers import normalizers
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.models.base import Output
from prunelab.models.embedder_files import EmbedderSettings, read_embedder_settings
from prunelab.models.inputs import Input
from prunelab.models.kinds.detection import kind_of
from prunelab.models.kinds.language import learnt_positions
from prunelab.models.kinds.towers import EXAMPLE_TEXT, MultiInputModel
from prunelab.models.source import Source

WITH_WEIGHTS = ("Dense", "LayerNorm")


@dataclass(frozen=True)
class Pooling:
    """sentence-transformers' modules after the transformer. No step changes them, so a model's copies share them."""

    settings: EmbedderSettings
    modules: nn.Sequential

    @staticmethod
    def read(folder: Path) -> "Pooling | None":
        if (settings := read_embedder_settings(folder)) is None:
            return None
        from sentence_transformers.sentence_transformer import modules as library

        modules = []
        for name, path in settings.modules:
            if name in WITH_WEIGHTS and not (folder / path / "model.safetensors").exists():  # it would read a pickle
                raise InputError(
                    f"The embedder's {name} module has no {path}/model.safetensors. Load and save the model with "
                    "sentence-transformers, which converts its weights."
                )
            modules.append(getattr(library, name).load(str(folder), subfolder=path, local_files_only=True))
        # The library's version branches on the mask's values, which cannot be traced for ONNX.
        modules[0]._exclude_prompt_from_mask = _without_prompt
        return Pooling(settings, nn.Sequential(*modules).eval().requires_grad_(False))

    @staticmethod
    @cache
    def mean() -> "Pooling":
        """Return what the library uses for an encoder without a modules.json."""
        from sentence_transformers.sentence_transformer import modules as library

        return Pooling(EmbedderSettings(), nn.Sequential(library.Pooling(0, "mean")))  # it only reports that size

    @property
    def skips_prompt(self) -> bool:
        return bool(self.settings.prompt) and not self.modules[0].include_prompt

    def __call__(self, hidden: Tensor, mask: Tensor | None, prompt_tokens: int = 0) -> Tensor:
        features = {"token_embeddings": hidden, "prompt_length": prompt_tokens}
        if mask is not None:
            features["attention_mask"] = mask
        weights = {name: weight.to(hidden) for name, weight in self.modules.named_parameters()}
        pooled = torch.func.functional_call(self.modules, weights, (features,))["sentence_embedding"]
        return pooled[:, : self.settings.dimensions]


def _without_prompt(mask: Tensor, prompt_tokens: int) -> Tensor:
    return mask * (mask.cumsum(1) > prompt_tokens)


@dataclass(eq=False)
class TextClassifier(MultiInputModel):
    task = "classifier"

    @property
    def labels(self) -> list[str]:
        return [name for _, name in sorted(self.module.config.id2label.items())]

    @property
    def output(self) -> Output:
        # A single score, as of a reranker, or several labels at once, are no choice between classes.
        config = self.module.config
        is_single_label = config.problem_type in (None, "single_label_classification")
        return "classes" if config.num_labels > 1 and is_single_label else "vector"

    def logits(self, inputs: Input) -> Tensor:
        return self.module(**self.given(inputs), **_without_cache(self.module)).logits


def _without_cache(module: Any) -> dict[str, bool]:
    """Return the option that turns off the KV cache, if the module has a decoder that would fill one."""
    if not getattr(module.config, "use_cache", False):
        return {}
    is_causal = any(getattr(layer, "is_causal", False) for layer in module.modules())
    return {"use_cache": False} if is_causal or module.config.is_encoder_decoder else {}


@dataclass(eq=False)
class Embedder(MultiInputModel):
    """A model that gives the vectors that sentence-transformers' `encode` gives for the same folder."""

    task = "embedder"
    output = "vector"

    pooling: Pooling | None = field(default=None, kw_only=True)  # None if the checkpoint does not say

    @classmethod
    def load(cls, source: Source, *, weights: bool = True) -> Self:
        # Read first, so that a folder which cannot be followed is refused without its weights.
        folder = source.embedder_folder
        settings = read_embedder_settings(folder) if folder else None
        model = super().load(source, weights=weights)
        if weights and settings and settings.lower_case and not model.tokenizer.is_fast:
            raise InputError(f"{source.name} sets do_lower_case, which prunelab follows only with a tokenizer.json.")
        return model

    @classmethod
    def class_of(cls, source: Source) -> Any:
        from transformers import AutoModel

        kind = kind_of(source)
        # sentence-transformers saves the encoder alone, and some of its folders still declare the head that it had.
        has_stale_head = source.embedder_folder and (kind.class_name or "").endswith(("MaskedLM", "PreTraining"))
        return AutoModel if kind.task == "language" or has_stale_head else super().class_of(source)

    def load_parts(self, stock: Source) -> None:
        self.pooling = Pooling.read(stock.path)

    @property
    def embedder_settings(self) -> EmbedderSettings:
        return self.pooling.settings if self.pooling else EmbedderSettings()

    @property
    def position_limit(self) -> int:
        if (limit := self.embedder_settings.max_tokens) is None:
            return super().position_limit
        return min(limit, learnt_positions(self.module) or limit)

    def encoded(self, texts: Sequence[str], seconds: Sequence[str] | None = None) -> list[dict[str, Tensor]]:
        settings = self.embedder_settings
        with _lower_casing(self.tokenizer, settings.lower_case):
            return super().encoded([settings.prompt + text for text in texts], seconds)

    def logits(self, inputs: Input) -> Tensor:
        given = self.given(inputs)
        hidden = self.module.base_model(**given, **_without_cache(self.module))[0]
        pooling = self.pooling or Pooling.mean()
        prompt_tokens = self._prompt_tokens() if pooling.skips_prompt else 0
        return pooling(hidden, given.get("attention_mask"), prompt_tokens)

    def _prompt_tokens(self) -> int:
        """Count the prompt's tokens with those that open a text, but not the one that closes it."""
        with _lower_casing(self.tokenizer, self.embedder_settings.lower_case):
            tokens = self.tokenizer(self.embedder_settings.prompt)["input_ids"]
        return len(tokens) - 1 if tokens[-1] in self.tokenizer.all_special_ids else len(tokens)

    def similarities(self, first: Tensor, second: Tensor) -> Tensor:
        """Compare each pair of embeddings by the function that the model's settings name."""
        from sentence_transformers import SimilarityFunction

        return SimilarityFunction.to_similarity_pairwise_fn(self.embedder_settings.similarity)(first, second)


@contextmanager
def _lower_casing(tokenizer: Any, is_wanted: bool) -> Iterator[None]:
    """Make the tokenizer lower-case for a while, so its saved files stay the same. `str.lower` spoils [SEP]."""
    if not is_wanted:
        yield
        return
    backend = tokenizer.backend_tokenizer
    original = backend.normalizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [original])])
    try:
        yield
    finally:
        backend.normalizer = original


@dataclass(eq=False)
class ImageTextModel(MultiInputModel):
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
