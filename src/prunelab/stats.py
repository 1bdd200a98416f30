"""Confidence intervals and paired tests."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from prunelab.results.base import ClusteredDifference, Difference, EmptyRate, Rate

RESAMPLES = 1000
PERMUTATIONS = 9999
CLEAR_LEAD = 1.0  # It is in standard errors.
TAIL = 0.025  # A 95% interval leaves this out on each side.
DRAWS = 4000  # The Bayesian bootstrap takes this many.
UNSEEN_FACTOR = 4  # A measure with no upper end is taken to reach this many times the largest value seen.
MIN_UNSEEN = 1e-6  # It reaches at least this far, even if every value seen is 0.


@dataclass(frozen=True)
class Interval:
    """An estimate with the ends of its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Effect:
    """A mean difference with its standard error and degrees of freedom."""

    mean: float
    error: float
    freedom: float

    @property
    def p(self) -> float:
        if self.error == 0:
            return float(self.mean == 0)
        return float(2 * stats.t.sf(abs(self.mean) / self.error, self.freedom))

    def summary(self, level: float) -> Difference:
        reach = float(stats.t.isf(level / 2, self.freedom)) * self.error
        return Difference(mean=self.mean, low=self.mean - reach, high=self.mean + reach, p=self.p)


def cluster_numbers(clusters: Sequence[object]) -> np.ndarray:
    """Return the number of each example's cluster, counted from 0."""
    return np.unique([str(name) for name in clusters], return_inverse=True)[1]


def mean_interval(
    values: ArrayLike,
    clusters: Sequence[object] | None = None,
    *,
    weights: ArrayLike | None = None,
    lowest: float = -1.0,
    highest: float = 1.0,
) -> Interval:
    """Return the mean of one value for each distinct example, with its 95% interval.

    Values lie between `lowest` and `highest`: the defaults suit paired losses, 0 and 1 suit shares, and 0 and
    infinity suit KL divergences. Examples in one cluster, such as questions on one passage, may go wrong together.
    `weights` says how much each example counts, such as its number of tokens.

    This is the bound of Gaffke (2005) and of Learned-Miller and Thomas (2019): a Bayesian bootstrap to which one unseen
    example is added, the worst possible for the upper end and the best possible for the lower. For a share it is the
    Clopper-Pearson interval. Unlike a plain bootstrap it has a width when no example has changed.
    With no upper end, the worst case is only an assumption, which a heavy tail can exceed when examples are few.
    """
    sample = np.asarray(values, dtype=float)
    sizes = np.ones(len(sample)) if weights is None else np.asarray(weights, dtype=float)
    # A difference of two differences can lie outside the usual ends.
    lowest = min(lowest, float(sample.min()))
    highest = max(highest, float(sample.max()))
    if math.isinf(highest):
        highest = max(UNSEEN_FACTOR * float(sample.max()), MIN_UNSEEN)
    mean = float(sample @ sizes / sizes.sum())
    low, high = _bootstrap_with_unseen(sample * sizes, sizes, lowest, highest)
    if clusters is not None:
        members = cluster_numbers(clusters)
        sums = np.bincount(members, sample * sizes)
        totals = np.bincount(members, sizes)
        clustered_low, clustered_high = _bootstrap_with_unseen(sums, totals, lowest, highest)
        # A few clusters may agree by chance, which must not make the interval narrower.
        low, high = min(low, clustered_low), max(high, clustered_high)
    return Interval(mean, min(low, mean), max(high, mean))


def _bootstrap_with_unseen(sums: np.ndarray, sizes: np.ndarray, lowest: float, highest: float) -> tuple[float, float]:
    # Equal units are drawn together, since a sum of exponential weights is one gamma weight.
    units, counts = np.unique(np.column_stack([sums, sizes]), axis=0, return_counts=True)
    rng = np.random.default_rng(0)
    drawn = np.zeros((DRAWS, 2))
    for start in range(0, len(units), 500):  # Going in parts bounds the memory.
        part = slice(start, start + 500)
        drawn += rng.standard_gamma(counts[part], (DRAWS, len(counts[part]))) @ units[part]
    # The unseen unit is as large as the one that a random example lies in. Its weights are evenly spaced quantiles,
    # which makes the interval exact where nothing changed.
    unseen = stats.expon.ppf((np.arange(DRAWS) + 0.5) / DRAWS) * (sizes @ sizes / sizes.sum())
    best, worst = ((drawn[:, 0] + unseen * end) / (drawn[:, 1] + unseen) for end in (lowest, highest))
    return float(np.quantile(best, TAIL)), float(np.quantile(worst, 1 - TAIL))


def unseen_share(count: float) -> float:
    """Return the largest share of examples that could be broken although none of `count` random ones is."""
    return 1 - TAIL ** (1 / count)


def projected_reach(interval: Interval, examples: int, total: int) -> float:
    """Return how far above its mean the interval would reach with `total` examples that went like these."""
    # The room for unseen examples shrinks as 1/n, and the rest of the interval as 1/√n.
    reach = interval.high - interval.mean
    unseen = min(reach, unseen_share(examples))
    spread = math.sqrt(reach**2 - unseen**2)
    return math.hypot(unseen * unseen_share(total) / unseen_share(examples), spread * math.sqrt(examples / total))


