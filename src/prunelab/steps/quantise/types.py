"""Which grid each tensor gets under one named type."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from prunelab.models.base import Model
from prunelab.quantisation.weights import SCHEMES, QuantScheme
from prunelab.specs.steps import QuantiseSpec
from prunelab.steps.quantise.tensors import Tensors
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import Matrix

GROUPS = (128, 64, 32)  # of W4A16, that vLLM's kernels take
SHORT_ROWS = {"Q4_K": "IQ4_NL", "Q6_K": "Q8_0"}  # for rows that a K type cannot hold
HEAD_TYPES = ("Q6_K", "Q8_0")  # rounding costs more there, so llama-quantize does the same


def divides(multiple: int, matrix: Matrix) -> bool:
    return matrix.weight[0].numel() % multiple == 0


def fixed_rows(model: Model, tensors: Tensors) -> list[Matrix]:
    """Those whose rows no channels of zeros can lengthen."""
    resizable = {group.consumer for group in model.resizable}
    return [each for each in tensors.all if each.owner not in resizable]


def row_multiple(spec: QuantiseSpec, model: Model, tensors: Tensors) -> int:
    """The least that the rows must be a multiple of. For W4A16, the largest group that suits them."""
    if spec.type != "W4A16":
        return SCHEMES["Q4_0"].multiple if spec.format == "gguf" else 1
    for matrices in (tensors.all, fixed_rows(model, tensors)):
        if suited := [size for size in GROUPS if all(divides(size, each) for each in matrices)]:
            return suited[0]
    return GROUPS[-1]


def grids_of_type(spec: QuantiseSpec, model: Model, tensors: Tensors, precision: torch.dtype) -> dict[str, QuantScheme]:
    """By tensor. One whose rows no grid suits is left out."""
    name, grids = str(spec.type), {}
    if name == "F16":
        return {}
    grid = SCHEMES[name]
    if spec.format == "compressed-tensors":
        grid = replace(grid, group=grid.group and row_multiple(spec, model, tensors), scale_dtype=precision)
    for matrix in tensors.all:
        wanted = [grid, *([SCHEMES[SHORT_ROWS[name]]] if name in SHORT_ROWS else [])]
        if matrix is tensors.head and name != "Q8_0":
            wanted = [SCHEMES[each] for each in HEAD_TYPES]
        if suited := [each for each in wanted if divides(each.multiple, matrix)]:
            grids[matrix.tensor_name] = suited[0]
    return grids


def notes_on(wanted: str | None, tensors: Tensors, grids: Mapping[str, QuantScheme]) -> list[str]:
    """On the tensors that could not have the type that was asked for."""
    notes = []
    if wanted != "F16" and (left := [each for each in tensors.all if each.tensor_name not in grids]):
        notes.append(f"These were not quantised, since no type fits the length of their pruned rows: {_listed(left)}.")
    other = SHORT_ROWS.get(str(wanted))
    if other and (short := [each for each in tensors.all if grids.get(each.tensor_name) is SCHEMES[other]]):
        notes.append(f"{wanted} needs rows of a multiple of 256, so these are {other}: {_listed(short)}.")
    return notes


def _listed(matrices: Sequence[Matrix]) -> str:
    return ", ".join(dict.fromkeys(any_index(each.name).rpartition(".")[2] for each in matrices))


def summary_of(types: Mapping[str, str], tensors: Tensors, grids: Mapping[str, QuantScheme]) -> str:
    weights = Counter[str]()
    for matrix in tensors.all:
        weights[types[matrix.tensor_name]] += matrix.weight.numel()
    shares = [f"{name} ({count / weights.total():.0%})" for name, count in weights.most_common()]
    listed = next(iter(weights)) if len(weights) == 1 else f"{', '.join(shares[:-1])} and {shares[-1]}"
    groups = {f", in groups of {each.group}" for each in grids.values() if each.name == "W4A16"}
    return f"The weights are rounded to {listed}{''.join(groups)}."
