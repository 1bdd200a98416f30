"""Pruning MoE layers, and refitting what stays. Step `experts` removes whole experts, and `channels` their channels.

The products here do not go through hardware.kernels: each expert has its own count of tokens, and oneDNN keeps memory
for every shape that it has met.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.calibration.block_loop import BlockEditor, edit_blocks
from prunelab.calibration.moments import VALIDATION_EVERY
from prunelab.calibration.replay import Stream, require_replay
from prunelab.calibration.targets import RefitTargets, observe, residual_connection
from prunelab.errors import InputError
from prunelab.hardware.devices import precise_device
from prunelab.hardware.disk_tensors import loaded
from prunelab.models.base import Model
from prunelab.models.configs import Edits, settings_named, shapes_of
from prunelab.models.inputs import example_count
from prunelab.results.prune import StepResult
from prunelab.solvers.least_squares import Regression, ValidationRows, fit_change
from prunelab.specs.steps import ExpertsSpec
from prunelab.steps.base import Scope, Step, StepInputs
from prunelab.steps.structured.refit import groups_in
from prunelab.steps.structured.scorers import random_scores
from prunelab.steps.structured.selection import best_channels
from prunelab.structure.cuts import Changes, Cut, Group, install, installed, resized
from prunelab.structure.experts import COUNTS_EXPERTS, MoELayer, router_groups
from prunelab.structure.layers import suppress_failure

CHANNEL_METHODS = ("reconstruct", "magnitude", "random")  # that can cut the channels inside experts


@dataclass(frozen=True)
class Routed:
    """The calibration's tokens as one MoE layer is given them."""

    x: Tensor
    choices: Tensor  # (tokens, top k)
    gates: Tensor

    @staticmethod
    def of(arguments: Sequence[tuple[Tensor, ...]]) -> "Routed":
        x, choices, gates = (torch.cat([batch[index].flatten(0, -2) for batch in arguments]) for index in range(3))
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
    """Cut each MoE layer in place. With `refits`, then fit the experts' last layers to the original's activations."""
    if not reads_data:
        for layer in model.moe_layers:
            install(change(layer, select(layer, None)))
        return
    edit_blocks(
        inputs.calibration_pass(model, inputs.calibration().batch_size),
        lambda block: _MoEEditor(block, groups_in(block.module, model.moe_layers), select, change),
        inputs.checkpoints,
        checkpoint_name="experts-{:04d}",
        stage="Pruning the experts",
        reads="both" if refits else "edited",
        divides=False,  # Its editor works on the tokens themselves, and not on sums over them.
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
        for index, layer in enumerate(self.layers):
            tokens = Routed.of([observe(stream, batch, layer.consumer).arguments for batch in range(len(stream))])
            self._tensors[f"{index}.kept"] = kept = self.select(layer, tokens)
            del tokens  # The refit gathers them again.
            install(self.change(layer, kept))
            if targets:
                _refit(layer, stream, targets)
                self._tensors[f"{index}.weight"] = loaded(layer.weight)

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for index, layer in enumerate(self.layers):
            install(self.change(layer, tensors[f"{index}.kept"]))
            if self.block.original is not None:
                layer.weight.copy_(tensors[f"{index}.weight"])


def _gram(x: Tensor) -> Tensor:
    return (x.T @ x).to(precise_device(x.device)).double()


def _refit(layer: MoELayer, stream: Stream, targets: RefitTargets) -> None:
    """Fit one expert after another to what the output still lacks on its own tokens."""
    observed, parts = zip(*(targets.residual(layer.consumer, batch) for batch in range(len(stream))), strict=True)
    tokens = Routed.of([batch.arguments for batch in observed])
    residual = torch.cat(parts)
    is_validation = _validation_mask(stream, list(map(len, parts))).to(residual.device)
    del observed, parts
    for expert, rows, gates, channels in tokens.by_expert(layer):
        held_out = is_validation[rows].nonzero()[:, 0]
        if not 0 < len(held_out) < len(rows):  # There are too few tokens to tell a fit from overfitting.
            continue
        x, y = gates * channels.float(), residual[rows]
        gram = _gram(x)
        validation_rows = ValidationRows(x[held_out].to(gram.device), y[held_out].to(gram.device))
        cross = (x.T @ y).to(gram.device).double()
        change = fit_change(gram, cross, validation_rows).float().to(x.device)
        layer.weight[..., expert] += change.to(layer.weight.dtype)
        residual[rows] = y - x @ change.T


def _validation_mask(stream: Stream, rows: Sequence[int]) -> Tensor:
    """Mark the rows of the validation examples, given each batch's count. Of too few, mark the last rows."""
    examples = map(example_count, stream.batches)
    lengths = torch.tensor([total // count for count, total in zip(examples, rows, strict=True) for _ in range(count)])
    if len(lengths) < VALIDATION_EVERY:
        return torch.arange(sum(rows)) >= sum(rows) - sum(rows) // VALIDATION_EVERY
    return (torch.arange(len(lengths)) % VALIDATION_EVERY == VALIDATION_EVERY // 2).repeat_interleave(lengths)


def cut_expert_channels(
    model: Model, inputs: StepInputs, method: str, widths: Mapping[Group, int], *, refits: bool
) -> None:
    """Cut the channels inside experts. Each expert of a layer keeps as many as the others, but its own."""

    def select(layer: MoELayer, tokens: Routed | None) -> Tensor:
        is_random = method == "random"
        scores = random_scores(inputs.seed, layer, layer.count, layer.width) if is_random else _magnitudes(layer)
        kept = scores.topk(widths[layer]).indices.sort().values
        if tokens and method == "reconstruct":  # An expert that no token reaches has only its weights to go by.
            for expert, _, gates, channels in tokens.by_expert(layer):
                gram = _gram(gates * channels.float())
                weight = layer.weight[..., expert]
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


def expert_scores(layer: MoELayer, tokens: Routed, method: str) -> Tensor:
    """Score each expert by gate × the norm of its output.

    `reap` takes the mean over the tokens routed there (Lasby et al., 2025). The other methods take the sum of squares,
    which is what the expert explains of the layer's output.
    """
    scores = tokens.gates.new_zeros(layer.count)
    for expert, _, gates, channels in tokens.by_expert(layer):
        added = gates[:, 0] * layer.output(expert, channels).float().norm(dim=1)
        scores[expert] = added.mean() if method == "reap" else added.square().sum()
    return scores.cpu()


class ExpertsStep(Step[ExpertsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        layers, name = model.moe_layers, type(model.module).__name__
        if len({layer.count for layer in layers}) != 1:
            raise InputError(f"{name} has no mixture of experts in a form that can be cut. Try --structure channels.")
        if self.spec.reads_data:
            require_replay(model, remedy="Use --method random, with --repair none.")
        count = self._count(model)
        if _config_edits(model, count) is None or not _runs_with(model, count):
            raise InputError(
                f"{name} does not run with {count} of its {layers[0].count} experts. Try a lower sparsity."
            )
        return Scope(model.tensor_names([module for layer in layers for module, _, _ in layer.tensors_by_expert()]))

    @property
    def estimated_as(self) -> str | None:
        return "reconstruct" if self.spec.reads_data else None

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        return {"disk": sum(layer.weight.nbytes for layer in model.moe_layers)} if self.spec.refits else {}

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, before, count = self.spec, model.moe_layers[0].count, self._count(model)
        edits = _config_edits(model, count)
        assert edits is not None

        def select(layer: MoELayer, tokens: Routed | None) -> Tensor:
            if tokens is None or spec.method == "random":
                return _best_experts(model, random_scores(self.inputs.seed, layer, before), count)
            return _best_experts(model, expert_scores(layer, tokens, spec.method), count)

        cut_moe_layers(
            model, self.inputs, select, MoELayer.without_experts, reads_data=spec.reads_data, refits=spec.refits
        )
        model.edit_config(edits)
        summary = f"{before - count} of the {before} experts in each MoE layer were removed, by {spec.method}."
        return self.result(summary, sparsity=1 - count / before)

    def _count(self, model: Model) -> int:
        """Return how many experts each layer keeps."""
        groups = router_groups(model.module)
        before = model.moe_layers[0].count
        sparsity = self.spec.sparsity or 0
        count = groups * max(1, round((1 - sparsity) * before / groups))
        if sparsity and count == before:
            raise InputError(
                f"A sparsity of {sparsity:g} removes none of the {before} experts. Give at least {groups / before:.3g}."
            )
        return count


def _best_experts(model: Model, scores: Tensor, count: int) -> Tensor:
    """Return the `count` experts with the highest scores, as many from each of the router's groups."""
    groups = router_groups(model.module)
    best = scores.view(groups, -1).argsort(descending=True, stable=True)[:, : count // groups]
    return torch.arange(len(scores)).view(groups, -1).gather(1, best).flatten().sort().values


def _config_edits(model: Model, count: int) -> Edits | None:
    """Return the edits for this many experts, or None unless the config then builds the tensors that a cut leaves."""
    names = {module: name for name, module in model.module.named_modules()}
    tables = (model.stock_config(), model.edited_settings())
    settings = [setting for table in tables for setting in settings_named(table, COUNTS_EXPERTS)]
    edits: Edits = {key: count for key, value in settings if value == model.moe_layers[0].count}
    wanted = shapes_of(model.built({}))
    for layer in model.moe_layers:
        for module, name, axis in layer.tensors_by_expert():
            if shape := wanted.get(key := f"{names[module]}.{name}"):
                wanted[key] = resized(shape, axis, count)
    with suppress_failure():  # The library may refuse the value.
        return edits if shapes_of(model.built(edits)) == wanted else None
    return None


@torch.no_grad()
def _runs_with(model: Model, count: int) -> bool:
    """Try a cut of one layer, which fails if each token is sent to more experts than are left, for example."""
    layer = model.moe_layers[0]
    kept = _best_experts(model, torch.zeros(layer.count), count)
    with suppress_failure(RuntimeError, IndexError, ValueError), installed(layer.without_experts(kept)):
        return bool(model.traced_pass().isfinite().all())
    return False
