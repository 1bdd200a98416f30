"""Measured cost of a forward pass: time and arithmetic."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from prunelab.models.cuts import installed
from prunelab.models.devices import synchronize
from prunelab.models.experts import holds_experts, one_at_a_time
from prunelab.models.kernels import FLOP_FORMULAS, use_fast_linears

REPEATS = 5
LATENCY_TOKENS = {"cpu": 64, "gpu": 2048}


@contextmanager
def stock_kernels(module: nn.Module) -> Iterator[None]:
    """The model as it runs after export, without prunelab."""
    use_fast_linears(module, False)
    try:
        yield
    finally:
        use_fast_linears(module)


def milliseconds(module: nn.Module, run: Callable[[], object], device: torch.device) -> float:
    return milliseconds_in_turns([(module, run)], device)[0]


def milliseconds_in_turns(
    passes: Sequence[tuple[nn.Module, Callable[[], object]]], device: torch.device
) -> list[float]:
    """Each one's median of a few passes, after one to warm up. In turns, so that a busy spell slows them alike."""
    rounds = [[_seconds(module, run, device) for module, run in passes] for _ in range(REPEATS + 1)]
    return [1000 * statistics.median(times) for times in zip(*rounds[1:], strict=True)]


@torch.no_grad()
def _seconds(module: nn.Module, run: Callable[[], object], device: torch.device) -> float:
    with stock_kernels(module):
        synchronize(device)
        start = time.perf_counter()
        run()
        synchronize(device)
        return time.perf_counter() - start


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
