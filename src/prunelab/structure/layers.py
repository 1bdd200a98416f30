"""Finding a model's blocks and layers by structure, since their names change between libraries and releases."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.hardware.devices import is_out_of_memory


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def parameter_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def cast_weights(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast the parameters alone, since `Module.to` would also round the rotary frequencies."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return module


def any_index(name: str) -> str:
    """Return the name with * for each number of a block or expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)|(?<=\[)\d+(?=\])", "*", name)


def find_blocks(model: Any) -> dict[str, nn.Module]:
    """Return the members of the heaviest list of modules in the model's text decoder, by name."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of blocks, so it cannot be pruned block by block.")
    # A tower for images or sound may be heavier than the decoder, but has a config of another type.
    text = model.config.get_text_config()
    of_text = [name for name in lists if isinstance(_nearest_config(model, name), type(text))]
    name = max(of_text or lists, key=lambda name: parameter_count(lists[name]))
    # Blocks that attend to an image are passed over when there is none, so text cannot calibrate them.
    idle = getattr(text, "cross_attention_layers", None) or ()
    return {f"{name}.{index}": block for index, block in enumerate(lists[name]) if index not in idle}


def _nearest_config(model: nn.Module, name: str) -> object:
    while not hasattr(module := model.get_submodule(name), "config"):
        name = name.rpartition(".")[0]
    return module.config


def is_transposed(module: nn.Module) -> bool:
    """Return whether this is GPT-2's Conv1D, a linear layer that stores its weight as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D"


def is_layer(module: nn.Module) -> bool:
    """Return whether the module mixes all its input channels into each output."""
    is_full_convolution = isinstance(module, nn.Conv2d) and module.groups == 1
    return isinstance(module, nn.Linear) or is_full_convolution or is_transposed(module)


def is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and module.groups == module.in_channels == module.out_channels > 1


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def weight_of(module: nn.Module) -> Tensor:
    """Return a view of a layer's weight as (outputs, inputs, ...)."""
    weight = cast(Tensor, module.weight).detach()  # While a block is copied to a device, that is no Parameter.
    return weight.T if is_transposed(module) else weight


def channel_axis(module: nn.Module) -> int:
    return 1 if isinstance(module, nn.Conv2d) else -1


@contextmanager
def forward_hooks(modules: Iterable[nn.Module], hook: Callable[..., Any], *, before: bool = False) -> Iterator[None]:
    """Register a forward hook, or with `before` a forward pre-hook, on each of these modules."""
    with ExitStack() as hooks:
        for module in modules:
            register = module.register_forward_pre_hook if before else module.register_forward_hook
            hooks.enter_context(register(hook))
        yield


@contextmanager
def suppress_failure(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress what a model's own code raises in a trial, by default of any kind, unless memory has run out."""
    try:
        yield
    except kinds or Exception as error:  # noqa: B030
        if is_out_of_memory(error):
            raise


@torch.no_grad()
def calls_during(run: Callable[[], object], modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return these modules in the order that they finish in `run`, once for each call."""
    calls: list[nn.Module] = []
    with forward_hooks(modules, lambda module, *_: calls.append(module)):
        run()
    return calls


@contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value until the context ends."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def replaced_forwards(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Give each module another `forward` until the context ends."""
    with ExitStack() as undo:
        for module, forward in list(forwards):
            if "forward" not in vars(module):
                undo.callback(delattr, module, "forward")
            undo.enter_context(overridden(module, "forward", forward))
        yield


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
    sources = {}
    for module, tensor in inputs.items():
        leaves = (id(getattr(node, "variable", None)) for node in graph_behind(tensor))
        sources[module] = {made_by[leaf] for leaf in leaves if leaf in made_by}
    return Trace(inputs, outputs, sources)


def graph_behind(tensor: Tensor) -> set[Any]:
    """Return the autograd nodes between this tensor and the outputs of the layers before it."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def numbered_ancestors(model: nn.Module, name: str) -> list[nn.Module]:
    """Return the members of a list that hold this layer and another, innermost first."""
    parts = name.split(".")
    ends = [end for end in range(len(parts) - 1, 0, -1) if parts[end - 1].isdigit()]
    ancestors = (model.get_submodule(".".join(parts[:end])) for end in ends)
    return [ancestor for ancestor in ancestors if sum(map(is_layer, ancestor.modules())) > 1]
