"""What a probe's records say: the drops, the four outcomes, ranks and recovery, a verdict, and the gate."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from prunelab.results.base import ClusteredDifference, EmptyRate, Rate
from prunelab.results.probe import (
    FORMATS,
    Accuracies,
    Diagnosis,
    Gate,
    GoldRanks,
    ItemRow,
    RankMedians,
    Ranks,
    Record,
    RecoveryRates,
    Subject,
)
from prunelab.specs.catalogue import in_language
from prunelab.stats import clustered_difference, rate, rate_or_empty

OUTCOMES = ("kept", "choice_only", "open_only", "lost")
RECOVERIES = ("oracle", "any_beam", "any_sample", "top_beam", "majority", "example", "oracle_distractor")
GUESS = 0.25
LEAST_PAIRED = 20
RANK_BINS = {"1": 1, "2": 2, "3-5": 5, "6-10": 10, "11-100": 100, ">100": float("inf")}


def classify(dense: Record, pruned: Record, demotion_rank: int) -> tuple[str, str | None]:
    """A question's outcome, and the fate of an answer that the pruned model no longer says."""
    said, picked = pruned.open.right, pruned.choice.right
    if dense.open.right and dense.choice.right:
        outcome = ("kept" if picked else "open_only") if said else ("choice_only" if picked else "lost")
    else:
        outcome = "unpaired" if dense.open.right else "dense_missed"
    fate = "demoted" if pruned.gold.worst_rank <= demotion_rank else "erased"
    return outcome, fate if dense.open.right and not said else None


def diagnose(rows: Sequence[ItemRow]) -> Diagnosis:
    """Of one pruned model in one language."""
    clusters, counts = [row.cluster for row in rows], Counter(row.outcome for row in rows)
    drops = {name: [float(row.dense.is_right(name)) - row.pruned.is_right(name) for row in rows] for name in FORMATS}
    drops["f1"] = [row.dense.open.f1 - row.pruned.open.f1 for row in rows]
    dropped = {name: clustered_difference(each, clusters) for name, each in drops.items()}
    paired, unsaid = sum(counts[each] for each in OUTCOMES), counts["choice_only"] + counts["lost"]
    gaps = [in_open - in_choice for in_open, in_choice in zip(drops["open"], drops["choice"], strict=True)]
    choice_only = [row for row in rows if row.outcome == "choice_only"]
    missed = [row for row in rows if row.outcome == "dense_missed"]
    result = Diagnosis(
        **rows[0].model_dump(include=set(Subject.model_fields)),
        items=len(rows),
        dense=_accuracies([row.dense for row in rows]),
        pruned=_accuracies([row.pruned for row in rows]),
        paired=paired,
        kept=counts["kept"],
        choice_only=counts["choice_only"],
        open_only=counts["open_only"],
        lost=counts["lost"],
        dissociation=counts["choice_only"] / paired if paired else None,
        guessing_dissociation=GUESS * unsaid / paired if paired else None,
        rates={outcome: rate_or_empty(counts[outcome], paired) for outcome in OUTCOMES}
        | {"picked_of_unsaid": rate_or_empty(counts["choice_only"], unsaid)},
        drops=dropped,
        delta_pr=clustered_difference(gaps, clusters),
        support_gradient=dropped["open"].mean > dropped["prompted"].mean > dropped["choice"].mean,
        demoted=sum(row.fate == "demoted" for row in rows),
        erased=sum(row.fate == "erased" for row in rows),
        ranks={"choice_only": _ranks(choice_only), "dense_missed": _ranks(missed)},
        first_token_uninformative=_first_token_says_little([row.dense.gold.first_token for row in rows]),
        shortcut=fmean(row.shortcut for row in rows),
        recovery=_recovery(rows, choice_only, clusters) if rows[0].dense.recovery else None,
    )
    finding, sentences = _verdict(result)
    return result.model_copy(update={"finding": finding, "verdict": " ".join(sentences)})


def _accuracies(records: Sequence[Record]) -> Accuracies:
    counts = {name: sum(each.is_right(name) for each in records) for name in FORMATS}
    counts |= {name: sum(getattr(each.open, name) for each in records) for name in ("exact", "cut", "says_distractor")}
    rates = {name: rate(count, len(records)) for name, count in counts.items()}
    plain = {name: each.rate for name, each in rates.items()}
    return Accuracies(**plain, f1=fmean(each.open.f1 for each in records), rates=rates)


def _ranks(rows: Sequence[ItemRow]) -> Ranks:
    dense, pruned = _medians([row.dense.gold for row in rows]), _medians([row.pruned.gold for row in rows])
    return Ranks(total=len(rows), dense=dense, pruned=pruned)


