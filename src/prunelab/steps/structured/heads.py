"""Step `heads`: remove attention heads or key-value groups, or with unit `channels` make every head smaller."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, product

import torch
from torch import Tensor

from prunelab.calibration.sensitivity import is_token_rows
from prunelab.errors import InputError
from prunelab.exports.safetensors.shapes import expresses_head_size, head_edits
from prunelab.models.base import Model
from prunelab.results.prune import StepResult
from prunelab.solvers.greedy import LayerChoices, allocate
from prunelab.solvers.least_squares import Regression
from prunelab.solvers.subset import SubsetRegression
from prunelab.specs.steps import HeadsSpec
from prunelab.steps.base import Scope, Step, StepInputs
from prunelab.steps.structured.base import StructuredStep, head_counts, head_groups
from prunelab.steps.structured.head_channels import allowed_head_sizes, direction_gains, tied_heads_notes
from prunelab.steps.structured.pruner import CutPlan, Pruner
from prunelab.steps.structured.scorers import random_scores
from prunelab.steps.structured.selection import HeadShape, backward_elimination, nested_shapes, shape_of, subset_of
from prunelab.structure.cuts import Cut, Group
from prunelab.structure.head_sizes import Projections
from prunelab.structure.heads import HeadGroup

STOCK_WITHIN = 0.1  # A shape that the stock library loads is taken if it lies this near to the sparsity.


def heads_step(spec: HeadsSpec, inputs: StepInputs) -> Step[HeadsSpec]:
    return HeadChannelsStep(spec, inputs) if spec.unit == "channels" else HeadsStep(spec, inputs)


def _attentions(model: Model) -> list[HeadGroup]:
    return [group for group in model.heads if group.width]


def _is_expressible(model: Model, shapes: dict[HeadGroup, HeadShape]) -> bool:
    """Return whether the model's config can give every attention its shape."""
    if len(shapes) != len(model.heads):
        return False
    kept = []
    for group in model.heads:
        kv_groups, queries = shapes[group]
        kept.append(torch.arange(group.width).view(shape_of(group))[:kv_groups, :queries].flatten())
    return head_edits(model, kept) is not None


