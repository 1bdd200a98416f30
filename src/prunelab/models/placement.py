"""A model's place in memory: whole on a device, spread over several, a block at a time, or in a temporary file."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from prunelab.files import scratch_dir
from prunelab.hardware.devices import free_bytes, has_own_memory
from prunelab.models.base import Model
from prunelab.structure.layers import parameter_bytes, replaced_forwards

MAX_WEIGHT_SHARE = 0.8  # share of a GPU's free memory that weights may take
MAX_TRAINING_SHARE = 0.7  # the same, where a backward pass follows


class OffloadedTensor:
    """A host tensor in a temporary file. A tensor on a device stays there, since copying it would block."""

    def __init__(self, tensor: Tensor) -> None:
        self._on_device = None if tensor.is_cpu else tensor
        if tensor.is_cpu:
            self._file = tempfile.TemporaryFile(dir=scratch_dir())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.write(save({"tensor": tensor.detach().contiguous()}))

    def load(self) -> Tensor:
        if self._on_device is not None:
            return self._on_device
        self._file.seek(0)
        return load(self._file.read())["tensor"]


class WeightStore(Protocol):
    """Where the block loop gets its weights. Each context puts a part of the model on a device, and keeps its edits."""

    def shell(self, blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
        """Load everything outside these blocks: the embeddings, the final norm and the head."""

    def block(self, block: nn.Module) -> AbstractContextManager[None]:
        """Load one block."""


@dataclass(frozen=True)
class InMemoryWeights:
    """The store of a model that is whole in memory. Each part goes back to where it was."""

    model: Model
    device: torch.device

    def shell(self, blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
        inside = {module for block in blocks for module in block.modules()}
        return _moved([module for module in self.model.module.modules() if module not in inside], self.device)

    def block(self, block: nn.Module) -> AbstractContextManager[None]:
        return moved_to(block, self.device)


def fits_on(module: nn.Module, device: torch.device, share: float = MAX_WEIGHT_SHARE) -> bool:
    elsewhere = sum(weight.nbytes for weight in module.parameters() if weight.device != device)
    return not has_own_memory(device) or elsewhere < share * free_bytes(device)


def is_spread(model: Model) -> bool:
    return bool(getattr(model.module, "hf_device_map", None))


def place_model(model: Model, device: torch.device) -> None:
    """Put the whole model on the device; if it is too large, on all GPUs and then the host."""
    module = model.module
    if getattr(module, "is_quantized", False) or is_spread(model):
        return
    if fits_on(module, device):
        module.to(device)
        return
    from accelerate import dispatch_model, infer_auto_device_map

    gpus = sorted(range(torch.get_device_module(device).device_count()), key=lambda index: index != device.index)
    cards = {index: torch.device(device.type, index) for index in gpus}
    room = {index: int(MAX_WEIGHT_SHARE * free_bytes(card)) for index, card in cards.items()}
    unsplit = list({type(block).__name__ for block in model.blocks.values()})
    limits = room | {"cpu": 2 * parameter_bytes(module)}
    device_map = infer_auto_device_map(module, max_memory=limits, no_split_module_classes=unsplit)
    by_name = {name: str(cards.get(where, where)) for name, where in device_map.items()}
    dispatch_model(module, by_name, str(device))


@contextmanager
def whole_model_on(model: Model, device: torch.device, *, recompute: bool = False) -> Iterator[None]:
    """Let forward and backward passes through the whole of a model that lives on the host run on the device.

    Each block is checkpointed, so a backward pass needs the activations of one. If the weights do not fit, each
    block is copied over whenever it runs. A model that is on the device already is left alone, but for `recompute`.
    """
    if model.device.type == device.type and not recompute:
        yield
        return
    blocks, fits = list(model.blocks.values()), fits_on(model.module, device, MAX_TRAINING_SHARE)
    with (
        moved_to(model.module, device) if fits else InMemoryWeights(model, device).shell(blocks),
        replaced_forwards((block, partial(_checkpointed, block, block.forward, device)) for block in blocks),
    ):
        yield


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], device: torch.device, *args: Any, **kwargs: Any
) -> Any:
    def run(*args: Any) -> Any:
        if args and isinstance(args[0], Tensor):  # A block may write into its input, which must last until it reruns.
            args = (args[0].clone(), *args[1:])
        with _copied_to(block, device):
            return forward(*args, **kwargs)

    if not torch.is_grad_enabled():
        return run(*args)
    with saved_tensors_hooks(OffloadedTensor, OffloadedTensor.load):  # A checkpoint saves only the block's input.
        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def _copied_to(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Put copies on the device in place of the block's tensors. Gradients flow back to the originals."""
    tables: list[dict[str, Any]] = [table for part in block.modules() for table in (part._parameters, part._buffers)]
    with ExitStack() as undo:
        for table in tables:
            undo.callback(table.update, dict(table))
            table.update({name: tensor.to(device) for name, tensor in table.items() if tensor is not None})
        yield


def moved_to(module: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """Move the module to the device, and afterwards back to where it was."""
    return _moved(list(module.modules()), device)


@contextmanager
def _moved(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    home = next((weight.device for module in modules for weight in module.parameters(recurse=False)), device)
    try:
        move(modules, device)
        yield
    finally:
        move(modules, home)


def move(modules: Sequence[nn.Module], device: torch.device) -> None:
    for module in modules:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
