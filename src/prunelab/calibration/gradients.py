"""Losses and gradients of a large model, without holding all of either at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Softmax holds several float32 copies of its input, and a window's logits are as large as a block's weights.
LOGIT_PARTS = 16
RowLoss = Callable[[Tensor, slice], Tensor]  # summed over some rows of logits, which are given in float32


def row_parts(rows: int) -> list[slice]:
    size = math.ceil(rows / LOGIT_PARTS)
    return [slice(start, start + size) for start in range(0, rows, size)]


def summed_in_parts(logits: Tensor, loss_of: RowLoss) -> Tensor:
    """Sum a loss over all positions, a few rows at a time. The sum can be differentiated once."""
    rows = logits.flatten(0, -2)
    if rows.requires_grad and torch.is_grad_enabled():
        return _SummedInParts.apply(rows, loss_of)
    return torch.stack([loss_of(rows[part].float(), part) for part in row_parts(len(rows))]).sum()


class _SummedInParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, loss_of: RowLoss) -> Tensor:
        gradient, losses = torch.empty_like(rows), []
        for part in row_parts(len(rows)):
            with torch.enable_grad():
                leaf = rows[part].detach().requires_grad_()
                losses.append(loss_of(leaf.float(), part))
            gradient[part] = torch.autograd.grad(losses[-1], leaf)[0]
        ctx.save_for_backward(gradient)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradients[0], None


@contextmanager
def each_gradient(weights: Sequence[Tensor], use: Callable[[int, Tensor], None]) -> Iterator[None]:
    """During a backward pass, call `use` with each weight's index and finished gradient, and then free that."""

    def hand_over(index: int, weight: Tensor) -> None:
        assert weight.grad is not None
        use(index, weight.grad)
        weight.grad = None

    with ExitStack() as stack, torch.enable_grad():
        for index, weight in enumerate(weights):
            weight.requires_grad_(True)
            stack.callback(weight.requires_grad_, False)
            stack.enter_context(weight.register_post_accumulate_grad_hook(partial(hand_over, index)))
        yield
