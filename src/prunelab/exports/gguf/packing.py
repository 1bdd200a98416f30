"""Quantised rows as the bytes of ggml's blocks."""

from functools import cache, reduce

import numpy as np

from prunelab.formats import FP4_LEVELS, QuantScheme
from prunelab.quantisation.weights import QuantisedWeight

FP4_CODES = np.array([15, 14, 13, 12, 11, 10, 9, 0, 1, 2, 3, 4, 5, 6, 7], np.uint8)  # for each of `FP4_LEVELS`


@cache
def codes_of(type_name: str) -> np.ndarray:
    """Return a codebook type's magnitudes, as (codes, weights of a code)."""
    from gguf import quants

    decoder = getattr(quants, type_name)
    decoder.init_grid()
    return decoder.grid[0, 0]


def packed(weight: QuantisedWeight) -> np.ndarray:
    """Return an array of (rows, bytes)."""
    scheme = weight.scheme
    levels = weight.levels.numpy().reshape(-1, scheme.multiple)
    scales = weight.scales.float().numpy().reshape(len(levels), -1)
    factors = np.empty(0, np.int8) if weight.factors is None else weight.factors.numpy().reshape(len(levels), -1)
    parts = (_codebook_parts if scheme.codebook else _scalar_parts)(scheme, levels, scales, factors)
    return np.concatenate(parts, axis=1).reshape(len(weight.levels), -1)


def _scalar_parts(scheme: QuantScheme, levels: np.ndarray, steps: np.ndarray, factors: np.ndarray) -> list[np.ndarray]:
    indices = np.searchsorted(scheme.levels, levels) if scheme.levels else levels.astype(np.int16) - scheme.low
    codes = indices.astype(np.uint8)
    if scheme.levels == FP4_LEVELS:  # Its scale is an exponent alone, for the values and not for the doubled levels.
        return [(np.frexp(steps)[1] + 127).astype(np.uint8), _interleaved(FP4_CODES[codes], 4, 16)]
    # The types without super-blocks add their minimum, where the K types subtract theirs.
    scales = _bytes(steps * [1, -1] if scheme.has_minimum and not scheme.factors else steps, "<f2")
    unsigned, shifted = factors.view(np.uint8), (factors + 32).view(np.uint8)
    match scheme.name:
        case "Q8_0":
            return [scales, levels.view(np.uint8)]
        case "Q4_0" | "Q4_1" | "IQ4_NL":
            return [scales, _interleaved(codes, 4, 16)]
        case "Q5_0" | "Q5_1":
            return [scales, _interleaved(codes >> 4, 1, 1), _interleaved(codes & 15, 4, 16)]
        case "IQ4_XS":
            high, low = _interleaved(shifted >> 4, 2, 1), _interleaved(shifted & 15, 4, 1)
            return [scales, high, low, _interleaved(codes, 4, 16)]
        case "Q2_K":
            return [_interleaved(unsigned, 4, 1), _interleaved(codes, 2, 32), scales]
        case "Q3_K":
            low, high = _interleaved(shifted & 15, 4, 8), _interleaved(shifted >> 4, 2, 4)
            return [_interleaved(codes >> 2, 1, 32), _interleaved(codes & 3, 2, 32), low, high, scales]
        case "Q4_K":
            return [scales, _six_bit_factors(unsigned), _interleaved(codes, 4, 32)]
        case "Q5_K":
            high, low = _interleaved(codes >> 4, 1, 32), _interleaved(codes & 15, 4, 32)
            return [scales, _six_bit_factors(unsigned), high, low]
        case "Q6_K":
            return [_interleaved(codes & 15, 4, 64), _interleaved(codes >> 4, 2, 32), unsigned, scales]
    raise NotImplementedError(scheme.name)


def _codebook_parts(scheme: QuantScheme, levels: np.ndarray, steps: np.ndarray, odd: np.ndarray) -> list[np.ndarray]:
    scales, factors = _bytes(steps, "<f2"), odd.view(np.uint8) >> 1
    codes, signs = _code_numbers(np.abs(levels), scheme.name), _interleaved((levels < 0).view(np.uint8), 1, 1)
    low, high = codes.astype(np.uint8), (codes >> 8).astype(np.uint8)
    match scheme.name:
        case "IQ3_S":
            return [scales, low, _interleaved(high, 1, 1), signs, _interleaved(factors, 4, 1)]
        case "IQ3_XXS":
            return [scales, low, _signs_and_factors(signs, factors)]
        case "IQ2_S":
            return [scales, low, signs, _interleaved(high, 2, 1), _interleaved(factors, 4, 1)]
        case "IQ2_XS":  # The eighth sign follows from the other seven.
            return [scales, _bytes(codes | signs.astype(np.uint16) << 9, "<u2"), _interleaved(factors, 4, 1)]
        case "IQ2_XXS":
            by_group = [part.reshape(len(levels), -1, 4) for part in (low, _signs_and_factors(signs, factors))]
            return [scales, np.concatenate(by_group, axis=2).reshape(len(levels), -1)]
    raise NotImplementedError(scheme.name)


def _code_numbers(magnitudes: np.ndarray, type_name: str) -> np.ndarray:
    """Return the place in the codebook of each run of magnitudes. A run's bytes, read as one integer, are its key."""
    codebook = codes_of(type_name)
    as_keys = f"<u{codebook.shape[1]}"
    keys = codebook.astype(np.int8).view(as_keys)[:, 0]
    order = keys.argsort()
    return order[np.searchsorted(keys[order], magnitudes.view(as_keys))].astype(np.uint16)


def _signs_and_factors(signs: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return 32 bits for each group: seven signs of each eight weights, and then its factor."""
    shifted = (signs.reshape(*factors.shape, 4) & 127).astype(np.uint32) << np.arange(0, 28, 7, dtype=np.uint32)
    return _bytes(np.bitwise_or.reduce(shifted, 2) | factors.astype(np.uint32) << 28, "<u4")


def _bytes(values: np.ndarray, dtype: str) -> np.ndarray:
    return values.astype(dtype).view(np.uint8)


def _interleaved(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Return bytes that each hold codes which lie `run` apart, the first in its lowest bits."""
    parts = codes.reshape(len(codes), -1, 8 // bits, run)
    return reduce(np.bitwise_or, (parts[:, :, place] << place * bits for place in range(8 // bits))).reshape(
        len(codes), -1
    )


def _six_bit_factors(factors: np.ndarray) -> np.ndarray:
    """Pack eight steps and minimums in twelve bytes: the last four pairs give their top bits to the first four's."""
    first, last = np.split(factors.reshape(len(factors), 8, 2), 2, axis=1)
    whole = first | (last >> 4 << 6)
    low_bits = last[..., 0] & 15 | (last[..., 1] & 15) << 4
    return np.concatenate([whole[..., 0], whole[..., 1], low_bits], axis=1)
