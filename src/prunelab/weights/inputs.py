"""Watching what a block's matrices are multiplied with, and summing it up in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prunelab.errors import RunError
from prunelab.models.gram import add_upper_gram, mirrored
from prunelab.models.replay import EnoughSeen, Stream
from prunelab.models.structure import replaced_forwards
from prunelab.weights.matrices import Matrix

PRODUCTS = (nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


@dataclass
class InputSums:
    """Of one input, which several matrices may read: q, k and v, or gate and up."""

    full: bool  # XᵀX, or only its diagonal
    matrices: list[Matrix] = field(default_factory=list)
    total: Tensor | None = None

    def add(self, x: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1]).float()
        if self.total is None:
            self.total = x.new_zeros((x.shape[1],) * (1 + self.full))
        if self.full:
            add_upper_gram(self.total, x)
        else:
            self.total += x.square().sum(0)

    def result(self) -> Tensor:
        """The Hessian if `full`, else the norm of each input."""
        assert self.total is not None
        if not (self.total.diagonal() if self.full else self.total).isfinite().all():
            raise RunError(f"The input of {self.matrices[0].name} is not finite. Try --dtype bfloat16 or float32.")
        return mirrored(self.total) if self.full else self.total.sqrt()


class _ExpertTap(TorchFunctionMode):
    """Experts are slices of one tensor, not modules, so their inputs are seen at the product itself."""

    def __init__(self, matrices: Sequence[Matrix], on_input: Callable[[Matrix, Tensor], None]) -> None:
        super().__init__()
        self.by_address, self.on_input = {each.weight.data_ptr(): each for each in matrices}, on_input

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and len(args) > 1 and (matrix := self.by_address.get(args[1].data_ptr())):
            self.on_input(matrix, args[0])
        return func(*args, **(kwargs or {}))


def _one_expert_at_a_time(owner: Any, tap: _ExpertTap, *args: Any, **kwargs: Any) -> Any:
    usual, owner.config._experts_implementation = owner.config._experts_implementation, "eager"
    try:
        with tap:
            return type(owner).forward(owner, *args, **kwargs)
    finally:
        owner.config._experts_implementation = usual


@contextmanager
def watching(matrices: Sequence[Matrix], on_input: Callable[[Matrix, Tensor], None]) -> Iterator[None]:
    experts = [each for each in matrices if each.expert is not None]
    tap = _ExpertTap(experts, on_input)
    owners = dict.fromkeys(each.owner for each in experts)
    with (
        replaced_forwards((owner, partial(_one_expert_at_a_time, owner, tap)) for owner in owners),
        ExitStack() as hooks,
    ):
        for matrix in matrices:
            if matrix.expert is None:
                hooks.enter_context(matrix.owner.register_forward_pre_hook(partial(_pass_on, on_input, matrix)))
        yield


def _pass_on(on_input: Callable[[Matrix, Tensor], None], matrix: Matrix, module: nn.Module, args: Any) -> None:
    on_input(matrix, args[0])


def sum_inputs(
    stream: Stream, matrices: Sequence[Matrix], *, full: bool, batches: int | None = None
) -> tuple[list[InputSums], Tensor]:
    """The sums for the block in hand, in the order that it reads them, and its output for the first batch."""
    sums: dict[Matrix, InputSums] = {}
    calls: list[Matrix] = []
    latest: tuple[Tensor, InputSums] | None = None
    last_needed = None

    def on_input(matrix: Matrix, x: Tensor) -> None:
        nonlocal latest
        if latest is None or x is not latest[0]:
            latest = (x, sums.get(matrix) or InputSums(full))
            latest[1].add(x)
        if matrix not in sums:
            sums[matrix] = latest[1]
            latest[1].matrices.append(matrix)
        calls.append(matrix)
        if matrix is last_needed:
            raise EnoughSeen

    with watching(matrices, on_input):
        first_output = stream.output(0)
        # Which experts run depends on the batch, so only a block of plain layers can be cut short.
        if 0 < len(calls) == len(matrices) and not any(each.is_routed for each in matrices):
            last_needed = calls[-1]
        for batch in range(1, batches or len(stream)):
            stream.peek(batch)
    return list({id(each): each for each in sums.values()}.values()), first_output
