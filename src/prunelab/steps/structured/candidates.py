"""The cuts of channels, heads, blocks and experts that a model and its format allow a budget search."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from prunelab.models.depth import BlockRemover
from prunelab.solvers.greedy import LayerChoices, greedy_moves
from prunelab.specs.step_bases import StepSpec
from prunelab.specs.steps import BlocksSpec, ChannelsSpec, ExpertsSpec, HeadsSpec
from prunelab.steps.candidates import CandidateRequest, Candidates, Effort, Phase, StepCandidate
from prunelab.steps.structured.base import channel_groups, head_counts, head_groups, loads_as_stock
from prunelab.steps.structured.blocks import removable_blocks
from prunelab.steps.structured.head_channels import allowed_head_sizes
from prunelab.steps.structured.refit import AnyGroup
from prunelab.steps.structured.statistics import LayerStatistics, has_room_for_moments, rows_read
from prunelab.structure.channels import ChannelGroup
from prunelab.structure.experts import router_groups

KERNEL_MULTIPLE = 16  # A width is a multiple of this, or of less in a narrow layer.
EXPERT_MULTIPLE = 8  # torch's grouped products need this of an expert's width.
MAX_WIDTHS = 96  # for one layer
MAX_CANDIDATES = 200
MAX_BLOCKS_REMOVED = 0.75
EXPERTS_POWER = 2.0  # This is only the shape of the loss curve. Trials set its scale.
SpecFor = Callable[..., StepSpec]  # It makes a step from its `keep` or `sparsity`.


@dataclass(frozen=True)
class LayerOptions:
    counts: Sequence[int]  # of the units that it may keep: all of them first, and then ever fewer
    unit_cost: float
    losses: np.ndarray  # by count


def channel_candidates(request: CandidateRequest) -> Candidates:
    model, limits, format_multiple = request.model, request.settings.limits, request.rules.width_multiple
    groups = channel_groups(model)
    if model.moe_layers and not groups:
        width, multiple = model.moe_layers[0].width, max(format_multiple, EXPERT_MULTIPLE)
        kept = np.arange(multiple, width, multiple * math.ceil(width // multiple / 16))[::-1]
        return _by_sparsity(partial(ChannelsSpec, round_to=multiple), 1 - kept / width, Phase.LATE_PRUNING)

    def widths(group: ChannelGroup) -> list[int]:
        multiple, min_width = format_multiple, group.min_width
        if multiple == 1:
            multiple = min(KERNEL_MULTIPLE, 2 ** int(math.log2(max(1, group.width // 32))))
        if limits:
            multiple = limits.round_to if limits.round_to > 1 else multiple
            min_width = max(min_width, math.ceil(limits.least_width * group.width))
        multiple *= 2 ** math.ceil(math.log2(max(1, group.width / multiple / MAX_WIDTHS)))
        return [group.width, *(width for width in range(multiple, group.width, multiple)[::-1] if width >= min_width)]

    return _by_layer(request, ChannelsSpec, {group: widths(group) for group in groups}, has_free_widths=True)


def head_candidates(request: CandidateRequest) -> Candidates:
    groups, multiple = head_groups(request.model), request.rules.width_multiple
    # Narrower heads lose less than fewer ones, where the model allows them.
    may_narrow = request.rules.narrow_heads and has_room_for_moments(request.model)
    if may_narrow and len(attentions := request.model.narrowable) >= len(groups):
        sizes = {attention.group: allowed_head_sizes(attention) for attention in attentions}
        narrower = _by_layer(request, partial(HeadsSpec, unit="channels"), sizes, losses_key="size_losses")
        if narrower.items:
            return narrower
    counts = {}
    for group in groups:
        whole, *fewer = head_counts(group)[::-1]
        counts[group] = [whole, *(count for count in fewer if count * group.layout.size % multiple == 0)]
    return _by_layer(request, HeadsSpec, counts)


def block_candidates(request: CandidateRequest) -> Candidates:
    model, statistics = request.model, request.statistics
    blocks, depth = list(model.blocks.values()), BlockRemover(model)
    predicted = LayerStatistics(statistics).block_losses if statistics else [0.0] * len(blocks)
    losses = dict(zip(blocks, predicted, strict=True))
    first_blocks = {stack[0] for stack in model.stacks}
    removable = [block for block in blocks[::-1] if block not in first_blocks and losses[block] < math.inf]
    removable.sort(key=losses.__getitem__)
    items = []
    for count in range(1, 1 + (int(MAX_BLOCKS_REMOVED * len(blocks)) if statistics else 1)):
        removed = removable_blocks(depth, removable, count)
        if len(removed) < count:
            break
        spec = BlocksSpec(keep=[index for index, block in enumerate(blocks) if block not in removed])
        items.append(StepCandidate(spec, count, sum(losses[block] for block in removed)))
    return Candidates(items, Phase.JOINT_CUTS, _configure_cut, scales_the_rest=True, trial_depths=(0.15,))


def expert_candidates(request: CandidateRequest) -> Candidates:
    model = request.model
    if not model.moe_layers:
        return Candidates([])
    config = model.module.config.get_text_config()
    count = model.moe_layers[0].count
    routed, groups = getattr(config, "num_experts_per_tok", 2), router_groups(model.module)
    stride = groups * math.ceil(count // groups / 32)
    return _by_sparsity(ExpertsSpec, np.arange(stride, count - max(routed, 2 * groups) + 1, stride) / count)


def _by_sparsity(spec_for: SpecFor, sparsities: np.ndarray, phase: Phase = Phase.PRUNING) -> Candidates:
    items = [
        StepCandidate(spec_for(sparsity=round(share, 6)), share, share**EXPERTS_POWER) for share in sparsities.tolist()
    ]
    return Candidates(items, phase)


def _by_layer(
    request: CandidateRequest,
    spec_for: SpecFor,
    counts: Mapping[AnyGroup, Sequence[int]],
    losses_key: str = "losses",
    *,
    has_free_widths: bool = False,
) -> Candidates:
    """Return candidates that list a count for each layer. `has_free_widths` says that configs have no rule for them."""
    model, settings = request.model, request.settings
    statistics = request.statistics and LayerStatistics(request.statistics)
    rows, layers = rows_read(model), []
    for group, allowed in counts.items():
        weights = sum(weight.numel() for module in group.modules for weight in module.parameters(recurse=False))
        cost = weights if settings.size else weights * rows[group.consumer]
        losses = statistics.load(group.name)[losses_key].numpy() if statistics else np.zeros(allowed[0] + 1)
        layers.append(LayerOptions(allowed, cost / allowed[0], losses))
    is_uniform = request.needs_stock_shapes or (settings.limits and settings.limits.widths == "uniform")
    if not layers or not is_uniform:
        return replace(uneven_candidates(spec_for, layers), has_quick_trials=has_room_for_moments(model))

    def is_stock(keep: list[int]) -> bool:
        return loads_as_stock(model, spec_for(keep=keep))

    keeps = _uniform_counts(list(counts.values()))
    # Each check builds the model, and a config that takes two widths in a row takes any.
    if request.needs_stock_shapes and not (has_free_widths and all(map(is_stock, keeps[:2]))):
        keeps = list(filter(is_stock, keeps))
    return replace(_listed(spec_for, layers, keeps), has_quick_trials=has_room_for_moments(model))


def _uniform_counts(layers: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the lists of counts in which every layer keeps about the same share of its units."""
    finest, keeps = max(layers, key=len), []
    for share in (count / finest[0] for count in finest[1:]):
        keep = [min(counts, key=lambda count: abs(count / counts[0] - share)) for counts in layers]
        if keep not in keeps and keep != [counts[0] for counts in layers]:
            keeps.append(keep)
    return keeps


