"""Mixtures of experts under calibration: what each expert adds, and refitting those that stay.

Its products do not go through models.kernels: each expert has its own count of tokens, and oneDNN keeps memory for
every shape that it has met.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.calibration.moments import HELD_BACK_EVERY
from prunelab.calibration.replay import Stream
from prunelab.calibration.streams import CalibrationPass, each_block
from prunelab.calibration.targets import ResidualConnection, Targets, observe, residual_connection
from prunelab.checkpoints import Checkpoints
from prunelab.hardware.devices import precise_device
from prunelab.models.inputs import example_count
from prunelab.solvers.least_squares import fit_change
from prunelab.solvers.ridge import HeldBack
from prunelab.structure.experts import MoELayer


@dataclass(frozen=True)
class Routed:
    """The calibration's tokens as one mixture is given them."""

    x: Tensor
    choices: Tensor  # (tokens, top k)
    gates: Tensor

    @staticmethod
    def of(arguments: Sequence[tuple[Tensor, ...]]) -> "Routed":
        x, choices, gates = (torch.cat([each[place].flatten(0, -2) for each in arguments]) for place in range(3))
        return Routed(x, choices, gates.float())

    def by_expert(self, mixture: MoELayer) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Each expert that is reached: its number, its tokens, their gates, and its channels for them."""
        order, top = self.choices.flatten().argsort(stable=True), self.choices.shape[1]
        counts = self.choices.flatten().bincount(minlength=mixture.count).tolist()
        for expert, picks in enumerate(order.split(counts)[: mixture.count]):
            if len(picks):
                yield (
                    expert,
                    picks // top,
                    self.gates.flatten()[picks, None],
                    mixture.channels(expert, self.x[picks // top]),
                )


def routed(stream: Stream, mixture: MoELayer) -> Routed:
    return Routed.of([observe(stream, batch, mixture.consumer).arguments for batch in range(len(stream))])


def gram_of(x: Tensor) -> Tensor:
    return (x.T @ x).to(precise_device(x.device)).double()


@torch.no_grad()
def cut_in_order(
    data: CalibrationPass,
    mixtures: Sequence[MoELayer],
    choose: Callable[[MoELayer, Routed], Tensor],
    cut: Callable[[MoELayer, Tensor], None],
    checkpoints: Checkpoints,
    *,
    refits: bool,
) -> None:
    """In place, block by block: `choose` what stays and `cut` to it. With `refits`, the experts' last layers are
    then fitted so that the pruned stream, with its earlier errors, lands on the dense one."""
    progress, total = checkpoints.progress, len(data.blocks)
    progress.stage("Pruning the experts", 0, total)
    with data.streams(1 + refits) as (pruned, *dense):
        for index in each_block(pruned):
            inside = [mixture for mixture in mixtures if mixture.block is pruned.block]
            saved, _ = checkpoints.load_tensors(f"experts-{index:04d}") or ({}, {})
            connections: dict[torch.nn.Module, ResidualConnection | None] = {}
            if refits and not saved:
                connections = {
                    each.consumer: residual_connection(pruned, each.consumer, is_last=each is inside[-1])
                    for each in inside
                }
            targets, made = [Targets(pruned, each, connections) for each in dense], {}
            for place, mixture in enumerate(inside):
                kept = saved[f"{place}.kept"] if saved else choose(mixture, routed(pruned, mixture))
                cut(mixture, kept)
                made[f"{place}.kept"] = kept
                if refits and saved:
                    mixture.weight.copy_(saved[f"{place}.weight"])
                elif refits:
                    _refit(mixture, targets[0])
                    made[f"{place}.weight"] = mixture.weight
            pruned.advance()
            if made and not saved:
                checkpoints.save_tensors(f"experts-{index:04d}", made)
            if dense and not saved:
                progress.block(index, pruned.error_beside(dense[0]))
            progress.stage("Pruning the experts", index + 1, total)


def _refit(mixture: MoELayer, targets: Targets) -> None:
    """One expert after another takes on what the output still lacks on its own tokens."""
    stream = targets.pruned
    seen, parts = zip(*(targets.residual(mixture.consumer, batch) for batch in range(len(stream))), strict=True)
    tokens, residual = Routed.of([each.arguments for each in seen]), torch.cat(parts)
    is_held = _held_back([example_count(batch) for batch in stream.batches], list(map(len, parts))).to(residual.device)
    del seen, parts
    for expert, rows, gates, channels in tokens.by_expert(mixture):
        x, y, held = gates * channels.float(), residual[rows], is_held[rows].nonzero()[:, 0]
        if not 0 < len(held) < len(rows):  # too few tokens to tell a fit from learning them by heart
            continue
        gram = gram_of(x)
        held_back = HeldBack(x[held].to(gram.device), y[held].to(gram.device))
        change = fit_change(gram, (x.T @ y).to(gram.device).double(), held_back).float().to(x.device)
        mixture.weight[..., expert] += change.to(mixture.weight.dtype)
        residual[rows] = y - x @ change.T


def _held_back(examples: Sequence[int], rows: Sequence[int]) -> Tensor:
    """For each row, whether it is of a held-back example; of too few examples, whether it is among the last."""
    lengths = torch.tensor([total // count for count, total in zip(examples, rows, strict=True) for _ in range(count)])
    if len(lengths) < HELD_BACK_EVERY:
        return torch.arange(sum(rows)) >= sum(rows) - sum(rows) // HELD_BACK_EVERY
    return (torch.arange(len(lengths)) % HELD_BACK_EVERY == HELD_BACK_EVERY // 2).repeat_interleave(lengths)
