"""The settings under which one seed gives one file, and float32 is float32."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils import deterministic


@contextmanager
def exact_kernels(device: torch.device) -> Iterator[None]:
    """Set torch up for a job, and afterwards as it was, since the process may be a caller's own."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    # cuDNN's attention, which torch prefers on Hopper cards, stops to plan each new shape.
    attention = [kind for name, kind in SDPBackend.__members__.items() if name not in ("CUDNN_ATTENTION", "ERROR")]
    with ExitStack() as undo:

        def override(owner: Any, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        undo.enter_context(sdpa_kernel(attention))
        if device.type == "cuda":  # A CPU's kernels are exact, and deterministic for a given number of threads.
            # TF32, which cuDNN takes by default, keeps 10 of float32's 23 bits. Libraries still read these older flags,
            # which torch refuses once the newer `fp32_precision` has been set to disagree with them.
            for flags, kernels in ((matmul, matmul), (cudnn, cudnn.conv)):
                undo.callback(setattr, flags, "allow_tf32", kernels.fp32_precision == "tf32")
                flags.allow_tf32 = False
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            override(cudnn, "benchmark", False)
            override(cudnn, "deterministic", True)
            override(deterministic, "fill_uninitialized_memory", False)
            was_on, only_warned = torch.are_deterministic_algorithms_enabled(), _only_warns()
            undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            # An operation that has no deterministic kernel warns in the log, and does not fail the run.
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def _only_warns() -> bool:
    return torch.is_deterministic_algorithms_warn_only_enabled()


class DeterministicAttention(TorchFunctionMode):
    """Fused attention has a deterministic backward kernel, but takes it only while warnings are errors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is scaled_dot_product_attention and result.grad_fn and _only_warns():
            result.grad_fn.register_prehook(lambda *_: torch.use_deterministic_algorithms(True))
            result.grad_fn.register_hook(lambda *_: torch.use_deterministic_algorithms(True, warn_only=True))
        return result
