"""Counting the FLOPs of a forward pass, and running 2:4 layers on sparse kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from prunelab.hardware.kernels import FLOP_FORMULAS
from prunelab.hardware.timing import stock_kernels
from prunelab.structure.cuts import installed
from prunelab.structure.experts import eager_experts, holds_experts


@torch.no_grad()
def flops(module: nn.Module, run: Callable[[], object]) -> int:
    # The counter does not know the CPU's fused attention, nor grouped products.
    with ExitStack() as stack, stock_kernels(module), sdpa_kernel(SDPBackend.MATH):
        for experts in filter(holds_experts, module.modules()):
            if hasattr(experts, "config"):
                stack.enter_context(eager_experts(experts))
        with FlopCounterMode(display=False, custom_mapping=FLOP_FORMULAS) as counter:
            run()
    return counter.get_total_flops()


def has_sparse_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 and dtype.itemsize == 2


def semi_structured(layers: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Put these 2:4 layers into the form that torch's sparse tensor-core kernels take."""
    sparse = torch.sparse.to_sparse_semi_structured
    return installed([(layer, "weight", sparse(layer.get_parameter("weight").detach())) for layer in layers])
