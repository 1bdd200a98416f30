"""Following the data through a model, from layer to layer, on the autograd graph of one small forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.structure.layers import forward_hooks, is_layer


@dataclass(frozen=True)
class Trace:
    inputs: dict[nn.Module, Tensor]  # of each module that has parameters
    outputs: dict[nn.Module, Tensor]  # of each layer, in the order of their calls, as leaves of the graph
    sources: dict[nn.Module, set[nn.Module]]  # the layers whose outputs each input was computed from


def trace(model: nn.Module, run: Callable[[], object], *, noise: bool = False) -> Trace:
    """Trace `run`, with gradients enabled. With `noise` in place of each output, no zero weight can hide a path."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    generator = torch.Generator().manual_seed(0)

    def record(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not args or not isinstance(args[0], Tensor):
            return None
        inputs[module] = args[0]
        if not is_layer(module) or not isinstance(output, Tensor):  # Some routers are linear layers that do more.
            return None
        leaf = torch.randn(output.shape, generator=generator).div(2).to(output) if noise else output.detach()
        outputs[module] = leaf.requires_grad_()
        return leaf.clone()  # An in-place activation may follow.

    with forward_hooks([module for module in model.modules() if list(module.parameters(recurse=False))], record):
        run()
    made_by = {id(output): module for module, output in outputs.items()}
    return Trace(inputs, outputs, {module: _layers_behind(tensor, made_by) for module, tensor in inputs.items()})


def graph_behind(tensor: Tensor) -> set[Any]:
    """Return the autograd nodes between this tensor and the outputs of the layers before it."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _layers_behind(tensor: Tensor, made_by: dict[int, nn.Module]) -> set[nn.Module]:
    leaves = (id(getattr(node, "variable", None)) for node in graph_behind(tensor))
    return {made_by[leaf] for leaf in leaves if leaf in made_by}


def numbered_ancestors(model: nn.Module, name: str) -> list[nn.Module]:
    """Return the members of a list that hold this layer and another, innermost first."""
    parts = name.split(".")
    ends = [end for end in range(len(parts) - 1, 0, -1) if parts[end - 1].isdigit()]
    ancestors = (model.get_submodule(".".join(parts[:end])) for end in ends)
    return [ancestor for ancestor in ancestors if sum(map(is_layer, ancestor.modules())) > 1]
