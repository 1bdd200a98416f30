"""Plain importance scores, one for each channel. Higher means keep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.calibration.batches import Calibration
from prunelab.calibration.gradients import each_gradient
from prunelab.errors import RunError
from prunelab.files import seed_from
from prunelab.hardware.devices import storage_for
from prunelab.models.base import Model
from prunelab.progress import Progress
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Group
from prunelab.structure.layers import channel_axis, forward_hooks, is_transposed, weight_of

Scores = list[np.ndarray]
Losses = Callable[[], Iterable[Tensor]]  # runs the calibration batches, and yields the summed loss of each
WITHOUT_DATA = ("random", "magnitude")


def calibration_losses(model: Model, calibration: Calibration, size: int, progress: Progress) -> Iterator[Tensor]:
    for batch in calibration.batches(size):
        progress.check_stop()
        yield batch.loss(model.logits(batch.inputs))


def calibration_outputs(model: Model, calibration: Calibration, size: int, progress: Progress) -> Iterator[Tensor]:
    for batch in calibration.input_batches(size):
        progress.check_stop()
        yield model.logits(batch)


def random_scores(seed: int, group: Group, *shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed_from(seed, group.name)).random(shape))


def channel_scores(name: str, groups: Sequence[ChannelGroup], losses: Losses, seed: int = 0) -> Scores:
    if name == "random":
        rng = np.random.default_rng(seed)
        return [rng.random(group.width) for group in groups]
    if name == "magnitude":
        scores = [_row_norms(group, weight_of) for group in groups]
    elif name == "gradient":
        scores = _gradient_norms(groups, losses)
    elif name == "variance":
        scores = [variance for _, variance in activation_moments(groups, losses)]
    else:
        scores = taylor(groups, losses, {"taylor": torch.abs, "fisher": torch.square}[name])
    return as_scores(name, groups, scores)


def as_scores(name: str, groups: Sequence[Group], layers: Sequence[Tensor]) -> Scores:
    scores = [layer.float().cpu().numpy() for layer in layers]
    for group, layer in zip(groups, scores, strict=True):
        if not np.isfinite(layer).all():
            raise RunError(f"The {name} scores at {group.name} are not finite. Try --dtype float32.")
    return scores


def _gradient_norms(groups: Sequence[ChannelGroup], losses: Losses) -> list[Tensor]:
    weights = {module: module.get_parameter("weight") for group in groups for module in group.producers}
    size = sum(4 * weight.numel() for weight in weights.values())
    storage = storage_for(size, groups[0].weight.device)
    sums = [torch.zeros(weight.shape, device=storage) for weight in weights.values()]

    def add(number: int, part: Tensor) -> None:
        sums[number] += part.to(sums[number].device)

    with each_gradient(list(weights.values()), add):
        for loss in losses():
            loss.backward()
    upright = {module: total.T if is_transposed(module) else total for module, total in zip(weights, sums, strict=True)}
    return [_row_norms(group, upright.__getitem__) for group in groups]


def activation_moments(groups: Sequence[ChannelGroup], losses: Losses) -> list[tuple[Tensor, Tensor]]:
    """Return the mean and the variance of each group's channels."""
    parts: dict[nn.Module, list[tuple[int, Tensor, Tensor]]] = {group.consumer: [] for group in groups}

    def record(consumer: nn.Module, args: tuple[Any, ...]) -> None:
        rows = args[0].movedim(channel_axis(consumer), -1).flatten(0, -2).float()
        parts[consumer].append((len(rows), rows.mean(0), rows.var(0, correction=0)))

    with torch.no_grad(), forward_hooks(parts, record, before=True):
        for _ in losses():
            pass
    moments = []
    for batches in parts.values():
        total = sum(count for count, _, _ in batches)
        overall = torch.stack([count / total * mean for count, mean, _ in batches]).sum(0)
        variances = [count / total * (variance + (mean - overall) ** 2) for count, mean, variance in batches]
        moments.append((overall, torch.stack(variances).sum(0)))
    return moments


def gated(groups: Sequence[Group], gate_of: Callable[[int, Tensor], Tensor]) -> AbstractContextManager[None]:
    """Multiply each group's units by `gate_of(index, hidden)`, of shape (examples or 1, units)."""
    indices = {group.consumer: index for index, group in enumerate(groups)}

    def multiply(consumer: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor]:
        hidden = args[0].movedim(channel_axis(consumer), -1)
        gate = gate_of(indices[consumer], hidden)
        if (size := hidden.shape[-1] // gate.shape[1]) > 1:  # A head is several channels.
            gate = gate[..., None].expand(-1, -1, size).flatten(1)
        gate = gate.view(len(gate), *[1] * (hidden.dim() - 2), -1)
        return ((hidden * gate).to(hidden.dtype).movedim(-1, channel_axis(consumer)),)

    return forward_hooks(indices, multiply, before=True)


def taylor(groups: Sequence[Group], losses: Losses, transform: Callable[[Tensor], Tensor] = torch.abs) -> list[Tensor]:
    """Return Σ |∂L/∂gate|, taken for each example so that signs do not cancel (Molchanov et al., 2017).

    With `torch.square` as the transform, this is the empirical Fisher's diagonal (Theis et al., 2018).
    """
    gates: dict[int, Tensor] = {}

    def fresh_gate(index: int, hidden: Tensor) -> Tensor:
        gates[index] = torch.ones(len(hidden), groups[index].width, device=hidden.device, requires_grad=True)
        return gates[index]

    totals: list[Any] = [0] * len(groups)
    with torch.enable_grad(), gated(groups, fresh_gate):
        for loss in losses():
            parts = torch.autograd.grad(loss, list(gates.values()), materialize_grads=True)
            totals = [total + transform(part).sum(0) for total, part in zip(totals, parts, strict=True)]
    return totals


def _row_norms(group: ChannelGroup, tensor_of: Callable[[nn.Module], Tensor]) -> Tensor:
    rows = [group.per_channel(tensor_of(producer)).float() for producer in group.producers]
    return torch.cat(rows, dim=1).norm(dim=1)