class HeadsStep(StructuredStep[HeadsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        model.require_own_weights("heads")
        spec, groups = self.spec, _attentions(model)
        name = type(model.module).__name__
        if not any(group.width > 1 for group in groups):
            raise InputError(
                f"{name} has no attention heads that can be removed alone: a norm, a bias for positions or a fixed "
                "size in its code ties them together, or it has none. Try --structure channels or blocks."
            )
        if spec.unit and all(len(nested_shapes(group, spec.unit)) == 1 for group in groups):
            other, why = (
                ("queries", "all the heads of a layer share one set of keys and values")
                if spec.unit == "groups"
                else ("groups", "each of its heads has keys and values of its own")
            )
            raise InputError(f"{name} cannot lose {spec.unit}, because {why}. Try --unit {other}.")
        if spec.reads_data:
            self.require_replay(model, "Use --method magnitude, with --repair none.")
        tensors = self.changed_tensors(model, groups, is_repaired=spec.refits)
        return Scope(tensors, tied_heads_notes(model), self.is_stock(model))

    def refitted(self, model: Model) -> Sequence[Group]:
        return model.sublayers if self.spec.refits else _attentions(model)

    def is_stock(self, model: Model) -> bool:
        shapes = self.listed_plan(model).heads if self.spec.keep else self._uniform_shapes(model)
        return _is_expressible(model, shapes)

    def listed_plan(self, model: Model) -> CutPlan:
        groups = head_groups(model)
        pairs = zip(groups, self.listed_counts(list(map(head_counts, groups)), "heads"), strict=True)
        return CutPlan(heads={group: nested_shapes(group)[head_counts(group).index(count)] for group, count in pairs})

    def allocate(self, pruner: Pruner) -> CutPlan:
        spec, groups = self.spec, _attentions(pruner.model)
        shapes = self.inputs.checkpoints.remembered("shapes", list[HeadShape], lambda: self._shapes(pruner, groups))
        plan = CutPlan(heads=dict(zip(groups, shapes, strict=True)))
        if spec.method == "reconstruct" and spec.refits:  # The refit selects as it goes.
            return plan
        cuts = [Cut(kept) for kept, _ in self._eliminate(pruner, plan.heads)]
        return replace(plan, chosen=dict(zip(groups, cuts, strict=True)))

    def _eliminate(self, pruner: Pruner, shapes: dict[HeadGroup, HeadShape]) -> list[tuple[Tensor, list[Tensor]]]:
        """Return what backward elimination down to each shape keeps and costs in the uncut model."""

        def by_reconstruction(group: HeadGroup, regression: Regression, metric: Tensor) -> tuple[Tensor, list[Tensor]]:
            return backward_elimination(subset_of(regression, metric), shape_of(group), shapes[group])

        if self.spec.method == "reconstruct":
            return pruner.rank(list(shapes), by_reconstruction, "Ranking the heads")
        return [backward_elimination(self._scored(group), shape_of(group), shape) for group, shape in shapes.items()]

    def _scored(self, group: HeadGroup) -> SubsetRegression:
        """Return a regression in which each head explains its own score, and no other's."""
        if self.spec.method == "random":
            scores = random_scores(self.inputs.seed, group, group.width)
        else:
            scores = group.unit_norms.cpu().double()
        return SubsetRegression(torch.cat([torch.eye(group.width), scores.diag()], 1), 1)

    def _uniform_shapes(self, model: Model) -> dict[HeadGroup, HeadShape]:
        """Return shapes that keep the same share of each attention, or none if the heads are to go unevenly."""
        spec, groups = self.spec, _attentions(model)
        if spec.widths != "uneven" and len(set(map(shape_of, groups))) == 1:
            for shape in self._nearest_first(shape_of(groups[0])):
                miss = abs(1 - shape.heads / groups[0].width - self.sparsity)
                if miss <= STOCK_WITHIN and _is_expressible(model, dict.fromkeys(groups, shape)):
                    return dict.fromkeys(groups, shape)
        return {group: self._nearest_first(shape_of(group))[0] for group in groups if spec.widths == "uniform"}

    def _nearest_first(self, full: HeadShape) -> list[HeadShape]:
        """Order the shapes by nearness to the sparsity. A tie keeps more key-value groups, as queries cost less."""
        kv_groups = [full.kv_groups] if self.spec.unit == "queries" else range(1, full.kv_groups + 1)
        queries = [full.queries] if self.spec.unit == "groups" else range(1, full.queries + 1)
        shapes = [HeadShape(*pair) for pair in product(kv_groups, queries) if pair != full or not self.spec.sparsity]
        wanted = (1 - self.sparsity) * full.heads
        return sorted(shapes or [full], key=lambda shape: (round(abs(shape.heads - wanted), 6), -shape.kv_groups))

    def _shapes(self, pruner: Pruner, groups: list[HeadGroup]) -> list[HeadShape]:
        """Return the uniform shapes if there are any, or else remove the heads that cost least from any attention."""
        if uniform := self._uniform_shapes(pruner.model):
            return list(uniform.values())
        options = {group: nested_shapes(group, self.spec.unit)[::-1] for group in groups}
        ranked = self._eliminate(pruner, {group: shapes[-1] for group, shapes in options.items()})
        layers = []
        for group, (_, costs) in zip(groups, ranked, strict=True):
            removed = [group.width - shape.heads for shape in options[group]]
            layers.append(LayerChoices(removed, list(accumulate(map(float, costs), initial=0.0))))
        budget = self.sparsity * sum(group.width for group in groups)
        chosen = allocate(layers, budget, overshoot=0.5)
        return [options[group][option] for group, option in zip(groups, chosen, strict=True)]

    def summarise(self, model: Model, plan: CutPlan) -> StepResult:
        before, after = list(map(shape_of, plan.heads)), plan.heads.values()
        sparsity = 1 - sum(shape.heads for shape in after) / sum(shape.heads for shape in before)
        kv_saved = 1 - sum(shape.kv_groups for shape in after) / sum(shape.kv_groups for shape in before)
        summary = f"{sparsity:.1%} of the attention heads were removed{self.by_method}."
        if kv_saved and is_token_rows(model.example):
            summary += f" The key-value cache is {kv_saved:.0%} smaller."
        return self.result(summary, sparsity=sparsity, repair="least-squares" if self.spec.keep else None)


class HeadChannelsStep(StructuredStep[HeadsSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        model.require_own_weights("channels")
        if not (attentions := model.narrowable):
            raise InputError(
                f"The heads of {type(model.module).__name__} cannot lose channels: that takes plain attention with all "
                "its heads, and with no rotary positions, shared keys or norm of its queries. Drop --unit channels."
            )
        self.require_replay(model)
        if self.spec.keep:
            self._listed_sizes(attentions)
        notes, total = tied_heads_notes(model), len(model.heads)
        if whole := total - len(attentions):
            notes.append(f"{whole} of the {total} attention layers cannot lose channels, and are left whole.")
        tensors = self.changed_tensors(model, [attention.group for attention in attentions], is_repaired=True)
        return Scope(tensors, notes, self.is_stock(model))

    def is_stock(self, model: Model) -> bool:
        sizes = self.spec.keep or list(map(self._uniform_size, model.narrowable))
        if self.spec.widths == "uneven" or len(sizes) != len(model.heads):
            return False
        return len(set(sizes)) == 1 and expresses_head_size(model, sizes[0])

    def listed_plan(self, model: Model) -> CutPlan:
        attentions = model.narrowable
        return CutPlan(head_sizes=dict(zip(attentions, self._listed_sizes(attentions), strict=True)))

    def _listed_sizes(self, attentions: list[Projections]) -> list[int]:
        return self.listed_counts([range(1, attention.size + 1) for attention in attentions], "channels in each head")

    def allocate(self, pruner: Pruner) -> CutPlan:
        attentions = pruner.model.narrowable
        sizes = self.inputs.checkpoints.remembered("sizes", list[int], lambda: self._sizes(pruner, attentions))
        return CutPlan(head_sizes=dict(zip(attentions, sizes, strict=True)))

    def _uniform_size(self, attention: Projections) -> int:
        options = allowed_head_sizes(attention)[1:] if self.spec.sparsity else []
        wanted = (1 - self.sparsity) * attention.size
        return min(options, key=lambda size: abs(size - wanted), default=attention.size)

    def _sizes(self, pruner: Pruner, attentions: list[Projections]) -> list[int]:
        """Return the uniform sizes, or remove the channels whose values explain least, with their queries and keys."""
        if self.spec.widths == "uniform" or self.is_stock(pruner.model):
            return list(map(self._uniform_size, attentions))
        ranked = pruner.rank([attention.group for attention in attentions], direction_gains, "Ranking the channels")
        layers = []
        for attention, gains in zip(attentions, map(Tensor.tolist, ranked), strict=True):
            sizes = allowed_head_sizes(attention)
            removed = [attention.group.width * (attention.size - size) for size in sizes]
            layers.append(LayerChoices(removed, [sum(gains[size:]) for size in sizes]))
        budget = self.sparsity * sum(attention.group.width * attention.size for attention in attentions)
        chosen = allocate(layers, budget, overshoot=0.5)
        return [allowed_head_sizes(attention)[option] for attention, option in zip(attentions, chosen, strict=True)]

    def summarise(self, model: Model, plan: CutPlan) -> StepResult:
        before = sum(attention.group.width * attention.size for attention in plan.head_sizes)
        after = sum(attention.group.width * size for attention, size in plan.head_sizes.items())
        sparsity = 1 - after / max(before, 1)
        summary = f"{sparsity:.1%} of the channels inside attention heads were removed."
        return self.result(summary, sparsity=sparsity, repair="least-squares" if self.spec.keep else None)
