"""A model's prunable channels: finding them by following the data, and cutting them out."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from prunelab.hardware.devices import upload
from prunelab.structure.cuts import Changes, Cut, Group, padded, resizing, with_cuts
from prunelab.structure.layers import (
    Trace,
    any_index,
    channel_axis,
    graph_behind,
    is_depthwise,
    is_transposed,
    numbered_ancestors,
    suppress_failure,
    trace,
    weight_of,
)

MIXES_CHANNELS = re.compile("Softmax|Attention|mm|(?<!Batch)Norm|Mean")  # in the names of autograd nodes
FUSED_PARTS = "fused_parts"  # on a layer with no rows left: 2 if it is a fused gate and up layer, or else 1


@dataclass(frozen=True)
class ChannelGroup(Group):
    """Channels that `producers` make, the modules `between` change one by one, and `consumer` reads."""

    producers: tuple[nn.Module, ...]
    between: tuple[nn.Module, ...] = ()  # batch norms and depthwise convolutions
    squeeze: nn.Module | None = None  # of a squeeze-excitation: it reads them too, and
    excite: nn.Module | None = None  # this layer makes a gate for each

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return (*self.producers, *self.between, *filter(None, (self.squeeze, self.excite)), self.consumer)

    @property
    def has_gate(self) -> bool:
        return self.squeeze is not None

    @property
    def min_width(self) -> int:
        """The fewest channels that it can keep. A depthwise convolution of one could not be told from a plain one."""
        return 2 if any(map(is_depthwise, self.between)) else 1

    @property
    def is_plain(self) -> bool:
        """Whether it passes through neither a depthwise convolution nor a squeeze-excitation."""
        return not self.has_gate and self.min_width == 1

    def per_channel(self, tensor: Tensor) -> Tensor:
        """Lay out a producer's weight or gradient with a row for each channel, which a fused layer holds twice."""
        return tensor.reshape(len(tensor) // self.width, self.width, -1).transpose(0, 1).flatten(1)

    def changes(self, cut: Cut) -> Changes:
        """Return the cut's changes, of which the consumer's weight comes last."""
        kept, changes = upload(cut.kept, self.weight.device), Changes()
        for module in (*self.producers, *self.between, *filter(None, [self.excite])):
            parts = self._parts(module)
            rows = torch.cat([kept + part * self.width for part in range(parts)])
            for name in ("weight", "bias", "running_mean", "running_var"):
                if (tensor := getattr(module, name, None)) is not None:
                    axis = int(name == "weight" and is_transposed(module))
                    chosen = tensor.detach().index_select(axis, rows)
                    changes.append((module, name, padded(chosen, axis, parts, cut.padding)))
            if is_depthwise(module):
                changes.append((module, "groups", len(kept) + cut.padding))
            if not len(kept):
                changes.append((module, FUSED_PARTS, parts))
        if self.squeeze is not None:
            changes += self.squeezing.changes(replace(cut.gate or Cut(cut.kept), padding=cut.padding))
        weight = padded(self.weight_after(cut), 1, 1, cut.padding)
        return changes + self.bias_changes(cut.shift) + self.reading(weight)

    def _parts(self, module: nn.Module) -> int:
        """Return 2 for a fused gate and up layer, and otherwise 1."""
        if module not in self.producers:
            return 1
        return len(weight_of(module)) // self.width if self.width else getattr(module, FUSED_PARTS, 1)

    @property
    def squeezing(self) -> "ChannelGroup":
        """The same channels, as the squeeze reads them."""
        assert self.squeeze is not None
        return ChannelGroup(f"{self.name}'s squeeze", self.squeeze, self.block, ())


def find_channel_groups(
    model: nn.Module, run: Callable[[], object], blocks: Sequence[nn.Module] = ()
) -> list[ChannelGroup]:
    """Return the inner channels of every block, in the order that `run`, a small forward pass, computes them.

    Without `blocks`, a block is the innermost member of a list that holds a group.
    """
    names = {module: name for name, module in model.named_modules()}
    with torch.enable_grad():
        traced, groups = trace(model, run), []
        readers: dict[nn.Module, set[nn.Module]] = defaultdict(set)
        for layer in traced.outputs:
            for source in traced.sources[layer]:
                readers[source].add(layer)
        for consumer in traced.outputs:
            around = [block for block in numbered_ancestors(model, names[consumer]) if not blocks or block in blocks]
            if around and (group := _group_of(ChannelGroup(names[consumer], consumer, around[0], ()), traced, readers)):
                groups.append(group)
    return _in_outermost_blocks(_that_run_narrower(groups, run))


def _group_of(group: ChannelGroup, traced: Trace, readers: dict[nn.Module, set[nn.Module]]) -> ChannelGroup | None:
    """Return `group` with all that makes its consumer's input, if those channels can go one by one."""
    consumer, sources, inside = group.consumer, traced.sources[group.consumer], set(group.block.modules())
    makers = [module for module in traced.outputs if module in sources]
    between = [module for module in traced.inputs if module not in traced.outputs and traced.sources[module] & sources]
    if not 1 <= len(makers) <= 2 or not inside.issuperset(makers):
        return None
    if not all(isinstance(module, nn.BatchNorm2d) or is_depthwise(module) for module in between):
        return None
    others = readers[makers[0]] - {consumer}
    if not others and readers[makers[-1]] == {consumer}:
        group = replace(group, producers=tuple(makers))
    elif len(makers) == 2 and len(others) == 1 and readers[makers[1]] == {consumer}:
        (squeeze,) = others
        if readers[squeeze] != {makers[1]} or traced.sources[squeeze] != {makers[0]}:
            return None
        group = replace(group, producers=(makers[0],), squeeze=squeeze, excite=makers[1])
    else:
        return None
    group, outputs = replace(group, between=tuple(between)), {maker: traced.outputs[maker] for maker in makers}
    return group if _is_one_to_one(group, traced.inputs[consumer], outputs) else None


def _in_outermost_blocks(groups: list[ChannelGroup]) -> list[ChannelGroup]:
    """Assign each group to its outermost block. Blocks are replayed in turn, so none may lie inside another."""
    members = {group.block: set(group.block.modules()) for group in groups}
    largest_first = sorted(members, key=lambda block: -len(members[block]))
    outermost = {inner: next(block for block in largest_first if inner in members[block]) for inner in members}
    return [replace(group, block=outermost[group.block]) for group in groups]


@torch.no_grad()
def _that_run_narrower(groups: list[ChannelGroup], run: Callable[[], object]) -> list[ChannelGroup]:
    """Try a cut of one group of each name. A trace shows neither a size fixed in the code nor a layer's second use."""
    runs: dict[str, bool] = {}
    for group in groups:
        if (name := any_index(group.name)) not in runs:
            runs[name] = False
            with suppress_failure(RuntimeError), with_cuts([group], resizing([group], [max(1, group.width - 1)])):
                run()
                runs[name] = True
    return [group for group in groups if runs[any_index(group.name)]]


def _is_one_to_one(group: ChannelGroup, hidden: Tensor, outputs: dict[nn.Module, Tensor]) -> bool:
    """Return whether each channel that the consumer reads depends on that channel of the producers alone."""
    width = group.width
    if any(len(weight_of(producer)) not in (width, 2 * width) for producer in outputs):
        return False
    if any(len(module.get_parameter("weight")) != width for module in group.between if is_depthwise(module)):
        return False
    if hidden.is_meta or not width:  # There are no values to test with, so go by the operations on the way.
        return not any(MIXES_CHANNELS.search(node.name()) for node in graph_behind(hidden))
    chosen = torch.rand(width, generator=torch.Generator().manual_seed(0)).to(hidden.device) < 0.5
    total = hidden.movedim(channel_axis(group.consumer), -1)[..., chosen].sum()
    gradients = torch.autograd.grad(total, list(outputs.values()), retain_graph=True)
    return not any(
        gradient.movedim(channel_axis(producer), -1).reshape(-1, width)[:, ~chosen].any()
        for producer, gradient in zip(outputs, gradients, strict=True)
    )
