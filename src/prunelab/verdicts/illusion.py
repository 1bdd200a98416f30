"""What a probe's records say: the drops, the four outcomes, ranks and recovery, and the rulings on Wen et al."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean, median
from typing import Any

import numpy as np

from prunelab.results.base import ClusteredDifference, EmptyRate, Rate, in_points
from prunelab.results.probe import (
    ANSWER_FORMATS,
    Accuracies,
    AnswerRecord,
    Diagnosis,
    Flips,
    GoldRanks,
    ItemRow,
    NoPassageAccuracy,
    ProbeSubject,
    RankMedians,
    Ranks,
    RecoveryRates,
    SourceFigures,
)
from prunelab.results.study import NOT_TESTED, Claim
from prunelab.results.summary import ProbeSummary
from prunelab.stats import clustered_difference, mean_interval, share_of, share_or_empty
from prunelab.verdicts.limits import CONTRADICTED, INCONCLUSIVE, SUPPORTED, Ruling, claims_of, outcome_of

RECOVERIES = ("oracle", "any_beam", "any_sample", "top_beam", "majority", "example", "oracle_distractor")
MIN_PAIRED = 20
RANK_BINS = {"1": 1, "2": 2, "3-5": 5, "6-10": 10, "11-100": 100, ">100": float("inf")}
# The outcome of a question that the original knew, by whether it is right in (open generation, multiple choice).
OUTCOME_OF = {(True, True): "kept", (False, True): "choice_only", (True, False): "open_only", (False, False): "lost"}
PAPER_METHODS = ("wanda", "sparsegpt")
NEAR_THE_TOP = 10
MARGIN = 0.01


def classify(original: AnswerRecord, pruned: AnswerRecord, demotion_rank: int) -> tuple[str, str | None]:
    """Return a question's outcome, and the fate of a known answer that the pruned model no longer generates."""
    generated, chosen = pruned.open.right, pruned.is_right("choice")
    if not (original.open.right and original.is_right("choice") is not False):  # A server may score no options.
        return "unpaired" if original.open.right else "dense_missed", None
    without_choice = "said" if generated else "unsaid"
    outcome = without_choice if chosen is None else OUTCOME_OF[generated, chosen]
    if generated or pruned.gold is None:
        return outcome, None
    return outcome, "demoted" if pruned.gold.worst_rank <= demotion_rank else "erased"


def diagnose(rows: Sequence[ItemRow]) -> Diagnosis:
    """Return the figures and the verdict for one pruned model on one set of questions."""
    clusters = [row.cluster for row in rows]
    dropped = _drops(rows)
    originals, pruned = [row.dense for row in rows], [row.pruned for row in rows]
    dropped["f1"] = clustered_difference([row.dense.open.f1 - row.pruned.open.f1 for row in rows], clusters)
    has_choice = "choice" in dropped
    has_ranks = all(row.pruned.gold for row in rows)
    known = [row for row in rows if row.outcome not in ("unpaired", "dense_missed")]
    choice_only = [row for row in rows if row.outcome == "choice_only"]
    missed = [row for row in rows if row.outcome == "dense_missed"]
    not_generated = [row for row in rows if row.outcome in ("choice_only", "lost")]
    guessed = sum(_guess(row, row.pruned) for row in not_generated)
    compared = known if has_choice else []
    losses = _losses(rows)
    counts: dict[str, Any] = {
        name: sum(row.outcome == name for row in rows) if has_choice else None for name in OUTCOME_OF.values()
    }
    means = [dropped[name].mean for name in ANSWER_FORMATS if name in dropped]
    recovery = _recovery(rows, choice_only) if rows[0].dense.recovery else None
    measured = {"choice": has_choice, "ranks": has_ranks}
    if tried := rows[0].pruned.recovery:
        measured |= {"beams": bool(tried.beams), "samples": bool(tried.samples)}
    result = Diagnosis(
        **rows[0].model_dump(include=set(ProbeSubject.model_fields)),
        items=len(rows),
        chance=fmean(1 / len(row.options) for row in rows),
        blind=NoPassageAccuracy(dense=_blind(originals), pruned=_blind(pruned)),
        above_guessing=_leads_over_guessing(rows, not_generated),
        dense=_accuracies(originals, clusters),
        pruned=_accuracies(pruned, clusters),
        flips=_flips(rows),
        by_source=_by_source(rows, dropped),
        paired=len(known),
        **counts,
        dissociation=counts["choice_only"] / len(compared) if compared else None,
        guessing_dissociation=guessed / len(compared) if compared else None,
        rates={outcome: _outcome_rate(compared, outcome) for outcome in OUTCOME_OF.values()}
        | {"picked_of_unsaid": _outcome_rate(not_generated, "choice_only")},
        drops=dropped,
        delta_pr=clustered_difference(losses["open"] - losses["choice"], clusters) if has_choice else None,
        support_gradient=means[0] > means[1] > means[2] if has_choice else None,
        demoted=sum(row.fate == "demoted" for row in rows) if has_ranks else None,
        erased=sum(row.fate == "erased" for row in rows) if has_ranks else None,
        ranks={"choice_only": _ranks(choice_only), "dense_missed": _ranks(missed)} if has_ranks else {},
        first_token_uninformative=_first_token_says_little(originals),
        shortcut=fmean(row.shortcut for row in rows),
        recovery=recovery,
        not_measured=[name for name, is_measured in measured.items() if not is_measured],
    )
    finding, verdict = _verdict(result, guessed)
    return result.model_copy(update={"finding": finding, "verdict": verdict})


