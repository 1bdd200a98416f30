"""The indicators of each feature class. The names are Li and Li's; the formulas are our reconstruction."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import entr

from prunelab.errors import InputError
from prunelab.files import seed_from

SMOOTHING = 0.03
PEAK, VARIANCE, RANGE, MEAN, LYAPUNOV, ENTROPY = range(6)


@dataclass(frozen=True)
class Layer:
    """What a feature may know of one layer."""

    values: np.ndarray  # the driving signal, ascending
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
    """Six statistics of the logistic map at each rank's growth rate."""
    r = 3.57 + 0.43 * ranks(channels)
    x = np.full(channels, 0.3)
    steps = []
    for _ in range(200 + 256):
        x = r * x * (1 - x)
        steps.append(x)
    orbit = np.array(steps[200:])
    lyapunov = np.log(np.maximum(np.abs(r * (1 - 2 * orbit)), 1e-12)).mean(0)
    counts = (np.minimum(orbit * 32, 31).astype(int)[..., None] == np.arange(32)).sum(0)
    entropy = entr(counts / counts.sum(1, keepdims=True)).sum(1)
    return np.stack([orbit.max(0), orbit.var(0), np.ptp(orbit, axis=0), orbit.mean(0), lyapunov, entropy])


def chaos(*statistics: int, smooth: bool) -> Callable[[Layer], np.ndarray]:
    def of(layer: Layer) -> np.ndarray:
        raw = orbit_statistics(len(layer.u))[list(statistics)]
        return gaussian_filter1d(raw, SMOOTHING * len(layer.u), mode="nearest") if smooth else raw

    return of


def random_spline(layer: Layer) -> np.ndarray:
    from scipy.interpolate import PchipInterpolator  # slow to import, and the bench draws these shapes

    return PchipInterpolator(np.linspace(0, 1, 8), np.sort(layer.rng("spline").random(8)))(layer.u)


def pure_magnitude(layer: Layer) -> np.ndarray:
    m = unit_range(layer.values)
    return np.stack([4 * m * (1 - m), np.sin(2 * np.pi * m), np.cos(3 * np.pi * m), np.abs(m - np.median(m))])


def sines(layer: Layer) -> np.ndarray:
    return np.sin(np.pi * np.arange(1, 5)[:, None] * layer.u)


def weierstrass(layer: Layer) -> np.ndarray:
    n = np.arange(6)[:, None]
    return np.cumsum(0.5**n * np.cos(3.0**n * np.pi * layer.u), axis=0)[2:]


def bump(layer: Layer) -> np.ndarray:
    return np.exp(-0.5 * ((layer.u - layer.sparsity) / 0.1) ** 2)


def noise(layer: Layer) -> np.ndarray:
    return layer.rng("noise").random((4, len(layer.u)))


CLASSES: dict[str, Callable[[Layer], np.ndarray]] = {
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


def indicators(feature: str, layer: Layer) -> np.ndarray:
    """The class's indicators as rows over ascending rank, each scaled to [0, 1]."""
    raw = CLASSES[feature](layer) if feature in CLASSES else _users_own(feature, layer.u)
    return unit_range(np.atleast_2d(raw))


def unit_range(rows: np.ndarray) -> np.ndarray:
    span = np.ptp(rows, axis=-1, keepdims=True)
    return (rows - rows.min(-1, keepdims=True)) / np.where(span > 0, span, 1)


def _users_own(feature: str, u: np.ndarray) -> np.ndarray:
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
