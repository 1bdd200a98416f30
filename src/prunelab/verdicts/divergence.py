"""What the replies to prompts without answers say: the figures of divergence, and a verdict."""

from collections.abc import Callable, Sequence

import numpy as np

from prunelab.results.divergence import Divergence, ReplyRecord
from prunelab.results.probe import PromptRow
from prunelab.stats import rate, resampled_interval

MOST_UNSEEN = 0.02  # of the dense probability; past it, a server's lists understate the divergence
Statistic = Callable[[np.ndarray], float]  # of how often each prompt is counted


def divergence_of(records: Sequence[ReplyRecord]) -> Divergence:
    count, along = len(records), [each.along for each in records if each.along]
    shares = {
        "same_reply": rate(sum(each.departs is None for each in records), count),
        "looping": rate(sum(each.pruned.loops for each in records), count),
        "unended": rate(sum(not each.pruned.ended for each in records), count),
        "dense_looping": rate(sum(each.dense.loops for each in records), count),
        "dense_unended": rate(sum(not each.dense.ended for each in records), count),
    }
    figures: dict[str, float | None] = dict.fromkeys(Divergence.model_fields)
    figures |= {name: each.rate for name, each in shares.items()}
    intervals = {name: (each.low, each.high) for name, each in shares.items()}

    def measure(name: str, statistic: Statistic, size: int = count, most: float = np.inf) -> None:
        figures[name] = statistic(np.ones(size))
        if interval := resampled_interval(statistic, size):
            intervals[name] = (max(0.0, interval[0]), min(most, interval[1]))

    if departures := [[each.departs] for each in records if each.departs is not None]:
        measure("first_divergence", _quantile(departures, 0.5), len(departures))
    if along:
        lengths, sums = np.array([len(each.kl) for each in along]), np.array([sum(each.kl) for each in along])
        tokens, same = int(lengths.sum()), np.array([each.same_top for each in along])
        unseen = sum(each.unseen for each in along) / tokens
        figures |= {"tokens": tokens, "unseen": unseen}
        measure("same_top", lambda weights: float(weights @ same / (weights @ lengths)), most=1.0)
        if "same_top" in intervals:  # resampling shows no doubt where every token agrees
            by_token, (low, high) = rate(int(same.sum()), tokens), intervals["same_top"]
            intervals["same_top"] = (min(low, by_token.low), max(high, by_token.high))
        name = "kl" if unseen <= MOST_UNSEEN else "kl_at_least"
        measure(name, lambda weights: max(0.0, float(weights @ sums / (weights @ lengths))))
        if name == "kl":
            measure("kl_p99", _quantile([each.kl for each in along], 0.99))
            figures["kl_error"] = 3 * sum(each.variance for each in along) ** 0.5 / tokens
    return Divergence.model_validate(figures | {"prompts": count, "intervals": intervals})


def _quantile(by_prompt: Sequence[Sequence[float]], share: float) -> Statistic:
    values, owners = np.concatenate(by_prompt), np.repeat(np.arange(len(by_prompt)), list(map(len, by_prompt)))
    order = values.argsort()  # once, for all the resamples
    values, owners = values[order], owners[order]

    def quantile(weights: np.ndarray) -> float:
        below = weights[owners].cumsum()
        return float(values[np.searchsorted(below, share * below[-1])])

    return quantile


def by_source(rows: Sequence[PromptRow], whole: Divergence) -> dict[str, Divergence]:
    sources = sorted({row.source for row in rows})
    if len(sources) == 1:
        return {sources[0]: whole}
    return {source: divergence_of([row for row in rows if row.source == source]) for source in sources}


def verdict(figures: Divergence) -> str:
    count = figures.prompts
    sentences = [f"{round(figures.same_reply * count)} of {count} replies are the same as the original's."]
    if figures.looping:
        looping, before = round(figures.looping * count), round(figures.dense_looping * count)
        sentences.append(f"It gets stuck in a loop in {looping} of them, and the original in {before}.")
    return " ".join(sentences)
