"""Caching the finished part of a block, which is run again for each layer that is edited."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunelab.calibration.replay import Stream, padded_tuple
from prunelab.structure.layers import forward_hooks, is_layer, replaced_forwards


def closing_layers(trial: Stream) -> dict[nn.Module, tuple[nn.Module, int]]:
    """Find the layers of the current block whose output is that of a whole sublayer, such as attention.

    Each maps to that sublayer and the length of the tuple that it returns, which is 0 for a tensor.
    """
    closing: dict[nn.Module, tuple[nn.Module, int]] = {}
    calls: list[nn.Module] = []
    latest: tuple[Tensor, Tensor] | None = None

    def at_layer(layer: nn.Module, args: Any, output: Tensor) -> None:
        nonlocal latest
        latest = (output, output.clone())  # The copy reveals a residual that is added in place.
        calls.append(layer)

    def at_sublayer(sublayer: nn.Module, args: Any, output: Any) -> None:
        nonlocal latest
        first, *rest = output if isinstance(output, tuple) else (output,)
        if latest and first is latest[0] and first.equal(latest[1]) and all(extra is None for extra in rest):
            closing[calls[-1]] = sublayer, len(output) if isinstance(output, tuple) else 0
        latest = None

    sublayers = [child for child in trial.block.children() if not is_layer(child)]
    layers = [module for sublayer in sublayers for module in sublayer.modules() if is_layer(module)]
    with forward_hooks(layers, at_layer), forward_hooks(sublayers, at_sublayer):
        trial.output(0)
    return {layer: closed for layer, closed in closing.items() if calls.count(layer) == 1}


class SublayerCache:
    """A cache of the input of a sublayer's closing layer. Nothing before that layer may change while it is in use."""

    def __init__(self, stream: Stream, layer: nn.Module, sublayer: nn.Module, tuple_length: int) -> None:
        self.stream, self.layer, self.sublayer, self.tuple_length = stream, layer, sublayer, tuple_length
        self.is_final = False  # Once the layer's own edit is done, its output is cached in place of its input.
        self._inputs: dict[int, Tensor] = {}
        self._outputs: dict[int, Tensor] = {}

    @contextmanager
    def taken(self) -> Iterator[None]:
        forward = partial(self._forward, self.sublayer.forward)
        with self.layer.register_forward_pre_hook(self._keep), replaced_forwards([(self.sublayer, forward)]):
            yield

    def _keep(self, layer: nn.Module, args: Any) -> None:
        if not self.is_final:
            self._inputs[self.stream.batch] = args[0].to(self.stream.storage)

    def _forward(self, uncached: Any, *args: Any, **kwargs: Any) -> Any:
        batch, device = self.stream.batch, self.stream.device
        if self.is_final and batch in self._inputs:
            self._outputs[batch] = self.layer(self._inputs.pop(batch).to(device)).to(self.stream.storage)
        if batch not in self._outputs:
            return uncached(*args, **kwargs)
        output = self._outputs[batch].to(device, copy=True)  # The block may write into it.
        return padded_tuple(output, self.tuple_length)
