"""A layer's inputs and outputs as the rows of a regression."""

from torch import Tensor, nn
from torch.nn import functional

from prunelab.structure.layers import channel_axis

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


def stream_rows(consumer: nn.Module, hidden: Tensor) -> Tensor:
    """Of the stream that a layer adds to, in the order of that layer's own rows."""
    # ConvNeXt's blocks put the channels first again after a channels-last MLP.
    if isinstance(consumer, nn.Linear) and hidden.shape[-1] != consumer.out_features:
        hidden = hidden.movedim(1, -1)
    return output_rows(consumer, hidden)
