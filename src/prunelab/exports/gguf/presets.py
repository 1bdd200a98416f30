"""How many bytes `llama-quantize` gives a model's tensors under each of its presets, with an importance matrix.

prunelab takes only that total, and divides it by its own sensitivities. The rules that give single families more
bits, such as Mixtral and Llama 70B, are left out, so for those the total is a little below llama.cpp's.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from prunelab.exports.gguf.tensors import FileTensor, bytes_of, may_be_quantised

ROLES = {  # by the part of a tensor's name that tells
    "values": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "queries and keys": r"attn_[qk]\.weight",
    "output": r"attn_output\.weight",
    "gate and up": r"ffn_(gate|up)",
    "down": r"ffn_down",
}
EMBEDDINGS, HEAD = ("token_embd.weight", "per_layer_token_embd.weight"), "output.weight"
SHORT_ROWS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0"}  # Coarser types with super-blocks get 4.5 bits.


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in its model."""

    index: int  # of its block; for values, among the blocks that have them
    count: int
    shares_values: bool  # whether four or more query heads read each value head
    has_experts: bool

    def is_in_first(self, part: int) -> bool:
        return self.index < self.count // part

    @property
    def is_favoured(self) -> bool:
        """Whether it is in the first or last eighth of the blocks, or is one of every three between them."""
        return self.is_in_first(8) or self.index >= 7 * self.count // 8 or (self.index - self.count // 8) % 3 == 2


Rule = Callable[[Place], str | None]  # None stands for the preset's usual type.


@dataclass(frozen=True)
class Preset:
    usual: str
    by_role: Mapping[str, Rule] = field(default_factory=dict)
    head: str = "Q6_K"
    embedding: str | None = None


def _rule(name: str, condition: Callable[[Place], bool] = lambda place: True, otherwise: str | None = None) -> Rule:
    return lambda place: name if condition(place) else otherwise


def _early(name: str) -> Rule:
    return _rule(name, lambda place: place.is_in_first(8))


def _shared(name: str, otherwise: str | None = None) -> Rule:
    return _rule(name, lambda place: place.shares_values, otherwise)


def _two_bit_codes(usual: str, finer: str, **by_role: Rule) -> Preset:
    values = _rule("Q4_K", lambda place: place.shares_values or place.has_experts, finer)
    return Preset(usual, {"values": values, "down": _early(finer), **by_role}, "Q5_K", finer)


FAVOURED = dict.fromkeys(("values", "down"), _rule("Q6_K", lambda place: place.is_favoured))
PRESETS = {
    "Q5_1": Preset("Q5_1"),
    "Q5_K_M": Preset("Q5_K", FAVOURED),
    "Q5_K_S": Preset("Q5_K"),
    "Q4_1": Preset("Q4_1"),
    "Q4_K_M": Preset("Q4_K", FAVOURED),
    "Q4_K_S": Preset("Q4_K", {"values": _rule("Q5_K", lambda place: place.index < 4), "down": _early("Q5_K")}),
    "IQ4_XS": Preset("IQ4_XS", {"values": _shared("Q5_K")}),
    "Q3_K_L": Preset("Q3_K", dict.fromkeys(("values", "output", "down"), _rule("Q5_K"))),
    "Q3_K_M": Preset(
        "Q3_K",
        {
            "values": _rule("Q5_K", lambda place: place.index < 2, "Q4_K"),
            "output": _rule("Q4_K"),
            "down": _rule("Q5_K", lambda place: place.is_in_first(16), "Q4_K"),
        },
    ),
    "Q3_K_S": Preset("Q3_K"),
    "IQ3_M": Preset("IQ3_S", {"values": _rule("Q4_K"), "output": _rule("Q4_K"), "down": _early("Q4_K")}),
    "IQ3_S": Preset("IQ3_S", {"values": _shared("Q4_K")}),
    "IQ3_XS": Preset(
        "IQ3_S",
        {
            "values": _shared("Q4_K"),
            "queries and keys": _rule("IQ3_XXS"),
            "gate and up": _rule("IQ3_XXS", lambda place: place.count // 8 <= place.index < 7 * place.count // 8),
        },
    ),
    "IQ3_XXS": Preset(
        "IQ3_XXS",
        {"values": _shared("Q4_K"), "queries and keys": _rule("IQ2_S"), "output": _rule("IQ3_S")},
        "Q5_K",
        "IQ3_S",
    ),
    "Q2_K": Preset("Q2_K", {"values": _shared("Q4_K", "Q3_K"), "output": _rule("Q3_K"), "down": _rule("Q3_K")}),
    "Q2_K_S": Preset("Q2_K", {"values": _shared("Q4_K"), "down": _early("Q4_K")}),
    "IQ2_M": _two_bit_codes("IQ2_S", "IQ3_S", output=_rule("IQ3_S")),
    "IQ2_S": _two_bit_codes("IQ2_XS", "IQ3_S", output=_rule("IQ3_S")),
    "IQ2_XS": _two_bit_codes("IQ2_XS", "Q2_K"),
    "IQ2_XXS": _two_bit_codes("IQ2_XXS", "Q2_K"),
}
SHORT_NAMES = {"Q5_K": "Q5_K_M", "Q3_K": "Q3_K_M"}


def preset_bytes(name: str, tensors: Sequence[FileTensor], architecture: str, settings: Mapping[str, object]) -> int:
    """Return the bytes of these tensors. `settings` is the file's metadata."""
    preset = PRESETS[SHORT_NAMES.get(name, name)]

    def setting(key: str, default: int = 0) -> int:
        value = settings.get(f"{architecture}.{key}", default)
        return value[0] if isinstance(value, list) else int(str(value))  # llama.cpp goes by the first block.

    heads = setting("attention.head_count")
    value_heads = setting("attention.head_count_kv", heads)
    facts = bool(value_heads) and heads // value_heads >= 4, setting("expert_count") >= 4
    blocks_with_values = sorted(_block_of(each) for each in tensors if re.search(ROLES["values"], each.name))
    has_head = any(tensor.name == HEAD for tensor in tensors)

    def type_of(tensor: FileTensor) -> str:
        if tensor.name == HEAD or (tensor.name in EMBEDDINGS and not has_head):
            return "Q8_0" if preset.usual not in ("Q4_1", "Q5_1") and tensor.shape[-1] % 256 else preset.head
        if tensor.name in EMBEDDINGS:
            return preset.embedding or preset.usual
        role = next((role for role, pattern in ROLES.items() if re.search(pattern, tensor.name)), "")
        # Falcon's rules for its other tensors give some fewer bits than the usual rules, and none fewer than this.
        if role not in preset.by_role or (architecture == "falcon" and role in ("output", "down")):
            return preset.usual
        place = Place(_block_of(tensor), setting("block_count"), *facts)
        if role == "values":
            place = Place(blocks_with_values.index(place.index), len(blocks_with_values), *facts)
        return preset.by_role[role](place) or preset.usual

    def size_of(tensor: FileTensor) -> int:
        if not may_be_quantised(tensor.name, tensor.shape):
            return bytes_of(tensor.shape, tensor.type_name({}))
        chosen = type_of(tensor)
        if tensor.shape[-1] % 256 and chosen not in ("Q8_0", "Q5_1", "Q4_1"):
            chosen = SHORT_ROWS.get(chosen, "Q4_0")
        return bytes_of(tensor.shape, chosen)

    return sum(map(size_of, tensors))


def _block_of(tensor: FileTensor) -> int:
    return tensor.block or 0
