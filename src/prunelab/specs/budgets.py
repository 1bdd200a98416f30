"""The part of a shrink's spec that says what is wanted."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from prunelab.specs.catalogue import SHRINKING_STEPS
from prunelab.specs.values import Distinct, Limit, Listed, Size, Table, one_of, parse_share

BUDGETS = ("size", "flops", "speedup", "max_drop")
MOST_SPEEDUP = 1000


def parse_speedup(value: Any) -> float:
    """2 from `2`, `2x` or `2×`."""
    text = str(value).strip()
    try:
        factor = float(text.casefold().removesuffix("x").removesuffix("×"))
    except ValueError:
        raise ValueError(f"{text!r} is not a speed-up. For twice as fast, write 2.") from None
    if not 1 < factor <= MOST_SPEEDUP:
        raise ValueError(f"{text} is not above 1 and at most {MOST_SPEEDUP}. For twice as fast, write 2.")
    return factor


def parse_flops(value: Any) -> float:
    if not 0 < (share := parse_share(value)) < 1:
        raise ValueError("give the share of the FLOPs that may stay, such as 40%.")
    return share


class BudgetSettings(Table):
    size: Size | None = None
    """Budget: the most that the weights may take on disk, such as 80MB, or 70% of the original's."""
    flops: Annotated[float, BeforeValidator(parse_flops)] | None = None
    """Budget: the share of the arithmetic that may stay, such as 40%."""
    speedup: Annotated[float, BeforeValidator(parse_speedup)] | None = None
    """Budget: how many times as fast it must be, in its runtime on this machine."""
    max_drop: Limit | None = None
    """Budget: the most quality that may be lost, such as 1% for one point."""
    use: Annotated[list[Annotated[str, one_of("step", *SHRINKING_STEPS)]], Listed, Distinct] = Field([])
    """Among channels, heads, blocks, vocabulary, experts, tokens, quantise and distil; by default all that fit."""
    stock: bool = False
    """Keep to shapes that transformers or timm loads without prunelab. A language model's folder always does."""

    @property
    def budgets(self) -> list[str]:
        return [key for key in BUDGETS if getattr(self, key) is not None]

    @property
    def counts_bytes(self) -> bool:
        """Whether its frontier runs along the size, and not along the arithmetic."""
        return not self.flops and not self.speedup

    @property
    def budget_words(self) -> str:
        if self.size and self.size > 1:
            return f"at most {self.size / 1e6:g} MB" if self.size >= 1e6 else f"at most {self.size / 1e3:g} kB"
        if self.size:
            return f"at most {100 * self.size:g}% of the size"
        if self.flops:
            return f"at most {100 * self.flops:g}% of the FLOPs"
        if self.speedup:
            return f"{self.speedup:g}× as fast"
        if self.max_drop is None:
            return ""
        return f"at most {100 * self.max_drop:g} point{'s' * (self.max_drop != 0.01)} lost"
