"""Linear layers as onnxruntime computes them in 8 bits, where it also rounds each batch of inputs."""

from torch import Tensor, nn

from prunelab.hardware.kernels import linear


def dynamically_rounded(x: Tensor) -> Tensor:
    """As ONNX's DynamicQuantizeLinear defines it: 256 levels over the tensor's range, with one at zero."""
    least, most = x.min().float().clamp(max=0), x.max().float().clamp(min=0)
    step = ((most - least) / 255).clamp(min=1e-30)
    zero = (-least / step).round()
    return (x / step).round_().clamp_(-zero, 255 - zero).mul_(step)


class Int8Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(dynamically_rounded(input), self.weight, self.bias)
