"""Opening a compressed-tensors folder as a plain model that computes what vLLM would.

transformers opens most such folders. But it drops the global scale of NVFP4's experts, rounds no expert's inputs, and
cannot load the experts of a family whose original checkpoints hold them in one tensor.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from prunelab.hardware.disk_tensors import loaded
from prunelab.models.base import Model
from prunelab.models.rounded_inputs import round_inputs
from prunelab.models.source import Source
from prunelab.models.stored import stored_tensors
from prunelab.models.stored_names import NotStored, stored_names
from prunelab.structure.matrices import find_matrices

EXPERT = re.compile(r"(?P<layer>.*\.experts)\.(?P<index>\d+)\.(?P<name>\w+)\.weight")
PROJECTIONS = {"gate_proj": "gate_proj", "up_proj": "up_proj", "down_proj": "down_proj"}
PROJECTIONS |= {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
PARTS = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_global_scale", "input_global_scale")
# By their type, bits, strategy, and whether their steps are found as the model runs.
INPUT_TYPES: dict[tuple[Any, ...], str] = {
    ("float", 8, "token", True): "fp8",
    ("float", 4, "tensor_group", "local"): "fp4",
}
OTHER_FEATURES = ("kv_cache_scheme", "sparsity_config", "transform_config")


class PackedCheckpoint:
    """A folder in which all the quantised layers have one scheme."""

    def __init__(self, source: Source) -> None:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        settings = source.config["quantization_config"]
        (group,) = settings["config_groups"].values()
        self.scheme, self.input_type = QuantizationScheme.model_validate(group), _input_type(group)
        self.compressor = BaseCompressor.get_value_from_registry(group.get("format") or settings["format"])
        self.stored = stored_tensors(source)
        self.quantised = [name.removesuffix("_scale") for name in self.stored if name.endswith(".weight_scale")]

    def _parts(self, name: str) -> dict[str, Tensor]:
        keys = {part: name.removesuffix("weight") + part for part in PARTS}
        return {part: self.stored[key] for part, key in keys.items() if key in self.stored}

    def weight(self, name: str) -> Tensor:
        """Unpack one weight with the format's own library."""
        parts = {part: loaded(tensor) for part, tensor in self._parts(name).items()}
        parts["weight_scale"] = parts["weight_scale"].float()  # The product is formed in the scale's dtype.
        return self.compressor.decompress(parts, self.scheme)["weight"].float()

    def input_scale(self, name: str) -> float | None:
        scale = self._parts(name).get("input_global_scale")
        return None if scale is None else float(loaded(scale))

    def plain_tensors(self) -> dict[str, Tensor]:
        packed = {name.removesuffix("weight") + part for name in self.quantised for part in PARTS}
        return {name: tensor for name, tensor in self.stored.items() if name not in packed}

    def sources(self) -> dict[str, list[list[str]]]:
        """Return the stored weights of each of transformers' tensors: for each expert, those that it stacks."""
        layers: dict[str, dict[str, dict[int, str]]] = {}
        sources = {}
        for name in self.quantised:
            if (match := EXPERT.fullmatch(name)) and match["name"] in PROJECTIONS:
                by_index = layers.setdefault(match["layer"], {}).setdefault(PROJECTIONS[match["name"]], {})
                by_index[int(match["index"])] = name
            else:
                sources[name] = [[name]]
        for layer, parts in layers.items():
            if "gate_proj" in parts:
                gates, ups = parts.pop("gate_proj"), parts.pop("up_proj")
                sources[f"{layer}.gate_up_proj"] = [[gates[index], ups[index]] for index in sorted(gates)]
            sources |= {f"{layer}.{role}": [[names[index]] for index in sorted(names)] for role, names in parts.items()}
        return sources

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        state = {name: loaded(tensor) for name, tensor in self.plain_tensors().items()}
        for name, experts in self.sources().items():
            matrices = [torch.cat([self.weight(part) for part in parts]).to(dtype) for parts in experts]
            state[name] = matrices[0] if name.endswith(".weight") else torch.stack(matrices)
        return state

    def round_inputs_of(self, model: Model) -> None:
        """Make the model that was loaded from `state_dict` round its quantised layers' inputs."""
        sources = self.sources()
        matrices, quantised = find_matrices(model.module).matrices, set()
        for name in dict.fromkeys(matrix.tensor_name for matrix in matrices):
            with suppress(NotStored):
                experts = sources[stored_names(model, name, sources)[0]]
                quantised.add(name)
                # vLLM gives all of a layer's experts the scale of the one with the largest inputs.
                if scales := [scale for parts in experts if (scale := self.input_scale(parts[0]))]:
                    model.input_scales[name] = min(scales)
        round_inputs(model, {matrix: self.input_type for matrix in matrices if matrix.tensor_name in quantised})


def _input_type(group: Mapping[str, Any]) -> str | None:
    inputs = group.get("input_activations") or {}
    return INPUT_TYPES.get((inputs.get("type"), inputs.get("num_bits"), inputs.get("strategy"), inputs.get("dynamic")))


def needs_unpacking(source: Source) -> bool:
    """Return whether this is a folder of small floats or of quantised experts that `PackedCheckpoint` can read."""
    settings = source.config.get("quantization_config") or {}
    if settings.get("quant_method") != "compressed-tensors" or any(map(settings.get, OTHER_FEATURES)):
        return False
    groups = list((settings.get("config_groups") or {}).values())
    if len(groups) != 1 or settings.get("quantization_status") != "compressed":
        return False
    weights = groups[0].get("weights") or {}
    if not weights.get("symmetric") or (groups[0].get("input_activations") and not _input_type(groups[0])):
        return False
    names = [name.removesuffix("_scale") for name in stored_tensors(source)]
    has_column_order = any(name.endswith("_g_idx") for name in names)
    return not has_column_order and (weights.get("type") == "float" or any(map(EXPERT.fullmatch, names)))
