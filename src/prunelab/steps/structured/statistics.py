"""One look at the dense model, from which any number of its channels, heads and blocks can then be cut."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.calibration.moments import Need, RowWeights, moments_as_is
from prunelab.calibration.rows import input_rows
from prunelab.calibration.sensitivity import Sensitivity, sensitivity
from prunelab.calibration.streams import CalibrationPass, each_block
from prunelab.calibration.token_profiles import profile_of, token_weights
from prunelab.checkpoints import Checkpoints
from prunelab.errors import RunError
from prunelab.hardware.devices import upload
from prunelab.models.base import Model
from prunelab.models.inputs import tensors_of
from prunelab.models.kinds.language import LanguageModel
from prunelab.solvers.least_squares import Regression
from prunelab.solvers.low_rank import value_gains
from prunelab.steps.base import StepInputs
from prunelab.steps.structured.blocks import removal_costs
from prunelab.steps.structured.head_channels import narrowable, score_products
from prunelab.steps.structured.heads import backward_elimination, nested_shapes, shape_of
from prunelab.steps.structured.reconstruct import subset_of
from prunelab.steps.structured.refit import consumer_of, groups_in, regression_of
from prunelab.structure.cuts import Group
from prunelab.structure.head_sizes import Projections
from prunelab.structure.heads import HeadGroup

ROWS, ROWS_AN_INPUT = 32_000, 8  # that it reads at least: in all, and for each input of the widest layer
BACKWARD_ROWS = 10_000
BLOCK_ROWS = 6_000
MOMENTS = ("gram", "cross", "x_mean", "y_mean")


@dataclass(frozen=True)
class LayerStatistics:
    """A file for each layer, so that only one is ever in memory. Losses are in one unit, across all structures."""

    files: Checkpoints

    def of(self, group: Group) -> dict[str, Tensor]:
        """Its moments; `order`, the units from the best to the worst; and `losses`, for each count that may stay."""
        return self._load(group.name)

    def _load(self, name: str) -> dict[str, Tensor]:
        if (found := self.files.load_tensors(name)) is None:
            self.files.discard("blocks")
            raise RunError("The survey of the dense model is damaged, and must be made again.")
        return found[0]

    def regression(self, group: Group, found: dict[str, Tensor], device: torch.device) -> Regression:
        gram, cross, x_mean, y_mean = (upload(found[name], device).double() for name in MOMENTS)
        return Regression(gram, cross, x_mean, y_mean, group.weight)

    def weights_for(self, data: CalibrationPass, groups: Sequence[Group]) -> RowWeights | None:
        profiles = self._load("profiles")
        return token_weights(data, {group.consumer: profiles[group.name] for group in groups})

    @property
    def block_losses(self) -> list[float]:
        """Infinite for one that cannot go."""
        return self._load("blocks")["losses"].tolist()

    @property
    def is_complete(self) -> bool:
        return self.files.load_tensors("blocks") is not None  # the last to be written

    @torch.no_grad()
    def complete(self, model: Model, inputs: StepInputs) -> None:
        """Of the dense model, unless that is done."""
        if self.is_complete:
            return
        whole, groups = inputs.through(model), model.sublayers
        rows = _rows_a_value(model)
        wanted = max([ROWS, *(ROWS_AN_INPUT * group.weight[0].numel() for group in groups)])
        data = _part(whole, wanted / rows)
        # `sensitivity` takes its own sample of text.
        sample = data if isinstance(model, LanguageModel) else _part(whole, BACKWARD_ROWS / rows)
        lasts = {group.block: group.consumer for group in groups}
        blocks = {block: lasts[block] for stack in model.stacks for block in stack[1:] if block in lasts}
        consumers = [group.consumer for group in groups]
        inputs.progress.stage("Measuring what the output depends on")
        sensitive = sensitivity(sample, [*consumers, *blocks], [*consumers, *blocks.values()])
        profiles = {group.name: profile_of(sample, sensitive.token_weights[group.consumer]) for group in groups}
        self.files.save_tensors("profiles", profiles)
        self._rank_units(data, groups, sensitive, inputs)
        inputs.progress.stage("Ranking the blocks")
        some = replace(sample, batches=sample.batches[: len(_part(sample, BLOCK_ROWS / rows).batches)])
        losses = {
            block: cost / float(torch.cat(sensitive.token_weights[block][: len(some.batches)]).sum())
            for block, cost in removal_costs(some, blocks, sensitive)
        }
        self.files.save_tensors(
            "blocks", {"losses": torch.tensor([losses.get(each, torch.inf) for each in data.blocks])}
        )

    def _rank_units(
        self, data: CalibrationPass, groups: Sequence[Group], sensitive: Sensitivity, inputs: StepInputs
    ) -> None:
        weights, narrow = self.weights_for(data, groups), {each.group: each for each in narrowable(data.model)}
        with data.streams(1) as (stream,):
            for index in each_block(stream):
                inputs.progress.stage("Ranking the units", index, len(data.blocks))
                inside = {consumer_of(group): group for group in groups_in(stream.block, groups)}
                with ExitStack() as hooks:
                    products = {
                        group: hooks.enter_context(score_products(stream, narrow[group], weights))
                        for group in inside.values()
                        if group in narrow
                    }
                    found, _ = moments_as_is(stream, list(inside), Need.REGRESSION, weights=weights, advance=True)
                while found:
                    group = inside[found[0].layers[0]]
                    regression, metric = regression_of(group, found.pop(0)), sensitive.metric(group.consumer)
                    tensors = {name: getattr(regression, name).float() for name in MOMENTS}
                    tensors |= _ranked(group, regression, metric)
                    if group in narrow:
                        tensors |= _inside_heads(narrow[group], regression, metric, products[group])
                    self.files.save_tensors(group.name, tensors)


def survey_bytes(model: Model) -> int:
    return sum(4 * (inputs := group.weight[0].numel()) * (inputs + len(group.weight)) for group in model.sublayers)


def _left_out(gains: Tensor) -> Tensor:
    """For each count of the best, what the rest would have explained."""
    return functional.pad(gains.float().cpu().sort().values.cumsum(0), (1, 0)).flip(0)


def _ranked(group: Group, regression: Regression, metric: Tensor) -> dict[str, Tensor]:
    if not isinstance(group, HeadGroup):
        order, gains = subset_of(regression, metric).grow(group.width)
        return {"order": order, "losses": _left_out(gains)}
    heads, losses = list[int](), torch.zeros(group.width + 1)
    for shape in nested_shapes(group):  # each holds the heads of the one before
        kept, costs = backward_elimination(subset_of(regression, metric), shape_of(group), shape)
        heads += [head for head in kept.tolist() if head not in heads]
        losses[len(kept)] = float(sum(costs))
    return {"order": torch.tensor(heads), "losses": losses}


def _inside_heads(
    projections: Projections, regression: Regression, metric: Tensor, products: Sequence[Tensor]
) -> dict[str, Tensor]:
    gram, cross = replace(regression, dense=regression.dense.flatten(1)).regularised()
    gains = value_gains(gram, cross @ metric.to(cross), projections.group.width)
    return {"queries": products[0], "keys": products[1], "metric": metric.float(), "size_losses": _left_out(gains)}


@torch.no_grad()
def rows_read(model: Model) -> dict[nn.Module, int]:
    """By the last layer of each sublayer, for the model's small example."""
    rows: dict[nn.Module, int] = {}

    def count(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows[layer] = len(input_rows(layer, args[0]))

    with ExitStack() as hooks:
        for group in model.sublayers:
            hooks.enter_context(group.consumer.register_forward_pre_hook(count))
        model.traced_pass()
    return rows


def _rows_a_value(model: Model) -> float:
    """How many rows the layer with the fewest gets for each number of the input."""
    return min(rows_read(model).values(), default=1) / tensors_of(model.example)[0].numel()


def _part(data: CalibrationPass, values: float) -> CalibrationPass:
    """Evenly spread batches, with about this many numbers in their inputs."""
    total = sum(tensors_of(batch)[0].numel() for batch in data.batches)
    count = min(len(data.batches), max(1, round(len(data.batches) * values / total)))
    places = [place * len(data.batches) // count for place in range(count)]
    return replace(
        data,
        batches=[data.batches[place] for place in places],
        emphasis=[data.emphasis[place] for place in places if data.emphasis],
    )
