"""Least-squares refit: the layers that read what was removed are fitted again in closed form, block by block."""

from collections.abc import Callable, Container, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from prunelab.calibration.block_loop import BlockEditor, each_block, edit_blocks
from prunelab.calibration.moments import MomentKind, Moments, RowWeights, gather_moments, gather_refit_moments
from prunelab.calibration.replay import CalibrationPass, Stream
from prunelab.calibration.storage import Storage, storage_of
from prunelab.calibration.targets import Connections, RefitTargets, inherit_final_norm, residual_connection
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.hardware.devices import upload
from prunelab.solvers.least_squares import Regression, ValidationRows, fit_channels
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Cut, Group, apply_cuts, shift_target, with_cuts
from prunelab.structure.matrices import Matrix

CHECKPOINT = "cuts-{:04d}"
CUT_PARTS = ("kept", "weight", "shift")
NOTHING = Cut(torch.arange(0))
AnyGroup = TypeVar("AnyGroup", bound=Group)


def blocks_of(groups: Sequence[Group]) -> list[nn.Module]:
    return list(dict.fromkeys(group.block for group in groups))


def groups_in(block: nn.Module, groups: Sequence[AnyGroup]) -> list[AnyGroup]:
    modules = set(block.modules())
    return [group for group in groups if group.consumer in modules]


def consumer_of(group: Group) -> Matrix:
    return Matrix(group.name, group.consumer)


def regression_of(group: Group, moments: Moments, stream: Stream) -> Regression:
    """Turn the sums into a regression, in place to save memory. `moments` is left empty."""
    total, validation = moments.sums["weight"], moments.validation_rows()
    sums = (moments.gram(), moments.cross(), moments.sums["x"], moments.sums["y"])
    gram, cross, x_mean, y_mean = (part.div_(total) for part in sums)
    moments.sums.clear()
    if shift_target(group) is None:
        x_mean, y_mean = x_mean * 0, y_mean * 0
    if validation is not None:
        x, y, roots = (torch.as_tensor(part, device=gram.device) for part in validation)
        scale = total.rsqrt().float()
        x, y = x - roots * x_mean.float(), y - roots * y_mean.float()
        validation = ValidationRows(x.mul_(scale), y.mul_(scale))
    gram.addr_(x_mean, x_mean, alpha=-1)
    cross.addr_(x_mean, y_mean, alpha=-1)
    # Selecting and fitting work on a copy, so the moments wait elsewhere if there is little room beside that.
    storage = storage_of(gram.nbytes + cross.nbytes, gram.device, is_streamed=stream.model.is_streamed)
    if storage != Storage(gram.device):
        gram, cross = storage.keep(gram), storage.keep(cross)
    return Regression(gram, cross, x_mean, y_mean, group.weight, validation)


def block_regressions(stream: Stream, groups: Sequence[Group], weights: RowWeights | None) -> Iterator[Regression]:
    """Advance the stream through its block, and yield the regression of each of these groups of that block."""
    by_layer = {consumer_of(group): group for group in groups}
    moments, _ = gather_moments(stream, list(by_layer), MomentKind.REGRESSION, weights=weights, advance=True)
    while moments:
        yield regression_of(by_layer[moments[0].layers[0]], moments.pop(0), stream)


def original_regressions(
    data: CalibrationPass, groups: Sequence[Group], weights: RowWeights | None = None
) -> Generator[Regression]:
    """Yield each group's regression in the uncut model, gathering one block at a time."""
    for block in each_block(data):
        yield from block_regressions(block.stream, groups_in(block.module, groups), weights)


def least_squares(regression: Regression, kept: Tensor) -> Cut:
    return Cut(kept, *fit_channels(regression, kept))


def mean_repair(group: Group, means: Tensor, kept: Tensor) -> Cut:
    """Return a cut that adds the removed channels' mean output to the bias."""
    weight = group.weight.float()
    removed = means.to(weight.device).index_fill(0, upload(kept, weight.device), 0)
    return Cut(kept, shift=weight.reshape(len(weight), group.width, -1).sum(-1) @ removed)


