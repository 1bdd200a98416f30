"""What a compressed model lost beside the original, on the examples as a whole and class by class."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from prunelab.results.base import Difference
from prunelab.results.harm import ClassDrop
from prunelab.results.prune import AGREEMENTS
from prunelab.stats import Effect, Interval, cluster_numbers, mean_interval, resampled_effect

LEAST_SKILL = 0.1  # An original must beat guessing by this much, or its labels cannot show what it loses.
COLLAPSED_SHARE = 0.5  # A class has collapsed if its recall falls to this share of the original's, or lower.
CHANCE_LOSSES = (0.02, 0.2)  # These bound the share of right answers that any class may lose by chance.
LEAST_OF_A_CLASS = 3  # With fewer examples, a collapse can pass for chance.


@dataclass(frozen=True)
class Score:
    measure: str
    dense: float
    quality: float
    drop: Difference
    error: float  # The standard error of the drop, which is 0 if no example changed.
    examples: int
    collapsed: list[ClassDrop] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)  # These classes have too few examples to show a collapse.
    warnings: list[str] = field(default_factory=list)

    @property
    def loss(self) -> Interval:
        return Interval(self.drop.mean, self.drop.low, self.drop.high)


def as_difference(interval: Interval, effect: Effect) -> Difference:
    return Difference(mean=interval.mean, low=interval.low, high=interval.high, p=effect.p)


def paired_score(
    measure: str,
    dense: np.ndarray,
    pruned: np.ndarray,
    clusters: Sequence[object] | None = None,
    weights: np.ndarray | None = None,
    lowest: float = -1.0,
) -> Score:
    """Compare each example's score under both models. The other arguments are those of `stats.mean_interval`."""
    lost = dense.astype(float) - pruned
    weights = np.ones(len(lost)) if weights is None else weights
    interval = mean_interval(lost, clusters, weights=weights, lowest=lowest)
    interval = Interval(interval.mean, interval.low, min(interval.high, max(1.0, interval.mean)))
    members = np.arange(len(lost)) if clusters is None else cluster_numbers(clusters)
    sums, sizes = np.bincount(members, lost * weights), np.bincount(members, weights)
    effect = Effect(interval.mean, 0.0, 1)
    if np.ptp(sums / sizes):
        effect = resampled_effect(lambda counts: float(counts @ sums / (counts @ sizes)), len(sums))
    before, after = (float(np.average(each, weights=weights)) for each in (dense, pruned))
    return Score(measure, before, after, as_difference(interval, effect), effect.error, len(lost))


def agreement_score(
    name: str, agreements: np.ndarray, clusters: Sequence[object] | None = None, weights: np.ndarray | None = None
) -> Score:
    """Score a model by its agreement with the original, which nothing can exceed. `name` is a key of AGREEMENTS."""
    return paired_score(AGREEMENTS[name], np.ones(len(agreements)), agreements, clusters, weights, lowest=0.0)


def labels_can_show_loss(skill: float, max_drop: float | None) -> bool:
    """Return whether a model that only guesses would fail. `skill` is the original's lead over guessing."""
    return skill > max(LEAST_SKILL, max_drop or 0)


def judged_by_agreement(measure: str, value: float, cause: str) -> str:
    """Return the warning for an original whose labels cannot show what it loses."""
    return (
        f"The original scores too little ({measure}: {value:.2f}) for a loss to show, so the result is judged by "
        f"agreement with it. {cause}"
    )


def class_recalls(names: Sequence[str], members: np.ndarray, dense: np.ndarray, pruned: np.ndarray) -> list[ClassDrop]:
    """Return each class's recall before and after, from boolean tables with a row an example and a column a class.

    `members` says which examples belong to a class, and `dense` and `pruned` which ones each model puts there.
    """
    counts = members.sum(0)
    before, after = ((members & found).sum(0) / np.maximum(counts, 1) for found in (dense, pruned))
    return [
        ClassDrop(name=name, count=count, dense=old, pruned=new)
        for name, count, old, new in zip(names, counts.tolist(), before.tolist(), after.tolist(), strict=True)
    ]


def collapsed_classes(classes: Sequence[ClassDrop]) -> list[ClassDrop]:
    """Return the classes that lost at least half of their recall, where that is too much to be chance.

    Among a thousand classes with two examples each, some lose both whenever the model loses anything.
    """
    found = [(each, round(each.count * each.dense), round(each.count * each.pruned)) for each in classes]
    found = [(each, before, after) for each, before, after in found if before]
    if not found:
        return []
    usual = sum(max(0, before - after) for _, before, after in found) / sum(before for _, before, _ in found)
    chance = float(np.clip(usual, *CHANCE_LOSSES))
    return [
        each
        for each, before, after in found
        if after <= COLLAPSED_SHARE * before and stats.binom.sf(before - after - 1, before, chance) < 0.05 / len(found)
    ]


def untested_classes(classes: Sequence[ClassDrop]) -> list[str]:
    return [each.name for each in classes if each.count < LEAST_OF_A_CLASS]
