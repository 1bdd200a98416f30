"""From a text's hidden states to its embedding, by sentence-transformers' own modules."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.models.embedder_files import EmbedderSettings, read_embedder_settings

WITH_WEIGHTS = ("Dense", "LayerNorm")


@dataclass(frozen=True)
class Pooling:
    """The modules after the transformer. No step changes them, so the copies of a model share them."""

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
        weights = {name: each.to(hidden) for name, each in self.modules.named_parameters()}
        pooled = torch.func.functional_call(self.modules, weights, (features,))["sentence_embedding"]
        return pooled[:, : self.settings.dimensions]


def _without_prompt(mask: Tensor, prompt_tokens: int) -> Tensor:
    return mask * (mask.cumsum(1) > prompt_tokens)
