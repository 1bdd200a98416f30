"""The original model's moments and rankings, from which a search allocates and makes its quick cuts."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.calibration.activations import input_rows
from prunelab.calibration.block_loop import each_block
from prunelab.calibration.moments import RowWeights
from prunelab.calibration.replay import CalibrationPass, Stream
from prunelab.calibration.sensitivity import Sensitivity, is_token_rows, measure_sensitivity, profile_of, token_weights
from prunelab.checkpoints import Checkpoints
from prunelab.errors import RunError
from prunelab.hardware.devices import precise_device, upload
from prunelab.models.base import Model
from prunelab.models.inputs import tensors_of
from prunelab.solvers.least_squares import Regression
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.head_channels import Directions, direction_gains, directions_of, narrow, score_moments
from prunelab.steps.structured.pruner import CutPlan
from prunelab.steps.structured.refit import BlockRefit, block_regressions, groups_in, least_squares
from prunelab.steps.structured.selection import backward_elimination, nested_shapes, removal_costs, shape_of, subset_of
from prunelab.structure.cuts import Cut, Group, apply_cuts
from prunelab.structure.heads import HeadGroup
from prunelab.structure.layers import forward_hooks

MIN_ROWS, MIN_ROWS_PER_INPUT = 32_000, 8  # that the moments take: in all, and for each input of the widest layer
SENSITIVITY_ROWS = 10_000
BLOCK_ROWS = 6_000
QUICK_STRIDE = 8  # A quick cut without moments reads one batch in so many.
MAX_MOMENT_BYTES = 2 << 30  # for all layers together
RANKING_BYTES = 12  # for each unit: its place and its loss
MOMENTS = ("gram", "cross", "x_mean", "y_mean")


@dataclass(frozen=True)
class LayerStatistics:
    """A file for each layer, so that only one is ever in memory. Losses are in one unit, across all structures."""

    files: Checkpoints

    def load(self, name: str) -> dict[str, Tensor]:
        """Read a file. A group's has its moments, its units' `order` from best to worst, and `losses` by kept count."""
        if (saved := self.files.load_tensors(name)) is None:
            self.files.discard("blocks")
            raise RunError("The statistics of the original model are damaged, and must be gathered again.")
        return saved[0]

    def _token_weights(self, data: CalibrationPass, groups: Sequence[Group]) -> RowWeights | None:
        profiles = self.load("profiles")
        return token_weights(data, {group.consumer: profiles[group.name] for group in groups})

    @property
    def block_losses(self) -> list[float]:
        """The loss from removing each block, which is infinite for one that cannot go."""
        return self.load("blocks")["losses"].tolist()

    @property
    def is_complete(self) -> bool:
        return self.files.load_tensors("blocks") is not None  # It is the last file to be written.

    @torch.no_grad()
    def complete(self, model: Model, inputs: StepInputs) -> None:
        """Gather the statistics of the original model, unless that has been done."""
        if self.is_complete:
            return
        whole, groups = inputs.calibration_pass(model), model.sublayers
        # This is how many rows the layer with the fewest gets for each number of the input.
        rows_per_value = min(rows_read(model).values(), default=1) / tensors_of(model.example)[0].numel()
        rows = max([MIN_ROWS, *(MIN_ROWS_PER_INPUT * group.weight[0].numel() for group in groups)])
        data = _sample(whole, rows / rows_per_value)
        # `measure_sensitivity` takes its own sample of text.
        sample = data if is_token_rows(model.example) else _sample(whole, SENSITIVITY_ROWS / rows_per_value)
        last_layers = {group.block: group.consumer for group in groups}
        blocks = {block: last_layers[block] for stack in model.stacks for block in stack[1:] if block in last_layers}
        sensitivity = measure_sensitivity(sample, {group.consumer: group.consumer for group in groups} | blocks)
        profiles = {group.name: profile_of(sample, sensitivity.token_weights[group.consumer]) for group in groups}
        self.files.save_tensors("profiles", profiles)
        self._rank_units(data, groups, sensitivity)
        inputs.progress.stage("Ranking the blocks")
        batches = len(_sample(sample, BLOCK_ROWS / rows_per_value).batches)
        losses = dict.fromkeys(data.blocks, torch.inf)
        for block, cost in removal_costs(sample.subset(range(batches)), blocks, sensitivity):
            losses[block] = cost / float(torch.cat(sensitivity.token_weights[block][:batches]).sum())
        self.files.save_tensors("blocks", {"losses": torch.tensor(list(losses.values()))})

    def _rank_units(self, data: CalibrationPass, groups: Sequence[Group], sensitivity: Sensitivity) -> None:
        weights, attentions = self._token_weights(data, groups), data.model.narrowable
        keeps_moments = has_room_for_moments(data.model)
        for block in each_block(data, "Ranking the units"):
            inside = groups_in(block.module, groups)
            with ExitStack() as hooks:
                scores: dict[Group, list[Tensor]] = {
                    attention.group: hooks.enter_context(score_moments(block.stream, attention, weights))
                    for attention in attentions
                    if attention.group in inside
                }
                for group, regression in zip(inside, block_regressions(block.stream, inside, weights), strict=True):
                    metric = sensitivity.metric(group.consumer)
                    needed = MOMENTS if keeps_moments or group in scores else ()
                    tensors = {name: getattr(regression, name).float() for name in needed}
                    tensors["order"], tensors["losses"] = _ranking(group, regression, metric)
                    if group in scores:
                        tensors["queries"], tensors["keys"] = scores[group]
                        tensors["metric"] = metric.float()
                        tensors["size_losses"] = _losses_by_count(direction_gains(group, regression, metric))
                    self.files.save_tensors(group.name, tensors)

    def cut(self, model: Model, plan: CutPlan, inputs: StepInputs, *, quick: bool) -> None:
        """Keep the units that rank best in the original, and refit in one pass.

        With `quick`, each layer is fitted by itself from the saved moments, which reads no data. A large model has
        none, and is refitted on a small part of the calibration instead.
        """
        reads_part = quick and not has_room_for_moments(model)
        quick = quick and not reads_part
        groups, device = plan.refitted(model.sublayers), precise_device(inputs.device)

        def best_units(group: Group, saved: dict[str, Tensor]) -> Tensor:
            return saved["order"][: plan.kept_count(group)].sort().values

        def regression(group: Group, saved: dict[str, Tensor]) -> Regression:
            gram, cross, x_mean, y_mean = (upload(saved[name], device).double() for name in MOMENTS)
            return Regression(gram, cross, x_mean, y_mean, group.weight)

        def best_directions(group: Group, size: int) -> Directions:
            saved = self.load(group.name)
            scores = [upload(saved[name], device) for name in ("queries", "keys")]
            return directions_of(regression(group, saved), saved["metric"], scores, size)

        def cut_group(group: Group, _: Stream | None = None) -> None:
            # A refit must see a squeeze-excitation whole, so it leaves that cut to `select`.
            if plan.kept_count(group) < group.width and (quick or not group.has_gate):
                saved = self.load(group.name)
                kept = best_units(group, saved)
                # Before a refit the weights stay the original ones, since the saved moments hold its validation rows.
                apply_cuts([group], [least_squares(regression(group, saved), kept) if quick else Cut(kept)])
            elif attention := plan.to_narrow.get(group.consumer):
                size = plan.head_sizes[attention]
                # They are saved, since many of a search's candidates give this layer the same size.
                name = f"{group.name}.directions-{size}"
                narrow(attention, size, self.files.remembered_tensors(name, partial(best_directions, group, size)))

        def select(group: Group, _: Regression) -> Tensor:
            return best_units(group, self.load(group.name)) if group.has_gate else torch.arange(group.width)

        if quick:
            for group in groups:
                cut_group(group)
        else:
            data = inputs.calibration_pass(model)
            data = data.subset(range(0, len(data.batches), QUICK_STRIDE)) if reads_part else data
            weights = self._token_weights(data, groups)
            BlockRefit(data, groups, select, weights, inputs.checkpoints, plan.removed, cut_group).run()
        plan.finish(model)


def _moment_bytes(groups: Sequence[Group]) -> int:
    shapes = [group.weight.flatten(1).shape for group in groups]
    return sum(4 * inputs * (inputs + outputs) for outputs, inputs in shapes)


def has_room_for_moments(model: Model) -> bool:
    """Return whether each layer's moments are saved. Of a large language model, only the rankings are."""
    return not is_token_rows(model.example) or _moment_bytes(model.sublayers) < MAX_MOMENT_BYTES


