"""Scaling a layer's inputs for nothing: the norm or the layer that makes them takes the inverse.

Whether that keeps the block's function is found by trying it, so it needs no table of families.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.replay import Stream
from prunelab.hardware.devices import upload
from prunelab.structure.cuts import Changes, installed
from prunelab.structure.layers import is_norm
from prunelab.structure.matrices import Matrix

TOLERANCE = 0.03  # of a trial, which may be in 16 bits
WIDEST = 16.0  # factor


@dataclass(frozen=True, eq=False)
class SmoothingPair:
    producer: nn.Module
    rows: Tensor  # for each input, the row of the producer's weight that it is proportional to
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight

    def by_row(self, scales: Tensor) -> Tensor:
        """1 for the rows that make none of the inputs."""
        return scales.new_ones(len(self.producer.get_parameter("weight"))).index_copy_(0, self.rows, scales)

    def feasible(self, logs: Tensor, precision: torch.dtype) -> Tensor:
        """Scales near to these logarithms: equal where inputs share a row, and such that a norm needs no rounding."""
        weight = self.producer.get_parameter("weight").detach().float()
        sums, counts = (
            logs.new_zeros(len(weight)).index_add_(0, self.rows, each) for each in (logs, torch.ones_like(logs))
        )
        logs = (sums / counts)[self.rows]
        scales = (logs - logs.sort().values[len(logs) // 2]).exp().clamp(1 / WIDEST, WIDEST)
        if weight.dim() > 1:
            return scales
        gain = weight + self.offset
        stored = (gain / scales - self.offset).to(precision).to(self.producer.get_parameter("weight").dtype)
        return (gain / (stored.float() + self.offset)).nan_to_num(1, 1, 1)

    def changes(self, scales: Tensor) -> Changes:
        """Those that divide the inputs by `scales`."""
        by_row, weight = self.by_row(scales), self.producer.get_parameter("weight").detach()
        gain = (weight.float() + self.offset) / by_row.view(-1, *[1] * (weight.dim() - 1))
        changes: Changes = [(self.producer, "weight", (gain - self.offset).to(weight.dtype))]
        if isinstance(bias := getattr(self.producer, "bias", None), Tensor):
            changes.append((self.producer, "bias", (bias.detach() / by_row).to(bias.dtype)))
        return changes


def find_folds(trial: Stream, readers: Sequence[list[Matrix]], head_size: int | None) -> dict[Matrix, SmoothingPair]:
    """By the first of each set of layers that read one input. `trial` has a small batch at the block in hand."""
    norms = [each for each in trial.block.modules() if is_norm(each) and getattr(each, "weight", None) is not None]
    found = {}
    for earlier, layers in zip([[], *readers], readers, strict=False):
        candidates = _candidates(layers[0].weight.shape[1], _norm_before(trial, layers[0], norms), earlier, head_size)
        if fold := next((each for each in candidates if _holds(trial, each, layers)), None):
            found[layers[0]] = fold
    return found


def _norm_before(trial: Stream, layer: Matrix, norms: Sequence[nn.Module]) -> list[nn.Module]:
    """The last norm to run before the layer, if there is one."""
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in (*norms, layer.owner):
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.append(module)))
        trial.output(0)
    return called[: called.index(layer.owner)][-1:]


def _candidates(
    size: int, norms: list[nn.Module], earlier: list[Matrix], head_size: int | None
) -> Iterator[SmoothingPair]:
    inputs = torch.arange(size)
    # An up projection makes them one for one, and values once for each head that shares them.
    # A fused layer has those rows last.
    for layer in reversed([each for each in earlier if isinstance(each.owner, nn.Linear)]):
        height, heads = len(layer.weight), size // head_size if head_size else 1
        for sharing in (each for each in range(1, heads + 1) if heads % each == 0 and size // each <= height):
            made = inputs // (head_size * sharing) * head_size + inputs % head_size if head_size else inputs
            if height - size // sharing in (0, size, 2 * size, size + size // sharing):
                yield SmoothingPair(layer.owner, upload(made + height - size // sharing, layer.weight.device))
    for norm in norms:
        if (weight := norm.get_parameter("weight")).shape == (size,):
            yield from (SmoothingPair(norm, upload(inputs, weight.device), offset) for offset in (0.0, 1.0))


def _holds(trial: Stream, fold: SmoothingPair, layers: Sequence[Matrix]) -> bool:
    """Whether the layers, with their inputs scaled back, are given what they were, and the block gives what it did."""
    powers = torch.randint(
        -2, 3, (len(fold.producer.get_parameter("weight")),), generator=torch.Generator().manual_seed(0)
    )
    scales = upload(2.0**powers, fold.rows.device)[fold.rows]
    expected = _inputs_and_output(trial, layers, torch.ones_like(scales))
    with installed(fold.changes(scales)):
        got = _inputs_and_output(trial, layers, scales)
    errors = [(a - b).norm(dim=-1) / b.norm(dim=-1).clamp(min=1e-30) for a, b in zip(got, expected, strict=True)]
    return bool(torch.stack([each.mean() for each in errors]).max() < TOLERANCE)


def _inputs_and_output(trial: Stream, layers: Sequence[Matrix], scales: Tensor) -> list[Tensor]:
    seen = []

    def scaled_back(module: nn.Module, args: Any) -> Tensor:
        seen.append(args[0] * scales)
        return seen[-1].to(args[0].dtype)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.owner.register_forward_pre_hook(scaled_back))
        output = trial.output(0).float()
    return [*seen, output]
