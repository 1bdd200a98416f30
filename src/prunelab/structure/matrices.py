"""Which of a language model's weights are pruned, and why each other one is not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.structure.layers import any_index, find_blocks, is_layer, is_norm, is_transposed

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
INPUT_ORDER = "input_order"
ROUTER = "an expert router"


@dataclass(frozen=True)
class Matrix:
    name: str
    owner: nn.Module
    attribute: str = "weight"
    expert: int | None = None  # its index in a 3-D tensor

    @property
    def tensor_name(self) -> str:
        return f"{self.name}.weight" if self.expert is None else self.name.rpartition("[")[0]

    @property
    def is_routed(self) -> bool:
        """Whether a router decides which tokens reach it."""
        return self.expert is not None or "expert" in self.name

    @property
    def weight(self) -> Tensor:
        """A writable view as (outputs, inputs)."""
        stored = self.owner.get_parameter(self.attribute).detach()
        stored = stored if self.expert is None else stored[self.expert]
        return stored.T if self.is_transposed else stored

    @property
    def is_transposed(self) -> bool:
        """Whether the model holds it as (inputs, outputs)."""
        return is_transposed(self.owner) or getattr(self.owner, "is_transposed", False)


@dataclass(frozen=True)
class Coverage:
    blocks: list[list[Matrix]]
    left: dict[str, tuple[Tensor, str]]  # weights of the blocks that stay dense, each with the reason

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for block in self.blocks for matrix in block]

    def left_dense(self) -> list[str]:
        """Return a line for each kind of weight that is left, with * for the block's number."""
        return list(dict.fromkeys(f"{any_index(name)}: {reason}" for name, (_, reason) in self.left.items()))

    def zero_counts(self) -> tuple[int, int]:
        """Return the zeros and the size of the blocks' linear weights, those left dense included."""
        weights = [matrix.weight for matrix in self.matrices]
        weights += [weight for weight, reason in self.left.values() if reason != ROUTER]
        size = sum(weight.numel() for weight in weights)
        return size - sum(int(weight.count_nonzero()) for weight in weights), size


def reorder_inputs(matrix: Matrix, order: Sequence[int]) -> None:
    """Put a layer's columns in this order, and its inputs likewise, so that its function stays."""
    places = torch.tensor(order)
    matrix.weight.copy_(matrix.weight[:, places])
    matrix.owner.register_buffer(INPUT_ORDER, places.to(matrix.weight.device), persistent=False)
    matrix.owner.register_forward_pre_hook(lambda layer, args: args[0][..., layer.get_buffer(INPUT_ORDER)])


def has_reordered_inputs(layer: nn.Module) -> bool:
    return hasattr(layer, INPUT_ORDER)


def name_matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def require_matches(patterns: Sequence[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(name_matches(name, [pattern]) for name in names):
            known = ", ".join(dict.fromkeys(map(any_index, names)))
            raise InputError(f"The pattern {pattern!r} matches no layer. The layers are {known}.")


def find_matrices(
    model: nn.Module, include: Sequence[str] = (), skip: Sequence[str] = (), group: int | None = None
) -> Coverage:
    """Return the matrices of the blocks that can be made sparse. `group` is the M of an N:M pattern."""
    config = model.config.get_text_config()  # type: ignore[union-attr, operator]
    experts = next((count for key in EXPERT_COUNTS if (count := getattr(config, key, None))), None)
    coverage, names = Coverage([], {}), []
    for prefix, block in find_blocks(model).items():
        coverage.blocks.append([])
        for full_name, parameter in block.named_parameters(prefix):
            path, _, attribute = full_name.rpartition(".")
            owner, name = model.get_submodule(path), full_name.removesuffix(".weight")
            if sum(size > 1 for size in parameter.shape) < 2 or "bias" in attribute or is_norm(owner):
                continue
            names.append(name)
            matrices = []
            if parameter.dim() == 3 and hasattr(owner, "is_transposed"):
                matrices = [Matrix(f"{name}[{index}]", owner, attribute, index) for index in range(len(parameter))]
            elif is_layer(owner) and attribute == "weight" and parameter.dim() == 2:
                matrices = [Matrix(name, owner)]
            if len(parameter) == experts and parameter.dim() == 2 and re.search(r"\.(gate|router)(\.|$)", name):
                reason = ROUTER
            elif not matrices or not parameter.is_floating_point():
                reason = f"a {parameter.dim()}-D tensor of {type(owner).__name__}, which is no plain linear layer"
            elif name_matches(name, skip) or (include and not name_matches(name, include)):
                reason = "left out by --include or --skip"
            elif group and matrices[0].weight.shape[1] % group:
                reason = f"its {matrices[0].weight.shape[1]} inputs do not divide into groups of {group}"
            else:
                coverage.blocks[-1] += matrices
                continue
            coverage.left[name] = (parameter, reason)
    require_matches([*include, *skip], names)
    if not coverage.matrices:
        raise InputError(f"No layer would be pruned. {'; '.join(coverage.left_dense()[:3])}.")
    return coverage
