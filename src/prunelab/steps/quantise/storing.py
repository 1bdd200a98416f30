"""Putting quantised matrices into a model: as values in memory, or if it is streamed, packed on disk."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from prunelab.hardware.devices import HOST
from prunelab.hardware.disk_tensors import DiskTensor, joined, row_by_row
from prunelab.models.base import Model
from prunelab.models.streaming import put_matrices_on_disk
from prunelab.quantisation.weights import QuantisedWeight, stacked_rows
from prunelab.structure.matrices import Matrix


def keep_quantised(model: Model, weights: Mapping[Matrix, QuantisedWeight], saved: Mapping[Matrix, Tensor]) -> None:
    """Add the weights to `model.quantised`, where an MoE layer's experts lie one under the other.

    A streamed model then reads its matrices from them. `saved` has the levels that lie in a checkpoint already.
    """
    by_tensor: dict[str, list[QuantisedWeight]] = {}
    values = {}
    for matrix, weight in weights.items():
        if scratch := model.scratch:
            tensors = (replace(weight, levels=saved[matrix]) if matrix in saved else weight).tensors
            parts = {
                name: part if isinstance(part, DiskTensor) else scratch.keep(part) for name, part in tensors.items()
            }
            weight = QuantisedWeight(weight.scheme, **parts)
            values[matrix] = _values_of(weight, list(parts.values()))
        by_tensor.setdefault(matrix.tensor_name, []).append(weight.to(HOST))
    put_matrices_on_disk(values)
    for name, experts in by_tensor.items():
        model.quantised[name] = stacked_rows(experts, joined) if model.is_streamed else stacked_rows(experts)


def _values_of(weight: QuantisedWeight, parts: list[DiskTensor]) -> DiskTensor:
    scheme = weight.scheme
    return row_by_row(lambda *rows: QuantisedWeight(scheme, *rows).values(), parts)
