"""Text classifiers and sentence embedders."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from prunelab.errors import InputError
from prunelab.files import read_json
from prunelab.models.fidelity import Output
from prunelab.models.inputs import Input
from prunelab.models.kinds import kind_of
from prunelab.models.source import Source
from prunelab.models.towers import Towers

# Of hidden states, and of a mask that is 1 for a token and 0 for padding on either side. Several are joined in
# this order, as sentence-transformers joins them.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, mask: (hidden * mask * (mask.float().cumsum(1) == 1)).sum(1),
    "max": lambda hidden, mask: hidden.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1),
    "lasttoken": lambda hidden, mask: (hidden * mask * (mask.flip(1).float().cumsum(1).flip(1) == 1)).sum(1),
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"Tanh": torch.tanh, "Identity": torch.clone}


@dataclass(eq=False)
class TextClassifier(Towers):
    task = "classifier"

    @property
    def labels(self) -> list[str]:
        return [name for _, name in sorted(self.module.config.id2label.items())]

    @property
    def output(self) -> Output:
        """A single score, as of a reranker, or several labels at once, are no choice between classes."""
        config = self.module.config
        return (
            "classes"
            if config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
            else "vector"
        )

    def logits(self, inputs: Input) -> Tensor:
        return self.module(**self.given(inputs), **_without_cache(self.module)).logits


def _without_cache(module: Any) -> dict[str, bool]:
    return {"use_cache": False} if getattr(module.config, "use_cache", False) and not _is_encoder(module) else {}


def _is_encoder(module: Any) -> bool:
    return not module.config.is_encoder_decoder and not any(
        getattr(each, "is_causal", False) for each in module.modules()
    )


@dataclass(frozen=True)
class Pooling:
    """From a text's hidden states to its embedding, as sentence-transformers' modules.json lists it."""

    modes: tuple[str, ...] = ("mean",)
    dense: tuple[tuple[dict[str, Tensor], str], ...] = ()  # each layer's tensors, and its activation
    normalises: bool = False
    longest: int | None = None  # text, in tokens

    @staticmethod
    def read(folder: Path) -> "Pooling | None":
        if not (folder / "modules.json").exists():
            return None
        modes, dense, kinds = ["mean"], [], []
        for module in read_json(folder / "modules.json"):
            kinds.append(kind := module["type"].rpartition(".")[2])
            own = folder / module["path"]
            if kind == "Pooling":
                modes = _pooling_modes(read_json(own / "config.json"))
            elif kind == "Dense" and (own / "model.safetensors").exists():
                activation = read_json(own / "config.json")["activation_function"].rpartition(".")[2]
                dense.append((load_file(own / "model.safetensors"), activation))
            elif kind not in ("Transformer", "Normalize"):
                raise InputError(
                    f"The embedder's modules.json lists a {kind} module that prunelab cannot read. It reads Pooling, "
                    "Normalize, and Dense modules that are stored as safetensors."
                )
        if unknown := [*(set(modes) - set(POOLINGS)), *({name for _, name in dense} - set(ACTIVATIONS))]:
            raise InputError(
                f"The embedder uses {unknown[0]}, which prunelab does not support. It supports the poolings "
                f"{', '.join(POOLINGS)} and the activations {', '.join(ACTIVATIONS)}."
            )
        settings = read_json(path) if (path := folder / "sentence_bert_config.json").exists() else {}
        return Pooling(tuple(modes), tuple(dense), "Normalize" in kinds, settings.get("max_seq_length"))

    def __call__(self, hidden: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = torch.ones_like(hidden[..., :1]) if mask is None else mask[..., None].to(hidden)
        vectors = torch.cat([POOLINGS[mode](hidden, mask) for mode in self.modes], -1)
        for tensors, activation in self.dense:
            weight, bias = (
                tensors[name].to(vectors) if name in tensors else None for name in ("linear.weight", "linear.bias")
            )
            assert weight is not None
            vectors = ACTIVATIONS[activation](functional.linear(vectors, weight, bias))
        return functional.normalize(vectors, dim=-1) if self.normalises else vectors


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    chosen = [
        key.removeprefix("pooling_mode_") for key, value in config.items() if key.startswith("pooling_mode_") and value
    ]
    modes = [each.removesuffix("_tokens").removesuffix("_token") for each in chosen]
    return [each for each in dict.fromkeys([*POOLINGS, *modes]) if each in modes]


@dataclass(eq=False)
class Embedder(Towers):
    task = "embedder"

    pooling: Pooling | None = field(default=None, kw_only=True)  # None if the checkpoint does not say

    @classmethod
    def class_of(cls, source: Source) -> Any:
        from transformers import AutoModel

        return AutoModel if kind_of(source).task == "language" else super().class_of(source)

    @classmethod
    def parts_in(cls, source: Source) -> dict[str, Any]:
        return {"pooling": Pooling.read(source.path)}

    @property
    def output(self) -> Output:
        return "vector"

    @property
    def position_limit(self) -> int:
        return (self.pooling and self.pooling.longest) or super().position_limit

    def logits(self, inputs: Input) -> Tensor:
        hidden = self.module.base_model(**self.given(inputs), **_without_cache(self.module))[0]
        return (self.pooling or Pooling())(hidden, inputs.get("attention_mask"))
