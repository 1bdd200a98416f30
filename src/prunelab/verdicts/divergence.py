"""What the replies to prompts without answers say: the figures of divergence, and a verdict."""

from collections.abc import Sequence

import numpy as np

from prunelab.results.probe import Divergence, PromptRow, ReplyRecord
from prunelab.stats import mean_interval, resampled_effect, share_of
from prunelab.verdicts.limits import MIN_EXAMPLES

MAX_UNSEEN = 0.02  # A server's top-k that misses more of the original's probability understates the divergence.


def divergence_of(records: Sequence[ReplyRecord]) -> Divergence:
    """Return the figures for one record a distinct prompt. A prompt's tokens count as one example."""
    count = len(records)
    along = [record.along for record in records if record.along]
    shares = {
        "same_reply": share_of([record.departs is None for record in records]),
        "looping": share_of([record.pruned.loops for record in records]),
        "unended": share_of([not record.pruned.ended for record in records]),
        "dense_looping": share_of([record.dense.loops for record in records]),
        "dense_unended": share_of([not record.dense.ended for record in records]),
    }
    figures: dict[str, float | None] = dict.fromkeys(Divergence.model_fields)
    figures |= {name: share.rate for name, share in shares.items()}
    intervals = {name: (share.low, share.high) for name, share in shares.items()}

    def measure_quantile(name: str, by_prompt: Sequence[Sequence[float]], share: float) -> None:
        size = len(by_prompt)
        values = np.concatenate(by_prompt)
        owners = np.repeat(np.arange(size), list(map(len, by_prompt)))
        order = values.argsort()  # One sort serves all the resamples.
        values, owners = values[order], owners[order]

        def quantile(prompt_counts: np.ndarray) -> float:
            below = prompt_counts[owners].cumsum()
            return float(values[np.searchsorted(below, share * below[-1])])

        figures[name] = quantile(np.ones(size))
        # Resampling says nothing where prompts are few or all alike, so the quantile then has no interval.
        if size >= MIN_EXAMPLES:
            interval = resampled_effect(quantile, size).summary(0.05)
            if interval.low < interval.high:
                intervals[name] = (max(0.0, interval.low), interval.high)

    if departures := [[record.departs] for record in records if record.departs is not None]:
        measure_quantile("first_divergence", departures, 0.5)
    if along:
        lengths = [len(reply.kl) for reply in along]
        tokens = sum(lengths)
        unseen = sum(reply.unseen for reply in along) / tokens
        same = mean_interval([reply.same_top / len(reply.kl) for reply in along], weights=lengths, lowest=0)
        figures |= {"tokens": tokens, "unseen": unseen, "same_top": same.mean}
        intervals["same_top"] = (same.low, same.high)
        kl = mean_interval([max(0.0, reply.mean_kl) for reply in along], weights=lengths, lowest=0, highest=np.inf)
        error = 3 * sum(reply.variance for reply in along) ** 0.5 / tokens
        name = "kl" if unseen <= MAX_UNSEEN else "kl_at_least"
        figures[name] = kl.mean
        intervals[name] = (max(0.0, kl.low - error), kl.high + error)
        if name == "kl":
            measure_quantile("kl_p99", [reply.kl for reply in along], 0.99)
            figures["kl_error"] = error
    return Divergence.model_validate(figures | {"prompts": count, "intervals": intervals})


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
