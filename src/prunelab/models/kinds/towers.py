"""Models from transformers that take several named tensors, and may have two stacks of blocks."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.hardware.devices import HOST
from prunelab.hardware.kernels import use_fast_linears
from prunelab.models.base import ReadsText
from prunelab.models.inputs import Input, mapped, tensors_of, uploaded
from prunelab.models.kinds.detection import kind_of, model_class
from prunelab.models.kinds.language import learnt_positions, position_limit
from prunelab.models.loading import completed, opened, pretrained, without_weights
from prunelab.models.source import Source
from prunelab.models.tokenizer.loading import load_tokenizer
from prunelab.structure.channels import ChannelGroup, find_channel_groups
from prunelab.structure.layers import calls_during, is_layer

EXAMPLE_TEXT = "The quick brown fox jumps over the lazy dog."


@dataclass(eq=False)
class Towers(ReadsText):
    processor: Any = field(default=None, kw_only=True)  # of images or sound

    @classmethod
    def load(cls, source: Source, *, weights: bool = True) -> Self:
        """In float32 on the host; without `weights`, on the meta device and with the shapes of its config."""
        from transformers import AutoConfig

        declared = cls.class_of(source)
        with opened(source, weights=weights) as stock:
            if not weights:
                config = AutoConfig.from_pretrained(stock.path, trust_remote_code=source.trust_remote_code)
                return cls(without_weights(declared, config, torch.float32, source), None, source=source)
            model = cls(pretrained(declared, stock)[0], load_tokenizer(source), **cls.parts_in(stock))
        return completed(model, source)

    @classmethod
    def class_of(cls, source: Source) -> Any:
        return model_class(kind_of(source), "AutoModel")

    @classmethod
    def parts_in(cls, source: Source) -> dict[str, Any]:
        """Its other fields, from the checkpoint's files."""
        return {}

    def reopened(self, source: Source) -> Self:
        return self.load(source).ready(HOST, self.dtype)

    def ready(self, device: torch.device, dtype: torch.dtype) -> Self:
        use_fast_linears(self.module.to(device, dtype).eval().requires_grad_(False))
        return self

    def copy(self) -> Self:
        return replace(self, module=copy.deepcopy(self.module), changed=set(self.changed))

    def save(self, folder: Path) -> None:
        for part in filter(None, (self.module, self.tokenizer, self.processor)):
            part.save_pretrained(folder)

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def has_towers(self) -> bool:
        return len(self.stacks) > 1

    @property
    def position_limit(self) -> int:
        limit = min(position_limit(self.module.config), self.tokenizer.model_max_length)
        return min(limit, learnt_positions(self.module) or limit)

    def encoded(self, texts: Sequence[str], seconds: Sequence[str] | None = None) -> list[dict[str, Tensor]]:
        """Each text or pair, cut to the model's limit."""
        given = (list(texts), list(seconds)) if seconds else (list(texts),)
        rows = self.tokenizer(*given, truncation=True, max_length=self.position_limit, return_attention_mask=False)
        _require_full_attention(self.module.config, max(map(len, rows["input_ids"])))
        return [{name: torch.tensor(each[place]) for name, each in rows.items()} for place in range(len(texts))]

    @cached_property
    def example(self) -> Input:
        return mapped(self.encoded([EXAMPLE_TEXT])[0], lambda row: row[None])

    @property
    def examples(self) -> Input:
        def varied(rows: Tensor) -> Tensor:
            other = rows.clone()
            other[..., 1:-1] = rows[..., 1:-1].flip(-1)  # a text keeps its opening and closing tokens
            return torch.cat([rows, other])

        return mapped(self.example, varied)

    def given(self, inputs: Input) -> dict[str, Tensor]:
        return uploaded(inputs, self.device, self.dtype)

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        found: dict[nn.Module, str] = {}
        for name, members in self.module.named_modules():
            if isinstance(members, nn.ModuleList) and not any(name.startswith(f"{each}.") for each in found.values()):
                blocks = [each for each in members if sum(map(is_layer, each.modules())) > 1]
                found |= {block: f"{name}.{place}" for place, block in enumerate(blocks) if len(blocks) == len(members)}
        called = list(found) if self.device.type == "meta" else calls_during(self.traced_pass, found)
        if not called or len(set(called)) < len(called):
            why = "runs one block several times" if called else "has no list of blocks"
            raise InputError(f"{type(self.module).__name__} {why}, so it cannot be pruned block by block.")
        return {found[block]: block for block in called}

    @cached_property
    def groups(self) -> list[ChannelGroup]:
        return find_channel_groups(self.module, self.traced_pass, list(self.blocks.values()))

    def activation_bytes(self, batches: Sequence[Input]) -> int:
        hidden = self.module.config.get_text_config().hidden_size * self.dtype.itemsize
        tensors = [each for batch in batches for each in tensors_of(batch)]
        return sum(4 * each.nbytes if each.is_floating_point() else hidden * each.numel() for each in tensors)


def _require_full_attention(config: Any, tokens: int) -> None:
    """BigBird's first short text switches it to full attention for good, so a long one would get other outputs."""
    if getattr(config, "attention_type", None) != "block_sparse":
        return
    if tokens > (most := (5 + 2 * config.num_random_blocks) * config.block_size):
        raise InputError(
            f"The model switches to block-sparse attention for texts of more than {most} tokens, which prunelab "
            f"cannot follow. Set model_max_length to {most} in its tokenizer_config.json, or attention_type to "
            "original_full in its config.json."
        )
