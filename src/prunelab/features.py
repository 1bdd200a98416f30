"""Feature classes over channel rank, the κ meter, and their fusion into a selection: score = u + Σ w·φ, then Top-K.

The classes' names are Li and Li's. The formulas are our reconstruction.
"""

import hashlib
import importlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.fft import dct
from scipy.ndimage import gaussian_filter1d
from scipy.special import entr

from prunelab.errors import InputError
from prunelab.files import seed_from
from prunelab.specs.choices import FEATURES

SMOOTHING = 0.03
PEAK, VARIANCE, RANGE, MEAN, LYAPUNOV, ENTROPY = range(6)
METER_CHANNELS = 1536
LOW_FREQUENCIES = 24  # It counts half-waves over all the ranks. The classes' smoothing passes fewer.
ROUGH_SHARE = 0.01
ROUGH_TURNS = 24
Selection = list[np.ndarray]  # It holds the indices of each layer's kept units, in ascending order.


class RankedLayer(NamedTuple):
    """What a feature may know of one layer."""

    values: np.ndarray  # These are the signal's scores, in ascending order.
    sparsity: float
    seed: int

    @property
    def u(self) -> np.ndarray:
        return ranks(len(self.values))

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(seed_from(purpose, self.seed))


def ranks(channels: int) -> np.ndarray:
    return (np.arange(channels) + 0.5) / channels


@lru_cache(maxsize=32)
def orbit_statistics(channels: int) -> np.ndarray:
    """Return six statistics of the logistic map at each rank's growth rate."""
    r = 3.57 + 0.43 * ranks(channels)
    x = np.full(channels, 0.3)
    steps = []
    for _ in range(200 + 256):
        x = r * x * (1 - x)
        steps.append(x)
    orbit = np.array(steps[200:])
    lyapunov = np.log(np.maximum(np.abs(r * (1 - 2 * orbit)), 1e-12)).mean(0)
    bins = np.minimum(orbit * 32, 31).astype(int)
    counts = (bins[..., None] == np.arange(32)).sum(0)
    entropy = entr(counts / counts.sum(1, keepdims=True)).sum(1)
    return np.stack([orbit.max(0), orbit.var(0), np.ptp(orbit, axis=0), orbit.mean(0), lyapunov, entropy])


def chaos(*statistics: int, smooth: bool) -> Callable[[RankedLayer], np.ndarray]:
    def feature(layer: RankedLayer) -> np.ndarray:
        raw = orbit_statistics(len(layer.u))[list(statistics)]
        return gaussian_filter1d(raw, SMOOTHING * len(layer.u), mode="nearest") if smooth else raw

    return feature


def random_spline(layer: RankedLayer) -> np.ndarray:
    from scipy.interpolate import PchipInterpolator  # It is slow to import, and the bench draws these shapes.

    return PchipInterpolator(np.linspace(0, 1, 8), np.sort(layer.rng("spline").random(8)))(layer.u)


def pure_magnitude(layer: RankedLayer) -> np.ndarray:
    m = unit_range(layer.values)
    return np.stack([4 * m * (1 - m), np.sin(2 * np.pi * m), np.cos(3 * np.pi * m), np.abs(m - np.median(m))])


def sines(layer: RankedLayer) -> np.ndarray:
    return np.sin(np.pi * np.arange(1, 5)[:, None] * layer.u)


def weierstrass(layer: RankedLayer) -> np.ndarray:
    n = np.arange(6)[:, None]
    return np.cumsum(0.5**n * np.cos(3.0**n * np.pi * layer.u), axis=0)[2:]


def bump(layer: RankedLayer) -> np.ndarray:
    return np.exp(-0.5 * ((layer.u - layer.sparsity) / 0.1) ** 2)


def noise(layer: RankedLayer) -> np.ndarray:
    return layer.rng("noise").random((4, len(layer.u)))


