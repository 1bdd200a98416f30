"""Losses and gradients of a large model, without holding all of either at once."""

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
    size = -(-rows // LOGIT_PARTS)
    return [slice(start, start + size) for start in range(0, rows, size)]


def summed_in_parts(logits: Tensor, loss_of: RowLoss) -> Tensor:
    """Over all positions, as rows. It can be differentiated once."""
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
                own = rows[part].detach().requires_grad_()
                losses.append(loss_of(own.float(), part))
            gradient[part] = torch.autograd.grad(losses[-1], own)[0]
        ctx.save_for_backward(gradient)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradients[0], None


@contextmanager
def each_gradient(weights: Sequence[Tensor], use: Callable[[int, Tensor], None]) -> Iterator[None]:
    """A backward pass gives `use` each weight's number and gradient as soon as that is whole, and then drops it."""

    def hand_over(number: int, weight: Tensor) -> None:
        assert weight.grad is not None
        use(number, weight.grad)
        weight.grad = None

    with ExitStack() as stack, torch.enable_grad():
        for number, weight in enumerate(weights):
            stack.callback(weight.requires_grad_(True).requires_grad_, False)
            stack.enter_context(weight.register_post_accumulate_grad_hook(partial(hand_over, number)))
        yield
