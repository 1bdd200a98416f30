"""The values that each runtime's types can hold, and a weight that lies on them."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from prunelab.hardware.devices import upload

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SUPER_BLOCK = 256


@dataclass(frozen=True)
class QuantScheme:
    """A weight is its group's step times a level, less the group's minimum if it has one."""

    name: str
    low: int
    high: int
    group: int | None  # weights of a row that share a step; None for all of it
    bits: float  # for a weight; in GGUF, whose steps are signed, with its share of them
    levels: tuple[int, ...] = ()  # if not all the integers from `low` to `high`
    factors: tuple[int, int] | None = None  # K types: a step is an integer in this range times its super-block's scale
    has_minimum: bool = False
    has_signed_steps: bool = True
    scale_dtype: torch.dtype = torch.float16
    is_quick: bool = False  # whether rounding tries only a few steps for each group

    @property
    def multiple(self) -> int:
        """Of which a row's length must be."""
        return SUPER_BLOCK if self.factors else self.group or 1

    @property
    def holds_zero(self) -> bool:
        return not self.levels and not self.has_minimum

    def nearest(self, x: Tensor) -> Tensor:
        """The level for each value, in units of its step."""
        if not self.levels:
            return x.round().clamp_(self.low, self.high)
        places = (x - self.low).mul_(2).clamp_(0, 2 * (self.high - self.low)).int()
        return _by_halves(self.levels, x.device).index_select(0, places.flatten()).view(x.shape)

    def storable(self, scales: Tensor) -> Tensor:
        return scales.to(self.scale_dtype).float()


@cache
def _by_halves(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """The nearest level for each half unit from the lowest on. The borders between integers all fall on halves."""
    values = torch.tensor(levels, dtype=torch.float32)
    middles = torch.arange(levels[0], levels[-1] + 0.5, 0.5) + 0.25
    return upload(values[(middles[:, None] - values).abs().argmin(1)], device)


SCHEMES = {
    grid.name: grid
    for grid in (
        QuantScheme("Q8_0", -127, 127, 32, 8.5),
        QuantScheme("Q6_K", -32, 31, 16, 6.5625, factors=(-128, 127)),
        QuantScheme("Q5_0", -16, 15, 32, 5.5),
        QuantScheme("Q4_K", 0, 15, 32, 4.5, factors=(0, 63), has_minimum=True),
        QuantScheme("IQ4_NL", -127, 113, 32, 4.5, levels=IQ4_LEVELS),
        QuantScheme("Q4_0", -8, 7, 32, 4.5),
        QuantScheme("W8A16", -127, 127, None, 8, has_signed_steps=False),
        QuantScheme("W4A16", -8, 7, 128, 4, has_signed_steps=False),
        # Without VNNI, onnxruntime adds two products in 16 bits. Wider levels would overflow there.
        QuantScheme("int8", -64, 64, None, 8, has_signed_steps=False, scale_dtype=torch.float32),
    )
}


@dataclass(frozen=True)
class QuantisedWeight:
    """A matrix as its file will hold it. The last axis of `scales` and `factors` has the step, and any minimum."""

    grid: QuantScheme
    levels: Tensor  # int8, (rows, columns)
    scales: Tensor  # (rows, groups or super-blocks, 1 or 2), in the grid's dtype
    factors: Tensor | None = None  # int8, (rows, groups, 1 or 2)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"levels": self.levels, "scales": self.scales} | (
            {} if self.factors is None else {"factors": self.factors}
        )

    @property
    def nbytes(self) -> int:
        """In a file."""
        return int(self.grid.bits * self.levels.numel()) // 8 + self.scales.nbytes * (not self.grid.has_signed_steps)

    def values(self) -> Tensor:
        steps = self.scales.float()
        if self.factors is not None:
            steps = steps.repeat_interleave(self.factors.shape[1] // steps.shape[1], 1) * self.factors
        values = self.levels.unflatten(1, (steps.shape[1], -1)) * steps[..., :1]
        return (values - steps[..., 1:] if self.grid.has_minimum else values).flatten(1)

    def rows(self, chosen: Tensor | slice) -> "QuantisedWeight":
        return QuantisedWeight(self.grid, **{name: each[chosen] for name, each in self.tensors.items()})

    def to(self, device: torch.device) -> "QuantisedWeight":
        return QuantisedWeight(self.grid, **{name: each.to(device) for name, each in self.tensors.items()})

    def times(self, by_row: Tensor) -> "QuantisedWeight":
        """As nearly as the scales' dtype allows."""
        return replace(self, scales=(self.scales.float() * by_row[:, None, None]).to(self.scales.dtype))


def stacked_rows(parts: list[QuantisedWeight]) -> QuantisedWeight:
    return QuantisedWeight(
        parts[0].grid, **{name: torch.cat([each.tensors[name] for each in parts]) for name in parts[0].tensors}
    )
