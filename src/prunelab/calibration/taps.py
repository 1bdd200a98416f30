"""Watching what a block's layers are given, and what they give."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunelab.structure.experts import one_at_a_time
from prunelab.structure.layers import replaced_forwards
from prunelab.structure.matrices import Matrix

PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)
OnCall = Callable[[Matrix, Tensor, Tensor | None], None]


class _ExpertTap(TorchFunctionMode):
    """Experts are slices of one tensor, not modules, so their inputs are seen at the product itself."""

    def __init__(self, matrices: Sequence[Matrix], on_call: OnCall) -> None:
        super().__init__()
        self.by_address, self.on_call = {each.weight.data_ptr(): each for each in matrices}, on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and len(args) > 1 and (matrix := self.by_address.get(args[1].data_ptr())):
            self.on_call(matrix, args[0], None)
        return func(*args, **(kwargs or {}))


def _one_expert_at_a_time(owner: Any, tap: _ExpertTap, *args: Any, **kwargs: Any) -> Any:
    with one_at_a_time(owner), tap:
        return type(owner).forward(owner, *args, **kwargs)


@contextmanager
def watching(matrices: Sequence[Matrix], on_call: OnCall, *, outputs: bool = False) -> Iterator[None]:
    """`on_call` gets each layer's input before the layer runs; with `outputs`, also its output, afterwards."""
    experts = [each for each in matrices if each.expert is not None]
    tap = _ExpertTap(experts, on_call)
    owners = dict.fromkeys(each.owner for each in experts)
    with (
        replaced_forwards((owner, partial(_one_expert_at_a_time, owner, tap)) for owner in owners),
        ExitStack() as hooks,
    ):
        for matrix in matrices:
            if matrix.expert is None:
                register = matrix.owner.register_forward_hook if outputs else matrix.owner.register_forward_pre_hook
                hooks.enter_context(register(partial(_pass_on, on_call, matrix)))
        yield


def _pass_on(on_call: OnCall, matrix: Matrix, module: nn.Module, args: Any, output: Tensor | None = None) -> None:
    on_call(matrix, args[0], output)