def statistics_bytes(model: Model) -> int:
    """Return the size of the model's statistics on disk."""
    if has_room_for_moments(model):
        return _moment_bytes(model.sublayers)
    rankings = sum(RANKING_BYTES * group.width for group in model.sublayers)
    return rankings + _moment_bytes([attention.group for attention in model.narrowable])


def _losses_by_count(gains: Tensor) -> Tensor:
    """Return, for each count of the best units, what the rest would have explained."""
    return functional.pad(gains.float().cpu().sort().values.cumsum(0), (1, 0)).flip(0)


def _ranking(group: Group, regression: Regression, metric: Tensor) -> tuple[Tensor, Tensor]:
    """Return the units from the best to the worst, and the loss for each count that may stay."""
    if not isinstance(group, HeadGroup):
        order, gains = subset_of(regression, metric).grow(group.width)
        return order, _losses_by_count(gains)
    heads, losses = list[int](), torch.zeros(group.width + 1)
    for shape in nested_shapes(group):  # Each shape holds the heads of the one before.
        kept, costs = backward_elimination(subset_of(regression, metric), shape_of(group), shape)
        heads += [head for head in kept.tolist() if head not in heads]
        losses[len(kept)] = float(sum(costs))
    return torch.tensor(heads), losses


@torch.no_grad()
def rows_read(model: Model) -> dict[nn.Module, int]:
    """Return how many rows each sublayer's consumer reads of the model's small example."""
    rows: dict[nn.Module, int] = {}

    def count(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        rows[layer] = len(input_rows(layer, args[0]))

    with forward_hooks([group.consumer for group in model.sublayers], count):
        model.traced_pass()
    return rows


def _sample(data: CalibrationPass, values: float) -> CalibrationPass:
    """Return evenly spread batches, with about this many numbers in their inputs."""
    total = sum(tensors_of(batch)[0].numel() for batch in data.batches)
    count = min(len(data.batches), max(1, round(len(data.batches) * values / total)))
    return data.subset([number * len(data.batches) // count for number in range(count)])
