"""Step `blocks`: remove whole blocks, or single attention or MLP sublayers, and fold what they added into the rest."""

from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.calibration.moments import Moments, Need
from prunelab.calibration.replay import Stream
from prunelab.calibration.rows import input_rows, stream_rows
from prunelab.calibration.sensitivity import RANKING_ROWS, Sensitivity, ranking_part, sensitivity
from prunelab.calibration.streams import CalibrationPass, each_block, require_replay
from prunelab.errors import InputError
from prunelab.models.base import Model
from prunelab.models.depth import Depth
from prunelab.results.prune import StepResult
from prunelab.solvers.least_squares import RIDGE
from prunelab.specs.steps import BlocksSpec
from prunelab.steps.base import Scope, Step
from prunelab.steps.structured.refit import NOTHING, BlockRefit, groups_in, repaired_tensors
from prunelab.structure.cuts import Group, apply_cuts
from prunelab.structure.head_tracing import cut_equals_mask
from prunelab.structure.heads import HeadGroup
from prunelab.structure.layers import any_index, is_depthwise
from prunelab.structure.matrices import Matrix

WORDS = {"blocks": "blocks", "sublayers": "sublayers", "attention": "attention sublayers", "mlp": "MLPs"}
LAST_INSTEAD = (
    "The last blocks were removed, since the model's config cannot describe it without its least useful ones."
)
ROWS_AN_INPUT = 5  # of the layer that takes on a block's work: enough to rank so few candidates by
Rows = dict[int, Tensor]  # by batch


class BlocksStep(Step[BlocksSpec]):
    def check(self, model: Model, earlier: set[str]) -> Scope:
        spec = self.spec
        model.require_own_weights("anything")
        if spec.reads_data:
            require_replay(model, list(model.blocks.values()), "Use --method last, with --repair none.")
        self._last(model)
        if spec.unit == "blocks":  # those after a removed one move up
            return Scope(model.block_tensor_names())
        tensors = model.tensor_names([module for group in self._sublayers(model) for module in group.modules])
        return Scope(tensors | (repaired_tensors(model, model.sublayers) if spec.refits else set()), is_stock=False)

    def memory(self, model: Model, tensors: set[str]) -> dict[str, int]:
        return self.repair_memory(model, model.sublayers) if self.spec.reads_data else {}

    def apply(self, model: Model, tensors: set[str]) -> StepResult:
        spec, inputs, total = self.spec, self.inputs, self._total(model)
        modules = dict(model.module.named_modules())

        def choose() -> list[str]:
            is_ranked = spec.method == "reconstruct"
            chosen = self._first_of(model, self._cheapest_first(model)) if is_ranked else self._last(model)
            if len(chosen) < self._count(model):  # cheap ones may bar the way, where the last ones did not
                inputs.progress.note(LAST_INSTEAD)
                chosen = self._last(model)
            return [name for name, module in modules.items() if module in chosen]

        names = inputs.checkpoints.remembered("removed", list[str], choose)
        removed = {modules[name] for name in names}
        emptied = [group for group in model.sublayers if group.consumer in removed]
        if spec.refits and removed:
            data, groups = inputs.through(model), _affected(model, removed)
            BlockRefit(data, groups, checkpoints=inputs.checkpoints, emptied=emptied, skipped=removed).apply()
        else:
            apply_cuts(emptied, [NOTHING] * len(emptied))
        if spec.unit == "blocks" and removed:
            remove_blocks(model, removed)
        summary = f"{len(removed)} of the {total} {WORDS[spec.unit]} were removed, by {spec.method}."
        return self.result(summary, sparsity=len(removed) / total, removed=names)

    def _sublayers(self, model: Model) -> list[Group]:
        """Not a block's inner convolutions, nor the second half of a projection that is stored as two."""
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

    def _candidates(self, model: Model) -> list[nn.Module]:
        """Blocks or consumers. The first block of a stack has none before it to take on its work."""
        firsts = [stack[0] for stack in model.stacks]
        if self.spec.unit == "blocks":
            return [block for block in model.blocks.values() if block not in firsts]
        # Generation reads the cache of every attention in an encoder-decoder.
        decoder = model.stacks[-1] if model.has_towers and model.output == "tokens" else []
        can_go, candidates, kinds = dict[str, bool](), [], set()
        for group in self._sublayers(model):
            if isinstance(group, HeadGroup):
                # The key-value cache takes its length from the first attention of each kind.
                kind = (any_index(group.name), getattr(group.attention, "sliding_window", None))
                if kind not in kinds or group.block in decoder:
                    kinds.add(kind)
                    continue
                if kind[0] not in can_go:
                    can_go[kind[0]] = cut_equals_mask(group, NOTHING.kept, model.traced_pass)
            # A depthwise convolution cannot run on no channels.
            if can_go.get(any_index(group.name), True) and not any(map(is_depthwise, group.modules)):
                candidates.append(group.consumer)
        return candidates

    def _count(self, model: Model) -> int:
        return round((self.spec.sparsity or 0) * self._total(model))

    def _first_of(self, model: Model, order: list[nn.Module]) -> set[nn.Module]:
        """That can go together. They may be too few."""
        count = self._count(model)
        return expressible(Depth(model), order, count) if self.spec.unit == "blocks" else set(order[:count])

    def _last(self, model: Model) -> set[nn.Module]:
        spec, total, name = self.spec, self._total(model), type(model.module).__name__
        count, words = self._count(model), WORDS[spec.unit]
        if spec.sparsity and not count and total:
            raise InputError(
                f"A sparsity of {spec.sparsity:g} removes none of the {total} {words}. Give at least {1 / total:.3g}."
            )
        chosen = self._first_of(model, self._last_first(model))
        if len(chosen) < count or not total:
            why = (
                "its config cannot describe fewer, and the first block of each stack must stay"
                if spec.unit == "blocks"
                else "the model does not run without the others"
            )
            raise InputError(f"{name} can lose {len(chosen)} of its {total} {words}, not {max(count, 1)}: {why}.")
        return chosen

    def _last_first(self, model: Model) -> list[nn.Module]:
        """From all stacks in step."""
        depths = {
            module: (place + 1) / len(stack)
            for stack in model.stacks
            for place, block in enumerate(stack)
            for module in block.modules()
        }
        return sorted(self._candidates(model), key=depths.__getitem__)[::-1]

    def _cheapest_first(self, model: Model) -> list[nn.Module]:
        data, candidates = self.inputs.through(model), self._candidates(model)
        lasts = {group.block: group.consumer for group in model.sublayers}
        layers = [lasts.get(module, module) for module in candidates]
        self.inputs.progress.stage("Measuring what the output depends on")
        sensitive = sensitivity(data, candidates, layers)
        self.inputs.progress.stage(f"Ranking the {WORDS[self.spec.unit]}")
        widest = max((group.weight[0].numel() for group in model.sublayers), default=RANKING_ROWS)
        part = ranking_part(data, sensitive, min(RANKING_ROWS, ROWS_AN_INPUT * widest))
        costs = dict(removal_costs(part, dict(zip(candidates, layers, strict=True)), sensitive))
        return sorted(self._last_first(model), key=costs.__getitem__)


