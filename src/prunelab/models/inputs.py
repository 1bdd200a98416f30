"""A batch as a model takes it: one tensor, or several by the names of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from prunelab.hardware.devices import upload

Input: TypeAlias = Any  # a Tensor or a dict of them, with an example in each row; each kind of model knows which


def tensors_of(inputs: Input) -> list[Tensor]:
    return [inputs] if isinstance(inputs, Tensor) else list(inputs.values())


def example_count(inputs: Input) -> int:
    return len(tensors_of(inputs)[0])


def mapped(inputs: Input, change: Callable[[Tensor], Tensor]) -> Input:
    return change(inputs) if isinstance(inputs, Tensor) else {name: change(each) for name, each in inputs.items()}


def uploaded(inputs: Input, device: torch.device, dtype: torch.dtype | None = None) -> Input:
    """`dtype` is for those that hold real numbers."""
    return mapped(
        inputs, lambda each: upload(each, device).to(dtype if dtype and each.is_floating_point() else each.dtype)
    )


def same_shapes(examples: Sequence[dict[str, Tensor]], size: int) -> list[list[int]]:
    """The examples' places, in batches of at most `size` that need no padding."""
    alike: dict[tuple[torch.Size, ...], list[int]] = {}
    for place, example in enumerate(examples):
        alike.setdefault(tuple(each.shape for each in example.values()), []).append(place)
    return [places[start : start + size] for places in alike.values() for start in range(0, len(places), size)]


def stacked(examples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in examples]) for name in examples[0]}
