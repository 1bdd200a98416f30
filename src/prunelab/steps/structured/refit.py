"""Repair without training: the layers that read what was removed are refitted in closed form, block by block."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
from torch import Tensor, nn

from prunelab.calibration.moments import Moments, Need, RowWeights, moments_as_is, moments_towards
from prunelab.calibration.replay import Stream
from prunelab.calibration.streams import CalibrationPass, each_block
from prunelab.calibration.targets import ResidualConnection, Targets, residual_connection
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.hardware.devices import upload
from prunelab.models.base import Model
from prunelab.solvers.least_squares import Regression, fit_channels
from prunelab.solvers.ridge import HeldBack
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Cut, Group, apply_cuts, shift_target, with_cuts
from prunelab.structure.matrices import Matrix

CUT_PARTS = ("kept", "weight", "shift")
NOTHING = Cut(torch.arange(0))
Choose = Callable[[Group, Regression], Tensor]  # the units that a group keeps


def blocks_of(groups: Sequence[Group]) -> list[nn.Module]:
    return list(dict.fromkeys(group.block for group in groups))


def consumer_of(group: Group) -> Matrix:
    return Matrix(group.name, group.consumer)


def repaired_tensors(model: Model, groups: Sequence[Group]) -> set[str]:
    shifted = [target[0] for group in groups if (target := shift_target(group))]
    return model.tensor_names([*(group.consumer for group in groups), *shifted])


def keep_all(group: Group, regression: Regression) -> Tensor:
    return torch.arange(group.width)


def regression_of(group: Group, moments: Moments) -> Regression:
    """It takes the sums over, and changes them."""
    total, held = moments.sums["weight"], moments.held_back()
    gram, cross, x_mean, y_mean = (
        each.div_(total) for each in (moments.gram(), moments.cross(), moments.sums["x"], moments.sums["y"])
    )
    moments.sums.clear()
    if shift_target(group) is None:
        x_mean, y_mean = x_mean * 0, y_mean * 0
    rows = None
    if held is not None:
        x, y, roots = (each.to(gram.device) for each in held)
        scale = total.rsqrt().float()
        rows = HeldBack((x - roots * x_mean.float()).mul_(scale), (y - roots * y_mean.float()).mul_(scale))
    return Regression(
        gram.addr_(x_mean, x_mean, alpha=-1), cross.addr_(x_mean, y_mean, alpha=-1), x_mean, y_mean, group.weight, rows
    )


def least_squares(regression: Regression, kept: Tensor) -> Cut:
    return Cut(kept, *fit_channels(regression, kept))


def mean_repair(group: Group, means: Tensor, kept: Tensor) -> Cut:
    """The removed channels' mean output goes into the bias."""
    weight = group.weight.float()
    removed = means.to(weight.device).index_fill(0, upload(kept, weight.device), 0)
    return Cut(kept, shift=weight.reshape(len(weight), group.width, -1).sum(-1) @ removed)


def dense_regressions(
    data: CalibrationPass, groups: Sequence[Group], weights: RowWeights | None = None
) -> Iterator[Regression]:
    """Of each group in the model as it is, one block at a time."""
    with data.streams(1) as (stream,):
        for _ in each_block(stream):
            inside = {consumer_of(group): group for group in groups_in(stream.block, groups)}
            found, _ = moments_as_is(stream, list(inside), Need.REGRESSION, weights=weights, advance=True)
            while found:
                yield regression_of(inside[found[0].layers[0]], found.pop(0))


def groups_in(block: nn.Module, groups: Sequence[Group]) -> list[Group]:
    modules = set(block.modules())
    return [group for group in groups if group.consumer in modules]


