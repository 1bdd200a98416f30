"""The κ meter: a feature's complexity class, read from its shape over rank."""

from dataclasses import dataclass

import numpy as np
from scipy.fft import dct

LOW_FREQUENCIES = 24  # half-waves over the whole rank; the classes' smoothing passes fewer
ROUGH_SHARE = 0.01
ROUGH_TURNS = 24


@dataclass(frozen=True)
class CurveShape:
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
    # Spearman's, by hand: importing scipy.stats would stall the bench for a second.
    _, place, ties = np.unique(indicator, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - ties / 2)[place]
    return CurveShape(
        rank_correlation=float(np.corrcoef(np.arange(len(indicator)), ranks)[0, 1]),
        turning_points=int(np.count_nonzero(np.diff(signs))),
        high_frequency_share=float(energy[LOW_FREQUENCIES:].sum() / energy.sum()),
    )


def measure_kappa(indicators: np.ndarray) -> int:
    """A class is as complex as its most complex indicator."""
    return max(shape_of(row).kappa for row in np.atleast_2d(indicators))
