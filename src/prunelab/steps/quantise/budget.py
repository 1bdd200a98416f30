"""A type for each tensor, so that a budget of bytes is spent where rounding would cost most."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from prunelab.calibration.gradients import VocabularyGradients, each_gradient
from prunelab.errors import InputError
from prunelab.exports.base import export_for
from prunelab.files import digest
from prunelab.formats import FORMATS, SUPER_BLOCK, Format, QuantScheme, scheme_of
from prunelab.hardware.disk_tensors import parts_of
from prunelab.hardware.kernels import fast_products, matmul
from prunelab.models.base import Model
from prunelab.models.placement import whole_model_on
from prunelab.quantisation.gptq import plainly_rounded
from prunelab.solvers.greedy import LayerChoices, allocate
from prunelab.specs.quantising import QuantiseSpec
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.tensors import QuantTargets, divides, mean_bits, schemes_of_type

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
        weights = {name: model.module.get_parameter(name) for name in names}
        vocabulary = VocabularyGradients(model.module, weights.values())
        outside = {name: weight for name, weight in weights.items() if vocabulary.covers(weight)}
        inside = [name for name in names if name not in outside]

        def add_whole(number: int, gradient: Tensor) -> None:
            add(inside[number], gradient.__getitem__)

        with each_gradient([weights[name] for name in inside], add_whole):
            for number, batch in enumerate(batches):
                inputs.progress.stage("Choosing a type for each tensor", number, len(batches))
                with vocabulary.recording():
                    with fast_products(inputs.device):
                        logits = model.logits(batch.inputs)
                    batch.loss(logits).backward()
                    del logits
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


def options_for(targets: QuantTargets, schemes: Sequence[QuantScheme], keeps_zeros: bool) -> dict[str, TensorOptions]:
    options = {}
    schemes = sorted(schemes, key=lambda scheme: (scheme.bits, noise_of(scheme)))
    with_zero = [scheme for scheme in schemes if scheme.holds_zero]
    for matrix in targets.all:
        allowed = with_zero if keeps_zeros and matrix not in targets.uncalibrated else schemes
        if suited := [scheme for scheme in allowed if divides(scheme.multiple, matrix)]:
            options[matrix.tensor_name] = TensorOptions(matrix.owner.get_parameter(matrix.attribute).numel(), suited)
    return options


def fewest_bits(targets: QuantTargets, format: Format) -> float:
    """Return the mean bits of a weight if each tensor has the smallest type that its rows allow."""
    smallest = {}
    for matrix in targets.all:
        if suited := [scheme for scheme in format.mixed_schemes if divides(scheme.multiple, matrix)]:
            smallest[matrix] = min(suited, key=lambda scheme: scheme.bits)
    return mean_bits(list(smallest), {each.tensor_name: scheme for each, scheme in smallest.items()}) if smallest else 0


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


def _megabytes(size: int) -> str:
    """Round up, so that the figure in a message is enough."""
    return f"{math.ceil(size / 1e4) / 100:.2f}"


@dataclass
class TypeChooser:
    """Gives each tensor its scheme. The sensitivities are measured once, so ask before any weight is rounded."""

    model: Model
    targets: QuantTargets
    inputs: StepInputs
    original_bytes: int  # that a size may be a share of
    _measured: dict[str, Tensor] = field(default_factory=dict)

    @property
    def head_hessian(self) -> Tensor:
        return self._measured[HEAD_HESSIAN]

    def schemes(self, spec: QuantiseSpec) -> dict[str, QuantScheme]:
        """Return each tensor's scheme, by its name. One whose rows suit no scheme is left out."""
        if spec.mixes_types:
            options, ranks = self._options(spec), self.inputs.ranks
            spare = ranks.value_from(0, self.spare_bytes(spec) if ranks.is_first else None)
            schemes = choose_schemes(options, self._sensitivities(list(options), spec.quick), spare)
        else:
            schemes = schemes_of_type(spec, self.model, self.targets, self.inputs.precision)
        return {name: replace(scheme, is_quick=spec.quick) for name, scheme in schemes.items()}

    def _options(self, spec: QuantiseSpec) -> dict[str, TensorOptions]:
        format = FORMATS[spec.format]
        may_use_codebooks = not spec.preset or spec.preset in format.codebook_presets
        schemes = [scheme for scheme in format.mixed_schemes if may_use_codebooks or not scheme.codebook]
        options = options_for(self.targets, schemes, self.inputs.keeps_zeros)
        embedding = self.model.module.get_input_embeddings()
        for matrix in self.targets.uncalibrated:
            if matrix.owner is embedding and (scheme := scheme_of(spec.embedding_type)):
                if not divides(scheme.multiple, matrix):
                    raise InputError(
                        f"{scheme.name} needs rows of a multiple of {scheme.multiple} weights, and the embedding's "
                        f"have {matrix.weight.shape[1]}. Give another embedding_type."
                    )
                options[matrix.tensor_name] = replace(options[matrix.tensor_name], schemes=[scheme])
        return options

    def spare_bytes(self, spec: QuantiseSpec) -> int:
        """Return the bytes that the budget leaves once each tensor has its smallest type."""
        options, export = self._options(spec), export_for(spec.format)
        if spec.bits:
            spare = [int(tensor.weights * (spec.bits - tensor.schemes[0].bits) / 8) for tensor in options.values()]
            return max(0, sum(spare))
        smallest = {name: tensor.schemes[0] for name, tensor in options.items()}
        if spec.preset:
            if (left := export.spare_bytes(self.model, smallest, spec.preset)) < 0:
                cause = "--skip and " if spec.skip else ""
                raise InputError(
                    f"With {cause}the types that its tensors can take, this model is {_megabytes(-left)} MB too "
                    f"large for {spec.preset}. Choose a larger preset."
                )
            return left
        size = spec.size or 0
        limit, needed = int(size if size > 1 else size * self.original_bytes), export.max_bytes(self.model, smallest)
        if needed > limit:
            raise InputError(
                f"The smallest {spec.format.upper()} file of this model has {_megabytes(needed)} "
                f"MB, which is more than --size {limit / 1e6:.2f} MB. Raise that, or prune more, as with --structure "
                "channels."
            )
        return limit - needed

    def _sensitivities(self, names: list[str], is_quick: bool) -> dict[str, float]:
        if not self._measured:
            measure = partial(sensitivities, self.model, names, self.inputs)
            if is_quick:  # Any model with these tensors will do.
                self._measured = self.inputs.shared.remembered_tensors(f"rounding-{digest(names)}", measure)
            else:
                self._measured = self.inputs.checkpoints.remembered_tensors("survey", measure)
        return {name: float(self._measured[name]) for name in names}
