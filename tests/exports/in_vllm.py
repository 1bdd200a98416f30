"""Run exports with vLLM's own config reader, model classes and weight loader, on a CPU.

Its kernels need a GPU, so attention, the matrix products and the experts' products are done here in plain torch, with
vLLM's reference code for rounding. This runs in a process of its own, with vLLM's wheel on PYTHONPATH:

python in_vllm.py TOKENS FOLDER ... writes FOLDER.vllm, with the logits and the tensor-parallel sizes that build.
"""

import os
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR", "TORCHDYNAMO_DISABLE": "1"}

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from vllm import config as configs
from vllm import distributed
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform

LAYERS = "vllm.model_executor.layers"
PACKED = f"{LAYERS}.quantization.compressed_tensors"
MOE = f"{PACKED}.compressed_tensors_moe.compressed_tensors_moe"


def product(x, weight, bias=None, scale=None, weight_global=None, input_global=None):
    """Multiply by a weight as vLLM has loaded it. Of several global scales it takes the largest."""
    if weight.dtype == torch.int32:
        bits = 32 * weight.shape[1] // x.shape[-1]
        levels = (weight[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1) - 2 ** (bits - 1)
        weight = (levels.view(*scale.shape, -1) * scale[..., None]).flatten(1)
    elif weight.dtype == torch.uint8:
        weight = nvfp4.dequantize_to_dtype(weight, scale, 1 / weight_global.max(), torch.float32, swizzle=False)
        if input_global is not None:
            x = nvfp4.ref_nvfp4_quant_dequant(x, input_global.max(), 16)
    elif weight.dtype == torch.float8_e4m3fn:
        levels, steps = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN).forward_native(x)
        x, weight = levels.float() * steps, weight.float() * scale
    return functional.linear(x, weight, bias)


def run_linear(layer, x, bias=None):
    own = dict(layer.named_parameters())
    others = map(own.get, ("weight_scale", "weight_global_scale", "input_global_scale"))
    return product(x, own.get("weight_packed", own.get("weight")), bias, *others)


def run_experts(layer, x, topk_weights, topk_ids, **_):
    own, output = dict(layer.named_parameters()), torch.zeros_like(x)
    rounds_inputs = not getattr(layer.quant_method, "use_a16", True)

    def project(x, name, expert):
        weight = own.get(f"{name}_weight_packed", own.get(f"{name}_weight"))
        scales = [own.get(f"{name}_weight_{part}") for part in ("scale", "global_scale")]
        scales = [None if each is None else each[expert] for each in scales]
        return product(
            x, weight[expert], None, *scales, own[f"{name}_input_global_scale"].min() if rounds_inputs else None
        )

    for expert in topk_ids.unique().tolist():
        rows, choices = torch.where(topk_ids == expert)
        gate, up = project(x[rows], "w13", expert).chunk(2, -1)
        output[rows] += project(functional.silu(gate) * up, "w2", expert) * topk_weights[rows, choices, None]
    return output


def choose_experts(hidden_states, gating_output, topk, renormalize, *_, **__):
    weights, chosen = gating_output.softmax(-1).topk(topk)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, chosen, None


def attend(layer, *projections, **_):
    query, key, value = (each.reshape(len(each), -1, layer.head_size).transpose(0, 1) for each in projections)
    count = query.shape[1]
    mask = torch.ones(count, count, dtype=torch.bool).tril().triu(1 - (layer.sliding_window or count))
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=layer.impl.scale, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


class NoKernel:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return lambda *_, **__: None


def replace_kernels():
    def marlin(**_):
        return import_module(f"{LAYERS}.fused_moe.oracle.int_wna16").WNA16MoEBackend.MARLIN, None

    replacements = {
        "vllm.model_executor.models.registry._run_in_subprocess": lambda function: function(),
        f"{PACKED}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported": lambda *_, **__: True,
        f"{PACKED}.schemes.compressed_tensors_wNa16.choose_mp_linear_kernel": lambda config: NoKernel,
        f"{PACKED}.schemes.compressed_tensors_w8a8_fp8.init_fp8_linear_kernel": NoKernel,
        f"{PACKED}.schemes.compressed_tensors_w4a4_nvfp4.init_nvfp4_linear_kernel": NoKernel,
        f"{MOE}_wna16.select_wna16_moe_backend": marlin,
        f"{MOE}_w8a8_fp8.select_fp8_moe_backend": lambda **_: (None, None),
        f"{MOE}_w4a4_nvfp4.select_nvfp4_moe_backend": lambda **_: (None, None),
        f"{LAYERS}.fused_moe.fused_moe_method_base.FusedMoEMethodBase.is_monolithic": False,
        f"{LAYERS}.fused_moe.unquantized_fused_moe_method.UnquantizedFusedMoEMethod.is_monolithic": False,
        f"{LAYERS}.fused_moe.RoutedExperts._ensure_moe_quant_config_init": lambda layer: None,
        f"{LAYERS}.fused_moe.router.fused_topk_router.fused_topk": choose_experts,
    }
    for name, value in replacements.items():
        patch(name, value).start()
    type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    Attention.forward, RoutedExperts.forward_modular = attend, run_experts


def config_of(folder):
    return configs.VllmConfig(
        model_config=configs.ModelConfig(model=folder, dtype="float32", enforce_eager=True, max_model_len=128),
        load_config=configs.LoadConfig(use_tqdm_on_load=False),
        compilation_config=configs.CompilationConfig(mode=0, custom_ops=["none"]),
    )


def builds_on(folder, cards):
    """Build one card's share of the model, which is where vLLM refuses a width."""
    config = config_of(folder)
    with patch.object(distributed.get_tp_group(), "world_size", cards), configs.set_current_vllm_config(config):
        try:
            initialize_model(config)
        except (AssertionError, ValueError):
            return False
    return True


@torch.no_grad()
def run(folder, tokens):
    config = config_of(folder)
    with configs.set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/group", 0, "gloo")
        distributed.destroy_model_parallel()  # An MoE model needs a further group.
        distributed.initialize_model_parallel(1, 1)
        model = initialize_model(config)
        for parameter in model.parameters():  # so that a tensor which the loader passes over shows
            if parameter.dim() > 1 and parameter.is_floating_point():
                parameter.fill_(torch.nan)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        for layer in model.modules():
            if isinstance(layer, LinearBase):
                layer.quant_method.apply = run_linear
        with set_forward_context(None, config):
            hidden = model(input_ids=tokens, positions=torch.arange(len(tokens)))
    text = getattr(model, "language_model", model)
    head = text.lm_head if hasattr(text, "lm_head") else text.model.embed_tokens
    logits = (hidden @ head.weight.T * text.logits_processor.scale)[:, : text.logits_processor.org_vocab_size]
    sizes = torch.tensor([cards for cards in (1, 2, 4, 8) if builds_on(folder, cards)])
    save_file({"logits": logits.contiguous(), "sizes": sizes}, f"{folder}.vllm")


if __name__ == "__main__":
    replace_kernels()
    for each in sys.argv[2:]:
        try:
            run(each, load_file(sys.argv[1])["tokens"])
        except Exception:
            Path(f"{each}.error").write_text(traceback.format_exc())
