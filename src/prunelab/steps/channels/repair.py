"""Repair without training: the consumer of the removed channels is refitted in closed form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.calibration.moments import Moments, Need, RowWeights, moments_as_is, moments_towards_dense
from prunelab.calibration.streams import each_block, streams
from prunelab.checkpoints import NOT_KEPT, Checkpoints
from prunelab.models.base import Model
from prunelab.models.channels import ChannelGroup, Cut, shift_target, with_cuts
from prunelab.models.devices import upload
from prunelab.models.layers import weight_of
from prunelab.models.matrices import Matrix
from prunelab.solvers.least_squares import Regression, fit_channels

CUT_PARTS = ("kept", "weight", "shift")


@dataclass(frozen=True)
class Pass:
    """A model, and the unlabelled batches to pass through it on a device."""

    model: Model
    batches: Sequence[Tensor]
    device: torch.device
    before_batch: Callable[[], None] = lambda: None


def blocks_of(groups: Sequence[ChannelGroup]) -> list[nn.Module]:
    return list(dict.fromkeys(group.block for group in groups))


def consumer_of(group: ChannelGroup) -> Matrix:
    return Matrix(group.name, group.consumer)


def _regression(group: ChannelGroup, moments: Moments) -> Regression:
    """It takes the sums over, and changes them."""
    gram, cross, x_mean, y_mean = (
        each.div_(moments.sums["weight"])
        for each in (moments.gram(), moments.cross(), moments.sums["x"], moments.sums["y"])
    )
    moments.sums.clear()
    dense = weight_of(group.consumer)
    if shift_target(group) is None:
        return Regression(gram, cross, x_mean * 0, y_mean * 0, dense)
    return Regression(gram.sub_(x_mean.outer(x_mean)), cross.sub_(x_mean.outer(y_mean)), x_mean, y_mean, dense)


def least_squares(regression: Regression, kept: Tensor) -> Cut:
    return Cut(kept, *fit_channels(regression, kept))


def mean_repair(group: ChannelGroup, means: Tensor, kept: Tensor) -> Cut:
    """The removed channels' mean output goes into the bias."""
    weight = weight_of(group.consumer).float()
    removed = means.to(weight.device).index_fill(0, upload(kept, weight.device), 0)
    return Cut(kept, shift=weight.reshape(len(weight), group.width, -1).sum(-1) @ removed)


def dense_regressions(data: Pass, weights: RowWeights | None = None) -> Iterator[Regression]:
    """Of each group in the dense model, one block at a time."""
    model, blocks = data.model, blocks_of(data.model.groups)
    with streams(model, blocks, data.batches, data.device, 1, data.before_batch) as (stream,):
        for index in each_block(stream):
            inside = {consumer_of(group): group for group in model.groups if group.block is blocks[index]}
            found, _ = moments_as_is(stream, list(inside), Need.REGRESSION, weights=weights, advance=True)
            while found:
                yield _regression(inside[found[0].layers[0]], found.pop(0))


@torch.no_grad()
def repair_in_order(
    data: Pass,
    choose: Callable[[int, Regression], Tensor],
    weights: RowWeights | None = None,
    checkpoints: Checkpoints = NOT_KEPT,
) -> list[Cut]:
    """Group by group: `choose` the channels, then fit so that the pruned stream, with its earlier errors, lands on
    the dense block's output. The model is left as it was. Each block is saved, and reported to the same progress."""
    model, blocks, progress = data.model, blocks_of(data.model.groups), checkpoints.progress
    cuts, home = list[Cut](), model.device

    def fitted(group: ChannelGroup, moments: Moments) -> Cut:
        regression = _regression(group, moments)
        return least_squares(regression, choose(len(cuts), regression)).to(home)

    progress.stage("Repairing", 0, len(blocks))
    with streams(model, blocks, data.batches, data.device, 2, data.before_batch) as (dense, pruned):
        for index in each_block(pruned):
            inside = [group for group in model.groups if group.block is blocks[index]]
            if saved := load_cuts(checkpoints, index):
                dense.advance()
                with with_cuts(inside, saved):
                    pruned.advance()
                cuts += saved
                continue
            readers = [[consumer_of(group)] for group in inside]
            gathered = moments_towards_dense(pruned, dense, readers, Need.REGRESSION, weights)
            with ExitStack() as undo:
                for group, moments in zip(inside, gathered, strict=True):
                    cuts.append(fitted(group, moments))
                    undo.enter_context(with_cuts([group], cuts[-1:]))
                pruned.advance()
            save_cuts(checkpoints, index, cuts[-len(inside) :])
            error = (pruned.hidden[0] - dense.hidden[0]).float().norm() / dense.hidden[0].float().norm().clamp(
                min=1e-30
            )
            progress.block(index, float(error))
            progress.stage("Repairing", index + 1, len(blocks))
    return cuts


def save_cuts(checkpoints: Checkpoints, block: int, cuts: Sequence[Cut]) -> None:
    tensors = {f"{place}.{name}": getattr(cut, name) for place, cut in enumerate(cuts) for name in CUT_PARTS}
    checkpoints.save_tensors(f"cuts-{block:04d}", tensors)


def load_cuts(checkpoints: Checkpoints, block: int) -> list[Cut]:
    tensors, _ = checkpoints.load_tensors(f"cuts-{block:04d}") or ({}, {})
    count = len(tensors) // len(CUT_PARTS)
    return [Cut(tensors[f"{n}.kept"], tensors[f"{n}.weight"], tensors[f"{n}.shift"]) for n in range(count)]
