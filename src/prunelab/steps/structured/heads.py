"""Step `heads`: remove attention heads, or whole key-value groups, and repair what read them."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from prunelab.calibration.sensitivity import Sensitivity, ranking_part, sensitivity
from prunelab.calibration.streams import require_replay
from prunelab.errors import InputError
from prunelab.exports.heads import head_edits
from prunelab.files import seed_from
from prunelab.models.base import Model
from prunelab.models.kinds.language import LanguageModel
from prunelab.results.prune import StepResult
from prunelab.solvers.least_squares import Regression
from prunelab.solvers.subset import Subset
from prunelab.specs.steps import HeadsSpec
from prunelab.steps.base import Scope, Step, StepInputs
from prunelab.steps.structured.head_channels import HeadChannels, tied_heads_notes
from prunelab.steps.structured.reconstruct import subset_of
from prunelab.steps.structured.refit import BlockRefit, dense_regressions, repaired_tensors
from prunelab.structure.cuts import Cut, Group, apply_cuts
from prunelab.structure.heads import HeadGroup

STOCK_WITHIN = 0.1  # of the heads: how far from the sparsity a shape may lie, and still be taken for loading as stock
Shape = tuple[int, int]  # key-value groups, and query heads in each


def shape_of(group: HeadGroup) -> Shape:
    queries, keys = group.heads.counts
    return keys, queries // keys


def fewest_of(group: HeadGroup, unit: str | None) -> Shape:
    """What an uneven cut may come down to."""
    keys, each = shape_of(group)
    return (1, each) if unit == "groups" or (unit is None and each == 1) else (keys, 1)


def nested_shapes(group: HeadGroup) -> list[Shape]:
    """From the fewest heads to all."""
    (keys, each), fewest = shape_of(group), fewest_of(group, None)
    return list(product(range(fewest[0], keys + 1), range(fewest[1], each + 1)))


def first_heads(group: HeadGroup, shape: Shape) -> Tensor:
    return torch.arange(group.width).view(shape_of(group))[: shape[0], : shape[1]].flatten()


def backward_elimination(subset: Subset, full: Shape, shape: Shape) -> tuple[Tensor, list[Tensor]]:
    """Drops whole groups, then rounds of a head from each. The kept heads, and each move's cost."""
    everything, costs = torch.arange(full[0] * full[1], device=subset.table.device), []
    subset.sweep(everything, adding=True)
    by_group = subset.coarser(full[1])
    costs += [-by_group.move(1, adding=False)[1][0] for _ in range(full[0] - shape[0])]
    subset.inside, subset.count = by_group.inside.repeat_interleave(full[1]), shape[0] * full[1]
    for left in range(full[1], shape[1], -1):
        cost = subset.table.new_zeros(())
        for _ in range(shape[0]):
            done = (subset.inside.view(full).sum(1) < left).repeat_interleave(full[1])
            cost = cost - subset.move(1, adding=False, spared=done)[1][0]
        costs.append(cost)
    return subset.inside.cpu().nonzero()[:, 0], costs


