"""A model's place in memory: whole on a device, spread over several, or a block at a time from the host or the disk."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from prunelab.hardware.determinism import DeterministicAttention
from prunelab.hardware.devices import free_bytes, has_own_memory
from prunelab.hardware.disk_tensors import DiskTensor, is_on_disk, loaded
from prunelab.hardware.host_memory import trim_heap
from prunelab.hardware.tensor_files import ScratchFile
from prunelab.models.base import Model
from prunelab.models.streaming import put_away
from prunelab.structure.experts import eager_experts, holds_experts
from prunelab.structure.layers import parameter_bytes, replaced_forwards

MAX_WEIGHT_SHARE = 0.8  # share of a GPU's free memory that weights may take
MAX_TRAINING_SHARE = 0.7  # the same, where a backward pass follows
MAX_PARTIAL_SHARE = 0.5  # the same, where the other blocks need room as they are read
MAX_BLOCK_SHARE = 0.25  # the same for one MoE block, past which its experts are read one by one
MAX_BLOCK_ON_HOST = 1 << 30  # bytes, in place of that share


@dataclass(frozen=True)
class WeightStore:
    """Where the block loop gets its weights: from the host, or from disk if the model is streamed.

    Each context puts a part of the model on the device, and then back where it was, with its edits.
    """

    model: Model
    device: torch.device

    def shell(self, blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
        """Load everything outside these blocks: the embeddings, the final norm and the head.

        A streamed head stays on disk. On a CPU so do the embeddings, since a batch needs only a few of their rows.
        """
        inside = {module for block in blocks for module in block.modules()}
        outside = [module for module in self.model.module.modules() if module not in inside]
        return _moved(outside, self.device, unread=outside if self.device.type == "cpu" else self._streamed_head)

    def head(self) -> AbstractContextManager[None]:
        """Load a head that `shell` has left on disk."""
        if self.model.is_streamed:
            trim_heap()
        return _moved(self._streamed_head, self.device)

    @property
    def _streamed_head(self) -> list[nn.Module]:
        head = self.model.module.get_output_embeddings() if self.model.is_streamed else None
        return list(head.modules()) if head else []

    @contextmanager
    def block(self, block: nn.Module) -> Iterator[None]:
        """Load one block. If that is too large, each expert is read when it runs and written when it is edited."""
        experts = [module for module in block.modules() if holds_experts(module) and hasattr(module, "config")]
        is_on_disk = any(isinstance(weight, DiskTensor) for module in experts for weight in module.parameters())
        by_expert = is_on_disk and parameter_bytes(block) > self._room_for_block
        with ExitStack() as stack:
            # A CPU always runs them one by one, so that its results do not depend on where they are.
            for module in experts if by_expert or self.device.type == "cpu" else ():
                stack.enter_context(eager_experts(module))
            stack.enter_context(_moved(list(block.modules()), self.device, unread=experts if by_expert else ()))
            yield
        if self.model.is_streamed:
            trim_heap()

    @property
    def _room_for_block(self) -> float:
        return MAX_BLOCK_SHARE * free_bytes(self.device) if has_own_memory(self.device) else MAX_BLOCK_ON_HOST


def fits_on(module: nn.Module, device: torch.device, share: float = MAX_WEIGHT_SHARE) -> bool:
    """Return whether the module can be whole on the device. A streamed one is never loaded whole into the host."""
    on_disk = sum(weight.nbytes for weight in module.parameters() if isinstance(weight, DiskTensor))
    in_memory = [weight for weight in module.parameters() if not isinstance(weight, DiskTensor)]
    elsewhere = on_disk + sum(weight.nbytes for weight in in_memory if weight.device != device)
    return elsewhere < share * free_bytes(device) if has_own_memory(device) else not on_disk


def why_not_whole(model: Model, device: torch.device) -> str:
    """Complete the sentence "The model ...", for one that fails `fits_on`."""
    return (
        "is streamed from disk" if model.is_streamed and not has_own_memory(device) else f"does not fit {device} whole"
    )


def is_spread(model: Model) -> bool:
    return bool(getattr(model.module, "hf_device_map", None))


def place_model(model: Model, device: torch.device) -> None:
    """Put the whole model on the device; if it is too large, on all GPUs and then the host."""
    module = model.module
    if getattr(module, "is_quantized", False) or is_spread(model):
        return
    if model.is_streamed:
        return _place_streamed(model, device)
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


def _place_streamed(model: Model, device: torch.device) -> None:
    """Load the blocks that the device has room for, until `Model.to_host`. The others are read whenever they run."""
    if model.device.type == device.type:
        return
    share = MAX_WEIGHT_SHARE if fits_on(model.module, device) else MAX_PARTIAL_SHARE
    room = share * free_bytes(device) if has_own_memory(device) else 0
    excess, unread = parameter_bytes(model.module) - room, list[nn.Module]()
    for block in model.blocks.values():
        if excess > 0:
            unread += block.modules()
            excess -= parameter_bytes(block)
    model.placement.enter_context(_moved(list(model.module.modules()), device, unread))


@contextmanager
def whole_model_on(model: Model, device: torch.device, *, recompute: bool = False) -> Iterator[None]:
    """Let forward and backward passes through the whole of a model that lives on the host run on the device.

    Each block is checkpointed, so a backward pass needs the activations of one. If the weights do not fit, each
    block is copied over whenever it runs. A model that is on the device already is left alone, but for `recompute`.
    """
    if model.device.type == device.type and not recompute and not model.is_streamed:
        yield
        return
    blocks, fits = list(model.blocks.values()), fits_on(model.module, device, MAX_TRAINING_SHARE)
    run = partial(_checkpointed, device, ScratchFile())
    with (
        moved_to(model.module, device) if fits else WeightStore(model, device).shell(blocks),
        DeterministicAttention() if device.type == "cuda" else nullcontext(),
        replaced_forwards((block, partial(run, block, block.forward)) for block in blocks),
    ):
        yield


def _checkpointed(
    device: torch.device,
    scratch: ScratchFile,
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def run(*args: Any) -> Any:
        if args and isinstance(args[0], Tensor):  # A block may write into its input, which must last until it reruns.
            args = (args[0].clone(), *args[1:])
        with _copied_to(block, device):
            return forward(*args, **kwargs)

    if not torch.is_grad_enabled():
        return run(*args)
    with saved_tensors_hooks(partial(offloaded, scratch), loaded):  # A checkpoint saves only the block's input.
        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def offloaded(scratch: ScratchFile, tensor: Tensor) -> Tensor:
    """Move a host tensor to disk. One on a device stays there, since copying it would block."""
    return scratch.keep(tensor.detach(), writable=True) if tensor.is_cpu and tensor.dim() else tensor.detach()


@contextmanager
def _copied_to(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Put copies on the device in place of the block's tensors. Gradients flow back to the originals."""
    tables: list[dict[str, Any]] = [table for part in block.modules() for table in (part._parameters, part._buffers)]
    with ExitStack() as undo:
        for table in tables:
            undo.callback(table.update, dict(table))
            for name, tensor in table.items():
                if tensor is not None:
                    table[name] = tensor.to(device, copy=isinstance(tensor, DiskTensor))
        yield