def _outcome_rate(rows: Sequence[ItemRow], outcome: str) -> Rate | EmptyRate:
    return share_or_empty([row.outcome == outcome for row in rows], [row.cluster for row in rows])


def _blind(records: Sequence[AnswerRecord]) -> float | None:
    marks = [record.blind.right for record in records if record.blind]
    return fmean(marks) if marks else None


def _guess(row: ItemRow, record: AnswerRecord) -> float:
    """Return how a model scores on a question by guessing: without the passage, or at random if there is none."""
    return float(record.blind.right) if record.blind else 1 / len(row.options)


def _leads_over_guessing(rows: Sequence[ItemRow], not_generated: Sequence[ItemRow]) -> dict[str, ClusteredDifference]:
    groups = {
        "dense": [(row, row.dense) for row in rows],
        "pruned": [(row, row.pruned) for row in rows],
        "unsaid": [(row, row.pruned) for row in not_generated],
    }
    leads = {}
    for name, pairs in groups.items():
        if pairs and all(record.choice for _, record in pairs):
            gains = [bool(record.is_right("choice")) - _guess(row, record) for row, record in pairs]
            lowest = -max(1 if record.blind else 1 / len(row.options) for row, record in pairs)
            interval = mean_interval(gains, [row.cluster for row, _ in pairs], lowest=lowest)
            leads[name] = ClusteredDifference(**asdict(interval), total=len(pairs), p=None)
    return leads


def _marks(records: Sequence[AnswerRecord]) -> dict[str, list[bool]]:
    """Return whether each record is right, in each format that was measured."""
    measured = [name for name in ANSWER_FORMATS if all(record.is_right(name) is not None for record in records)]
    return {name: [bool(record.is_right(name)) for record in records] for name in measured}


def _losses(rows: Sequence[ItemRow]) -> dict[str, np.ndarray]:
    """Return each question's loss by format: 1 if only the original is right, and -1 if only the pruned model is."""
    original, pruned = _marks([row.dense for row in rows]), _marks([row.pruned for row in rows])
    return {name: np.subtract(original[name], marks, dtype=int) for name, marks in pruned.items()}


def _drops(rows: Sequence[ItemRow]) -> dict[str, ClusteredDifference]:
    clusters = [row.cluster for row in rows]
    return {name: clustered_difference(losses, clusters) for name, losses in _losses(rows).items()}


def _flips(rows: Sequence[ItemRow]) -> dict[str, Flips]:
    counts = {name: Counter(losses) for name, losses in _losses(rows).items()}
    return {name: Flips(right_to_wrong=count[1], wrong_to_right=count[-1]) for name, count in counts.items()}


def _by_source(rows: Sequence[ItemRow], pooled: dict[str, ClusteredDifference]) -> dict[str, SourceFigures]:
    figures = {}
    for source in sorted({row.source for row in rows}):
        subset = [row for row in rows if row.source == source]
        drops = pooled if len(subset) == len(rows) else _drops(subset)
        figures[source] = SourceFigures(
            items=len(subset),
            dense=_by_format([row.dense for row in subset]),
            pruned=_by_format([row.pruned for row in subset]),
            drops={name: drops[name] for name in ANSWER_FORMATS if name in drops},
            flips=_flips(subset),
        )
    return figures


def _by_format(records: Sequence[AnswerRecord]) -> dict[str, float | None]:
    return dict.fromkeys(ANSWER_FORMATS) | {name: fmean(marks) for name, marks in _marks(records).items()}


def _accuracies(records: Sequence[AnswerRecord], clusters: Sequence[str]) -> Accuracies:
    rates = {name: share_of(marks, clusters) for name, marks in _marks(records).items()}
    for name in ("exact", "cut", "says_distractor"):
        rates[name] = share_of([getattr(record.open, name) for record in records], clusters)
    plain: dict[str, Any] = {"choice": None} | {name: share.rate for name, share in rates.items()}
    return Accuracies(**plain, f1=fmean(record.open.f1 for record in records), rates=rates)