CLASSES: dict[str, Callable[[RankedLayer], np.ndarray]] = {
    "V1a": chaos(PEAK, smooth=True),
    "V1d": chaos(RANGE, smooth=True),
    "RandomSpline": random_spline,
    "V1b": chaos(VARIANCE, smooth=True),
    "V1": chaos(PEAK, VARIANCE, RANGE, MEAN, smooth=True),
    "A5_Log6_smooth": chaos(PEAK, VARIANCE, RANGE, MEAN, LYAPUNOV, ENTROPY, smooth=True),
    "A5": chaos(PEAK, VARIANCE, RANGE, MEAN, smooth=False),
    "A5_Log6": chaos(PEAK, VARIANCE, RANGE, MEAN, LYAPUNOV, ENTROPY, smooth=False),
    "PureMag4": pure_magnitude,
    "NL_sin": sines,
    "Weier4": weierstrass,
    "Bump": bump,
    "Noise": noise,
}


def indicators(feature: str, layer: RankedLayer) -> np.ndarray:
    """Return the class's indicators as rows over ascending rank, each scaled to [0, 1]."""
    raw = CLASSES[feature](layer) if feature in CLASSES else _user_feature(feature, layer.u)
    return unit_range(np.atleast_2d(raw))


def unit_range(rows: np.ndarray) -> np.ndarray:
    span = np.ptp(rows, axis=-1, keepdims=True)
    return (rows - rows.min(-1, keepdims=True)) / np.where(span > 0, span, 1)


def _user_feature(feature: str, u: np.ndarray) -> np.ndarray:
    module, _, function = feature.partition(":")
    try:
        rows = np.atleast_2d(np.asarray(getattr(importlib.import_module(module), function)(u), dtype=float))
    except Exception as error:
        raise InputError(
            f"Feature {feature} failed: {type(error).__name__}: {error}. "
            "It must be a function of the ranks u, in the working folder or on PYTHONPATH."
        ) from error
    if rows.ndim != 2 or rows.shape[1] != len(u) or not len(rows) or not np.isfinite(rows).all():
        raise InputError(f"Feature {feature} must return finite numbers of shape ({len(u)},) or (k, {len(u)}).")
    return rows


class CurveShape(NamedTuple):
    rank_correlation: float
    turning_points: int
    high_frequency_share: float

    @property
    def kappa(self) -> int:
        if self.turning_points == 0 and self.rank_correlation >= 0:
            return 0
        # A step has high frequencies but few turns, and rounding noise has turns but no energy.
        rough = self.high_frequency_share > ROUGH_SHARE and self.turning_points > 1
        return 2 if rough or (self.turning_points > ROUGH_TURNS and self.high_frequency_share > 1e-4) else 1


def shape_of(indicator: np.ndarray) -> CurveShape:
    if np.ptp(indicator) == 0:
        return CurveShape(0.0, 0, 0.0)
    steps = np.diff(indicator)
    signs = np.sign(steps[np.abs(steps) > 1e-12 * np.ptp(indicator)])
    energy = dct(indicator, norm="ortho")[1:] ** 2
    # Spearman's ρ is computed by hand, since importing scipy.stats would stall the bench for a second.
    _, inverse, ties = np.unique(indicator, return_inverse=True, return_counts=True)
    mean_ranks = (ties.cumsum() - ties / 2)[inverse]
    return CurveShape(
        rank_correlation=float(np.corrcoef(np.arange(len(indicator)), mean_ranks)[0, 1]),
        turning_points=int(np.count_nonzero(np.diff(signs))),
        high_frequency_share=float(energy[LOW_FREQUENCIES:].sum() / energy.sum()),
    )


def measure_kappa(indicators: np.ndarray) -> int:
    """Return the κ of a class, which is that of its most complex indicator."""
    return max(shape_of(row).kappa for row in np.atleast_2d(indicators))


def reference_indicators(feature: str, sparsity: float = 0.7, seed: int = 0) -> np.ndarray:
    """Return a class's indicators on a standard layer, so that its κ and its plot do not depend on the model."""
    return indicators(feature, RankedLayer(ranks(METER_CHANNELS), sparsity, seed))


def kappa_of(feature: str) -> int | None:
    """Return the table's κ, None for a control, or the meter's for a user's own feature."""
    return FEATURES[feature].kappa if feature in FEATURES else measure_kappa(reference_indicators(feature))


