"""What a compressed-tensors folder tells vLLM: the scheme, the layers left in floats, and how it can be served."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from prunelab.formats import QuantScheme, either
from prunelab.models.base import Model
from prunelab.structure.experts import holds_experts
from prunelab.structure.matrices import ROUTER, find_matrices

CARD_COUNTS = (1, 2, 4, 8)
MIN_WIDTHS = 8  # A layer keeps at least so many widths to be pruned to, even if that allows fewer cards.
# vLLM makes one layer of each of these sets, which must then be quantised alike.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
HEAD_COUNT = re.compile(r"^(linear_num_\w+|mamba_n(um)?|num_attention)_heads$")
FEWER_HEADS = " Its heads no longer fill the hidden size, which vLLM allows for Qwen2 from version 0.36 on."


def fused_tensors(model: Model) -> list[list[str]]:
    """Return the sets of tensors that vLLM needs quantised alike."""
    sets: dict[tuple[str, int], dict[str, None]] = {}
    for matrix in find_matrices(model.module).matrices:
        parent, _, name = matrix.tensor_name.removesuffix(".weight").rpartition(".")
        number = -1 if matrix.expert is not None else next((n for n, each in enumerate(FUSED) if name in each), None)
        if number is not None:
            sets.setdefault((parent, number), {})[matrix.tensor_name] = None
    return [list(names) for names in sets.values() if len(names) > 1]


def write_config(model: Model, draft: Path, scheme: QuantScheme) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    group = preset_name_to_scheme("FP8_DYNAMIC" if scheme.has_fp8_levels else scheme.name, ["Linear"])
    if scheme.has_fp8_levels or scheme.has_fp8_steps:
        group.format = "float-quantized" if scheme.has_fp8_levels else "nvfp4-pack-quantized"
    else:
        strategy = "group" if scheme.group else "channel"
        group.format = "pack-quantized"
        group.weights = type(group.weights)(num_bits=int(scheme.bits), strategy=strategy, group_size=scheme.group)
    config = QuantizationConfig(
        config_groups={"group_0": group}, format=group.format, quantization_status="compressed", ignore=_ignored(model)
    )
    ModelCompressor(quantization_config=config).update_config(str(draft))


def _ignored(model: Model) -> list[str]:
    """Return patterns for the layers that stay in floats, which hold under both transformers' names and vLLM's.

    The two differ in the prefixes of a multimodal model, inside its towers, and in the name of an MoE layer.
    """
    quantised = {name.rpartition(".")[0] for name in model.quantised}
    holders = {name.rsplit(".", depth)[0] for name in quantised for depth in range(name.count(".") + 1)}
    routers = [name for name, (_, reason) in find_matrices(model.module).left.items() if reason == ROUTER]
    patterns = [r"re:.*\.(gate|router)(\.\w+)?$"] if routers else []
    for name, module in model.module.named_modules():
        if name in quantised or name in routers or not (isinstance(module, nn.Linear) or holds_experts(module)):
            continue
        if block := next((block for block in model.blocks if name.startswith(f"{block}.")), None):
            start, inner = re.escape(".".join(block.split(".")[-2:])), re.escape(name.removeprefix(f"{block}."))
            patterns.append(
                rf"re:.*{start}\.(\w+\.)?experts\..*" if holds_experts(module) else rf"re:.*{start}\.{inner}$"
            )
            continue
        parts = name.split(".")
        depth = next(depth for depth in range(len(parts)) if ".".join(parts[: depth + 1]) not in holders)
        patterns.append(name if name == parts[0] else rf"re:(.*\.)?{re.escape(parts[depth])}(\..*)?$")
    return list(dict.fromkeys(patterns))


def _splits_heads(config: Any, cards: int) -> bool:
    """Each card needs whole heads. Key-value heads may also be copied to several."""
    counts = [count for key, count in config.to_dict().items() if HEAD_COUNT.match(key) and isinstance(count, int)]
    shared = getattr(config, "num_key_value_heads", None) or cards
    return not any(count % cards for count in counts) and (shared % cards == 0 or cards % shared == 0)


def parallel_width_multiple(config: Any, multiple: int) -> int:
    """Return what a pruned width must be a multiple of, so that as many cards can share it as the original's."""
    width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    if not isinstance(width, int):
        return multiple
    options = [multiple * cards for cards in CARD_COUNTS if _splits_heads(config, cards)]
    return max((each for each in options if width % each == 0 and width >= MIN_WIDTHS * each), default=multiple)


def tensor_parallel_sizes(model: Model, config: Any, scheme: QuantScheme) -> list[int]:
    """Return the numbers of cards that can share the model. `config` is the export's, for its text model.

    The layers that write to the residual stream are split by their inputs, and no group may lie on two cards.
    """
    weights = [
        matrix.weight for matrix in find_matrices(model.module).matrices if matrix.tensor_name in model.quantised
    ]
    widths = {weight.shape[1] for weight in weights if len(weight) == config.hidden_size}
    group = scheme.group or 16  # The kernels of the other types read 16 weights at a time.
    sizes = [cards for cards in CARD_COUNTS[1:] if not any(width % (cards * group) for width in widths)]
    return [1, *(cards for cards in sizes if _splits_heads(config, cards))]


def serving_advice(config: Any, sizes: list[int], also_transformers: bool) -> str:
    """Return the model card's sentences on how to open the folder."""
    advice = "It opens with `vllm serve FOLDER`"
    advice += ", and with transformers and compressed-tensors." if also_transformers else "."
    if sizes == [1]:
        advice += " It runs on one card: its heads and widths do not divide for tensor parallelism."
    else:
        advice += f" It runs on {either(map(str, sizes))} cards, with `--tensor-parallel-size`."
    head_size = getattr(config, "head_dim", None)
    has_fewer_heads = head_size and head_size * config.num_attention_heads != config.hidden_size
    return advice + FEWER_HEADS if config.model_type == "qwen2" and has_fewer_heads else advice
