"""Rounding to a scheme's levels by GPTQ (Frantar et al., 2023), with each group's step chosen by the sweep itself.

A step that is chosen beforehand suits weights that the sweep then moves. So each group is swept once for each
candidate step, all at once, and each row keeps the candidate that lost least.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prunelab.formats import E4M3, SUPER_BLOCK, QuantScheme
from prunelab.hardware.devices import upload
from prunelab.hardware.disk_tensors import loaded
from prunelab.hardware.kernels import matmul
from prunelab.quantisation import codebooks
from prunelab.quantisation.weights import (
    QuantisedWeight,
    as_int8,
    as_stored,
    nearest_float,
    nearest_levels,
    stacked_rows,
)
from prunelab.ranks import ALONE, Ranks
from prunelab.solvers.sweep import BLOCK, columns_in_turn, factorise

STRIDE = 4
# So many neighbours keep their order. Sorting them would gain little, and this way all types share one factor.
SHORT_SPAN = 32
CANDIDATES = 16  # candidate steps, for each sign
REACH = (0.85, 1.3)  # of a group's largest weight, as a share of the last level at 4 bits
# Between FP4's last two levels lies a third of its range, so the largest weight may do as well on the lower one.
FP4_REACH = (0.58, 1.17)
QUICK_REACHES = (0.96, 1.06)
# Of the median variance of the inputs, since a few huge activations own the mean. It makes up for a small sample, so it
# falls with more than FEW_TOKENS for each input.
DAMPING, MIN_DAMPING, FEW_TOKENS = 0.3, 0.05, 8
OWN_DAMPING = 1e-4  # of each input's own variance, which float32 needs for those few
# Of the median variance. To keep the attention sink's huge inputs exact, the sweep would spoil all other tokens.
MAX_VARIANCE = 1e6
TURNS = 4  # in which the rows of a head are rounded
ROW_DAMPING = 0.3  # of each row's own term in the Hessian of its head
ROWS_AT_ONCE = {"cpu": 4096, "gpu": 65536}
WEIGHTS_AT_ONCE = {"cpu": 1 << 24, "gpu": 1 << 28}  # The sweep holds several float32 copies of them.


class GPTQSolver:
    """The solver for the layers that read one input. It damps `hessian`, a sum over so many `tokens`, in place."""

    def __init__(self, hessian: Tensor, name: str, ranks: Ranks = ALONE, tokens: Tensor | None = None) -> None:
        self.ranks = ranks  # They divide the rows.
        self.hessian = hessian
        self.name = name
        self.inputs = len(hessian)
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}
        variances = hessian.diagonal()
        typical = variances.sort().values[len(variances) // 2].maximum(1e-6 * variances.mean()).clamp(min=1e-20)
        shrinkage = (MAX_VARIANCE * typical / variances).clamp(max=1).sqrt()
        hessian.mul_(shrinkage).mul_(shrinkage[:, None])
        share = DAMPING if tokens is None else (DAMPING * FEW_TOKENS * self.inputs / tokens).clamp(MIN_DAMPING, DAMPING)
        variances.mul_(1 + OWN_DAMPING).add_(share * typical)

    def _factor(self, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
        group = scheme.group or self.inputs
        span = SHORT_SPAN if SHORT_SPAN % group == 0 and self.inputs % SHORT_SPAN == 0 else group
        if span not in self._factors:
            order = sweep_order(self.hessian, span)
            self._factors[span] = factorise(self.hessian, 0.0, self.name, order).upper, order
        return self._factors[span]

    def factor_for(self, schemes: Sequence[QuantScheme]) -> None:
        """Factor for all the schemes that will be asked for, and free the Hessian."""
        for scheme in schemes:
            self._factor(scheme)
        del self.hessian

    def smoothing_logs(self, weight: Tensor, scheme: QuantScheme) -> Tensor:
        """Return the log of each input channel's smoothing scale. A column that is scaled up is rounded more finely."""
        if scheme.input_type == "uint8":  # Weights and inputs then share the range, as in SmoothQuant.
            return (self.hessian.diagonal().log() - _log_column_sizes(weight)) / 4
        upper, order = self._factor(scheme)
        # What an error costs is the variance that later inputs leave unexplained.
        return smoothing_logs(weight, (-2 * upper.diagonal().log())[order.argsort()])

    def rounded(
        self,
        weight: Tensor,
        scheme: QuantScheme,
        scales: Tensor | None = None,
        kept: Tensor | None = None,
        heads: Tensor | None = None,
    ) -> QuantisedWeight:
        """Quantise `weight` times `scales`, for inputs divided by them. `heads` has a Hessian of each head's rows."""
        upper, order = self._factor(scheme)
        weight, ordered_scales = (weight, None) if scales is None else (weight * scales, scales[order])
        whole = _matrix_scale(weight, scheme)

        def swept(values: Tensor, rows: Tensor | slice) -> QuantisedWeight:
            return gptq(values, upper, order, scheme, None if kept is None else kept[rows], ordered_scales, whole)

        if heads is None:
            return _in_parts(weight, scheme, self.ranks, lambda rows: swept(weight[rows], rows))
        size = heads.shape[1]

        def whole_heads(rows: slice) -> QuantisedWeight:
            own = heads[rows.start // size : rows.stop // size]
            return rows_in_turns(weight[rows], own, lambda values, chosen: swept(values, chosen + rows.start))

        return _in_parts(weight, scheme, self.ranks, whole_heads, size)


def smoothing_logs(weight: Tensor, log_costs: Tensor) -> Tensor:
    """Return the log of each input's smoothing scale, from that of the cost of an error in its column."""
    # Even steps would call for the power 1/4. A sixth does better, since a group's step follows its largest weight.
    return log_costs / 6 - _log_column_sizes(weight) / 4


def _log_column_sizes(weight: Tensor) -> Tensor:
    sizes = weight.square().mean(0)
    return sizes.maximum(1e-4 * sizes.mean()).clamp(min=1e-30).log()


def rows_in_turns(
    weight: Tensor, heads: Tensor, rounded: Callable[[Tensor, Tensor], QuantisedWeight]
) -> QuantisedWeight:
    """Round each head's rows in turns, so that the later make up for the earlier, as in BoA (Kim et al., 2025).

    `rounded` gets the values of some rows, and their indices.
    """
    count, size, _ = heads.shape
    diagonal = heads.diagonal(dim1=1, dim2=2)
    heads = heads + torch.diag_embed(ROW_DAMPING * diagonal + 1e-6 * diagonal.mean(1, keepdim=True) + 1e-20)
    order = (diagonal * weight.square().sum(1).view(count, size)).argsort(dim=1, descending=True, stable=True)
    heads = heads.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    rows = order + size * torch.arange(count, device=order.device)[:, None]
    w, parts = weight[rows], []
    span = math.ceil(size / TURNS)
    for start in range(0, size, span):
        now, later = slice(start, start + span), slice(start + span, None)
        parts.append(rounded(w[:, now].flatten(0, 1), rows[:, now].flatten()))
        if start + span < size:
            lost = w[:, now] - parts[-1].values().view_as(w[:, now])
            w[:, later] += torch.linalg.solve_ex(heads[:, later, later], heads[:, later, now]).result @ lost
    return stacked_rows(parts).rows(torch.cat([turn.flatten() for turn in rows.split(span, 1)]).argsort())


def _in_parts(
    weight: Tensor, scheme: QuantScheme, ranks: Ranks, rounded: Callable[[slice], QuantisedWeight], head: int = 0
) -> QuantisedWeight:
    """Round the rows in parts of equal size, which the ranks divide. Heads of so many rows stay whole."""
    hardware = "cpu" if weight.is_cpu else "gpu"
    at_once = len(weight) if head else min(ROWS_AT_ONCE[hardware], WEIGHTS_AT_ONCE[hardware] // weight.shape[1])
    count, unit = ranks.count * math.ceil(len(weight) / at_once / ranks.count), head or 1
    size = unit * math.ceil(len(weight) / unit / count)
    parts = [slice(start, start + size) for start in range(0, len(weight), size)]
    results = ranks.divided(parts, lambda rows: rounded(rows).tensors)
    return stacked_rows([QuantisedWeight(scheme, **tensors).to(weight.device) for tensors in results])


@torch.autocast("cpu", enabled=False)
def plainly_rounded(weight: Tensor, scheme: QuantScheme, ranks: Ranks = ALONE) -> QuantisedWeight:
    """Quantise without calibration: each group takes the step under which its own weights change least."""
    inputs = torch.arange(weight.shape[1], device=weight.device)
    identity = torch.eye(len(inputs), device=weight.device)
    whole = _matrix_scale(weight, scheme)
    return _in_parts(weight, scheme, ranks, lambda rows: gptq(weight[rows], identity, inputs, scheme, scale=whole))


def _matrix_scale(weight: Tensor, scheme: QuantScheme) -> Tensor | None:
    """Return the scale that all the rows share, if the scheme has one.

    It is a power of two, so that the weights are exact in bfloat16 and under any order of the multiplications.
    """
    if not scheme.has_fp8_steps:
        return None
    largest_step = loaded(weight).abs().amax().float().clamp(min=1e-12) / (scheme.high * FP4_REACH[0])
    return (largest_step / E4M3.largest).log2().ceil().exp2()


def sweep_order(hessian: Tensor, span: int) -> Tensor:
    """Put the inputs that vary most first, since the rest can make up for them. Each `span` of them stays together."""
    variances = hessian.diagonal().view(-1, span)
    inside = variances.argsort(dim=1, descending=True, stable=True)
    if span <= SHORT_SPAN:
        inside = inside.sort().values
    groups = variances.clamp(min=1e-30).log().mean(1).argsort(descending=True, stable=True)
    return (inside[groups] + groups[:, None] * span).flatten()


def candidate_steps(w: Tensor, scheme: QuantScheme) -> Tensor:
    """Return the steps to try, as (candidates, ..., rows, 1 or 2), for groups of (..., weights, rows)."""
    lowest, highest = w.amin(-2), w.amax(-2)
    # A reach says where the largest weight lands. Past the last level it is clipped, which costs more with more bits.
    coarseness = 16 / (len(scheme.levels) or scheme.high - scheme.low + 1)
    if scheme.has_power_of_two_steps:
        fitting = (highest.maximum(-lowest) / scheme.high).log2().ceil().exp2()
        return torch.stack([fitting, fitting / 2])[..., None]
    if scheme.has_minimum:
        reaches = torch.linspace(0.9, 1.0, 2) if scheme.is_quick else torch.linspace(0.8, 1.05, 6)
        reaches = 1 + (reaches - 1) * coarseness**0.5
        shares = upload(torch.cartesian_prod(reaches, reaches), w.device).view(-1, 2, *[1] * highest.dim())
        minimum = (shares[:, 0] * -lowest).clamp(min=0)
        top = shares[:, 1] * highest
        return torch.stack([(top + minimum).clamp(min=0) / scheme.high, minimum], -1)
    if scheme.bits >= 8:
        return (highest.maximum(-lowest) / scheme.high)[None, ..., None]
    tried = FP4_REACH if scheme.has_fp8_steps else REACH
    reaches = torch.tensor(QUICK_REACHES) if scheme.is_quick else torch.linspace(*tried, CANDIDATES)
    shares = upload(1 + (reaches - 1) * coarseness**0.5, w.device).view(-1, *[1] * highest.dim())
    if scheme.has_fp8_steps:
        return (highest.maximum(-lowest) / (scheme.high * shares))[..., None]
    if not scheme.has_signed_steps:
        return ((highest / (scheme.high + 0.5)).maximum(lowest / (scheme.low - 0.5)) / shares)[..., None]
    peak = torch.where(highest > -lowest, highest, lowest)
    return torch.cat([peak / (scheme.low * shares), peak / (scheme.high * shares)])[..., None]


def _super_scales(w: Tensor, scheme: QuantScheme) -> Tensor | None:
    """Return a K type's scales, as (super-blocks, rows, 1 or 2), with which the widest group of each just fits."""
    if not scheme.factors:
        return None
    if scheme.codebook:
        return as_stored(codebooks.super_scales(w, scheme), scheme).float()
    lowest, highest = w.unflatten(0, (-1, scheme.group)).aminmax(dim=1)
    minimum = (-lowest).clamp(min=0)
    if scheme.has_minimum:
        steps = torch.stack([(highest + minimum) / scheme.high, minimum], -1)
    else:
        steps = (highest.maximum(minimum) / scheme.high)[..., None]
    widest = steps.unflatten(0, (len(w) // SUPER_BLOCK, -1)).amax(1)
    return as_stored(widest / scheme.factors[1], scheme).float()


def _stored(steps: Tensor, scales: Tensor | None, scheme: QuantScheme) -> tuple[Tensor, Tensor]:
    """Return what the file would hold for these steps, and the steps that this gives."""
    if scales is not None and scheme.has_fp8_steps:
        factors = nearest_float(steps / scales, E4M3)
        return factors, factors * scales
    if scales is None or scheme.factors is None:
        steps = as_stored(steps, scheme).float()
        return steps, steps
    factors = (steps / scales).nan_to_num_(0, 0, 0).round_().clamp_(*scheme.factors)
    return factors, factors * scales


def _round_group(
    w: Tensor, u: Tensor, options: Tensor, steps: Tensor, scheme: QuantScheme, kept: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's best option, its levels, and its errors over U's diagonal. The options give the `steps`."""
    # A step that is too small to store is zero. Then any level will do, and the weights must still count as lost.
    step = steps[..., 0].masked_fill(steps[..., 0] == 0, 2.0**-30)
    diagonal = u.diagonal()
    x = w[:, None].contiguous() * step.reciprocal()
    if scheme.has_minimum:
        x += steps[..., 1] / step
    errors, losses = torch.empty_like(x), torch.zeros_like(step).flatten()
    costs = diagonal.square().reciprocal()
    for number, column, error in columns_in_turn(x.flatten(1), u / diagonal[:, None], errors.flatten(1), STRIDE):
        levels = nearest_levels(column, scheme)
        if kept is not None:
            levels.view(x.shape[1:]).mul_(kept[number])
        torch.sub(column, levels, out=error)
        losses.addcmul_(torch.mul(error, costs[number], out=levels), error)
    best = (losses.view_as(step) * step.square()).min(0, keepdim=True).indices
    option = options.gather(0, best[..., None].expand(1, *options.shape[1:]))[0]
    levels, errors = (tried.gather(1, best.expand(len(w), 1, -1))[:, 0] for tried in (x, errors))
    return option, nearest_levels(levels, scheme), errors * step.gather(0, best) / diagonal[:, None]


def gptq(
    weight: Tensor,
    upper: Tensor,
    order: Tensor,
    scheme: QuantScheme,
    kept: Tensor | None = None,
    input_scales: Tensor | None = None,
    scale: Tensor | None = None,
) -> QuantisedWeight:
    """Quantise a weight. `upper` is the Hessian's factor in the `sweep_order`, and only `kept` may be non-zero.

    The factor's columns are multiplied by `input_scales` as they are used, which spares a copy of it. `scale` is that
    of the whole matrix, of which `weight` may be a part.
    """

    def factor(rows: slice, columns: slice) -> Tensor:
        return upper[rows, columns] if input_scales is None else upper[rows, columns] * input_scales[columns]

    w = loaded(weight).T.float()
    scales, span = _super_scales(w, scheme), scheme.group or BLOCK
    if scale is not None:
        scales = scale.expand(1, w.shape[1], 1)
    whole_row = None if scheme.group else candidate_steps(w, scheme)
    w = w[order].contiguous()
    kept = None if kept is None else kept.T[order]
    levels = torch.empty_like(w, dtype=torch.int8)
    errors = torch.empty_like(w)
    stored = []
    group_scales = None if scales is None else scales[order[::span] // (len(w) // len(scales))]
    for start in range(0, len(w), span):
        part = slice(start, start + span)
        first = start - start % BLOCK
        w[part].addmm_(factor(slice(first, start), part).T, errors[first:start], alpha=-1)
        own_scales = None if group_scales is None else group_scales[start // span]
        if scheme.codebook and own_scales is not None:
            rounded = codebooks.round_group(w[part], factor(part, part), own_scales, scheme)
        else:
            steps = candidate_steps(w[part], scheme) if whole_row is None else whole_row
            own_kept = None if kept is None else kept[part]
            rounded = _round_group(w[part], factor(part, part), *_stored(steps, own_scales, scheme), scheme, own_kept)
        option, own_levels, errors[part] = rounded
        levels[part] = as_int8(own_levels, scheme.has_fp8_levels)
        stored.append(option)
        if (end := start + span) % BLOCK == 0:
            w[end:] -= matmul(factor(slice(first, end), slice(end, None)).T, errors[first:end])
    chosen = torch.stack(stored)[order[::span].argsort()] if scheme.group else stored[0][None]
    levels = levels[order.argsort()].T.contiguous()
    chosen = chosen.transpose(0, 1).contiguous()
    if scales is None:
        return QuantisedWeight(scheme, levels, as_stored(chosen, scheme))
    scales = as_stored(scales.transpose(0, 1).contiguous(), scheme)
    return QuantisedWeight(scheme, levels, scales, as_int8(chosen, scheme.has_fp8_steps))
