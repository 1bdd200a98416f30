"""A layer's inputs and outputs: watching them during a forward pass, and laying them out as a regression's rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from prunelab.structure.expert_inputs import ExpertInputs
from prunelab.structure.layers import channel_axis, forward_hooks, replaced_forwards
from prunelab.structure.matrices import Matrix

MAX_POSITIONS = 256  # of an image, for a convolution's statistics
OnCall = Callable[[Matrix, Tensor, Tensor | None], None]


@contextmanager
def watching(
    matrices: Sequence[Matrix], on_call: OnCall, *, outputs: bool = False, gated: bool = False
) -> Iterator[None]:
    """Call `on_call` with each layer's input before it runs; with `outputs`, after it runs and with its output too.

    With `gated`, an expert's inputs are multiplied by their routing weights, as its errors will be.
    """

    def hook(module: nn.Module, args: Any, output: Tensor | None = None) -> None:
        on_call(by_module[module], args[0], output)

    by_module = {matrix.owner: matrix for matrix in matrices if matrix.expert is None}
    experts = [matrix for matrix in matrices if matrix.expert is not None]
    watcher = ExpertInputs(experts, lambda matrix, x: on_call(matrix, x, None), gated)
    owners = dict.fromkeys(matrix.owner for matrix in experts)
    with (
        replaced_forwards((owner, partial(watcher.forward, owner)) for owner in owners),
        forward_hooks(by_module, hook, before=not outputs),
    ):
        yield


def output_rows(module: nn.Module, output: Tensor) -> Tensor:
    """Return a row for each token or position; for a convolution, for an even spread of its positions."""
    rows = output.movedim(channel_axis(module), -1)
    if isinstance(module, nn.Conv2d):
        rows = rows.flatten(1, 2)[:, :: _position_stride(rows.shape[1] * rows.shape[2])]
    return rows.flatten(0, -2).float()


def input_rows(module: nn.Module, hidden: Tensor) -> Tensor:
    """Return the rows that the layer multiplies by its weight to get `output_rows`."""
    if isinstance(module, nn.Conv2d):
        assert not isinstance(module.padding, str)
        patches = functional.unfold(hidden, module.kernel_size, module.dilation, module.padding, module.stride)
        hidden = patches[..., :: _position_stride(patches.shape[-1])].mT
    return hidden.reshape(-1, hidden.shape[-1]).float()


def _position_stride(positions: int) -> int:
    stride = math.ceil(positions / MAX_POSITIONS)
    while stride > 1 and positions % stride == 0:  # A divisor would pick the same columns in every row of the image.
        stride += 1
    return stride


def stream_rows(consumer: nn.Module, hidden: Tensor) -> Tensor:
    """Return the rows of the residual stream that a layer adds to, in the order of that layer's own rows."""
    # ConvNeXt's blocks put the channels first again after a channels-last MLP.
    if isinstance(consumer, nn.Linear) and hidden.shape[-1] != consumer.out_features:
        hidden = hidden.movedim(1, -1)
    return output_rows(consumer, hidden)
