"""A type for each tensor, so that a budget of bytes is spent where rounding would cost most."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from prunelab.calibration.gradients import VocabularyGradients, each_gradient
from prunelab.formats import SUPER_BLOCK, Format, QuantScheme
from prunelab.hardware.disk_tensors import parts_of
from prunelab.hardware.kernels import matmul
from prunelab.models.base import Model
from prunelab.models.placement import whole_model_on
from prunelab.quantisation.gptq import plainly_rounded
from prunelab.solvers.greedy import LayerChoices, allocate
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.tensors import QuantTargets, divides

MAX_ROWS = 8  # of the calibration, on which sensitivities are measured
HEAD_HESSIAN = "the head's Hessian"


def sensitivities(model: Model, names: Sequence[str], inputs: StepInputs) -> dict[str, Tensor]:
    """Return how much the loss would grow if each tensor had noise as large as its rows, by the Fisher diagonal.

    Also return the Hessian of the head, which is rounded before any block is.
    """
    batches = inputs.calibration().batches(1)
    batches = batches[:: math.ceil(len(batches) / MAX_ROWS)]
    by_column: dict[str, Any] = dict.fromkeys(names, 0)
    hessian: Any = 0

    def add(name: str, gradient_of: Callable[[slice], Tensor]) -> None:
        weight = weights[name].detach()
        for rows in parts_of(weight):
            energies = weight[rows].float().square().mean(-1, keepdim=True)
            by_column[name] += (gradient_of(rows).float().square_() * energies).flatten(0, -2).sum(0)

    with whole_model_on(model, inputs.device, recompute=True):
        vocabulary = VocabularyGradients(model.module)
        weights = {name: model.module.get_parameter(name) for name in names}
        outside = {name: weight for name, weight in weights.items() if vocabulary.covers(weight)}
        inside = [name for name in names if name not in outside]

        def add_whole(number: int, gradient: Tensor) -> None:
            add(inside[number], gradient.__getitem__)

        with each_gradient([weights[name] for name in inside], add_whole):
            for number, batch in enumerate(batches):
                inputs.progress.stage("Choosing a type for each tensor", number, len(batches))
                with vocabulary.recording():
                    batch.loss(model.logits(batch.inputs)).backward()
                    for name, weight in outside.items():
                        add(name, partial(vocabulary.rows_of, weight))
                    x = vocabulary.head_inputs.float()
                    hessian += matmul(x.T, x)
    return {name: _typical_sum(torch.as_tensor(sums)) for name, sums in by_column.items()} | {HEAD_HESSIAN: hessian}


def _typical_sum(by_column: Tensor) -> Tensor:
    """Sum by the geometric mean, since smoothing and GPTQ take care of the few inputs that dominate the plain sum."""
    live = by_column.cpu().float()[by_column.cpu() > 0]
    return len(live) * live.log().mean().exp().nan_to_num(0)


@cache
def noise_of(scheme: QuantScheme) -> float:
    """Return the variance that rounding adds to normal weights, as a share of theirs."""
    weight = torch.randn(64, SUPER_BLOCK, generator=torch.Generator().manual_seed(0))
    return float((plainly_rounded(weight, scheme).values() - weight).square().mean())


@dataclass(frozen=True)
class TensorOptions:
    weights: int
    schemes: Sequence[QuantScheme]  # that its rows allow, smallest first


def options_for(targets: QuantTargets, format: Format, keeps_zeros: bool) -> dict[str, TensorOptions]:
    options = {}
    schemes = sorted(format.schemes, key=lambda scheme: (scheme.bits, noise_of(scheme)))
    with_zero = [scheme for scheme in schemes if scheme.holds_zero]
    for matrix in targets.all:
        allowed = with_zero if keeps_zeros and matrix not in targets.uncalibrated else schemes
        if suited := [scheme for scheme in allowed if divides(scheme.multiple, matrix)]:
            options[matrix.tensor_name] = TensorOptions(matrix.owner.get_parameter(matrix.attribute).numel(), suited)
    return options


def choose_schemes(
    options: Mapping[str, TensorOptions], sensitivity: Mapping[str, float], spare: int
) -> dict[str, QuantScheme]:
    """Start each tensor at its smallest type, and spend the `spare` bytes on the changes that gain most for a byte."""
    layers = [
        LayerChoices(
            [int(tensor.weights * scheme.bits / 8) for scheme in tensor.schemes],
            [sensitivity[name] * noise_of(scheme) for scheme in tensor.schemes],
        )
        for name, tensor in options.items()
    ]
    chosen = allocate(layers, spare, jumps=True)
    return {name: options[name].schemes[index] for name, index in zip(options, chosen, strict=True)}
