"""Rounding to a codebook inside the GPTQ sweep: eight weights are rounded together, and later ones make up for them.

Searching a whole codebook is slow. So a table of nearest codes first ranks a group's candidate steps, and only the
best gets the exact search, which weighs each input by what its error costs.
"""

from functools import cache
from pkgutil import resolve_name

import torch
from torch import Tensor

from prunelab.formats import SUPER_BLOCK, Codebook, QuantScheme
from prunelab.hardware.devices import HOST, upload

SIGN_RUN = 8  # weights whose signs are stored together
REACHES = (0.75, 1.3)  # of the candidate steps, as a share of the typical one
CANDIDATES, QUICK_CANDIDATES = 8, 3
HEADROOM = 1.3  # of a super-block's scale, since the sweep makes the later weights larger
TABLE_BINS = {4: 24, 8: 5}  # for each weight, by the length of a code
SEARCHED_AT_ONCE = {"cpu": 1 << 18, "gpu": 1 << 25}  # distances; on a CPU they stay in its cache
CODES_IN_A_SET = 16


def _codebook(scheme: QuantScheme) -> Codebook:
    assert scheme.codebook is not None
    return scheme.codebook


@cache
def _codes(scheme: QuantScheme, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(resolve_name(_codebook(scheme).loader)(scheme.name)), device)


def _nearest_codes(magnitudes: Tensor, costs: Tensor, codes: Tensor) -> Tensor:
    """Return the number of the nearest code to each column of `magnitudes`, where errors have these `costs`."""
    slopes, offsets = codes * costs, (codes.square() @ costs)[:, None] / -2
    numbers = []
    for part in magnitudes.split(SEARCHED_AT_ONCE["cpu" if codes.is_cpu else "gpu"] // len(codes), 1):
        scores = torch.addmm(offsets, slopes, part).unflatten(0, (CODES_IN_A_SET, -1))
        # A maximum is many times faster than its index, so the best set of codes is found first.
        best_set = scores.amax(0).max(0).indices
        within = scores.gather(1, best_set.expand(CODES_IN_A_SET, 1, -1))[:, 0].max(0).indices
        numbers.append(within * scores.shape[1] + best_set)
    return torch.cat(numbers)


@cache
def _table(scheme: QuantScheme, device: torch.device) -> tuple[Tensor, float]:
    """Return the number of the nearest code for each cell of a grid of magnitudes, and the width of a cell."""
    codes = _codes(scheme, HOST)
    length = codes.shape[1]
    width = scheme.high * 1.1 / TABLE_BINS[length]
    middles = (torch.arange(TABLE_BINS[length]) + 0.5) * width
    cells = torch.cartesian_prod(*[middles] * length).T.contiguous()
    return upload(_nearest_codes(cells, torch.ones(length), codes).int(), device), width


def _typical_steps(w: Tensor, scheme: QuantScheme) -> Tensor:
    """Return a step for groups of (..., weights, rows). It gives them the codes' size, unless that clips too much."""
    by_size = w.square().mean(-2).sqrt() / _codes(scheme, w.device).square().mean().sqrt()
    return by_size.maximum(w.abs().amax(-2) / (1.25 * scheme.high))


def super_scales(w: Tensor, scheme: QuantScheme) -> Tensor:
    """Return the scales, as (super-blocks, rows, 1), with which the widest group of each just fits."""
    assert scheme.factors is not None
    steps = _typical_steps(w.unflatten(0, (-1, scheme.group)), scheme)
    widest = steps.unflatten(0, (len(w) // SUPER_BLOCK, -1)).amax(1)
    return (HEADROOM * widest / (scheme.factors[1] * _codebook(scheme).factor_unit))[..., None]


def _magnitudes(w: Tensor, costs: Tensor, scheme: QuantScheme) -> Tensor:
    """Return the magnitudes of runs of (..., 8, columns). One that must take the wrong sign is negative."""
    magnitudes = w.abs()
    if not _codebook(scheme).has_even_signs:
        return magnitudes
    is_odd = (w < 0).sum(-2, keepdim=True) % 2
    cheapest = (magnitudes * costs[..., None]).min(-2, keepdim=True).indices
    return magnitudes.scatter_(-2, cheapest, magnitudes.gather(-2, cheapest) * (1 - 2 * is_odd))


def _best_factors(w: Tensor, costs: Tensor, unit: Tensor, scheme: QuantScheme) -> Tensor:
    """Return each row's factor for this group. A factor of 1 gives a step of `unit`."""
    assert scheme.factors is not None
    codes, (table, width) = _codes(scheme, w.device), _table(scheme, w.device)
    length, bins = codes.shape[1], TABLE_BINS[codes.shape[1]]
    reaches = upload(torch.linspace(*REACHES, QUICK_CANDIDATES if scheme.is_quick else CANDIDATES), w.device)
    factors = (2 * (reaches[:, None] * _typical_steps(w, scheme) / unit / 2).floor() + 1).clamp_(*scheme.factors)
    steps = factors * unit
    magnitudes = _magnitudes(w.unflatten(0, (-1, SIGN_RUN)), costs.view(-1, SIGN_RUN), scheme)
    x = magnitudes.view(-1, length, w.shape[1]).mT.contiguous()[:, None] / steps[..., None]
    places = bins ** torch.arange(length - 1, -1, -1, device=w.device, dtype=w.dtype)
    cells = (x / width).floor_().clamp_(0, bins - 1) @ places
    x -= torch.embedding(codes, table.index_select(0, cells.flatten().int())).view_as(x)
    losses = (x.square_().flatten(1, 2) @ costs.view(-1, length, 1)).sum(0).view_as(steps) * steps.square()
    return factors.gather(0, losses.min(0, keepdim=True).indices)[0]


def round_group(w: Tensor, u: Tensor, scales: Tensor, scheme: QuantScheme) -> tuple[Tensor, Tensor, Tensor]:
    """Return a group's factors as (rows, 1), its levels, and its errors in the units of the sweep."""
    codes, unit = _codes(scheme, w.device), scales[:, 0] * _codebook(scheme).factor_unit
    # A scale that is too small to store is zero. Then any code will do, and the weights must still count as lost.
    unit = unit.masked_fill(unit == 0, 2.0**-40)
    factors = _best_factors(w, u.diagonal().square().reciprocal(), unit, scheme)
    x = w / (factors * unit)
    levels, errors = torch.empty_like(x), torch.empty_like(x)
    inverse = torch.linalg.solve_triangular(u, torch.eye(len(u), device=u.device), upper=True)
    for start in range(0, len(w), SIGN_RUN):
        run = slice(start, start + SIGN_RUN)
        values = torch.addmm(x[run], u[:start, run].T, errors[:start], alpha=-1)
        costs = inverse[run, run].square().sum(1)
        magnitudes = _magnitudes(values, costs, scheme)
        parts = zip(magnitudes.split(codes.shape[1]), costs.split(codes.shape[1]), strict=True)
        nearest = torch.cat([torch.embedding(codes, _nearest_codes(*part, codes)).T for part in parts])
        levels[run] = nearest.where((values < 0) == magnitudes.signbit(), -nearest)
        errors[run] = inverse[run, run].T @ (values - levels[run])
    return factors[:, None], levels, errors * (factors * unit)
