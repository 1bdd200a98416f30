"""A model's tensors under GGUF's names, and in its layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from prunelab.errors import InputError
from prunelab.exports.gguf.architecture import OTHER_FORMAT, ROTATES_NEIGHBOURS, STAND_IN_WIDTH, Architecture
from prunelab.quantisation.packing import packed
from prunelab.quantisation.weights import QuantisedWeight

IN_A_BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}
IN_GEMMA = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
TAKES_ANY_BIAS = ("llama", "granite")  # the others only those of queries, keys and values


@dataclass(frozen=True)
class Entry:
    name: str  # in the file
    source: str  # in the model
    tensor: Tensor
    rows: Tensor | None = None  # to take of it, with a mixture's experts one under the other

    @property
    def shape(self) -> tuple[int, ...]:
        if self.rows is None or self.tensor.dim() < 3:
            return tuple(self.tensor.shape)
        return len(self.tensor), len(self.rows) // len(self.tensor), self.tensor.shape[2]

    @property
    def float_type(self) -> str:
        """If it is not quantised. llama.cpp wants vectors and routers in float32."""
        return "F32" if self.tensor.dim() == 1 or "ffn_gate_inp" in self.name else "F16"

    def data(self, rounded: QuantisedWeight | None) -> np.ndarray:
        rows = slice(None) if self.rows is None else self.rows
        if rounded:
            return packed(rounded.rows(rows))
        values = self.tensor.flatten(0, -2) if self.tensor.dim() > 1 else self.tensor
        return values[rows].to("cpu", torch.float32 if self.float_type == "F32" else torch.float16).contiguous().numpy()


def entries(architecture: Architecture) -> list[Entry]:
    module, blocks = architecture.model.module, architecture.model.blocks
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    decoder = module.get_submodule(next(iter(blocks)).rsplit(".", 2)[0])
    outside = {module.get_input_embeddings().weight: "token_embd.weight", decoder.norm.weight: "output_norm.weight"}
    outside.setdefault(module.get_output_embeddings().weight, "output.weight")  # llama.cpp ties a missing head again
    found = [Entry(name, names[id(each)], each.detach()) for each, name in outside.items()]
    found += [Entry(name, name, each.float()) for name, each in architecture.rope_tensors().items()]
    for number, prefix in enumerate(blocks):
        found += _of_block(architecture, number, prefix)
    return [_as_gemma(each, architecture) for each in found] if architecture.family == "gemma3" else found


def _of_block(architecture: Architecture, number: int, prefix: str) -> Iterator[Entry]:
    known = IN_A_BLOCK | (IN_GEMMA if architecture.family == "gemma3" else {})
    for path, parameter in architecture.blocks[number].named_parameters():
        layer, kind = (
            (path.removesuffix(".bias"), "bias") if path.endswith(".bias") else (path.removesuffix(".weight"), "weight")
        )
        role = known.get(layer, "")
        if not role or (
            kind == "bias" and architecture.family not in TAKES_ANY_BIAS and role not in ("attn_q", "attn_k", "attn_v")
        ):
            raise InputError(f"GGUF has no place for {path} in a {architecture.family} model. {OTHER_FORMAT}")
        if role.startswith("attn") and not architecture.heads[number][0]:
            continue
        tensor = parameter.detach()
        if not tensor.numel():
            stand_in = architecture.head_size if role.startswith("attn") else STAND_IN_WIDTH
            tensor = tensor.new_zeros([size or stand_in for size in tensor.shape])
        entry = Entry(f"blk.{number}.{role}.{kind}", f"{prefix}.{path}", tensor)
        if role in ("attn_q", "attn_k") and architecture.name in ROTATES_NEIGHBOURS:
            yield replace(entry, rows=torch.arange(len(tensor)).view(-1, 2, architecture.head_size // 2).mT.flatten())
        elif role == "ffn_up_exps":
            gate, up = torch.arange(tensor.shape[:2].numel()).view(len(tensor), 2, -1).unbind(1)
            yield replace(entry, name=entry.name.replace("_up_", "_gate_"), rows=gate.flatten())
            yield replace(entry, rows=up.flatten())
        else:
            yield entry


def _as_gemma(entry: Entry, architecture: Architecture) -> Entry:
    """Its norms multiply by 1 + weight."""
    if not entry.name.endswith("norm.weight"):
        return entry
    return replace(
        entry, tensor=(1 + entry.tensor.float()) * (architecture.query_gain if "attn_q_norm" in entry.name else 1)
    )
