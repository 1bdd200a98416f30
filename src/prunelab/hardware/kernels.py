"""Float32 matrix products on AMD CPUs with AVX-512 through oneDNN.

torch sends them to MKL, which is the faster on Intel but leaves AVX-512 unused on AMD.
PRUNELAB_ONEDNN=0 or 1 overrules that choice.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ON_AMD = hasattr(torch.cpu, "get_capabilities") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
USE_ONEDNN = HAS_ONEDNN and os.environ.get("PRUNELAB_ONEDNN", "1" if ON_AMD and HAS_AVX512 else "0") == "1"
HAS_BFLOAT16 = HAS_ONEDNN and torch.cpu._is_avx512_bf16_supported()
# Below this many multiplications, oneDNN's set-up for a new shape costs more than it saves.
MIN_MULTIPLICATIONS = 1 << 22


def _product_flops(x: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * x.numel() * weight[0]


# torch's counter does not know this product, and would take it for free.
FLOP_FORMULAS = {torch.ops.mkldnn._linear_pointwise: _product_flops} if HAS_ONEDNN else {}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias."""
    if (
        USE_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= MIN_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
    ):
        return (_Differentiable.apply if torch.is_grad_enabled() else _product)(x, weight, bias)
    return functional.linear(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    unstrided = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), unstrided, bias, "none", [], "")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradients[0].reshape(-1, len(weight))
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            matmul(gradients[0], weight) if wants_x else None,
            matmul(rows.T, x.reshape(len(rows), -1)) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.T)


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """Multiply in bfloat16 on a CPU that has instructions for it. This is for passes that need only a few digits."""
    return torch.autocast("cpu", torch.bfloat16) if device.type == "cpu" and HAS_BFLOAT16 else nullcontext()


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_fast_linears(model: nn.Module, enabled: bool = True) -> None:
    old, new = (nn.Linear, FastLinear) if enabled else (FastLinear, nn.Linear)
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