def moved_to(module: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """Move the module to the device, and afterwards back to where it was."""
    return _moved(list(module.modules()), device)


@contextmanager
def _moved(modules: Sequence[nn.Module], device: torch.device, unread: Container[nn.Module] = ()) -> Iterator[None]:
    """Streamed weights are loaded, but for those of the `unread` modules. What is changed goes back to disk."""
    home = next((weight.device for module in modules for weight in module.parameters(recurse=False)), device)
    places: list[tuple[nn.Module, str, Any]] = [
        (module, name, weight) for module in modules for name, weight in module._parameters.items()
    ]
    streamed = [place for place in places if isinstance(place[2], DiskTensor)]
    stand_ins: dict[Tensor, nn.Parameter] = {}  # Tied weights get the same one.
    versions: dict[Tensor, int] = {}
    try:
        for module, name, weight in streamed:
            if weight not in stand_ins:
                values = weight.on(device) if module in unread else loaded(weight, device)
                stand_ins[weight] = nn.Parameter(values, requires_grad=False)
                versions[weight] = stand_ins[weight]._version
            module._parameters[name] = stand_ins[weight]
        move(modules, device)
        yield
    finally:
        for module, name, weight in streamed:
            stand_in = stand_ins.get(weight)
            is_unchanged = stand_in is not None and (is_on_disk(stand_in) or stand_in._version == versions[weight])
            if is_unchanged and module._parameters.get(name) is stand_in:
                module._parameters[name] = weight
        if streamed:
            put_away(modules, streamed[0][2].contents.overflow)
        move(modules, home)


def move(modules: Sequence[nn.Module], device: torch.device) -> None:
    for module in modules:
        module._apply(lambda tensor: tensor if isinstance(tensor, DiskTensor) else tensor.to(device), recurse=False)
