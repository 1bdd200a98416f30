"""What a compressed model lost beside the original, on the examples as a whole and class by class."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from scipy import stats

from prunelab.results.base import Difference
from prunelab.results.prune import AGREEMENTS, ClassDrop
from prunelab.stats import Effect, Interval, cluster_numbers, mean_interval, resampled_effect

MIN_SKILL = 0.1  # An original must beat guessing by this much, or its labels cannot show what it loses.
COLLAPSED_SHARE = 0.5  # A class has collapsed if its recall falls to this share of the original's, or lower.
CHANCE_LOSSES = (0.02, 0.2)  # These bound the share of right answers that any class may lose by chance.


@dataclass(frozen=True)
class Score:
    """The original's value of a metric (`dense`), a compressed model's (`quality`), and the loss between them."""

    measure: str
    dense: float
    quality: float
    drop: Difference
    error: float  # This standard error of the drop is 0 if no example changed.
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
    original: np.ndarray,
    pruned: np.ndarray,
    clusters: Sequence[object] | None = None,
    weights: np.ndarray | None = None,
    lowest: float = -1.0,
) -> Score:
    """Compare each example's score under both models. The other arguments are those of `stats.mean_interval`."""
    lost = original.astype(float) - pruned
    weights = np.ones(len(lost)) if weights is None else weights
    interval = mean_interval(lost, clusters, weights=weights, lowest=lowest)
    interval = Interval(interval.mean, interval.low, min(interval.high, max(1.0, interval.mean)))
    members = np.arange(len(lost)) if clusters is None else cluster_numbers(clusters)
    sums, sizes = np.bincount(members, lost * weights), np.bincount(members, weights)
    effect = Effect(interval.mean, 0.0, 1)
    if np.ptp(sums / sizes):
        effect = resampled_effect(lambda counts: float(counts @ sums / (counts @ sizes)), len(sums))
    before, after = (float(np.average(scores, weights=weights)) for scores in (original, pruned))
    return Score(measure, before, after, as_difference(interval, effect), effect.error, len(lost))


def agreement_score(
    name: str, agreements: np.ndarray, clusters: Sequence[object] | None = None, weights: np.ndarray | None = None
) -> Score:
    """Score a model by its agreement with the original, which nothing can exceed. `name` is a key of AGREEMENTS."""
    return paired_score(AGREEMENTS[name], np.ones(len(agreements)), agreements, clusters, weights, lowest=0.0)


def labels_can_show_loss(skill: float, max_drop: float | None) -> bool:
    """Return whether a model that only guesses would fail. `skill` is the original's lead over guessing."""
    return skill > max(MIN_SKILL, max_drop or 0)


def agreement_warning(measure: str, value: float, cause: str) -> str:
    """Return the warning for an original whose labels cannot show what it loses."""
    return (
        f"The original scores too little ({measure}: {value:.2f}) for a loss to show, so the result is judged by "
        f"agreement with it. {cause}"
    )


def class_recalls(names: Sequence[str], members: np.ndarray, old: np.ndarray, new: np.ndarray) -> list[ClassDrop]:
    """Return each class's recall before and after, from boolean tables with a row an example and a column a class.

    `members` says which examples belong to a class, and `old` and `new` which ones each model puts there.
    """
    counts = members.sum(0)
    before, after = ((members & predicted).sum(0) / np.maximum(counts, 1) for predicted in (old, new))
    rows = zip(names, counts.tolist(), before.tolist(), after.tolist(), strict=True)
    return [ClassDrop(name=name, count=count, dense=was, pruned=now) for name, count, was, now in rows]


def collapsed_classes(classes: Sequence[ClassDrop]) -> list[ClassDrop]:
    """Return the classes that lost at least half of their recall, where that is too much to be chance.

    Among a thousand classes with two examples each, some lose both whenever the model loses anything.
    """
    known = [recall for recall in classes if round(recall.count * recall.dense)]
    if not known:
        return []
    before = np.array([round(recall.count * recall.dense) for recall in known])
    lost = before - np.array([round(recall.count * recall.pruned) for recall in known])
    chance = np.clip(lost.clip(min=0).sum() / before.sum(), *CHANCE_LOSSES)
    is_significant = stats.binom.sf(lost - 1, before, chance) < 0.05 / len(known)
    return list(compress(known, is_significant & (before - lost <= COLLAPSED_SHARE * before)))
