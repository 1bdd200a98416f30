"""The tensors of a GGUF file: which rows of the model each holds, and its bytes."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.exports.gguf.packing import packed
from prunelab.quantisation.weights import QuantisedWeight, stacked_rows

PART_WEIGHTS = 1 << 22
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
USUAL_FLOAT = "F16"
SHORTEST_GROUP = 32  # of any quantised type
# llama.cpp wants these in floats: they are no operand of a matrix product, or too small to be worth the risk.
ALWAYS_FLOAT = re.compile(
    r"_norm\.|ffn_gate_inp\.|ffn_gate_tid2eid|altup|laurel|per_layer_model_proj|position_embd|token_types|ssm_conv1d"
    r"|shortconv\.conv|attn_rel_b\.|time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)\."
)


def may_be_quantised(name: str, shape: Sequence[int]) -> bool:
    is_matrix = math.prod(shape[:-1]) > 1 and shape[-1] % SHORTEST_GROUP == 0
    return is_matrix and name.endswith("weight") and not ALWAYS_FLOAT.search(name)


def bytes_of(shape: Sequence[int], type_name: str) -> int:
    import gguf

    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return math.prod(shape) // weights * size


def row_parts(shape: Sequence[int], weights: int = PART_WEIGHTS) -> list[slice]:
    """Divide a tensor's rows. It is converted in such parts, so that only the result is ever whole."""
    size = max(1, weights // shape[-1])
    return [slice(start, start + size) for start in range(0, math.prod(shape[:-1]), size)]


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def block_of(name: str) -> int | None:
    return int(match[1]) if (match := re.match(r"blk\.(\d+)\.", name)) else None


@dataclass(frozen=True, eq=False)
class FileTensor(ABC):
    name: str  # in the file
    shape: tuple[int, ...]

    @property
    def block(self) -> int | None:
        return block_of(self.name)

    @abstractmethod
    def type_name(self, types: Mapping[str, str]) -> str:
        """Return its type, if the model's quantised tensors have these, by their names."""

    @abstractmethod
    def data(self, type_name: str, quantised: Mapping[str, QuantisedWeight]) -> np.ndarray:
        """Return the tensor as the file holds it."""


@dataclass(frozen=True, eq=False)
class ModelTensor(FileTensor):
    sources: Mapping[str, Tensor]  # by their names in the model. Several lie one under the other, and have one type.
    rows: Tensor | None = None  # The file takes these rows. An MoE layer's are numbered across all its experts.
    float_type: str = "F32"  # llama.cpp wants vectors and routers so.

    def type_name(self, types: Mapping[str, str]) -> str:
        return types.get(next(iter(self.sources)), self.float_type)

    def data(self, type_name: str, quantised: Mapping[str, QuantisedWeight]) -> np.ndarray:
        parts = row_parts(self.shape)
        if weights := [quantised[name] for name in self.sources if name in quantised]:
            weight = stacked_rows(weights) if self.rows is None else stacked_rows(weights).rows(self.rows)
            return np.concatenate([packed(weight.rows(part)) for part in parts])
        first, *others = map(as_rows, self.sources.values())
        values = torch.cat([first, *others]) if others else first
        if self.rows is not None:
            values = values[self.rows] if len(self.shape) > 1 else values[:, self.rows]
        converted = (values[part].to("cpu", FLOAT_TYPES[type_name]).contiguous() for part in parts)
        return np.concatenate([part.view(torch.uint8).numpy() for part in converted])
