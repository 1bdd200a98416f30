"""A model's place in memory: whole on a device, spread over several, or a block at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from prunelab.errors import InputError
from prunelab.models.base import Model
from prunelab.models.devices import free_bytes
from prunelab.models.layers import parameter_bytes

ROOM_TO_WORK = 0.8  # share of a GPU's free memory that weights may take


def fits_on(module: nn.Module, device: torch.device) -> bool:
    elsewhere = sum(each.nbytes for each in module.parameters() if each.device != device)
    return device.type != "cuda" or elsewhere < ROOM_TO_WORK * free_bytes(device)


def is_spread(model: Model) -> bool:
    return bool(getattr(model.module, "hf_device_map", None))


def place(model: Model, device: torch.device) -> None:
    """Put the whole model on the device; if it is too large, on all GPUs and then the host."""
    module = model.module
    if getattr(module, "is_quantized", False) or is_spread(model):
        return
    if fits_on(module, device):
        module.to(device)
        return
    from accelerate import dispatch_model, infer_auto_device_map

    gpus = sorted(range(torch.cuda.device_count()), key=lambda index: index != device.index)
    room = {index: int(ROOM_TO_WORK * free_bytes(torch.device("cuda", index))) for index in gpus}
    whole = list({type(block).__name__ for block in model.blocks.values()})
    limits = room | {"cpu": 2 * parameter_bytes(module)}
    dispatch_model(module, infer_auto_device_map(module, max_memory=limits, no_split_module_classes=whole))


def require_room(model: Model, device: torch.device) -> None:
    if not fits_on(model.module, device):
        size = parameter_bytes(model.module) / 2**30
        raise InputError(f"The model's {size:.0f} GiB do not fit {device}. Try --device cpu.")


def visiting(module: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """The module on the device, and back where it was afterwards."""
    return _moved(list(module.modules()), device)


def shell_on(model: Model, blocks: Sequence[nn.Module], device: torch.device) -> AbstractContextManager[None]:
    """Everything but the blocks on the device: embeddings, final norm and head."""
    inside = {module for block in blocks for module in block.modules()}
    return _moved([module for module in model.module.modules() if module not in inside], device)


@contextmanager
def _moved(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    home = next((each.device for module in modules for each in module.parameters(recurse=False)), device)
    try:
        move(modules, device)
        yield
    finally:
        move(modules, home)


def move(modules: Sequence[nn.Module], device: torch.device) -> None:
    for module in modules:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
