"""Which of llama.cpp's architectures holds a model, what it cannot express, and the settings that it reads."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.exports.base import ExportRules, PlannedChanges
from prunelab.exports.gguf.tokenizer import embedding_rows
from prunelab.models.kinds.language import LanguageModel

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma3_text": "gemma3",
    "granite": "granite",
    "granitemoe": "granitemoe",
}
LIKE_LLAMA = ("llama", "qwen2")  # `deci` is Llama with widths and heads by block
ROTATES_NEIGHBOURS = ("llama", "deci", "granite", "granitemoe")  # transformers rotates a head's two halves
ROPE_TYPES = ("default", "dynamic", "linear", "yarn")  # Within the model's own length, dynamic changes nothing.
OWN_ROPE_TYPE = {"llama": "llama3", "phi3": "longrope"}  # by family
STAND_IN_WIDTH = 32  # of zeros, for a lost MLP: llama.cpp would drop that block's attention with it
GEMMA_27B_BLOCKS = 62


def _refusal(family: str, what: str, remedy: str) -> str:
    return f"In GGUF a {family} model cannot {what}. {remedy}"


def family_rules(rules: ExportRules, config: Any) -> ExportRules:
    """Add the shapes that llama.cpp's architecture for this text config cannot express."""
    family, fixed = ARCHITECTURES[config.model_type], {}
    if family in LIKE_LLAMA:
        return rules
    if family == "phi3":
        fixed["heads"] = _refusal(family, "have fewer heads", "Remove channels or blocks instead.")
    if family == "gemma3" and len(set(config.layer_types)) > 1:
        what = "lose blocks, since its sliding windows must recur evenly"
        fixed["blocks"] = _refusal(family, what, "Remove channels instead.")
    what, remedy = "have widths or heads that differ between blocks", "Use --widths uniform and whole blocks, or --pad."
    return replace(rules, stock_only=_refusal(family, what, remedy), fixed_structures=fixed)