def uneven_candidates(spec_for: SpecFor, layers: Sequence[LayerOptions]) -> Candidates:
    """Return candidates in which the units that lose least for their cost go first, from any layer."""

    @cache
    def tilted(tilt: float) -> Candidates:
        options = []
        for index, layer in enumerate(layers):
            counts = np.array(layer.counts)
            weight = math.exp(tilt * (index / max(1, len(layers) - 1) - 0.5))
            savings = layer.unit_cost * (counts[0] - counts)
            losses = weight * layer.losses[counts].astype(float)
            options.append(LayerChoices(savings.tolist(), losses.tolist()))
        keep, keeps = [layer.counts[0] for layer in layers], []
        for index, option in greedy_moves(options):
            keep[index] = layers[index].counts[option]
            keeps.append(list(keep))
        stride = max(1, math.ceil(len(keeps) / MAX_CANDIDATES))
        return replace(_listed(spec_for, layers, keeps[::-stride][::-1]), tilted=tilted)  # The deepest always stays.

    return tilted(0.0)


def _listed(spec_for: SpecFor, layers: Sequence[LayerOptions], keeps: Sequence[list[int]]) -> Candidates:
    items = []
    for keep in keeps:
        pairs = list(zip(layers, keep, strict=True))
        saving = sum(layer.unit_cost * (layer.counts[0] - count) for layer, count in pairs)
        loss = float(sum(layer.losses[count] for layer, count in pairs))
        items.append(StepCandidate(spec_for(keep=keep), saving, loss))
    return Candidates(items, Phase.JOINT_CUTS, _configure_cut, has_quick_trials=True)


def _configure_cut(spec: StepSpec, recipe: Sequence[StepSpec], effort: Effort) -> StepSpec:
    if not effort.is_quick:
        return effort.with_calibration(spec, effort.sizes.calibration)
    if any(isinstance(step, BlocksSpec) for step in recipe):  # Only a pass can fold a block into the one before it.
        return effort.with_calibration(spec, effort.sizes.quick, reselect=False)
    return effort.with_calibration(spec, effort.sizes.calibration, quick=True)
