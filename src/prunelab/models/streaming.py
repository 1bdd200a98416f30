"""Whether a language model's weights stay on disk, and loading it so."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.hardware.disk_tensors import DiskTensor, Overflow, cast, joined, loaded
from prunelab.hardware.host_memory import available_host_bytes, total_host_bytes
from prunelab.hardware.tensor_files import ScratchFile
from prunelab.models.loading import module_from_tensors
from prunelab.models.source import Source
from prunelab.models.stored import stored_tensors
from prunelab.specs.inputs import TaskInputs
from prunelab.structure.matrices import Matrix

RESIDENT_SHARE = 0.25  # of the host's memory, which also holds activations, other ranks and the files' cache


def resident_bytes(parameters: int, dtype: torch.dtype) -> int:
    """Return what a model that is not streamed takes: itself, a byte for each rounded weight, and the original."""
    return parameters * (2 * dtype.itemsize + 1)


def should_stream(inputs: TaskInputs, parameters: int, dtype: torch.dtype) -> bool:
    """Decide for `--stream`. `dtype` is the one that the work is done in."""
    if inputs.stream != "auto":
        return inputs.stream == "always"
    share = 1 if inputs.needs_whole_model else RESIDENT_SHARE
    return resident_bytes(parameters, dtype) > min(share * total_host_bytes(), available_host_bytes())


def streamed_module(model_class: Any, stock: Source, dtype: torch.dtype, scratch: ScratchFile) -> tuple[Any, list[str]]:
    """Return a transformers module whose matrices are read from the checkpoint when used, and the tensors it lacks.

    transformers renames, casts and fuses the stored tensors as it always does. That is recorded, and done to the rows
    that are read.
    """
    stored = stored_tensors(stock, scratch)
    with scratch.deferring():
        module, missing = module_from_tensors(model_class, stock, dtype, stored)
    for part in module.modules():
        part._buffers.update({name: loaded(buffer) for name, buffer in part.named_buffers(recurse=False)})
    put_away(list(module.modules()), scratch)
    return module, missing


def put_away(modules: Sequence[nn.Module], scratch: Overflow) -> None:
    """Leave these modules' matrices on disk, and their vectors in memory. Tied weights stay tied."""
    replaced: dict[int, tuple[Tensor, nn.Parameter]] = {}  # The old one is held, so that its id is not used again.
    for module in modules:
        for name, weight in module.named_parameters(recurse=False):
            belongs_on_disk = weight.dim() > 1
            if belongs_on_disk != isinstance(weight, DiskTensor):
                if id(weight) not in replaced:
                    values = scratch.keep(weight.detach()) if belongs_on_disk else loaded(weight)
                    replaced[id(weight)] = weight, nn.Parameter(values, requires_grad=False)
                module._parameters[name] = replaced[id(weight)][1]


def put_matrices_on_disk(values: Mapping[Matrix, DiskTensor]) -> None:
    """Let the matrices read these values of (outputs, inputs) from now on. An MoE layer needs all of its experts."""
    by_tensor: dict[tuple[nn.Module, str], list[DiskTensor]] = {}
    for matrix, value in values.items():
        part: Any = value.T if matrix.is_transposed else value
        by_tensor.setdefault((matrix.owner, matrix.attribute), []).append(part if matrix.expert is None else part[None])
    for (owner, name), parts in by_tensor.items():
        current = owner.get_parameter(name)
        weight = cast(joined(parts) if current.dim() == 3 else parts[0], current.dtype)
        if isinstance(current, DiskTensor):  # It may be tied to another.
            current.refer_to(weight)
        else:
            owner._parameters[name] = nn.Parameter(weight, requires_grad=False)
