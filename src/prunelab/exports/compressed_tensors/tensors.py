"""The quantised tensors of a compressed-tensors folder: their names, their packing, and checking them."""

import re
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.errors import RunError
from prunelab.exports.base import mismatch
from prunelab.exports.safetensors.patching import loads_as, write_index
from prunelab.hardware.disk_tensors import loaded
from prunelab.hardware.tensor_files import ScratchFile, write_safetensors
from prunelab.models.base import Model
from prunelab.models.packed import EXPERT, PROJECTIONS, PackedCheckpoint
from prunelab.models.source import Source
from prunelab.models.stored import INDEXES, file_metadata, read_tensors, stored_tensors, weight_files
from prunelab.models.stored_names import NotStored, stored_form, stored_names
from prunelab.quantisation.weights import QuantisedWeight

FUSED_OR_SPLIT = "This checkpoint stores {} fused with another layer or split, so it cannot be packed for vLLM."
LAST_OF_STACKED_NAME = re.compile(r"(\.experts)?\.\w+(\.weight)?$")


@dataclass(frozen=True)
class PackedMatrix:
    """A linear layer of the folder. vLLM reads each projection of each expert as a layer of its own."""

    name: str  # of its weight in the folder
    replaces: str  # the tensor of the unquantised checkpoint that holds it
    tensor_name: str  # in the model
    rows: slice  # of that tensor, with the experts one under the other


def packed_matrices(model: Model, stored: Container[str]) -> list[PackedMatrix]:
    """Return the layers of the folder. `stored` has the names of the unquantised checkpoint."""
    matrices = []
    for name in model.quantised:
        try:
            keys = stored_names(model, name, stored)
        except NotStored:
            raise RunError(FUSED_OR_SPLIT.format(name)) from None
        shape = model.module.get_parameter(name).shape
        matrices += (
            _experts(name, shape, keys) if len(shape) == 3 else [PackedMatrix(keys[0], keys[0], name, slice(None))]
        )
    return matrices


def _experts(name: str, shape: torch.Size, keys: list[str]) -> list[PackedMatrix]:
    attribute = name.rpartition(".")[2]
    roles = ["gate_proj", "up_proj"] if attribute == "gate_up_proj" else [attribute]
    places = [(index, role) for index in range(shape[0]) for role in roles]
    if not EXPERT.fullmatch(keys[0]):  # The checkpoint stacks them, as transformers does.
        layer = LAST_OF_STACKED_NAME.sub(".experts", keys[0])
        names = {(index, role): (f"{layer}.{index}.{role}.weight", keys[0]) for index, role in places}
    else:
        matches = filter(None, map(EXPERT.fullmatch, keys))
        names = {(int(match["index"]), PROJECTIONS.get(match["name"], "")): (match[0], match[0]) for match in matches}
    if names.keys() != set(places):
        raise RunError(FUSED_OR_SPLIT.format(name))
    height = shape[1] // len(roles)
    return [
        PackedMatrix(*names[place], name, slice(number * height, (number + 1) * height))
        for number, place in enumerate(places)
    ]


def pack_shards(model: Model, written: Source) -> None:
    """Put the packed tensors in place of the quantised ones."""
    by_stored_name: dict[str, list[PackedMatrix]] = {}
    for matrix in packed_matrices(model, stored_tensors(written)):
        by_stored_name.setdefault(matrix.replaces, []).append(matrix)
    scratch = ScratchFile()
    for shard in (shards := weight_files(written)):
        tensors, metadata = dict[str, Tensor](), file_metadata(shard)
        for name, tensor in read_tensors(shard).items():
            if name not in by_stored_name:
                tensors[name] = tensor
            for matrix in by_stored_name.get(name, []):
                weight = model.quantised[matrix.tensor_name].rows(matrix.rows)
                parts = _packed(weight, model.input_scales.get(matrix.tensor_name))
                prefix = matrix.name.removesuffix("weight")
                tensors |= {prefix + part: scratch.keep(value.contiguous()) for part, value in parts.items()}
        shard.unlink()
        write_safetensors(tensors, shard, metadata)
    if (index := written.path / INDEXES[0]).exists():
        write_index(index, shards)


def _packed(weight: QuantisedWeight, input_scale: float | None) -> dict[str, Tensor]:
    from compressed_tensors.compressors import pack_to_int32
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8

    levels, scales = loaded(weight.levels), loaded(weight.scales)[..., 0]
    if weight.scheme.has_fp8_levels:
        return {"weight": levels.view(torch.float8_e4m3fn), "weight_scale": scales}
    if weight.factors is None:
        packed = pack_to_int32(levels, int(weight.scheme.bits))
        return {"weight_packed": packed, "weight_scale": scales, "weight_shape": torch.tensor(levels.shape)}
    # Our levels are twice FP4's values, and the format stores its global scales as divisors.
    return {
        "weight_packed": pack_fp4_to_uint8(levels / 2),
        "weight_scale": loaded(weight.factors)[..., 0].view(torch.float8_e4m3fn),
        "weight_global_scale": 1 / (2 * scales[0]),
    } | ({"input_global_scale": torch.tensor([input_scale])} if input_scale else {})


def require_same_tensors(model: Model, draft: Source) -> None:
    """Unpack each tensor with the format's own library, and require the model's values."""
    packed = PackedCheckpoint(draft)
    plain = packed.plain_tensors()
    # The stacked tensors of experts are the only ones whose names the folder no longer has.
    names = {*plain, *packed.quantised}
    if model.source:
        names |= {name for name, tensor in stored_tensors(model.source).items() if tensor.dim() == 3}
    names |= {name for name in model.quantised if not name.endswith(".weight")}
    for matrix in packed_matrices(model, names):
        ours = model.module.get_parameter(matrix.tensor_name).detach().flatten(0, -2)[matrix.rows]
        has_scale = packed.input_scale(matrix.name) == model.input_scales.get(matrix.tensor_name)
        if not has_scale or not loads_as(ours, packed.weight(matrix.name)):
            raise mismatch("compressed-tensors")
    for name, ours in stored_form(model, set(model.module.state_dict()) - model.quantised.keys(), names):
        if name in plain and not loads_as(ours, plain[name]):
            raise mismatch("compressed-tensors")
