"""Repair without training: the consumer of the removed channels is refitted in closed form."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.errors import RunError
from prunelab.models.channels import ChannelGroup, Cut, Tensors, apply_cuts, install, shift_target
from prunelab.models.devices import precise_device, storage_for
from prunelab.models.gram import add_upper_gram, mirrored
from prunelab.models.kernels import matmul
from prunelab.models.replay import Stream
from prunelab.models.rows import input_rows, output_rows, residual_gain, through_gain
from prunelab.models.structure import weight_of

RIDGE = 1e-4  # as a share of the mean variance


@dataclass(frozen=True)
class Calibration:
    """A model and its unlabelled calibration inputs."""

    forward: Callable[[Tensor], Tensor]
    groups: Sequence[ChannelGroup]
    batches: Sequence[Tensor]
    device: torch.device
    after_batch: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Moments:
    """Of a consumer's inputs x and the outputs y wanted of it. Centred where a constant can be added to y."""

    gram: Tensor  # E[x xᵀ]
    cross: Tensor  # E[x yᵀ]
    x_mean: Tensor
    y_mean: Tensor
    dense: Tensor  # the consumer's weight; a convolution has several inputs for each channel

    @property
    def taps(self) -> int:
        return self.dense[0, 0].numel()

    def regularised(self, inputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Gram and cross moments of these inputs, with a ridge that pulls towards the dense weight, not to zero."""
        ridge, rows = RIDGE * self.gram.diagonal().mean().clamp(min=1e-30), slice(None) if inputs is None else inputs
        gram = self.gram.clone() if inputs is None else self.gram[inputs[:, None], inputs]
        gram.diagonal().add_(ridge)
        return gram, self.cross[rows] + ridge * self.dense.flatten(1).T.to(gram)[rows]


class MomentSums:
    def __init__(self, group: ChannelGroup) -> None:
        self.group, self.sums = group, list[Tensor]()

    def add(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        root = torch.ones_like(x[:, :1]) if weights is None else weights.to(x.device)[:, None].sqrt()
        x, y = x * root, y * root
        if not self.sums:
            inputs, outputs = x.shape[1], y.shape[1]
            shapes = [(), (inputs, inputs), (inputs, outputs), (inputs,), (outputs,)]
            self.sums = [torch.zeros(shape, dtype=torch.float64, device=precise_device(x.device)) for shape in shapes]
        weight, gram, *others = self.sums
        add_upper_gram(gram, x)
        parts = [root.square().sum(), matmul(x.T, y), root[:, 0] @ x, root[:, 0] @ y]
        for total, part in zip((weight, *others), parts, strict=True):
            total += part.to(total)

    def moments(self) -> Moments:
        upper, cross, x_mean, y_mean = (total / self.sums[0] for total in self.sums[1:])
        gram = mirrored(upper)
        if not (gram.isfinite().all() and cross.isfinite().all()):
            raise RunError(f"The activations at {self.group.name} are not finite. Try --dtype float32.")
        dense = weight_of(self.group.consumer)
        if shift_target(self.group) is None:
            return Moments(gram, cross, x_mean * 0, y_mean * 0, dense)
        return Moments(gram - x_mean.outer(x_mean), cross - x_mean.outer(y_mean), x_mean, y_mean, dense)


def _without_bias(module: nn.Module, rows: Tensor) -> Tensor:
    bias = getattr(module, "bias", None)
    return rows if bias is None else rows - bias.float()


def least_squares(moments: Moments, kept: Tensor) -> Cut:
    inputs = (kept[:, None] * moments.taps + torch.arange(moments.taps)).flatten().to(moments.gram.device)
    weight = torch.linalg.solve(*moments.regularised(inputs)).T
    shift = moments.y_mean - weight @ moments.x_mean[inputs]
    return Cut(kept, weight.float().reshape(len(weight), len(kept), *moments.dense.shape[2:]), shift.float())


def mean_repair(group: ChannelGroup, means: Tensor, kept: Tensor) -> Cut:
    """The removed channels' mean output goes into the bias."""
    weight = weight_of(group.consumer).float()
    removed = means.to(weight.device).index_fill(0, kept.to(weight.device), 0)
    return Cut(kept, shift=weight.reshape(len(weight), group.width, -1).sum(-1) @ removed)


@torch.no_grad()
def dense_moments(calibration: Calibration, weights: Sequence[Sequence[Tensor]] | None = None) -> list[Moments]:
    """Every group's moments in the dense model, from one pass. `weights` has one for each row of each batch."""
    sums = [MomentSums(group) for group in calibration.groups]

    def record(index: int, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        wanted = _without_bias(module, output_rows(module, output))
        sums[index].add(input_rows(module, args[0]), wanted, weights[index][batch] if weights else None)

    with ExitStack() as hooks:
        for index, group in enumerate(calibration.groups):
            hooks.enter_context(group.consumer.register_forward_hook(partial(record, index)))
        for batch in range(len(calibration.batches)):
            calibration.forward(calibration.batches[batch].to(calibration.device))
            calibration.after_batch()
    return [each.moments() for each in sums]


@torch.no_grad()
def refit_in_order(
    calibration: Calibration,
    choose: Callable[[int, Moments], Tensor],
    weights: Sequence[Sequence[Tensor]] | None = None,
    on_block: Callable[[list[Cut], float], None] = lambda cuts, error: None,
    finished: Sequence[Cut] = (),
) -> list[Cut]:
    """Group by group: `choose` the channels, then fit so that the pruned stream, with its earlier errors, lands on
    the dense block's output. The model is left as it was. `finished` are the cuts that `on_block` last got."""
    groups, device = calibration.groups, calibration.device
    blocks = list(dict.fromkeys(group.block for group in groups))
    storage = storage_for(8 * sum(batch.nbytes for batch in calibration.batches), device)
    dense, pruned = (Stream(calibration.forward, blocks, calibration.batches, device, storage) for _ in range(2))
    cuts: list[Cut] = []
    undo: Tensors = []
    try:
        for _, members in groupby(groups, key=lambda group: group.block):
            inside = list(members)
            if earlier := finished[len(cuts) : len(cuts) + len(inside)]:
                dense.advance(calibration.after_batch)
                cuts += earlier
                undo = apply_cuts(inside, earlier) + undo
                pruned.advance(calibration.after_batch)
                continue
            gain = residual_gain(pruned, inside[-1].consumer)
            targets = _advance_recording(dense, inside[:-1] if gain is not None else inside, calibration, storage)
            for group in inside:
                sums = MomentSums(group)
                for batch in range(len(pruned)):
                    x, y, block_output = _observe(pruned, batch, group.consumer)
                    if gain is not None and group is inside[-1]:
                        missing = dense.hidden[batch].to(device).float() - block_output.float()
                        wanted = y + through_gain(group.consumer, missing, gain)
                    else:
                        wanted = targets[group.consumer][batch].to(device)
                    row_weights = weights[len(cuts)][batch] if weights else None
                    sums.add(x, _without_bias(group.consumer, wanted), row_weights)
                    calibration.after_batch()
                moments = sums.moments()
                cuts.append(least_squares(moments, choose(len(cuts), moments)))
                undo = apply_cuts([group], cuts[-1:]) + undo
            pruned.advance(calibration.after_batch)
            error = (pruned.hidden[0] - dense.hidden[0]).float().norm() / dense.hidden[0].float().norm()
            on_block(cuts, float(error))
    finally:
        install(undo)
    return cuts


def _advance_recording(
    stream: Stream, groups: Sequence[ChannelGroup], calibration: Calibration, storage: torch.device
) -> dict[nn.Module, list[Tensor]]:
    outputs: dict[nn.Module, list[Tensor]] = {group.consumer: [] for group in groups}

    def record(module: nn.Module, args: Any, output: Tensor) -> None:
        outputs[module].append(output_rows(module, output).to(storage, copy=True))

    with ExitStack() as hooks:
        for consumer in outputs:
            hooks.enter_context(consumer.register_forward_hook(record))
        stream.advance(calibration.after_batch)
    return outputs


def _observe(stream: Stream, batch: int, consumer: nn.Module) -> tuple[Tensor, Tensor, Tensor]:
    seen = []

    def record(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        seen.extend([input_rows(module, args[0]), output_rows(module, output).clone()])

    with consumer.register_forward_hook(record):
        block_output = stream.output(batch)
    return seen[0], seen[1], block_output