def _ranks(rows: Sequence[ItemRow]) -> Ranks:
    original = [row.dense.gold for row in rows if row.dense.gold]
    pruned = [row.pruned.gold for row in rows if row.pruned.gold]
    return Ranks(total=len(rows), dense=_medians(original), pruned=_medians(pruned))


def _medians(golds: Sequence[GoldRanks]) -> RankMedians:
    measures = ("first_rank", "first_probability", "parting_rank", "worst_rank", "log_probability")
    bins = Counter(next(name for name, top in RANK_BINS.items() if gold.first_rank <= top) for gold in golds)
    medians: dict[str, Any] = {
        name: median(getattr(gold, name) for gold in golds) if golds else None for name in measures
    }
    return RankMedians(**medians, histogram={name: bins[name] for name in RANK_BINS})


def _first_token_says_little(records: Sequence[AnswerRecord]) -> bool:
    """Return whether most answers begin with part of a character or a bare space, or with one of just two tokens."""
    tokens = [record.gold.first_token for record in records if record.gold]
    hollow = sum("\ufffd" in token or not token.strip() for token in tokens)
    commonest = sum(count for _, count in Counter(tokens).most_common(2)) if len(tokens) >= 10 else 0
    return max(hollow, commonest) > len(tokens) / 2


def _recovery(rows: Sequence[ItemRow], choice_only: Sequence[ItemRow]) -> RecoveryRates:
    def marks(among: Sequence[ItemRow], side: str, name: str) -> tuple[list[bool], list[str]]:
        """Return the marks of the questions on which this way of recovery was tried, and their clusters."""
        tried = [row for row in among if getattr(row, side).recovery.right[name] is not None]
        return [getattr(row, side).recovery.right[name] for row in tried], [row.cluster for row in tried]

    def rates(among: Sequence[ItemRow], side: str) -> dict[str, Rate | EmptyRate]:
        return {name: share_or_empty(*marks(among, side, name)) for name in RECOVERIES}

    before, clusters = marks(rows, "dense", "oracle")
    after, _ = marks(rows, "pruned", "oracle")
    drops = [first - second for first, second in zip(before, after, strict=False)]
    return RecoveryRates(
        dense=rates(rows, "dense"),
        pruned=rates(rows, "pruned"),
        choice_only=rates(choice_only, "pruned"),
        oracle_drop=clustered_difference(drops, clusters) if drops else None,
    )


def is_clear(difference: ClusteredDifference | None, bound: float = 0) -> bool:
    """Return whether the whole interval is above the bound."""
    return difference is not None and difference.low is not None and difference.low > bound


def too_few_paired(paired: int) -> str:
    return f"the original gets only {paired} answers right in both formats, and it takes {MIN_PAIRED}"


def like_guessing(model: str, result: Diagnosis) -> str:
    guessing = "at random" if result.blind.dense is None else "without the passage"
    return f"{model} is not clearly better in multiple choice than {guessing}"


def _verdict(result: Diagnosis, guessed: float) -> tuple[str, str]:
    """Return the finding and its words. Guessing would get `guessed` of the answers that are no longer generated."""
    paired, leads = result.paired, result.above_guessing
    open_falls = is_clear(result.drops["open"])
    choice_falls = is_clear(result.drops.get("choice"))
    no_loss = ("no clear loss", "No loss is clear at this number of questions.")

    def without_choice(reason: str) -> tuple[str, str]:
        # A clear loss in open generation stands, however little multiple choice can tell.
        if open_falls:
            return "worse in generation", f"It is worse in open generation. Multiple choice is inconclusive: {reason}."
        return "inconclusive", f"The result is inconclusive: {reason}."

    if paired < MIN_PAIRED:
        return without_choice(too_few_paired(paired))
    if result.choice_only is None or result.lost is None:
        unknown = "It is worse in open generation. Whether it still gets those answers in multiple choice is not known."
        return ("degraded", unknown) if open_falls else no_loss
    if not is_clear(leads["dense"]):
        return without_choice(like_guessing("the original", result))
    if choice_falls and not is_clear(leads["pruned"]):
        return "collapsed", f"It has collapsed: {like_guessing('it', result)}."
    if not open_falls:
        worse = "It is worse in multiple choice, though it is not shown to be worse in open generation."
        return ("degraded", worse) if choice_falls else no_loss
    guessing = "choosing at random would give" if result.blind.pruned is None else "without the passage it gets"
    split = (
        f"Of {paired} answers that the original knew, it no longer generates {result.choice_only + result.lost}, and "
        f"still gets {result.choice_only} of those in multiple choice, where {guessing} {guessed:.0f}."
    )
    if not is_clear(leads.get("unsaid")):
        return "degraded", f"{split} That is not clearly better than guessing."
    if is_clear(result.delta_pr):
        return "illusion", f"{split} Multiple choice hides part of the loss."
    return "illusion", f"{split} Multiple choice is not shown to fall by less."


