"""Language models from transformers, each loaded whole, as the class that it declares."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.hardware.devices import HOST, upload
from prunelab.hardware.kernels import use_fast_linears
from prunelab.hardware.tensor_files import ScratchFile
from prunelab.models.base import Output, TextModel
from prunelab.models.kinds.detection import declared_class, describe, is_encoder_family, task_of
from prunelab.models.loading import (
    fingerprint_of,
    finish_loading,
    from_pretrained,
    load_tokenizer,
    module_from_tensors,
    opened,
)
from prunelab.models.packed import PackedCheckpoint, needs_unpacking
from prunelab.models.source import Source
from prunelab.models.stored import weights_dtype
from prunelab.models.streaming import streamed_module
from prunelab.specs.tasks import TASK_RULES
from prunelab.structure.layers import cast_weights, find_blocks

DEFAULT_WINDOW = 2048
EXAMPLE_TOKENS = 8


@dataclass(eq=False)
class LanguageModel(TextModel):
    task = "language"

    @property
    def device(self) -> torch.device:
        return next(self.module.get_input_embeddings().parameters()).device

    @cached_property
    def blocks(self) -> dict[str, nn.Module]:
        return find_blocks(self.module)

    @property
    def output(self) -> Output:
        return "tokens" if self.predicts_tokens else "vector"

    def traced_pass(self) -> Tensor:
        tokens = self.example.to(self.device)
        # A ready mask, because building one reads tensors' values, which the meta device does not have.
        mask = torch.zeros(1, 1, EXAMPLE_TOKENS, EXAMPLE_TOKENS, dtype=self.module.dtype, device=self.device)
        options = {"attention_mask": mask, "position_ids": tokens} if self.device.type == "meta" else {}
        return self.logits(tokens, **options)

    @property
    def example(self) -> Tensor:
        return torch.arange(3, 3 + EXAMPLE_TOKENS)[None]

    @cached_property
    def predicts_tokens(self) -> bool:
        return self.module.can_generate() or self.module.get_output_embeddings() is not None

    @property
    def position_limit(self) -> int:
        return position_limit(self.module.config)

    def require_token_head(self, what: str) -> None:
        if not self.predicts_tokens:
            name = type(self.module).__name__
            kind = describe(name, "") if self.module.base_model is not self.module else "a decoder without a head"
            raise InputError(f"This model is {kind} ({name}). It predicts no next token, which {what} needs.")

    def logits(self, inputs: Tensor, **options: Tensor) -> Tensor:
        """Return the next-token logits, or the last hidden states of a decoder that has another head or none."""
        module = self.module if self.predicts_tokens else self.module.base_model
        output = module(input_ids=upload(inputs, self.device), use_cache=False, **options)
        return output.logits if self.predicts_tokens else output[0]

    def activation_bytes(self, batches: Sequence[Tensor]) -> int:
        embeddings = next(self.module.get_input_embeddings().parameters())
        return sum(batch.numel() for batch in batches) * embeddings[0].nbytes

    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        ends = getattr(self.module, "generation_config", None)
        return fingerprint_of(self.module, rules, tokenizer.chat_template, tokenizer.special_tokens_map, ends)

    def copy(self, dtype: torch.dtype | None = None) -> "LanguageModel":
        module = copy.deepcopy(self.module).to(HOST)
        module = module.merge_and_unload() if hasattr(module, "merge_and_unload") else module  # a peft model
        use_fast_linears(module.eval().requires_grad_(False))
        return replace(self, module=cast_weights(module, dtype) if dtype else module, changed=set(self.changed))

    def reopened(self, source: Source) -> "LanguageModel":
        return load_language_model(source, self.dtype, streams=self.is_streamed)


def load_config(source: Source) -> Any:
    if (task := task_of(source)) != "language":
        raise InputError(f"{source.name} is {TASK_RULES[task].words}. Use `study`, or `prune` with --data.")
    with opened(source, weights=False, may_be_quantised=True) as stock:
        return stock.load_part("AutoConfig")


def declared_dtype(config: Any) -> torch.dtype:
    return config.dtype or config.get_text_config().dtype or torch.float32


def position_limit(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    # Past this length LongRoPE changes every angle, so a result would depend on the longest prompt in its batch.
    short = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    limit = short or getattr(text, "max_position_embeddings", None)
    if getattr(text, "is_decoder", False) and is_encoder_family(text.model_type):  # RoBERTa as a decoder, say
        from transformers import AutoModel

        with torch.device("meta"):
            limit = learnt_positions(AutoModel.from_config(text)) or limit
    return limit if limit and limit > 0 else DEFAULT_WINDOW


def learnt_positions(module: nn.Module) -> int | None:
    """Return how many positions an encoder's table has. RoBERTa starts to count after its padding row."""
    for parent in module.modules():
        table = getattr(parent, "position_embeddings", None)
        if isinstance(table, nn.Embedding) and hasattr(parent, "word_embeddings"):
            return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
    return None


def window_for(config: Any, wanted: int | None) -> int:
    limit = position_limit(config)
    if wanted and wanted > limit:
        raise InputError(f"A window of {wanted} tokens is past this model's limit. Give --window {limit} or less.")
    return wanted or min(DEFAULT_WINDOW, limit)


def load_skeleton(source: Source) -> LanguageModel:
    """Build the model on the meta device, without weights or tokenizer, and with the widths of its config."""
    dtype = declared_dtype(load_config(source))
    with opened(source, weights=False, may_be_quantised=True) as stock:
        module, _, _ = from_pretrained(declared_class(source, "AutoModelForCausalLM"), stock, dtype, weights=False)
    return LanguageModel(module.eval(), None, source=source)


def load_language_model(
    source: Source, dtype: torch.dtype, device: torch.device = HOST, *, streams: bool = False
) -> LanguageModel:
    """Load the model on the host, or leave it on disk. A quantised one cannot move, and so loads onto `device`."""
    config, tokenizer = load_config(source), load_tokenizer(source)
    packed = PackedCheckpoint(source) if needs_unpacking(source) else None
    # `load_config` has refused any quantisation that transformers cannot run.
    placement: dict[str, Any] = {"device_map": device} if getattr(config, "quantization_config", None) else {}
    with opened(source, may_be_quantised=True) as stock:
        model_class = declared_class(source, "AutoModelForCausalLM")
        scratch = ScratchFile(weights_dtype(stock)) if streams and not placement else None
        if packed:
            del config.quantization_config
            module, missing = module_from_tensors(model_class, stock, dtype, packed.state_dict(dtype), config)
        elif scratch:
            module, missing = streamed_module(model_class, stock, dtype, scratch)
        else:
            module, missing, _ = from_pretrained(model_class, stock, dtype, **placement)
    if missing:
        raise InputError(f"{source.name} is not a whole language model: it lacks {missing[0]}.")
    model = finish_loading(LanguageModel(module, tokenizer, scratch=scratch), source)
    use_fast_linears(model.module)
    if packed:
        packed.round_inputs_of(model)
    return model
