"""Step `blocks`: remove whole blocks, or single attention or MLP sublayers, and fold what they added into the rest."""

from collections.abc import Container, Sequence

from torch import nn

from prunelab.calibration.sensitivity import RANKING_ROWS, ranking_part
from prunelab.errors import InputError
from prunelab.models.base import Model
from prunelab.models.depth import BlockRemover
from prunelab.results.prune import StepResult
from prunelab.specs.steps import BlocksSpec
from prunelab.steps.base import Scope
from prunelab.steps.structured.base import StructuredStep
from prunelab.steps.structured.pruner import CutPlan, Pruner
from prunelab.steps.structured.refit import NOTHING
from prunelab.steps.structured.selection import removal_costs
from prunelab.structure.cuts import Group
from prunelab.structure.head_tracing import cut_equals_mask
from prunelab.structure.heads import HeadGroup
from prunelab.structure.layers import any_index, is_depthwise

WORDS = {"blocks": "blocks", "sublayers": "sublayers", "attention": "attention sublayers", "mlp": "MLPs"}
LAST_INSTEAD = (
    "The last blocks were removed, since the model's config cannot describe it without its least useful ones."
)
ROWS_PER_INPUT = 5  # for each input of the layer that takes on a block's work, which is enough for so few candidates


class BlocksStep(StructuredStep[BlocksSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec = self.spec
        model.require_own_weights("anything")
        if spec.reads_data:
            self.require_replay(model, "Use --method last, with --repair none.")
        if not spec.keep:
            self._last(model)
        elif max(spec.keep) >= len(model.blocks) or not BlockRemover(model).without(self.listed_plan(model).removed):
            raise InputError(f"{type(model.module).__name__} cannot be built from the blocks {spec.keep}.")
        if spec.unit == "blocks":  # The blocks after a removed one move up, so any tensor may change.
            return Scope(model.block_tensor_names())
        return Scope(self.changed_tensors(model, self._sublayers(model), is_repaired=spec.refits), is_stock=False)

    def pruner(self, model: Model) -> Pruner:
        groups, reconstructs = model.sublayers, self.spec.method == "reconstruct"
        last_layers = {group.block: group.consumer for group in groups}
        candidates = {module: last_layers.get(module, module) for module in self._last_first(model) if reconstructs}
        return Pruner(model, self.inputs, groups, weighs_tokens=reconstructs, candidates=candidates)

    def listed_plan(self, model: Model) -> CutPlan:
        blocks = enumerate(model.blocks.values())
        return CutPlan(removed={block for index, block in blocks if index not in self.spec.keep})

    def allocate(self, pruner: Pruner) -> CutPlan:
        names = self.inputs.checkpoints.remembered("removed", list[str], lambda: self._names_to_remove(pruner))
        return CutPlan(removed=set(map(pruner.model.module.get_submodule, names)))

    def _names_to_remove(self, pruner: Pruner) -> list[str]:
        model = pruner.model
        if self.spec.method == "reconstruct":
            sensitivity = pruner.sensitivity
            self.inputs.progress.stage(f"Ranking the {WORDS[self.spec.unit]}")
            widest = max((group.weight[0].numel() for group in pruner.groups), default=RANKING_ROWS)
            data = ranking_part(pruner.data, sensitivity, min(RANKING_ROWS, ROWS_PER_INPUT * widest))
            costs = dict(removal_costs(data, pruner.candidates, sensitivity))
            removed = self._first_of(model, sorted(pruner.candidates, key=costs.__getitem__))
            if len(removed) == self._count(model):
                return _names(model, removed)
            self.inputs.progress.note(LAST_INSTEAD)  # Cheap ones may bar the way, where the last ones did not.
        return _names(model, self._last(model))

    def summarise(self, model: Model, plan: CutPlan) -> StepResult:
        names, total = _names(model, plan.removed), self._total(model)
        summary = f"{len(names)} of the {total} {WORDS[self.spec.unit]} were removed{self.by_method}."
        return self.result(summary, sparsity=len(names) / total, removed=names)

    def _sublayers(self, model: Model) -> list[Group]:
        """Return the unit's sublayers, without inner convolutions or the second half of a projection stored as two."""
        unit, groups = self.spec.unit, model.sublayers
        consumers = {group.consumer for group in groups}
        return [
            group
            for group in groups
            if unit == "sublayers" or isinstance(group, HeadGroup) == (unit != "mlp")
            if not isinstance(group.consumer, nn.Conv2d) and consumers.isdisjoint(group.modules[:-1])
        ]

    def _total(self, model: Model) -> int:
        return len(model.blocks) if self.spec.unit == "blocks" else len(self._sublayers(model))

    def _count(self, model: Model) -> int:
        return round(self.sparsity * self._total(model))

    def _candidates(self, model: Model) -> list[nn.Module]:
        """Return the blocks, or the consumers of the sublayers, that can go."""
        if self.spec.unit == "blocks":  # The first block of a stack has none before it to take on its work.
            return [block for stack in model.stacks for block in stack[1:]]
        # Generation reads the cache of every attention in an encoder-decoder.
        decoder = model.stacks[-1] if model.has_towers and model.output == "tokens" else []
        can_go: dict[str, bool] = {}
        candidates, kinds = [], set()
        for group in self._sublayers(model):
            name = any_index(group.name)
            if isinstance(group, HeadGroup):
                # The key-value cache takes its length from the first attention of each kind.
                kind = (name, getattr(group.attention, "sliding_window", None))
                if kind not in kinds or group.block in decoder:
                    kinds.add(kind)
                    continue
                if name not in can_go:
                    can_go[name] = cut_equals_mask(group, NOTHING.kept, model.traced_pass)
            # A depthwise convolution cannot run on no channels.
            if can_go.get(name, True) and not any(map(is_depthwise, group.modules)):
                candidates.append(group.consumer)
        return candidates

    def _first_of(self, model: Model, order: list[nn.Module]) -> set[nn.Module]:
        """Return the first candidates that can go together. They may be fewer than the sparsity asks for."""
        count = self._count(model)
        return removable_blocks(BlockRemover(model), order, count) if self.spec.unit == "blocks" else set(order[:count])

    def _last(self, model: Model) -> set[nn.Module]:
        """Return what method `last` removes, or refuse a sparsity that not even that method can reach."""
        spec, words = self.spec, WORDS[self.spec.unit]
        total, count = self._total(model), self._count(model)
        if spec.sparsity and not count and total:
            raise InputError(
                f"A sparsity of {spec.sparsity:g} removes none of the {total} {words}. Give at least {1 / total:.3g}."
            )
        removed = self._first_of(model, self._last_first(model))
        if len(removed) < count or not total:
            why = (
                "its config cannot describe fewer, and the first block of each stack must stay"
                if spec.unit == "blocks"
                else "the model does not run without the others"
            )
            name = type(model.module).__name__
            raise InputError(f"{name} can lose {len(removed)} of its {total} {words}, not {max(count, 1)}: {why}.")
        return removed

    def _last_first(self, model: Model) -> list[nn.Module]:
        """Order the candidates by their relative depth, so that all stacks get shorter in step."""
        depths = {
            module: (index + 1) / len(stack)
            for stack in model.stacks
            for index, block in enumerate(stack)
            for module in block.modules()
        }
        return sorted(self._candidates(model), key=depths.__getitem__)[::-1]


def _names(model: Model, modules: Container[nn.Module]) -> list[str]:
    return [name for name, module in model.module.named_modules() if module in modules]


def removable_blocks(depth: BlockRemover, order: Sequence[nn.Module], count: int) -> set[nn.Module]:
    """Return the first `count` blocks in this order that the config can do without, or as many as there are."""
    removed = set(order[:count])
    if not removed or depth.without(removed):
        return removed
    removed = set()
    # Each try builds the model, so a stack that cannot lose even its last block is passed over.
    stacks = [stack for stack in depth.stacks if len(stack) > 1 and depth.without({stack[-1]})]
    can_go = {block for stack in stacks for block in stack}
    while len(removed) < count:
        possible = (block for block in order if block in can_go - removed and depth.without(removed | {block}))
        if (block := next(possible, None)) is None:
            break
        removed.add(block)
    return removed
