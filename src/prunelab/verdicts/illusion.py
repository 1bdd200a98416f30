"""What a probe's records say: the drops, the four outcomes, ranks and recovery, and a verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean, median
from typing import Any

from prunelab.results.base import ClusteredDifference, EmptyRate, Rate
from prunelab.results.probe import (
    FORMATS,
    Accuracies,
    AnswerRecord,
    Blind,
    Diagnosis,
    Flips,
    GoldRanks,
    ItemRow,
    RankMedians,
    Ranks,
    RecoveryRates,
    SourceFigures,
    Subject,
)
from prunelab.stats import clustered_difference, mean_interval
from prunelab.verdicts.limits import share_of, share_or_empty

OUTCOMES = ("kept", "choice_only", "open_only", "lost")
RECOVERIES = ("oracle", "any_beam", "any_sample", "top_beam", "majority", "example", "oracle_distractor")
LEAST_PAIRED = 20
RANK_BINS = {"1": 1, "2": 2, "3-5": 5, "6-10": 10, "11-100": 100, ">100": float("inf")}


def classify(dense: AnswerRecord, pruned: AnswerRecord, demotion_rank: int) -> tuple[str, str | None]:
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
    known = [row for row in rows if row.outcome not in ("unpaired", "dense_missed")]
    choice_only, missed = ([row for row in rows if row.outcome == name] for name in ("choice_only", "dense_missed"))
    unsaid = [row for row in rows if row.outcome in ("choice_only", "lost")]
    guessed, compared = sum(_guess(row, row.pruned) for row in unsaid), known if has_choice else []
    gaps = [_drop(row, "open") - _drop(row, "choice") for row in rows]
    means = [dropped[name].mean for name in FORMATS if name in dropped]
    recovery = _recovery(rows, choice_only) if rows[0].dense.recovery else None
    measured = {"choice": has_choice, "ranks": has_ranks}
    if tried := rows[0].pruned.recovery:
        measured |= {"beams": bool(tried.beams), "samples": bool(tried.samples)}
    result = Diagnosis(
        **rows[0].model_dump(include=set(Subject.model_fields)),
        items=len(rows),
        chance=fmean(1 / len(row.options) for row in rows),
        blind=Blind(dense=_blind([row.dense for row in rows]), pruned=_blind([row.pruned for row in rows])),
        above_guessing=_leads_over_guessing(rows, unsaid),
        dense=_accuracies([row.dense for row in rows], clusters),
        pruned=_accuracies([row.pruned for row in rows], clusters),
        flips=_flips(rows),
        by_source=_by_source(rows, dropped),
        paired=len(known),
        kept=counts["kept"] if has_choice else None,
        choice_only=counts["choice_only"] if has_choice else None,
        open_only=counts["open_only"] if has_choice else None,
        lost=counts["lost"] if has_choice else None,
        dissociation=counts["choice_only"] / len(compared) if compared else None,
        guessing_dissociation=guessed / len(compared) if compared else None,
        rates={outcome: _outcome_rate(compared, outcome) for outcome in OUTCOMES}
        | {"picked_of_unsaid": _outcome_rate(unsaid, "choice_only")},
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
    finding, sentences = _verdict(result, guessed)
    return result.model_copy(update={"finding": finding, "verdict": " ".join(sentences)})


def _outcome_rate(rows: Sequence[ItemRow], outcome: str) -> Rate | EmptyRate:
    return share_or_empty([row.outcome == outcome for row in rows], [row.cluster for row in rows])


def _blind(records: Sequence[AnswerRecord]) -> float | None:
    marks = [each.blind.right for each in records if each.blind]
    return fmean(marks) if marks else None


def _guess(row: ItemRow, record: AnswerRecord) -> float:
    """Return how a model scores on a question by guessing: without the passage, or at random if there is none."""
    return float(record.blind.right) if record.blind else 1 / len(row.options)


def _leads_over_guessing(rows: Sequence[ItemRow], unsaid: Sequence[ItemRow]) -> dict[str, ClusteredDifference]:
    groups = {
        "dense": [(row, row.dense) for row in rows],
        "pruned": [(row, row.pruned) for row in rows],
        "unsaid": [(row, row.pruned) for row in unsaid],
    }
    leads = {}
    for name, pairs in groups.items():
        if pairs and all(record.choice for _, record in pairs):
            gains = [bool(record.is_right("choice")) - _guess(row, record) for row, record in pairs]
            lowest = -max(1 if record.blind else 1 / len(row.options) for row, record in pairs)
            found = mean_interval(gains, [row.cluster for row, _ in pairs], lowest=lowest)
            leads[name] = ClusteredDifference(**asdict(found), total=len(pairs), p=None)
    return leads


def _formats(records: Sequence[AnswerRecord]) -> list[str]:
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
            dense=_by_format([row.dense for row in own]),
            pruned=_by_format([row.pruned for row in own]),
            drops={name: drops[name] for name in FORMATS if name in drops},
            flips=_flips(own),
        )
    return figures


def _by_format(records: Sequence[AnswerRecord]) -> dict[str, float | None]:
    measured = {name: fmean(bool(each.is_right(name)) for each in records) for name in _formats(records)}
    return {name: measured.get(name) for name in FORMATS}


def _accuracies(records: Sequence[AnswerRecord], clusters: Sequence[str]) -> Accuracies:
    rates = {name: share_of([bool(each.is_right(name)) for each in records], clusters) for name in _formats(records)}
    for name in ("exact", "cut", "says_distractor"):
        if None not in (marks := [getattr(each.open, name) for each in records]):
            rates[name] = share_of(marks, clusters)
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


def _recovery(rows: Sequence[ItemRow], choice_only: Sequence[ItemRow]) -> RecoveryRates:
    def marks(among: Sequence[ItemRow], side: str, name: str) -> tuple[list[bool], list[str]]:
        """Return the marks of the questions on which this way was tried, and their clusters."""
        tried = [(row, getattr(row, side).recovery) for row in among]
        own = [(each.right[name], row.cluster) for row, each in tried if each and each.right[name] is not None]
        return [mark for mark, _ in own], [cluster for _, cluster in own]

    def rates(among: Sequence[ItemRow], side: str) -> dict[str, Rate | EmptyRate]:
        return {name: share_or_empty(*marks(among, side, name)) for name in RECOVERIES}

    (before, clusters), (after, _) = marks(rows, "dense", "oracle"), marks(rows, "pruned", "oracle")
    drops = [first - second for first, second in zip(before, after, strict=False)]
    return RecoveryRates(
        dense=rates(rows, "dense"),
        pruned=rates(rows, "pruned"),
        choice_only=rates(choice_only, "pruned"),
        oracle_drop=clustered_difference(drops, clusters) if drops else None,
    )


def is_clear(difference: ClusteredDifference | None) -> bool:
    """Return whether the whole interval is above 0."""
    return difference is not None and difference.low is not None and difference.low > 0


def too_few_paired(paired: int) -> str:
    return f"the original both says and picks only {paired} answers, and it takes {LEAST_PAIRED}"


def picks_like_guessing(model: str, result: Diagnosis) -> str:
    guessing = "at random" if result.blind.dense is None else "with the passage withheld"
    return f"{model} does not pick clearly better than {guessing}"


def _verdict(result: Diagnosis, guessed: float) -> tuple[str, list[str]]:
    """`guessed` counts the answers that are no longer said, and that guessing would pick."""
    paired, leads = result.paired, result.above_guessing
    says_less, picks_worse = is_clear(result.drops["open"]), is_clear(result.drops.get("choice"))
    no_loss = "No loss is clear at this number of questions."
    if paired < LEAST_PAIRED:
        return "inconclusive", [f"The result is inconclusive: {too_few_paired(paired)}."]
    if result.choice_only is None or result.lost is None:
        unknown = "It says less. Whether it still picks those answers is not known."
        return ("degraded", [unknown]) if says_less else ("no clear loss", [no_loss])
    if not is_clear(leads["dense"]):
        return "inconclusive", [f"Multiple choice is inconclusive: {picks_like_guessing('the original', result)}."]
    if picks_worse and not is_clear(leads["pruned"]):
        return "collapsed", [f"It has collapsed: {picks_like_guessing('it', result)}."]
    if not says_less:
        worse = "It picks worse, though it is not shown to say less."
        return ("degraded", [worse]) if picks_worse else ("no clear loss", [no_loss])
    unsaid = result.choice_only + result.lost
    guessing = "picking at random would give" if result.blind.pruned is None else "without the passage it picks"
    split = (
        f"Of {paired} answers that the original knew, it no longer says {unsaid}, and still picks "
        f"{result.choice_only} of those from a list, where {guessing} {guessed:.0f}."
    )
    if not is_clear(leads.get("unsaid")):
        return "degraded", [split, "That is not clearly better than guessing."]
    if is_clear(result.delta_pr):
        return "illusion", [split, "Multiple choice hides part of the loss."]
    return "illusion", [split, "Multiple choice is not shown to fall by less."]
