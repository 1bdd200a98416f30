"""A model's tensors under GGUF's names, and in its layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.exports.gguf.architecture import OTHER_FORMAT, ROTATES_NEIGHBOURS, STAND_IN_WIDTH, Architecture
from prunelab.exports.gguf.packing import packed
from prunelab.quantisation.weights import QuantisedWeight

# The gguf package knows the experts only by the names that older releases of transformers gave them.
EXPERT_ROLES = {
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}
PART_WEIGHTS = 1 << 22
TAKES_ANY_BIAS = ("llama", "granite")  # The others take only those of queries, keys and values.


@dataclass(frozen=True, eq=False)
class GGUFTensor:
    name: str  # in the file
    source: str  # in the model
    tensor: Tensor
    rows: Tensor | None = None  # The file takes these rows. An MoE layer's are numbered across all its experts.

    @property
    def shape(self) -> tuple[int, ...]:
        if self.rows is None or self.tensor.dim() < 3:
            return tuple(self.tensor.shape)
        return len(self.tensor), len(self.rows) // len(self.tensor), self.tensor.shape[2]

    @property
    def float_type(self) -> str:
        """The tensor's type if it is not quantised. llama.cpp wants vectors and routers in float32."""
        return "F32" if self.tensor.dim() == 1 or "ffn_gate_inp" in self.name else "F16"

    def data(self, quantised: QuantisedWeight | None) -> np.ndarray:
        """Return the tensor as the file holds it. It is converted in parts, so that only the result is ever whole."""
        values = self.tensor.flatten(0, -2) if self.tensor.dim() > 1 else self.tensor[None]
        if self.rows is not None:
            values = values if quantised else values[self.rows] if self.tensor.dim() > 1 else values[:, self.rows]
            quantised = quantised and quantised.rows(self.rows)
        count, size = len(quantised.levels if quantised else values), max(1, PART_WEIGHTS // values.shape[1])
        parts = [slice(start, start + size) for start in range(0, count, size)]
        if quantised:
            return np.concatenate([packed(quantised.rows(part)) for part in parts])
        dtype = torch.float32 if self.float_type == "F32" else torch.float16
        return np.concatenate([values[part].to("cpu", dtype).numpy() for part in parts])


def file_tensors(architecture: Architecture) -> list[GGUFTensor]:
    module, blocks = architecture.model.module, architecture.model.blocks
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    decoder = module.get_submodule(next(iter(blocks)).rsplit(".", 2)[0])
    outside = {module.get_input_embeddings().weight: "token_embd.weight", decoder.norm.weight: "output_norm.weight"}
    outside.setdefault(module.get_output_embeddings().weight, "output.weight")  # llama.cpp ties a missing head.
    tensors = [GGUFTensor(name, names[id(weight)], weight.detach()) for weight, name in outside.items()]
    tensors += [GGUFTensor(name, name, factors.float()) for name, factors in architecture.rope_tensors().items()]
    for index, prefix in enumerate(blocks):
        tensors += _block_tensors(architecture, index, prefix)
    return [_as_gemma(tensor, architecture) for tensor in tensors] if architecture.family == "gemma3" else tensors


def _block_tensors(architecture: Architecture, index: int, prefix: str) -> Iterator[GGUFTensor]:
    import gguf

    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(by_name[architecture.family], n_blocks=1)
    for path, parameter in architecture.blocks[index].named_parameters():
        kind = "bias" if path.endswith(".bias") else "weight"
        layer = path.removesuffix(f".{kind}")
        role = names.get_name(f"model.layers.0.{layer}") or EXPERT_ROLES.get(layer, "")
        role = role.removeprefix("blk.0.")
        takes_bias = architecture.family in TAKES_ANY_BIAS or role in ("attn_q", "attn_k", "attn_v")
        if not role or (kind == "bias" and not takes_bias):
            raise InputError(f"GGUF has no place for {path} in a {architecture.family} model. {OTHER_FORMAT}")
        if role.startswith("attn") and not architecture.heads[index][0]:
            continue
        tensor = parameter.detach()
        if not tensor.numel():
            stand_in = architecture.head_size if role.startswith("attn") else STAND_IN_WIDTH
            tensor = tensor.new_zeros([size or stand_in for size in tensor.shape])
        entry = GGUFTensor(f"blk.{index}.{role}.{kind}", f"{prefix}.{path}", tensor)
        if role in ("attn_q", "attn_k") and architecture.name in ROTATES_NEIGHBOURS:
            yield replace(entry, rows=torch.arange(len(tensor)).view(-1, 2, architecture.head_size // 2).mT.flatten())
        elif role == "ffn_up_exps":
            gate, up = torch.arange(tensor.shape[:2].numel()).view(len(tensor), 2, -1).unbind(1)
            yield replace(entry, name=entry.name.replace("_up_", "_gate_"), rows=gate.flatten())
            yield replace(entry, rows=up.flatten())
        else:
            yield entry


def _as_gemma(entry: GGUFTensor, architecture: Architecture) -> GGUFTensor:
    """Convert a norm's weight: Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight."""
    if not entry.name.endswith("norm.weight"):
        return entry
    gain = architecture.query_gain if "attn_q_norm" in entry.name else 1
    return replace(entry, tensor=(1 + entry.tensor.float()) * gain)
