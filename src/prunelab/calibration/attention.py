"""Which errors in the queries, keys and values of the block in hand would change what its attention gives."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import EnoughSeen, Stream
from prunelab.hardware.devices import upload
from prunelab.structure.layers import replaced_forwards

TOKENS = 4096  # that are looked at, in whole batches
SINK_SHARE = 0.1


def stressing_sink(weights: Tensor) -> Tensor:
    """For rows of tokens. A decoder attends most to the first, so errors in its key and value reach all the others."""
    return torch.cat([weights[:, :1] + SINK_SHARE * weights.sum(1, keepdim=True), weights[:, 1:]], 1)


def head_hessians(stream: Stream, attention: Any, producers: Sequence[nn.Module], closing: nn.Module) -> Tensor:
    """(heads, size, size), over the outputs of the `producers`, one after the other.

    From the gradients of noise at the `closing` layer's output. Each token counts alike, or a few would own the sum.
    """
    made: dict[nn.Module, Tensor] = {}
    parts: list[Tensor] = []
    generator, forward = torch.Generator().manual_seed(0), attention.forward

    def watched(producer: nn.Module, args: Any, output: Tensor) -> Tensor:
        made[producer] = output.detach().requires_grad_()
        return made[producer].clone()  # attention may write into it

    def at_end(layer: nn.Module, args: Any, output: Tensor) -> None:
        noise = upload(torch.randn(output.shape, generator=generator), output.device).to(output.dtype)
        gradients = torch.autograd.grad(output, [made.pop(each) for each in producers], noise)
        rows = torch.cat([nn.functional.normalize(each.flatten(0, -2).float(), dim=1) for each in gradients], 1)
        by_head = rows.unflatten(1, (-1, attention.head_dim)).transpose(0, 1)
        parts.append(by_head.mT @ by_head)
        raise EnoughSeen

    with ExitStack() as hooks:
        hooks.enter_context(replaced_forwards([(attention, torch.enable_grad()(forward))]))
        hooks.enter_context(closing.register_forward_hook(at_end))
        for producer in producers:
            hooks.enter_context(producer.register_forward_hook(watched))
        batches = -(-TOKENS // torch.as_tensor(stream.batches[0]).numel())
        for batch in range(0, len(stream), -(-len(stream) // batches)):
            stream.peek(batch)
    return torch.stack(parts).sum(0)
