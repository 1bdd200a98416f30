"""Encoder-decoders: from text to text, as T5, and from speech to text, as Whisper."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from prunelab.files import Json
from prunelab.models.inputs import Input, map_tensors, stack_examples
from prunelab.models.kinds.multi_input import EXAMPLE_TEXT, MultiInputModel
from prunelab.models.source import Source
from prunelab.structure.heads import PRUNED_HEADS

MAX_NEW_TOKENS = 256
MIN_NEW_TOKENS = 32


@dataclass(eq=False)
class EncoderDecoder(MultiInputModel):
    output = "tokens"

    def _example_source(self) -> dict[str, Tensor]:
        return {"input_ids": self.encoded([EXAMPLE_TEXT])[0]["input_ids"]}

    @cached_property
    def example(self) -> Input:
        return map_tensors(self._example_source() | {"decoder_input_ids": torch.arange(3, 11)}, lambda row: row[None])

    def logits(self, inputs: Input) -> Tensor:
        return self.module(**self.on_device(inputs), use_cache=False).logits

    def _max_new_tokens(self, sources: Sequence[dict[str, Tensor]]) -> int:
        longest = max(len(source["input_ids"]) for source in sources)
        return min(MAX_NEW_TOKENS, self.position_limit - 1, max(MIN_NEW_TOKENS, 2 * longest))

    def _batch(self, sources: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        return dict(self.tokenizer.pad([{"input_ids": row["input_ids"]} for row in sources], return_tensors="pt"))

    @torch.no_grad()
    def replies(self, sources: Sequence[dict[str, Tensor]]) -> list[Tensor]:
        """Decode each source greedily, and return its tokens from the decoder's start token to its end token."""
        limit = self._max_new_tokens(sources)
        greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": limit, "max_length": None}
        generated = self.module.generate(**self.on_device(self._batch(sources)), **greedy, return_dict_in_generate=True)
        rows = generated["sequences"].cpu()
        end_tokens = self.module.generation_config.eos_token_id
        ends = torch.isin(rows[:, 1:], torch.tensor(-1 if end_tokens is None else end_tokens))
        return [row[: 2 + int(end.byte().argmax())] if end.any() else row for row, end in zip(rows, ends, strict=True)]


@dataclass(eq=False)
class SpeechModel(EncoderDecoder):
    processor_class = "AutoFeatureExtractor"

    @classmethod
    def load(cls, source: Source, *, weights: bool = True) -> Self:
        model = super().load(source, weights=weights)
        if weights and (listed := model._alignment_heads):
            # Each block records its own, numbered as in the uncut attention, and keeps them when it is copied or moves.
            for number, block in enumerate(model.module.get_decoder().layers):
                heads = _heads_left(block)
                indices = [index for layer, index in listed if layer == number]
                block.alignment_heads = [heads[index] for index in indices if index < len(heads)]
        return model

    @property
    def _alignment_heads(self) -> list[list[int]] | None:
        """The cross-attention heads with which Whisper times its words, each as its block's number and its own."""
        return getattr(self.module.generation_config, "alignment_heads", None)

    def generation_edits(self) -> Json:
        """Return the alignment heads that are left, or else all heads of the decoder's later half, as OpenAI does."""
        if not (original := self._alignment_heads):
            return {}
        blocks, left, later = self.module.get_decoder().layers, [], []
        for number, block in enumerate(blocks):
            heads = _heads_left(block)
            for index, head in enumerate(heads):
                readers = block.encoder_attn.out_proj.weight.chunk(len(heads), 1)[index]
                if not readers.any():  # --pad puts zeros where a head was.
                    continue
                if head in block.alignment_heads:
                    left.append([number, index])
                if number >= len(blocks) // 2:
                    later.append([number, index])
        return {"alignment_heads": original if sorted(original) == left else left or later}

    @property
    def longest_seconds(self) -> float:
        return getattr(self.processor, "chunk_length", None) or float("inf")

    def features(self, samples: np.ndarray) -> dict[str, Tensor]:
        name = self.module.main_input_name
        return {name: self.processor(samples, sampling_rate=self.processor.sampling_rate, return_tensors="pt")[name][0]}

    def _example_source(self) -> dict[str, Tensor]:
        return self.features(np.random.default_rng(0).normal(0, 0.1, self.processor.sampling_rate).astype(np.float32))

    def _max_new_tokens(self, sources: Sequence[dict[str, Tensor]]) -> int:
        return min(MAX_NEW_TOKENS, getattr(self.module.config, "max_target_positions", 2 * MAX_NEW_TOKENS) // 2)

    def _batch(self, sources: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        return stack_examples(sources)


def _heads_left(block: Any) -> list[int]:
    layout = getattr(block.encoder_attn.out_proj, PRUNED_HEADS, None)
    return layout.kept.tolist() if layout else list(range(block.encoder_attn.num_heads))
