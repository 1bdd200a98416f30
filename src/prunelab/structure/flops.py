"""Counting the FLOPs of a forward pass, and running 2:4 layers on sparse kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from prunelab.hardware.kernels import FLOP_FORMULAS
from prunelab.hardware.timing import stock_kernels
from prunelab.structure.cuts import installed
from prunelab.structure.experts import holds_experts, one_at_a_time


@torch.no_grad()
def flops(module: nn.Module, run: Callable[[], object]) -> int:
    # The counter does not know the CPU's fused attention, nor grouped products.
    with (
        stock_kernels(module),
        _plain_experts(module),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=FLOP_FORMULAS) as counter,
    ):
        run()
    return counter.get_total_flops()


@contextmanager
def _plain_experts(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for each in module.modules():
            if holds_experts(each) and hasattr(each, "config"):
                stack.enter_context(one_at_a_time(each))
        yield


def has_sparse_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 and dtype.itemsize == 2


def semi_structured(layers: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """These 2:4 layers in the form that torch's sparse tensor-core kernels take."""
    sparse = torch.sparse.to_sparse_semi_structured
    return installed([(layer, "weight", sparse(layer.get_parameter("weight").detach())) for layer in layers])