@dataclass
class BlockRefit:
    """Group by group: `choose` the units, then fit so that the pruned stream, with its earlier errors, lands on the
    dense one. Each block is saved, and reported to the checkpoints' progress."""

    data: CalibrationPass
    groups: Sequence[Group]  # in the order that the model computes them
    choose: Choose = keep_all
    weights: RowWeights | None = None
    checkpoints: Checkpoints = NOT_KEPT
    emptied: Container[Group] = ()  # sublayers that go whole
    skipped: Container[nn.Module] = ()  # blocks that the caller will remove
    before_block: Callable[[Stream], None] = lambda _: None  # may change it for good, once its targets are known
    before_group: Callable[[Group], None] = lambda _: None  # the same, as its turn comes
    _cuts: list[Cut] | None = field(default=None, init=False)

    def cuts(self) -> list[Cut]:
        """The model is left as it was."""
        self._cuts = []
        self._run()
        return self._cuts

    def apply(self) -> None:
        """In place, so that no more than one block's new weights lie beside the model."""
        self._cuts = None
        self._run()

    @torch.no_grad()
    def _run(self) -> None:
        blocks, progress, home = self.data.blocks, self.checkpoints.progress, self.data.model.device
        progress.stage("Repairing", 0, len(blocks))
        with self.data.streams(2) as (dense, pruned):
            for index in each_block(pruned):
                if blocks[index] in self.skipped:
                    pruned.skip()
                    continue
                inside = groups_in(blocks[index], self.groups)
                beyond = list(takewhile(lambda block: block in self.skipped, blocks[index + 1 :]))
                saved = _load_cuts(self.checkpoints, index, inside)
                with ExitStack() as undo:
                    cuts = self._block(pruned, dense, inside, beyond, saved, undo)
                    pruned.advance()
                if self._cuts is not None:
                    self._cuts += [cut.to(home) for cut in cuts]
                if saved is None:
                    _save_cuts(self.checkpoints, index, cuts)
                    progress.block(index, pruned.error_beside(dense))
                progress.stage("Repairing", index + 1, len(blocks))

    def _block(
        self,
        pruned: Stream,
        dense: Stream,
        inside: list[Group],
        beyond: list[nn.Module],
        saved: list[Cut] | None,
        undo: ExitStack,
    ) -> list[Cut]:
        def make(group: Group, cut: Cut) -> Cut:
            apply_cuts([group], [cut]) if self._cuts is None else undo.enter_context(with_cuts([group], [cut]))
            return cut

        connections = self._connections(pruned, inside) if saved is None or beyond else {}
        targets = Targets(pruned, dense, connections, beyond)
        if targets.norm_taken_over:  # it is now given what the last removed block's was
            targets.norm_taken_over[0].load_state_dict(targets.norm_taken_over[1].state_dict())
        self.before_block(pruned)
        emptied = [group for group in inside if group in self.emptied and saved is None]
        gone, cuts = {group.consumer: make(group, NOTHING) for group in emptied}, []
        for place, group in enumerate(inside):
            self.before_group(group)
            cuts.append(
                gone.get(group.consumer) or make(group, saved[place] if saved else self._fitted(group, targets))
            )
        return cuts

    def _connections(self, stream: Stream, inside: list[Group]) -> dict[nn.Module, ResidualConnection | None]:
        found = [residual_connection(stream, group.consumer, is_last=group is inside[-1]) for group in inside]
        if len(inside) > 1 and inside[-1] in self.emptied and found[-2] and found[-1] and found[-1].norm is None:
            found[-2] = replace(found[-2], norm=None)  # it now ends the block, and takes on what the last one added
        return {group.consumer: each for group, each in zip(inside, found, strict=True) if group not in self.emptied}

    def _fitted(self, group: Group, targets: Targets) -> Cut:
        regression = regression_of(group, moments_towards(targets, consumer_of(group), Need.REGRESSION, self.weights))
        cut = least_squares(regression, self.choose(group, regression))
        if not isinstance(group, ChannelGroup) or group.squeeze is None:
            return cut
        # The gates stay about as they were, so that the consumer's fit holds.
        (moments,), _ = moments_as_is(targets.pruned, [consumer_of(group.squeezing)], Need.REGRESSION)
        return replace(cut, gate=least_squares(regression_of(group.squeezing, moments), cut.kept))


def _save_cuts(checkpoints: Checkpoints, block: int, cuts: Sequence[Cut]) -> None:
    named = {str(place): cut for place, cut in enumerate(cuts)}
    named |= {f"{name}.gate": cut.gate for name, cut in named.items() if cut.gate}
    tensors = {f"{name}.{part}": getattr(cut, part) for name, cut in named.items() for part in CUT_PARTS}
    checkpoints.save_tensors(f"cuts-{block:04d}", {name: each for name, each in tensors.items() if each is not None})


def _load_cuts(checkpoints: Checkpoints, block: int, groups: Sequence[Group]) -> list[Cut] | None:
    def cut(name: str) -> Cut:
        gate = cut(f"{name}.gate") if f"{name}.gate.kept" in tensors else None
        return Cut(tensors[f"{name}.kept"], tensors.get(f"{name}.weight"), tensors.get(f"{name}.shift"), gate=gate)

    tensors, _ = checkpoints.load_tensors(f"cuts-{block:04d}") or ({}, {})
    return [cut(str(place)) for place in range(len(groups))] if tensors else None
