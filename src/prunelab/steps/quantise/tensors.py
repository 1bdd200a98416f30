"""Which tensors each format holds rounded."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn

from prunelab.errors import InputError
from prunelab.hardware.kernels import FastLinear
from prunelab.models.base import Model, ReadsText
from prunelab.structure.layers import any_index
from prunelab.structure.matrices import ROUTER, Matrix, find_matrices

CONVOLUTIONS = "Convolutions are stored in 8 bits but computed in float: they become smaller, and no faster."


@dataclass(frozen=True)
class Tensors:
    blocks: list[list[Matrix]]  # calibrated, block by block
    plain: list[Matrix] = field(default_factory=list)  # rounded each by itself
    head: Matrix | None = None  # of a language model; among the plain ones, and the embedding too if they are tied
    notes: list[str] = field(default_factory=list)

    @property
    def all(self) -> list[Matrix]:
        return [*self.plain, *(matrix for block in self.blocks for matrix in block)]


def tensors_to_round(model: Model, format_name: str) -> Tensors:
    names = {module: name for name, module in model.module.named_modules()}
    if format_name == "onnx":
        return _for_onnx(model, names)
    coverage = find_matrices(model.module)
    blocks = [[each for each in block if each.weight.numel()] for block in coverage.blocks]
    notes = [f"Not quantised: {line}." for line in coverage.left_dense() if not line.endswith(ROUTER)]
    if format_name != "gguf":
        return Tensors(blocks, notes=notes)
    model.require_token_head("GGUF")
    embedding, head = model.module.get_input_embeddings(), model.module.get_output_embeddings()
    plain = [Matrix(names[each], each) for each in (embedding, head)][: 1 if head.weight is embedding.weight else 2]
    return Tensors(blocks, plain, plain[-1], notes)


@torch.no_grad()
def _for_onnx(model: Model, names: dict[nn.Module, str]) -> Tensors:
    """The layers that are called as such. A classifier's head is small, and stays as it is."""
    embeddings = [model.module.get_input_embeddings()] if isinstance(model, ReadsText) else []
    layers = [each for each in names if isinstance(each, nn.Linear | nn.Conv2d) and each.weight.numel()]
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in (*embeddings, *layers):
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: called.append(module)))
        model.traced_pass()
    chosen = [each for each in dict.fromkeys(called[:-1] if model.output == "classes" else called) if _is_plain(each)]
    blocks = [
        [Matrix(names[each], each) for each in block.modules() if each in chosen and isinstance(each, nn.Linear)]
        for block in model.blocks.values()
    ]
    inside = {matrix.owner for block in blocks for matrix in block}
    plain = [Matrix(names[each], each) for each in chosen if each not in inside]
    if not inside and not plain:
        raise InputError(
            f"{type(model.module).__name__} has no plain layer to hold in int8. Export it without --quantise."
        )
    in_blocks = {module for block in model.blocks.values() for module in block.modules()}
    left = dict.fromkeys(any_index(names[each]) for each in layers if each in in_blocks and each not in chosen)
    notes = [f"These were not quantised, since the model does not run them as plain layers: {', '.join(left)}."] * bool(
        left
    )
    notes += [CONVOLUTIONS] * any(each.owner in in_blocks for each in plain)
    return Tensors(blocks, plain, notes=notes)


def _is_plain(layer: nn.Module) -> bool:
    """A subclass may do more than multiply by its weight."""
    return type(layer) in (nn.Linear, FastLinear, nn.Conv2d, nn.Embedding)
