"""Finding a model's blocks and layers by structure, since their names change between libraries and releases."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from prunelab.errors import InputError


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def parameter_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's heaviest list of modules, by name."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    if not lists:
        raise InputError(f"{type(model).__name__} has no list of blocks, so it cannot be pruned block by block.")
    name = max(lists, key=lambda name: parameter_count(lists[name]))
    return {f"{name}.{index}": block for index, block in enumerate(lists[name])}


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores its weight as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D"


def is_layer(module: nn.Module) -> bool:
    """Whether the module mixes all its input channels into each output."""
    dense_convolution = isinstance(module, nn.Conv2d) and module.groups == 1
    return isinstance(module, nn.Linear) or dense_convolution or is_transposed(module)


def weight_of(module: nn.Module) -> Tensor:
    """A view of a layer's weight as (outputs, inputs, ...)."""
    weight = module.get_parameter("weight").detach()
    return weight.T if is_transposed(module) else weight


def channel_axis(module: nn.Module) -> int:
    return 1 if isinstance(module, nn.Conv2d) else -1


@contextmanager
def replaced_forwards(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    pairs = list(forwards)
    before = [module.__dict__.get("forward") for module, _ in pairs]
    for module, forward in pairs:
        module.__dict__["forward"] = forward
    try:
        yield
    finally:
        for (module, _), original in zip(pairs, before, strict=True):
            del module.__dict__["forward"]
            if original:
                module.__dict__["forward"] = original
