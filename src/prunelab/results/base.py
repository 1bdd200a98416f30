"""The base of all results, and the figures that several share."""

import base64
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

Verdict = Literal["met", "missed", "undecided"]  # on a budget or a gate


class Result(BaseModel):
    # The schema is built on first use, so that a command pays only for the results that it reads.
    model_config = ConfigDict(frozen=True, defer_build=True)


def optional() -> Any:
    """Return a field whose key is left out of the JSON where it does not apply."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Milestone(Result):
    """The result of a cell that leaves its work in other files, and so records only that it is done."""

    role: str


class Rate(Result):
    """A share with its counts and 95% interval."""

    count: int
    total: int
    rate: float
    low: float
    high: float


class EmptyRate(Result):
    """A share whose total is zero."""

    count: int = 0
    total: int = 0
    rate: None = None
    low: None = None
    high: None = None


class Difference(Result):
    """A mean paired difference with its interval."""

    mean: float
    low: float
    high: float
    p: float


class ClusteredDifference(Result):
    """A mean paired difference over questions that share passages. One passage alone gives no interval."""

    mean: float
    total: int
    low: float | None
    high: float | None
    p: float | None


AnyDifference = TypeVar("AnyDifference", bound=Difference | ClusteredDifference)


def negated(difference: AnyDifference) -> AnyDifference:
    """Turn a loss into a gain, or a gain into a loss."""
    low, high = difference.low, difference.high
    ends = {} if low is None or high is None else {"low": -high, "high": -low}
    return difference.model_copy(update={"mean": -difference.mean} | ends)  # type: ignore[return-value]


def in_points(difference: Difference | ClusteredDifference, sign: str = "+") -> str:
    """Write a difference and its interval in percentage points. A plus means better, so a loss takes no `sign`."""
    values = (difference.mean, difference.low, difference.high)
    mean, *ends = (f"{100 * value:{sign}z.1f}" for value in values if value is not None)
    return f"{mean} [{', '.join(ends)}]" if ends else mean


def pack(flags: np.ndarray) -> str:
    return f"{len(flags)}:{base64.b64encode(np.packbits(flags).tobytes()).decode()}"


def unpack(text: str) -> np.ndarray:
    count, _, data = text.partition(":")
    return np.unpackbits(np.frombuffer(base64.b64decode(data), np.uint8), count=int(count)).astype(bool)
