"""Losses and gradients of a large model, without holding all of either at once."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.hardware.kernels import matmul
from prunelab.structure.layers import forward_hooks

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


class VocabularyGradients:
    """The gradients of a language model's embeddings and head, a few rows at a time.

    Autograd would hold each whole, and they are the model's largest tensors. This records the activations
    and their gradients instead, and multiplies them for the rows that are asked for.
    """

    def __init__(self, module: Any, weights: Collection[Tensor]) -> None:
        """Watch the head, the token embedding, and any other table that is among the `weights`."""
        self._head, embedding, wanted = module.get_output_embeddings(), module.get_input_embeddings(), set(weights)
        tables = (layer for layer in module.modules() if isinstance(layer, nn.Embedding))
        self._tables = [table for table in tables if table is embedding or table.weight in wanted]
        self._recorded: dict[str, Tensor] = {}
        self._lookups: list[tuple[Tensor, Tensor, Tensor]] = []  # a table, its tokens, and the gradients of their rows

    def covers(self, weight: Tensor) -> bool:
        return any(weight is layer.weight for layer in (self._head, *self._tables))

    @property
    def head_inputs(self) -> Tensor:
        return self._recorded["head inputs"]

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record one forward and backward pass, until the context ends."""
        with forward_hooks(self._tables, self._embedded), self._head.register_forward_hook(self._at_head):
            try:
                yield
            finally:
                self._recorded.clear()
                self._lookups.clear()

    def _embedded(self, table: nn.Embedding, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # Some models, such as Gemma, scale the rows inside this module.
        scale = output.float().norm() / functional.embedding(args[0], table.weight).float().norm()
        tokens, leaf = args[0].flatten(), output.detach().requires_grad_()
        leaf.register_hook(
            lambda gradient: self._lookups.append((table.weight, tokens, scale * gradient.flatten(0, -2)))
        )
        return leaf.clone()  # The model may write into it.

    def _at_head(self, head: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._recorded["head inputs"] = args[0].detach().flatten(0, -2)
        output.register_hook(lambda gradient: self._recorded.update(logits=gradient.flatten(0, -2)))

    def rows_of(self, weight: Tensor, rows: slice) -> Tensor:
        """Return these rows of the weight's gradient. Tied embeddings get the sum of their two uses."""
        start, stop, _ = rows.indices(len(weight))
        gradient = torch.zeros(stop - start, weight.shape[1], device=self.head_inputs.device)
        if weight is self._head.weight:
            logits = self._recorded["logits"]
            gradient += matmul(logits[:, rows].T, self.head_inputs.to(logits.dtype))
        for table, tokens, embedded in self._lookups:
            if table is weight:
                places = tokens - start
                is_inside = (places >= 0) & (places < len(gradient))
                gradient.index_add_(0, places * is_inside, embedded.float() * is_inside[:, None])
        return gradient
