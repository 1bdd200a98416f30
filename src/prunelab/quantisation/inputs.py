"""Rounding a layer's inputs as each runtime does it."""

import math

from torch import Tensor, nn

from prunelab.formats import E2M1, E4M3
from prunelab.hardware.kernels import linear
from prunelab.quantisation.weights import nearest_float

FP4_GROUP = 16
MIN_FP8_STEP = 1 / (E4M3.largest * 512)  # vLLM's
# Later inputs may be larger than the calibration's. The steps are floats, so some room above them costs little.
HEADROOM = 2


def rounded_to_fp8(x: Tensor) -> Tensor:
    """Round each token's inputs to E4M3, with the step that makes its largest input the largest level."""
    step = (x.abs().amax(-1, keepdim=True).float() / E4M3.largest).clamp(min=MIN_FP8_STEP)
    return nearest_float(x * step.reciprocal(), E4M3).mul_(step).to(x.dtype)


def fp4_global_scale(peak: float) -> float:
    """Return the factor that brings the steps of inputs up to `peak` into E4M3's range."""
    return 2.0 ** math.floor(math.log2(E4M3.largest * E2M1.largest / max(HEADROOM * peak, 1e-6)))


def rounded_to_fp4(x: Tensor, global_scale: float) -> Tensor:
    """Round each group of 16 inputs to E2M1. Its step, times the layer's `global_scale`, is an E4M3 float."""
    groups = x.float().unflatten(-1, (-1, FP4_GROUP))
    steps = nearest_float(groups.abs().amax(-1, keepdim=True) * (1 / E2M1.largest) * global_scale, E4M3) / global_scale
    return nearest_float(groups * steps.clamp(min=1e-30).reciprocal(), E2M1).mul_(steps).flatten(-2).to(x.dtype)


def dynamically_rounded(x: Tensor) -> Tensor:
    """Round as ONNX's DynamicQuantizeLinear does: to 256 levels over the tensor's range, with one at zero."""
    low = x.min().float().clamp(max=0)
    high = x.max().float().clamp(min=0)
    step = ((high - low) / 255).clamp(min=1e-30)
    zero = (-low / step).round()
    return (x / step).round_().clamp_(-zero, 255 - zero).mul_(step)


class Int8Linear(nn.Linear):
    """A layer of a runtime that rounds each batch of inputs to 8 bits."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(dynamically_rounded(input), self.weight, self.bias)
