"""Shares of a probe's items, with the interval that its gates use."""

from collections.abc import Sequence

from prunelab.results.base import EmptyRate, Rate
from prunelab.stats import mean_interval


def share_of(marks: Sequence[bool], clusters: Sequence[str] | None = None) -> Rate:
    """Return the share of true marks. Items in one cluster, such as questions on one passage, may go together."""
    found = mean_interval(marks, clusters, lowest=0)
    return Rate(count=sum(marks), total=len(marks), rate=found.mean, low=found.low, high=found.high)


def share_or_empty(marks: Sequence[bool], clusters: Sequence[str]) -> Rate | EmptyRate:
    return share_of(marks, clusters) if marks else EmptyRate()
