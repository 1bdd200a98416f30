"""What a probe's records say: the drops, the four outcomes, ranks and recovery, and a verdict."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from prunelab.results.base import ClusteredDifference, EmptyRate, Rate
from prunelab.results.probe import (
    FORMATS,
    Accuracies,
    Diagnosis,
    Flips,
    GoldRanks,
    ItemRow,
    RankMedians,
    Ranks,
    Record,
    RecoveryRates,
    SourceFigures,
    Subject,
)
from prunelab.stats import clustered_difference, rate, rate_or_empty

OUTCOMES = ("kept", "choice_only", "open_only", "lost")
RECOVERIES = ("oracle", "any_beam", "any_sample", "top_beam", "majority", "example", "oracle_distractor")
LEAST_PAIRED = 20
RANK_BINS = {"1": 1, "2": 2, "3-5": 5, "6-10": 10, "11-100": 100, ">100": float("inf")}


def classify(dense: Record, pruned: Record, demotion_rank: int) -> tuple[str, str | None]:
    """A question's outcome, and the fate of a paired answer that the pruned model no longer says."""
    said, picked = pruned.open.right, pruned.is_right("choice")
    if not (dense.open.right and dense.is_right("choice")):
        return "unpaired" if dense.open.right else "dense_missed", None
    if picked is None:
        outcome = "said" if said else "unsaid"
    else:
        outcome = ("kept" if picked else "open_only") if said else ("choice_only" if picked else "lost")
    if said or pruned.gold is None:
        return outcome, None
    return outcome, "demoted" if pruned.gold.worst_rank <= demotion_rank else "erased"


def diagnose(rows: Sequence[ItemRow]) -> Diagnosis:
    """Of one pruned model on one set of questions."""
    clusters, counts, dropped = [row.cluster for row in rows], Counter(row.outcome for row in rows), _drops(rows)
    dropped["f1"] = clustered_difference([row.dense.open.f1 - row.pruned.open.f1 for row in rows], clusters)
    has_choice, has_ranks = "choice" in dropped, all(row.pruned.gold for row in rows)
    paired = len(rows) - counts["unpaired"] - counts["dense_missed"]
    choice_only, missed = ([row for row in rows if row.outcome == name] for name in ("choice_only", "dense_missed"))
    unsaid = [row for row in rows if row.outcome in ("choice_only", "lost")]
    guessed, compared = sum(1 / len(row.options) for row in unsaid), paired * has_choice
    gaps = [_drop(row, "open") - _drop(row, "choice") for row in rows]
    means = [dropped[name].mean for name in FORMATS if name in dropped]
    recovery = _recovery(rows, choice_only, clusters) if rows[0].dense.recovery else None
    measured = {"choice": has_choice, "ranks": has_ranks}
    if tried := rows[0].pruned.recovery:
        measured |= {"beams": bool(tried.beams), "samples": bool(tried.samples)}
    result = Diagnosis(
        **rows[0].model_dump(include=set(Subject.model_fields)),
        items=len(rows),
        chance=fmean(1 / len(row.options) for row in rows),
        dense=_accuracies([row.dense for row in rows]),
        pruned=_accuracies([row.pruned for row in rows]),
        flips=_flips(rows),
        by_source=_by_source(rows, dropped),
        paired=paired,
        kept=counts["kept"] if has_choice else None,
        choice_only=counts["choice_only"] if has_choice else None,
        open_only=counts["open_only"] if has_choice else None,
        lost=counts["lost"] if has_choice else None,
        dissociation=counts["choice_only"] / compared if compared else None,
        guessing_dissociation=guessed / compared if compared else None,
        rates={outcome: rate_or_empty(counts[outcome], compared) for outcome in OUTCOMES}
        | {"picked_of_unsaid": rate_or_empty(counts["choice_only"], len(unsaid))},
        drops=dropped,
        delta_pr=clustered_difference(gaps, clusters) if has_choice else None,
        support_gradient=means[0] > means[1] > means[2] if has_choice else None,
        demoted=sum(row.fate == "demoted" for row in rows) if has_ranks else None,
        erased=sum(row.fate == "erased" for row in rows) if has_ranks else None,
        ranks={"choice_only": _ranks(choice_only), "dense_missed": _ranks(missed)} if has_ranks else {},
        first_token_uninformative=_first_token_says_little(
            [row.dense.gold.first_token for row in rows if row.dense.gold]
        ),
        shortcut=fmean(row.shortcut for row in rows),
        recovery=recovery,
        not_measured=[name for name, is_measured in measured.items() if not is_measured],
    )
    finding, sentences = _verdict(result, guessed / len(unsaid) if unsaid else result.chance)
    return result.model_copy(update={"finding": finding, "verdict": " ".join(sentences)})