def statistic_interval(effect: Effect, count: int) -> Interval:
    """Return the interval for a loss that is no mean, such as one in Spearman's ρ, from its bootstrap error.

    As in `mean_interval`, it leaves room for broken examples that are too rare to be among the `count`.
    """
    interval = effect.summary(2 * TAIL)
    room = unseen_share(count)
    end = max(1.0, abs(effect.mean))
    return Interval(effect.mean, max(-end, interval.low - room), min(end, interval.high + room))


def rate(count: int, total: int) -> Rate:
    """Return a share with Wilson's 95% interval."""
    low, high = stats.binomtest(count, total).proportion_ci(method="wilson")
    return Rate(count=count, total=total, rate=count / total, low=float(low), high=float(high))


def share_of(marks: Sequence[bool], clusters: Sequence[str] | None = None) -> Rate:
    """Return the share of true marks. Items in one cluster, such as questions on one passage, may go together."""
    interval = mean_interval(marks, clusters, lowest=0)
    return Rate(count=sum(marks), total=len(marks), rate=interval.mean, low=interval.low, high=interval.high)


def share_or_empty(marks: Sequence[bool], clusters: Sequence[str] | None = None) -> Rate | EmptyRate:
    return share_of(marks, clusters) if marks else EmptyRate()


def resampled_effect(statistic: Callable[[np.ndarray], float], size: int) -> Effect:
    """Bootstrap a statistic of how often each of `size` units is counted.

    A percentile interval from a few units is far too narrow, so the bootstrap's error is read against Student's t.
    """

    def of_sample(units: np.ndarray) -> float:
        return statistic(np.bincount(units.astype(int), minlength=size))

    options = {"n_resamples": RESAMPLES, "batch": 50, "method": "percentile", "vectorized": False, "rng": 0}
    error = stats.bootstrap((np.arange(size),), of_sample, **options).standard_error * (size / (size - 1)) ** 0.5
    return Effect(statistic(np.ones(size, int)), float(error), size - 1)


def paired_ratio(values: np.ndarray, others: np.ndarray) -> tuple[float, float, float]:
    """Return the geometric mean of the pairs' ratios, and the ends of its 95% interval."""
    logs = np.log(values / others)
    interval = Effect(float(logs.mean()), float(stats.sem(logs)), len(logs) - 1).summary(0.05)
    return float(np.exp(interval.mean)), float(np.exp(interval.low)), float(np.exp(interval.high))


def is_clear_lead(differences: np.ndarray) -> bool:
    """Return whether paired differences are far enough above zero for a search to switch. This is not a test."""
    return len(differences) > 1 and bool(differences.mean() > CLEAR_LEAD * stats.sem(differences))


def _bootstrap_variance(values: np.ndarray) -> float:
    if np.ptp(values) == 0:
        return 0.0
    result = stats.bootstrap((values,), np.mean, n_resamples=RESAMPLES, batch=100, method="percentile", rng=0)
    # Resampling n values understates the variance of their mean by (n - 1) / n, which matters for three seeds.
    return float(result.standard_error**2 * len(values) / (len(values) - 1))


def crossed_effect(differences: np.ndarray) -> Effect:
    """Return the mean of a (seeds, images) table, with its error from a bootstrap over each axis.

    A percentile interval from a handful of seeds is far too narrow. So the two bootstrap variances are added, and
    read against Student's t with Satterthwaite's degrees of freedom.
    """
    margins = [means for means in (differences.mean(1), differences.mean(0)) if len(means) > 1]
    variances = list(map(_bootstrap_variance, margins))
    spread = sum(variance**2 / (len(means) - 1) for variance, means in zip(variances, margins, strict=True))
    return Effect(float(differences.mean()), sum(variances) ** 0.5, sum(variances) ** 2 / spread if spread else 1.0)


def holm(effects: Sequence[Effect], level: float) -> list[Difference]:
    """Summarise each effect at its step of Holm's procedure, so that an interval excludes 0 if its test rejects."""
    summaries: dict[int, Difference] = {}
    adjusted, step_level = 0.0, level
    for rank, index in enumerate(np.argsort([effect.p for effect in effects], kind="stable")):
        left = len(effects) - rank
        if adjusted < level:
            step_level = level / left
        adjusted = max(adjusted, min(1.0, left * effects[index].p))
        summaries[index] = effects[index].summary(step_level).model_copy(update={"p": adjusted})
    return [summaries[index] for index in range(len(effects))]


def clustered_difference(differences: Sequence[float] | np.ndarray, clusters: Sequence[object]) -> ClusteredDifference:
    """Return the mean of paired differences between -1 and 1, where those in one cluster may go together.

    The p-value flips the signs of whole clusters, such as the questions on one passage.
    """
    interval = mean_interval(differences, clusters)
    members = cluster_numbers(clusters)
    sums = np.bincount(members, np.asarray(differences, dtype=float))
    p = None
    if len(sums) > 1:
        options = {"n_resamples": PERMUTATIONS, "batch": 500, "rng": 0}
        p = float(stats.permutation_test((sums,), np.sum, permutation_type="samples", **options).pvalue)
    return ClusteredDifference(mean=interval.mean, total=len(members), low=interval.low, high=interval.high, p=p)
