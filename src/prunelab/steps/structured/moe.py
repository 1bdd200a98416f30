"""Mixtures of experts (MoE) under calibration: what each expert adds, cutting their channels, and refitting them.

The products here do not go through hardware.kernels: each expert has its own count of tokens, and oneDNN keeps memory
for every shape that it has met.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.calibration.block_loop import BlockEditor, edit_blocks
from prunelab.calibration.moments import VALIDATION_EVERY
from prunelab.calibration.replay import Stream
from prunelab.calibration.targets import RefitTargets, observe, residual_connection
from prunelab.hardware.devices import precise_device
from prunelab.models.base import Model
from prunelab.models.inputs import example_count
from prunelab.solvers.least_squares import Regression, ValidationRows, fit_change
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.scorers import random_scores
from prunelab.steps.structured.selection import best_channels
from prunelab.structure.cuts import Changes, Cut, Group, install
from prunelab.structure.experts import MoELayer

CHANNEL_METHODS = ("reconstruct", "magnitude", "random")  # that can cut the channels inside experts


@dataclass(frozen=True)
class Routed:
    """The calibration's tokens as one MoE layer is given them."""

    x: Tensor
    choices: Tensor  # (tokens, top k)
    gates: Tensor

    @staticmethod
    def of(arguments: Sequence[tuple[Tensor, ...]]) -> "Routed":
        x, choices, gates = (torch.cat([batch[place].flatten(0, -2) for batch in arguments]) for place in range(3))
        return Routed(x, choices, gates.float())

    def by_expert(self, layer: MoELayer) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Yield each expert that is reached: its number, its tokens, their gates, and its channels for them."""
        order, top_k = self.choices.flatten().argsort(stable=True), self.choices.shape[1]
        counts = self.choices.flatten().bincount(minlength=layer.count).tolist()
        for expert, picks in enumerate(order.split(counts)[: layer.count]):
            if len(picks):
                tokens = picks // top_k
                yield expert, tokens, self.gates.flatten()[picks, None], layer.channels(expert, self.x[tokens])


Select = Callable[[MoELayer, Routed | None], Tensor]  # returns the experts or channels that stay
Change = Callable[[MoELayer, Tensor], Changes]  # returns the changes that leave only those


def cut_moe_layers(
    model: Model, inputs: StepInputs, select: Select, change: Change, *, reads_data: bool, refits: bool
) -> None:
    """Cut each MoE layer in place. With `refits`, the experts' last layers are then fitted so that the pruned
    activations match the original's."""
    if not reads_data:
        for layer in model.moe_layers:
            install(change(layer, select(layer, None)))
        return
    edit_blocks(
        inputs.calibration_pass(model, inputs.calibration().batch_size),
        lambda block: _MoEEditor(
            block, [layer for layer in model.moe_layers if layer.block is block.module], select, change
        ),
        inputs.checkpoints,
        checkpoint_name="experts-{:04d}",
        stage="Pruning the experts",
        reads="both" if refits else "edited",
    )


@dataclass
class _MoEEditor(BlockEditor):
    layers: list[MoELayer]
    select: Select
    change: Change

    def edit(self) -> None:
        stream, targets = self.block.stream, None
        if self.block.original is not None:
            consumers = [layer.consumer for layer in self.layers]
            connections = {last: residual_connection(stream, last, is_last=last is consumers[-1]) for last in consumers}
            targets = RefitTargets(self.block, connections)
        self._tensors = {}
        for place, layer in enumerate(self.layers):
            self._tensors[f"{place}.kept"] = kept = self.select(layer, _routed(stream, layer))
            install(self.change(layer, kept))
            if targets:
                _refit(layer, stream, targets)
                self._tensors[f"{place}.weight"] = layer.weight

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for place, layer in enumerate(self.layers):
            install(self.change(layer, tensors[f"{place}.kept"]))
            if self.block.original is not None:
                layer.weight.copy_(tensors[f"{place}.weight"])


def _routed(stream: Stream, layer: MoELayer) -> Routed:
    return Routed.of([observe(stream, batch, layer.consumer).arguments for batch in range(len(stream))])


def _gram(x: Tensor) -> Tensor:
    return (x.T @ x).to(precise_device(x.device)).double()


def _refit(layer: MoELayer, stream: Stream, targets: RefitTargets) -> None:
    """Fit one expert after another to what the output still lacks on its own tokens."""
    observed, parts = zip(*(targets.residual(layer.consumer, batch) for batch in range(len(stream))), strict=True)
    tokens, residual = Routed.of([batch.arguments for batch in observed]), torch.cat(parts)
    is_held = _is_held_back(list(map(example_count, stream.batches)), list(map(len, parts))).to(residual.device)
    del observed, parts
    for expert, rows, gates, channels in tokens.by_expert(layer):
        held = is_held[rows].nonzero()[:, 0]
        if not 0 < len(held) < len(rows):  # There are too few tokens to tell a fit from overfitting.
            continue
        x, y = gates * channels.float(), residual[rows]
        gram = _gram(x)
        validation_rows = ValidationRows(x[held].to(gram.device), y[held].to(gram.device))
        cross = (x.T @ y).to(gram.device).double()
        change = fit_change(gram, cross, validation_rows).float().to(x.device)
        layer.weight[..., expert] += change.to(layer.weight.dtype)
        residual[rows] = y - x @ change.T


def _is_held_back(examples: Sequence[int], rows: Sequence[int]) -> Tensor:
    """Mark the rows of held-back examples, given each batch's counts. Of too few examples, mark the last rows."""
    lengths = torch.tensor([total // count for count, total in zip(examples, rows, strict=True) for _ in range(count)])
    if len(lengths) < VALIDATION_EVERY:
        return torch.arange(sum(rows)) >= sum(rows) - sum(rows) // VALIDATION_EVERY
    return (torch.arange(len(lengths)) % VALIDATION_EVERY == VALIDATION_EVERY // 2).repeat_interleave(lengths)


def cut_expert_channels(
    model: Model, inputs: StepInputs, method: str, widths: Mapping[Group, int], *, refits: bool
) -> None:
    """Cut the channels inside experts. Each expert of a layer keeps as many as the others, but its own."""

    def select(layer: MoELayer, tokens: Routed | None) -> Tensor:
        scores = (
            random_scores(inputs.seed, layer, layer.count, layer.width) if method == "random" else _magnitudes(layer)
        )
        kept = scores.topk(widths[layer]).indices.sort().values
        if tokens and method == "reconstruct":  # An expert that no token reaches has only its weights to go by.
            for expert, _, gates, channels in tokens.by_expert(layer):
                gram, weight = _gram(gates * channels.float()), layer.weight[..., expert]
                no_mean = gram.new_zeros(1)
                regression = Regression(gram, gram @ weight.T.to(gram.device).double(), no_mean, no_mean, weight)
                kept[expert] = best_channels(regression, torch.eye(len(weight)), widths[layer])
        return kept

    reads_data = refits or method == "reconstruct"
    cut_moe_layers(
        model, inputs, select, lambda layer, kept: layer.changes(Cut(kept)), reads_data=reads_data, refits=refits
    )


def _magnitudes(layer: MoELayer) -> Tensor:
    rows = layer.rows_of(torch.arange(layer.width)[:, None])
    squares = torch.stack([layer.first_weight(expert).float().square().sum(1) for expert in range(layer.count)])
    return squares.cpu()[:, rows].sum(-1)
