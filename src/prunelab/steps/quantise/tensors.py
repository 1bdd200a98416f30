"""Which tensors a format quantises, and which scheme each gets under one named type."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from prunelab.errors import InputError
from prunelab.exports.base import TensorLimits
from prunelab.formats import FORMATS, Format, QuantScheme, scheme_of
from prunelab.hardware.devices import dtype_name
from prunelab.hardware.kernels import FastLinear
from prunelab.models.base import Model, TextModel
from prunelab.specs.quantising import QuantiseSpec
from prunelab.structure.layers import any_index, calls_during
from prunelab.structure.matrices import ROUTER, Matrix, find_matrices, name_matches, require_matches

PLAIN_LAYERS = (nn.Linear, FastLinear, nn.Conv2d, nn.Embedding)  # A subclass may do more than apply its weight.
CONVOLUTIONS = "Convolutions are stored in 8 bits but computed in float: they become smaller, and no faster."


@dataclass(frozen=True)
class QuantTargets:
    """The tensors that a format quantises."""

    blocks: list[list[Matrix]]  # calibrated, block by block
    uncalibrated: list[Matrix] = field(default_factory=list)  # rounded each by itself
    head: Matrix | None = None  # of a language model; among the uncalibrated, and the embedding too if they are tied
    notes: list[str] = field(default_factory=list)
    skipped: list[Matrix] = field(default_factory=list)  # left in floats, as the user asked or the runtime needs
    fused: Sequence[Sequence[str]] = ()  # sets of tensors that must have one type

    @property
    def all(self) -> list[Matrix]:
        return [*self.uncalibrated, *(matrix for block in self.blocks for matrix in block)]


def targets_of(
    model: Model, format: Format, skip: Sequence[str] = (), limits: TensorLimits | None = None
) -> QuantTargets:
    """Return the tensors that the format quantises, but for those that match `skip` or that this file keeps fixed."""
    limits = limits or TensorLimits()
    targets = _all_targets(model, format, limits.takes_tables)
    names = {matrix: [matrix.name.partition("[")[0]] for matrix in targets.all}
    if targets.head:  # A tied head is skipped under its own name too.
        head = model.module.get_output_embeddings()
        names[targets.head] += [name for name, module in model.module.named_modules() if module is head]
    require_matches(skip, [name for each in names.values() for name in each])
    fixed = set(limits.fixed)
    patterns = [*skip, *format.never_quantised]
    left = {each.tensor_name for each in targets.all if any(name_matches(name, patterns) for name in names[each])}
    known = {matrix.tensor_name for matrix in targets.all}
    left |= {name for parts in limits.fused if not (known - left).issuperset(parts) for name in parts}
    free = [matrix for matrix in targets.all if matrix.tensor_name not in fixed]
    skipped = [matrix for matrix in free if matrix.tensor_name in left]
    chosen = set(free) - set(skipped)
    *blocks, uncalibrated = (
        [each for each in part if each in chosen] for part in (*targets.blocks, targets.uncalibrated)
    )
    return replace(targets, blocks=blocks, uncalibrated=uncalibrated, skipped=skipped, fused=limits.fused)


def _all_targets(model: Model, format: Format, takes_tables: bool) -> QuantTargets:
    names = {module: name for name, module in model.module.named_modules()}
    if format.quantises == "called layers":
        return _called_layers(model, names, format)
    coverage = find_matrices(model.module)
    blocks = [[matrix for matrix in block if matrix.weight.numel()] for block in coverage.blocks]
    notes = [f"Not quantised: {line}." for line in coverage.left_dense() if not line.endswith(ROUTER)]
    if format.quantises == "blocks":
        return QuantTargets(blocks, notes=notes)
    model.require_token_head(format.name.upper())
    embedding, head = model.module.get_input_embeddings(), model.module.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    if takes_tables:
        tables = [layer for layer in names if isinstance(layer, nn.Embedding) and layer is not embedding]
        layers = tables + layers
    outside = [Matrix(names[layer], layer) for layer in layers]
    return QuantTargets(blocks, outside, outside[-1], notes)


@torch.no_grad()
def _called_layers(model: Model, names: dict[nn.Module, str], format: Format) -> QuantTargets:
    """Find the layers that a traced graph would hold. A classifier's head is small, and stays as it is."""
    embeddings = [model.module.get_input_embeddings()] if isinstance(model, TextModel) else []
    layers = [module for module in names if isinstance(module, nn.Linear | nn.Conv2d) and module.weight.numel()]
    called = calls_during(model.traced_pass, [*embeddings, *layers])
    called = called[:-1] if model.output == "classes" else called
    chosen = {layer: Matrix(names[layer], layer) for layer in called if type(layer) in PLAIN_LAYERS}
    if not chosen:
        raise InputError(
            f"{type(model.module).__name__} has no plain layer to hold in {format.types[0]}. "
            "Export it without --quantise."
        )
    blocks = [
        [chosen[layer] for layer in block.modules() if layer in chosen and isinstance(layer, nn.Linear)]
        for block in model.blocks.values()
    ]
    in_blocks = {module for block in model.blocks.values() for module in block.modules()}
    others = [matrix for layer, matrix in chosen.items() if layer not in in_blocks or not isinstance(layer, nn.Linear)]
    notes = []
    if left := dict.fromkeys(any_index(names[layer]) for layer in layers if layer in in_blocks and layer not in chosen):
        notes.append(f"These were not quantised, since the model does not run them as plain layers: {', '.join(left)}.")
    if any(matrix.owner in in_blocks for matrix in others):
        notes.append(CONVOLUTIONS)
    return QuantTargets(blocks, others, notes=notes)


