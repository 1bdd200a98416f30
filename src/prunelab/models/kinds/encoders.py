"""Text classifiers and sentence embedders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from tokenizers import normalizers
from torch import Tensor

from prunelab.errors import InputError
from prunelab.models.base import Output
from prunelab.models.embedder_files import EmbedderSettings, read_embedder_settings
from prunelab.models.inputs import Input
from prunelab.models.kinds.detection import kind_of
from prunelab.models.kinds.language import learnt_positions
from prunelab.models.kinds.pooling import Pooling
from prunelab.models.kinds.towers import Towers
from prunelab.models.source import Source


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


@dataclass(eq=False)
class Embedder(Towers):
    """Gives the vectors that sentence-transformers' `encode` gives for the same folder."""

    task = "embedder"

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

    @classmethod
    def parts_in(cls, source: Source) -> dict[str, Any]:
        return {"pooling": Pooling.read(source.path)}

    @property
    def output(self) -> Output:
        return "vector"

    @property
    def embedder_settings(self) -> EmbedderSettings:
        return self.pooling.settings if self.pooling else EmbedderSettings()

    @property
    def position_limit(self) -> int:
        if (most := self.embedder_settings.max_tokens) is None:
            return super().position_limit
        return min(most, learnt_positions(self.module) or most)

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
        return len(tokens) - (tokens[-1] in self.tokenizer.all_special_ids)

    def similarities(self, first: Tensor, second: Tensor) -> Tensor:
        """Compare each pair of embeddings by the function that the model's settings name."""
        from sentence_transformers import SimilarityFunction

        return SimilarityFunction.to_similarity_pairwise_fn(self.embedder_settings.similarity)(first, second)


@contextmanager
def _lower_casing(tokenizer: Any, is_wanted: bool) -> Iterator[None]:
    """Only for a while, since an export's tokenizer files stay as they are. `str.lower` would spoil special tokens."""
    if not is_wanted:
        yield
        return
    backend = tokenizer.backend_tokenizer
    own = backend.normalizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [own])])
    try:
        yield
    finally:
        backend.normalizer = own
