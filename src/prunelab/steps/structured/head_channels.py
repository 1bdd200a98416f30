"""Step `heads` with unit `channels`: every head stays, with fewer channels for its queries, keys and values."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.calibration.moments import Need, RowWeights, moments_as_is
from prunelab.calibration.replay import Stream
from prunelab.calibration.sensitivity import Sensitivity, ranking_part, sensitivity
from prunelab.calibration.streams import require_replay
from prunelab.checkpoints import Checkpoints
from prunelab.errors import InputError
from prunelab.exports.heads import expresses_head_size
from prunelab.hardware.devices import converted, upload
from prunelab.models.base import Model
from prunelab.results.prune import StepResult
from prunelab.solvers.least_squares import Regression
from prunelab.solvers.low_rank import score_bases, value_bases, value_gains
from prunelab.specs.steps import HeadsSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.structured.refit import BlockRefit, consumer_of, dense_regressions, regression_of, repaired_tensors
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.cuts import Group, install
from prunelab.structure.head_sizes import Projections, narrower_equals_mask, projections_of
from prunelab.structure.layers import any_index, weight_of

MULTIPLE = 8  # of a head's size, which the GPU's attention kernels want; less for heads smaller than 32


class HeadChannels(Step[HeadsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        model.require_own_weights("channels")
        if not (found := narrowable(model)):
            raise InputError(
                f"The heads of {type(model.module).__name__} cannot lose channels: that takes plain attention with all "
                "its heads, and with no rotary positions, shared keys or norm of its queries. Drop --unit channels."
            )
        require_replay(model, list(model.blocks.values()))
        narrowed = [each.group for each in found]
        tensors = model.tensor_names([module for group in narrowed for module in group.modules])
        notes = tied_heads_notes(model)
        if whole := len(model.heads) - len(found):
            notes.append(
                f"{whole} of the {len(model.heads)} attention layers cannot lose channels, and are left whole."
            )
        return Scope(tensors | repaired_tensors(model, model.sublayers), notes, self._is_stock(model, found))

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        return self.repair_memory(model, model.sublayers)

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        inputs, found = self.inputs, narrowable(model)
        data, before = inputs.through(model), sum(each.group.weight[0].numel() for each in found)
        consumers = {each.group.consumer for each in found}
        groups = [as_channels(group) if group.consumer in consumers else group for group in model.sublayers]
        inputs.progress.stage("Measuring what the output depends on")
        sensitive = sensitivity(data, [group.consumer for group in groups])
        ranking = ranking_part(data, sensitive)

        def planned() -> list[int]:
            if self.spec.widths == "uniform" or self._is_stock(model, found):
                return self._even_sizes(found)
            inputs.progress.stage("Ranking the channels")
            regressions = dense_regressions(ranking, [each.group for each in found], sensitive.token_weights)
            return self._uneven_sizes(found, regressions, sensitive)

        sizes = inputs.checkpoints.remembered("sizes", list[int], planned)
        narrowing = Narrowing(list(zip(found, sizes, strict=True)), sensitive, len(ranking.batches), inputs.checkpoints)
        BlockRefit(
            data,
            groups,
            weights=sensitive.token_weights,
            checkpoints=inputs.checkpoints,
            before_block=narrowing.narrow_block,
        ).apply()
        model.forget_structure()
        share = 1 - sum(weight_of(each).shape[1] for each in consumers) / max(before, 1)
        return self.result(f"{share:.1%} of the channels inside attention heads were removed.", sparsity=share)

    def _even_sizes(self, found: list[Projections]) -> list[int]:
        def nearest(each: Projections) -> int:
            options = sizes_of(each)[1:] if self.spec.sparsity else []
            wanted = (1 - (self.spec.sparsity or 0)) * each.size
            return min(options, key=lambda size: abs(size - wanted), default=each.size)

        return list(map(nearest, found))

    def _is_stock(self, model: Model, found: list[Projections]) -> bool:
        sizes = set(self._even_sizes(found))
        is_even = self.spec.widths != "uneven" and len(found) == len(model.heads) and len(sizes) == 1
        return is_even and expresses_head_size(model, sizes.pop())

    def _uneven_sizes(
        self, found: list[Projections], regressions: Iterable[Regression], sensitive: Sensitivity
    ) -> list[int]:
        """The channels whose values explain least go, from any attention. Queries and keys lose as many."""

        def gains_of(each: Projections, regression: Regression) -> Tensor:
            gram, cross = regression.regularised()
            return value_gains(gram, cross @ sensitive.metric(each.group.consumer).to(cross), each.group.width).cpu()

        moves = []
        for place, gains in enumerate(map(gains_of, found, regressions)):
            heads, options = found[place].group.width, sizes_of(found[place])
            moves += [
                (float(gains[small:large].mean()) / heads, place, small, heads * (large - small))
                for large, small in pairwise(options)
            ]
        sizes = [each.size for each in found]
        wanted = (self.spec.sparsity or 0) * sum(each.group.width * each.size for each in found)
        for _, place, size, channels in sorted(moves, key=lambda move: (move[0], -move[2])):
            if channels / 2 > wanted:
                break
            sizes[place], wanted = size, wanted - channels
        return sizes


def tied_heads_notes(model: Model) -> list[str]:
    return [f"The heads of {each} depend on each other, so they are left whole." for each in model.fixed_heads]


def sizes_of(projections: Projections) -> list[int]:
    """That its heads may have, the largest first."""
    multiple = MULTIPLE if projections.size >= 4 * MULTIPLE else max(2, projections.size // 4)
    return [projections.size, *range(multiple, projections.size, multiple)[::-1]]


def narrowable(model: Model) -> list[Projections]:
    works: dict[str, bool] = {}
    found = []
    for group in model.heads:
        if each := projections_of(group, model.traced_pass):
            if (kind := any_index(group.name)) not in works:
                works[kind] = narrower_equals_mask(each, model.traced_pass)
            found += [each] * works[kind]
    return found


def as_channels(group: Group) -> ChannelGroup:
    """All that the output projection reads, however wide that is by then."""
    return ChannelGroup(group.name, group.consumer, group.block, ())


@dataclass(frozen=True)
class Narrowing:
    sizes: list[tuple[Projections, int]]
    sensitive: Sensitivity
    batches: int  # that the directions are chosen on
    checkpoints: Checkpoints

    def narrow_block(self, stream: Stream) -> None:
        for place, (projections, size) in enumerate(self.sizes):
            if projections.group.block is not stream.block or size == projections.size:
                continue
            chosen, _ = self.checkpoints.load_tensors(name := f"directions-{place:04d}") or ({}, {})
            if not chosen:
                self.checkpoints.save_tensors(name, chosen := self._directions(stream, projections, size))
            narrow(projections, size, chosen)

    def _directions(self, stream: Stream, projections: Projections, size: int) -> dict[str, Tensor]:
        group, weights = projections.group, self.sensitive.token_weights
        with score_products(stream, projections, weights) as products:
            (moments,), _ = moments_as_is(
                stream, [consumer_of(group)], Need.REGRESSION, weights=weights, batches=self.batches
            )
        regression = regression_of(as_channels(group), moments)
        return directions_of(regression, self.sensitive.metric(group.consumer), products, size)


@contextmanager
def score_products(stream: Stream, projections: Projections, weights: RowWeights | None) -> Iterator[list[Tensor]]:
    """The second moments of each head's queries, and of its keys, over the batches that pass meanwhile."""
    products: list[Any] = [0, 0]

    def add(layer: nn.Module, args: Any, output: Tensor) -> None:
        if (queries := projections.outputs_in(layer, output, 0)) is not None:
            rows = queries.flatten(0, -3)
            if weights:
                rows = (
                    rows * upload(weights[projections.group.consumer][stream.batch], rows.device).sqrt()[:, None, None]
                )
            products[0] += _products(rows)
        if (keys := projections.outputs_in(layer, output, 1)) is not None:
            keys = keys.float().flatten(1, -3)
            products[1] += _products((keys - keys.mean(1, keepdim=True)).flatten(0, 1))  # softmax ignores the mean

    with ExitStack() as hooks:
        for layer in projections.layers:
            hooks.enter_context(layer.register_forward_hook(add))
        yield products


def directions_of(regression: Regression, metric: Tensor, products: Sequence[Tensor], size: int) -> dict[str, Tensor]:
    """Of queries, keys and values, and the weight that best reads the new values."""
    gram, cross = regression.regularised()
    values = value_bases(gram, cross @ metric.to(cross), len(products[0]), size)
    queries, keys = (converted(each / each.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30), gram) for each in products)
    kept = torch.block_diag(*values)
    return {
        "bases": torch.stack([*score_bases(queries, keys, size), values]).float(),
        "weight": torch.linalg.solve(kept.T @ gram @ kept, kept.T @ cross).T.float(),
    }


def narrow(projections: Projections, size: int, directions: dict[str, Tensor]) -> None:
    install(projections.mixed(functional.pad(directions["bases"], (0, projections.size - size))))
    install(projections.scaled_for(size))
    install(projections.resized(size))
    group = projections.group
    install(group.reading(directions["weight"].to(weight_of(group.consumer))))


def _products(rows: Tensor) -> Tensor:
    """By head, of (rows, heads, size)."""
    by_head = rows.float().transpose(0, 1)
    return by_head.mT @ by_head
