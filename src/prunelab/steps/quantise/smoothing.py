"""Smoothing: a layer's inputs are scaled at no cost, since the norm or the layer that makes them takes the inverse.

Whether that keeps the block's function is found by trying it, so it needs no table of families.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import Stream
from prunelab.hardware.devices import upload
from prunelab.structure.cuts import Changes, installed
from prunelab.structure.layers import calls_during, forward_hooks, is_norm
from prunelab.structure.matrices import Matrix

TOLERANCE = 0.03  # of a trial, which may be in 16 bits
MAX_SCALE = 16.0


@dataclass(frozen=True, eq=False)
class SmoothingPair:
    """The norm or layer that makes some layers' inputs, and so can take the inverse of their scales."""

    producer: Any  # a module with a `weight`
    rows: Tensor  # for each input, the row of the producer's weight that it is proportional to
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight.

    def by_row(self, scales: Tensor) -> Tensor:
        """Return the scale of each of the producer's rows. It is 1 for those that make none of the inputs."""
        return scales.new_ones(len(self.producer.weight)).index_copy_(0, self.rows, scales)

    def feasible(self, logs: Tensor, precision: torch.dtype) -> Tensor:
        """Return scales near to these logs: equal where inputs share a row, and such that a norm needs no rounding."""
        weight = self.producer.weight.detach().float()
        sums = logs.new_zeros(len(weight)).index_add_(0, self.rows, logs)
        counts = logs.new_zeros(len(weight)).index_add_(0, self.rows, torch.ones_like(logs))
        logs = (sums / counts)[self.rows]
        scales = (logs - logs.sort().values[len(logs) // 2]).exp().clamp(1 / MAX_SCALE, MAX_SCALE)
        if weight.dim() > 1:
            return scales
        gain = weight + self.offset
        stored = (gain / scales - self.offset).to(precision).to(self.producer.weight.dtype)
        return (gain / (stored.float() + self.offset)).nan_to_num(1, 1, 1)

    def changes(self, scales: Tensor) -> Changes:
        """Return the changes to the producer that divide the inputs by `scales`."""
        by_row = self.by_row(scales)
        weight = self.producer.weight.detach()
        gain = (weight.float() + self.offset) / by_row.view(-1, *[1] * (weight.dim() - 1))
        changes: Changes = [(self.producer, "weight", (gain - self.offset).to(weight.dtype))]
        if isinstance(bias := getattr(self.producer, "bias", None), Tensor):
            changes.append((self.producer, "bias", (bias.detach() / by_row).to(bias.dtype)))
        return changes


def find_smoothing_pairs(
    trial: Stream, readers: Sequence[list[Matrix]], head_size: int | None
) -> dict[Matrix, SmoothingPair]:
    """Return a pair for the first of each set of layers that read one input. `trial` is a small batch at the block."""
    norms = [norm for norm in trial.block.modules() if is_norm(norm) and norm._parameters.get("weight") is not None]
    pairs = {}
    for earlier, layers in zip([[], *readers], readers, strict=False):
        called = calls_during(lambda: trial.output(0), [*norms, layers[0].owner])
        last_norm = called[: called.index(layers[0].owner)][-1:]
        candidates = _candidates(layers[0].weight.shape[1], last_norm, earlier, head_size)
        if pair := next((pair for pair in candidates if _keeps_function(trial, pair, layers)), None):
            pairs[layers[0]] = pair
    return pairs


def _candidates(
    size: int, norms: list[nn.Module], earlier: list[Matrix], head_size: int | None
) -> Iterator[SmoothingPair]:
    inputs = torch.arange(size)
    heads = size // head_size if head_size else 1
    # An up projection makes them one for one, and values once for each head that shares them.
    # A fused layer has those rows last.
    for layer in reversed([matrix for matrix in earlier if isinstance(matrix.owner, nn.Linear)]):
        height = len(layer.weight)
        for sharing in (count for count in range(1, heads + 1) if heads % count == 0 and size // count <= height):
            made = inputs // (head_size * sharing) * head_size + inputs % head_size if head_size else inputs
            if height - size // sharing in (0, size, 2 * size, size + size // sharing):
                yield SmoothingPair(layer.owner, upload(made + height - size // sharing, layer.weight.device))
    for norm in norms:
        if (weight := norm.get_parameter("weight")).shape == (size,):
            yield from (SmoothingPair(norm, upload(inputs, weight.device), offset) for offset in (0.0, 1.0))


def _keeps_function(trial: Stream, pair: SmoothingPair, layers: Sequence[Matrix]) -> bool:
    """Return whether the layers, with their inputs scaled back, get what they did, and the block gives what it did."""
    height = len(pair.producer.weight)
    powers = torch.randint(-2, 3, (height,), generator=torch.Generator().manual_seed(0))
    scales = upload(2.0**powers, pair.rows.device)[pair.rows]
    expected = _inputs_and_output(trial, layers, torch.ones_like(scales))
    with installed(pair.changes(scales)):
        got = _inputs_and_output(trial, layers, scales)
    if [part.shape for part in got] != [part.shape for part in expected]:  # The tokens went to other experts.
        return False
    errors = []
    for after, before in zip(got, expected, strict=True):
        by_token = (after - before).norm(dim=-1) / before.norm(dim=-1).clamp(min=1e-30)
        errors.append(by_token.mean())
    return bool(torch.stack(errors).max() < TOLERANCE)


def _holds_matrix(module: nn.Module) -> bool:
    return any(weight.dim() > 1 for weight in module.parameters(recurse=False))


def _inputs_and_output(trial: Stream, layers: Sequence[Matrix], scales: Tensor) -> list[Tensor]:
    seen = []

    def scaled_back(module: nn.Module, args: Any) -> Tensor:
        seen.append(args[0] * scales)
        return seen[-1].to(args[0].dtype)

    def watch(module: nn.Module, args: Any) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            seen.append(args[0].float())

    # A router or a layer that is not quantised may read the same input, and hardly show in the block's output.
    readers = [layer.owner for layer in layers]
    others = [module for module in trial.block.modules() if module not in readers and _holds_matrix(module)]
    with forward_hooks(readers, scaled_back, before=True), forward_hooks(others, watch, before=True):
        output = trial.output(0).float()
    return [*seen, output]
