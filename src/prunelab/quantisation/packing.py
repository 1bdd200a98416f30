"""Quantised rows as the bytes of ggml's blocks."""

import numpy as np

from prunelab.quantisation.weights import IQ4_LEVELS, QuantisedWeight


def packed(rounded: QuantisedWeight) -> np.ndarray:
    """Of (rows, bytes)."""
    grid = rounded.grid
    levels = rounded.levels.numpy().reshape(-1, grid.multiple)
    scales = rounded.scales.contiguous().numpy().reshape(len(levels), -1).view(np.uint8)
    factors = np.empty(0, np.uint8) if rounded.factors is None else rounded.factors.numpy().view(np.uint8)
    codes = (np.searchsorted(IQ4_LEVELS, levels) if grid.levels else levels.astype(np.int16) - grid.low).astype(
        np.uint8
    )
    match grid.name:
        case "Q8_0":
            parts = [scales, levels.view(np.uint8)]
        case "Q4_0" | "IQ4_NL":
            parts = [scales, _interleaved(codes, 4, 16)]
        case "Q5_0":
            parts = [scales, np.packbits(codes >> 4, axis=1, bitorder="little"), _interleaved(codes & 15, 4, 16)]
        case "Q4_K":
            parts = [scales, _six_bit_factors(factors.reshape(len(levels), 8, 2)), _interleaved(codes, 4, 32)]
        case "Q6_K":
            low, high = _interleaved(codes & 15, 4, 64), _interleaved(codes >> 4, 2, 32)
            parts = [low, high, factors.reshape(len(levels), 16), scales]
    return np.concatenate(parts, axis=1).reshape(len(rounded.levels), -1)


def _interleaved(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """A byte holds codes that lie `run` apart, the first in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(codes.reshape(len(codes), -1, len(shifts), run) << shifts, 2).reshape(len(codes), -1)


def _six_bit_factors(factors: np.ndarray) -> np.ndarray:
    """Eight steps and minimums in twelve bytes: the last four pairs give their top bits to the first four's bytes."""
    first, last = factors[:, :4], factors[:, 4:]
    whole = first | (last >> 4 << 6)
    return np.concatenate([whole[..., 0], whole[..., 1], last[..., 0] & 15 | (last[..., 1] & 15) << 4], axis=1)