def _formats(records: Sequence[Record]) -> list[str]:
    return [name for name in FORMATS if all(each.is_right(name) is not None for each in records)]


def _drop(row: ItemRow, name: str) -> int:
    return bool(row.dense.is_right(name)) - bool(row.pruned.is_right(name))


def _drops(rows: Sequence[ItemRow]) -> dict[str, ClusteredDifference]:
    clusters, names = [row.cluster for row in rows], _formats([row.pruned for row in rows])
    return {name: clustered_difference([_drop(row, name) for row in rows], clusters) for name in names}


def _flips(rows: Sequence[ItemRow]) -> dict[str, Flips]:
    counts = {name: Counter(_drop(row, name) for row in rows) for name in _formats([row.pruned for row in rows])}
    return {name: Flips(right_to_wrong=each[1], wrong_to_right=each[-1]) for name, each in counts.items()}


def _by_source(rows: Sequence[ItemRow], pooled: dict[str, ClusteredDifference]) -> dict[str, SourceFigures]:
    figures = {}
    for source in sorted({row.source for row in rows}):
        own = [row for row in rows if row.source == source]
        drops = pooled if len(own) == len(rows) else _drops(own)
        figures[source] = SourceFigures(
            items=len(own),
            dense=_accuracies([row.dense for row in own]).model_dump(include=set(FORMATS)),
            pruned=_accuracies([row.pruned for row in own]).model_dump(include=set(FORMATS)),
            drops={name: drops[name] for name in FORMATS if name in drops},
            flips=_flips(own),
        )
    return figures


def _accuracies(records: Sequence[Record]) -> Accuracies:
    counts = {name: sum(bool(each.is_right(name)) for each in records) for name in _formats(records)}
    for name in ("exact", "cut", "says_distractor", "written_otherwise"):
        if None not in (marks := [getattr(each.open, name) for each in records]):
            counts[name] = sum(marks)
    rates = {name: rate(count, len(records)) for name, count in counts.items()}
    plain: dict[str, Any] = {"choice": None} | {name: each.rate for name, each in rates.items()}
    return Accuracies(**plain, f1=fmean(each.open.f1 for each in records), rates=rates)


def _ranks(rows: Sequence[ItemRow]) -> Ranks:
    dense, pruned = (
        [each.gold for each in side if each.gold] for side in ([r.dense for r in rows], [r.pruned for r in rows])
    )
    return Ranks(total=len(rows), dense=_medians(dense), pruned=_medians(pruned))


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
    drops = [before - after for before, after in zip(marks(dense, "oracle"), marks(pruned, "oracle"), strict=False)]
    return RecoveryRates(
        dense=rates(dense),
        pruned=rates(pruned),
        choice_only=rates([row.pruned for row in choice_only]),
        oracle_drop=clustered_difference(drops, clusters) if drops else None,
    )


def is_near_chance(model: Accuracies, chance: float) -> bool:
    return "choice" in model.rates and model.rates["choice"].low <= chance


def too_few_paired(paired: int) -> str:
    return f"the original both says and picks only {paired} answers, and it takes {LEAST_PAIRED}"


def _is_clear(difference: ClusteredDifference | None) -> bool:
    return difference is not None and difference.p is not None and difference.p < 0.05 and difference.mean > 0


def _verdict(result: Diagnosis, guess: float) -> tuple[str, list[str]]:
    """`guess` is the chance of picking an answer that is no longer said."""
    paired, says_less = result.paired, _is_clear(result.drops["open"])
    no_loss = "No loss is clear at this number of questions."
    if is_near_chance(result.dense, result.chance):
        return "inconclusive", ["The result is inconclusive: the original picks no better than a guess."]
    if paired < LEAST_PAIRED:
        return "inconclusive", [f"The result is inconclusive: {too_few_paired(paired)}."]
    if result.choice_only is None or result.lost is None:
        unknown = "It says less. Whether it still picks those answers is not known."
        return ("degraded", [unknown]) if says_less else ("no clear loss", [no_loss])
    if is_near_chance(result.pruned, result.chance):
        return "collapsed", ["It has collapsed: it picks no better than a guess."]
    if not says_less:
        worse = "It picks worse, though it is not shown to say less."
        return ("degraded", [worse]) if _is_clear(result.drops["choice"]) else ("no clear loss", [no_loss])
    unsaid = result.choice_only + result.lost
    split = (
        f"Of {paired} answers that the original knew, it no longer says {unsaid}, and still picks "
        f"{result.choice_only} of those from a list, where guessing would pick {guess * unsaid:.0f}."
    )
    if (result.rates["picked_of_unsaid"].low or 0) <= guess:
        return "degraded", [split, "That is not clearly better than a guess."]
    hidden = "Multiple choice hides part of the loss." if _is_clear(result.delta_pr) else "Multiple choice falls too."
    return "illusion", [split, hidden]