def judge_claims(probes: Sequence[ProbeSummary], items: Mapping[str, Sequence[ItemRow]]) -> list[Claim]:
    """Rule on Wen et al.'s five claims, if a probe used one of their methods. `items` are by model."""
    rows = [row for row in probes if row.method in PAPER_METHODS and row.parameters]
    if not rows:
        return []
    language = "en" if any(row.language == "en" for row in rows) else rows[0].language
    rows = sorted((row for row in rows if row.language == language), key=lambda row: row.parameters or 0)
    smallest, largest = ([row for row in rows if row.model == end.model] for end in (rows[0], rows[-1]))
    rulings = {
        "Answers stay right as a choice and go wrong in open generation": _agreed(largest, _dissociation_claim),
        "Open generation drops by more than choice": _agreed(largest, _gradient_claim),
        "Those answers are demoted, not erased": _agreed(largest, _demotion_claim),
        "Beams and samples bring the answers back": _agreed(largest, _recovery_claim),
        "Small models lose recognition too": _size_claim(smallest, largest, items),
    }
    return claims_of(rulings)


def _agreed(rows: Sequence[ProbeSummary], judge: Callable[[ProbeSummary], Ruling]) -> Ruling:
    outcomes, figures = zip(*map(judge, rows), strict=True)
    figure = "; ".join(f"{row.label}: {figure}" for row, figure in zip(rows, figures, strict=True))
    return outcomes[0] if len(set(outcomes)) == 1 else INCONCLUSIVE, figure


def _by_sign(difference: ClusteredDifference) -> str:
    return outcome_of(supported=is_clear(difference), contradicted=difference.high is not None and difference.high < 0)


def _dissociation_claim(row: ProbeSummary) -> Ruling:
    if row.dissociation.rate is None:
        return INCONCLUSIVE, "no question is right in both formats in the original"
    outcome = {"illusion": SUPPORTED, "degraded": CONTRADICTED, "collapsed": CONTRADICTED}.get(row.finding)
    return outcome or INCONCLUSIVE, f"{row.dissociation.rate:.0%}, {row.blind.guessing} {row.guessing_dissociation:.0%}"


def _gradient_claim(row: ProbeSummary) -> Ruling:
    if row.delta_pr is None:
        return NOT_TESTED, "needs choice"
    return _by_sign(row.delta_pr), f"by {in_points(row.delta_pr, '')}"


def _demotion_claim(row: ProbeSummary) -> Ruling:
    rank, missed = row.first_ranks.get("choice_only"), row.first_ranks.get("dense_missed")
    if rank is None or missed is None:
        return NOT_TESTED, "needs choice-only answers, and some that the original missed"
    outcome = SUPPORTED if rank <= NEAR_THE_TOP and rank < missed else CONTRADICTED
    return outcome, f"rank {rank:g} against {missed:g}"


def _recovery_claim(row: ProbeSummary) -> Ruling:
    if (oracle := row.drops.get("oracle")) is None:
        return NOT_TESTED, "needs --recovery"
    recovers = is_clear(row.drops["open"]) and not is_clear(oracle)
    outcome = outcome_of(supported=recovers, contradicted=is_clear(oracle, MARGIN))
    return outcome, f"the oracle's drop is {in_points(oracle, '')}, and greedy's {100 * row.drops['open'].mean:.1f}"


def _size_claim(
    smallest: Sequence[ProbeSummary], largest: Sequence[ProbeSummary], items: Mapping[str, Sequence[ItemRow]]
) -> Ruling:
    def choice_drops(rows: Sequence[ProbeSummary]) -> dict[tuple[str, str, str], int]:
        wanted = {(row.language, row.label) for row in rows}
        return {
            (item.cluster, item.id, item.label): item.dense.choice.right - item.pruned.choice.right
            for item in items[rows[0].model]
            if (item.data_name, item.label) in wanted and item.dense.choice and item.pruned.choice
        }

    small, large = choice_drops(smallest), choice_drops(largest)
    shared = sorted(small.keys() & large.keys())
    if smallest[0].parameters == largest[0].parameters or not shared:
        return NOT_TESTED, "needs models of two sizes, pruned alike and asked the same questions"
    clusters = [cluster for cluster, _, _ in shared]
    lost = clustered_difference([small[key] for key in shared], clusters)
    gap = clustered_difference([small[key] - large[key] for key in shared], clusters)
    outcome = INCONCLUSIVE if _by_sign(gap) == SUPPORTED and not is_clear(lost) else _by_sign(gap)
    return outcome, f"the smallest's drop in choice is {in_points(lost, '')}; less the largest's, {in_points(gap, '')}"
