"""A model's prunable channels: finding them by following the data, and cutting them out."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.errors import InputError
from prunelab.models.devices import is_out_of_memory, upload
from prunelab.models.layers import any_index, channel_axis, is_layer, is_transposed, weight_of

Tensors = list[tuple[nn.Module, str, Tensor]]
MIXES_CHANNELS = re.compile("Softmax|Attention|mm|(?<!Batch)Norm|Mean")  # in the names of autograd nodes


@dataclass(frozen=True)
class ChannelGroup:
    """Channels that `producers` make, `norms` rescale one by one, and `consumer` alone reads."""

    name: str  # the consumer's
    producers: tuple[nn.Module, ...]
    norms: tuple[nn.Module, ...]
    consumer: nn.Module
    block: nn.Module

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return (*self.producers, *self.norms, self.consumer)

    @property
    def width(self) -> int:
        return weight_of(self.consumer).shape[1]

    @property
    def parameters_per_channel(self) -> int:
        owned = [each for module in (*self.producers, *self.norms) for each in module.parameters()]
        return (sum(each.numel() for each in owned) + weight_of(self.consumer).numel()) // self.width

    def per_channel(self, tensor: Tensor) -> Tensor:
        """A producer's weight or gradient with a row for each channel. A fused gate and up layer holds each twice."""
        return tensor.reshape(len(tensor) // self.width, self.width, -1).transpose(0, 1).flatten(1)


@dataclass(frozen=True)
class Cut:
    """What is left of one group: its kept channels and, if it was repaired, the consumer's new weight."""

    kept: Tensor
    weight: Tensor | None = None  # (outputs, kept, ...)
    shift: Tensor | None = None  # to add to the consumer's output
    padding: int = 0  # channels of zeros to append

    def to(self, device: torch.device) -> "Cut":
        weight, shift = (None if each is None else each.to(device) for each in (self.weight, self.shift))
        return replace(self, weight=weight, shift=shift)


def find_channel_groups(model: nn.Module, run: Callable[[], object]) -> list[ChannelGroup]:
    """The inner channels of every block, in the order that `run`, a small forward pass, computes them."""
    names = {module: name for name, module in model.named_modules()}
    with torch.enable_grad():
        inputs, outputs = _trace(model, run)
        made_by = {id(output): module for module, output in outputs.items()}
        sources = {module: _layers_behind(tensor, made_by) for module, tensor in inputs.items()}
        readers = Counter(source for module in outputs for source in sources[module])
        groups = []
        for consumer in outputs:
            producers = [module for module in outputs if module in sources[consumer]]
            between = [module for module in inputs if module not in outputs and sources[module] & sources[consumer]]
            block = _block_around(model, names[consumer])
            if (
                block is not None
                and 1 <= len(producers) <= 2
                and all(readers[module] == 1 and module in set(block.modules()) for module in producers)
                and all(isinstance(module, nn.BatchNorm2d) for module in between)
                and _is_one_to_one(consumer, inputs[consumer], {module: outputs[module] for module in producers})
            ):
                groups.append(ChannelGroup(names[consumer], tuple(producers), tuple(between), consumer, block))
    groups = _that_run_narrower(groups, run)
    if not groups:
        raise InputError(
            f"{type(model).__name__} has no channels that can be removed alone: a norm, a grouped convolution, an "
            "expert router or a learnt activation is tied to those of its MLPs. A language model can still take "
            "--structure weights."
        )
    return _in_outermost_blocks(groups)


def _in_outermost_blocks(groups: list[ChannelGroup]) -> list[ChannelGroup]:
    """Blocks are replayed one after another, so none may lie inside another."""
    members = {group.block: set(group.block.modules()) for group in groups}
    largest_first = sorted(members, key=lambda block: -len(members[block]))
    return [
        replace(each, block=next(block for block in largest_first if each.block in members[block])) for each in groups
    ]


@torch.no_grad()
def _that_run_narrower(groups: list[ChannelGroup], run: Callable[[], object]) -> list[ChannelGroup]:
    """Tried on one group of each name: a trace shows neither a fixed size in the code nor a second use of a layer."""
    runs: dict[str, bool] = {}
    for group in groups:
        if any_index(group.name) not in runs:
            try:
                with with_cuts([group], resizing([group], [max(1, group.width - 1)])):
                    run()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                runs[any_index(group.name)] = False
            else:
                runs[any_index(group.name)] = True
    return [group for group in groups if runs[any_index(group.name)]]


def _trace(model: nn.Module, run: Callable[[], object]) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
    """The input of each module that has parameters, and each layer's output as a leaf of the autograd graph."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not args or not isinstance(args[0], Tensor):
            return None
        inputs[module] = args[0]
        if not is_layer(module) or not isinstance(output, Tensor):  # some routers are linear layers that do more
            return None
        outputs[module] = output.detach().requires_grad_()
        return outputs[module].clone()  # an in-place activation may follow

    with ExitStack() as hooks:
        for module in model.modules():
            if any(True for _ in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(record))
        run()
    return inputs, outputs


def _graph_behind(tensor: Tensor) -> set[Any]:
    """The autograd nodes between this tensor and the outputs of the layers before it."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _layers_behind(tensor: Tensor, made_by: dict[int, nn.Module]) -> set[nn.Module]:
    leaves = (id(getattr(node, "variable", None)) for node in _graph_behind(tensor))
    return {made_by[leaf] for leaf in leaves if leaf in made_by}


def _block_around(model: nn.Module, name: str) -> nn.Module | None:
    """The innermost numbered ancestor that holds more than this one layer."""
    parts = name.split(".")
    for end in range(len(parts) - 1, 0, -1):
        ancestor = model.get_submodule(".".join(parts[:end]))
        if parts[end - 1].isdigit() and sum(map(is_layer, ancestor.modules())) > 1:
            return ancestor
    return None


def _is_one_to_one(consumer: nn.Module, hidden: Tensor, outputs: dict[nn.Module, Tensor]) -> bool:
    """Whether each channel that the consumer reads depends on the same channel of the producers, and no other."""
    width = weight_of(consumer).shape[1]
    if any(len(weight_of(producer)) not in (width, 2 * width) for producer in outputs):
        return False
    if hidden.is_meta:  # it has no values to test with, so go by the operations on the way
        return not any(MIXES_CHANNELS.search(node.name()) for node in _graph_behind(hidden))
    chosen = torch.rand(width, generator=torch.Generator().manual_seed(0)).to(hidden.device) < 0.5
    total = hidden.movedim(channel_axis(consumer), -1)[..., chosen].sum()
    gradients = torch.autograd.grad(total, list(outputs.values()), retain_graph=True)
    return not any(
        gradient.movedim(channel_axis(producer), -1).reshape(-1, width)[:, ~chosen].any()
        for producer, gradient in zip(outputs, gradients, strict=True)
    )


def cut_tensors(group: ChannelGroup, cut: Cut) -> Tensors:
    """The tensors that take the place of the group's own. The consumer's weight comes last."""
    consumer, dense = group.consumer, weight_of(group.consumer)
    kept = upload(cut.kept, dense.device)
    tensors: Tensors = []
    for module in (*group.producers, *group.norms):
        for name in ("weight", "bias", "running_mean", "running_var"):
            if (tensor := getattr(module, name, None)) is not None:
                axis = int(name == "weight" and is_transposed(module))
                rows = kept if tensor.shape[axis] == group.width else torch.cat([kept, kept + group.width])
                chosen = tensor.detach().index_select(axis, rows)
                tensors.append((module, name, _padded(chosen, axis, len(kept), cut.padding)))
    if cut.shift is not None and (target := shift_target(group)):
        module, name, sign = target
        tensor = getattr(module, name).detach()
        tensors.append((module, name, (tensor + sign * cut.shift.to(tensor.device)).to(tensor.dtype)))
    weight = _columns(dense, kept) if cut.weight is None else cut.weight.to(dense)
    weight = _padded(weight, 1, len(kept), cut.padding)
    return [*tensors, (consumer, "weight", (weight.T if is_transposed(consumer) else weight).contiguous())]


def _padded(tensor: Tensor, axis: int, width: int, padding: int) -> Tensor:
    if not padding:
        return tensor
    zeros = tensor.new_zeros([padding if place == axis else size for place, size in enumerate(tensor.shape)])
    return torch.cat([part for half in tensor.split(width, axis) for part in (half, zeros)], axis)


def resizing(groups: Sequence[ChannelGroup], widths: Sequence[int]) -> list[Cut]:
    """Cuts that bring each group to a width, by dropping its last channels or by appending zeros."""
    pairs = zip(groups, widths, strict=True)
    return [Cut(torch.arange(min(group.width, width)), padding=max(0, width - group.width)) for group, width in pairs]


def _columns(weight: Tensor, kept: Tensor) -> Tensor:
    # On the CPU, gather is several times faster than index_select along the last axis.
    return weight.gather(1, kept.expand(len(weight), -1)) if weight.dim() == 2 else weight.index_select(1, kept)


def shift_target(group: ChannelGroup) -> tuple[nn.Module, str, int] | None:
    """Where a constant can be added to the consumer's output: its bias, or the mean of the batch norm after it."""
    if getattr(group.consumer, "bias", None) is not None:
        return group.consumer, "bias", 1
    modules = list(group.block.modules())
    following = modules[modules.index(group.consumer) + 1 :][:1]
    return (following[0], "running_mean", -1) if following and isinstance(following[0], nn.BatchNorm2d) else None


def install(tensors: Tensors) -> Tensors:
    """Put the tensors in their modules. Returns those that they replace, in the order that restores them."""
    replaced: Tensors = []
    for module, name, tensor in tensors:
        old = getattr(module, name)
        replaced.insert(0, (module, name, old))
        needs_wrapping = isinstance(old, nn.Parameter) and not isinstance(tensor, nn.Parameter)
        setattr(module, name, nn.Parameter(tensor, requires_grad=False) if needs_wrapping else tensor)
        _settle_sizes(module)
    return replaced


def apply_cuts(groups: Sequence[ChannelGroup], cuts: Sequence[Cut]) -> Tensors:
    """Shrink the model in place. Returns what `install` needs to undo it."""
    undo: Tensors = []
    try:
        # In order, each from the model as it then is: a bottleneck's middle layer is in two groups.
        for group, cut in zip(groups, cuts, strict=True):
            undo = install(cut_tensors(group, cut)) + undo
    except BaseException:
        install(undo)
        raise
    return undo


@contextmanager
def with_cuts(groups: Sequence[ChannelGroup], cuts: Sequence[Cut]) -> Iterator[None]:
    undo = apply_cuts(groups, cuts)
    try:
        yield
    finally:
        install(undo)


def _settle_sizes(module: nn.Module) -> None:
    """Make the module's size attributes agree with its tensors again."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Conv2d):
        module.out_channels, module.in_channels = module.weight.shape[:2]
    elif isinstance(module, nn.BatchNorm2d) and module.running_mean is not None:
        module.num_features = len(module.running_mean)
    elif is_transposed(module):
        module.__dict__["nf"], module.__dict__["nx"] = weight_of(module).shape
