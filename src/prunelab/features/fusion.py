"""From fusion weights to the channels kept: score = u + Σ w·φ, then Top-K."""

import hashlib
from collections.abc import Sequence

import numpy as np

from prunelab.features.classes import Layer, indicators, kappa_of, ranks, reference_indicators  # noqa: F401

Selection = list[np.ndarray]  # It holds the indices of each layer's kept units, in ascending order.


def kept_count(channels: int, sparsity: float) -> int:
    return max(1, round((1 - sparsity) * channels))


def top(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest scores, in ascending order. Of tied ones, the later is kept."""
    if 0 < count <= len(scores):  # Without a tie at the edge, no sort is needed.
        best = np.flatnonzero(~(scores < np.partition(scores, -count)[-count]))
        if len(best) == count:
            return best
    return np.sort(np.argsort(scores, kind="stable")[len(scores) - count :])


def top_of_each(scores: Sequence[np.ndarray], sparsity: float) -> Selection:
    return [top(layer, kept_count(len(layer), sparsity)) for layer in scores]


def global_widths(scores: Sequence[np.ndarray], sparsity: float, least_width: float) -> list[int]:
    """Return the widths under one Top-K across layers, above a minimum width. They total what `top_of_each` keeps."""
    uniform = [kept_count(len(layer), sparsity) for layer in scores]
    floors = [min(kept_count(len(layer), 1 - least_width), n) for layer, n in zip(scores, uniform, strict=True)]
    contested = [np.sort(layer)[: len(layer) - floor] for layer, floor in zip(scores, floors, strict=True)]
    owner = np.repeat(np.arange(len(scores)), [len(layer) for layer in contested])
    won = owner[top(np.concatenate(contested), sum(uniform) - sum(floors))]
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
        self.indicators = [indicators(feature, Layer(np.sort(layer), sparsity, seed)) for layer in signal]
        count = len(self.indicators[0])
        self.lower = np.full(count, 0.0 if kappa_of(feature) == 0 else -2.0)
        self.upper, self.equal = np.full(count, 2.0), np.ones(count)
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
            scores, widths = [ranks(phi.shape[1]) + weights @ phi for phi in self.indicators], self.widths
        kept_ranks = map(top, scores, widths)
        return [np.sort(channels[kept]) for channels, kept in zip(self.by_rank, kept_ranks, strict=True)]
