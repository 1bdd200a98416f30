"""A type for each tensor, so that a budget of bytes is spent where rounding would cost most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.gradients import each_gradient
from prunelab.hardware.kernels import matmul
from prunelab.models.base import Model
from prunelab.models.placement import whole_on
from prunelab.quantisation.gptq import plainly_rounded
from prunelab.quantisation.weights import SCHEMES, SUPER_BLOCK, QuantScheme
from prunelab.specs.catalogue import QUANTISED_TYPES
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.tensors import Tensors
from prunelab.steps.quantise.types import divides

SURVEYED = 8  # rows of the calibration
HEAD_HESSIAN = "the head's Hessian"


def survey(model: Model, names: Sequence[str], inputs: StepInputs) -> dict[str, Tensor]:
    """For each tensor, how much the loss would grow under noise as large as its rows, by the Fisher diagonal. Also
    the Hessian of the head, which is rounded before any block is."""
    batches = inputs.calibration().batches(1)
    batches = batches[:: -(-len(batches) // SURVEYED)]
    by_column: dict[str, Any] = dict.fromkeys(names, 0)
    hessian: Any = 0

    def add(number: int, gradient: Tensor) -> None:
        energies = weights[number].detach().float().square().mean(-1, keepdim=True)
        by_column[names[number]] += (gradient.float().square_() * energies).flatten(0, -2).sum(0)

    def at_head(module: nn.Module, args: Any) -> None:
        nonlocal hessian
        x = args[0].detach().flatten(0, -2).float()
        hessian += matmul(x.T, x)

    with whole_on(model, inputs.device, recompute=True):
        weights = [model.module.get_parameter(name) for name in names]
        with each_gradient(weights, add), model.module.get_output_embeddings().register_forward_pre_hook(at_head):
            for number, batch in enumerate(batches):
                inputs.progress.stage("Choosing a type for each tensor", number, len(batches))
                batch.loss(model.logits(batch.inputs)).backward()
    return {name: _typical_sum(torch.as_tensor(each)) for name, each in by_column.items()} | {HEAD_HESSIAN: hessian}


def _typical_sum(by_column: Tensor) -> Tensor:
    """By the geometric mean, since scaling and the sweep take care of the few inputs that own the arithmetic one."""
    live = by_column.cpu().float()[by_column.cpu() > 0]
    return len(live) * live.log().mean().exp().nan_to_num(0)


@cache
def noise_of(grid: QuantScheme) -> float:
    """The variance that rounding adds to normal weights, as a share of theirs."""
    weight = torch.randn(64, SUPER_BLOCK, generator=torch.Generator().manual_seed(0))
    return float((plainly_rounded(weight, grid).values() - weight).square().mean())


@dataclass(frozen=True)
class TensorOptions:
    """For one tensor."""

    weights: int
    grids: Sequence[QuantScheme]  # that its rows allow

    def bytes_in(self, grid: QuantScheme) -> int:
        return int(self.weights * grid.bits / 8)

    @property
    def smallest(self) -> QuantScheme:
        return min(self.grids, key=lambda grid: (grid.bits, noise_of(grid)))


def choices_for(tensors: Tensors, keeps_zeros: bool) -> dict[str, TensorOptions]:
    choices, grids = {}, [SCHEMES[name] for name in QUANTISED_TYPES["gguf"] if name != "F16"]
    for matrix in tensors.all:
        needs_zero = keeps_zeros and matrix not in tensors.plain
        if suited := [each for each in grids if divides(each.multiple, matrix) and (each.holds_zero or not needs_zero)]:
            choices[matrix.tensor_name] = TensorOptions(matrix.owner.get_parameter(matrix.attribute).numel(), suited)
    return choices


def allocate(
    choices: Mapping[str, TensorOptions], sensitivity: Mapping[str, float], spare: int
) -> dict[str, QuantScheme]:
    """From each tensor's smallest type on, the change that gains most for a byte, while the `spare` bytes last."""
    chosen = {name: each.smallest for name, each in choices.items()}
    while True:
        changes = [
            (sensitivity[name] * (noise_of(chosen[name]) - noise_of(grid)) / price, price, name, grid.name, grid)
            for name, choice in choices.items()
            for grid in choice.grids
            if 0 < (price := choice.bytes_in(grid) - choice.bytes_in(chosen[name])) <= spare
        ]
        if not changes:
            return chosen
        _, price, name, _, grid = max(changes)
        chosen[name], spare = grid, spare - price
