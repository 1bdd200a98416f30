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


def map_tensors(inputs: Input, change: Callable[[Tensor], Tensor]) -> Input:
    return change(inputs) if isinstance(inputs, Tensor) else {name: change(rows) for name, rows in inputs.items()}


def to_device(inputs: Input, device: torch.device, dtype: torch.dtype | None = None) -> Input:
    """Copy a batch to the device, and cast its floating-point tensors to `dtype`."""
    return map_tensors(
        inputs, lambda rows: upload(rows, device).to(dtype if dtype and rows.is_floating_point() else rows.dtype)
    )


def batches_by_shape(examples: Sequence[dict[str, Tensor]], size: int) -> list[list[int]]:
    """Group the examples' indices into batches of at most `size` that need no padding."""
    by_shape: dict[tuple[torch.Size, ...], list[int]] = {}
    for index, example in enumerate(examples):
        by_shape.setdefault(tuple(tensor.shape for tensor in example.values()), []).append(index)
    return [group[start : start + size] for group in by_shape.values() for start in range(0, len(group), size)]


def stack_examples(examples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([example[name] for example in examples]) for name in examples[0]}