class Architecture:
    """A model in the terms of one of llama.cpp's architectures."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.config = model.module.config.get_text_config()
        if self.config.model_type not in ARCHITECTURES:
            raise InputError(
                "By itself, prunelab writes GGUF for Llama, Mistral, Qwen2, Qwen3, Phi-3, Gemma-3 and Granite, and "
                f"this model is {self.config.model_type}."
            )
        self.family = ARCHITECTURES[self.config.model_type]
        self.blocks: list[Any] = list(model.blocks.values())
        self.head_size: int = self.blocks[0].self_attn.head_dim
        self.rope = self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    @cached_property
    def heads(self) -> list[tuple[int, int]]:
        """Each block's query and key heads. llama.cpp sizes all heads by the first block, so that keeps one."""
        counts = []
        for index, attention in enumerate(block.self_attn for block in self.blocks):
            queries = attention.o_proj.in_features // self.head_size
            if fused := getattr(attention, "qkv_proj", None):
                keys = (fused.out_features // self.head_size - queries) // 2
            else:
                keys = attention.k_proj.out_features // self.head_size
            counts.append((queries, keys) if queries or (index and attention.o_proj.bias is None) else (1, 1))
        return counts

    @cached_property
    def widths(self) -> list[int]:
        if self.family == "granitemoe":
            return [layer.width for layer in self.model.moe_layers]
        return [block.mlp.down_proj.in_features or STAND_IN_WIDTH for block in self.blocks]

    @cached_property
    def name(self) -> str:
        is_even = len({*zip(self.heads, self.widths, strict=True)}) == 1
        fills = self.heads[0][0] * self.head_size == self.config.hidden_size
        if self.family in LIKE_LLAMA and not (is_even and fills):
            return "llama" if is_even else "deci"
        shape = PlannedChanges(structures=[] if fills else ["heads"], is_stock=is_even)
        family_rules(ExportRules([], 1), self.config).require(shape)
        return self.family

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(f"In prunelab's own GGUF writer, a {self.family} model cannot {what}.")

    def check(self) -> list[str]:
        """Refuse the settings that llama.cpp's architecture lacks, and return notes."""
        config, family = self.config, self.family
        activation = config.hidden_activation if family == "gemma3" else config.hidden_act
        if activation != ("gelu_pytorch_tanh" if family == "gemma3" else "silu"):
            self._refuse(f"use the activation {activation}")
        if family == "granitemoe" and not self.model.moe_layers:
            raise InputError(
                "This release of transformers stores the experts in a form that cannot be written as GGUF. "
                "Run `pip install -U transformers`."
            )
        self._check_rope()
        if family == "gemma3":
            if getattr(config, "use_bidirectional_attention", False):
                self._refuse("attend to later tokens")
            self._window_period()
            return []
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        if window and window < config.max_position_embeddings and "sliding_attention" in kinds:
            return [f"llama.cpp has no sliding window for this family, so its outputs differ past {window:,} tokens."]
        return []

    def _check_rope(self) -> None:
        kind = self.rope["rope_type"]
        known = (*ROPE_TYPES, OWN_ROPE_TYPE.get(self.family))
        usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
        is_unusual = kind == "yarn" and any(self.rope.get(key) not in (None, value) for key, value in usual.items())
        local = self.config.rope_parameters.get("sliding_attention", {}).get("rope_type", "default")
        if kind not in known or is_unusual or local != "default":
            self._refuse(f"scale its positions by this form of {kind}")

    def _window_period(self) -> int:
        """Return in every how many blocks Gemma-3 attends to the whole text."""
        is_whole = [kind == "full_attention" for kind in self.config.layer_types]
        period = [*is_whole, True].index(True) + 1
        if is_whole != [(index + 1) % period == 0 for index in range(len(is_whole))]:
            self._refuse("have sliding windows that do not recur evenly")
        return period

    @property
    def query_gain(self) -> float:
        """Gemma-3's scale of attention, over the one that llama.cpp guesses from the count of blocks."""
        is_27b = len(self.blocks) == GEMMA_27B_BLOCKS
        guessed = self.config.hidden_size // self.heads[0][0] if is_27b else self.head_size
        return math.sqrt(guessed / self.config.query_pre_attn_scalar)

    def _rope_scaling(self) -> tuple[Tensor, float]:
        """Return the scaled frequencies, and the factor of attention, as transformers computes them."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[self.rope["rope_type"]](self.config)

    def rope_tensors(self) -> dict[str, Tensor]:
        if self.rope["rope_type"] == "longrope":
            factors = {span: self.rope[f"{span}_factor"] for span in ("long", "short")}
            return {f"rope_factors_{span}.weight": torch.tensor(values) for span, values in factors.items()}
        if self.rope["rope_type"] != "llama3":
            return {}
        plain = self.rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        return {"rope_freqs.weight": plain / self._rope_scaling()[0]}

    def add_settings(self, writer: Any) -> None:
        config = self.config
        queries, keys = zip(*self.heads, strict=True)
        writer.add_vocab_size(embedding_rows(self.model))
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(len(self.blocks))
        for add, counts in (
            (writer.add_feed_forward_length, self.widths),
            (writer.add_head_count, queries),
            (writer.add_head_count_kv, keys),
        ):
            add(list(counts) if self.name == "deci" else counts[0])
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._add_rope(writer)
        if self.family == "gemma3":
            self._add_gemma(writer)
        if self.family == "phi3":
            writer.add_sliding_window(config.sliding_window or 0)
        if self.family in ("granite", "granitemoe"):
            writer.add_attention_scale(config.attention_multiplier)
            writer.add_embedding_scale(config.embedding_multiplier)
            writer.add_residual_scale(config.residual_multiplier)
            writer.add_logit_scale(config.logits_scaling)
        if self.family == "granitemoe":
            writer.add_expert_count(self.model.moe_layers[0].count)
            writer.add_expert_used_count(config.num_experts_per_tok)

    def _add_rope(self, writer: Any) -> None:
        import gguf

        rope, kind = self.rope, self.rope["rope_type"]
        rotated_share = rope.get("partial_rotary_factor", 1) if self.family == "phi3" else 1
        writer.add_rope_dimension_count(int(self.head_size * rotated_share))
        writer.add_rope_freq_base(rope["rope_theta"])
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
        if kind in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if kind == "longrope":
            writer.add_rope_scaling_attn_factors(self._rope_scaling()[1])

    def _add_gemma(self, writer: Any) -> None:
        if (period := self._window_period()) > 1:
            writer.add_sliding_window(self.config.sliding_window)
            writer.add_sliding_window_pattern(period)
            writer.add_rope_freq_base_swa(self.config.rope_parameters["sliding_attention"]["rope_theta"])
        if self.config.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.config.final_logit_softcapping)
