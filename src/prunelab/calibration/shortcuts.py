"""A block that is changed layer by layer is run once for each. This spares it the part that can no longer change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunelab.calibration.replay import Stream
from prunelab.structure.layers import is_layer, replaced_forwards


def closing_layers(trial: Stream) -> dict[nn.Module, tuple[nn.Module, int]]:
    """The layers whose output is that of a sublayer of the block in hand: each with that sublayer, and the length of
    the tuple that it returns, or 0 for a tensor."""
    latest: list[tuple[nn.Module, Tensor, Tensor]] = []
    found: dict[nn.Module, tuple[nn.Module, int]] = {}
    calls: list[nn.Module] = []

    def at_layer(layer: nn.Module, args: Any, output: Tensor) -> None:
        latest[:] = [(layer, output, output.clone())]  # the copy shows a residual that is added in place
        calls.append(layer)

    def at_sublayer(sublayer: nn.Module, args: Any, output: Any) -> None:
        first, *rest = output if isinstance(output, tuple) else (output,)
        if latest and first is latest[0][1] and first.equal(latest[0][2]) and all(each is None for each in rest):
            found[latest[0][0]] = sublayer, len(output) if isinstance(output, tuple) else 0
        latest.clear()

    with ExitStack() as hooks:
        for sublayer in (each for each in trial.block.children() if not is_layer(each)):
            hooks.enter_context(sublayer.register_forward_hook(at_sublayer))
            for layer in filter(is_layer, sublayer.modules()):
                hooks.enter_context(layer.register_forward_hook(at_layer))
        trial.output(0)
    return {layer: each for layer, each in found.items() if calls.count(layer) == 1}


class Shortcut:
    """From the input of a sublayer's closing layer on. Nothing before that layer may change while it is taken."""

    def __init__(self, stream: Stream, layer: nn.Module, sublayer: nn.Module, extras: int) -> None:
        self.stream, self.layer, self.sublayer, self.extras = stream, layer, sublayer, extras
        self.is_final = False  # once the layer itself is, its output is kept in place of its input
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

    def _forward(self, whole: Any, *args: Any, **kwargs: Any) -> Any:
        batch, device = self.stream.batch, self.stream.device
        if self.is_final and batch in self._inputs:
            self._outputs[batch] = self.layer(self._inputs.pop(batch).to(device)).to(self.stream.storage)
        if batch not in self._outputs:
            return whole(*args, **kwargs)
        output = self._outputs[batch].to(device, copy=True)  # the block may write into it
        return (output, *[None] * (self.extras - 1)) if self.extras else output