def has_shape(feature: str, units: int) -> bool:
    """Return whether so few ranks can hold what gives the class its κ."""
    return measure_kappa(indicators(feature, RankedLayer(ranks(units), 0.7, 0))) >= (kappa_of(feature) or 0)


def kept_count(channels: int, sparsity: float) -> int:
    return max(1, round((1 - sparsity) * channels))


def top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest scores, in ascending order. Of tied ones, the later is kept."""
    if 0 < count <= len(scores):  # Without a tie at the edge, no sort is needed.
        best = np.flatnonzero(~(scores < np.partition(scores, -count)[-count]))
        if len(best) == count:
            return best
    return np.sort(np.argsort(scores, kind="stable")[len(scores) - count :])


def top_of_each(scores: Sequence[np.ndarray], sparsity: float) -> Selection:
    return [top_indices(layer, kept_count(len(layer), sparsity)) for layer in scores]


def global_widths(scores: Sequence[np.ndarray], sparsity: float, least_width: float) -> list[int]:
    """Return the widths under one Top-K across layers, above a minimum width. They total what `top_of_each` keeps."""
    uniform = [kept_count(len(layer), sparsity) for layer in scores]
    floors = [min(kept_count(len(layer), 1 - least_width), n) for layer, n in zip(scores, uniform, strict=True)]
    contested = [np.sort(layer)[: len(layer) - floor] for layer, floor in zip(scores, floors, strict=True)]
    owner = np.repeat(np.arange(len(scores)), [len(layer) for layer in contested])
    won = owner[top_indices(np.concatenate(contested), sum(uniform) - sum(floors))]
    return (np.bincount(won, minlength=len(scores)) + floors).tolist()


def kept_masks(selection: Selection, widths: Sequence[int]) -> list[np.ndarray]:
    """Return a boolean mask of the kept units of each layer."""
    return [np.isin(np.arange(width), kept) for width, kept in zip(widths, selection, strict=True)]


def selection_hash(selection: Selection) -> str:
    layers = b"|".join(np.asarray(kept, dtype="<i4").tobytes() for kept in selection)
    return hashlib.sha256(layers).hexdigest()[:16]


class Fusion:
    """One feature class on one model: a box of weights, and the selection at each point in it."""

    def __init__(
        self,
        feature: str,
        signal: Sequence[np.ndarray],
        sparsity: float,
        seed: int,
        *,
        per_block: bool = False,
        least_width: float = 0.0,
        widths: Sequence[int] | None = None,
    ) -> None:
        self.widths = widths or [kept_count(len(layer), sparsity) for layer in signal]
        self.sparsity, self.per_block, self.least_width = sparsity, per_block, least_width
        self.by_rank = [np.argsort(layer, kind="stable") for layer in signal]
        self.indicators = [indicators(feature, RankedLayer(np.sort(layer), sparsity, seed)) for layer in signal]
        count = len(self.indicators[0])
        self.lower = np.full(count, 0.0 if kappa_of(feature) == 0 else -2.0)
        self.upper = np.full(count, 2.0)
        self.equal = np.ones(count)
        if per_block:  # Each block has its own weights, and then an offset.
            self.lower = np.tile([*self.lower, -1], len(signal))
            self.upper = np.tile([*self.upper, 1], len(signal))
            self.equal = np.tile([*self.equal, 0], len(signal))

    def select(self, weights: np.ndarray) -> Selection:
        if self.per_block:
            rows = zip(weights.reshape(len(self.indicators), -1), self.indicators, strict=True)
            scores = [ranks(phi.shape[1]) + row[:-1] @ phi + row[-1] for row, phi in rows]
            widths: Sequence[int] = global_widths(scores, self.sparsity, self.least_width)
        else:
            scores = [ranks(phi.shape[1]) + weights @ phi for phi in self.indicators]
            widths = self.widths
        kept_ranks = map(top_indices, scores, widths)
        return [np.sort(channels[kept]) for channels, kept in zip(self.by_rank, kept_ranks, strict=True)]
