"""The processes that work on one recipe together, and what they exchange through `torch.distributed`.

Every rank must call the same methods in the same order. Only tensors and JSON are sent, so nothing is unpickled.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")
Tensors = dict[str, Tensor]


class ExchangeFailed(BaseException):
    """A collective has failed, mostly since another rank has gone. It is no Exception, so that no trial swallows it."""


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ExchangeFailed(error) from error


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. The default is a process that works alone, and exchanges nothing."""

    index: int = 0
    count: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # NCCL sends only from a card.

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that runs the job, and alone writes its files."""
        return self.index == 0

    def share(self, count: int) -> range:
        """Return this rank's numbers among so many."""
        return range(self.index, count, self.count)

    def summed(self, tensor: Tensor) -> Tensor:
        """Replace the tensor's values by their sum over all ranks."""
        if self.count > 1:
            is_plain = type(tensor) is Tensor  # One on disk is read, and then written back.
            total = tensor.to(self.device, copy=not is_plain).contiguous()
            with _exchanging():
                distributed.all_reduce(total)
            if total is not tensor:
                tensor.copy_(total)
        return tensor

    def value_from(self, source: int, value: Any) -> Any:
        """Return the JSON value that rank `source` gives."""
        if self.count == 1:
            return value
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        length = self._tensor_from(source, torch.tensor([len(text)]), (1,), torch.int64)
        return json.loads(self._tensor_from(source, text, (int(length),), torch.uint8).cpu().numpy().tobytes())

    def tensors_from(self, source: int, tensors: Tensors) -> Tensors:
        """Return the tensors that rank `source` gives. The other ranks get them on their `device`."""
        if self.count == 1:
            return tensors
        layouts = {name: [str(part.dtype).removeprefix("torch."), part.shape] for name, part in tensors.items()}
        received = {
            name: self._tensor_from(source, tensors.get(name), shape, getattr(torch, dtype))
            for name, (dtype, shape) in self.value_from(source, layouts).items()
        }
        return tensors if source == self.index else received

    def _tensor_from(self, source: int, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = torch.empty(shape, dtype=dtype, device=self.device)
        if source == self.index and tensor is not None:
            buffer.copy_(tensor)
        if buffer.numel():
            with _exchanging():
                distributed.broadcast(buffer.view(-1).view(torch.uint8), source)  # Every backend takes bytes.
        return buffer

    def all_values(self, value: Any) -> list[Any]:
        """Return each rank's JSON value."""
        return [self.value_from(source, value) for source in range(self.count)]

    def all_tensors(self, tensors: Tensors) -> list[Tensors]:
        """Return each rank's tensors."""
        return [self.tensors_from(source, tensors) for source in range(self.count)]

    def divided(
        self, items: Sequence[T], compute: Callable[[T], Tensors], cost: Callable[[T], float] = lambda item: 1
    ) -> list[Tensors]:
        """Return `compute(item)` for every item, each computed by one rank. The costliest are dealt first."""
        loads, owners = [0.0] * self.count, [0] * len(items)
        for number in sorted(range(len(items)), key=lambda number: -cost(items[number])):
            owners[number] = loads.index(min(loads))
            loads[owners[number]] += cost(items[number])
        results = [compute(item) if owner == self.index else {} for item, owner in zip(items, owners, strict=True)]
        return list(map(self.tensors_from, owners, results))


ALONE = Ranks()
