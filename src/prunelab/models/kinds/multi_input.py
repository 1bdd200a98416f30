"""Models from transformers that take several named tensors, and may have two stacks of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.hardware.devices import HOST
from prunelab.models.base import TextModel
from prunelab.models.inputs import Input, map_tensors, tensors_of, to_device
from prunelab.models.kinds.detection import declared_class
from prunelab.models.kinds.language import learnt_positions, position_limit
from prunelab.models.loading import finish_loading, load_encoder, load_tokenizer, opened
from prunelab.models.source import Source
from prunelab.structure.channels import ChannelGroup, find_channel_groups
from prunelab.structure.layers import calls_during, is_layer

EXAMPLE_TEXT = "The quick brown fox jumps over the lazy dog."


@dataclass(eq=False)
class MultiInputModel(TextModel):
    processor_class: ClassVar[str | None] = None  # the Auto class that loads its processor of images or sound

    processor: Any = field(default=None, kw_only=True)

    @classmethod
    def load(cls, source: Source, *, weights: bool = True) -> Self:
        """Load the model in float32 on the host. Without `weights`, build it from its config on the meta device."""
        model_class = cls.class_of(source)
        with opened(source, weights=weights) as stock:
            module, _ = load_encoder(model_class, stock, weights=weights)
            if not weights:
                return cls(module, None, source=source)
            model = cls(module, load_tokenizer(source))
            model.load_parts(stock)
        return finish_loading(model, source)

    @classmethod
    def class_of(cls, source: Source) -> Any:
        return declared_class(source, "AutoModel")

    def load_parts(self, stock: Source) -> None:
        """Load what the model has besides its module and its tokenizer."""
        if self.processor_class:
            self.processor = stock.load_part(self.processor_class)

    def reopened(self, source: Source) -> Self:
        return self.load(source).ready(HOST, self.dtype)

    @property
    def has_towers(self) -> bool:
        return len(self.stacks) > 1

    @property
    def position_limit(self) -> int:
        limit = min(position_limit(self.module.config), self.tokenizer.model_max_length)
        return min(limit, learnt_positions(self.module) or limit)

    def encoded(self, texts: Sequence[str], seconds: Sequence[str] | None = None) -> list[dict[str, Tensor]]:
        """Tokenise each text or pair, truncated to the model's limit."""
        columns = (list(texts), list(seconds)) if seconds else (list(texts),)
        rows = self.tokenizer(*columns, truncation=True, max_length=self.position_limit, return_attention_mask=False)
        _require_full_attention(self.module.config, max(map(len, rows["input_ids"])))
        return [{name: torch.tensor(rows[name][index]) for name in rows} for index in range(len(texts))]

    @cached_property
    def example(self) -> Input:
        return map_tensors(self.encoded([EXAMPLE_TEXT])[0], lambda row: row[None])

    @property
    def examples(self) -> Input:
        def varied(rows: Tensor) -> Tensor:
            other = rows.clone()
            other[..., 1:-1] = rows[..., 1:-1].flip(-1)  # a text keeps its opening and closing tokens
            return torch.cat([rows, other])

        return map_tensors(self.example, varied)

    def on_device(self, inputs: Input) -> dict[str, Tensor]:
        """Return a batch on the model's device and in its dtype."""
        return to_device(inputs, self.device, self.dtype)

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        names: dict[nn.Module, str] = {}
        for name, members in self.module.named_modules():
            if not isinstance(members, nn.ModuleList) or any(name.startswith(f"{outer}.") for outer in names.values()):
                continue
            if all(sum(map(is_layer, member.modules())) > 1 for member in members):
                names |= {block: f"{name}.{index}" for index, block in enumerate(members)}
        called = list(names) if self.device.type == "meta" else calls_during(self.traced_pass, names)
        if not called or len(set(called)) < len(called):
            why = "runs one block several times" if called else "has no list of blocks"
            raise InputError(f"{type(self.module).__name__} {why}, so it cannot be pruned block by block.")
        return {names[block]: block for block in called}

    @cached_property
    def groups(self) -> list[ChannelGroup]:
        return find_channel_groups(self.module, self.traced_pass, list(self.blocks.values()))

    def activation_bytes(self, batches: Sequence[Input]) -> int:
        hidden = self.module.config.get_text_config().hidden_size * self.dtype.itemsize
        tensors = [tensor for batch in batches for tensor in tensors_of(batch)]
        return sum(4 * tensor.nbytes if tensor.is_floating_point() else hidden * tensor.numel() for tensor in tensors)


def _require_full_attention(config: Any, tokens: int) -> None:
    """Refuse long texts for BigBird, whose first short text switches it to full attention for good."""
    if getattr(config, "attention_type", None) != "block_sparse":
        return
    if tokens > (limit := (5 + 2 * config.num_random_blocks) * config.block_size):
        raise InputError(
            f"The model switches to block-sparse attention for texts of more than {limit} tokens, which prunelab "
            f"cannot follow. Set model_max_length to {limit} in its tokenizer_config.json, or attention_type to "
            "original_full in its config.json."
        )