def _medians(golds: Sequence[GoldRanks]) -> RankMedians:
    measures = ("first_rank", "first_probability", "parting_rank", "worst_rank", "log_probability")
    bins = Counter(next(name for name, top in RANK_BINS.items() if gold.first_rank <= top) for gold in golds)
    medians: dict[str, Any] = {
        name: median(getattr(gold, name) for gold in golds) if golds else None for name in measures
    }
    return RankMedians(**medians, histogram={name: bins[name] for name in RANK_BINS})


def _first_token_says_little(tokens: Sequence[str]) -> bool:
    """Most answers begin with part of a character or a bare space, or with one of just two tokens."""
    hollow = sum("\ufffd" in token or not token.strip() for token in tokens)
    commonest = sum(count for _, count in Counter(tokens).most_common(2)) if len(tokens) >= 10 else 0
    return max(hollow, commonest) > len(tokens) / 2


def _recovery(rows: Sequence[ItemRow], choice_only: Sequence[ItemRow], clusters: Sequence[str]) -> RecoveryRates:
    def marks(records: Sequence[Record], name: str) -> list[bool]:
        return [mark for each in records if each.recovery and (mark := each.recovery.right[name]) is not None]

    def rates(records: Sequence[Record]) -> dict[str, Rate | EmptyRate]:
        return {name: rate_or_empty(sum(marks(records, name)), len(marks(records, name))) for name in RECOVERIES}

    dense, pruned = [row.dense for row in rows], [row.pruned for row in rows]
    drops = [before - after for before, after in zip(marks(dense, "oracle"), marks(pruned, "oracle"), strict=True)]
    return RecoveryRates(
        dense=rates(dense),
        pruned=rates(pruned),
        choice_only=rates([row.pruned for row in choice_only]),
        oracle_drop=clustered_difference(drops, clusters),
    )


def _near_chance(model: Accuracies) -> bool:
    return model.rates["choice"].low <= GUESS


def _is_clear(difference: ClusteredDifference) -> bool:
    return difference.p is not None and difference.p < 0.05 and difference.mean > 0


def _verdict(result: Diagnosis) -> tuple[str, list[str]]:
    dense, pruned, paired = result.dense, result.pruned, result.paired
    change = (
        f"Open accuracy goes from {dense.open:.2f} to {pruned.open:.2f}, "
        f"and choice from {dense.choice:.2f} to {pruned.choice:.2f}."
    )
    if _near_chance(result.dense):
        return "inconclusive", ["The result is inconclusive: the dense model is not clearly above chance.", change]
    if paired < LEAST_PAIRED:
        reason = f"only {paired} questions are right both ways when dense, and it takes {LEAST_PAIRED}"
        return "inconclusive", [f"The result is inconclusive: {reason}.", change]
    split = (
        f"Of {paired} paired questions, {result.choice_only} can be picked but not said "
        f"({result.dissociation:.0%}; guessing would give {result.guessing_dissociation:.0%}) "
        f"and {result.lost} are lost both ways."
    )
    if _near_chance(result.pruned):
        return "collapsed", ["The pruned model has collapsed: its choices are near chance.", change, split]
    if not _is_clear(result.drops["open"]):
        if _is_clear(result.drops["choice"]):
            return "degraded", ["The pruned model picks worse, though it is not shown to say less.", change, split]
        return "no clear loss", ["No loss is clear at this number of questions.", change, split]
    fates = f"Of the answers that it no longer says, {result.demoted} are demoted and {result.erased} erased."
    if (result.rates["picked_of_unsaid"].low or 0) <= GUESS:
        return "degraded", [
            "The pruned model says less, and picks those answers no better than a guess.",
            change,
            split,
            fates,
        ]
    hidden = "Multiple choice hides part of that loss." if _is_clear(result.delta_pr) else "Choice falls too."
    return "illusion", ["The pruned model still picks answers that it no longer says.", hidden, change, split, fates]


def gate(results: Sequence[Diagnosis], max_dissociation: float | None, max_open_drop: float | None) -> Gate | None:
    if max_dissociation is None and max_open_drop is None:
        return None
    failures = []
    for result in results:
        reasons = []
        if not result.paired or _near_chance(result.dense):
            reasons.append("nothing could be measured")
        elif _near_chance(result.pruned):
            reasons.append("the pruned model's choices are near chance")
        if max_dissociation is not None and (result.dissociation or 0) > max_dissociation:
            reasons.append(f"dissociation {result.dissociation:.3f} is above {max_dissociation:g}")
        if max_open_drop is not None and (drop := result.drops["open"].mean) > max_open_drop + 1e-12:
            reasons.append(f"open accuracy dropped by {drop:.3f}, more than {max_open_drop:g}")
        if reasons:
            failures.append(f"{in_language(result.language, result.label)}: {'; '.join(reasons)}")
    lost, paired = sum(each.lost for each in results), sum(each.paired for each in results)
    return Gate(passed=not failures, failures=failures, lost=lost, paired=paired)
