"""Encoders: text classifiers, sentence embedders, and models like CLIP that embed both images and texts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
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
from prunelab.models.kinds.multi_input import EXAMPLE_TEXT, MultiInputModel
from prunelab.models.source import Source
from prunelab.structure.layers import overridden

WITH_WEIGHTS = ("Dense", "LayerNorm")


@dataclass(eq=False)
class TextClassifier(MultiInputModel):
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
        return self.module(**self.on_device(inputs), **_without_cache(self.module)).logits


def _without_cache(module: Any) -> dict[str, bool]:
    """Return the option that turns off the KV cache, if the module has a decoder that would fill one."""
    if not getattr(module.config, "use_cache", False):
        return {}
    is_causal = any(getattr(layer, "is_causal", False) for layer in module.modules())
    return {"use_cache": False} if is_causal or module.config.is_encoder_decoder else {}


@dataclass(eq=False)
class Embedder(MultiInputModel):
    """A model that gives the vectors that sentence-transformers' `encode` gives for the same folder."""

    output = "vector"

    embedder_settings: EmbedderSettings = field(default_factory=EmbedderSettings, kw_only=True)
    # These are the modules after the transformer, if the checkpoint lists any. No step changes them: copies share them.
    pooling: nn.Sequential | None = field(default=None, kw_only=True)

    @classmethod
    def load(cls, source: Source, *, weights: bool = True) -> Self:
        if source.embedder_folder:  # A folder that cannot be followed is refused without its weights.
            read_embedder_settings(source.embedder_folder)
        return super().load(source, weights=weights)

    @classmethod
    def class_of(cls, source: Source) -> Any:
        from transformers import AutoModel

        kind = kind_of(source)
        # sentence-transformers saves the encoder alone, and some of its folders still declare the head that it had.
        has_stale_head = source.embedder_folder and (kind.class_name or "").endswith(("MaskedLM", "PreTraining"))
        return AutoModel if kind.task == "language" or has_stale_head else super().class_of(source)

    def load_parts(self, stock: Source) -> None:
        if (settings := read_embedder_settings(stock.path)) is None:
            return
        if settings.lower_case and not self.tokenizer.is_fast:
            raise InputError(f"{stock.name} sets do_lower_case, which prunelab follows only with a tokenizer.json.")
        self.embedder_settings = settings
        self.pooling = _load_pooling(stock.path, settings)

    @property
    def position_limit(self) -> int:
        if (limit := self.embedder_settings.max_tokens) is None:
            return super().position_limit
        return min(limit, learnt_positions(self.module) or limit)

    def encoded(self, texts: Sequence[str], seconds: Sequence[str] | None = None) -> list[dict[str, Tensor]]:
        with self._lower_casing():
            return super().encoded([self.embedder_settings.prompt + text for text in texts], seconds)

    def _lower_casing(self) -> AbstractContextManager[None]:
        """Make the tokenizer lower-case for a while, so its saved files stay the same. `str.lower` spoils [SEP]."""
        if not self.embedder_settings.lower_case:
            return nullcontext()
        backend = self.tokenizer.backend_tokenizer
        lowering = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return overridden(backend, "normalizer", lowering)

    def logits(self, inputs: Input) -> Tensor:
        batch, pooling = self.on_device(inputs), self.pooling or _mean_pooling()
        hidden = self.module.base_model(**batch, **_without_cache(self.module))[0]
        skips_prompt = self.embedder_settings.prompt and not pooling[0].include_prompt
        features = {"token_embeddings": hidden, "prompt_length": self._prompt_tokens() if skips_prompt else 0}
        if "attention_mask" in batch:
            features["attention_mask"] = batch["attention_mask"]
        weights = {name: weight.to(hidden) for name, weight in pooling.named_parameters()}
        pooled = torch.func.functional_call(pooling, weights, (features,))["sentence_embedding"]
        return pooled[:, : self.embedder_settings.dimensions]

    def _prompt_tokens(self) -> int:
        """Count the prompt's tokens with those that open a text, but not the one that closes it."""
        with self._lower_casing():
            tokens = self.tokenizer(self.embedder_settings.prompt)["input_ids"]
        return len(tokens) - 1 if tokens[-1] in self.tokenizer.all_special_ids else len(tokens)

    def similarities(self, first: Tensor, second: Tensor) -> Tensor:
        """Compare each pair of embeddings by the function that the model's settings name."""
        from sentence_transformers import SimilarityFunction

        return SimilarityFunction.to_similarity_pairwise_fn(self.embedder_settings.similarity)(first, second)


def _load_pooling(folder: Path, settings: EmbedderSettings) -> nn.Sequential:
    from sentence_transformers.sentence_transformer import modules as library

    modules = []
    for name, path in settings.modules:
        if name in WITH_WEIGHTS and not (folder / path / "model.safetensors").exists():  # It would read a pickle.
            raise InputError(
                f"The embedder's {name} module has no {path}/model.safetensors. Load and save the model with "
                "sentence-transformers, which converts its weights."
            )
        modules.append(getattr(library, name).load(str(folder), subfolder=path, local_files_only=True))
    # The library's version branches on the mask's values, which cannot be traced for ONNX.
    modules[0]._exclude_prompt_from_mask = _without_prompt
    return nn.Sequential(*modules).eval().requires_grad_(False)


def _without_prompt(mask: Tensor, prompt_tokens: int) -> Tensor:
    return mask * (mask.cumsum(1) > prompt_tokens)


@cache
def _mean_pooling() -> nn.Sequential:
    """Return what sentence-transformers uses for an encoder without a modules.json."""
    from sentence_transformers.sentence_transformer import modules as library

    return nn.Sequential(library.Pooling(0, "mean"))  # It only reports that size.


@dataclass(eq=False)
class ImageTextModel(MultiInputModel):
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
        output = self.module(**self.on_device(inputs))
        return output.image_embeds, output.text_embeds

    def logits(self, inputs: Input) -> Tensor:
        return torch.cat(self.embeddings(inputs), -1)
