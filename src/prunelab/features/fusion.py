"""From fusion weights to the channels kept: score = u + Σ w·φ, then Top-K."""

import hashlib
from collections.abc import Sequence

import numpy as np

from prunelab.features.classes import Layer, indicators, ranks
from prunelab.features.kappa import measure_kappa
from prunelab.specs.catalogue import FEATURES

Selection = list[np.ndarray]  # the kept channels of each layer, ascending
METER_CHANNELS = 1536


def kept_count(channels: int, sparsity: float) -> int:
    return max(1, round((1 - sparsity) * channels))


def top(scores: np.ndarray, count: int) -> np.ndarray:
    """The `count` best entries; of tied ones, the later."""
    if 0 < count <= len(scores):  # without a tie at the edge, no sort is needed
        best = np.flatnonzero(~(scores < np.partition(scores, -count)[-count]))
        if len(best) == count:
            return best
    return np.sort(np.argsort(scores, kind="stable")[len(scores) - count :])


def top_of_each(scores: Sequence[np.ndarray], sparsity: float) -> Selection:
    return [top(layer, kept_count(len(layer), sparsity)) for layer in scores]


def global_widths(scores: Sequence[np.ndarray], sparsity: float, least_width: float) -> list[int]:
    """The widths under one Top-K across layers, above a least width; as many channels as `top_of_each` keeps."""
    uniform = [kept_count(len(layer), sparsity) for layer in scores]
    floors = [min(kept_count(len(layer), 1 - least_width), n) for layer, n in zip(scores, uniform, strict=True)]
    contested = [np.sort(layer)[: len(layer) - floor] for layer, floor in zip(scores, floors, strict=True)]
    owner = np.repeat(np.arange(len(scores)), [len(layer) for layer in contested])
    won = owner[top(np.concatenate(contested), sum(uniform) - sum(floors))]
    return (np.bincount(won, minlength=len(scores)) + floors).tolist()


def kept_masks(selection: Selection, widths: Sequence[int]) -> list[np.ndarray]:
    """For each layer, whether each of its units is kept."""
    return [np.isin(np.arange(width), kept) for width, kept in zip(widths, selection, strict=True)]


def selection_hash(selection: Selection) -> str:
    layers = b"|".join(np.asarray(kept, dtype="<i4").tobytes() for kept in selection)
    return hashlib.sha256(layers).hexdigest()[:16]


def reference_indicators(feature: str, sparsity: float = 0.7, seed: int = 0) -> np.ndarray:
    """A class on a standard layer, so that its κ and its plot do not depend on the model."""
    return indicators(feature, Layer(ranks(METER_CHANNELS), sparsity, seed))


def kappa_of(feature: str) -> int | None:
    """The table's κ, None for a control, or the meter's for a user's own feature."""
    return FEATURES[feature].kappa if feature in FEATURES else measure_kappa(reference_indicators(feature))


def has_shape(feature: str, units: int) -> bool:
    """Whether so few ranks can hold what gives the class its κ."""
    return measure_kappa(indicators(feature, Layer(ranks(units), 0.7, 0))) >= (kappa_of(feature) or 0)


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
        self.indicators = [indicators(feature, Layer(np.sort(layer), sparsity, seed)) for layer in signal]
        count = len(self.indicators[0])
        lower, upper, equal = [0.0 if kappa_of(feature) == 0 else -2.0] * count, [2.0] * count, [1.0] * count
        if per_block:
            lower, upper, equal = (
                [*row, offset] * len(signal) for row, offset in ((lower, -1), (upper, 1), (equal, 0))
            )
        self.lower, self.upper, self.equal = np.array(lower), np.array(upper), np.array(equal)

    def select(self, weights: np.ndarray) -> Selection:
        if self.per_block:
            rows = zip(weights.reshape(len(self.indicators), -1), self.indicators, strict=True)
            scores = [ranks(phi.shape[1]) + w[:-1] @ phi + w[-1] for w, phi in rows]
        else:
            scores = [ranks(phi.shape[1]) + weights @ phi for phi in self.indicators]
        widths = global_widths(scores, self.sparsity, self.least_width) if self.per_block else self.widths
        kept = [top(layer, width) for layer, width in zip(scores, widths, strict=True)]
        return [np.sort(channels[places]) for channels, places in zip(self.by_rank, kept, strict=True)]