def divides(multiple: int, matrix: Matrix) -> bool:
    return matrix.weight[0].numel() % multiple == 0


def fixed_rows(model: Model, targets: QuantTargets) -> list[Matrix]:
    """Return the matrices whose rows no channels of zeros can lengthen."""
    resizable = {group.consumer for group in model.resizable}
    return [matrix for matrix in targets.all if matrix.owner not in resizable]


def row_multiple(spec: QuantiseSpec, model: Model, targets: QuantTargets) -> int:
    """Return what the rows must be a multiple of. With a choice of groups, that is the largest which suits them."""
    if spec.scheme and spec.scheme.smaller_groups:
        for matrices in (targets.all, fixed_rows(model, targets)):
            for size in (spec.scheme.multiple, *spec.scheme.smaller_groups):
                if all(divides(size, matrix) for matrix in matrices):
                    return size
    return FORMATS[spec.format].row_multiple(spec.type)


def schemes_of_type(
    spec: QuantiseSpec, model: Model, targets: QuantTargets, precision: torch.dtype
) -> dict[str, QuantScheme]:
    """Return each tensor's scheme, by its name. One whose rows suit no scheme is left out."""
    if not (scheme := spec.scheme):
        return {}
    if scheme.smaller_groups:
        scheme = replace(scheme, group=row_multiple(spec, model, targets))
    scheme = replace(scheme, scale_dtype=scheme.scale_dtype or dtype_name(precision))
    usual = [scheme, scheme_of(scheme.fallback)]
    for_head = [scheme_of(name) for name in FORMATS[spec.format].head_types if spec.is_coarse] or usual
    schemes = {}
    for matrix in targets.all:
        options = for_head if matrix is targets.head else usual
        if suited := [option for option in options if option and divides(option.multiple, matrix)]:
            schemes[matrix.tensor_name] = suited[0]
    return schemes


def notes_on(spec: QuantiseSpec, targets: QuantTargets, schemes: Mapping[str, QuantScheme]) -> list[str]:
    """Return notes on the tensors that could not have the type that was asked for."""
    notes = []
    if not spec.is_float and (left := [matrix for matrix in targets.all if matrix.tensor_name not in schemes]):
        notes.append(f"These were not quantised, since no type fits the length of their rows: {_listed(left)}.")
    if spec.scheme and (fallback := scheme_of(spec.scheme.fallback)):
        short = [matrix for matrix in targets.all if schemes.get(matrix.tensor_name) == fallback]
        if short:
            needs = f"{spec.type} needs rows of a multiple of {spec.scheme.multiple}"
            notes.append(f"{needs}, so these are {fallback.name}: {_listed(short)}.")
    return notes


def mean_bits(matrices: Sequence[Matrix], schemes: Mapping[str, QuantScheme]) -> float:
    sizes = {matrix: matrix.weight.numel() for matrix in matrices}
    return sum(size * schemes[matrix.tensor_name].bits for matrix, size in sizes.items()) / sum(sizes.values())


def _listed(matrices: Sequence[Matrix]) -> str:
    return ", ".join(dict.fromkeys(any_index(matrix.name).rpartition(".")[2] for matrix in matrices))


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "under 1%"


def summary_of(types: Mapping[str, str], targets: QuantTargets, schemes: Mapping[str, QuantScheme]) -> str:
    weights = Counter[str]()
    for matrix in (*targets.all, *targets.skipped):
        weights[types[matrix.tensor_name]] += matrix.weight.numel()
    *shares, last = [f"{name} ({_share(count / weights.total())})" for name, count in weights.most_common()]
    listed = f"{', '.join(shares)} and {last}" if shares else next(iter(weights))
    groups = {f", in groups of {scheme.group}" for scheme in schemes.values() if scheme.smaller_groups}
    return f"The weights are rounded to {listed}{''.join(groups)}."