def remove_blocks(model: Model, removed: Set[nn.Module]) -> None:
    Depth(model).remove(removed)
    model.changed |= model.block_tensor_names()  # a place may now hold another kind of block


def _affected(model: Model, removed: set[nn.Module]) -> list[Group]:
    """The sublayers from the block before the first removal on. Earlier ones have nothing to make up for."""
    blocks = list(model.blocks.values())
    first = next(place for place, block in enumerate(blocks) if not removed.isdisjoint(block.modules()))
    later = {module for block in blocks[max(0, first - 1) :] for module in block.modules()}
    return [group for group in model.sublayers if group.consumer in later]


def expressible(depth: Depth, order: Sequence[nn.Module], count: int) -> set[nn.Module]:
    chosen = set(order[:count])
    if not chosen or depth.without(chosen):
        return chosen
    chosen = set()
    # Each try builds the model, so a stack that cannot lose even its last block is passed over.
    can_go = {block for stack in depth.stacks if len(stack) > 1 and depth.without({stack[-1]}) for block in stack}
    order = [block for block in order if block in can_go]
    while len(chosen) < count:
        more = next((each for each in order if each not in chosen and depth.without(chosen | {each})), None)
        if more is None:
            break
        chosen.add(more)
    return chosen


def removal_costs(
    data: CalibrationPass, layers: dict[nn.Module, nn.Module], sensitive: Sensitivity
) -> Iterator[tuple[nn.Module, float]]:
    """Of what each block or sublayer adds, the part that the layer before it cannot supply, as the head feels it."""
    groups, before = data.model.sublayers, Rows()
    with data.streams(1) as (stream,):
        for _ in each_block(stream):
            block, inside = stream.block, [group.consumer for group in groups_in(stream.block, groups)]
            entering = [each.clone() for each in stream.hidden] if block in layers else []
            given, added = _advance_recording(stream, inside, layers)
            if block in layers:
                change = {
                    n: (after - entering[n])
                    for n, after in enumerate(stream.hidden)
                    if after.shape == entering[n].shape
                }
                yield block, _left_over(block, layers[block], before, change, sensitive, data.device)
            for consumer in inside:
                if consumer in layers:
                    yield consumer, _left_over(consumer, consumer, before, added[consumer], sensitive, data.device)
                before = given[consumer]


def _advance_recording(
    stream: Stream, consumers: Sequence[nn.Module], wanted: dict[nn.Module, nn.Module]
) -> tuple[dict[nn.Module, Rows], dict[nn.Module, Rows]]:
    """Each consumer's inputs, and the outputs of those `wanted`."""
    given, added = ({consumer: Rows() for consumer in consumers} for _ in range(2))

    def record(consumer: nn.Module, args: Any, output: Tensor) -> None:
        given[consumer][stream.batch] = input_rows(consumer, args[0]).to(stream.storage)
        if consumer in wanted:
            added[consumer][stream.batch] = output.to(stream.storage, copy=True)

    with ExitStack() as hooks:
        for consumer in consumers:
            hooks.enter_context(consumer.register_forward_hook(record))
        stream.advance()
    return given, added


def _left_over(
    unit: nn.Module, layer: nn.Module, given: Rows, added: Rows, sensitive: Sensitivity, device: torch.device
) -> float:
    if not added:  # it changes the stream's shape
        return torch.inf
    metric, moments = sensitive.metric(unit).float().to(device), Moments(Need.REGRESSION, [Matrix("a block", layer)])
    total = torch.zeros((), device=device)
    for batch, output in added.items():
        y, weights = stream_rows(layer, output.to(device)) @ metric, sensitive.token_weights[unit][batch]
        total += weights @ y.square().sum(1)
        if batch in given and len(given[batch]) == len(y):
            moments.add(given[batch].to(device), y, weights)
    if not moments.sums:
        return float(total)
    gram, cross = moments.gram(), moments.cross()
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-30)
    return float(total) - float((cross * torch.linalg.solve_ex(gram, cross).result).sum())
