"""A layer's inputs and outputs as the rows of a regression, and how its output reaches its block's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.calibration.replay import Stream
from prunelab.models.layers import channel_axis

MAX_POSITIONS = 256  # of an image, for a convolution's statistics


def output_rows(module: nn.Module, output: Tensor) -> Tensor:
    """A row for each token or position; for a convolution, for an even spread of its positions."""
    rows = output.movedim(channel_axis(module), -1)
    if isinstance(module, nn.Conv2d):
        rows = rows.flatten(1, 2)[:, :: _stride(rows.shape[1] * rows.shape[2])]
    return rows.flatten(0, -2).float()


def input_rows(module: nn.Module, hidden: Tensor) -> Tensor:
    """What the layer multiplies by its weight to get `output_rows`."""
    if isinstance(module, nn.Conv2d):
        assert not isinstance(module.padding, str)
        patches = functional.unfold(hidden, module.kernel_size, module.dilation, module.padding, module.stride)
        hidden = patches[..., :: _stride(patches.shape[-1])].mT
    return hidden.reshape(-1, hidden.shape[-1]).float()


def _stride(positions: int) -> int:
    stride = -(-positions // MAX_POSITIONS)
    while stride > 1 and positions % stride == 0:  # a divisor would pick the same columns in every row
        stride += 1
    return stride


def _block_rows(consumer: nn.Module, block_output: Tensor, width: int) -> Tensor:
    # ConvNeXt's blocks put the channels first again after a channels-last MLP.
    if not isinstance(consumer, nn.Conv2d) and block_output.shape[-1] != width:
        block_output = block_output.movedim(1, -1)
    return output_rows(consumer, block_output)


def residual_gain(stream: Stream, consumer: nn.Module) -> Tensor | None:
    """g, if the block's output is something plus g times the consumer's, channel by channel; else None.

    A layer scale gives such a gain. A ReLU or norm after the sum does not, and then the consumer's own dense
    output is the target.
    """
    nudges = []

    def nudge(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        signs = torch.empty_like(output).random_(2, generator=torch.Generator(output.device).manual_seed(0)) * 2 - 1
        nudges.append(signs * 64 * output.abs().max())  # large, to stand clear of rounding
        return output + nudges[0]

    plain = stream.output(0).float()
    with consumer.register_forward_hook(nudge):
        response = stream.output(0).float() - plain
    given = output_rows(consumer, nudges[0])
    if response.numel() != nudges[0].numel():
        return None
    got = _block_rows(consumer, response, given.shape[1])
    if got.shape != given.shape:  # as many values by chance
        return None
    gain = (got * given).sum(0) / given.square().sum(0)
    return gain if (got - gain * given).norm() <= 0.05 * got.norm() else None


def through_gain(consumer: nn.Module, block_change: Tensor, gain: Tensor) -> Tensor:
    """The rows to add to the consumer's output so that the block's output moves by `block_change`."""
    return _block_rows(consumer, block_change, len(gain)) * gain / (gain**2 + 1e-12)
