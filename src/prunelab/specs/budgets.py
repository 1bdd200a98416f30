"""The part of a shrink's spec that says what is wanted."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from prunelab.specs.needs import Needs
from prunelab.specs.steps import STEPS
from prunelab.specs.values import Distinct, Limit, Listed, Named, Size, SpecTable, parse_share

BUDGETS = ("size", "flops", "speedup", "max_drop")
MAX_SPEEDUP = 1000
SEARCHING = Needs("a search, which listed steps take the place of", spec=lambda spec: not spec.steps)


def _usable_steps() -> list[str]:
    """Return the names that --use takes."""
    additions = [f"+{name}" for name, step in STEPS.items() if step.opt_in_risk]
    return [name for name, step in STEPS.items() if step.candidates] + additions


StepName = Annotated[str, BeforeValidator(Named("step", _usable_steps))]


def parse_speedup(value: Any) -> float:
    """Read 2 from `2`, `2x` or `2×`."""
    text = str(value).strip()
    try:
        factor = float(text.casefold().removesuffix("x").removesuffix("×"))
    except ValueError:
        raise ValueError(f"{text!r} is not a speed-up. For twice as fast, write 2.") from None
    if not 1 < factor <= MAX_SPEEDUP:
        raise ValueError(f"{text} is not above 1 and at most {MAX_SPEEDUP}. For twice as fast, write 2.")
    return factor


def parse_flops(value: Any) -> float:
    share = parse_share(value)
    if not 0 < share < 1:
        raise ValueError("give the share of the FLOPs that may stay, such as 40%.")
    return share


class BudgetSettings(SpecTable):
    size: Size | None = None
    """Budget: the most that the weights may take on disk, such as 80MB, or 70% of the original's."""
    flops: Annotated[float, BeforeValidator(parse_flops)] | None = None
    """Budget: the share of the FLOPs that may stay, such as 40%."""
    speedup: Annotated[float, BeforeValidator(parse_speedup)] | None = None
    """Budget: how many times as fast it must be, in its runtime on this machine."""
    max_drop: Limit | None = None
    """Budget: the most quality that may be lost, such as 1% for one point."""
    use: Annotated[list[StepName], Listed, Distinct, SEARCHING] = Field([])
    """Among channels, heads, blocks, experts, tokens, quantise and distil: by default all. Also +vocabulary."""
    stock: Annotated[bool, SEARCHING] = False
    """Keep to shapes that transformers or timm loads without prunelab. A language model's folder always does."""
    fingerprints: dict[str, str] = Field({})
    """Set by `prunelab export`: the fingerprints that the inputs had in the shrink that it exports."""

    @property
    def named_steps(self) -> list[str]:
        """The steps that the user asked for, which must fit the model."""
        return [name.removeprefix("+") for name in self.use]

    @property
    def limits_steps(self) -> bool:
        """Whether `use` replaces the default steps, and does not only add to them."""
        return any(not name.startswith("+") for name in self.use)

    @property
    def steps_to_use(self) -> list[str]:
        defaults = [name for name, step in STEPS.items() if step.candidates and not step.opt_in_risk]
        wanted = self.named_steps if self.limits_steps else [*self.named_steps, *defaults]
        return [name for name in STEPS if name in wanted]

    @property
    def budgets(self) -> list[str]:
        return [key for key in BUDGETS if getattr(self, key) is not None]

    @property
    def counts_bytes(self) -> bool:
        """Whether its frontier runs along the size, and not along the FLOPs."""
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
        return "at most 1 point lost" if self.max_drop == 0.01 else f"at most {100 * self.max_drop:g} points lost"
