"""A type for each tensor, so that a budget of bytes is spent where rounding would cost most."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.exports.base import export_for
from prunelab.files import digest
from prunelab.formats import FORMATS, SUPER_BLOCK, Format, QuantScheme, scheme_of
from prunelab.models.base import Model
from prunelab.quantisation.gptq import plainly_rounded
from prunelab.solvers.greedy import LayerChoices, allocate
from prunelab.specs.quantising import QuantiseSpec
from prunelab.steps.base import StepInputs
from prunelab.steps.quantise.survey import HEAD_HESSIAN, MASSIVE, massive_inputs, sensitivities
from prunelab.steps.quantise.tensors import QuantTargets, divides, mean_bits, schemes_of_type

MASSIVE_PENALTY = 100  # as measured on the layer of Granite 4 that makes its massive activations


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
    options: Mapping[str, TensorOptions],
    losses: Mapping[str, Sequence[float]],
    spare: int,
    fused: Sequence[Sequence[str]] = (),
) -> dict[str, QuantScheme]:
    """Start each tensor at its smallest type, and spend the `spare` bytes on the changes that gain most for a byte.

    The tensors in each of the `fused` sets change together.
    """
    partners = {name: tuple(names) for names in fused for name in names}
    sets = list(dict.fromkeys(partners.get(name, (name,)) for name in options))
    layers = []
    for names in sets:
        weights = sum(options[name].weights for name in names)
        sizes = [int(weights * scheme.bits / 8) for scheme in options[names[0]].schemes]
        layers.append(LayerChoices(sizes, [sum(each) for each in zip(*(losses[name] for name in names), strict=True)]))
    chosen = allocate(layers, spare, jumps=True)
    return {name: options[name].schemes[index] for names, index in zip(sets, chosen, strict=True) for name in names}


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
            schemes = choose_schemes(options, self._losses(options, spec.quick), spare, self.targets.fused)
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
                raise InputError(
                    f"The smallest file of this model is {_megabytes(-left)} MB too large for {spec.preset}, since "
                    "layers that are skipped, sparse or cannot be calibrated take more bits. Choose a larger preset."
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

    def _losses(self, options: Mapping[str, TensorOptions], is_quick: bool) -> dict[str, list[float]]:
        """Return what each of a tensor's schemes would add to the loss."""
        names = list(options)
        if not self._measured:

            def measure() -> dict[str, Tensor]:
                found = sensitivities(self.model, names, self.inputs)
                return found | massive_inputs(self.model, self.targets.blocks, self.inputs)

            if is_quick:  # Any model with these tensors will do.
                self._measured = self.inputs.shared.remembered_tensors(f"rounding-{digest(names)}", measure)
            else:
                self._measured = self.inputs.checkpoints.remembered_tensors("survey", measure)
        return {name: [self._loss(name, scheme) for scheme in options[name].schemes] for name in names}

    def _loss(self, name: str, scheme: QuantScheme) -> float:
        # Beside one huge weight, a type with few levels and none for zero cannot hold the small ones.
        cannot_hold = self._measured.get(MASSIVE.format(name)) and scheme.bits < 4 and not scheme.holds_zero
        return float(self._measured[name]) * noise_of(scheme) * (MASSIVE_PENALTY if cannot_hold else 1)