@dataclass(frozen=True)
class BlockRefit:
    """One pass that selects each group's units, and fits its consumer to undo the errors of all earlier layers."""

    data: CalibrationPass
    groups: Sequence[Group]  # in the order that the model computes them
    select: Callable[[Group, Regression], Tensor]  # returns the units that stay
    weights: RowWeights | None = None
    checkpoints: Checkpoints = NOT_KEPT
    removed: Container[nn.Module] = ()  # blocks that the caller will remove, and consumers of sublayers to empty
    before_group: Callable[[Group, Stream], None] = lambda group, stream: None  # may change the group for good

    def run(self, *, is_trial: bool = False) -> list[Cut]:
        """Cut the model in place, so that no more than one block's new weights lie beside it.

        A trial leaves the model as it was, and returns the cuts.
        """
        cuts, home = list[Cut](), self.data.model.device  # During the pass, that would be the pass's device.
        # Work that is not saved is one of a search's many trials, so it reports no progress.
        progress = self.data.progress if self.checkpoints.folder else self.data.progress.quietly()
        edit_blocks(
            replace(self.data, progress=progress),
            lambda block: _RefitEditor(block, self, cuts if is_trial else None, home),
            self.checkpoints,
            checkpoint_name=CHECKPOINT,
            stage="Repairing",
            reads="both",
            removed=self.removed,
        )
        return cuts


@dataclass
class _RefitEditor(BlockEditor):
    refit: BlockRefit
    collected: list[Cut] | None  # A trial adds its cuts to this list, and undoes them in the model.
    home: torch.device  # where those cuts wait

    def __post_init__(self) -> None:
        self.groups = groups_in(self.block.module, self.refit.groups)
        self.emptied = [group for group in self.groups if group.consumer in self.refit.removed]
        self.cuts: dict[Group, Cut] = {}

    def edit(self) -> None:
        targets = RefitTargets(self.block, self._connections())
        for group in self.emptied:
            self._install(group, NOTHING)
        for group in self.groups:
            if group not in self.emptied:
                self.refit.before_group(group, self.block.stream)
                self._install(group, self._fit(group, targets))

    def tensors(self) -> dict[str, Tensor]:
        cuts = {str(index): self.cuts[group] for index, group in enumerate(self.groups)}
        cuts |= {f"{name}.gate": cut.gate for name, cut in cuts.items() if cut.gate}
        parts = {f"{name}.{part}": getattr(cut, part) for name, cut in cuts.items() for part in CUT_PARTS}
        return {name: tensor for name, tensor in parts.items() if tensor is not None}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        def saved(name: str) -> Cut:
            gate = saved(f"{name}.gate") if f"{name}.gate.kept" in tensors else None
            weight, shift = tensors.get(f"{name}.weight"), tensors.get(f"{name}.shift")
            return Cut(tensors[f"{name}.kept"], weight, shift, gate=gate)

        if self.block.removed_after:
            inherit_final_norm(self.block, self._connections())
        for index, group in enumerate(self.groups):
            self.refit.before_group(group, self.block.stream)
            self._install(group, saved(str(index)))

    def _install(self, group: Group, cut: Cut) -> None:
        self.cuts[group] = cut
        if self.collected is None:
            apply_cuts([group], [cut])
        else:
            self.collected.append(cut.to(self.home))
            self.block.until_advanced.enter_context(with_cuts([group], [cut]))

    def _connections(self) -> Connections:
        groups, stream = self.groups, self.block.stream
        connections = [residual_connection(stream, group.consumer, is_last=group is groups[-1]) for group in groups]
        if len(groups) > 1 and groups[-1] in self.emptied:
            previous, last = connections[-2:]
            if previous and last and last.norm is None:  # The one before then ends the block, and supplies both parts.
                connections[-2] = replace(previous, norm=None)
        pairs = zip(groups, connections, strict=True)
        return {group.consumer: connection for group, connection in pairs if group not in self.emptied}

    def _fit(self, group: Group, targets: RefitTargets) -> Cut:
        moments = gather_refit_moments(targets, consumer_of(group), MomentKind.REGRESSION, self.refit.weights)
        regression = regression_of(group, moments, self.block.stream)
        cut = least_squares(regression, self.refit.select(group, regression))
        if not isinstance(group, ChannelGroup) or group.squeeze is None:
            return cut
        # The squeeze-excitation's gates must stay about as they were, so that the consumer's fit holds.
        (moments,), _ = gather_moments(self.block.stream, [consumer_of(group.squeezing)], MomentKind.REGRESSION)
        return replace(cut, gate=least_squares(regression_of(group.squeezing, moments, self.block.stream), cut.kept))