class HeadsStep(Step[HeadsSpec]):
    def _groups(self, model: Model) -> list[HeadGroup]:
        return [group for group in model.heads if group.width]

    def check(self, model: Model, earlier: set[str]) -> Scope:
        model.require_own_weights("heads")
        groups, name = self._groups(model), type(model.module).__name__
        if not any(group.width > 1 for group in groups):
            raise InputError(
                f"{name} has no attention heads that can be removed alone: a norm, a bias for positions or a fixed "
                "size in its code ties them together, or it has none. Try --structure channels or blocks."
            )
        if self.spec.unit and all(self._fewest(group) == shape_of(group) for group in groups):
            other, why = (
                ("queries", "all the heads of a layer share one set of keys and values")
                if self.spec.unit == "groups"
                else ("groups", "each of its heads has keys and values of its own")
            )
            raise InputError(f"{name} cannot lose {self.spec.unit}, because {why}. Try --unit {other}.")
        tensors = model.tensor_names([module for group in groups for module in group.modules])
        if self.spec.reads_data:
            require_replay(model, list(model.blocks.values()), "Use --method magnitude, with --repair none.")
        if self.spec.refits:
            tensors |= repaired_tensors(model, model.sublayers)
        notes = tied_heads_notes(model)
        shapes = self._even_shapes(model)
        return Scope(tensors, notes, is_stock=shapes is not None and self._is_stock(model, shapes))

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        return self.repair_memory(model, model.sublayers) if self.spec.reads_data else {}

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs, groups = self.spec, self.inputs, self._groups(model)
        before = np.sum([group.heads.counts for group in groups], 0)
        refitted: Sequence[Group] = model.sublayers if spec.refits else groups
        data = inputs.through(model) if spec.reads_data else None
        sensitive: Sensitivity | None = None
        if data and spec.method == "reconstruct":
            inputs.progress.stage("Measuring what the output depends on")
            sensitive = sensitivity(data, [group.consumer for group in refitted])

        def subset(group: HeadGroup, regression: Regression | None) -> Subset:
            if sensitive is None or regression is None:
                return self._scored(group)
            return subset_of(regression, sensitive.metric(group.consumer))

        def regressions() -> Iterable[Regression | None]:
            if data is None or sensitive is None:
                return [None] * len(groups)
            return dense_regressions(ranking_part(data, sensitive), groups, sensitive.token_weights)

        def planned() -> list[Shape]:
            return self._even_shapes(model) or self._uneven_shapes(groups, map(subset, groups, regressions()))

        shapes = dict(zip(groups, inputs.checkpoints.remembered("shapes", list[Shape], planned), strict=True))

        def choose(group: Group, regression: Regression | None) -> Tensor:
            if not isinstance(group, HeadGroup) or shapes[group] == shape_of(group):
                return torch.arange(group.width)
            return backward_elimination(subset(group, regression), shape_of(group), shapes[group])[0]

        if data and spec.refits:
            BlockRefit(
                data, refitted, choose, sensitive.token_weights if sensitive else None, inputs.checkpoints
            ).apply()
        else:
            apply_cuts(groups, [Cut(kept) for kept in map(choose, groups, regressions())])
        heads, keys = 1 - np.sum([group.heads.counts for group in groups], 0) / before
        cache = f" The key-value cache is {keys:.0%} smaller." * bool(keys and isinstance(model, LanguageModel))
        return self.result(f"{heads:.1%} of the attention heads were removed, by {spec.method}.{cache}", sparsity=heads)

    def _scored(self, group: HeadGroup) -> Subset:
        """A regression in which each head explains its score, and no other's."""
        if self.spec.method == "random":
            scores = torch.from_numpy(
                np.random.default_rng(seed_from(self.inputs.seed, group.name)).random(group.width)
            )
        else:
            scores = group.unit_norms.cpu().double()
        return Subset(torch.cat([torch.eye(group.width), scores.diag()], 1), 1)

    def _fewest(self, group: HeadGroup) -> Shape:
        return fewest_of(group, self.spec.unit)

    def _even_shapes(self, model: Model) -> list[Shape] | None:
        """The same share of each attention. None if the heads are to be spread unevenly."""
        spec, groups = self.spec, self._groups(model)
        if spec.widths == "uneven":
            return None
        options = [self._nearest_first(shape_of(group)) for group in groups]
        if len({shape_of(group) for group in groups}) == 1:
            for shape in options[0]:
                miss = abs(1 - shape[0] * shape[1] / groups[0].width - (spec.sparsity or 0))
                if miss <= STOCK_WITHIN and self._is_stock(model, [shape] * len(groups)):
                    return [shape] * len(groups)
        return [each[0] for each in options] if spec.widths == "uniform" else None

    def _nearest_first(self, full: Shape) -> list[Shape]:
        """Of equally near shapes, the one with more keys and values: queries are the cheaper to lose."""
        keys = [full[0]] if self.spec.unit == "queries" else range(1, full[0] + 1)
        each = [full[1]] if self.spec.unit == "groups" else range(1, full[1] + 1)
        wanted = (1 - (self.spec.sparsity or 0)) * full[0] * full[1]
        shapes = [shape for shape in product(keys, each) if shape != full or not self.spec.sparsity] or [full]
        return sorted(shapes, key=lambda shape: (round(abs(shape[0] * shape[1] - wanted), 6), -shape[0]))

    def _is_stock(self, model: Model, shapes: list[Shape]) -> bool:
        groups = self._groups(model)
        return len(groups) == len(model.heads) and head_edits(model, list(map(first_heads, groups, shapes))) is not None

    def _uneven_shapes(self, groups: list[HeadGroup], subsets: Iterable[Subset]) -> list[Shape]:
        """The moves that cost least for each head that they remove, from any attention."""
        self.inputs.progress.stage("Ranking the heads")

        def costs_of(group: HeadGroup, subset: Subset) -> list[float]:
            return [float(cost) for cost in backward_elimination(subset, shape_of(group), self._fewest(group))[1]]

        shapes, moves = [shape_of(group) for group in groups], []
        for place, costs in enumerate(map(costs_of, groups, subsets)):
            axis = int(self._fewest(groups[place])[0] == shapes[place][0])
            size = shapes[place][1 - axis]
            moves += [(cost / size, place, axis, size) for cost in np.maximum.accumulate(costs)]
        wanted = (self.spec.sparsity or 0) * sum(group.width for group in groups)
        for _, place, axis, size in sorted(moves):
            if size / 2 <= wanted:
                shapes[place] = (shapes[place][0] - 1 + axis, shapes[place][1] - axis)
                wanted -= size
        return shapes


def heads_step(spec: HeadsSpec, inputs: StepInputs) -> Step[HeadsSpec]:
    return (HeadChannels if spec.unit == "channels" else HeadsStep)(spec, inputs)
