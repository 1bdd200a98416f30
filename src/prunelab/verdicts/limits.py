"""The one rule that decides whether a limit holds, for every budget on quality and every gate."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prunelab.results.base import EmptyRate, Rate, Verdict
from prunelab.stats import Interval, mean_interval, reach_with

LEAST_EXAMPLES = 10  # Fewer can show that a limit is missed, but not that it is met.
MOST_EXAMPLES = 1_000_000  # Past this, more examples are no remedy.


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    # If it is undecided: about how many examples in all would show that the limit is met, if they went like these.
    # None if no number would, or if the number is not what is wrong.
    needed: int | None = None
    mostly_left_out: bool = False


def decide(loss: Interval, limit: float, examples: int, *, left_out: int = 0) -> Decision:
    """Decide whether a loss is at most `limit`: met if its whole interval is, and missed if none of it is.

    `examples` counts the distinct held-out examples that the interval is from. `left_out` counts those that could not
    be used, such as prompts that are too long. If they are the majority, the rest says too little about the data.
    """
    if loss.low > limit:
        return Decision("missed")
    if left_out > examples:
        return Decision("undecided", mostly_left_out=True)
    if loss.high <= limit and examples >= LEAST_EXAMPLES:
        return Decision("met")
    return Decision("undecided", _examples_needed(loss, limit, examples))


def combined(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the verdict on several limits that must all hold."""
    found = set(verdicts)
    if "missed" in found:
        return "missed"
    return "undecided" if "undecided" in found else "met"


def _examples_needed(loss: Interval, limit: float, examples: int) -> int | None:
    total = max(examples + 1, LEAST_EXAMPLES)
    while total <= MOST_EXAMPLES:
        if loss.mean + reach_with(loss, examples, total) <= limit:
            return total
        total = math.ceil(total * 1.02)
    return None


def share_of(marks: Sequence[bool], clusters: Sequence[str] | None = None) -> Rate:
    """Return the share of true marks. Items in one cluster, such as questions on one passage, may go together."""
    found = mean_interval(marks, clusters, lowest=0)
    return Rate(count=sum(marks), total=len(marks), rate=found.mean, low=found.low, high=found.high)


def share_or_empty(marks: Sequence[bool], clusters: Sequence[str]) -> Rate | EmptyRate:
    return share_of(marks, clusters) if marks else EmptyRate()
