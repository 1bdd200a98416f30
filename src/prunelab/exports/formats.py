"""The seam for formats, and its table."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from prunelab.errors import RunError
from prunelab.exports import onnx, safetensors
from prunelab.files import Json
from prunelab.models.base import Model


class Export(Protocol):
    def check(self, model: Model, tensors: set[str]) -> list[str]:
        """Before any work: refuse a model that it cannot write once these tensors change, or return notes."""

    def write(self, model: Model, draft: Path, dtype: torch.dtype, record: Json) -> None:
        """`dtype` is that of the saved weights, and `record` says what prunelab did."""

    def open(self, model: Model, draft: Path) -> Callable[[Tensor], Tensor]:
        """What was written for `model`, as its runtime computes it."""


EXPORTS: dict[str, Export] = {"safetensors": safetensors, "onnx": onnx}


@torch.no_grad()
def export(model: Model, formats: Sequence[str], draft: Path, dtype: torch.dtype, record: Json) -> None:
    """Each format is opened again, and must give the outputs of the model, which is on the host."""
    inputs = model.examples
    expected = _seeded(model.logits, inputs)
    tolerance = (1e-3 if model.dtype == torch.float32 else 2e-2) * max(1.0, float(expected.abs().max()))
    for name in formats:
        EXPORTS[name].write(model, draft, dtype, record)
        if not (_seeded(EXPORTS[name].open(model, draft), inputs) - expected).abs().max() <= tolerance:
            raise RunError(f"The {name} export does not give the pruned model's outputs, so nothing was kept.")


def _seeded(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    with torch.random.fork_rng([]):  # some kinds of attention draw their buckets
        torch.manual_seed(0)
        return forward(inputs).float().clamp(min=-1e4)  # some heads bar tokens with the lowest float
