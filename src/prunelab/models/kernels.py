"""Float32 matrix products on x86 CPUs through oneDNN.

torch sends them to MKL, which leaves AVX-512 unused on AMD processors. PRUNELAB_ONEDNN=0 switches this off.
"""

import os
import platform

import torch
from torch import Tensor, nn
from torch.nn import functional

USE_ONEDNN = (
    os.environ.get("PRUNELAB_ONEDNN") != "0"
    and platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Below this many multiplications, oneDNN's set-up for a new shape costs more than it saves.
WORTHWHILE = 1 << 22


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if (
        USE_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= WORTHWHILE
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cpu")
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.T)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_fast_linears(model: nn.Module, enabled: bool = True) -> None:
    old, new = (nn.Linear, FastLinear) if enabled else (FastLinear, nn.Linear)
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
