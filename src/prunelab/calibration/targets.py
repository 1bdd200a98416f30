"""What a refitted layer should output, so that the edited stream with all its errors comes back to the original."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.activations import output_rows, stream_rows
from prunelab.calibration.block_loop import CurrentBlock
from prunelab.calibration.replay import StopForward, Stream
from prunelab.hardware.disk_tensors import loaded
from prunelab.structure.layers import forward_hooks, is_norm


@dataclass(frozen=True)
class ResidualConnection:
    """A place where the residual stream is something plus `gain` times a layer's output, channel by channel."""

    norm: nn.Module | None  # whose input that is; None for the block's output
    gain: Tensor  # 1, or a layer scale
    ends_block: bool = True  # False where more is still to come, such as an MoE layer


@dataclass(frozen=True)
class Observation:
    """One batch at one layer."""

    arguments: tuple[Any, ...]
    output: Tensor  # as rows
    stream: Tensor | None = None  # where the layer's residual connection adds to it


def residual_connection(stream: Stream, layer: nn.Module, *, is_last: bool) -> ResidualConnection | None:
    """Find where a layer adds to the residual stream, by nudging its output and seeing what follows linearly.

    That is the next norm's input or, for a block's last layer, the block's output. Return None if something such as a
    ReLU comes first.
    """
    nudges = []

    def nudge(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        signs = torch.empty_like(output).random_(2, generator=torch.Generator(output.device).manual_seed(0)) * 2 - 1
        nudges.append(signs * 64 * output.abs().max().clamp(min=1e-3))  # It is large, to stand clear of rounding.
        return output + nudges[-1]

    unnudged, norm_is_final = _downstream_of(stream, layer)
    with layer.register_forward_hook(nudge):
        nudged, _ = _downstream_of(stream, layer)
    cause = output_rows(layer, nudges[0])
    for norm in [norm for norm in unnudged if norm is not None or is_last]:
        response = nudged[norm].float() - unnudged[norm].float()
        if response.numel() != nudges[0].numel():
            continue
        effect = stream_rows(layer, response)
        if effect.shape == cause.shape:  # Otherwise it has as many values only by chance.
            gain = (effect * cause).sum(0) / cause.square().sum(0)
            if (effect - gain * cause).norm() < 0.05 * effect.norm():
                return ResidualConnection(norm, gain, norm is None or norm_is_final)
    return None


def _downstream_of(stream: Stream, layer: nn.Module) -> tuple[dict[nn.Module | None, Tensor], bool]:
    """Run the first batch, and return the input of the first norm after a layer and, under None, the block's output.

    Also return whether that norm gives the block's output.
    """
    values: dict[nn.Module | None, Tensor] = {}
    outputs: list[Tensor] = []

    def record(module: nn.Module, args: Any, output: Tensor) -> None:
        if module is layer:
            outputs.append(output)
        elif outputs and not values and args:
            values[module] = args[0].clone()
            outputs.append(output)

    # A batch norm is linear, so the residual connection can lie beyond it.
    norms = [module for module in stream.block.modules() if is_norm(module) and not isinstance(module, nn.BatchNorm2d)]
    with forward_hooks([layer, *norms], record):
        values[None] = stream.output(0)
    return values, outputs[-1] is values[None]


@torch.no_grad()
def observe(stream: Stream, batch: int, layer: nn.Module, connection: ResidualConnection | None = None) -> Observation:
    """Run a batch through the current block as far as the layer, or as far as its residual connection."""
    seen: list[Any] = []

    def at_layer(module: nn.Module, args: Any, output: Tensor) -> None:
        seen.extend([args, output_rows(layer, output).clone()])
        if connection is None:
            raise StopForward

    def at_norm(module: nn.Module, args: Any) -> None:
        if seen:
            seen.append(args[0])
            raise StopForward

    norms = [connection.norm] if connection and connection.norm is not None else []
    with layer.register_forward_hook(at_layer), forward_hooks(norms, at_norm, before=True):
        output = stream.run_block(batch)
    return Observation(seen[0], seen[1], seen[2] if seen[2:] else output)


Connections = Mapping[nn.Module, ResidualConnection | None]  # by the layer that is refitted


def _final_norms(block: CurrentBlock, connections: Connections) -> dict[nn.Module, nn.Module]:
    """Map the norm that ends a post-norm block to its twin in the last of the removed blocks after it."""
    if not block.removed_after:
        return {}
    norms = {connection.norm for connection in connections.values() if connection and connection.ends_block}
    last = block.removed_after[-1]
    return {module: last.get_submodule(name) for name, module in block.module.named_modules() if module in norms}


def inherit_final_norm(block: CurrentBlock, connections: Connections) -> None:
    """Give a post-norm block the final norm of the last removed block after it, whose input it is fitted to give."""
    for norm, twin in _final_norms(block, connections).items():
        norm.load_state_dict(twin.state_dict())


class RefitTargets:
    """What the current block's layers should output. Making it advances the original stream, and records from that.

    A layer with a residual connection must supply all that the edited stream lacks there, and any other layer its own
    original output. The last layer must also supply what the removed blocks after this one added.
    """

    def __init__(self, block: CurrentBlock, connections: Connections) -> None:
        assert block.original is not None
        self.stream, self.original, self.connections = block.stream, block.original, connections
        self._recorded: dict[nn.Module, dict[int, Tensor]] = {layer: {} for layer in connections}
        twins = _final_norms(block, connections)
        with ExitStack() as hooks:
            for layer, connection in connections.items():
                watched = layer if connection is None else connection.norm
                if watched is not None:
                    watched = twins.get(watched, watched)
                    hooks.enter_context(watched.register_forward_hook(partial(self._record, layer)))
            block.advance_original()
        inherit_final_norm(block, connections)

    def _record(self, layer: nn.Module, module: nn.Module, args: Any, output: Tensor) -> None:
        kept = output_rows(layer, output) if module is layer else args[0]
        self._recorded[layer].setdefault(self.original.batch, self.original.storage.keep(kept))

    def residual(self, layer: nn.Module, batch: int) -> tuple[Observation, Tensor]:
        """Return the layer's observation in the edited stream, and the rows to add to its output. Ask once a batch."""
        connection = self.connections[layer]
        seen = observe(self.stream, batch, layer, connection)
        is_block_output = connection is not None and connection.norm is None
        wanted = self.original.hidden[batch] if is_block_output else self._recorded[layer].pop(batch)
        wanted = loaded(wanted, seen.output.device).float()
        if connection is None or seen.stream is None:
            return seen, wanted - seen.output
        gain = connection.gain
        return seen, stream_rows(layer, wanted - seen.stream.float()) * gain / (gain**2 + 1e-12)
