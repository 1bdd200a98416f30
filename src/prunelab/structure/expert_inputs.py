"""Seeing and replacing the inputs of an MoE layer's experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from prunelab.structure.experts import eager_experts
from prunelab.structure.matrices import Matrix

PRODUCTS = (functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class ExpertInputs(TorchFunctionMode):
    """Experts are slices of one tensor and not modules, so their inputs can be seen only at the product itself.

    `on_call` may return another input. With `gated`, it is shown the input times its tokens' routing weights.
    """

    def __init__(
        self, experts: Sequence[Matrix], on_call: Callable[[Matrix, Tensor], Tensor | None], gated: bool = False
    ) -> None:
        super().__init__()
        self.gated = gated
        self.routing: tuple[Tensor, ...] = ()  # each token's chosen experts, and their weights
        self.by_address, self.on_call = {matrix.weight.data_ptr(): matrix for matrix in experts}, on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and len(args) > 1 and (matrix := self.by_address.get(args[1].data_ptr())):
            other = self.on_call(matrix, args[0] * self._gates(matrix, len(args[0])) if self.routing else args[0])
            args = args if other is None else (other, *args[1:])
        return func(*args, **(kwargs or {}))

    def _gates(self, matrix: Matrix, count: int) -> Tensor:
        """Return the weights of an expert's tokens, in transformers' order: first choices first."""
        chosen, weights = (part.T.flatten() for part in self.routing)
        return weights[chosen.ne(matrix.expert or 0).argsort(stable=True)[:count], None]

    def forward(self, owner: Any, *args: Any, **kwargs: Any) -> Any:
        routing = (*args, *kwargs.values())[1:3]
        is_usual = len(routing) == 2 and all(part.dim() == 2 and part.shape == routing[0].shape for part in routing)
        self.routing = routing if self.gated and is_usual else ()
        with eager_experts(owner), self:
            return type(owner).forward(owner, *args, **kwargs)
