"""A quantised weight as its file will hold it, and the levels that it may take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor

from prunelab.formats import E4M3, QuantScheme, SmallFloat
from prunelab.hardware.devices import upload
from prunelab.hardware.disk_tensors import DiskTensor, row_by_row

FLOAT32_EXPONENT = 0x7F800000  # the mask of its bits


def nearest_float(x: Tensor, kind: SmallFloat) -> Tensor:
    """Round float32 values as a cast to this type does, but in float32, which every device has and is fast at."""
    x = x.clamp(-kind.largest, kind.largest)
    powers = (x.detach().view(torch.int32) & FLOAT32_EXPONENT).view(torch.float32)
    spacing = powers.clamp_(min=kind.smallest_normal).mul_(2.0**-kind.mantissa_bits)
    return x.div_(spacing).round_().mul_(spacing)


def as_int8(values: Tensor, is_fp8: bool) -> Tensor:
    """Return whole numbers as they are, and E4M3 floats as their bits."""
    return values.to(torch.float8_e4m3fn).view(torch.int8) if is_fp8 else values.to(torch.int8)


def _from_int8(stored: Tensor, is_fp8: bool) -> Tensor:
    return stored.view(torch.float8_e4m3fn).float() if is_fp8 else stored


def nearest_levels(x: Tensor, scheme: QuantScheme) -> Tensor:
    """Return the nearest level for each value, which is given in units of its step."""
    if scheme.has_fp8_levels:
        return nearest_float(x, E4M3)
    if not scheme.levels:
        return x.round().clamp_(scheme.low, scheme.high)
    halves = (x - scheme.low).mul_(2).clamp_(0, 2 * (scheme.high - scheme.low)).int()
    return _levels_by_halves(scheme.levels, x.device).index_select(0, halves.flatten()).view(x.shape)


@cache
def _levels_by_halves(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the nearest level for each half unit from the lowest on. The borders between integers fall on halves."""
    values = torch.tensor(levels, dtype=torch.float32)
    middles = torch.arange(levels[0], levels[-1] + 0.5, 0.5) + 0.25
    return upload(values[(middles[:, None] - values).abs().argmin(1)], device)


def as_stored(scales: Tensor, scheme: QuantScheme) -> Tensor:
    if scheme.has_power_of_two_steps:
        scales = scales.clamp(min=2.0**-100).log2().round().exp2()
    return scales.to(getattr(torch, scheme.scale_dtype or "float16"))


@dataclass(frozen=True)
class QuantisedWeight:
    """A matrix as its file will hold it. The last axis of `scales` and `factors` has the step, and any minimum."""

    scheme: QuantScheme
    levels: Tensor  # int8, (rows, columns); E4M3 floats are held as their bits, here and in `factors`
    scales: Tensor  # (rows, groups or super-blocks, 1 or 2), in the scheme's dtype
    factors: Tensor | None = None  # int8, (rows, groups, 1 or 2)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def packed(self) -> dict[str, Tensor]:
        """Return the tensors for a checkpoint, with two levels in a byte if they have 4 bits."""
        scheme, tensors = self.scheme, self.tensors
        if scheme.high - scheme.low < 16 and self.levels.shape[1] % 2 == 0:
            first, second = (tensors.pop("levels") - scheme.low).view(torch.uint8).chunk(2, 1)
            tensors["nibbles"] = first | second << 4
        return tensors

    @staticmethod
    def unpacked(scheme: QuantScheme, tensors: Mapping[str, Tensor]) -> "QuantisedWeight":
        """Undo `packed`. Tensors that are on disk stay there."""
        parts, unpack = dict(tensors), partial(_from_nibbles, low=scheme.low)
        if (nibbles := parts.pop("nibbles", None)) is not None:
            parts["levels"] = row_by_row(unpack, [nibbles]) if isinstance(nibbles, DiskTensor) else unpack(nibbles)
        return QuantisedWeight(scheme, **parts)

    @property
    def nbytes(self) -> int:
        """The bytes that the weight takes in a file."""
        size = int(self.scheme.bits * self.levels.numel()) // 8
        steps = self.scales if self.factors is None else self.factors
        return size if self.scheme.has_signed_steps else size + steps.nbytes

    def values(self) -> Tensor:
        steps = self.scales.float()
        if self.factors is not None:
            steps = steps.repeat_interleave(self.factors.shape[1] // steps.shape[1], 1)
            steps = steps * _from_int8(self.factors, self.scheme.has_fp8_steps)
        if self.scheme.codebook:
            steps = steps * self.scheme.codebook.factor_unit
        values = _from_int8(self.levels, self.scheme.has_fp8_levels).unflatten(1, (steps.shape[1], -1)) * steps[..., :1]
        return (values - steps[..., 1:] if self.scheme.has_minimum else values).flatten(1)

    def rows(self, chosen: Tensor | slice) -> "QuantisedWeight":
        return QuantisedWeight(self.scheme, **{name: tensor[chosen] for name, tensor in self.tensors.items()})

    def to(self, device: torch.device) -> "QuantisedWeight":
        return QuantisedWeight(self.scheme, **{name: tensor.to(device) for name, tensor in self.tensors.items()})

    def times(self, by_row: Tensor) -> Self:
        """Multiply each row by a factor, as nearly as the scales' dtype allows."""
        return replace(self, scales=(self.scales.float() * by_row[:, None, None]).to(self.scales.dtype))


def _from_nibbles(nibbles: Tensor, low: int) -> Tensor:
    return torch.cat([nibbles & 15, nibbles >> 4], 1).view(torch.int8) + low


def stacked_rows(parts: list[QuantisedWeight], join: Callable[[Any], Tensor] = torch.cat) -> QuantisedWeight:
    if len(parts) == 1:
        return parts[0]
    tensors = {name: join([part.tensors[name] for part in parts]) for name in parts[0].tensors}
    return QuantisedWeight(parts[0].scheme, **tensors)
