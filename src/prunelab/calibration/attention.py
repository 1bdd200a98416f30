"""How much errors in the current block's queries, keys and values would change its attention's output."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import StopForward, Stream
from prunelab.hardware.devices import upload
from prunelab.structure.layers import forward_hooks, replaced_forwards

HESSIAN_TOKENS = 4096  # rounded up to whole batches
SINK_SHARE = 0.1  # of a row's total weight, which its first token gets on top of its own


def upweight_attention_sink(weights: Tensor) -> Tensor:
    """Give more weight to each row's first token, the attention sink, whose key and value reach all the others."""
    return torch.cat([weights[:, :1] + SINK_SHARE * weights.sum(1, keepdim=True), weights[:, 1:]], 1)


def head_hessians(stream: Stream, attention: Any, producers: Sequence[nn.Module], closing: nn.Module) -> Tensor:
    """Return a Hessian for each head of the `producers`' outputs in turn, in the shape (heads, size, size).

    They come from the gradients of noise at the `closing` layer's output. Each token's gradient is normalised, or a
    few would dominate the sum.
    """
    outputs: dict[nn.Module, Tensor] = {}
    parts: list[Tensor] = []
    generator = torch.Generator().manual_seed(0)

    def at_producer(producer: nn.Module, args: Any, output: Tensor) -> Tensor:
        outputs[producer] = output.detach().requires_grad_()
        return outputs[producer].clone()  # Attention may write into it.

    def at_end(layer: nn.Module, args: Any, output: Tensor) -> None:
        noise = upload(torch.randn(output.shape, generator=generator), output.device).to(output.dtype)
        gradients = torch.autograd.grad(output, [outputs.pop(producer) for producer in producers], noise)
        rows = torch.cat([nn.functional.normalize(part.flatten(0, -2).float(), dim=1) for part in gradients], 1)
        by_head = rows.unflatten(1, (-1, attention.head_dim)).transpose(0, 1)
        parts.append(by_head.mT @ by_head)
        raise StopForward

    with (
        replaced_forwards([(attention, torch.enable_grad()(attention.forward))]),
        forward_hooks(producers, at_producer),
        closing.register_forward_hook(at_end),
    ):
        batches = math.ceil(HESSIAN_TOKENS / torch.as_tensor(stream.batches[0]).numel())
        for batch in range(0, len(stream), math.ceil(len(stream) / batches)):
            stream.run_block(batch)
    return torch.stack(parts).sum(0)
