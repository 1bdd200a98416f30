"""The tensors of the families that prunelab writes by itself, under GGUF's names and in its layout."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.exports.gguf.architecture import ROTATES_NEIGHBOURS, STAND_IN_WIDTH, Architecture
from prunelab.exports.gguf.tensors import USUAL_FLOAT, ModelTensor

# The gguf package knows the experts only by the names that older releases of transformers gave them.
EXPERT_ROLES = {
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}
TAKES_ANY_BIAS = ("llama", "granite")  # The others take only those of queries, keys and values.


def _entry(name: str, source: str, tensor: Tensor) -> ModelTensor:
    return ModelTensor(name, tuple(tensor.shape), {source: tensor})


def own_tensors(architecture: Architecture) -> list[ModelTensor]:
    module, blocks = architecture.model.module, architecture.model.blocks
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    decoder = module.get_submodule(next(iter(blocks)).rsplit(".", 2)[0])
    outside = {module.get_input_embeddings().weight: "token_embd.weight", decoder.norm.weight: "output_norm.weight"}
    outside.setdefault(module.get_output_embeddings().weight, "output.weight")  # llama.cpp ties a missing head.
    tensors = [_entry(name, names[id(weight)], weight.detach()) for weight, name in outside.items()]
    tensors += [_entry(name, name, factors.float()) for name, factors in architecture.rope_tensors().items()]
    for index, prefix in enumerate(blocks):
        tensors += _block_tensors(architecture, index, prefix)
    float_type = architecture.model.float_type or USUAL_FLOAT
    tensors = [
        each if len(each.shape) == 1 or "ffn_gate_inp" in each.name else replace(each, float_type=float_type)
        for each in tensors
    ]
    return [_as_gemma(tensor, architecture) for tensor in tensors] if architecture.family == "gemma3" else tensors


def _block_tensors(architecture: Architecture, index: int, prefix: str) -> Iterator[ModelTensor]:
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
            raise InputError(f"prunelab's own GGUF writer has no place for {path} in a {architecture.family} model.")
        if role.startswith("attn") and not architecture.heads[index][0]:
            continue
        tensor = parameter.detach()
        if not tensor.numel():
            stand_in = architecture.head_size if role.startswith("attn") else STAND_IN_WIDTH
            tensor = tensor.new_zeros([size or stand_in for size in tensor.shape])
        entry = _entry(f"blk.{index}.{role}.{kind}", f"{prefix}.{path}", tensor)
        if role in ("attn_q", "attn_k") and architecture.name in ROTATES_NEIGHBOURS:
            yield replace(entry, rows=torch.arange(len(tensor)).view(-1, 2, architecture.head_size // 2).mT.flatten())
        elif role == "ffn_up_exps":
            gate, up = torch.arange(tensor.shape[:2].numel()).view(len(tensor), 2, -1).unbind(1)
            entry = replace(entry, shape=(*gate.shape, tensor.shape[2]))
            yield replace(entry, name=entry.name.replace("_up_", "_gate_"), rows=gate.flatten())
            yield replace(entry, rows=up.flatten())
        else:
            yield entry


def _as_gemma(entry: ModelTensor, architecture: Architecture) -> ModelTensor:
    """Convert a norm's weight: Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight."""
    if not entry.name.endswith("norm.weight"):
        return entry
    gain = architecture.query_gain if "attn_q_norm" in entry.name else 1
    return replace(entry, sources={name: (1 + weight.float()) * gain for name, weight in entry.sources.items()})
