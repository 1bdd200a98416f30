"""Quantised rows as the bytes of ggml's blocks."""

import numpy as np

from prunelab.quantisation.weights import QuantisedWeight


def packed(weight: QuantisedWeight) -> np.ndarray:
    """Return an array of (rows, bytes)."""
    scheme = weight.scheme
    levels = weight.levels.numpy().reshape(-1, scheme.multiple)
    scales = weight.scales.contiguous().numpy().reshape(len(levels), -1).view(np.uint8)
    factors = np.empty(0, np.uint8) if weight.factors is None else weight.factors.numpy().view(np.uint8)
    indices = np.searchsorted(scheme.levels, levels) if scheme.levels else levels.astype(np.int16) - scheme.low
    codes = indices.astype(np.uint8)
    match scheme.name:
        case "Q8_0":
            parts = [scales, levels.view(np.uint8)]
        case "Q4_0" | "IQ4_NL":
            parts = [scales, _interleaved(codes, 4, 16)]
        case "Q5_0":
            parts = [scales, np.packbits(codes >> 4, axis=1, bitorder="little"), _interleaved(codes & 15, 4, 16)]
        case "Q4_K":
            parts = [scales, _six_bit_factors(factors.reshape(len(levels), 8, 2)), _interleaved(codes, 4, 32)]
        case "Q6_K":
            low = _interleaved(codes & 15, 4, 64)
            high = _interleaved(codes >> 4, 2, 32)
            parts = [low, high, factors.reshape(len(levels), 16), scales]
    return np.concatenate(parts, axis=1).reshape(len(weight.levels), -1)


def _interleaved(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Return bytes that each hold codes which lie `run` apart, the first in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    shifted = codes.reshape(len(codes), -1, len(shifts), run) << shifts
    return np.bitwise_or.reduce(shifted, 2).reshape(len(codes), -1)


def _six_bit_factors(factors: np.ndarray) -> np.ndarray:
    """Pack eight steps and minimums in twelve bytes: the last four pairs give their top bits to the first four's."""
    first, last = factors[:, :4], factors[:, 4:]
    whole = first | (last >> 4 << 6)
    low_bits = last[..., 0] & 15 | (last[..., 1] & 15) << 4
    return np.concatenate([whole[..., 0], whole[..., 1], low_bits], axis=1)
